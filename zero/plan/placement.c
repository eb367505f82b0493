#include "zero/plan/placement.h"

#include <string.h>

#include "core/device/disk.h"
#include "core/dtype.h"
#include "optim/gpu.h"
#include "zero/plan/memory_estimate.h"
#include "zero/plan/retention.h"
#include "zero/plan/scratch.h"

/* An offloaded shard is updated in several windows, so that moving one overlaps work on another. */
#define WINDOWS_PER_SHARD 8
#define MAX_HOST_WINDOW_NBYTES (32 * CZ_MIB) /* Of weights. */
#define MAX_DISK_WINDOW_NUMEL (2 * CZ_MIB)
/* This many elements fill whole pages of the disk in every array of the state. */
#define DISK_WINDOW_ALIGNMENT_NUMEL ((size_t)16384)

_Static_assert(DISK_WINDOW_ALIGNMENT_NUMEL / CZ_BLOCK_NUMEL * sizeof(cz_state_block) %
                       CZ_DISK_ALIGNMENT_NBYTES ==
                   0,
               "a window's blocks must fill whole pages");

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

/* None of this depends on which flat parameters are offloaded. */
static void size_device_buffers(const cz_params *params, cz_plan *plan)
{
    const size_t n_turns = plan->on_gpu ? 2 : 1;
    size_t largest_shard_numel = 0;
    memset(plan->gather_buffer_nbytes, 0, sizeof plan->gather_buffer_nbytes);
    memset(plan->gradient_buffer_nbytes, 0, sizeof plan->gradient_buffer_nbytes);
    for (size_t unit = 0; unit < params->n_units; unit++) {
        const size_t trainable = cz_flat_index(unit, false);
        if (!plan->flats[trainable].is_held)
            continue;
        const bool tied = is_tied(params, plan, unit);
        if (plan->shards_weights && !cz_is_retained(plan, unit))
            offer_unit(plan->gather_buffer_nbytes, n_turns, cz_unit_nbytes(plan, unit), tied);
        if (!plan->accumulates_in_place)
            offer_unit(plan->gradient_buffer_nbytes, n_turns, cz_whole_nbytes(plan, trainable),
                       tied);
        largest_shard_numel = cz_max(largest_shard_numel, plan->flats[trainable].shard_numel);
    }
    const bool is_alone = plan->n_ranks == 1 && !cz_params_are_staged(params);
    plan->flags_nbytes = is_alone ? 0 : params->n_tensors * sizeof(bool);
    if (plan->on_gpu && plan->state_location != CZ_ON_DEVICE && plan->n_ranks > 1)
        plan->receive_nbytes = largest_shard_numel * cz_dtype_nbytes(plan->accumulation_dtype);
}

static size_t device_buffer_nbytes(const cz_plan *plan)
{
    size_t nbytes =
        plan->retained_nbytes + plan->receive_nbytes + plan->scratch_nbytes + plan->flags_nbytes;
    for (size_t i = 0; i < CZ_N_PLANNED_BUFFERS; i++)
        nbytes += plan->gather_buffer_nbytes[i] + plan->gradient_buffer_nbytes[i];
    if (plan->on_gpu)
        nbytes += CZ_GPU_KERNELS_NBYTES;
    return nbytes;
}

static void offload_all(cz_plan *plan)
{
    for (size_t i = 0; i < plan->n_flats; i++) {
        cz_flat_param *flat = &plan->flats[i];
        if (!flat->is_held || flat->shard_numel == 0)
            continue;
        flat->weight_location = plan->weight_location;
        flat->state_location = flat->frozen ? CZ_ON_DEVICE : plan->state_location;
        flat->gradient_location = plan->on_gpu && cz_is_offloaded(flat) ? CZ_ON_HOST : CZ_ON_DEVICE;
    }
}

static size_t unit_gpu_nbytes(const cz_plan *plan, size_t unit)
{
    return cz_holdings_total(cz_unit_holdings(plan, unit).gpu);
}

/* What may come back to the device: bytes with an automatic ratio, and otherwise elements. */
static size_t count_spare(const cz_settings *settings, const cz_plan *plan)
{
    if (!settings->has_auto_ratio)
        return (size_t)((1 - settings->offload_ratio) * (double)plan->trainable_shard_numel);
    if (!plan->on_gpu)
        return 0;
    size_t nbytes = device_buffer_nbytes(plan);
    for (size_t unit = 0; unit < plan->n_flats / CZ_FLATS_PER_UNIT; unit++)
        nbytes += unit_gpu_nbytes(plan, unit);
    return settings->max_gpu_nbytes - cz_min(nbytes, settings->max_gpu_nbytes);
}

/* The first units come back first: the backward pass gives their gradients last, and the forward
 * pass needs their weights first. */
static void keep_on_device(const cz_settings *settings, cz_plan *plan)
{
    size_t spare = count_spare(settings, plan);
    for (size_t unit = 0; spare > 0 && unit < plan->n_flats / CZ_FLATS_PER_UNIT; unit++) {
        cz_flat_param *flat = &plan->flats[cz_flat_index(unit, false)];
        if (!cz_is_offloaded(flat))
            continue;
        const cz_flat_param offloaded = *flat;
        const size_t offloaded_nbytes = unit_gpu_nbytes(plan, unit);
        flat->weight_location = flat->state_location = flat->gradient_location = CZ_ON_DEVICE;
        const size_t cost = settings->has_auto_ratio
                                ? unit_gpu_nbytes(plan, unit) - offloaded_nbytes
                                : flat->shard_numel;
        if (cost <= spare)
            spare -= cost;
        else
            *flat = offloaded;
    }
}

static void size_windows(cz_plan *plan, size_t largest_shard_numel)
{
    const size_t width = cz_dtype_nbytes(plan->weight_dtype);
    const size_t numel = cz_max(largest_shard_numel / WINDOWS_PER_SHARD, 1);
    if (cz_plan_has_disk(plan))
        plan->window_numel =
            cz_min(MAX_DISK_WINDOW_NUMEL, cz_round_up(numel, DISK_WINDOW_ALIGNMENT_NUMEL));
    else
        plan->window_numel =
            cz_min(MAX_HOST_WINDOW_NBYTES / width, cz_round_up(numel, CZ_BLOCK_NUMEL));
    plan->slot_nbytes = plan->window_numel * width;
    if (plan->state_location == CZ_ON_DISK)
        plan->slot_nbytes += cz_state_nbytes(plan, plan->window_numel, true);
}

static void size_staging(cz_plan *plan)
{
    size_t largest_shard_numel = 0;
    size_t unit_nbytes = 0;
    for (size_t i = 0; i < plan->n_flats; i++) {
        const cz_flat_param *flat = &plan->flats[i];
        if (cz_is_offloaded(flat)) {
            plan->offloaded_numel += flat->shard_numel;
            largest_shard_numel = cz_max(largest_shard_numel, flat->shard_numel);
        }
        if (i % CZ_FLATS_PER_UNIT == 0)
            unit_nbytes = 0;
        if (flat->weight_location == CZ_ON_DISK)
            unit_nbytes += cz_round_up(flat->shard_numel * cz_dtype_nbytes(plan->weight_dtype),
                                       CZ_DISK_ALIGNMENT_NBYTES);
        plan->swap_nbytes = cz_max(plan->swap_nbytes, unit_nbytes);
    }
    if (largest_shard_numel > 0)
        size_windows(plan, largest_shard_numel);
}

static void count_bytes(cz_plan *plan)
{
    const size_t n_disks =
        (size_t)(plan->state_location == CZ_ON_DISK) + (plan->weight_location == CZ_ON_DISK);
    plan->working_nbytes = cz_offload_staging_nbytes(plan) + n_disks * CZ_DISK_HOST_NBYTES +
                           device_buffer_nbytes(plan);
    plan->gpu_nbytes = plan->on_gpu ? device_buffer_nbytes(plan) : 0;
    plan->host_nbytes = plan->working_nbytes - plan->gpu_nbytes;
    for (size_t unit = 0; unit < plan->n_flats / CZ_FLATS_PER_UNIT; unit++) {
        const cz_holdings held = cz_unit_holdings(plan, unit);
        plan->weight_nbytes += cz_holdings_for(&held, CZ_FOR_WEIGHTS);
        plan->gradient_nbytes += cz_holdings_for(&held, CZ_FOR_GRADIENTS);
        plan->state_nbytes += cz_holdings_for(&held, CZ_FOR_STATE);
        plan->gpu_nbytes += cz_holdings_total(held.gpu);
        plan->host_nbytes += cz_holdings_total(held.host);
        plan->disk_nbytes += cz_holdings_total(held.disk);
    }
    plan->snapshot_nbytes = cz_state_nbytes(plan, plan->saved_numel[false], true);
}

void cz_place_flats(const cz_params *params, const cz_settings *settings, cz_plan *plan)
{
    cz_plan_scratch(params, settings, plan);
    size_device_buffers(params, plan);
    offload_all(plan);
    if (settings->offload_optimizer)
        keep_on_device(settings, plan);
    /* Only now, so that what is offloaded does not depend on it. */
    cz_choose_retained(plan, settings->max_retained_nbytes);
    size_device_buffers(params, plan);
    size_staging(plan);
    count_bytes(plan);
}
