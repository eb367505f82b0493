#include "zero/step/accumulation.h"

#include "zero/engine/checks.h"
#include "zero/engine/engine.h"
#include "zero/engine/shard_buffer.h"
#include "zero/engine/streams.h"
#include "zero/offload/download.h"
#include "zero/step/early_reduce.h"
#include "zero/step/end_pass.h"
#include "zero/step/failure.h"
#include "zero/step/hyperparams.h"
#include "zero/step/negotiate.h"
#include "zero/step/weights.h"

/* The ranks nearly always agree, and then the barrier's exchange is the only one. */
cz_status cz_end_accumulation(cz_engine *engine, cz_barrier_id barrier, cz_error *err)
{
    cz_step_state *step = &engine->step;
    const size_t n_tensors = engine->params->n_tensors;
    const size_t n_flats = engine->plan.n_flats;
    CZ_TRY(cz_close_pass(engine, barrier));
    for (size_t i = 0; i < n_flats; i++)
        step->is_unreduced[i] = !engine->flats[i].is_reduced;

    const uint64_t hyperparams = barrier == CZ_BARRIER_STEP ? cz_hyperparams_hash(engine) : 0;
    uint64_t digest = cz_hash_bytes(hyperparams, step->used, n_tensors * sizeof *step->used);
    digest = cz_hash_bytes(digest, step->is_unreduced, n_flats * sizeof *step->is_unreduced);
    bool are_same = false;
    CZ_TRY(cz_barrier_compare(engine, barrier, digest, &are_same));
    CZ_TRY(cz_align_gathered(engine, err));
    if (are_same)
        return CZ_OK;
    CZ_TRY(cz_require_same(engine, hyperparams, "learning rates or the like", err));
    CZ_TRY(cz_comm_any(engine->comm, step->used, n_tensors, err));
    if (engine->plan.shards_gradients)
        return CZ_OK;
    return cz_comm_any(engine->dp_group, step->is_unreduced, n_flats, err);
}

/* For gradients that each rank has accumulated whole, as in stages 0 and 1. */
static cz_status reduce_unsharded(cz_engine *engine, cz_error *err)
{
    for (size_t i = 0; i < engine->plan.n_flats; i++) {
        const bool has_others = engine->plan.n_ranks > 1 || cz_is_flat_tied(engine, i);
        if (has_others && engine->step.is_unreduced[i] && cz_is_flat_used(engine, i))
            CZ_TRY(cz_reduce_accumulated(engine, i, err));
    }
    return CZ_OK;
}

cz_status cz_finish_accumulation(cz_engine *engine, cz_error *err)
{
    if (!engine->plan.shards_gradients)
        CZ_TRY(reduce_unsharded(engine, err));
    CZ_TRY(cz_downloads_finish(engine, err));
    return cz_follow(&engine->streams, engine->streams.compute, engine->streams.comm, err);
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
    CZ_TRY(cz_end_accumulation(engine, CZ_BARRIER_OPEN_SUM, err));
    CZ_TRY(cz_finish_accumulation(engine, err));
    /* In stage 0, each rank needs the changes to the others' parts too. */
    for (size_t i = 0; i < engine->plan.n_flats && !engine->plan.shards_state; i++)
        CZ_TRY(cz_reopen_accumulated(engine, i, err));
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
        engine->flats[i].has_accumulated = engine->flats[i].is_reduced = false;
    engine->step.has_ended_early_reduce = false;
    cz_downloads_end_step(engine);
}
