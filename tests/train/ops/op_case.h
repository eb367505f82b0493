/* What the checks of the ops share. */
#ifndef CZ_TESTS_TRAIN_OPS_OP_CASE_H
#define CZ_TESTS_TRAIN_OPS_OP_CASE_H

#include <math.h>

#include "tests/train/ops/checks.h"

/* An op and its tensors. Its objective is the inner product of `out` and `grad_out`. */
typedef struct op_case {
    trial *test;
    const void *op;
    tensor in;
    tensor weight;
    tensor bias;
    tensor residual;
    tensor a; /* An adapter's, as is `b`. */
    tensor b;
    size_t out_offset; /* Where the op's columns start in `out` and `grad_out`. */
    tensor out;
    tensor grad_out;
} op_case;

static inline void make_output(op_case *s, size_t width, cz_dtype dtype)
{
    s->out = blank_tensor(s->test, s->test->tokens.n_tokens * width, dtype);
    s->grad_out = random_tensor(s->test, s->out.numel, dtype, 1);
}

/* Room for the input's gradient, or at times none. */
static inline tensor input_gradient(const op_case *s)
{
    const bool wanted = rng_chance(&s->test->rng, 0.8);
    return wanted ? blank_tensor(s->test, s->in.numel, s->in.dtype) : (tensor){0};
}

/* A weight that an op may lack. */
static inline tensor optional_weight(trial *test, size_t numel, double magnitude)
{
    return rng_chance(&test->rng, 0.6) ? random_weight(test, numel, magnitude) : (tensor){0};
}

static inline tensor gradient_of(trial *test, const tensor *weight, cz_gradient *out)
{
    return weight->data ? random_gradient(test, weight->numel, out) : (tensor){0};
}

static inline objective check_forward(const op_case *s, double (*evaluate)(const void *))
{
    evaluate(s);
    check_output(s->test, &s->out);
    return (objective){evaluate, s, s->test->rng.seed};
}

/* ReLU has no slope at 0, so what it gets is kept away from there, on both sides. */
static inline tensor away_from_zero(trial *test, tensor source, double distance)
{
    for (size_t i = 0; i < source.numel; i++)
        source.values[i] += copysign(distance, source.values[i]);
    return make_tensor(test, source.values, source.numel, source.dtype);
}

#endif
