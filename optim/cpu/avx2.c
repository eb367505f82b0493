/* The loops for AVX2 with FMA and F16C. */
#include <immintrin.h>
#include <math.h>
#include <stdbool.h>
#include <stdint.h>

#define VEC_NUMEL 8

typedef __m256 vec;
typedef struct vec_sums {
    __m256d low;
    __m256d high;
} vec_sums;

static inline vec vec_sqrt(vec x)
{
    return _mm256_sqrt_ps(x);
}

static inline bool vec_has_nan(vec x)
{
    return _mm256_movemask_ps(_mm256_cmp_ps(x, x, _CMP_UNORD_Q)) != 0;
}

static inline vec vec_unify_nans(vec x)
{
    return _mm256_blendv_ps(x, _mm256_set1_ps(NAN), _mm256_cmp_ps(x, x, _CMP_UNORD_Q));
}

static inline vec vec_load_fp32(const float *src)
{
    return _mm256_loadu_ps(src);
}

static inline vec vec_load_bf16(const uint16_t *src)
{
    const __m256i halves = _mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)src));
    return _mm256_castsi256_ps(_mm256_slli_epi32(halves, 16));
}

static inline vec vec_load_fp16(const uint16_t *src)
{
    return _mm256_cvtph_ps(_mm_loadu_si128((const void *)src));
}

static inline void vec_store_fp32(float *dst, vec x)
{
    _mm256_storeu_ps(dst, x);
}

static inline void vec_store_bf16(uint16_t *dst, vec x)
{
    const __m256i bits = _mm256_castps_si256(x);
    const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    __m256i rounded = _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), odd);
    if (__builtin_expect(vec_has_nan(x), false)) {
        const __m256i quiet = _mm256_or_si256(bits, _mm256_set1_epi32(0x400000));
        const __m256i is_nan = _mm256_castps_si256(_mm256_cmp_ps(x, x, _CMP_UNORD_Q));
        rounded = _mm256_blendv_epi8(rounded, quiet, is_nan);
    }
    const __m256i halves = _mm256_srli_epi32(rounded, 16);
    const __m128i high = _mm256_extracti128_si256(halves, 1);
    _mm_storeu_si128((void *)dst, _mm_packus_epi32(_mm256_castsi256_si128(halves), high));
}

static inline void vec_store_fp16(uint16_t *dst, vec x)
{
    _mm_storeu_si128((void *)dst, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

static inline vec_sums vec_add_squares(vec_sums sums, vec x)
{
    const __m256d low = _mm256_cvtps_pd(_mm256_castps256_ps128(x));
    const __m256d high = _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1));
    return (vec_sums){_mm256_fmadd_pd(low, low, sums.low), _mm256_fmadd_pd(high, high, sums.high)};
}

#include "optim/cpu/words.h"

static inline words words_min(words a, words b)
{
    return (words)_mm256_min_epi32((__m256i)a, (__m256i)b);
}

static inline words words_max(words a, words b)
{
    return (words)_mm256_max_epi32((__m256i)a, (__m256i)b);
}

static inline bool words_any_above(words x, uint32_t limit)
{
    return _mm256_movemask_ps((vec)((signed_words)x > (int32_t)limit)) != 0;
}

static inline void words_largest(uint32_t largest[2], words a, words b)
{
    /* xN holds N pairs of a lane of each. */
    const __m256i x4 = _mm256_max_epi32(_mm256_unpacklo_epi32((__m256i)a, (__m256i)b),
                                        _mm256_unpackhi_epi32((__m256i)a, (__m256i)b));
    const __m128i x2 = _mm_max_epi32(_mm256_castsi256_si128(x4), _mm256_extracti128_si256(x4, 1));
    _mm_storel_epi64((void *)largest, _mm_max_epi32(x2, _mm_unpackhi_epi64(x2, x2)));
}

static inline words words_load_i8(const int8_t *src)
{
    return (words)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)src));
}

static inline words words_load_u8(const uint8_t *src)
{
    return (words)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)src));
}

static inline words words_load_u16(const uint16_t *src)
{
    return (words)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)src));
}

static inline void words_store_8(void *dst, words x)
{
    const __m256i bytes = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
    const __m128i high = _mm256_extracti128_si256(bytes, 1);
    _mm_storel_epi64(dst, _mm_unpacklo_epi32(_mm256_castsi256_si128(bytes), high));
}

static inline void words_store_16(uint16_t *dst, words x)
{
    const __m128i high = _mm256_extracti128_si256((__m256i)x, 1);
    _mm_storeu_si128((void *)dst, _mm_packus_epi32(_mm256_castsi256_si128((__m256i)x), high));
}

#include "optim/cpu/block_loop.h"

const cz_loops cz_avx2_loops = {adamw, adamw_blocks, add_squares, accumulate};
