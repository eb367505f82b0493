/* bf16 matmuls with AVX-512's dot products, for where oneDNN is slow. It stops to copy each block
 * of a weight out of memory, which few tokens do not pay for, and it prepares for each new shape,
 * of which attention has many. Here the right side's next band of columns is fetched while the
 * present one is multiplied. */
#ifndef CZ_TRAIN_OPS_CPU_MATMUL_AVX512_H
#define CZ_TRAIN_OPS_CPU_MATMUL_AVX512_H

#include "core/numbers.h"
#include "train/ops/cpu/matmul.h"

#define CZ_BAND_WIDTH ((size_t)64)

/* The floats of room for any matmul whose left side is transposed, and else with an `m` of 0. */
static inline size_t cz_matmul_avx512_room(size_t m, size_t k)
{
    return cz_divide_up(k, 2) * (2 * CZ_BAND_WIDTH + m);
}

/* out = factor * a b, or with `add`, out += factor * a b. `out` is dense, and `room` starts at a
 * multiple of 64 bytes. With an odd `k`, a 0 must follow each row of an `a` that is not
 * transposed. */
void cz_matmul_avx512(const cz_cpu_gemm_args *gemm, float factor, float *out, bool add,
                      float *room);

#endif
