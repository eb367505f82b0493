#include "tools/bench/programs/traffic.h"

#include <string.h>

#include "core/numbers.h"

#if defined(__x86_64__)
#include <immintrin.h>
#define WITH_WIDEST_VECTORS __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define WITH_WIDEST_VECTORS
#endif

#define CHUNK_NUMEL ((size_t)1 << 18)
#define LINE_NBYTES 64
#define PREFETCH_NBYTES 1024

static inline void prefetch(const void *line, unsigned options)
{
    if (options & TRAFFIC_PREFETCH)
        __builtin_prefetch((const char *)line + PREFETCH_NBYTES);
}

/* `zero` keeps the compiler from seeing that nothing changes. */
static inline void rewrite(void *floats, uint32_t zero, unsigned options)
{
    uint32_t *words = floats;
    prefetch(words, options);
    prefetch(words + TRAFFIC_LINE_NUMEL / 2, options);
    for (size_t i = 0; i < TRAFFIC_LINE_NUMEL; i++)
        words[i] ^= zero;
}

static inline void copy_line(void *dst, const void *src, unsigned options)
{
    prefetch(src, options);
#if defined(__x86_64__)
    if (options & TRAFFIC_STREAM) {
        for (size_t i = 0; i < LINE_NBYTES / sizeof(__m128i); i++)
            _mm_stream_si128((__m128i *)dst + i, ((const __m128i *)src)[i]);
        return;
    }
#endif
    prefetch(dst, options);
    memcpy(dst, src, LINE_NBYTES);
}

WITH_WIDEST_VECTORS static void move_chunk(cz_segment arrays, size_t begin, size_t end,
                                           uint32_t zero, unsigned options)
{
    float *const floats[] = {arrays.master, arrays.exp_avg, arrays.exp_avg_sq};
    const bool in_turn = options & TRAFFIC_IN_TURN;
    for (size_t k = 0; in_turn && k < CZ_LENGTH(floats); k++) {
        for (size_t i = begin; i < end; i += TRAFFIC_LINE_NUMEL)
            rewrite(floats[k] + i, zero, options);
    }
    for (size_t i = begin; i < end; i += TRAFFIC_LINE_NUMEL) {
        for (size_t k = 0; !in_turn && k < CZ_LENGTH(floats); k++)
            rewrite(floats[k] + i, zero, options);
        copy_line((uint16_t *)arrays.weight + i, (const uint16_t *)arrays.grad + i, options);
    }
#if defined(__x86_64__)
    _mm_sfence();
#endif
}

void move_memory(const cz_segment *arrays, unsigned options)
{
    const volatile uint32_t zero = 0;
#pragma omp parallel for schedule(dynamic)
    for (size_t begin = 0; begin < arrays->numel; begin += CHUNK_NUMEL)
        move_chunk(*arrays, begin, cz_min(begin + CHUNK_NUMEL, arrays->numel), zero, options);
}
