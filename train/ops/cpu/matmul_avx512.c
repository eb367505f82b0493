/* The instruction multiplies pairs that are neighbours along `k`. A band is some columns of the
 * right side, or rows of a transposed left side, packed as [pairs, its width]. */
#include "train/ops/cpu/matmul_avx512.h"

#include <immintrin.h>

#define LANES ((size_t)16)
#define N_VECTORS (CZ_BAND_WIDTH / LANES)
#define N_ROWS ((size_t)6) /* Their sums fill 24 of the 32 registers. */
#define A_BAND_WIDTH (8 * N_ROWS)
#define LINE_NUMEL ((size_t)32) /* The elements in a cache line. */

#define INLINE static inline __attribute__((always_inline))

typedef uint16_t element;
typedef uint32_t pair __attribute__((may_alias, aligned(sizeof(element))));

/* A band where it is stored: `n_lines` of `length` elements. */
typedef struct stored_band {
    const element *data;
    size_t stride;
    size_t n_lines;
    size_t length;
} stored_band;

/* The first `count` of 32 bits. */
static uint32_t first_bits(size_t count)
{
    return count >= 32 ? UINT32_MAX : (1U << count) - 1;
}

static size_t count_from(size_t total, size_t first)
{
    return total - cz_min(first, total);
}

/* For a band whose lines are the values of `k`. */
static void pack_by_interleaving(stored_band band, size_t width, pair *dst)
{
    for (size_t line = 0; line < band.n_lines; line += 2, dst += width) {
        const element *low = band.data + line * band.stride;
        const bool has_high = line + 1 < band.n_lines;
        const element *high = has_high ? low + band.stride : low;
        for (size_t i = 0; i < band.length; i += LANES) {
            const __mmask16 mask = (__mmask16)first_bits(band.length - i);
            const __m512i lows = _mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(mask, low + i));
            const __m512i highs =
                _mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(has_high ? mask : 0, high + i));
            _mm512_store_si512(dst + i, _mm512_or_si512(lows, _mm512_slli_epi32(highs, 16)));
        }
    }
}

/* Four perfect shuffles of 16 x 16 pairs transpose them. */
INLINE void transpose(__m512i lines[LANES])
{
    const __m512i first = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    const __m512i second = _mm512_add_epi32(first, _mm512_set1_epi32(LANES / 2));
#pragma GCC unroll 4
    for (size_t round = 0; round < 4; round++) {
        __m512i mixed[LANES];
#pragma GCC unroll 8
        for (size_t i = 0; i < LANES / 2; i++) {
            mixed[2 * i] = _mm512_permutex2var_epi32(lines[i], first, lines[i + LANES / 2]);
            mixed[2 * i + 1] = _mm512_permutex2var_epi32(lines[i], second, lines[i + LANES / 2]);
        }
#pragma GCC unroll 16
        for (size_t i = 0; i < LANES; i++)
            lines[i] = mixed[i];
    }
}

/* For a band whose lines run along `k`. */
static void pack_by_transposing(stored_band band, pair *dst)
{
    for (size_t first = 0; first < CZ_BAND_WIDTH; first += LANES) {
        for (size_t depth = 0; depth < band.length; depth += 2 * LANES) {
            const __mmask32 mask = first_bits(band.length - depth);
            __m512i lines[LANES];
#pragma GCC unroll 16
            for (size_t i = 0; i < LANES; i++) {
                const size_t line = cz_min(first + i, band.n_lines - 1);
                lines[i] = _mm512_maskz_loadu_epi16(mask, band.data + line * band.stride + depth);
            }
            transpose(lines);
#pragma GCC unroll 16
            for (size_t i = 0; i < LANES; i++) {
                if (depth + 2 * i < band.length)
                    _mm512_store_si512(dst + (depth / 2 + i) * CZ_BAND_WIDTH + first, lines[i]);
            }
        }
    }
}

/* The cache lines of a band that are yet to be asked for. */
typedef struct fetching {
    stored_band band;
    size_t done; /* Of its first line. */
} fetching;

INLINE void fetch_next(fetching *next)
{
    if (next->band.n_lines == 0)
        return;
    _mm_prefetch(next->band.data + cz_min(next->done, next->band.length - 1), _MM_HINT_T1);
    if (next->done < next->band.length) {
        next->done += LINE_NUMEL;
        return;
    }
    next->done = 0;
    if (--next->band.n_lines > 0)
        next->band.data += next->band.stride;
}

/* Some rows of the result, in one band of columns. */
typedef struct patch {
    const element *a;
    size_t row_stride; /* Of `a`, in elements. */
    size_t pair_stride;
    const pair *b;
    size_t n_pairs;
    float *out;
    size_t out_stride;
    __mmask16 columns[N_VECTORS]; /* The other lanes sum what the room held before. */
    float factor;
    bool add;
} patch;

INLINE void multiply_rows(const patch *p, size_t n_rows, fetching *shared)
{
    __m512 sums[N_ROWS][N_VECTORS] = {0};
    fetching next = *shared;
    const element *a = p->a;
    const pair *b = p->b;
    for (size_t i = 0; i < p->n_pairs; i++, a += p->pair_stride, b += CZ_BAND_WIDTH) {
        if (i % 2 == 0)
            fetch_next(&next);
#pragma GCC unroll 6
        for (size_t row = 0; row < n_rows; row++) {
            const __m512i left = _mm512_set1_epi32((int)*(const pair *)(a + row * p->row_stride));
#pragma GCC unroll 4
            for (size_t v = 0; v < N_VECTORS; v++)
                sums[row][v] = _mm512_dpbf16_ps(sums[row][v], (__m512bh)left,
                                                (__m512bh)_mm512_load_si512(b + v * LANES));
        }
    }
    *shared = next;
    const __m512 factor = _mm512_set1_ps(p->factor);
#pragma GCC unroll 6
    for (size_t row = 0; row < n_rows; row++) {
#pragma GCC unroll 4
        for (size_t v = 0; v < N_VECTORS; v++) {
            float *out = p->out + row * p->out_stride + v * LANES;
            const __m512 old = _mm512_maskz_loadu_ps(p->add ? p->columns[v] : 0, out);
            _mm512_mask_storeu_ps(out, p->columns[v], _mm512_fmadd_ps(sums[row][v], factor, old));
        }
    }
}

/* Returns how many of the rows it took. Each case is compiled for its count. */
static size_t multiply_patch(const patch *p, size_t n_rows, fetching *next)
{
    if (n_rows >= N_ROWS) {
        multiply_rows(p, N_ROWS, next);
        return N_ROWS;
    }
    if (n_rows >= 2) {
        multiply_rows(p, 2, next);
        return 2;
    }
    multiply_rows(p, 1, next);
    return 1;
}

/* It is empty past the last column. */
static stored_band band_of_b(const cz_cpu_gemm_args *gemm, size_t column)
{
    const element *b = gemm->b.data;
    const size_t stride = gemm->b.stride;
    const size_t width = cz_min(count_from(gemm->n, column), CZ_BAND_WIDTH);
    if (width == 0)
        return (stored_band){0};
    if (gemm->b.transposed)
        return (stored_band){b + column * stride, stride, width, gemm->k};
    return (stored_band){b + column, stride, gemm->k, width};
}

static void pack_a(const cz_cpu_gemm_args *gemm, size_t n_pairs, pair *dst)
{
    for (size_t row = 0; row < gemm->m; row += A_BAND_WIDTH) {
        const stored_band band = {(const element *)gemm->a.data + row, gemm->a.stride, gemm->k,
                                  cz_min(gemm->m - row, A_BAND_WIDTH)};
        pack_by_interleaving(band, A_BAND_WIDTH, dst + row * n_pairs);
    }
}

static const element *row_of_a(const cz_cpu_gemm_args *gemm, size_t row, size_t n_pairs,
                               const pair *packed)
{
    if (!gemm->a.transposed)
        return (const element *)gemm->a.data + row * gemm->a.stride;
    const size_t within = row % A_BAND_WIDTH;
    return (const element *)(packed + (row - within) * n_pairs + within);
}

void cz_matmul_avx512(const cz_cpu_gemm_args *gemm, float factor, float *out, bool add, float *room)
{
    const size_t n_pairs = cz_divide_up(gemm->k, 2);
    pair *packed_b = (pair *)room;
    pair *packed_a = packed_b + n_pairs * CZ_BAND_WIDTH;
    patch p = {
        .row_stride = gemm->a.transposed ? 2 : gemm->a.stride,
        .pair_stride = gemm->a.transposed ? 2 * A_BAND_WIDTH : 2,
        .b = packed_b,
        .n_pairs = n_pairs,
        .out_stride = gemm->n,
        .factor = factor,
        .add = add,
    };
    if (gemm->a.transposed)
        pack_a(gemm, n_pairs, packed_a);
    for (size_t column = 0; column < gemm->n; column += CZ_BAND_WIDTH) {
        fetching next = {band_of_b(gemm, column + CZ_BAND_WIDTH), 0};
        if (gemm->b.transposed)
            pack_by_transposing(band_of_b(gemm, column), packed_b);
        else
            pack_by_interleaving(band_of_b(gemm, column), CZ_BAND_WIDTH, packed_b);
        for (size_t v = 0; v < N_VECTORS; v++)
            p.columns[v] = (__mmask16)first_bits(count_from(gemm->n, column + v * LANES));
        for (size_t row = 0; row < gemm->m;) {
            p.a = row_of_a(gemm, row, n_pairs, packed_a);
            p.out = out + row * gemm->n + column;
            row += multiply_patch(&p, gemm->m - row, &next);
        }
    }
}
