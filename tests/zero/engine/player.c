#include "tests/zero/engine/player.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "core/dtype.h"
#include "optim/gpu.h"
#include "zero/engine/engine.h"

#define MAX_NUMEL 1600
#define MAX_VIEWS 64
#define TOLERANCE 2e-6 /* A few roundings in fp32, of weights near 1. */
/* 8-bit state is held to the same bits in all layouts. Here it need only be near: a weight moves by
 * up to 0.2 a step, and a moment is at most a few hundredths of its block's largest off. */
#define TOLERANCE_8BIT 0.03

#define MISMATCH(err, ...) cz_fail(err, CZ_ERR_NUMERIC, __VA_ARGS__)

static cz_status compare(const char *name, const float *actual, const double *expected,
                         size_t numel, double absolute, double relative, cz_error *err)
{
    for (size_t i = 0; i < numel; i++) {
        if (!(fabs(actual[i] - expected[i]) <= absolute + relative * fabs(expected[i])))
            return MISMATCH(err, "%s[%zu] is %.9g, not %.9g", name, i, actual[i], expected[i]);
    }
    return CZ_OK;
}

static bool has_ever_trained(const scenario_tensor *tensor, size_t n_steps)
{
    return memchr(tensor->frozen, false, n_steps) != NULL;
}

static double tolerance_of(const scenario *s)
{
    return s->has_8bit_state ? TOLERANCE_8BIT : TOLERANCE;
}

static cz_status check_entry(const scenario *s, cz_table *table, const scenario_tensor *tensor,
                             size_t n_steps, const char *name, cz_role role, const double *expected,
                             cz_error *err)
{
    const bool frozen = tensor->frozen[n_steps > 0 ? n_steps - 1 : 0];
    const cz_entry *entry = cz_table_find(table, name, role);
    const bool exists = role == CZ_ROLE_WEIGHT || !frozen;
    if (!entry || !exists)
        return !entry == !exists ? CZ_OK : MISMATCH(err, "role %d of %s is amiss", role, name);
    if (!cz_shape_equal(&entry->shape, &tensor->shape) || (entry->kind == CZ_KIND_FROZEN) != frozen)
        return MISMATCH(err, "%s has the wrong shape or kind", name);
    float values[MAX_NUMEL];
    CZ_TRY(cz_table_read(table, entry, 0, tensor->numel, CZ_FP32, values, err));
    if (role == CZ_ROLE_EXP_AVG_SQ && !s->has_8bit_state)
        return compare(name, values, expected, tensor->numel, 0, TOLERANCE, err);
    /* 8-bit state rounds a master as soon as it is loaded. */
    const bool has_moved = has_ever_trained(tensor, n_steps) || (s->has_8bit_state && !frozen);
    const double tolerance = has_moved ? tolerance_of(s) : 0;
    return compare(name, values, expected, tensor->numel, tolerance, 0, err);
}

cz_status check_table(const play *p, size_t step, cz_table *table, cz_error *err)
{
    const reference *r = p->reference;
    for (size_t t = 0; t < p->scenario->n_tensors; t++) {
        const scenario_tensor *tensor = &p->scenario->tensors[t];
        const char *name = tensor->name;
        CZ_TRY(check_entry(p->scenario, table, tensor, step, name, CZ_ROLE_WEIGHT,
                           r->weights[step][t], err));
        if (tensor->tied_name[0])
            CZ_TRY(check_entry(p->scenario, table, tensor, step, tensor->tied_name, CZ_ROLE_WEIGHT,
                               r->weights[step][t], err));
        if (step < N_STEPS)
            continue;
        CZ_TRY(check_entry(p->scenario, table, tensor, step, name, CZ_ROLE_EXP_AVG, r->exp_avg[t],
                           err));
        CZ_TRY(check_entry(p->scenario, table, tensor, step, name, CZ_ROLE_EXP_AVG_SQ,
                           r->exp_avg_sq[t], err));
    }
    return CZ_OK;
}

/* The caller's side of a pass. It never waits for the device there, since that would hide a wait
 * that the engine lacks: it queues copies of the weights that it sees, and checks them later. */
typedef struct player {
    const play *play;
    cz_engine *engine;
    const cz_device *device;
    cz_optim_kernels kernels;
    size_t step;
    cz_buffer gradient; /* On the device: [MAX_NUMEL] floats. */
    /* On the device: [MAX_TENSORS + 1][MAX_NUMEL] floats' worth, of which the engine has borrowed
     * the first `n_lent` in this step. */
    cz_buffer own_gradients;
    size_t n_lent;
    uint64_t n_other_collectives;
    cz_buffer views; /* On the host: [MAX_VIEWS][MAX_NUMEL] floats' worth. */
    size_t viewed[MAX_VIEWS];
    size_t n_views;
} player;

static void *view_at(const player *pl, size_t index)
{
    return (float *)pl->views.data + index * MAX_NUMEL;
}

static cz_status check_views(player *pl, cz_error *err)
{
    static const double half_ulps[] = {[CZ_FP32] = 0, [CZ_BF16] = 0x1p-8, [CZ_FP16] = 0x1p-11};
    const scenario *s = pl->play->scenario;
    CZ_TRY(pl->device->finish_stream(pl->device->context, pl->device->stream, err));
    for (size_t i = 0; i < pl->n_views; i++) {
        const scenario_tensor *tensor = &s->tensors[pl->viewed[i]];
        float values[MAX_NUMEL];
        cz_convert(values, CZ_FP32, view_at(pl, i), s->dtype, tensor->numel);
        CZ_TRY(compare(tensor->name, values, pl->play->reference->weights[pl->step][pl->viewed[i]],
                       tensor->numel, tolerance_of(s), half_ulps[s->dtype], err));
    }
    pl->n_views = 0;
    return CZ_OK;
}

static cz_status take_view(player *pl, size_t t, cz_error *err)
{
    const scenario *s = pl->play->scenario;
    const void *weights = cz_engine_weight(pl->engine, t);
    if (!weights)
        return MISMATCH(err, "%s has no weights while it is acquired", s->tensors[t].name);
    if (s->tensors[t].numel == 0)
        return CZ_OK;
    if (pl->n_views == MAX_VIEWS)
        CZ_TRY(check_views(pl, err));
    pl->viewed[pl->n_views] = t;
    return pl->device->copy(pl->device->context, view_at(pl, pl->n_views++), weights,
                            s->tensors[t].numel * cz_dtype_nbytes(s->dtype), CZ_DEVICE_TO_HOST,
                            pl->device->stream, err);
}

static cz_status write_gradient(player *pl, visit v, size_t t, cz_gradient gradient, cz_error *err)
{
    const scenario *s = pl->play->scenario;
    const size_t numel = s->tensors[t].numel;
    if (!gradient.data || numel == 0)
        return CZ_OK;

    float values[MAX_NUMEL];
    for (size_t i = 0; i < numel; i++)
        values[i] = visit_gradient(s, v, t, i) * (float)pl->engine->step.loss_scale.scale;
    CZ_TRY(pl->device->copy(pl->device->context, pl->gradient.data, values, numel * sizeof *values,
                            CZ_HOST_TO_DEVICE, pl->device->stream, err));
    return pl->kernels.accumulate(pl->kernels.context, gradient.data, s->dtype, pl->gradient.data,
                                  CZ_FP32, numel, gradient.add, err);
}

static cz_status give_gradient(player *pl, visit v, size_t t, cz_error *err)
{
    const scenario_tensor *tensor = &pl->play->scenario->tensors[t];
    if (pl->play->layout.lends_gradients) {
        void *own = (float *)pl->own_gradients.data + pl->n_lent * MAX_NUMEL;
        CZ_TRY(write_gradient(pl, v, t, (cz_gradient){.data = own}, err));
        CZ_TRY(cz_engine_give_gradients(pl->engine, &t, &own, 1, err));
        pl->n_lent += own != NULL;
        return pl->n_lent <= MAX_TENSORS ? CZ_OK : MISMATCH(err, "%s is kept twice", tensor->name);
    }
    cz_gradient gradient;
    CZ_TRY(cz_engine_gradient(pl->engine, t, &gradient, err));
    if (!gradient.data != tensor->frozen[pl->step])
        return MISMATCH(err, "%s should have a gradient exactly if it trains", tensor->name);
    return write_gradient(pl, v, t, gradient, err);
}

static cz_status play_visit(player *pl, visit v, cz_error *err)
{
    const scenario *s = pl->play->scenario;
    cz_engine *engine = pl->engine;
    const bool nests = v.seed % 4 == 0;
    const bool defers_reduce = !s->regular && v.seed % 3 == 0;
    pl->n_other_collectives += pl->play->layout.notes_collectives && v.seed % 5 == 0;
    cz_engine_note_collectives(engine, pl->n_other_collectives);
    CZ_TRY(cz_engine_acquire(engine, v.unit, err));
    const size_t next = (s->regular ? v.unit + 1 : v.seed >> 8) % s->n_units;
    if (engine->plan.flats[cz_flat_index(next, false)].is_held)
        CZ_TRY(cz_engine_prefetch(engine, next, err));
    if (nests) {
        CZ_TRY(cz_engine_acquire(engine, v.unit, err));
        CZ_TRY(cz_engine_release(engine, v.unit, err));
    }
    for (size_t t = 0; t < s->n_tensors; t++) {
        if (s->tensors[t].unit == v.unit)
            CZ_TRY(take_view(pl, t, err));
        if (visit_uses(s, v, t))
            CZ_TRY(give_gradient(pl, v, t, err));
    }
    CZ_TRY(cz_engine_release(engine, v.unit, err));
    return defers_reduce ? CZ_OK : cz_engine_reduce(engine, v.unit, err);
}

static bool is_close(double actual, double expected)
{
    return fabs(actual - expected) <= 1e-7 * fabs(expected);
}

/* Odd steps name a tied tensor by its second name. The call would wait for offload's update, so
 * most steps leave it out if nothing changes. */
static cz_status set_frozen(const player *pl, cz_error *err)
{
    const scenario *s = pl->play->scenario;
    cz_freeze_change changes[MAX_TENSORS];
    bool is_called = pl->step == 3 && s->stray_share == 0;
    for (size_t t = 0; t < s->n_tensors; t++) {
        const scenario_tensor *tensor = &s->tensors[t];
        is_called |= tensor->frozen[pl->step] != pl->engine->params->tensors[t].frozen;
        changes[t].name = tensor->tied_name[0] && pl->step % 2 ? tensor->tied_name : tensor->name;
        changes[t].frozen = tensor->frozen[pl->step];
    }
    return is_called ? cz_engine_freeze(pl->engine, changes, s->n_tensors, err) : CZ_OK;
}

static cz_status check_overflow_notice(const player *pl, const char *notice, cz_error *err)
{
    const play *p = pl->play;
    char expected[128] = "";
    const size_t n_replicas = pl->engine->plan.n_ranks;
    for (size_t rank = p->scenario->overflow_worker % n_replicas; rank < p->layout.n_ranks;
         rank += n_replicas) {
        snprintf(expected, sizeof expected, "the gradient of \"%s\" is not finite on rank %zu",
                 p->scenario->tensors[p->reference->first_not_finite[pl->step]].name, rank);
        if (notice && strcmp(notice, expected) == 0)
            return CZ_OK;
    }
    return MISMATCH(err, "the notice is '%s', not '%s'", notice ? notice : "", expected);
}

static size_t count_micro_batches(const player *pl)
{
    const scenario *s = pl->play->scenario;
    return cz_divide_up(s->n_workers, pl->engine->plan.n_ranks) * s->n_micro_batches;
}

/* Where a unit is summed twice, the engine cannot tell on which rank it overflowed. */
static cz_phase phase_of(const player *pl, size_t index, bool is_backward)
{
    const bool is_last = index + 1 == count_micro_batches(pl);
    if (is_backward && is_last && pl->step != pl->play->scenario->overflow_step)
        return CZ_PHASE_LAST_BACKWARD;
    return is_backward ? CZ_PHASE_BACKWARD : CZ_PHASE_FORWARD;
}

/* Plays the visits of this pipeline stage. Those to a unit that trains may wait for
 * the backward. */
static cz_status play_call(player *pl, size_t index, bool is_backward, cz_error *err)
{
    const scenario *s = pl->play->scenario;
    const cz_plan *plan = &pl->engine->plan;
    const size_t worker = index / s->n_micro_batches * plan->n_ranks + pl->engine->dp_rank;
    visit visits[MAX_VISITS];
    const size_t n_visits = list_visits(s, pl->step, worker, index % s->n_micro_batches, visits);
    if (pl->play->layout.sets_phases)
        CZ_TRY(cz_engine_set_phase(pl->engine, phase_of(pl, index, is_backward), err));
    for (size_t i = 0; worker < s->n_workers && i < n_visits; i++) {
        const bool trains = plan->flats[cz_flat_index(visits[i].unit, false)].n_tensors > 0;
        if (stage_of_visit(pl->play->layout, visits[i]) == plan->pipeline_stage &&
            is_backward == (trains && i >= n_visits / 2))
            CZ_TRY(play_visit(pl, visits[i], err));
    }
    return CZ_OK;
}

static cz_status play_forward(void *context, cz_stage_call *call, cz_error *err)
{
    return play_call(context, call->micro_batch, false, err);
}

static cz_status play_backward(void *context, cz_stage_call *call, cz_error *err)
{
    return play_call(context, call->micro_batch, true, err);
}

static cz_status play_step(player *pl, cz_error *err)
{
    const play *p = pl->play;
    const scenario *s = p->scenario;
    const size_t step = pl->step;
    CZ_TRY(set_frozen(pl, err));
    cz_pipeline_pass pass = CZ_PIPELINE_PASS_INIT;
    pass.n_micro_batches = count_micro_batches(pl);
    pass.context = pl;
    pass.forward = play_forward;
    pass.backward = play_backward;
    CZ_TRY(cz_engine_run_pipeline(pl->engine, &pass, err));
    cz_step_result result = CZ_STEP_RESULT_INIT;
    CZ_TRY(cz_engine_step(pl->engine, &result, err));
    pl->n_lent = 0;
    CZ_TRY(check_views(pl, err));
    const cz_step_result *expected = &p->reference->results[step];
    if (result.outcome != expected->outcome ||
        !is_close(result.learning_rate, expected->learning_rate * s->groups[0].rate_factor) ||
        !is_close(result.clip_factor, expected->clip_factor) ||
        (result.outcome == CZ_STEP_APPLIED && !is_close(result.grad_norm, expected->grad_norm)))
        return MISMATCH(err, "outcome %d, rate %g and norm %.9g, not %d, %g and %.9g",
                        result.outcome, result.learning_rate, result.grad_norm, expected->outcome,
                        expected->learning_rate, expected->grad_norm);
    return result.outcome == CZ_STEP_OVERFLOW ? check_overflow_notice(pl, result.notice, err)
                                              : CZ_OK;
}

static cz_status play_and_check(player *pl, cz_error *err)
{
    const cz_device *device = pl->device;
    const cz_gpu *gpu = pl->engine->gpu;
    if (gpu)
        CZ_TRY(gpu->module->optim->create(device, &pl->kernels, err));
    else
        pl->kernels = cz_optim_cpu_kernels(CZ_ISA_SCALAR);
    CZ_TRY(cz_buffer_alloc(device, MAX_NUMEL * sizeof(float), &pl->gradient, err));
    CZ_TRY(cz_buffer_alloc(device, sizeof(float[MAX_TENSORS + 1][MAX_NUMEL]), &pl->own_gradients,
                           err));
    CZ_TRY(cz_buffer_alloc(gpu ? device->pinned : device, MAX_VIEWS * MAX_NUMEL * sizeof(float),
                           &pl->views, err));

    for (pl->step = pl->engine->step.n_steps; pl->step < pl->play->last_step; pl->step++) {
        const cz_status status = play_step(pl, err);
        cz_error_prefix(status, err, "step %zu", pl->step);
        CZ_TRY(status);
    }
    if (pl->engine->rank % 3 != 0)
        return CZ_OK;
    cz_table *table = NULL;
    CZ_TRY(cz_engine_open_table(pl->engine, &table, err));
    const cz_status status = check_table(pl->play, pl->play->last_step, table, err);
    cz_table_close(table);
    return status;
}

cz_status play_steps(const play *p, cz_engine *engine, cz_error *err)
{
    player pl = {.play = p, .engine = engine, .device = engine->device};
    cz_status status = play_and_check(&pl, err);
    if (status != CZ_OK)
        status = cz_engine_abort(engine, status, err);
    cz_buffer_free(&pl.gradient);
    cz_buffer_free(&pl.own_gradients);
    cz_buffer_free(&pl.views);
    if (engine->gpu)
        engine->gpu->module->optim->destroy(&pl.kernels);
    return status;
}
