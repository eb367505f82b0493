/* Taking gradients back out of the step's accumulated gradient. */
#include "zero/engine/checks.h"
#include "zero/engine/engine.h"
#include "zero/engine/shard_buffer.h"
#include "zero/engine/streams.h"
#include "zero/offload/download.h"
#include "zero/offload/sweep.h"
#include "zero/step/failure.h"
#include "zero/step/gradients.h"
#include "zero/step/negotiate.h"

/* All other work on the accumulated gradients must have finished. */
static cz_status clear_tensor(cz_engine *engine, size_t tensor, cz_error *err)
{
    const cz_device *device = engine->device;
    const cz_place *place = &engine->plan.places[tensor];
    const cz_flat_state *flat = &engine->flats[place->flat];
    cz_downloads_note_change(engine, place->flat);
    if (cz_shard_buffer_exists(&flat->accumulated))
        CZ_TRY(cz_shard_buffer_zero(&flat->accumulated,
                                    cz_overlap(place->range, flat->accumulated.range), err));
    const size_t nbytes = cz_shard_buffer_nbytes(&flat->accumulated, cz_range_numel(place->range));
    if (engine->borrows_gradients && engine->tensors[tensor].is_accumulated && nbytes > 0)
        CZ_TRY(device->zero(device->context, engine->tensors[tensor].lent_gradient, nbytes,
                            engine->streams.compute, err));

    bool *overflowed = engine->overflow.flags.data;
    if (!overflowed)
        return CZ_OK;
    return device->zero(device->context, &overflowed[tensor], sizeof *overflowed,
                        engine->streams.compute, err);
}

static cz_status discard(cz_engine *engine, const size_t *tensors, size_t n_tensors, bool as_zeros,
                         cz_error *err)
{
    CZ_TRY(cz_check_world_group(engine, err));
    for (size_t i = 0; i < n_tensors; i++) {
        if (tensors[i] >= engine->params->n_tensors)
            return cz_fail(err, CZ_ERR_ARGUMENT,
                           "there is no tensor %zu; the declared ones are 0 to %zu", tensors[i],
                           engine->params->n_tensors - 1);
    }
    CZ_TRY(cz_reduce_rest(engine, err));
    CZ_TRY(cz_barrier(engine, CZ_BARRIER_DISCARD));
    const uint64_t hash = cz_hash_bytes(as_zeros, tensors, n_tensors * sizeof *tensors);
    CZ_TRY(cz_require_same(engine, hash, "discarded gradients", err));

    CZ_TRY(cz_sweep_finish(engine, err));
    CZ_TRY(cz_downloads_finish(engine, err));
    CZ_TRY(cz_streams_finish(&engine->streams, err));
    for (size_t i = 0; i < n_tensors; i++) {
        CZ_TRY(clear_tensor(engine, tensors[i], err));
        if (!as_zeros)
            engine->step.used[tensors[i]] = engine->tensors[tensors[i]].is_accumulated = false;
    }
    /* The next reduction may add to these zeros on another stream. */
    return cz_streams_finish(&engine->streams, err);
}

cz_status cz_engine_discard(cz_engine *engine, const size_t *tensors, size_t n_tensors,
                            bool as_zeros, cz_error *err)
{
    CZ_TRY(cz_check_running(engine, err));
    return cz_settle(engine, discard(engine, tensors, n_tensors, as_zeros, &engine->failure.error),
                     err);
}
