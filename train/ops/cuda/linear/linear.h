/* The kernels around a linear layer's matmuls, for what cuBLAS's epilogues do not do. */
#ifndef CZ_TRAIN_OPS_CUDA_LINEAR_LINEAR_H
#define CZ_TRAIN_OPS_CUDA_LINEAR_LINEAR_H

#include "train/ops/cuda/linear/blas.h"

/* Gives each token's line of `sums` the bias. */
cz_status cz_spread_bias(const cz_ops_context *gpu, size_t n_tokens, const cz_linear_op *op,
                         cz_gemm_output sums, cz_error *err);

/* All that follows the matmul, whose result may lie in `sum` or `out`. It adds the bias, if there
 * is one. */
cz_status cz_finish_layer(const cz_ops_context *gpu, const cz_tokens *tokens,
                          const cz_linear_op *op, cz_gemm_output gemm_out, cz_error *err);

/* Takes the output's gradient back through dropout and the activation, and sums it for the bias. */
cz_status cz_compute_sum_grads(const cz_ops_context *gpu, const cz_tokens *tokens,
                               const cz_linear_op *op, const cz_linear_grads *grads, cz_error *err);

#endif
