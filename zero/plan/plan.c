#include "zero/plan/plan.h"

#include <string.h>

#include "core/comm/comm.h"
#include "core/dtype.h"
#include "core/memory.h"
#include "zero/plan/placement.h"

/* Tensors and shards start at multiples of this: 64 bytes or more in any type. */
#define ALIGNMENT_NUMEL 32

_Static_assert(ALIGNMENT_NUMEL % CZ_BLOCK_NUMEL == 0, "no shard may cut a block of 8-bit state");

/* Sorts the tensors into their flat parameters, keeping the order of declaration. */
static void assign_tensors(const cz_params *params, cz_plan *plan)
{
    for (size_t i = 0; i < params->n_tensors; i++) {
        plan->places[i].flat = cz_flat_index(params->tensors[i].unit, params->tensors[i].frozen);
        plan->flats[plan->places[i].flat].n_tensors++;
    }
    size_t *next = plan->order;
    for (size_t i = 0; i < plan->n_flats; i++) {
        const size_t n_tensors = plan->flats[i].n_tensors;
        const cz_stage_set stages = cz_unit_stages(params, i / CZ_FLATS_PER_UNIT);
        plan->flats[i] = (cz_flat_param){
            .frozen = i % CZ_FLATS_PER_UNIT != 0,
            .tensors = next,
            .is_held = cz_stages_have(stages, plan->pipeline_stage),
            .home = cz_lowest_stage(stages),
        };
        next += n_tensors;
    }
    for (size_t i = 0; i < params->n_tensors; i++) {
        cz_flat_param *flat = &plan->flats[plan->places[i].flat];
        flat->tensors[flat->n_tensors++] = i;
    }
}

static void lay_out(const cz_params *params, cz_plan *plan, cz_flat_param *flat)
{
    size_t end = 0;
    for (size_t i = 0; i < flat->n_tensors; i++) {
        const size_t numel = params->tensors[flat->tensors[i]].numel;
        const size_t begin = cz_round_up(end, ALIGNMENT_NUMEL);
        end = begin + numel;
        plan->places[flat->tensors[i]].range = (cz_range){begin, end};
        plan->trainable_numel += flat->frozen ? 0 : numel;
    }
    flat->shard_numel = cz_round_up(cz_divide_up(end, plan->n_ranks), ALIGNMENT_NUMEL);
}

static void line_up_shards(cz_plan *plan)
{
    size_t saved_numel[CZ_MAX_PIPELINE_STAGES][CZ_FLATS_PER_UNIT] = {0};
    for (size_t i = 0; i < plan->n_flats; i++) {
        cz_flat_param *flat = &plan->flats[i];
        size_t *held = flat->frozen ? &plan->frozen_shard_numel : &plan->trainable_shard_numel;
        if (!flat->frozen && flat->n_tensors > 0)
            plan->first_trainable_pipeline_stage =
                cz_min(plan->first_trainable_pipeline_stage, flat->home);
        flat->held_offset = *held;
        *held += flat->is_held ? flat->shard_numel : 0;
        flat->saved_offset = saved_numel[flat->home][flat->frozen];
        saved_numel[flat->home][flat->frozen] += flat->shard_numel;
    }
    memcpy(plan->saved_numel, saved_numel[plan->pipeline_stage], sizeof plan->saved_numel);
}

size_t cz_state_nbytes(const cz_plan *plan, size_t numel, bool with_masters)
{
    const size_t master_nbytes = with_masters ? numel * cz_dtype_nbytes(cz_master_dtype(plan)) : 0;
    if (plan->has_8bit_state)
        return master_nbytes + numel / CZ_BLOCK_NUMEL * sizeof(cz_state_block);
    return master_nbytes + 2 * numel * sizeof(float);
}

size_t cz_whole_nbytes(const cz_plan *plan, size_t flat)
{
    return cz_plan_whole(plan, flat).end * cz_dtype_nbytes(plan->weight_dtype);
}

size_t cz_unit_nbytes(const cz_plan *plan, size_t unit)
{
    return cz_whole_nbytes(plan, cz_flat_index(unit, false)) +
           cz_whole_nbytes(plan, cz_flat_index(unit, true));
}

static cz_location location_of(cz_offload_device device, bool on_gpu)
{
    if (device == CZ_OFFLOAD_NVME)
        return CZ_ON_DISK;
    return device == CZ_OFFLOAD_CPU && on_gpu ? CZ_ON_HOST : CZ_ON_DEVICE;
}

/* The ZeRO stage only says what is sharded, and offload only where it lives. */
static cz_plan choose_sharding(const cz_settings *settings, size_t n_ranks, bool on_gpu)
{
    const bool several = n_ranks > 1;
    cz_plan plan = {
        .n_ranks = n_ranks,
        .on_gpu = on_gpu,
        .weight_dtype = settings->weight_dtype,
        .accumulation_dtype = settings->accumulation_dtype,
        .has_8bit_state = settings->has_8bit_state,
        .state_location = location_of(settings->offload_optimizer, on_gpu),
        .weight_location = location_of(settings->offload_param, on_gpu),
    };
    /* Weights are updated where they are kept. */
    if (on_gpu && plan.weight_location != CZ_ON_DEVICE && plan.state_location == CZ_ON_DEVICE)
        plan.state_location = CZ_ON_HOST;
    plan.shards_state = several && settings->stage >= 1;
    plan.shards_gradients = (on_gpu && plan.state_location != CZ_ON_DEVICE) ||
                            (several && (settings->stage >= 2 || settings->offload_optimizer));
    plan.shards_weights = plan.weight_location != CZ_ON_DEVICE || (several && settings->stage >= 3);
    plan.accumulates_in_place =
        !plan.shards_gradients && plan.accumulation_dtype == plan.weight_dtype;
    return plan;
}

double cz_trainable_element_nbytes(const cz_settings *settings)
{
    const cz_plan plan = choose_sharding(settings, 1, false);
    const bool has_masters = cz_has_masters(&plan, &(cz_flat_param){0});
    return (double)(cz_dtype_nbytes(plan.weight_dtype) + cz_dtype_nbytes(plan.accumulation_dtype)) +
           (double)cz_state_nbytes(&plan, CZ_BLOCK_NUMEL, has_masters) / CZ_BLOCK_NUMEL;
}

cz_status cz_plan_make(const cz_params *params, const cz_settings *settings, size_t pipeline_stage,
                       size_t n_ranks, bool on_gpu, cz_plan *out, cz_error *err)
{
    *out = choose_sharding(settings, n_ranks, on_gpu);
    out->pipeline_stage = pipeline_stage;
    out->first_trainable_pipeline_stage = SIZE_MAX;
    out->n_flats = params->n_units * CZ_FLATS_PER_UNIT;
    CZ_TRY(CZ_NEW(out->flats, out->n_flats, err));
    CZ_TRY(CZ_NEW(out->places, params->n_tensors, err));
    CZ_TRY(CZ_NEW(out->order, params->n_tensors, err));
    CZ_TRY(CZ_NEW(out->retained_offsets, params->n_units, err));
    for (size_t unit = 0; unit < params->n_units; unit++)
        out->retained_offsets[unit] = SIZE_MAX;
    assign_tensors(params, out);
    for (size_t i = 0; i < out->n_flats; i++)
        lay_out(params, out, &out->flats[i]);
    line_up_shards(out);
    cz_place_flats(params, settings, out);
    return CZ_OK;
}

void cz_plan_clear(cz_plan *plan)
{
    free(plan->retained_offsets);
    free(plan->order);
    free(plan->places);
    free(plan->flats);
    *plan = (cz_plan){0};
}
