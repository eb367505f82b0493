/* The matmul behind cuBLAS and cuBLASLt, summed in fp32. Matrices are column-major. */
#ifndef CZ_TESTS_SIM_GEMM_H
#define CZ_TESTS_SIM_GEMM_H

#include <cublas_v2.h>

#include <cstddef>

#include "tests/sim/gpu.h"

namespace sim {

constexpr size_t WORKSPACE_ALIGNMENT = 256;

/* A batch of matrices. Its rows and columns are those that are stored. */
struct Matrices {
    const void *data;
    cudaDataType type;
    ptrdiff_t n_rows;
    ptrdiff_t n_columns;
    ptrdiff_t leading;
    ptrdiff_t stride;
    bool is_transposed;

    ptrdiff_t offset(ptrdiff_t item, ptrdiff_t row, ptrdiff_t column) const
    {
        return item * stride + column * leading + row;
    }
};

enum class Activation {
    none,
    gelu,       /* Its input goes to `aux`, if there is one. */
    gelu_slope, /* Multiplies by the derivative at `aux`. */
};

/* Where a matmul is queued, and how it sums. */
struct GemmContext {
    Gpu *gpu;
    cudaStream_t stream;
    void *workspace;
    size_t workspace_nbytes;
    bool sums_in_output_type;
};

/* D = activation(alpha A B + beta C + bias). C is read only if beta is not 0, and may be D. */
struct Gemm {
    Matrices a;
    Matrices b;
    Matrices c;
    Matrices d;
    ptrdiff_t depth;
    ptrdiff_t n_items;
    float alpha;
    float beta;
    Matrices bias; /* One column. It and `aux` are absent without data. */
    Matrices aux;
    Activation activation;
    GemmContext context;
    ptrdiff_t n_lost_terms = 0; /* At the end of each sum. */
};

/* Complains of the rule, and returns the status. */
cublasStatus_t refuse_gemm(cublasStatus_t status, const char *rule);

/* Checks the types and sizes of A, B, C and D, and looks at no pointer. */
cublasStatus_t check_gemm(const Gemm &gemm, cublasComputeType_t compute_type);

/* Takes a matmul that has passed the check. Dies on memory that it cannot use. */
cublasStatus_t queue_gemm(const Gemm &gemm);

} // namespace sim

#endif
