#include "tests/zero/engine/scenario.h"

#include <math.h>
#include <stdio.h>

#include "core/dtype.h"
#include "tests/support/support.h"
#include "tests/support/tables.h"

static cz_shape draw_shape(test_rng *rng)
{
    static const size_t limits[] = {2, 4, 12, 40};
    cz_shape shape = {.n_dims = rng_below(rng, 3)};
    const size_t limit = limits[rng_below(rng, CZ_LENGTH(limits))];
    for (size_t i = 0; i < shape.n_dims; i++)
        shape.dims[i] = rng_below(rng, limit);
    return shape;
}

static void draw_tensors(scenario *s, test_rng *rng)
{
    const double frozen_share = rng_between(rng, -0.2, 0.9);
    const double change_share = rng_between(rng, -0.3, 0.8);
    const size_t n_units = 1 + rng_below(rng, MAX_UNITS);
    const bool exact_source = rng_chance(rng, 0.3);
    s->n_tensors = 1 + rng_below(rng, MAX_TENSORS);
    const size_t surely_trains = rng_below(rng, s->n_tensors);
    for (size_t i = 0; i < s->n_tensors; i++) {
        scenario_tensor *tensor = &s->tensors[i];
        snprintf(tensor->name, sizeof tensor->name, "tensor.%c", (char)('a' + i));
        if (rng_chance(rng, 0.2))
            snprintf(tensor->tied_name, sizeof tensor->tied_name, "tie \"%c\"", (char)('a' + i));
        do
            tensor->shape = draw_shape(rng);
        while (i == surely_trains && cz_shape_numel(&tensor->shape) == 0);
        tensor->numel = cz_shape_numel(&tensor->shape);
        tensor->group = rng_below(rng, s->n_groups);
        tensor->unit = rng_below(rng, n_units);
        for (size_t step = 0; step < N_STEPS; step++) {
            const bool is_drawn = step == 0 || rng_chance(rng, change_share);
            tensor->frozen[step] = is_drawn ? i != surely_trains && rng_chance(rng, frozen_share)
                                            : tensor->frozen[step - 1];
        }
        tensor->source_dtype = exact_source ? s->dtype : (cz_dtype)rng_below(rng, 3);
        s->n_units = cz_max(s->n_units, tensor->unit + 1);
    }
}

scenario draw_scenario(uint64_t seed)
{
    test_rng rng = {seed, 0};
    scenario s = {.seed = seed};
    s.dtype = (cz_dtype)rng_below(&rng, 3);
    s.n_micro_batches = 1 + rng_below(&rng, 2);
    s.n_workers = 1 + rng_below(&rng, MAX_SCENARIO_RANKS);
    s.learning_rate = rng_between(&rng, 0.01, 0.1);
    s.weight_decay = rng_chance(&rng, 0.8) ? rng_between(&rng, 0, 0.5) : 0;
    s.max_grad_norm = rng_chance(&rng, 0.7) ? rng_between(&rng, 0.1, 8) : 0;
    s.regular = rng_chance(&rng, 0.25);
    s.overflow_step = rng_below(&rng, 2 * N_STEPS);
    s.n_groups = 1 + rng_below(&rng, MAX_GROUPS);
    for (size_t i = 0; i < s.n_groups; i++) {
        s.groups[i] = (cz_group)CZ_GROUP_INIT;
        s.groups[i].rate_factor = rng_between(&rng, 0.5, 2);
        s.groups[i].decay_factor = rng_chance(&rng, 0.5);
    }
    draw_tensors(&s, &rng);
    s.overflow_worker = rng_below(&rng, s.n_workers);
    s.overflow_tensor = rng_below(&rng, s.n_tensors);
    s.has_8bit_state = rng_chance(&rng, 0.25);
    return s;
}

size_t list_visits(const scenario *s, size_t step, size_t worker, size_t micro_batch,
                   visit visits[MAX_VISITS])
{
    test_rng rng = {cz_mix(cz_mix(cz_mix(s->seed, step), worker), micro_batch), 0};
    const bool is_regular = s->regular && !rng_chance(&rng, s->stray_share);
    const size_t n_visits = is_regular ? s->n_units : rng_below(&rng, s->n_units + 2);
    for (size_t i = 0; i < n_visits; i++) {
        visits[i].seed = rng_bits(&rng);
        visits[i].unit = is_regular ? i : rng_below(&rng, s->n_units);
        visits[i].overflows = step == s->overflow_step && worker == s->overflow_worker;
    }
    return n_visits;
}

bool visit_uses(const scenario *s, visit v, size_t tensor)
{
    return s->tensors[tensor].unit == v.unit && (s->regular || cz_mix(v.seed, tensor) % 3 != 0);
}

/* A step has fewer than 128 visits, so a sum has at most the 8 bits that bf16 holds. */
float visit_gradient(const scenario *s, visit v, size_t tensor, size_t index)
{
    if (v.overflows && tensor >= s->overflow_tensor && index == v.seed % s->tensors[tensor].numel)
        return INFINITY;
    return (float)((int)(cz_mix(cz_mix(v.seed, MAX_TENSORS + tensor), index) % 5) - 2) / 8;
}

layout draw_layout(uint64_t seed)
{
    test_rng rng = {seed, 0};
    layout l = {.n_ranks = 1 + rng_below(&rng, MAX_SCENARIO_RANKS)};
    l.stage = (int)rng_below(&rng, 4);
    const bool offloads = rng_chance(&rng, 0.6);
    if (offloads && l.stage > 0)
        l.offload_optimizer = rng_chance(&rng, 0.6) ? CZ_OFFLOAD_CPU : CZ_OFFLOAD_NVME;
    if (offloads && l.stage == 3)
        l.offload_param = (cz_offload_device)rng_below(&rng, 3);
    l.offload_ratio = rng_chance(&rng, 0.6) ? 1 : rng_between(&rng, 0, 1);
    l.max_nbytes = rng_chance(&rng, 0.3) ? 100 + rng_below(&rng, 400) : CZ_GIB;
    l.borrows = rng_chance(&rng, 0.5);
    l.pipeline_seed = rng_chance(&rng, 0.5) ? rng_bits(&rng) : 0;
    l.lends_gradients = rng_chance(&rng, 0.5);
    if (rng_chance(&rng, 0.7))
        l.max_retained_nbytes = rng_chance(&rng, 0.4) ? CZ_GIB : rng_below(&rng, 8000);
    l.sets_phases = rng_chance(&rng, 0.7);
    l.notes_collectives = rng_chance(&rng, 0.25);
    return l;
}

void make_repetitive(scenario *s, layout *l)
{
    l->pipeline_seed = 0;
    s->n_workers = l->n_ranks;
    s->overflow_worker %= s->n_workers;
    s->regular = true;
    s->stray_share = 0.3 / (double)s->n_workers;
    for (size_t i = 0; i < s->n_tensors; i++) {
        for (size_t step = 1; step < N_STEPS - 1; step++)
            s->tensors[i].frozen[step] = s->tensors[i].frozen[0];
    }
}

size_t n_pipeline_stages(layout l)
{
    size_t count = l.pipeline_seed ? cz_min(2 + l.pipeline_seed % 3, l.n_ranks) : 1;
    while (l.n_ranks % count != 0)
        count++;
    return count;
}

static bool is_on_stage(layout l, size_t unit, size_t stage)
{
    const uint64_t bits = cz_mix(l.pipeline_seed, unit);
    return stage == bits % n_pipeline_stages(l) || cz_mix(bits, stage) % 4 == 0;
}

cz_status place_units(const scenario *s, layout l, cz_params *params, cz_error *err)
{
    for (size_t unit = 0; unit < s->n_units; unit++) {
        for (size_t stage = 0; stage < n_pipeline_stages(l); stage++) {
            if (is_on_stage(l, unit, stage))
                CZ_TRY(cz_params_place(params, unit, stage, err));
        }
    }
    return CZ_OK;
}

size_t stage_of_visit(layout l, visit v)
{
    size_t stage = (v.seed >> 16) % n_pipeline_stages(l);
    while (!is_on_stage(l, v.unit, stage))
        stage = (stage + 1) % n_pipeline_stages(l);
    return stage;
}

cz_status scenario_params(const scenario *s, size_t step, cz_params **out, cz_error *err)
{
    CZ_TRY(cz_params_create(out, err));
    for (size_t i = 0; i < s->n_groups; i++)
        CZ_TRY(cz_params_add_group(*out, &s->groups[i], err));
    for (size_t i = 0; i < s->n_tensors; i++) {
        const scenario_tensor *tensor = &s->tensors[i];
        cz_param param = CZ_PARAM_INIT;
        param.name = tensor->name;
        param.shape = tensor->shape;
        param.group = tensor->group;
        param.unit = tensor->unit;
        param.frozen = tensor->frozen[step];
        CZ_TRY(cz_params_add(*out, &param, err));
        if (tensor->tied_name[0])
            CZ_TRY(cz_params_tie(*out, i, tensor->tied_name, err));
    }
    return CZ_OK;
}

cz_status scenario_weights(const scenario *s, cz_table **out, cz_error *err)
{
    CZ_TRY(pattern_table(out, err));
    for (size_t i = 0; i < s->n_tensors; i++) {
        const scenario_tensor *tensor = &s->tensors[i];
        /* A model file may hold a tied tensor under its second name only. */
        const char *name = tensor->tied_name[0] && i % 2 ? tensor->tied_name : tensor->name;
        CZ_TRY(pattern_add(*out, name, tensor->source_dtype, tensor->shape, i, err));
    }
    return CZ_OK;
}
