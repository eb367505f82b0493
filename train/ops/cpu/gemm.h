/* Large matmuls, cut into tiles for the threads. A tile is summed in fp32 in its thread's scratch,
 * and handed to the op while it is still in the cache, or goes straight to its matrix. */
#ifndef CZ_TRAIN_OPS_CPU_GEMM_H
#define CZ_TRAIN_OPS_CPU_GEMM_H

#include "train/ops/cpu/context.h"

/* Takes `n` finished sums from (row, column) on, and may overwrite them. Threads call it at once,
 * each for other elements. */
typedef void cz_gemm_sink(const void *job, size_t row, size_t column, float *sums, size_t n);

/* The operands may be of any type. Unless both are bf16 and the CPU multiplies that, those of 16
 * bits are widened to fp32, a panel at a time. */
cz_status cz_cpu_gemm(cz_cpu *cpu, const cz_cpu_gemm_args *gemm, cz_gemm_sink *sink,
                      const void *job, cz_error *err);

/* Writes the result to a matrix, or adds it with one rounding. This is faster than a sink. */
cz_status cz_cpu_gemm_into(cz_cpu *cpu, const cz_cpu_gemm_args *gemm, void *out, cz_dtype dtype,
                           size_t stride, bool add, cz_error *err);

/* A matrix of a matmul that passes through dropout. It is not transposed, and has a row a token. */
typedef enum cz_dropped {
    CZ_DROPPED_A,
    CZ_DROPPED_B,
    CZ_DROPPED_RESULT, /* Only in the first term of a sum. */
} cz_dropped;

/* One of several matmuls of the same m and n. Dropout is applied to a panel or a tile at a time, so
 * it takes no memory. */
typedef struct cz_term {
    cz_cpu_gemm_args gemm;
    cz_dropout dropout;
    cz_dropped dropped;
    const uint64_t *seeds; /* Of the tokens, for dropout. */
} cz_term;

/* As cz_cpu_gemm() and cz_cpu_gemm_into(), for the sum of at least one term. */
cz_status cz_cpu_sum(cz_cpu *cpu, const cz_term *terms, size_t n_terms, cz_gemm_sink *sink,
                     const void *job, cz_error *err);
cz_status cz_cpu_sum_into(cz_cpu *cpu, const cz_term *terms, size_t n_terms, void *out,
                          cz_dtype dtype, size_t stride, bool add, cz_error *err);

/* The floats of scratch that a worker needs for any matmul. */
size_t cz_cpu_gemm_scratch_numel(void);

#endif
