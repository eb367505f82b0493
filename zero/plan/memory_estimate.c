#include "zero/plan/memory_estimate.h"

#include "core/device/disk.h"
#include "core/dtype.h"

size_t cz_holdings_total(const size_t *parts)
{
    size_t total = 0;
    for (cz_purpose purpose = 0; purpose < CZ_N_PURPOSES; purpose++)
        total += parts[purpose];
    return total;
}

size_t cz_holdings_for(const cz_holdings *held, cz_purpose purpose)
{
    return held->gpu[purpose] + held->host[purpose] + held->disk[purpose];
}

static size_t *parts_in(cz_holdings *held, const cz_plan *plan, cz_location location)
{
    if (location == CZ_ON_DISK)
        return held->disk;
    return location == CZ_ON_DEVICE && plan->on_gpu ? held->gpu : held->host;
}

static size_t held_numel(const cz_plan *plan, const cz_flat_param *flat, bool sharded)
{
    return sharded ? flat->shard_numel : flat->shard_numel * plan->n_ranks;
}

static void add_flat(cz_holdings *held, const cz_plan *plan, const cz_flat_param *flat)
{
    if (!flat->is_held)
        return;
    parts_in(held, plan, flat->weight_location)[CZ_FOR_WEIGHTS] +=
        held_numel(plan, flat, plan->shards_weights) * cz_dtype_nbytes(plan->weight_dtype);
    if (flat->frozen)
        return;
    parts_in(held, plan, flat->gradient_location)[CZ_FOR_GRADIENTS] +=
        held_numel(plan, flat, plan->shards_gradients) * cz_dtype_nbytes(plan->accumulation_dtype);
    parts_in(held, plan, flat->state_location)[CZ_FOR_STATE] += cz_state_nbytes(
        plan, held_numel(plan, flat, plan->shards_state), cz_has_masters(plan, flat));
}

cz_holdings cz_unit_holdings(const cz_plan *plan, size_t unit)
{
    cz_holdings held = {0};
    add_flat(&held, plan, &plan->flats[cz_flat_index(unit, false)]);
    add_flat(&held, plan, &plan->flats[cz_flat_index(unit, true)]);
    return held;
}

cz_holdings cz_plan_holdings(const cz_plan *plan)
{
    cz_holdings held = {0};
    for (size_t i = 0; i < plan->n_flats; i++)
        add_flat(&held, plan, &plan->flats[i]);
    held.gpu[CZ_FOR_BUFFERS] = plan->gpu_nbytes - cz_holdings_total(held.gpu);
    held.host[CZ_FOR_BUFFERS] = plan->host_nbytes - cz_holdings_total(held.host);
    return held;
}

cz_holdings cz_moving_holdings(const cz_plan *plan)
{
    cz_holdings held = cz_plan_holdings(plan);
    held.host[CZ_FOR_BUFFERS] = 0;
    if (!plan->on_gpu)
        return held;
    held.gpu[CZ_FOR_BUFFERS] -= plan->retained_nbytes + plan->receive_nbytes + plan->scratch_nbytes;
    for (size_t i = 0; i < CZ_N_PLANNED_BUFFERS; i++)
        held.gpu[CZ_FOR_BUFFERS] -= plan->gather_buffer_nbytes[i] + plan->gradient_buffer_nbytes[i];
    return held;
}

size_t cz_offload_staging_nbytes(const cz_plan *plan)
{
    return CZ_N_STAGING_SLOTS * plan->slot_nbytes + plan->swap_nbytes +
           (cz_plan_has_disk(plan) ? CZ_DISK_ALIGNMENT_NBYTES : 0);
}

size_t cz_checkpoint_nbytes(const cz_plan *plan, bool frozen, bool spills)
{
    size_t numel = 0;
    for (size_t i = frozen; i < plan->n_flats; i += CZ_FLATS_PER_UNIT)
        numel += cz_plan_whole(plan, i).end;
    return numel *
           (frozen ? cz_dtype_nbytes(spills ? CZ_FP32 : plan->weight_dtype) : 3 * sizeof(float));
}
