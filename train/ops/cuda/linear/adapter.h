/* The LoRA adapters of layers that are taken as one. Any of the layers may lack one. */
#ifndef CZ_TRAIN_OPS_CUDA_LINEAR_ADAPTER_H
#define CZ_TRAIN_OPS_CUDA_LINEAR_ADAPTER_H

#include "train/ops/cuda/layers.h"
#include "train/ops/cuda/linear/blas.h"

static inline bool cz_adapts_input(const cz_linear_op *op)
{
    return op->adapter.rank > 0 && !op->adapter.skips_a;
}

static inline bool cz_adapts_output(const cz_linear_op *op)
{
    return op->adapter.rank > 0 && !op->adapter.skips_b;
}

/* Computes `low`, and uses the scratch for that. */
cz_status cz_adapters_reduce(const cz_layers *layers, cz_error *err);

/* Gives each adapter's columns of `sums` its part. */
cz_status cz_adapters_expand(const cz_layers *layers, cz_gemm_output sums, cz_error *err);

/* Gives the gradients of `a` and `b`, and then the adapters' part of the input's. */
cz_status cz_adapters_backward(const cz_layers *layers, cz_gemm_input grad_sum, cz_error *err);

/* out = dropout(in) without dropout's factor, so that nothing is rounded again or leaves fp16's
 * range. Both are [n_tokens, out.stride], and `in` may be fp32. */
cz_status cz_mask_lines(const cz_ops_context *gpu, const cz_tokens *tokens, cz_dropout dropout,
                        const void *in, cz_dtype in_dtype, cz_gemm_output out, cz_error *err);

#endif
