#include "train/ops/cuda/ops.h"

#include "core/memory.h"
#include "train/ops/cuda/attention/fused_attention.h"
#include "train/ops/cuda/linear/blas.h"

static size_t workspace_nbytes(void *context, const cz_op_sizes *sizes)
{
    const cz_ops_context *gpu = context;
    return cz_workspace_nbytes(gpu->dtype, sizes);
}

static cz_status reserve(void *context, const cz_op_sizes *sizes, cz_error *err)
{
    cz_ops_context *gpu = context;
    const cz_device *device = gpu->device;
    const size_t nbytes = workspace_nbytes(gpu, sizes);
    if (nbytes <= gpu->workspace.nbytes)
        return CZ_OK;
    cz_buffer_free(&gpu->workspace);
    gpu->scratch_nbytes = 0;
    CZ_TRY(cz_buffer_alloc(device, nbytes, &gpu->workspace, err));
    char *start = gpu->workspace.data;
    gpu->counts = (void *)(start + CZ_BLAS_NBYTES);
    gpu->partial_sums = (void *)(start + CZ_BLAS_NBYTES + CZ_COUNTS_NBYTES);
    gpu->scratch = start + CZ_FIXED_WORKSPACE_NBYTES;
    gpu->scratch_nbytes = nbytes - CZ_FIXED_WORKSPACE_NBYTES;
    CZ_TRY(device->zero(device->context, gpu->counts, CZ_COUNTS_NBYTES, device->stream, err));
    return cz_blas_use_workspace(gpu, err);
}

static void destroy(void *context)
{
    cz_ops_context *gpu = context;
    cz_buffer_free(&gpu->workspace);
    cz_blas_close(gpu);
    free(gpu);
}

static cz_status create(const cz_device *device, const cz_gpu_info *info, cz_dtype weight_dtype,
                        cz_ops *out, cz_error *err)
{
    cz_ops_context *gpu = NULL;
    *out = (cz_ops){0};
    CZ_TRY(CZ_NEW(gpu, 1, err));
    gpu->device = device;
    gpu->dtype = weight_dtype;
    gpu->info = *info;
    cz_status status = cz_check_fused_attention(gpu, err);
    if (status == CZ_OK)
        status = cz_blas_open(gpu, err);
    if (status != CZ_OK) {
        destroy(gpu);
        return status;
    }

    *out = (cz_ops){
        .name = cz_gpu_ops_outline(weight_dtype).name,
        .context = gpu,
        .device = device,
        .weight_dtype = weight_dtype,
        .activation_dtype = weight_dtype,
        .workspace_nbytes = workspace_nbytes,
        .reserve = reserve,
        .destroy = destroy,
        .gate_adapts = cz_gate_adapts,
        .embedding = cz_cuda_embedding,
        .embedding_backward = cz_cuda_embedding_backward,
        .norm = cz_cuda_norm,
        .norm_backward = cz_cuda_norm_backward,
        .linear = cz_cuda_linear,
        .linear_backward = cz_cuda_linear_backward,
        .gate = cz_cuda_gate,
        .gate_backward = cz_cuda_gate_backward,
        .head_norm = cz_cuda_head_norm,
        .head_norm_backward = cz_cuda_head_norm_backward,
        .rotary = cz_cuda_rotary,
        .attention = cz_cuda_attention,
        .attention_backward = cz_cuda_attention_backward,
        .pool = cz_cuda_pool,
        .pool_backward = cz_cuda_pool_backward,
        .head = cz_cuda_head,
        .example_loss = cz_cuda_example_loss,
    };
    return CZ_OK;
}

const cz_gpu_ops cz_cuda_ops = {create};
