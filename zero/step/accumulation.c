#include "zero/step/accumulation.h"

#include "zero/engine/engine.h"
#include "zero/engine/shard_buffer.h"
#include "zero/engine/streams.h"
#include "zero/offload/download.h"
#include "zero/step/end_pass.h"
#include "zero/step/failure.h"
#include "zero/step/gradients.h"
#include "zero/step/negotiate.h"
#include "zero/step/overflow.h"
#include "zero/step/reduce_scatter.h"

/* For gradients that each rank has accumulated whole, as in stages 0 and 1. */
static cz_status reduce_unsharded(cz_engine *engine, cz_barrier_id barrier, cz_error *err)
{
    const cz_plan *plan = &engine->plan;
    for (size_t i = 0; i < plan->n_flats; i++) {
        if (!cz_is_flat_used(engine, i) || (plan->n_ranks == 1 && !cz_is_flat_tied(engine, i)))
            continue;
        CZ_TRY(cz_zero_gaps(engine, i, &engine->flats[i].accumulated));
        CZ_TRY(cz_flag_overflow(engine, i, &engine->flats[i].accumulated, err));
    }
    if (plan->n_ranks == 1)
        return CZ_OK;
    CZ_TRY(cz_barrier(engine, barrier));
    for (size_t i = 0; i < plan->n_flats; i++) {
        if (cz_is_flat_used(engine, i))
            CZ_TRY(cz_reduce_scatter_accumulated(engine, i, err));
    }
    return CZ_OK;
}

cz_status cz_finish_accumulation(cz_engine *engine, cz_barrier_id barrier, cz_error *err)
{
    if (!engine->plan.shards_gradients)
        CZ_TRY(reduce_unsharded(engine, barrier, err));
    CZ_TRY(cz_downloads_finish(engine, err));
    return cz_follow(&engine->streams, engine->streams.compute, engine->streams.comm, err);
}

/* With zeros around each rank's shard, the step's own reduce-scatter gives the same sum again. */
static cz_status keep_only_shard(cz_engine *engine, size_t flat, cz_error *err)
{
    const cz_flat_param *layout = &engine->plan.flats[flat];
    const cz_shard_buffer *accumulated = &engine->flats[flat].accumulated;
    const cz_range shard = cz_engine_shard(engine, flat);
    for (size_t i = 0; i < layout->n_tensors; i++)
        engine->tensors[layout->tensors[i]].is_accumulated = engine->step.used[layout->tensors[i]];
    CZ_TRY(
        cz_shard_buffer_zero(accumulated, (cz_range){accumulated->range.begin, shard.begin}, err));
    return cz_shard_buffer_zero(accumulated, (cz_range){shard.end, accumulated->range.end}, err);
}

static cz_sum_part part_of(const cz_engine *engine, size_t tensor)
{
    if (!engine->step.used[tensor])
        return (cz_sum_part){0};
    const cz_place *place = &engine->plan.places[tensor];
    const cz_flat_state *flat = &engine->flats[place->flat];
    const cz_range range = cz_overlap(place->range, cz_engine_shard(engine, place->flat));
    const size_t numel = cz_range_numel(range);
    return (cz_sum_part){
        .data = numel > 0 ? cz_accumulated_at(engine, flat, tensor, range.begin) : NULL,
        .numel = numel,
        .dtype = flat->accumulated.dtype,
        .on_host = !engine->gpu || engine->plan.flats[place->flat].gradient_location == CZ_ON_HOST,
    };
}

static cz_status open_sum(cz_engine *engine, cz_sum_part *parts, cz_error *err)
{
    const size_t n_tensors = engine->params->n_tensors;
    if (engine->dp_group != engine->comm)
        return cz_fail(err, CZ_ERR_UNSUPPORTED,
                       "a pipeline's sum cannot be opened; clip it with gradient_clipping");
    CZ_TRY(cz_end_pass(engine, CZ_BARRIER_OPEN_SUM));
    CZ_TRY(cz_comm_any(engine->comm, engine->step.used, n_tensors, err));
    CZ_TRY(cz_finish_accumulation(engine, CZ_BARRIER_OPEN_SUM, err));
    for (size_t i = 0; i < engine->plan.n_flats && !engine->plan.shards_gradients; i++) {
        if (cz_is_flat_used(engine, i))
            CZ_TRY(keep_only_shard(engine, i, err));
    }
    for (size_t i = 0; i < n_tensors; i++) {
        parts[i] = part_of(engine, i);
        cz_downloads_note_change(engine, engine->plan.places[i].flat);
    }
    return cz_streams_finish(&engine->streams, err);
}

cz_status cz_engine_open_sum(cz_engine *engine, cz_sum_part *parts, cz_error *err)
{
    CZ_TRY(cz_check_running(engine, err));
    return cz_settle(engine, open_sum(engine, parts, &engine->failure.error), err);
}

void cz_reset_accumulation(cz_engine *engine)
{
    for (size_t i = 0; i < engine->params->n_tensors; i++) {
        engine->step.used[i] = false;
        engine->tensors[i].is_accumulated = false;
    }
    for (size_t i = 0; i < engine->plan.n_flats; i++)
        engine->flats[i].has_accumulated = false;
    cz_downloads_end_step(engine);
}
