#include "tests/zero/engine/reference.h"

#include <math.h>
#include <string.h>

#include "tests/support/support.h"
#include "tests/support/tables.h"

#define BETA1 0.9
#define BETA2 0.999
#define EPS 1e-8

typedef struct gradients {
    double *sums[MAX_TENSORS];
    bool used[MAX_TENSORS];
    bool any_used;
} gradients;

static void add_visit(const scenario *s, size_t step, visit v, gradients *g)
{
    for (size_t t = 0; t < s->n_tensors; t++) {
        if (s->tensors[t].frozen[step] || !visit_uses(s, v, t))
            continue;
        g->used[t] = g->any_used = true;
        for (size_t i = 0; i < s->tensors[t].numel; i++)
            g->sums[t][i] += visit_gradient(s, v, t, i);
    }
}

static gradients sum_gradients(const scenario *s, size_t step)
{
    gradients g = {0};
    for (size_t t = 0; t < s->n_tensors; t++)
        g.sums[t] = scratch_alloc(s->tensors[t].numel, sizeof(double));
    for (size_t worker = 0; worker < s->n_workers; worker++) {
        for (size_t micro_batch = 0; micro_batch < s->n_micro_batches; micro_batch++) {
            visit visits[MAX_VISITS];
            const size_t n_visits = list_visits(s, step, worker, micro_batch, visits);
            for (size_t i = 0; i < n_visits; i++)
                add_visit(s, step, visits[i], &g);
        }
    }
    return g;
}

static cz_step_result judge_step(const scenario *s, const gradients *g, size_t n_updates)
{
    double sum_of_squares = 0;
    for (size_t t = 0; t < s->n_tensors; t++) {
        for (size_t i = 0; i < s->tensors[t].numel; i++)
            sum_of_squares += g->sums[t][i] * g->sums[t][i];
    }
    cz_step_result result = CZ_STEP_RESULT_INIT;
    result.grad_norm = sqrt(sum_of_squares);
    result.learning_rate = s->learning_rate * (1 - (double)n_updates / (N_STEPS + 1));
    result.clip_factor = 1;
    if (!g->any_used)
        result.outcome = CZ_STEP_EMPTY;
    else if (!isfinite(result.grad_norm))
        result.outcome = CZ_STEP_OVERFLOW;
    else if (s->max_grad_norm > 0)
        result.clip_factor = fmin(1, s->max_grad_norm / (result.grad_norm + 1e-6));
    return result;
}

static size_t first_not_finite(const scenario *s, const gradients *g)
{
    for (size_t t = 0; t < s->n_tensors; t++) {
        for (size_t i = 0; i < s->tensors[t].numel; i++) {
            if (!isfinite(g->sums[t][i]))
                return t;
        }
    }
    return SIZE_MAX;
}

static void update(const scenario *s, reference *r, size_t step, size_t t, const double *sum,
                   double count)
{
    const cz_group *group = &s->groups[s->tensors[t].group];
    const double rate = r->results[step].learning_rate * group->rate_factor;
    double *weight = r->weights[step + 1][t];
    for (size_t i = 0; i < s->tensors[t].numel; i++) {
        const double gradient = sum[i] * r->results[step].clip_factor;
        r->exp_avg[t][i] = BETA1 * r->exp_avg[t][i] + (1 - BETA1) * gradient;
        r->exp_avg_sq[t][i] = BETA2 * r->exp_avg_sq[t][i] + (1 - BETA2) * gradient * gradient;
        const double mean = r->exp_avg[t][i] / (1 - pow(BETA1, count));
        const double variance = r->exp_avg_sq[t][i] / (1 - pow(BETA2, count));
        weight[i] *= 1 - rate * s->weight_decay * group->decay_factor;
        weight[i] -= rate * mean / (sqrt(variance) + EPS);
    }
}

reference run_reference(const scenario *s)
{
    reference r = {0};
    for (size_t t = 0; t < s->n_tensors; t++) {
        const size_t numel = s->tensors[t].numel;
        r.exp_avg[t] = scratch_alloc(numel, sizeof(double));
        r.exp_avg_sq[t] = scratch_alloc(numel, sizeof(double));
        for (size_t step = 0; step <= N_STEPS; step++)
            r.weights[step][t] = scratch_alloc(numel, sizeof(double));
        for (size_t i = 0; i < numel; i++)
            r.weights[0][t][i] = pattern_value(t, i, s->tensors[t].source_dtype);
    }

    size_t n_updates = 0;
    size_t counts[MAX_TENSORS] = {0};
    for (size_t step = 0; step < N_STEPS; step++) {
        const gradients g = sum_gradients(s, step);
        r.results[step] = judge_step(s, &g, n_updates);
        const bool applies = r.results[step].outcome == CZ_STEP_APPLIED;
        n_updates += applies;
        r.first_not_finite[step] = first_not_finite(s, &g);
        for (size_t t = 0; t < s->n_tensors; t++) {
            memcpy(r.weights[step + 1][t], r.weights[step][t],
                   s->tensors[t].numel * sizeof(double));
            if (s->tensors[t].frozen[step]) {
                counts[t] = 0;
                memset(r.exp_avg[t], 0, s->tensors[t].numel * sizeof(double));
                memset(r.exp_avg_sq[t], 0, s->tensors[t].numel * sizeof(double));
            }
            if (applies && g.used[t])
                update(s, &r, step, t, g.sums[t], (double)++counts[t]);
        }
    }
    return r;
}
