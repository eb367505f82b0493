#include <cublas_v2.h>

#include <cstdlib>

#include "tests/sim/scenarios/scenarios.h"

namespace {

/* C is [2, 2], and A and B have a depth of 3. A is stored transposed. */
struct Gemm {
    cudaDataType a_type = CUDA_R_32F;
    cudaDataType b_type = CUDA_R_32F;
    int lda = 3;
    int ldc = 2;
    long long c_stride = 0;
    int n_items = 1;
    float beta = 0;
    float *a = upload({1, 2, 3, 4, 5, 6, 1, 0, 0, 0, 1, 0}, nullptr);
    float *b = upload({1, 0, 1, 0, 2, 1, 7, 8, 9, 10, 11, 12}, nullptr);
    float *c = device_floats(8);

    std::vector<float> run(size_t numel) const
    {
        const float alpha = 2;
        cublasHandle_t handle = nullptr;
        ok(cublasCreate(&handle));
        ok(cublasGemmStridedBatchedEx(handle, CUBLAS_OP_T, CUBLAS_OP_N, 2, 2, 3, &alpha, a, a_type,
                                      lda, 6, b, b_type, 3, 6, &beta, c, CUDA_R_32F, ldc, c_stride,
                                      n_items, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
        ok(cublasDestroy(handle));
        return download(c, numel, nullptr);
    }
};

void short_leading_dimension(bool is_sound)
{
    Gemm gemm;
    gemm.lda = is_sound ? 3 : 2;
    expect(gemm.run(4) == std::vector<float>{8, 20, 14, 32});
}

void addition_to_unset_output(bool is_sound)
{
    Gemm gemm;
    gemm.beta = 3;
    if (is_sound)
        gemm.c = upload({1, 2, 3, 4}, nullptr);
    expect(gemm.run(4) == std::vector<float>{11, 26, 23, 44});
}

void mixed_types(bool is_sound)
{
    Gemm gemm;
    gemm.a_type = CUDA_R_16F;
    gemm.b_type = is_sound ? CUDA_R_16F : CUDA_R_32F;
    gemm.run(4);
}

void bf16_on_turing(bool is_sound)
{
    setenv("CZ_SIM_CAPABILITY", is_sound ? "80" : "75", 1);
    Gemm gemm;
    gemm.a_type = gemm.b_type = CUDA_R_16BF;
    gemm.run(4);
}

void overlapping_outputs(bool is_sound)
{
    Gemm gemm;
    gemm.n_items = 2;
    gemm.ldc = 4;
    gemm.c_stride = is_sound ? 2 : 1;
    expect(gemm.run(8) == std::vector<float>{8, 20, 14, 16, 14, 32, 20, 22});
}

void short_output(bool is_sound)
{
    Gemm gemm;
    gemm.c = device_floats(is_sound ? 4 : 3);
    gemm.run(1);
}

/* 2048 + 1 is no fp16 number, and 2048 + 1 - 2048 is. */
void sum_in_16_bits(bool is_sound)
{
    const __half terms[] = {2048.0F, 1.0F, -2048.0F, 0.0F, 1.0F, 1.0F, 1.0F, 1.0F};
    auto *a = reinterpret_cast<__half *>(device_floats(4));
    auto *c = reinterpret_cast<__half *>(pinned_floats(1));
    ok(cudaMemcpyAsync(a, terms, sizeof terms, cudaMemcpyHostToDevice, nullptr));
    cublasHandle_t handle = nullptr;
    ok(cublasCreate(&handle));
    if (is_sound)
        ok(cublasSetMathMode(handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));
    const float alpha = 1;
    const float beta = 0;
    ok(cublasGemmEx(handle, CUBLAS_OP_N, CUBLAS_OP_N, 1, 1, 4, &alpha, a, CUDA_R_16F, 1, a + 4,
                    CUDA_R_16F, 4, &beta, c, CUDA_R_16F, 1, CUBLAS_COMPUTE_32F,
                    CUBLAS_GEMM_DEFAULT));
    ok(cublasDestroy(handle));
    expect(__half2float(*c) == 1);
}

} // namespace

std::vector<Scenario> cublas_scenarios()
{
    return {
        {"a short leading dimension", short_leading_dimension, "leading dimension"},
        {"a matmul added to unset memory", addition_to_unset_output, WRONG_RESULT},
        {"a matmul of mixed types", mixed_types, "share a type"},
        {"bf16 on Turing", bf16_on_turing, "capability 8.0"},
        {"overlapping matmuls", overlapping_outputs, "overlap"},
        {"a matmul too large for its output", short_output, "C is out of bounds"},
        {"a sum in 16 bits", sum_in_16_bits, WRONG_RESULT},
    };
}
