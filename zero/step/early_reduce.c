#include "zero/step/early_reduce.h"

#include "zero/engine/engine.h"
#include "zero/step/gaps.h"
#include "zero/step/overflow.h"
#include "zero/step/reduce_scatter.h"

bool cz_reduces_early(const cz_engine *engine)
{
    return engine->negotiation.phase == CZ_PHASE_LAST_BACKWARD && engine->plan.n_ranks > 1 &&
           !engine->plan.shards_gradients && !engine->step.has_ended_early_reduce;
}

cz_status cz_reopen_accumulated(cz_engine *engine, size_t flat, cz_error *err)
{
    if (!engine->flats[flat].is_reduced)
        return CZ_OK;
    engine->flats[flat].is_reduced = false;
    const cz_flat_param *layout = &engine->plan.flats[flat];
    const cz_shard_buffer *accumulated = &engine->flats[flat].accumulated;
    const cz_range shard = cz_engine_shard(engine, flat);
    for (size_t i = 0; i < layout->n_tensors; i++)
        engine->tensors[layout->tensors[i]].is_accumulated = true;
    CZ_TRY(cz_follow(&engine->streams, engine->streams.compute, engine->streams.comm, err));
    CZ_TRY(
        cz_shard_buffer_zero(accumulated, (cz_range){accumulated->range.begin, shard.begin}, err));
    return cz_shard_buffer_zero(accumulated, (cz_range){shard.end, accumulated->range.end}, err);
}

cz_status cz_reduce_accumulated(cz_engine *engine, size_t flat, cz_error *err)
{
    const cz_shard_buffer *accumulated = &engine->flats[flat].accumulated;
    CZ_TRY(cz_reopen_accumulated(engine, flat, err));
    CZ_TRY(cz_zero_gaps(engine, flat, accumulated, err));
    CZ_TRY(cz_flag_overflow(engine, flat, accumulated, err));
    if (engine->plan.n_ranks == 1)
        return CZ_OK;
    engine->flats[flat].is_reduced = true;
    return cz_reduce_scatter_accumulated(engine, flat, err);
}
