/* bf16 matmuls of few tokens, with AVX-512's dot products. oneDNN stops to copy each block of a
 * weight out of memory, which few tokens do not pay for. Here the weight's next band of columns is
 * fetched while the present one is multiplied. */
#ifndef CZ_TRAIN_OPS_CPU_MATMUL_AVX512_H
#define CZ_TRAIN_OPS_CPU_MATMUL_AVX512_H

#include "train/ops/cpu/matmul.h"

#define CZ_BAND_WIDTH ((size_t)64)

/* oneDNN is as fast with more rows, and faster with a result as narrow as an adapter's. */
static inline bool cz_suits_matmul_avx512(const cz_cpu_gemm_args *gemm)
{
    return gemm->m <= 384 && gemm->n >= CZ_BAND_WIDTH && gemm->k % 2 == 0 && !gemm->a.transposed;
}

/* As cz_matmul_run(), for such a matmul of bf16. `room` holds k / 2 x CZ_BAND_WIDTH floats, at a
 * multiple of 64 bytes. */
void cz_matmul_avx512(const cz_cpu_gemm_args *gemm, float *out, bool add, float *room);

#endif
