#include <cublasLt.h>

#include <cmath>
#include <cstdlib>
#include <functional>
#include <string>

#include "tests/sim/counters.h"
#include "tests/sim/scenarios/scenarios.h"

namespace {

constexpr size_t N_ROWS = 8;
constexpr size_t N_COLUMNS = 3;
constexpr size_t DEPTH = 4;
constexpr size_t NUMEL = N_ROWS * N_COLUMNS;
constexpr size_t WORKSPACE_NBYTES = 1024;

/* Quarters from -1.25 to 1.25: every type holds them, and sums of their products. */
float entry(size_t index)
{
    return (static_cast<float>(index * 7 % 11) - 5) / 4;
}

/* In pinned memory, where the host may look at them. */
template <typename T> T *entries(size_t first)
{
    constexpr size_t ROOM = 256;
    auto *values = reinterpret_cast<T *>(pinned_floats(ROOM));
    for (size_t i = 0; i < ROOM; i++)
        values[i] = entry(first + i);
    return values;
}

cublasLtMatrixLayoutOpaque_t layout(cudaDataType type, size_t n_rows, size_t n_columns)
{
    cublasLtMatrixLayoutOpaque_t made;
    ok(cublasLtMatrixLayoutInit(&made, type, n_rows, n_columns, static_cast<int64_t>(n_rows)));
    return made;
}

/* D = A^T B + beta C, from bf16 into fp32. */
struct Gemm {
    cublasLtHandle_t handle = nullptr;
    cublasLtMatmulDescOpaque_t operation;
    cublasLtMatmulPreferenceOpaque_t preference;
    cublasLtMatrixLayoutOpaque_t a_layout;
    cublasLtMatrixLayoutOpaque_t b_layout;
    cublasLtMatrixLayoutOpaque_t c_layout;
    cublasLtMatrixLayoutOpaque_t d_layout;
    cublasLtMatmulHeuristicResult_t found = {};
    __nv_bfloat16 *a = entries<__nv_bfloat16>(0);
    __nv_bfloat16 *b = entries<__nv_bfloat16>(1);
    float *c = entries<float>(2);
    float *bias = entries<float>(3);
    float *aux = entries<float>(4);
    float *d = pinned_floats(NUMEL);
    float *workspace = entries<float>(5);
    size_t workspace_nbytes = WORKSPACE_NBYTES;
    float beta = 0;

    explicit Gemm(cublasLtEpilogue_t epilogue = CUBLASLT_EPILOGUE_DEFAULT)
    {
        ok(cublasLtCreate(&handle));
        ok(cublasLtMatmulDescInit(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
        ok(cublasLtMatmulPreferenceInit(&preference));
        set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
        set(CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue);
        set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
        set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, aux);
        set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, int64_t{N_ROWS});
        prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{WORKSPACE_NBYTES});
        shape(N_ROWS, N_COLUMNS);
    }

    template <typename T> void set(cublasLtMatmulDescAttributes_t name, T value)
    {
        ok(cublasLtMatmulDescSetAttribute(&operation, name, &value, sizeof(T)));
    }

    template <typename T> void prefer(cublasLtMatmulPreferenceAttributes_t name, T value)
    {
        ok(cublasLtMatmulPreferenceSetAttribute(&preference, name, &value, sizeof(T)));
    }

    void shape(size_t n_rows, size_t n_columns, cudaDataType output_type = CUDA_R_32F)
    {
        a_layout = layout(CUDA_R_16BF, DEPTH, n_rows);
        b_layout = layout(CUDA_R_16BF, DEPTH, n_columns);
        c_layout = layout(output_type, n_rows, n_columns);
        d_layout = c_layout;
    }

    void choose()
    {
        int n_found = 0;
        ok(cublasLtMatmulAlgoGetHeuristic(handle, &operation, &a_layout, &b_layout, &c_layout,
                                          &d_layout, &preference, 1, &found, &n_found));
        expect(n_found == 1);
    }

    void check()
    {
        ok(cublasLtMatmulAlgoCheck(handle, &operation, &a_layout, &b_layout, &c_layout, &d_layout,
                                   &found.algo, &found));
    }

    void multiply()
    {
        const float alpha = 1;
        ok(cublasLtMatmul(handle, &operation, &alpha, a, &a_layout, b, &b_layout, &beta, c,
                          &c_layout, d, &d_layout, &found.algo, workspace, workspace_nbytes,
                          nullptr));
        ok(cublasLtDestroy(handle));
    }

    void run()
    {
        choose();
        multiply();
    }

    /* An element of A^T B, and the same with its bias. */
    double sum(size_t index) const
    {
        double total = 0;
        for (size_t k = 0; k < DEPTH; k++)
            total += __bfloat162float(a[index % N_ROWS * DEPTH + k]) *
                     __bfloat162float(b[index / N_ROWS * DEPTH + k]);
        return total;
    }

    double biased(size_t index) const
    {
        return sum(index) + bias[index % N_ROWS];
    }
};

void expect_all(const float *values, const std::function<double(size_t)> &right)
{
    for (size_t i = 0; i < NUMEL; i++)
        expect(std::abs(values[i] - right(i)) < 1e-5);
}

double gelu(double x)
{
    return x / (1 + std::exp(-std::sqrt(8 / M_PI) * (x + 0.044715 * x * x * x)));
}

void narrow_bias(bool is_sound)
{
    Gemm gemm(CUBLASLT_EPILOGUE_BIAS);
    gemm.set(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, is_sound ? CUDA_R_32F : CUDA_R_16BF);
    gemm.beta = 2;
    gemm.run();
    expect_all(gemm.d, [&](size_t i) { return gemm.biased(i) + 2 * entry(2 + i); });
    expect_all(gemm.c, [](size_t i) { return entry(2 + i); });
    expect(cz_sim_read_counters(0).n_launches == 1);
}

void narrow_residual(bool is_sound)
{
    Gemm gemm;
    gemm.c_layout = layout(is_sound ? CUDA_R_32F : CUDA_R_16BF, N_ROWS, N_COLUMNS);
    gemm.run();
}

void gelu_input_not_kept(bool is_sound)
{
    Gemm gemm(is_sound ? CUBLASLT_EPILOGUE_GELU_AUX_BIAS : CUBLASLT_EPILOGUE_GELU_BIAS);
    gemm.run();
    expect_all(gemm.aux, [&](size_t i) { return gemm.biased(i); });
    expect_all(gemm.d, [&](size_t i) { return gelu(gemm.biased(i)); });
}

void null_bias(bool is_sound)
{
    Gemm gemm(CUBLASLT_EPILOGUE_GELU_BIAS);
    gemm.set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, is_sound ? gemm.bias : nullptr);
    gemm.run();
    expect_all(gemm.d, [&](size_t i) { return gelu(gemm.biased(i)); });
}

void odd_aux_leading_dimension(bool is_sound)
{
    constexpr double STEP = 1e-5;
    Gemm gemm(CUBLASLT_EPILOGUE_DGELU);
    gemm.set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, int64_t{is_sound ? 16 : 12});
    gemm.run();
    expect_all(gemm.d, [&](size_t i) {
        const double x = gemm.aux[i / N_ROWS * 16 + i % N_ROWS];
        return gemm.sum(i) * (gelu(x + STEP) - gelu(x - STEP)) / (2 * STEP);
    });
}

void attribute_of_wrong_size(bool is_sound)
{
    Gemm gemm;
    if (is_sound)
        gemm.set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, int64_t{8});
    else
        gemm.set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, int32_t{8});
}

void forgotten_transpose(bool is_sound)
{
    Gemm gemm;
    gemm.set(CUBLASLT_MATMUL_DESC_TRANSA, is_sound ? CUBLAS_OP_T : CUBLAS_OP_N);
    gemm.run();
}

void broken_alignment_promise(bool is_sound)
{
    Gemm gemm;
    gemm.a += 8;
    if (is_sound)
        gemm.prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, uint32_t{16});
    gemm.run();
    expect_all(gemm.d, [&](size_t i) { return gemm.sum(i); });
}

void less_aligned_bias(bool is_sound)
{
    Gemm gemm(CUBLASLT_EPILOGUE_BIAS);
    gemm.choose();
    gemm.set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, gemm.bias + (is_sound ? 4 : 1));
    gemm.multiply();
}

void misaligned_workspace(bool is_sound)
{
    Gemm gemm;
    gemm.workspace = device_floats(WORKSPACE_NBYTES) + (is_sound ? 64 : 32);
    gemm.run();
}

void short_workspace(bool is_sound)
{
    Gemm gemm;
    gemm.workspace_nbytes -= is_sound ? 0 : 1;
    gemm.run();
}

void data_in_the_workspace(bool is_sound)
{
    Gemm gemm;
    const float *kept = is_sound ? gemm.aux : gemm.workspace;
    gemm.run();
    expect(!std::isnan(*kept));
}

/* 256 + 1 is no bf16 number, and 256 + 1 - 256 is. */
void reduction_in_16_bits(bool is_sound)
{
    const float terms[DEPTH] = {256, 1, -256, 0};
    Gemm gemm;
    gemm.shape(1, 1, CUDA_R_16BF);
    for (size_t k = 0; k < DEPTH; k++) {
        gemm.a[k] = terms[k];
        gemm.b[k] = 1.0F;
    }
    if (is_sound)
        gemm.prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                    CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    gemm.run();
    expect(__bfloat162float(*reinterpret_cast<__nv_bfloat16 *>(gemm.d)) == 1);
}

void algorithm_of_another_epilogue(bool is_sound)
{
    Gemm gemm(is_sound ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT);
    gemm.choose();
    gemm.set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    gemm.check();
}

void algorithm_of_another_type(bool is_sound)
{
    Gemm gemm;
    gemm.choose();
    gemm.shape(N_ROWS, N_COLUMNS, is_sound ? CUDA_R_32F : CUDA_R_16BF);
    gemm.multiply();
}

void algorithm_for_aligned_columns(bool is_sound)
{
    Gemm gemm;
    gemm.choose();
    gemm.shape(is_sound ? 4 : 7, N_COLUMNS);
    gemm.multiply();
}

/* Asks the heuristic for more columns than it multiplies. */
template <int sound_knob, int faulty_knob, cublasLtEpilogue_t epilogue> void refusal(bool is_sound)
{
    Gemm gemm(epilogue);
    setenv("CZ_SIM_REFUSE_LT", std::to_string(is_sound ? sound_knob : faulty_knob).c_str(), 1);
    gemm.shape(N_ROWS, 64);
    gemm.choose();
    gemm.check();
    gemm.shape(N_ROWS, N_COLUMNS);
    gemm.check();
    gemm.multiply();
    expect(cz_sim_read_counters(0).n_heuristics == 1);
}

} // namespace

std::vector<Scenario> cublas_lt_scenarios()
{
    static constexpr char NOT_SUPPORTED[] = "a call returned 15\n";
    return {
        {"a bf16 bias for an fp32 output", narrow_bias, "the type of D"},
        {"a bf16 residual for an fp32 output", narrow_residual, "C and D must share a type"},
        {"GELU's input not kept", gelu_input_not_kept, WRONG_RESULT},
        {"a null bias", null_bias, "pointer is null"},
        {"an odd auxiliary leading dimension", odd_aux_leading_dimension, "multiple of 8"},
        {"an attribute of the wrong size", attribute_of_wrong_size, "wrong size"},
        {"a forgotten transpose", forgotten_transpose, "do not agree"},
        {"a broken promise of alignment", broken_alignment_promise, "less aligned than the pref"},
        {"a less aligned bias", less_aligned_bias, "the heuristic saw"},
        {"a misaligned workspace", misaligned_workspace, "256 bytes"},
        {"a short workspace", short_workspace, "workspace is smaller"},
        {"data kept in the workspace", data_in_the_workspace, WRONG_RESULT},
        {"a reduction in 16 bits", reduction_in_16_bits, WRONG_RESULT},
        {"an algorithm of another epilogue", algorithm_of_another_epilogue, "another epilogue"},
        {"an algorithm of another type", algorithm_of_another_type, "other types"},
        {"an algorithm for aligned columns", algorithm_for_aligned_columns, "these sizes"},
        {"refused epilogues", refusal<0, 1, CUBLASLT_EPILOGUE_BIAS>, WRONG_RESULT},
        {"a refused heuristic", refusal<1, 2, CUBLASLT_EPILOGUE_DEFAULT>, NOT_SUPPORTED},
        {"refused sizes", refusal<0, 3, CUBLASLT_EPILOGUE_DEFAULT>, NOT_SUPPORTED},
    };
}
