/* Plain sums in a fixed order, which several ops need. */
#ifndef CZ_TRAIN_OPS_CUDA_SUMS_H
#define CZ_TRAIN_OPS_CUDA_SUMS_H

#include "train/ops/cuda/entries.h"

/* Each output gets `factor` times the sums of a matrix's columns. The lines of two matrices are
 * interleaved: the second's start `stride` elements after the first's. */
typedef struct cz_line_sums {
    const void *lines;
    cz_dtype dtype;
    size_t n_lines;
    size_t width;
    size_t stride;
    float factor;
    size_t n_outs;
    cz_gradient outs[2]; /* One may be NULL. */
    cz_dtype out_dtype;
} cz_line_sums;

cz_status cz_sum_lines(const cz_ops_context *gpu, const cz_line_sums *sums, cz_error *err);

/* `out`, of the context's type, gets `factor` times the sum of a few long arrays. */
typedef struct cz_partial_sums {
    const float *partials; /* [n_partials, numel] */
    size_t n_partials;
    size_t numel;
    float factor;
    cz_gradient out;
} cz_partial_sums;

#define CZ_MAX_PARTIAL_SUMS 4

cz_status cz_sum_partials(const cz_ops_context *gpu, const cz_partial_sums *sums, size_t count,
                          cz_error *err);

cz_status cz_sum_losses(const cz_ops_context *gpu, double *sum, const double *losses, size_t count,
                        cz_error *err);

#endif
