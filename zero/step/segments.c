#include "zero/step/segments.h"

#include <string.h>

#include "core/memory.h"
#include "zero/engine/engine.h"

cz_status cz_segment_list_init(cz_segment_list *list, size_t n_tensors, cz_error *err)
{
    CZ_TRY(CZ_NEW(list->segments, n_tensors, err));
    CZ_TRY(CZ_NEW(list->tensors, n_tensors, err));
    return CZ_NEW(list->sums, n_tensors, err);
}

void cz_segment_list_clear(cz_segment_list *list)
{
    free(list->sums);
    free(list->tensors);
    free(list->segments);
}

static cz_segment *add_segment(const cz_engine *engine, cz_segment_list *list, size_t tensor,
                               const cz_flat_state *state, cz_range range)
{
    cz_segment *segment = &list->segments[list->count];
    list->tensors[list->count++] = tensor;
    *segment = (cz_segment){.numel = cz_range_numel(range),
                            .grad = cz_accumulated_at(engine, state, tensor, range.begin)};
    return segment;
}

void cz_list_gradients(const cz_engine *engine, size_t flat, const bool *only,
                       cz_segment_list *list)
{
    const cz_flat_param *layout = &engine->plan.flats[flat];
    for (size_t i = 0; i < layout->n_tensors; i++) {
        const size_t tensor = layout->tensors[i];
        const cz_range range =
            cz_overlap(engine->plan.places[tensor].range, cz_owned_shard(engine, flat));
        if ((!only || only[tensor]) && cz_range_numel(range) > 0)
            add_segment(engine, list, tensor, &engine->flats[flat], range);
    }
}

cz_status cz_sum_squares(cz_engine *engine, const cz_optim_kernels *kernels,
                         const cz_segment_list *list, cz_error *err)
{
    CZ_TRY(kernels->sum_squares(kernels->context, engine->plan.accumulation_dtype, list->segments,
                                list->count, list->sums, err));
    for (size_t i = 0; i < list->count; i++)
        engine->step.sums_of_squares[list->tensors[i]] = list->sums[i];
    return CZ_OK;
}

cz_range cz_updated_part(const cz_engine *engine, size_t tensor, cz_range range)
{
    const bool is_updated = engine->step.updated[tensor];
    return is_updated ? cz_overlap(engine->plan.places[tensor].range, range) : (cz_range){0, 0};
}

static const cz_update_numbers *hyperparams_for(const cz_engine *engine, size_t tensor)
{
    return &engine->hyperparams.current[engine->params->tensors[tensor].group];
}

static void point_at_state(cz_segment *segment, const cz_flat_state *state, size_t position)
{
    const cz_shard_buffer *masters = cz_masters_of(state);
    if (masters->dtype == CZ_FP32)
        segment->master = cz_shard_buffer_at(masters, position);
    if (state->weights.dtype != CZ_FP32)
        segment->weight = cz_shard_buffer_at(cz_updated_weights(state), position);
    if (cz_has_blocks(state)) {
        segment->blocks = cz_shard_buffer_at(&state->state[CZ_STATE_BLOCKS], position);
    } else {
        segment->exp_avg = cz_shard_buffer_at(&state->state[CZ_ROLE_EXP_AVG], position);
        segment->exp_avg_sq = cz_shard_buffer_at(&state->state[CZ_ROLE_EXP_AVG_SQ], position);
    }
}

void cz_list_updates(const cz_engine *engine, size_t flat, const cz_flat_state *state,
                     cz_range range, cz_segment_list *list)
{
    const cz_flat_param *layout = &engine->plan.flats[flat];
    for (size_t i = 0; i < layout->n_tensors; i++) {
        const size_t tensor = layout->tensors[i];
        const cz_range part = cz_updated_part(engine, tensor, range);
        if (cz_range_numel(part) == 0)
            continue;
        const char *name = cz_tensor_name(&engine->params->tensors[tensor]);
        cz_segment *segment = add_segment(engine, list, tensor, state, part);
        point_at_state(segment, state, part.begin);
        segment->learning_rate = hyperparams_for(engine, tensor)->learning_rate;
        segment->weight_decay = hyperparams_for(engine, tensor)->weight_decay;
        segment->step = engine->tensors[tensor].n_updates;
        segment->seed = segment->blocks ? cz_hash_bytes(0, name, strlen(name)) : 0;
        segment->first = part.begin - engine->plan.places[tensor].range.begin;
    }
}

/* One call of the kernel takes all neighbours with the same betas and eps. */
cz_status cz_run_adamw(const cz_engine *engine, const cz_optim_kernels *kernels,
                       const cz_segment_list *list, cz_error *err)
{
    for (size_t begin = 0, end = 0; begin < list->count; begin = end) {
        const cz_update_numbers *hyperparams = hyperparams_for(engine, list->tensors[begin]);
        while (end < list->count &&
               cz_can_update_together(hyperparams, hyperparams_for(engine, list->tensors[end])))
            end++;
        const cz_adamw adamw = {
            .grad_dtype = engine->plan.accumulation_dtype,
            .weight_dtype = engine->plan.weight_dtype,
            .grad_factor = engine->step.grad_factor,
            .beta1 = hyperparams->beta1,
            .beta2 = hyperparams->beta2,
            .eps = hyperparams->eps,
            .bias_correction = engine->settings.bias_correction,
            .l2_decay = engine->settings.l2_decay,
        };
        CZ_TRY(kernels->adamw(kernels->context, &adamw, list->segments + begin, end - begin, err));
    }
    return CZ_OK;
}
