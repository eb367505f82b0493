/* The ops' formulas, as plainly as they can be written, in double precision. They take an op for
 * its sizes and options only. Gradients are checked against their finite differences. */
#ifndef CZ_TESTS_TRAIN_OPS_TWINS_H
#define CZ_TESTS_TRAIN_OPS_TWINS_H

#include "tests/support/support.h"
#include "train/ops/dropout.h"

double twin_activation(cz_activation activation, double x);

/* A linear layer's parameters. `a` and `b` are its adapter's, if the op has a rank. */
typedef struct twin_layer {
    const double *weight;
    const double *bias;
    const double *a;
    const double *b;
} twin_layer;

/* An embedding or a bias that is NULL is left out. Padding rows are looked up like any other. */
void twin_embedding(const cz_tokens *tokens, const cz_embedding_op *op,
                    const double *token_embeddings, const double *position_embeddings,
                    const double *type_embeddings, double *out);
/* `out` may be `in`. */
void twin_norm(const cz_tokens *tokens, const cz_norm_op *op, const double *in,
               const double *weight, const double *bias, double *out);
/* `residual` may be NULL, or `out`. */
void twin_linear(const cz_tokens *tokens, const cz_linear_op *op, const double *in,
                 const twin_layer *layer, const double *residual, double *out);
void twin_gate(const cz_tokens *tokens, const cz_gate_op *op, const double *in, double *out);
void twin_head_norm(const cz_tokens *tokens, const cz_head_norm_op *op, const double *weight,
                    double *values);
void twin_rotary(const cz_tokens *tokens, const cz_rotary_op *op, const float *frequencies,
                 double *values);
void twin_attention(const cz_tokens *tokens, const cz_attention_op *op, const double *qkv,
                    double *out);
void twin_pool(const cz_tokens *tokens, const cz_pool_op *op, const double *in, double *out);
double twin_head(const cz_tokens *tokens, const cz_head_op *op, const double *in,
                 const double *weight, const double *bias);
double twin_example_loss(size_t n_examples, const cz_example_loss_op *op, const double *in,
                         const double *answers, double *cosines);

/* A function of some arrays, which it finds through its context. */
typedef struct objective {
    double (*evaluate)(const void *context);
    const void *context;
    uint64_t seed; /* Of the test case. */
} objective;

/* Checks that `gradient` is that of `function` with respect to `values`, along random directions,
 * to within `tolerance` times its length or 1, whichever is more. */
void check_gradient(objective function, const char *what, double *values, const double *gradient,
                    size_t numel, double tolerance);

/* Rounds `values` to `dtype`, and returns them in that type, in scratch memory. */
void *round_values(double *values, size_t numel, cz_dtype dtype);

#endif
