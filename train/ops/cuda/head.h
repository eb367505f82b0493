/* The kernels around the head's matmuls. */
#ifndef CZ_TRAIN_OPS_CUDA_HEAD_H
#define CZ_TRAIN_OPS_CUDA_HEAD_H

#include "train/ops/cuda/entries.h"

/* A logit's gradient lies within 1 of 0, and is held times this: then fp16 keeps the many tiny ones
 * whatever the loss's factor is, and cannot overflow. The matmuls put the right factor back. */
#define CZ_LOGIT_GRAD_SCALE 0x1p15F

/* Some targets, a line for each. What is not fp32 is in the activations' type. */
typedef struct cz_target_chunk {
    cz_head_op op;
    size_t n_targets;
    const int32_t *predictors;
    const int32_t *targets;
    double *losses;

    size_t input_stride;
    void *inputs;
    float *input_grads;

    size_t logit_stride;
    float *logits;
    void *logit_grads; /* NULL if no gradient is wanted. */

    /* Where the chunk's part of each gradient goes: to the gradient, or to fp32 sums. */
    cz_gradient weight_grad;
    cz_gradient bias_grad;
    cz_dtype grad_dtype;
} cz_target_chunk;

cz_status cz_gather_inputs(const cz_ops_context *gpu, const cz_target_chunk *chunk, cz_error *err);

/* From the logits, which lack the bias, to the losses and the logits' gradients. */
cz_status cz_score_targets(const cz_ops_context *gpu, const cz_target_chunk *chunk, cz_error *err);

cz_status cz_scatter_input_grads(const cz_ops_context *gpu, const cz_target_chunk *chunk,
                                 cz_error *err);

#endif
