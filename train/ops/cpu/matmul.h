/* Matmuls on the calling thread: all that czero asks of oneDNN, version 2 or 3. Call these with
 * OpenMP limited to one thread, or oneDNN plans for more. */
#ifndef CZ_TRAIN_OPS_CPU_MATMUL_H
#define CZ_TRAIN_OPS_CPU_MATMUL_H

#include "core/error.h"

/* One side of a matmul. */
typedef struct cz_operand {
    const void *data;
    cz_dtype dtype;
    size_t stride;   /* Between stored rows, in elements. */
    bool transposed; /* The side is the transpose of what is stored. */
} cz_operand;

/* out[m, n] = a[m, k] b[k, n]. No size is 0. */
typedef struct cz_cpu_gemm_args {
    size_t m;
    size_t n;
    size_t k;
    cz_operand a;
    cz_operand b;
} cz_cpu_gemm_args;

/* A matrix that a result is written to, or added to. */
typedef struct cz_gemm_result {
    void *data;
    cz_dtype dtype;
    size_t stride;
    bool add;
} cz_gemm_result;

/* One thread's connection to oneDNN, with the primitives that it used last. */
typedef struct cz_matmul cz_matmul;

cz_status cz_matmul_create(cz_matmul **out, cz_error *err);
void cz_matmul_destroy(cz_matmul *matmul); /* Accepts NULL. */

/* Whether the CPU multiplies bf16 itself, and oneDNN knows it. */
bool cz_matmul_has_bf16(void);

/* Whether it does so with AVX-512 at best, and not with AMX. */
bool cz_matmul_has_only_avx512_bf16(void);

/* Writes the result to the dense `out`, or adds it. Both sides are fp32, or both are bf16, which
 * gives CZ_ERR_UNSUPPORTED where oneDNN has no fast code for it. */
cz_status cz_matmul_run(cz_matmul *matmul, const cz_cpu_gemm_args *gemm, float *out, bool add,
                        cz_error *err);

/* out = factor * a b, or with `add`, out += factor * a b. This is for small fp32 matmuls whose
 * shapes keep changing: it prepares no primitive. */
cz_status cz_matmul_small(const cz_cpu_gemm_args *gemm, float factor, float *out, bool add,
                          cz_error *err);

#endif
