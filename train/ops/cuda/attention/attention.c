#include "train/ops/cuda/attention/fused_attention.h"
#include "train/ops/cuda/attention/tiled_attention.h"

static cz_status attend(const cz_ops_context *gpu, const cz_tokens *tokens,
                        const cz_attention_op *op, const cz_attention_grads *grads, cz_error *err)
{
    if (gpu->info.capability >= CZ_FUSED_CAPABILITY && cz_may_fuse(gpu->dtype, op->head_width))
        return cz_fused_attention(gpu, tokens, op, grads, err);
    return cz_tiled_attention(gpu, tokens, op, grads, err);
}

cz_status cz_cuda_attention(void *context, const cz_tokens *tokens, const cz_attention_op *op,
                            cz_error *err)
{
    return attend(context, tokens, op, NULL, err);
}

cz_status cz_cuda_attention_backward(void *context, const cz_tokens *tokens,
                                     const cz_attention_op *op, const cz_attention_grads *grads,
                                     cz_error *err)
{
    return attend(context, tokens, op, grads, err);
}
