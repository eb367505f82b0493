/* Stands in for the compiler's header, so that the unchanged AVX-512 source runs on an AVX2 CPU.
 * SIMDe supplies the instructions. Older releases lack the conversions, so these are put together
 * from two 256-bit ones, which treat each element in the same way. */
#pragma GCC system_header

#include_next <immintrin.h>

#ifndef CZ_TESTS_OPTIM_EMULATED_IMMINTRIN_H
#define CZ_TESTS_OPTIM_EMULATED_IMMINTRIN_H

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

typedef union halves {
    simde__m512 whole_floats;
    simde__m512d whole_doubles;
    simde__m512i whole_integers;
    __m256 floats[2];
    __m256d doubles[2];
    __m256i integers[2];
    uint32_t words[16];
} halves;

static inline simde__m512i emulated_cvtepu16_epi32(__m256i x)
{
    const halves wide = {.integers = {_mm256_cvtepu16_epi32(_mm256_castsi256_si128(x)),
                                      _mm256_cvtepu16_epi32(_mm256_extracti128_si256(x, 1))}};
    return wide.whole_integers;
}

static inline __m256i emulated_cvtepi32_epi16(simde__m512i x)
{
    const halves wide = {.whole_integers = x};
    uint16_t truncated[16];
    for (int i = 0; i < 16; i++)
        truncated[i] = (uint16_t)wide.words[i];
    return _mm256_loadu_si256((const void *)truncated);
}

#define EMULATE_BYTE_WIDENING(name)                                                                \
    static inline simde__m512i emulated_##name(__m128i x)                                          \
    {                                                                                              \
        const halves wide = {.integers = {_mm256_##name(x), _mm256_##name(_mm_srli_si128(x, 8))}}; \
        return wide.whole_integers;                                                                \
    }
EMULATE_BYTE_WIDENING(cvtepi8_epi32)
EMULATE_BYTE_WIDENING(cvtepu8_epi32)

static inline __m128i emulated_cvtepi32_epi8(simde__m512i x)
{
    const halves wide = {.whole_integers = x};
    uint8_t truncated[16];
    for (int i = 0; i < 16; i++)
        truncated[i] = (uint8_t)wide.words[i];
    return _mm_loadu_si128((const void *)truncated);
}

static inline simde__m512 emulated_cvtph_ps(__m256i x)
{
    const halves wide = {.floats = {_mm256_cvtph_ps(_mm256_castsi256_si128(x)),
                                    _mm256_cvtph_ps(_mm256_extracti128_si256(x, 1))}};
    return wide.whole_floats;
}

static inline simde__m512d emulated_cvtps_pd(__m256 x)
{
    const halves wide = {.doubles = {_mm256_cvtps_pd(_mm256_castps256_ps128(x)),
                                     _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1))}};
    return wide.whole_doubles;
}

static inline __m256 half_of(simde__m512 x, int index)
{
    return (halves){.whole_floats = x}.floats[index];
}

#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtepi32_epi8
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi32_epi16
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtps_pd
#undef _mm512_extractf32x8_ps
#define _mm512_cvtepi8_epi32 emulated_cvtepi8_epi32
#define _mm512_cvtepu8_epi32 emulated_cvtepu8_epi32
#define _mm512_cvtepi32_epi8 emulated_cvtepi32_epi8
#define _mm512_cvtepu16_epi32 emulated_cvtepu16_epi32
#define _mm512_cvtepi32_epi16 emulated_cvtepi32_epi16
#define _mm512_cvtph_ps emulated_cvtph_ps
#define _mm512_cvtps_ph(x, rounding)                                                               \
    _mm256_set_m128i(_mm256_cvtps_ph(half_of(x, 1), rounding),                                     \
                     _mm256_cvtps_ph(half_of(x, 0), rounding))
#define _mm512_cvtps_pd emulated_cvtps_pd
#define _mm512_extractf32x8_ps half_of

#endif
