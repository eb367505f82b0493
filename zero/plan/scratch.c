#include "zero/plan/scratch.h"

/* A piece stays in the CPU's cache, and takes a GPU's links far longer than their latency. */
#define CPU_TIED_PIECE_NUMEL (128 * CZ_KIB)
#define GPU_TIED_PIECE_NUMEL (16 * CZ_MIB)

static cz_route choose_route(const cz_settings *settings, const cz_plan *plan)
{
    const cz_dtype terms = cz_terms_dtype(plan);
    if (settings->has_communication_dtype) {
        /* The CPU sums in fp32 anyway, so wider terms would gain nothing. */
        const bool is_widened = settings->communication_dtype == CZ_FP32 && !plan->on_gpu;
        return (cz_route){is_widened ? terms : settings->communication_dtype, plan->on_gpu};
    }
    if (plan->weight_dtype == CZ_FP32)
        return (cz_route){CZ_FP32, plan->on_gpu};
    /* Sums in fp32 may have left fp16's range, which bf16 shares with fp32. */
    return (cz_route){terms == CZ_FP32 ? CZ_BF16 : terms, false};
}

size_t cz_tied_piece_numel(const cz_plan *plan, size_t flat)
{
    const size_t numel = plan->flats[flat].shard_numel * (plan->shards_state ? 1 : plan->n_ranks);
    return cz_min(numel, plan->on_gpu ? GPU_TIED_PIECE_NUMEL : CPU_TIED_PIECE_NUMEL);
}

/* The total in fp32, another stage's terms, and with offload a copy of this one's. */
static size_t tied_nbytes(const cz_plan *plan, size_t flat)
{
    const size_t n_terms = plan->on_gpu && plan->state_location != CZ_ON_DEVICE ? 2 : 1;
    return cz_tied_piece_numel(plan, flat) *
           (sizeof(float) + n_terms * cz_dtype_nbytes(plan->accumulation_dtype));
}

/* A rank that only serves the others needs room for the whole unit all the same. */
static size_t group_nbytes(const cz_plan *plan, size_t unit)
{
    const size_t numel = cz_plan_whole(plan, cz_flat_index(unit, false)).end;
    return cz_max(plan->shards_weights ? cz_unit_nbytes(plan, unit) : 0,
                  cz_reduction_scratch_nbytes(plan->route, cz_terms_dtype(plan), numel,
                                              !plan->shards_gradients));
}

void cz_plan_scratch(const cz_params *params, const cz_settings *settings, cz_plan *plan)
{
    plan->route = choose_route(settings, plan);
    for (size_t unit = 0; unit < params->n_units; unit++) {
        const size_t flat = cz_flat_index(unit, false);
        const cz_stage_set stages = cz_unit_stages(params, unit);
        if (!plan->flats[flat].is_held)
            continue;
        if (plan->on_gpu && plan->n_ranks > 1)
            plan->scratch_nbytes = cz_max(plan->scratch_nbytes, group_nbytes(plan, unit));
        if (stages & (stages - 1))
            plan->scratch_nbytes = cz_max(plan->scratch_nbytes, tied_nbytes(plan, flat));
    }
}
