#include "zero/plan/memory_estimate.h"

#include "core/dtype.h"

size_t cz_holdings_total(const size_t *parts)
{
    size_t total = 0;
    for (cz_purpose purpose = 0; purpose < CZ_N_PURPOSES; purpose++)
        total += parts[purpose];
    return total;
}

static cz_holdings place(const cz_plan *plan, bool on_gpu, size_t weight_nbytes,
                         size_t gradient_nbytes, size_t state_nbytes)
{
    cz_holdings held = {0};
    size_t *weights = on_gpu && !plan->offloads_weights ? held.gpu : held.host;
    size_t *optimizer = on_gpu && !plan->offloads_state ? held.gpu : held.host;
    weights[CZ_FOR_WEIGHTS] = weight_nbytes;
    optimizer[CZ_FOR_GRADIENTS] = gradient_nbytes;
    optimizer[CZ_FOR_STATE] = state_nbytes;
    return held;
}

cz_holdings cz_plan_holdings(const cz_plan *plan, bool on_gpu)
{
    cz_holdings held =
        place(plan, on_gpu, plan->weight_nbytes, plan->gradient_nbytes, plan->state_nbytes);
    held.gpu[CZ_FOR_BUFFERS] = plan->gpu_nbytes - cz_holdings_total(held.gpu);
    held.host[CZ_FOR_BUFFERS] = plan->host_nbytes - cz_holdings_total(held.host);
    return held;
}

cz_holdings cz_moving_holdings(const cz_plan *plan, bool on_gpu)
{
    cz_holdings held = cz_plan_holdings(plan, on_gpu);
    held.host[CZ_FOR_BUFFERS] = 0;
    if (!on_gpu)
        return held;
    held.gpu[CZ_FOR_BUFFERS] -= plan->receive_nbytes;
    for (size_t i = 0; i < CZ_N_PLANNED_BUFFERS; i++)
        held.gpu[CZ_FOR_BUFFERS] -= plan->gather_buffer_nbytes[i] + plan->gradient_buffer_nbytes[i];
    return held;
}

cz_holdings cz_unit_holdings(const cz_plan *plan, const cz_settings *settings, bool on_gpu,
                             size_t unit)
{
    if (!plan->flats[cz_flat_index(unit, false)].is_held)
        return (cz_holdings){0};
    const size_t n_ranks = plan->n_ranks;
    const size_t shard_numel = plan->flats[cz_flat_index(unit, false)].shard_numel;
    const size_t state_nbytes =
        shard_numel > 0 ? plan->state_nbytes / plan->trainable_shard_numel : 0;
    return place(plan, on_gpu, cz_unit_nbytes(plan, unit) / (plan->shards_weights ? n_ranks : 1),
                 shard_numel * (plan->shards_gradients ? 1 : n_ranks) *
                     cz_dtype_nbytes(settings->accumulation_dtype),
                 shard_numel * state_nbytes);
}

size_t cz_unit_sent_nbytes(const cz_plan *plan, const cz_settings *settings, bool on_gpu,
                           size_t unit, size_t n_acquires)
{
    const size_t shard_numel = plan->flats[cz_flat_index(unit, false)].shard_numel;
    const size_t weight_nbytes = shard_numel * cz_dtype_nbytes(plan->weight_dtype);
    const size_t accumulated_nbytes = shard_numel * cz_dtype_nbytes(settings->accumulation_dtype);
    const size_t n_passes = settings->accumulation_steps;
    const size_t terms_nbytes = plan->shards_gradients ? weight_nbytes : accumulated_nbytes;

    /* NCCL is given fp32 to sum. The host's collectives widen what they receive. */
    size_t nbytes = on_gpu ? shard_numel * sizeof(float) : terms_nbytes;
    nbytes *= plan->shards_gradients ? n_passes : 1;
    if (plan->shards_weights)
        nbytes += n_passes * n_acquires * (cz_unit_nbytes(plan, unit) / plan->n_ranks);
    else
        nbytes += plan->shards_state ? weight_nbytes : accumulated_nbytes;
    return (plan->n_ranks - 1) * nbytes; /* A shard goes to every other rank. */
}

size_t cz_tied_sent_nbytes(const cz_params *params, const cz_plan *plan,
                           const cz_settings *settings, size_t unit)
{
    const size_t n_others = (size_t)__builtin_popcountll(cz_unit_stages(params, unit)) - 1;
    const size_t shard_numel = plan->flats[cz_flat_index(unit, false)].shard_numel;
    return n_others * shard_numel * (plan->shards_state ? 1 : plan->n_ranks) *
           cz_dtype_nbytes(settings->accumulation_dtype);
}

size_t cz_checkpoint_nbytes(const cz_plan *plan, bool frozen, bool spills)
{
    size_t numel = 0;
    for (size_t i = frozen; i < plan->n_flats; i += CZ_FLATS_PER_UNIT)
        numel += cz_plan_whole(plan, i).end;
    return numel *
           (frozen ? cz_dtype_nbytes(spills ? CZ_FP32 : plan->weight_dtype) : 3 * sizeof(float));
}
