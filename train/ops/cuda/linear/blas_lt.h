/* Single matmuls through cuBLASLt, for blas.c. */
#ifndef CZ_TRAIN_OPS_CUDA_LINEAR_BLAS_LT_H
#define CZ_TRAIN_OPS_CUDA_LINEAR_BLAS_LT_H

#include "core/device/cuda/status.h"
#include "train/ops/cuda/linear/blas.h"
#include "train/ops/cuda/linear/cublas_table.h"

struct cz_blas {
    cublasHandle_t handle;
    cublasLtHandle_t lt;
    struct cz_algorithm *algorithms; /* A cache of the algorithms that were chosen. */
    size_t n_algorithms;
};

static inline cz_status cz_blas_check(const cz_ops_context *gpu, cublasStatus_t code,
                                      const char *action, cz_error *err)
{
    if (code == CUBLAS_STATUS_SUCCESS)
        return CZ_OK;
    return cz_cuda_lose(gpu->device, action, cz_cublas.GetStatusString(code), err);
}

static inline cudaDataType cz_blas_type(cz_dtype dtype)
{
    if (dtype == CZ_BF16)
        return CUDA_R_16BF;
    return dtype == CZ_FP16 ? CUDA_R_16F : CUDA_R_32F;
}

static inline cublasOperation_t cz_blas_operation(bool transposed)
{
    return transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
}

/* Release it with free(). */
cz_status cz_lt_create_cache(struct cz_algorithm **out, cz_error *err);

/* As cz_multiply_fused(), with a factor. */
cz_status cz_lt_multiply(const cz_ops_context *gpu, const cz_gemm *gemm, float factor,
                         const cz_epilogue *epilogue, bool *is_done, cz_error *err);

#endif
