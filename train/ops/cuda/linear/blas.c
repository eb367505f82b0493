/* cuBLAS is column-major, and so sees each of our matrices transposed: it is asked for b' a'. */
#include "train/ops/cuda/linear/blas.h"

#include <assert.h>
#include <limits.h>

#include "core/memory.h"
#include "train/ops/cuda/linear/blas_lt.h"

cz_status cz_blas_open(cz_ops_context *gpu, cz_error *err)
{
    static const char action[] = "starting cuBLAS";
    CZ_TRY(cz_cublas_load(err));
    CZ_TRY(CZ_NEW(gpu->blas, 1, err));
    CZ_TRY(cz_lt_create_cache(&gpu->blas->algorithms, err));
    cublasStatus_t code = cz_cublas.Create_v2(&gpu->blas->handle);
    if (code == CUBLAS_STATUS_SUCCESS)
        code = cz_cublas.LtCreate(&gpu->blas->lt);
    if (code == CUBLAS_STATUS_ALLOC_FAILED)
        return cz_fail(err, CZ_ERR_MEMORY,
                       "the GPU has too little free memory to start cuBLAS; "
                       "end other programs that use it");
    CZ_TRY(cz_blas_check(gpu, code, action, err));
    code = cz_cublas.SetStream_v2(gpu->blas->handle, cz_cuda_stream(gpu->device->stream));
    CZ_TRY(cz_blas_check(gpu, code, action, err));
    /* The default mode already takes tensor cores for 16 bits, and leaves TF32 alone. */
    const cublasMath_t mode =
        CUBLAS_DEFAULT_MATH | CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
    return cz_blas_check(gpu, cz_cublas.SetMathMode(gpu->blas->handle, mode), action, err);
}

void cz_blas_close(cz_ops_context *gpu)
{
    if (!gpu->blas)
        return;
    if (gpu->blas->lt)
        cz_cublas.LtDestroy(gpu->blas->lt);
    if (gpu->blas->handle)
        cz_cublas.Destroy_v2(gpu->blas->handle);
    free(gpu->blas->algorithms);
    free(gpu->blas);
    gpu->blas = NULL;
}

cz_status cz_blas_use_workspace(const cz_ops_context *gpu, cz_error *err)
{
    const cublasStatus_t code =
        cz_cublas.SetWorkspace_v2(gpu->blas->handle, gpu->workspace.data, CZ_BLAS_NBYTES);
    return cz_blas_check(gpu, code, "giving cuBLAS its workspace", err);
}

/* The limits on a model and a batch keep every dimension far below this. */
static int as_int(size_t size)
{
    assert(size <= INT_MAX);
    return (int)size;
}

cz_status cz_multiply_fused(const cz_ops_context *gpu, const cz_gemm *gemm,
                            const cz_epilogue *epilogue, bool *is_done, cz_error *err)
{
    return cz_lt_multiply(gpu, gemm, 1, epilogue, is_done, err);
}

/* cuBLAS itself takes what cuBLASLt does not, such as odd sizes. */
cz_status cz_multiply(const cz_ops_context *gpu, const cz_gemm *gemm, float factor, cz_error *err)
{
    bool is_done = false;
    CZ_TRY(cz_lt_multiply(gpu, gemm, factor, &(cz_epilogue){0}, &is_done, err));
    if (is_done)
        return CZ_OK;
    const cz_gemm_input *a = &gemm->a;
    const cz_gemm_input *b = &gemm->b;
    const cz_gemm_output *out = &gemm->out;
    const cudaDataType type = cz_blas_type(gpu->dtype);
    const float kept = out->add ? 1 : 0;
    const cublasStatus_t code = cz_cublas.GemmEx(
        gpu->blas->handle, cz_blas_operation(b->transposed), cz_blas_operation(a->transposed),
        as_int(gemm->n), as_int(gemm->m), as_int(gemm->k), &factor, b->data, type,
        as_int(b->stride), a->data, type, as_int(a->stride), &kept, out->data,
        cz_blas_type(out->dtype), as_int(out->stride), CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
    return cz_blas_check(gpu, code, "a matmul", err);
}

cz_status cz_multiply_batch(const cz_ops_context *gpu, const cz_gemm *gemm, float factor,
                            size_t count, cz_error *err)
{
    if (count == 1)
        return cz_multiply(gpu, gemm, factor, err);
    const cz_gemm_input *a = &gemm->a;
    const cz_gemm_input *b = &gemm->b;
    const cz_gemm_output *out = &gemm->out;
    const cudaDataType type = cz_blas_type(gpu->dtype);
    const float kept = out->add ? 1 : 0;
    const cublasStatus_t code = cz_cublas.GemmStridedBatchedEx(
        gpu->blas->handle, cz_blas_operation(b->transposed), cz_blas_operation(a->transposed),
        as_int(gemm->n), as_int(gemm->m), as_int(gemm->k), &factor, b->data, type,
        as_int(b->stride), (long long)b->batch_stride, a->data, type, as_int(a->stride),
        (long long)a->batch_stride, &kept, out->data, cz_blas_type(out->dtype), as_int(out->stride),
        (long long)out->batch_stride, as_int(count), CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
    return cz_blas_check(gpu, code, "a batched matmul", err);
}
