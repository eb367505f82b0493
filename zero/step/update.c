#include "zero/step/update.h"

#include "zero/engine/engine.h"
#include "zero/engine/streams.h"
#include "zero/step/all_gather.h"
#include "zero/step/hyperparams.h"
#include "zero/step/negotiate.h"
#include "zero/step/offload.h"

static const cz_update_numbers *hyperparams_for(const cz_engine *engine, size_t tensor)
{
    return &engine->hyperparams.current[engine->params->tensors[tensor].group];
}

static cz_segment make_segment(const cz_engine *engine, size_t tensor, cz_range range)
{
    const cz_flat_state *flat = &engine->flats[engine->plan.places[tensor].flat];
    const cz_update_numbers *hyperparams = hyperparams_for(engine, tensor);
    return (cz_segment){
        .numel = cz_range_numel(range),
        .grad = cz_shard_buffer_at(&flat->accumulated, range.begin),
        .master = cz_shard_buffer_at(cz_state_buffer(flat, CZ_ROLE_WEIGHT), range.begin),
        .exp_avg = cz_shard_buffer_at(&flat->state[CZ_ROLE_EXP_AVG], range.begin),
        .exp_avg_sq = cz_shard_buffer_at(&flat->state[CZ_ROLE_EXP_AVG_SQ], range.begin),
        .weight = cz_shard_buffer_exists(&flat->state[CZ_ROLE_WEIGHT])
                      ? cz_shard_buffer_at(&flat->weights, range.begin)
                      : NULL,
        .learning_rate = hyperparams->learning_rate,
        .weight_decay = hyperparams->weight_decay,
        .step = engine->tensors[tensor].n_updates + 1,
    };
}

size_t cz_list_segments(cz_engine *engine, const cz_update_numbers *like)
{
    size_t n_segments = 0;
    for (size_t i = 0; i < engine->params->n_tensors; i++) {
        const cz_place *place = &engine->plan.places[i];
        const cz_range range = cz_overlap(place->range, like ? cz_updated_range(engine, place->flat)
                                                             : cz_owned_shard(engine, place->flat));
        const bool belongs = !like || cz_can_update_together(like, hyperparams_for(engine, i));
        if (engine->step.used[i] && belongs && cz_range_numel(range) > 0)
            engine->step.segments[n_segments++] = make_segment(engine, i, range);
    }
    return n_segments;
}

/* Updates all groups with the betas and eps of `group` in one call, if it is the first of them. */
static cz_status update_groups(cz_engine *engine, size_t group, double clip_factor, cz_error *err)
{
    const cz_settings *settings = &engine->settings;
    const cz_plan *plan = &engine->plan;
    const cz_update_numbers *hyperparams = &engine->hyperparams.current[group];
    for (size_t earlier = 0; earlier < group; earlier++) {
        if (cz_can_update_together(&engine->hyperparams.current[earlier], hyperparams))
            return CZ_OK;
    }
    const cz_adamw adamw = {
        .grad_dtype = settings->accumulation_dtype,
        .weight_dtype = settings->weight_dtype,
        .grad_factor = clip_factor / engine->step.loss_scale.scale,
        .beta1 = hyperparams->beta1,
        .beta2 = hyperparams->beta2,
        .eps = hyperparams->eps,
        .bias_correction = settings->bias_correction,
        .l2_decay = settings->l2_decay,
    };
    const size_t n_segments = cz_list_segments(engine, hyperparams);
    const cz_optim_kernels *kernels = &engine->kernels;
    return plan->state_location
               ? cz_offload_update(engine, &adamw, n_segments, err)
               : kernels->adamw(kernels->context, &adamw, engine->step.segments, n_segments, err);
}

cz_status cz_update_weights(cz_engine *engine, double clip_factor, cz_error *err)
{
    const cz_plan *plan = &engine->plan;
    for (size_t group = 0; group < engine->params->n_groups; group++)
        CZ_TRY(update_groups(engine, group, clip_factor, err));
    for (size_t i = 0; i < engine->params->n_tensors; i++)
        engine->tensors[i].n_updates += engine->step.used[i];
    engine->step.n_updates++;

    CZ_TRY(cz_barrier(engine, CZ_BARRIER_STEP));
    CZ_TRY(cz_follow(&engine->streams, engine->streams.comm, engine->streams.compute, err));
    if (!plan->shards_state || plan->shards_weights)
        return CZ_OK;
    for (size_t i = 0; i < plan->n_flats; i++) {
        if (cz_is_flat_used(engine, i))
            CZ_TRY(cz_all_gather_weights(engine, i, err));
    }
    return CZ_OK;
}
