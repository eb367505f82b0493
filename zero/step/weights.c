#include "zero/step/weights.h"

#include "zero/engine/allocate.h"
#include "zero/engine/buffer_pool.h"
#include "zero/engine/checks.h"
#include "zero/engine/engine.h"
#include "zero/engine/master_io.h"
#include "zero/engine/streams.h"
#include "zero/offload/sweep.h"
#include "zero/step/failure.h"
#include "zero/step/negotiate.h"

static cz_status drop_prefetched(cz_engine *engine, cz_error *err)
{
    for (size_t unit = 0; unit < engine->params->n_units; unit++) {
        if (engine->units[unit].n_acquires == 0 && !cz_is_retained(&engine->plan, unit))
            CZ_TRY(cz_gathered_give(engine, unit, engine->streams.comm, err));
    }
    return CZ_OK;
}

cz_status cz_drop_gathered(cz_engine *engine, cz_barrier_id barrier, cz_error *err)
{
    /* After a save the run goes on as one that resumes would. */
    const bool drops_all =
        barrier == CZ_BARRIER_LOAD || barrier == CZ_BARRIER_FREEZE || barrier == CZ_BARRIER_SAVE;
    CZ_TRY(drop_prefetched(engine, err));
    for (size_t unit = 0; unit < engine->params->n_units; unit++) {
        if (drops_all || (barrier == CZ_BARRIER_STEP && cz_unit_trains(&engine->plan, unit)))
            CZ_TRY(cz_gathered_give(engine, unit, engine->streams.compute, err));
    }
    return CZ_OK;
}

static cz_status drop_idle(cz_engine *engine, cz_error *err)
{
    CZ_TRY(drop_prefetched(engine, err));
    for (size_t unit = 0; unit < engine->params->n_units; unit++) {
        if (engine->units[unit].n_acquires == 0)
            CZ_TRY(cz_gathered_give(engine, unit, engine->streams.compute, err));
    }
    return CZ_OK;
}

cz_status cz_align_gathered(cz_engine *engine, cz_error *err)
{
    const cz_request *group = &engine->negotiation.requests[engine->rank - engine->dp_rank];
    for (size_t i = 1; i < engine->plan.n_ranks; i++) {
        if (group[i].gathered != group[0].gathered)
            return drop_idle(engine, err);
    }
    return CZ_OK;
}

cz_status cz_engine_drop_idle(cz_engine *engine, cz_error *err)
{
    CZ_TRY(cz_check_running(engine, err));
    return cz_settle(engine, drop_idle(engine, &engine->failure.error), err);
}

static bool lacks_weights(const cz_engine *engine, size_t unit)
{
    return engine->plan.shards_weights && !engine->units[unit].gathered;
}

static bool has_room_for(const cz_engine *engine, size_t unit)
{
    return engine->memory.allocator.take || cz_is_retained(&engine->plan, unit) ||
           cz_pool_has_room(&engine->memory.gather_pool, cz_unit_nbytes(&engine->plan, unit));
}

static cz_status start_gather(cz_engine *engine, size_t unit, cz_error *err)
{
    CZ_TRY(cz_gathered_take(engine, unit, err));
    return cz_negotiate(engine, &(cz_request){.kind = CZ_REQUEST_ALL_GATHER, .index = unit}, NULL);
}

static cz_status prefetch(cz_engine *engine, size_t unit, cz_error *err)
{
    CZ_TRY(cz_check_unit(engine, unit, err));
    const bool helps = engine->gpu && lacks_weights(engine, unit) && has_room_for(engine, unit) &&
                       cz_sweep_has_passed(engine, unit);
    /* Unlike the pool, the caller's allocator has no limit, so keep only the last prefetch. */
    if (helps && engine->memory.allocator.take)
        CZ_TRY(drop_prefetched(engine, err));
    return helps ? start_gather(engine, unit, err) : CZ_OK;
}

cz_status cz_engine_prefetch(cz_engine *engine, size_t unit, cz_error *err)
{
    CZ_TRY(cz_check_running(engine, err));
    return cz_settle(engine, prefetch(engine, unit, &engine->failure.error), err);
}

static cz_status acquire(cz_engine *engine, size_t unit, cz_error *err)
{
    const cz_device *device = engine->device;
    CZ_TRY(cz_check_unit(engine, unit, err));
    cz_sweep_note_acquire(engine, unit);
    CZ_TRY(cz_sweep_await_unit(engine, unit, err));
    if (lacks_weights(engine, unit)) {
        if (!has_room_for(engine, unit))
            CZ_TRY(drop_prefetched(engine, err));
        CZ_TRY(start_gather(engine, unit, err));
    }
    engine->units[unit].n_acquires++;
    return device->wait(device->context, engine->streams.compute, engine->units[unit].arrived, err);
}

cz_status cz_engine_acquire(cz_engine *engine, size_t unit, cz_error *err)
{
    CZ_TRY(cz_check_running(engine, err));
    return cz_settle(engine, acquire(engine, unit, &engine->failure.error), err);
}

static cz_status release(cz_engine *engine, size_t unit, cz_error *err)
{
    CZ_TRY(cz_check_unit(engine, unit, err));
    if (engine->units[unit].n_acquires == 0)
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "unit %zu is not acquired; release it once for each acquire", unit);
    if (--engine->units[unit].n_acquires > 0 || cz_is_retained(&engine->plan, unit))
        return CZ_OK;
    return cz_gathered_give(engine, unit, engine->streams.compute, err);
}

cz_status cz_engine_release(cz_engine *engine, size_t unit, cz_error *err)
{
    CZ_TRY(cz_check_running(engine, err));
    return cz_settle(engine, release(engine, unit, &engine->failure.error), err);
}

const void *cz_engine_weight(const cz_engine *engine, size_t tensor)
{
    if (engine->failure.stopped || tensor >= engine->params->n_tensors ||
        engine->units[engine->params->tensors[tensor].unit].n_acquires == 0)
        return NULL;
    const cz_place *place = &engine->plan.places[tensor];
    if (!engine->plan.shards_weights)
        return cz_shard_buffer_at(&engine->flats[place->flat].weights, place->range.begin);
    return cz_element(cz_gathered_flat(engine, place->flat), engine->plan.weight_dtype,
                      place->range.begin);
}

static cz_status keep_weight(cz_engine *engine, size_t tensor, cz_error *err)
{
    CZ_TRY(cz_check_tensor(engine, tensor, err));
    const void *weights = cz_engine_weight(engine, tensor);
    if (!weights)
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "\"%s\" is not acquired; acquire its unit to change it",
                       cz_tensor_name(&engine->params->tensors[tensor]));
    if (engine->saving.in_flight && engine->params->tensors[tensor].frozen)
        engine->saving.in_flight->finish_reading(engine);
    CZ_TRY(cz_sweep_finish(engine, err));
    CZ_TRY(cz_streams_finish(&engine->streams, err));
    return cz_take_over_weights(engine, tensor, weights, err);
}

cz_status cz_engine_keep_weight(cz_engine *engine, size_t tensor, cz_error *err)
{
    CZ_TRY(cz_check_running(engine, err));
    return cz_settle(engine, keep_weight(engine, tensor, &engine->failure.error), err);
}
