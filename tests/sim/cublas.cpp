/* cuBLAS's handles and calls. */
#include <cublas_v2.h>

#include "tests/sim/gemm.h"
#include "tests/sim/gpu.h"

using namespace sim;

struct cublasContext : GemmContext {};

namespace {

Matrices operand(const void *data, cudaDataType type, cublasOperation_t operation, int n_rows,
                 int n_columns, int leading, long long stride)
{
    if (operation == CUBLAS_OP_N)
        return {data, type, n_rows, n_columns, leading, stride, false};
    return {data, type, n_columns, n_rows, leading, stride, true};
}

} // namespace

cublasStatus_t cublasCreate(cublasHandle_t *handle)
{
    const Lock held = lock();
    Gpu &gpu = current_gpu();
    if (gpu.error != cudaSuccess)
        return CUBLAS_STATUS_NOT_INITIALIZED;
    *handle = new cublasContext{{&gpu, nullptr, nullptr, 0, true}};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle)
{
    if (handle == nullptr)
        return refuse_gemm(CUBLAS_STATUS_NOT_INITIALIZED, "the handle is null");
    Lock held = lock();
    finish_all(held, *handle->gpu);
    delete handle;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t streamId)
{
    handle->stream = streamId;
    handle->workspace = nullptr;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void *workspace,
                                  size_t workspaceSizeInBytes)
{
    if (reinterpret_cast<uintptr_t>(workspace) % WORKSPACE_ALIGNMENT != 0)
        return refuse_gemm(CUBLAS_STATUS_INVALID_VALUE, "a workspace is aligned to 256 bytes");
    handle->workspace = workspace;
    handle->workspace_nbytes = workspaceSizeInBytes;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode)
{
    const int flag = CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
    if ((mode & ~flag) != CUBLAS_DEFAULT_MATH && (mode & ~flag) != CUBLAS_PEDANTIC_MATH)
        return refuse_gemm(CUBLAS_STATUS_INVALID_VALUE, "this math mode is not simulated");
    handle->sums_in_output_type = mode == CUBLAS_DEFAULT_MATH;
    return CUBLAS_STATUS_SUCCESS;
}

const char *cublasGetStatusString(cublasStatus_t status)
{
    switch (status) {
    case CUBLAS_STATUS_SUCCESS:
        return "success";
    case CUBLAS_STATUS_NOT_INITIALIZED:
        return "the library was not initialized";
    case CUBLAS_STATUS_INVALID_VALUE:
        return "an unsupported value or parameter was passed to the function";
    case CUBLAS_STATUS_NOT_SUPPORTED:
        return "the requested functionality is not supported";
    default:
        return "the function failed to launch on the GPU";
    }
}

cublasStatus_t cublasGemmStridedBatchedEx(
    cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb, int m, int n, int k,
    const void *alpha, const void *A, cudaDataType Atype, int lda, long long strideA, const void *B,
    cudaDataType Btype, int ldb, long long strideB, const void *beta, void *C, cudaDataType Ctype,
    int ldc, long long strideC, int batchCount, cublasComputeType_t computeType,
    cublasGemmAlgo_t /*algo*/)
{
    Gemm gemm = {};
    gemm.a = operand(A, Atype, transa, m, k, lda, strideA);
    gemm.b = operand(B, Btype, transb, k, n, ldb, strideB);
    gemm.c = operand(C, Ctype, CUBLAS_OP_N, m, n, ldc, strideC);
    gemm.d = gemm.c;
    gemm.depth = k;
    gemm.n_items = batchCount;
    gemm.alpha = *static_cast<const float *>(alpha);
    gemm.beta = *static_cast<const float *>(beta);
    gemm.context = *handle;
    if (const cublasStatus_t status = check_gemm(gemm, computeType))
        return status;
    return queue_gemm(gemm);
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t transa,
                            cublasOperation_t transb, int m, int n, int k, const void *alpha,
                            const void *A, cudaDataType Atype, int lda, const void *B,
                            cudaDataType Btype, int ldb, const void *beta, void *C,
                            cudaDataType Ctype, int ldc, cublasComputeType_t computeType,
                            cublasGemmAlgo_t algo)
{
    return cublasGemmStridedBatchedEx(handle, transa, transb, m, n, k, alpha, A, Atype, lda, 0, B,
                                      Btype, ldb, 0, beta, C, Ctype, ldc, 0, 1, computeType, algo);
}
