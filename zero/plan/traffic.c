#include "zero/plan/traffic.h"

#include "core/dtype.h"
#include "zero/plan/scratch.h"

/* At its start, for the norm, and after the update. */
#define EXCHANGES_OF_STEP 3
/* Two before the schedule and one after it, two in the step since the pipeline stages have used
 * other tensors, and one before the tied gradients are summed. */
#define EXCHANGES_OF_PIPELINE 6

/* The collectives that a rank asks the others for, in one forward or backward pass. */
typedef struct requests {
    size_t n_gathers;
    size_t n_reductions;
} requests;

typedef struct tally {
    const cz_plan *plan;
    const cz_step_outline *step;
    cz_traffic traffic;
    requests first_forward;
    requests later_forward;
    requests earlier_backward;
    requests last_backward;
} tally;

static void add_calls(tally *t, cz_traffic_kind kind, size_t n_calls, size_t nbytes)
{
    t->traffic.kinds[kind].n_calls += n_calls;
    t->traffic.kinds[kind].sent_nbytes += nbytes;
}

/* A shard's worth goes to every other rank. */
static void add_collectives(tally *t, cz_traffic_kind kind, size_t n_calls, size_t shard_nbytes)
{
    if (t->plan->n_ranks > 1 && shard_nbytes > 0)
        add_calls(t, kind, n_calls, n_calls * (t->plan->n_ranks - 1) * shard_nbytes);
}

static void count_sharded_weights(tally *t, size_t unit)
{
    const cz_plan *plan = t->plan;
    const size_t in_later = !cz_is_retained(plan, unit);
    const size_t in_first = in_later || cz_unit_trains(plan, unit);
    const size_t in_backward = in_later && t->step->backward_acquires(t->step->context, unit);
    t->first_forward.n_gathers += in_first;
    t->later_forward.n_gathers += in_later;
    t->earlier_backward.n_gathers += in_backward;
    t->last_backward.n_gathers += in_backward;
    const size_t n_passes = t->step->n_passes;
    add_collectives(t, CZ_ALL_GATHERS,
                    in_first + (n_passes - 1) * in_later + n_passes * in_backward,
                    cz_unit_nbytes(plan, unit) / plan->n_ranks);
}

static void count_training(tally *t, size_t unit)
{
    const cz_plan *plan = t->plan;
    const size_t numel = plan->flats[cz_flat_index(unit, false)].shard_numel;
    t->earlier_backward.n_reductions += plan->shards_gradients;
    t->last_backward.n_reductions++;
    add_collectives(t, CZ_REDUCE_SCATTERS, plan->shards_gradients ? t->step->n_passes : 1,
                    numel * cz_dtype_nbytes(plan->route.dtype));
    if (plan->shards_weights)
        return;
    /* The ranks share the new weights, or in stage 0 the summed gradients. */
    const cz_dtype sum_dtype = cz_route_narrows(plan->route, plan->accumulation_dtype)
                                   ? plan->route.dtype
                                   : plan->accumulation_dtype;
    add_collectives(t, CZ_ALL_GATHERS, 1,
                    numel * cz_dtype_nbytes(plan->shards_state ? plan->weight_dtype : sum_dtype));
}

static void count_tied_gradients(tally *t, size_t unit, cz_stage_set stages)
{
    const cz_plan *plan = t->plan;
    const size_t flat = cz_flat_index(unit, false);
    const size_t n_others = (size_t)__builtin_popcountll(stages) - 1;
    const size_t numel = plan->flats[flat].shard_numel * (plan->shards_state ? 1 : plan->n_ranks);
    add_calls(t, CZ_BETWEEN_STAGES, n_others * cz_divide_up(numel, cz_tied_piece_numel(plan, flat)),
              n_others * numel * cz_dtype_nbytes(plan->accumulation_dtype));
}

/* While forwards and backwards alternate, one call takes both directions. */
static void count_pipeline(tally *t)
{
    const size_t count = t->step->n_passes;
    const size_t nbytes = count * t->step->handover_nbytes;
    const size_t stage = t->plan->pipeline_stage;
    const size_t n_later_stages = t->step->n_pipeline_stages - 1 - stage;
    const bool runs_backward = t->plan->first_trainable_pipeline_stage <= stage;
    if (t->plan->first_trainable_pipeline_stage < stage)
        add_calls(t, CZ_BETWEEN_STAGES, count + cz_min(n_later_stages + 1, count), nbytes);
    else if (stage > 0)
        add_calls(t, CZ_BETWEEN_STAGES, count, 0);
    if (n_later_stages > 0)
        add_calls(t, CZ_BETWEEN_STAGES, count + runs_backward * cz_min(n_later_stages, count),
                  nbytes);
    t->traffic.n_exchanges += EXCHANGES_OF_PIPELINE;
    /* A stage's ranks meet after each forward and backward, and compare what is left to reduce. */
    if (t->plan->n_ranks > 1)
        t->traffic.n_exchanges += count * (1 + runs_backward) + !t->plan->shards_gradients;
}

/* A pass negotiates only its first collective. With weights on a disk it negotiates each, and the
 * ranks also agree that each read has worked. */
static size_t count_negotiations(const cz_plan *plan, requests pass)
{
    if (plan->n_ranks == 1)
        return 0;
    if (plan->weight_location == CZ_ON_DISK)
        return 2 * pass.n_gathers + pass.n_reductions;
    return pass.n_gathers + pass.n_reductions > 0;
}

cz_traffic cz_step_traffic(const cz_params *params, const cz_plan *plan,
                           const cz_step_outline *step)
{
    tally t = {.plan = plan, .step = step};
    if (plan->n_ranks * step->n_pipeline_stages == 1)
        return t.traffic;
    for (size_t unit = 0; unit < params->n_units; unit++) {
        if (!plan->flats[cz_flat_index(unit, false)].is_held)
            continue;
        if (plan->shards_weights)
            count_sharded_weights(&t, unit);
        if (!cz_unit_trains(plan, unit))
            continue;
        count_training(&t, unit);
        count_tied_gradients(&t, unit, cz_unit_stages(params, unit));
    }
    if (step->n_pipeline_stages > 1)
        count_pipeline(&t);
    t.traffic.n_exchanges += EXCHANGES_OF_STEP + step->n_own_exchanges +
                             count_negotiations(plan, t.first_forward) +
                             count_negotiations(plan, t.last_backward) +
                             (step->n_passes - 1) * (count_negotiations(plan, t.later_forward) +
                                                     count_negotiations(plan, t.earlier_backward));
    return t.traffic;
}

cz_calls cz_traffic_total(const cz_traffic *traffic)
{
    cz_calls total = {0};
    for (cz_traffic_kind kind = 0; kind < CZ_N_TRAFFIC_KINDS; kind++) {
        total.n_calls += traffic->kinds[kind].n_calls;
        total.sent_nbytes += traffic->kinds[kind].sent_nbytes;
    }
    return total;
}
