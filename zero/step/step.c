#include <inttypes.h>
#include <math.h>

#include "zero/step/gather_reduce.h"
#include "zero/step/gradient_sum.h"
#include "zero/step/hyperparams.h"
#include "zero/step/overflow.h"

/* PyTorch's clip_grad_norm_ adds this to the norm, and so does DeepSpeed. */
#define CLIP_EPSILON 1e-6

#define MAX_HOPELESS_STEPS 10

/* Makes `used` say what any rank used. */
static cz_status agree_on_use(cz_engine *engine, bool *any_used, cz_error *err)
{
    const cz_params *params = engine->params;
    const cz_tensor *unused = NULL;
    CZ_TRY(cz_comm_any(engine->comm, engine->used, params->n_tensors, err));
    *any_used = false;
    for (size_t i = 0; i < params->n_tensors; i++) {
        *any_used |= engine->used[i];
        if (!unused && !engine->used[i] && !params->tensors[i].frozen)
            unused = &params->tensors[i];
    }
    if (*any_used && unused && !engine->settings.allow_unused)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "\"%s\" got no gradient, and zero_optimization.ignore_unused_parameters is "
                       "false; freeze the tensor, or remove that key",
                       cz_tensor_name(unused));
    return CZ_OK;
}

static const cz_update_numbers *numbers_for(const cz_engine *engine, size_t tensor)
{
    return &engine->step_hyperparams[engine->params->tensors[tensor].group];
}

static cz_segment make_segment(const cz_engine *engine, size_t tensor, cz_range range)
{
    const cz_flat_state *flat = &engine->flats[engine->plan.places[tensor].flat];
    const cz_update_numbers *numbers = numbers_for(engine, tensor);
    return (cz_segment){
        .numel = cz_range_numel(range),
        .grad = cz_shard_buffer_at(&flat->sum, range.begin),
        .master = cz_shard_buffer_at(cz_state_buffer(flat, CZ_ROLE_WEIGHT), range.begin),
        .exp_avg = cz_shard_buffer_at(&flat->state[CZ_ROLE_EXP_AVG], range.begin),
        .exp_avg_sq = cz_shard_buffer_at(&flat->state[CZ_ROLE_EXP_AVG_SQ], range.begin),
        .weight = engine->plan.has_masters ? cz_shard_buffer_at(&flat->weights, range.begin) : NULL,
        .learning_rate = numbers->learning_rate,
        .weight_decay = numbers->weight_decay,
        .step = engine->tensors[tensor].n_updates + 1,
    };
}

/* Lists the used tensors in `segments`. With a `pass`, those that can be updated together with it,
 * as far as this rank updates them; and else all, as far as it owns them. */
static size_t list_segments(cz_engine *engine, const cz_update_numbers *pass)
{
    size_t n_segments = 0;
    for (size_t i = 0; i < engine->params->n_tensors; i++) {
        const cz_place *place = &engine->plan.places[i];
        const cz_range range = cz_overlap(place->range, pass ? cz_updated_range(engine, place->flat)
                                                             : cz_owned_shard(engine, place->flat));
        const bool belongs = !pass || cz_share_a_pass(pass, numbers_for(engine, i));
        if (engine->used[i] && belongs && cz_range_numel(range) > 0)
            engine->segments[n_segments++] = make_segment(engine, i, range);
    }
    return n_segments;
}

static cz_status measure_norm(cz_engine *engine, double *norm, cz_error *err)
{
    const cz_optim_kernels *kernels = &engine->kernels;
    const size_t n_segments = list_segments(engine, NULL);
    CZ_TRY(kernels->sum_squares(kernels->context, engine->settings.sum_dtype, engine->segments,
                                n_segments, engine->sums_of_squares, err));
    double total = 0;
    for (size_t i = 0; i < n_segments; i++)
        total += engine->sums_of_squares[i];
    CZ_TRY(cz_barrier(engine, CZ_BARRIER_STEP));
    CZ_TRY(cz_comm_sum(engine->comm, &total, 1, err));
    *norm = sqrt(total) / engine->loss_scale.scale;
    return CZ_OK;
}

/* Updates a group and all later ones that have its betas and eps, unless an earlier one has. */
static cz_status update_pass(cz_engine *engine, size_t group, const cz_step_result *result,
                             cz_error *err)
{
    const cz_settings *settings = &engine->settings;
    const cz_plan *plan = &engine->plan;
    const cz_update_numbers *numbers = &engine->step_hyperparams[group];
    for (size_t earlier = 0; earlier < group; earlier++) {
        if (cz_share_a_pass(&engine->step_hyperparams[earlier], numbers))
            return CZ_OK;
    }
    const cz_adamw adamw = {
        .grad_dtype = settings->sum_dtype,
        .weight_dtype = settings->weight_dtype,
        .grad_factor = result->clip_factor / engine->loss_scale.scale,
        .beta1 = numbers->beta1,
        .beta2 = numbers->beta2,
        .eps = numbers->eps,
        .bias_correction = settings->bias_correction,
        .l2_decay = settings->l2_decay,
    };
    const size_t n_segments = list_segments(engine, numbers);
    const cz_optim_kernels *kernels = &engine->kernels;
    return plan->offloads_state
               ? cz_offload_update(engine, &adamw, n_segments, err)
               : kernels->adamw(kernels->context, &adamw, engine->segments, n_segments, err);
}

static cz_status update(cz_engine *engine, const cz_step_result *result, cz_error *err)
{
    const cz_plan *plan = &engine->plan;
    for (size_t group = 0; group < engine->params->n_groups; group++)
        CZ_TRY(update_pass(engine, group, result, err));
    for (size_t i = 0; i < engine->params->n_tensors; i++)
        engine->tensors[i].n_updates += engine->used[i];
    engine->n_updates++;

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

static cz_status apply_sum(cz_engine *engine, cz_step_result *result, cz_error *err)
{
    const cz_settings *settings = &engine->settings;
    CZ_TRY(cz_finish_sums(engine, CZ_BARRIER_STEP, err));
    CZ_TRY(cz_sum_shared(engine, err));
    CZ_TRY(measure_norm(engine, &result->grad_norm, err));

    const bool is_finite = isfinite(result->grad_norm);
    if (!is_finite)
        CZ_TRY(cz_explain_overflow(engine, err));
    const bool overflow = !is_finite && settings->skip_overflow;
    result->outcome = overflow ? CZ_STEP_OVERFLOW : CZ_STEP_APPLIED;
    if (!overflow) {
        if (settings->max_grad_norm > 0)
            result->clip_factor =
                fmin(1, settings->max_grad_norm / (result->grad_norm + CLIP_EPSILON));
        CZ_TRY(update(engine, result, err));
    }
    if (is_finite)
        cz_name_unused(engine);
    const bool can_fall = cz_loss_scale_can_fall(&engine->loss_scale, &settings->loss_scale);
    engine->n_hopeless_steps = overflow && !can_fall ? engine->n_hopeless_steps + 1 : 0;
    cz_loss_scale_update(&engine->loss_scale, &settings->loss_scale, overflow);
    return CZ_OK;
}

static void start_new_sum(cz_engine *engine)
{
    for (size_t i = 0; i < engine->params->n_tensors; i++) {
        engine->used[i] = false;
        engine->tensors[i].summed = false;
    }
    for (size_t i = 0; i < engine->plan.n_flats; i++)
        engine->flats[i].has_sum = false;
}

static cz_status step(cz_engine *engine, cz_step_result *result, cz_error *err)
{
    bool any_used = false;
    CZ_TRY(cz_end_pass(engine, CZ_BARRIER_STEP));
    CZ_TRY(cz_require_same(engine, cz_hyperparams_hash(engine), "learning rates or the like", err));
    for (size_t group = 0; group < engine->params->n_groups; group++)
        engine->step_hyperparams[group] = cz_hyperparams_of(engine, group);
    CZ_TRY(agree_on_use(engine, &any_used, err));
    result->outcome = CZ_STEP_EMPTY;
    result->clip_factor = 1;
    engine->notice[0] = '\0';
    result->learning_rate = engine->step_hyperparams[0].learning_rate;
    if (any_used)
        CZ_TRY(apply_sum(engine, result, err));
    engine->n_steps++;
    engine->n_skipped += result->outcome != CZ_STEP_APPLIED;
    result->notice = engine->notice[0] ? engine->notice : NULL;
    start_new_sum(engine);
    return CZ_OK;
}

static cz_status give_up(const cz_engine *engine, cz_error *err)
{
    const cz_settings *settings = &engine->settings;
    const char *remedy = "lower the learning rate, or look for the cause in the data";
    if (settings->weight_dtype == CZ_FP16)
        remedy =
            settings->loss_scale.dynamic
                ? "the loss scale is at its floor, so train in bf16, or lower the learning rate"
                : "set fp16.loss_scale to 0, which adapts it, or train in bf16";
    return cz_fail(err, CZ_ERR_NUMERIC,
                   "%zu steps in a row were skipped, up to step %" PRIu64 ", in which %s; %s",
                   engine->n_hopeless_steps, engine->n_steps, engine->notice, remedy);
}

cz_status cz_engine_step(cz_engine *engine, cz_step_result *result, cz_error *err)
{
    cz_step_result own = CZ_STEP_RESULT_INIT;
    CZ_TRY(cz_check_running(engine, err));
    CZ_TRY(cz_settle(engine, step(engine, &own, &engine->failure), err));
    CZ_TRY(cz_advance_save(engine, false, err));
    if (result)
        cz_sized_write(result, &own);
    const bool is_hopeless =
        own.outcome == CZ_STEP_OVERFLOW && engine->n_hopeless_steps >= MAX_HOPELESS_STEPS;
    return is_hopeless ? give_up(engine, err) : CZ_OK;
}
