/* bf16 matmuls with AVX-512's dot products. Unlike oneDNN's, they fetch the right side's next band
 * of columns while the present one is multiplied, round their sums straight from the registers, and
 * prepare nothing for a new shape. */
#ifndef CZ_TRAIN_OPS_CPU_MATMUL_AVX512_H
#define CZ_TRAIN_OPS_CPU_MATMUL_AVX512_H

#include "core/numbers.h"
#include "train/ops/cpu/matmul.h"

#define CZ_BAND_WIDTH ((size_t)64)
#define CZ_A_BAND_WIDTH ((size_t)60) /* Of a transposed left side: some whole patches of rows. */

/* The floats of room that a matmul needs. Pass an `m` of 0 unless its left side is transposed. */
static inline size_t cz_matmul_avx512_room(size_t m, size_t k)
{
    return cz_divide_up(k, 2) * CZ_BAND_WIDTH * (2 + cz_divide_up(m, CZ_A_BAND_WIDTH));
}

/* Gives `out`, which is fp32 or bf16, factor * a b + earlier. `earlier` is dense or NULL, and may
 * be `out` itself, which does not overlap a side. `room` starts at a multiple of 64 bytes.
 * Subnormals in bf16 count as 0. */
void cz_matmul_avx512(const cz_cpu_gemm_args *gemm, float factor, const float *earlier,
                      cz_gemm_result out, float *room);

#endif
