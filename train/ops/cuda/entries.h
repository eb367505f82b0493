/* The functions of the GPU's cz_ops, and their context. */
#ifndef CZ_TRAIN_OPS_CUDA_ENTRIES_H
#define CZ_TRAIN_OPS_CUDA_ENTRIES_H

#include "core/device/module.h"
#include "train/ops/cuda/workspace.h"

#define CZ_HOPPER_CAPABILITY 90

typedef struct cz_ops_context {
    const cz_device *device;
    cz_dtype dtype; /* Of weights and activations alike. */
    cz_gpu_info info;
    struct cz_blas *blas;
    cz_buffer workspace;
    unsigned *counts; /* For sums over the tokens. The counts are 0 before and after each sum. */
    float *partial_sums;
    void *scratch;
    size_t scratch_nbytes;
} cz_ops_context;

/* Cuts an array off the scratch at `*next`. */
static inline void *cz_take(char **next, size_t numel, cz_dtype dtype)
{
    void *taken = *next;
    *next += numel * cz_dtype_nbytes(dtype);
    return taken;
}

cz_status cz_cuda_embedding(void *context, const cz_tokens *tokens, const cz_embedding_op *op,
                            cz_error *err);
cz_status cz_cuda_embedding_backward(void *context, const cz_tokens *tokens,
                                     const cz_embedding_op *op, const cz_embedding_grads *grads,
                                     cz_error *err);

cz_status cz_cuda_norm(void *context, const cz_tokens *tokens, const cz_norm_op *op, cz_error *err);
cz_status cz_cuda_norm_backward(void *context, const cz_tokens *tokens, const cz_norm_op *op,
                                const cz_norm_grads *grads, cz_error *err);

cz_status cz_cuda_linear(void *context, const cz_tokens *tokens, const cz_linear_op *ops,
                         size_t n_layers, cz_error *err);
cz_status cz_cuda_linear_backward(void *context, const cz_tokens *tokens, const cz_linear_op *ops,
                                  const cz_linear_grads *grads, size_t n_layers, cz_error *err);

cz_status cz_cuda_gate(void *context, const cz_tokens *tokens, const cz_gate_op *op, cz_error *err);
cz_status cz_cuda_gate_backward(void *context, const cz_tokens *tokens, const cz_gate_op *op,
                                const cz_gate_grads *grads, cz_error *err);

cz_status cz_cuda_head_norm(void *context, const cz_tokens *tokens, const cz_head_norm_op *op,
                            cz_error *err);
cz_status cz_cuda_head_norm_backward(void *context, const cz_tokens *tokens,
                                     const cz_head_norm_op *op, cz_gradient weight, cz_error *err);

cz_status cz_cuda_rotary(void *context, const cz_tokens *tokens, const cz_rotary_op *op,
                         cz_error *err);

cz_status cz_cuda_attention(void *context, const cz_tokens *tokens, const cz_attention_op *op,
                            cz_error *err);
cz_status cz_cuda_attention_backward(void *context, const cz_tokens *tokens,
                                     const cz_attention_op *op, const cz_attention_grads *grads,
                                     cz_error *err);

cz_status cz_cuda_pool(void *context, const cz_tokens *tokens, const cz_pool_op *op, cz_error *err);
cz_status cz_cuda_pool_backward(void *context, const cz_tokens *tokens, const cz_pool_op *op,
                                const cz_pool_grads *grads, cz_error *err);

cz_status cz_cuda_head(void *context, const cz_tokens *tokens, const cz_head_op *op, cz_error *err);

cz_status cz_cuda_example_loss(void *context, const cz_tokens *tokens, const cz_example_loss_op *op,
                               cz_error *err);

#endif
