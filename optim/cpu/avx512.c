/* The loops for AVX-512. They round to bf16 with integers, since the instruction for it flushes
 * subnormals to zero. */
#include <immintrin.h>
#include <math.h>
#include <stdbool.h>
#include <stdint.h>

#define VEC_NUMEL 16

typedef __m512 vec;
typedef struct vec_sums {
    __m512d low;
    __m512d high;
} vec_sums;

static inline vec vec_sqrt(vec x)
{
    return _mm512_sqrt_ps(x);
}

static inline bool vec_has_nan(vec x)
{
    return _mm512_cmp_ps_mask(x, x, _CMP_UNORD_Q) != 0;
}

static inline vec vec_unify_nans(vec x)
{
    return _mm512_mask_mov_ps(x, _mm512_cmp_ps_mask(x, x, _CMP_UNORD_Q), _mm512_set1_ps(NAN));
}

static inline vec vec_load_fp32(const float *src)
{
    return _mm512_loadu_ps(src);
}

static inline vec vec_load_bf16(const uint16_t *src)
{
    const __m512i halves = _mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)src));
    return _mm512_castsi512_ps(_mm512_slli_epi32(halves, 16));
}

static inline vec vec_load_fp16(const uint16_t *src)
{
    return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)src));
}

static inline void vec_store_fp32(float *dst, vec x)
{
    _mm512_storeu_ps(dst, x);
}

static inline void vec_store_bf16(uint16_t *dst, vec x)
{
    const __m512i bits = _mm512_castps_si512(x);
    const __m512i odd = _mm512_and_si512(_mm512_srli_epi32(bits, 16), _mm512_set1_epi32(1));
    const __m512i rounded =
        _mm512_add_epi32(_mm512_add_epi32(bits, _mm512_set1_epi32(0x7fff)), odd);
    const __m512i quiet = _mm512_or_si512(bits, _mm512_set1_epi32(0x400000));
    const __mmask16 is_nan = _mm512_cmp_ps_mask(x, x, _CMP_UNORD_Q);
    const __m512i halves = _mm512_srli_epi32(_mm512_mask_mov_epi32(rounded, is_nan, quiet), 16);
    _mm256_storeu_si256((void *)dst, _mm512_cvtepi32_epi16(halves));
}

static inline void vec_store_fp16(uint16_t *dst, vec x)
{
    _mm256_storeu_si256((void *)dst, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

static inline vec_sums vec_add_squares(vec_sums sums, vec x)
{
    const __m512d low = _mm512_cvtps_pd(_mm512_castps512_ps256(x));
    const __m512d high = _mm512_cvtps_pd(_mm512_extractf32x8_ps(x, 1));
    return (vec_sums){_mm512_fmadd_pd(low, low, sums.low), _mm512_fmadd_pd(high, high, sums.high)};
}

#include "optim/cpu/words.h"

static inline words words_min(words a, words b)
{
    return (words)_mm512_min_epi32((__m512i)a, (__m512i)b);
}

static inline words words_max(words a, words b)
{
    return (words)_mm512_max_epi32((__m512i)a, (__m512i)b);
}

static inline bool words_any_above(words x, uint32_t limit)
{
    return _mm512_cmpgt_epi32_mask((__m512i)x, (__m512i)words_of(limit)) != 0;
}

static inline void words_largest(uint32_t largest[2], words a, words b)
{
    /* xN holds N pairs of a lane of each. */
    const __m512i x8 = _mm512_max_epi32(_mm512_unpacklo_epi32((__m512i)a, (__m512i)b),
                                        _mm512_unpackhi_epi32((__m512i)a, (__m512i)b));
    const __m256i x4 =
        _mm256_max_epi32(_mm512_castsi512_si256(x8), _mm512_extracti64x4_epi64(x8, 1));
    const __m128i x2 = _mm_max_epi32(_mm256_castsi256_si128(x4), _mm256_extracti128_si256(x4, 1));
    _mm_storel_epi64((void *)largest, _mm_max_epi32(x2, _mm_unpackhi_epi64(x2, x2)));
}

static inline words words_load_i8(const int8_t *src)
{
    return (words)_mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)src));
}

static inline words words_load_u8(const uint8_t *src)
{
    return (words)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)src));
}

static inline words words_load_u16(const uint16_t *src)
{
    return (words)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)src));
}

static inline void words_store_8(void *dst, words x)
{
    _mm_storeu_si128(dst, _mm512_cvtepi32_epi8((__m512i)x));
}

static inline void words_store_16(uint16_t *dst, words x)
{
    _mm256_storeu_si256((void *)dst, _mm512_cvtepi32_epi16((__m512i)x));
}

#include "optim/cpu/block_loop.h"

const cz_loops cz_avx512_loops = {adamw, adamw_blocks, add_squares, accumulate};
