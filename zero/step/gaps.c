#include "zero/step/gaps.h"

#include "zero/engine/engine.h"

cz_status cz_zero_gaps(cz_engine *engine, size_t flat, const cz_shard_buffer *buffer, cz_error *err)
{
    const cz_flat_param *layout = &engine->plan.flats[flat];
    const bool is_accumulator = buffer == &engine->flats[flat].accumulated;
    size_t gap_begin = 0;
    for (size_t i = 0; i < layout->n_tensors; i++) {
        const cz_tensor_state *state = &engine->tensors[layout->tensors[i]];
        const cz_range range = engine->plan.places[layout->tensors[i]].range;
        if (is_accumulator ? state->is_accumulated : state->written) {
            CZ_TRY(cz_shard_buffer_zero(buffer, (cz_range){gap_begin, range.begin}, err));
            gap_begin = range.end;
        }
    }
    return cz_shard_buffer_zero(buffer, (cz_range){gap_begin, buffer->range.end}, err);
}
