#include "tests/sim/lt_descriptors.h"

#include "tests/sim/gemm.h"

using namespace sim;

namespace {

template <typename Contents, typename Opaque>
cublasStatus_t initialize(Opaque *opaque, size_t nbytes, const Contents &contents)
{
    if (opaque == nullptr || nbytes < sizeof *opaque)
        return refuse_gemm(CUBLAS_STATUS_ALLOC_FAILED, "an opaque struct is null or too small");
    seal(opaque, contents);
    return CUBLAS_STATUS_SUCCESS;
}

/* The new value of an attribute. */
struct Value {
    const void *data;
    size_t nbytes;

    template <typename T> cublasStatus_t copy_to(T &member) const
    {
        if (data == nullptr || nbytes != sizeof member)
            return refuse_gemm(CUBLAS_STATUS_INVALID_VALUE,
                               "an attribute's value is null, or has the wrong size");
        memcpy(static_cast<void *>(&member), data, nbytes);
        return CUBLAS_STATUS_SUCCESS;
    }
};

cublasStatus_t set(Operation &operation, cublasLtMatmulDescAttributes_t name, Value value)
{
    switch (name) {
    case CUBLASLT_MATMUL_DESC_TRANSA:
        return value.copy_to(operation.transa);
    case CUBLASLT_MATMUL_DESC_TRANSB:
        return value.copy_to(operation.transb);
    case CUBLASLT_MATMUL_DESC_EPILOGUE:
        return value.copy_to(operation.epilogue);
    case CUBLASLT_MATMUL_DESC_BIAS_POINTER:
        return value.copy_to(operation.bias);
    case CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE:
        return value.copy_to(operation.bias_type);
    case CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER:
        return value.copy_to(operation.aux);
    case CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD:
        return value.copy_to(operation.aux_leading);
    default:
        return refuse_gemm(CUBLAS_STATUS_NOT_SUPPORTED, "this attribute is not simulated");
    }
}

cublasStatus_t set(Preference &preference, cublasLtMatmulPreferenceAttributes_t name, Value value)
{
    switch (name) {
    case CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES:
        return value.copy_to(preference.workspace_nbytes);
    case CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK:
        return value.copy_to(preference.reduction_schemes);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES:
        return value.copy_to(preference.alignments[0]);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES:
        return value.copy_to(preference.alignments[1]);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES:
        return value.copy_to(preference.alignments[2]);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES:
        return value.copy_to(preference.alignments[3]);
    default:
        return refuse_gemm(CUBLAS_STATUS_NOT_SUPPORTED, "this preference is not simulated");
    }
}

template <typename Contents, typename Opaque, typename Name>
cublasStatus_t set_attribute(Opaque *opaque, Name name, Value value)
{
    auto contents = unseal<Contents>(opaque);
    const cublasStatus_t status = set(contents, name, value);
    seal(opaque, contents);
    return status;
}

} // namespace

cublasStatus_t cublasLtMatmulDescInit_internal(cublasLtMatmulDesc_t matmulDesc, size_t size,
                                               cublasComputeType_t computeType,
                                               cudaDataType_t scaleType)
{
    if (scaleType != CUDA_R_32F)
        return refuse_gemm(CUBLAS_STATUS_NOT_SUPPORTED, "alpha and beta must be fp32");
    Operation operation;
    operation.compute_type = computeType;
    return initialize(matmulDesc, size, operation);
}

cublasStatus_t cublasLtMatrixLayoutInit_internal(cublasLtMatrixLayout_t matLayout, size_t size,
                                                 cudaDataType type, uint64_t rows, uint64_t cols,
                                                 int64_t ld)
{
    const Layout layout = {type, static_cast<ptrdiff_t>(rows), static_cast<ptrdiff_t>(cols), ld};
    return initialize(matLayout, size, layout);
}

cublasStatus_t cublasLtMatmulPreferenceInit_internal(cublasLtMatmulPreference_t pref, size_t size)
{
    return initialize(pref, size, Preference{});
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t matmulDesc,
                                              cublasLtMatmulDescAttributes_t attr, const void *buf,
                                              size_t sizeInBytes)
{
    return set_attribute<Operation>(matmulDesc, attr, {buf, sizeInBytes});
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t pref,
                                                    cublasLtMatmulPreferenceAttributes_t attr,
                                                    const void *buf, size_t sizeInBytes)
{
    return set_attribute<Preference>(pref, attr, {buf, sizeInBytes});
}
