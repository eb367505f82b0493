#include "zero/plan/plan.h"

#include <string.h>

#include "core/comm/comm.h"
#include "core/device/module.h"
#include "core/memory.h"
#include "optim/gpu.h"

/* Tensors and shards start at multiples of this: 64 bytes or more in any type. */
#define ALIGNMENT_NUMEL 32

/* An offloaded shard moves in several chunks, so that copying one overlaps work on another. */
#define CHUNKS_PER_SHARD 8
#define MAX_CHUNK_NBYTES (32 * CZ_MIB)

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

static size_t held_numel(const cz_plan *plan, size_t shard_numel, bool sharded)
{
    return sharded ? shard_numel : shard_numel * plan->n_ranks;
}

static size_t state_element_nbytes(bool has_masters)
{
    return (has_masters ? 3 : 2) * sizeof(float);
}

size_t cz_trainable_element_nbytes(const cz_settings *settings)
{
    return cz_dtype_nbytes(settings->weight_dtype) + cz_dtype_nbytes(settings->accumulation_dtype) +
           state_element_nbytes(settings->weight_dtype != CZ_FP32);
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

static bool is_tied(const cz_params *params, const cz_plan *plan, size_t unit)
{
    for (size_t i = cz_flat_index(unit, false); i <= cz_flat_index(unit, true); i++) {
        for (size_t j = 0; j < plan->flats[i].n_tensors; j++) {
            if (params->tensors[plan->flats[i].tensors[j]].names.count > 1)
                return true;
        }
    }
    return false;
}

/* Keeps the largest tied unit in buffer 0, and the largest of all others in the next `n_turns`. */
static void offer_unit(size_t *sizes, size_t n_turns, size_t nbytes, bool tied)
{
    for (size_t i = tied ? 0 : 1; i <= n_turns; i++) {
        const size_t smaller = cz_min(sizes[i], nbytes);
        sizes[i] = cz_max(sizes[i], nbytes);
        nbytes = smaller;
    }
}

static void size_working_memory(const cz_params *params, const cz_settings *settings, bool on_gpu,
                                cz_plan *plan)
{
    const size_t n_turns = on_gpu ? 2 : 1;
    size_t largest_shard_numel = 0;
    for (size_t unit = 0; unit < params->n_units; unit++) {
        const size_t trainable = cz_flat_index(unit, false);
        if (!plan->flats[trainable].is_held)
            continue;
        const bool tied = is_tied(params, plan, unit);
        if (plan->shards_weights)
            offer_unit(plan->gather_buffer_nbytes, n_turns, cz_unit_nbytes(plan, unit), tied);
        if (!plan->accumulates_in_place)
            offer_unit(plan->gradient_buffer_nbytes, n_turns, cz_whole_nbytes(plan, trainable),
                       tied);
        largest_shard_numel = cz_max(largest_shard_numel, plan->flats[trainable].shard_numel);
    }
    const bool is_alone = plan->n_ranks == 1 && !cz_params_are_staged(params);
    plan->flags_nbytes = is_alone ? 0 : params->n_tensors * sizeof(bool);
    if (!plan->offloads_state)
        return;
    const size_t chunk_numel = cz_max(largest_shard_numel / CHUNKS_PER_SHARD, 1);
    plan->chunk_nbytes = cz_min(MAX_CHUNK_NBYTES, cz_round_up(chunk_numel, ALIGNMENT_NUMEL) *
                                                      cz_dtype_nbytes(plan->weight_dtype));
    if (plan->n_ranks > 1)
        plan->receive_nbytes = largest_shard_numel * cz_dtype_nbytes(settings->accumulation_dtype);
}

static void count_bytes(const cz_settings *settings, bool on_gpu, cz_plan *plan)
{
    const size_t trainable = plan->trainable_shard_numel;
    plan->weight_nbytes =
        held_numel(plan, trainable + plan->frozen_shard_numel, plan->shards_weights) *
        cz_dtype_nbytes(plan->weight_dtype);
    plan->gradient_nbytes = held_numel(plan, trainable, plan->shards_gradients) *
                            cz_dtype_nbytes(settings->accumulation_dtype);
    plan->state_nbytes =
        held_numel(plan, trainable, plan->shards_state) * state_element_nbytes(plan->has_masters);

    const size_t staging_nbytes = CZ_N_STAGING_CHUNKS * plan->chunk_nbytes;
    plan->working_nbytes = staging_nbytes + plan->receive_nbytes;
    for (size_t i = 0; i < CZ_N_PLANNED_BUFFERS; i++)
        plan->working_nbytes += plan->gather_buffer_nbytes[i] + plan->gradient_buffer_nbytes[i];
    plan->working_nbytes += plan->flags_nbytes;
    if (on_gpu && !plan->offloads_state)
        plan->working_nbytes += CZ_GPU_KERNELS_NBYTES;
    if (on_gpu && plan->n_ranks > 1)
        plan->working_nbytes += CZ_COLLECTIVES_NBYTES;

    const size_t optimizer_nbytes = plan->gradient_nbytes + plan->state_nbytes;
    const size_t total_nbytes = plan->weight_nbytes + optimizer_nbytes + plan->working_nbytes;
    const size_t offloaded_nbytes = staging_nbytes + (plan->offloads_state ? optimizer_nbytes : 0) +
                                    (plan->offloads_weights ? plan->weight_nbytes : 0);
    plan->host_nbytes = on_gpu ? offloaded_nbytes : total_nbytes;
    plan->gpu_nbytes = total_nbytes - plan->host_nbytes;
    plan->snapshot_nbytes = plan->saved_numel[false] * 3 * sizeof(float);
}

/* The ZeRO stage only says what is sharded, and offload only where it lives. */
static cz_plan choose_places(const cz_settings *settings, size_t n_ranks, bool on_gpu)
{
    const bool several = n_ranks > 1;
    cz_plan plan = {.n_ranks = n_ranks, .weight_dtype = settings->weight_dtype};
    plan.offloads_weights = on_gpu && settings->offload_param;
    plan.offloads_state = (on_gpu && settings->offload_optimizer) || plan.offloads_weights;
    plan.shards_state = several && settings->stage >= 1;
    plan.shards_gradients =
        plan.offloads_state || (several && (settings->stage >= 2 || settings->offload_optimizer));
    plan.shards_weights = plan.offloads_weights || (several && settings->stage >= 3);
    plan.accumulates_in_place =
        !plan.shards_gradients && settings->accumulation_dtype == plan.weight_dtype;
    plan.has_masters = plan.weight_dtype != CZ_FP32 || plan.offloads_state != plan.offloads_weights;
    return plan;
}

cz_status cz_plan_make(const cz_params *params, const cz_settings *settings, size_t pipeline_stage,
                       size_t n_ranks, bool on_gpu, cz_plan *out, cz_error *err)
{
    *out = choose_places(settings, n_ranks, on_gpu);
    out->pipeline_stage = pipeline_stage;
    out->first_trainable_pipeline_stage = SIZE_MAX;
    out->n_flats = params->n_units * CZ_FLATS_PER_UNIT;
    CZ_TRY(CZ_NEW(out->flats, out->n_flats, err));
    CZ_TRY(CZ_NEW(out->places, params->n_tensors, err));
    CZ_TRY(CZ_NEW(out->order, params->n_tensors, err));
    assign_tensors(params, out);
    for (size_t i = 0; i < out->n_flats; i++)
        lay_out(params, out, &out->flats[i]);
    line_up_shards(out);
    size_working_memory(params, settings, on_gpu, out);
    count_bytes(settings, on_gpu, out);
    return CZ_OK;
}

void cz_plan_clear(cz_plan *plan)
{
    free(plan->order);
    free(plan->places);
    free(plan->flats);
    *plan = (cz_plan){0};
}
