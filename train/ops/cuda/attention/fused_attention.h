/* Attention in one kernel, and its backward in two, on the tensor cores of Ampere and newer. */
#ifndef CZ_TRAIN_OPS_CUDA_ATTENTION_FUSED_ATTENTION_H
#define CZ_TRAIN_OPS_CUDA_ATTENTION_FUSED_ATTENTION_H

#include "train/ops/cuda/entries.h"

#define CZ_FUSED_CAPABILITY 80

/* Fails if the GPU could run the kernels, but the module was compiled only for older ones. */
cz_status cz_check_fused_attention(const cz_ops_context *gpu, cz_error *err);

/* The backward if there are `grads`, and else the forward. See cz_may_fuse(). */
cz_status cz_fused_attention(const cz_ops_context *gpu, const cz_tokens *tokens,
                             const cz_attention_op *op, const cz_attention_grads *grads,
                             cz_error *err);

#endif
