/* Matmuls of row-major matrices through cuBLAS, on the compute stream. Their sums are fp32. */
#ifndef CZ_TRAIN_OPS_CUDA_LINEAR_BLAS_H
#define CZ_TRAIN_OPS_CUDA_LINEAR_BLAS_H

#include "train/ops/cuda/entries.h"

/* A matrix of the context's type. Strides count elements. */
typedef struct cz_gemm_input {
    const void *data;
    size_t stride;
    bool transposed;
    size_t batch_stride;
} cz_gemm_input;

typedef struct cz_gemm_output {
    void *data;
    cz_dtype dtype; /* The context's, or fp32. */
    size_t stride;
    bool add;
    size_t batch_stride;
} cz_gemm_output;

/* out[m, n] = factor a[m, k] b[k, n] */
typedef struct cz_gemm {
    size_t m;
    size_t n;
    size_t k;
    cz_gemm_input a;
    cz_gemm_input b;
    cz_gemm_output out;
} cz_gemm;

/* With split-K, cuBLAS 12.8 and 13.1 may leave out the last `k % CZ_DEPTH_MULTIPLE` terms, if those
 * are fewer than the splits. A single matmul steers clear of such algorithms. A batched matmul
 * cannot see which algorithm it gets, so never give it a long `k` with such a remainder. */
#define CZ_DEPTH_MULTIPLE ((size_t)64)

typedef enum cz_gelu {
    CZ_GELU_NONE,
    CZ_GELU_FORWARD,  /* out = GELU(a b + bias), in its tanh form. */
    CZ_GELU_BACKWARD, /* out = (a b) * GELU'(sums) */
} cz_gelu;

/* What a matmul may do to its result before storing it. The arrays have the output's type and
 * stride. */
typedef struct cz_epilogue {
    const void *addend; /* Optional: out = a b + addend */
    const void *bias;   /* Optional, but for GELU's forward. */
    cz_gelu gelu;
    void *sums; /* GELU's inputs, which its forward writes unless this is NULL. */
} cz_epilogue;

cz_status cz_blas_open(cz_ops_context *gpu, cz_error *err);
void cz_blas_close(cz_ops_context *gpu); /* Accepts a context whose opening failed. */

/* Hands cuBLAS the start of the context's workspace. */
cz_status cz_blas_use_workspace(const cz_ops_context *gpu, cz_error *err);

cz_status cz_multiply(const cz_ops_context *gpu, const cz_gemm *gemm, float factor, cz_error *err);

/* Does nothing, and says so, where cuBLAS has no kernel for this. */
cz_status cz_multiply_fused(const cz_ops_context *gpu, const cz_gemm *gemm,
                            const cz_epilogue *epilogue, bool *is_done, cz_error *err);

/* `count` matmuls, whose matrices lie their batch strides apart. */
cz_status cz_multiply_batch(const cz_ops_context *gpu, const cz_gemm *gemm, float factor,
                            size_t count, cz_error *err);

#endif
