/* A random case for an op: a ragged batch and tensors, on any device. */
#ifndef CZ_TESTS_TRAIN_OPS_TRIAL_H
#define CZ_TESTS_TRAIN_OPS_TRIAL_H

#include "tests/train/ops/twins.h"

#define MAX_TRIAL_ROWS 12
#define MAX_TRIAL_BUFFERS 64
#define N_TRIAL_TYPES 3
#define MAX_TRIAL_IN_WIDTH 40 /* Of a linear layer. */

typedef struct trial_shape {
    size_t row_lengths[MAX_TRIAL_ROWS]; /* Up to the first 0. */
    size_t width;
    size_t n_heads;
    size_t head_width;
    size_t vocab_size;
    size_t max_chunk;
} trial_shape;

typedef struct trial {
    test_rng rng;
    const cz_ops *ops;
    cz_op_sizes sizes;
    cz_tokens tokens;      /* For the ops. */
    cz_tokens host_tokens; /* For the twins. */
    uint64_t digest;       /* Of all bits that were read back. */
    bool rounds_midway;    /* Even fp32 results pass through the activations' type. */
    size_t n_buffers;
    cz_buffer buffers[MAX_TRIAL_BUFFERS];
} trial;

/* The same numbers twice: on the device for an op, and on the host for its twin. */
typedef struct tensor {
    size_t numel;
    cz_dtype dtype;
    void *data;
    double *values;
} tensor;

trial_shape random_shape(uint64_t seed);

/* Makes a batch that has a target, and reserves the ops' workspace for it. Seeds take turns at a
 * key head for each query head, the smallest groups that the heads allow, and one key head for all.
 */
trial start_trial(const cz_ops *ops, const trial_shape *shape, uint64_t seed);
void end_trial(trial *test);

/* From 1 to `limit`, with small numbers as likely as large ones. */
size_t random_size(test_rng *rng, size_t limit);
cz_dropout random_dropout(trial *test);

/* Rounds `values` to `dtype`, and keeps them. */
tensor make_tensor(trial *test, double *values, size_t numel, cz_dtype dtype);
tensor constant_tensor(trial *test, size_t numel, cz_dtype dtype, double value);
tensor random_tensor(trial *test, size_t numel, cz_dtype dtype, double magnitude);

/* Half of these are aligned only to their element. */
tensor random_weight(trial *test, size_t numel, double magnitude);

/* All NaN, so that an element that is read or left unwritten shows. */
tensor blank_tensor(trial *test, size_t numel, cz_dtype dtype);

/* Room for a weight's gradient that is frozen, to be written or to be added to, at random. */
tensor random_gradient(trial *test, size_t numel, cz_gradient *out);

/* What the device holds now, in scratch memory. */
double *read_tensor(trial *test, const tensor *source);

/* Checks that what an op wrote to `out->data` is what its twin wrote to `out->values`. */
void check_output(trial *test, const tensor *out);

/* Checks that what an op wrote or added to `gradient` is the gradient with respect to `input`. */
void check_backward(trial *test, objective function, const char *what, const tensor *input,
                    const tensor *gradient);

/* The sum of the products of their values. */
double inner_product(const tensor *a, const tensor *b);

#endif
