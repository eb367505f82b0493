/* Packs a band of a bf16 matrix for AVX-512's dot product, which multiplies pairs that are
 * neighbours along `k`. A band is up to CZ_BAND_WIDTH columns of a right side, or rows of a left
 * one. Packed, it is [pairs, CZ_BAND_WIDTH], and an odd `k` gets a last element of 0.
 *
 * The work goes in pieces of four vectors, which take few registers. A matmul can do them in
 * passing, while it multiplies the band before. */
#ifndef CZ_TRAIN_OPS_CPU_PACKING_AVX512_H
#define CZ_TRAIN_OPS_CPU_PACKING_AVX512_H

#include <immintrin.h>

#include "train/ops/cpu/matmul_avx512.h"

#define CZ_INLINE static inline __attribute__((always_inline))

#define CZ_LANES ((size_t)16)
#define CZ_LINE_NUMEL (2 * CZ_LANES)    /* The elements in a vector, and in a cache line. */
#define CZ_TRANSPOSED_DEPTH ((size_t)8) /* The values of `k` in a piece that is transposed. */
#define CZ_PIECES_AHEAD ((size_t)8)     /* How early a piece is fetched. */

typedef uint32_t cz_pair __attribute__((may_alias, aligned(sizeof(uint16_t))));

/* A band where it is stored. */
typedef struct cz_band {
    const uint16_t *data;
    size_t stride;
    bool runs_along_k; /* Its stored rows do. */
    size_t width;
    size_t k;
} cz_band;

typedef struct cz_packer {
    cz_band band;     /* Where it runs along `k`, the part of it that pieces have yet to take. */
    uint64_t columns; /* A bit each. */
    cz_pair *to;
    size_t depth;    /* Of the next piece. */
    size_t n_pieces; /* That are left. */
} cz_packer;

/* The element may lie far past the array's end, so its address is reckoned as an integer. */
CZ_INLINE void cz_fetch(const void *array, size_t element_nbytes, size_t index)
{
    /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
    _mm_prefetch((const void *)((uintptr_t)array + index * element_nbytes), _MM_HINT_T0);
}

CZ_INLINE uint64_t cz_band_columns(size_t width)
{
    return UINT64_MAX >> (CZ_BAND_WIDTH - width);
}

/* Packs what transposed pieces leave out: the last rows of 16, and the last values of `k`. */
static inline void cz_pack_edges(cz_band band, cz_pair *to)
{
    const size_t whole_width = band.width - band.width % CZ_LANES;
    const size_t whole_depth = band.k - band.k % CZ_TRANSPOSED_DEPTH;
    for (size_t i = 0; i < band.width; i++) {
        const uint16_t *row = band.data + i * band.stride;
        for (size_t depth = i < whole_width ? whole_depth : 0; depth < band.k; depth += 2)
            to[depth / 2 * CZ_BAND_WIDTH + i] =
                depth + 1 < band.k ? *(const cz_pair *)(row + depth) : row[depth];
    }
}

/* `to` starts at a multiple of 64 bytes. The band is not empty. */
static inline cz_packer cz_start_packing(cz_band band, cz_pair *to)
{
    cz_packer packer = {band, cz_band_columns(band.width), to, 0, cz_divide_up(band.k, 2)};
    if (band.runs_along_k) {
        cz_pack_edges(band, to);
        packer.band.k -= band.k % CZ_TRANSPOSED_DEPTH;
        packer.n_pieces = band.width / CZ_LANES * (band.k / CZ_TRANSPOSED_DEPTH);
    }
    return packer;
}

/* Two stored rows. */
CZ_INLINE void cz_interleave_piece(cz_packer *packer)
{
    static const uint16_t order[2][CZ_LINE_NUMEL] = {
        {0, 32, 1, 33, 2,  34, 3,  35, 4,  36, 5,  37, 6,  38, 7,  39,
         8, 40, 9, 41, 10, 42, 11, 43, 12, 44, 13, 45, 14, 46, 15, 47},
        {16, 48, 17, 49, 18, 50, 19, 51, 20, 52, 21, 53, 22, 54, 23, 55,
         24, 56, 25, 57, 26, 58, 27, 59, 28, 60, 29, 61, 30, 62, 31, 63}};
    const cz_band band = packer->band;
    const uint64_t columns = packer->columns;
    const bool has_high = packer->depth + 1 < band.k;
    const uint16_t *low = band.data + packer->depth * band.stride;
    const uint16_t *high = has_high ? low + band.stride : low;
    cz_pair *to = packer->to + packer->depth / 2 * CZ_BAND_WIDTH;
    packer->depth += 2;

    for (size_t row = 0; row < 2; row++) {
        const size_t later = (2 * CZ_PIECES_AHEAD + row) * band.stride;
        cz_fetch(low, sizeof *low, later);
        cz_fetch(low, sizeof *low, later + band.width / 2);
        cz_fetch(low, sizeof *low, later + band.width - 1);
    }
    for (size_t i = 0; i < CZ_BAND_WIDTH; i += CZ_LINE_NUMEL) {
        const __mmask32 mask = (__mmask32)(columns >> i);
        const __m512i lows = _mm512_maskz_loadu_epi16(mask, low + i);
        const __m512i highs = _mm512_maskz_loadu_epi16(has_high ? mask : 0, high + i);
        for (size_t half = 0; half < 2; half++)
            _mm512_store_si512(
                to + i + half * CZ_LANES,
                _mm512_permutex2var_epi16(lows, _mm512_loadu_si512(order[half]), highs));
    }
}

/* Four pairs from each of four rows that are `stride` apart. */
CZ_INLINE __m512i cz_load_quarters(const uint16_t *row, size_t stride)
{
    __m512i all = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)row));
    all = _mm512_inserti32x4(all, _mm_loadu_si128((const void *)(row + stride)), 1);
    all = _mm512_inserti32x4(all, _mm_loadu_si128((const void *)(row + 2 * stride)), 2);
    return _mm512_inserti32x4(all, _mm_loadu_si128((const void *)(row + 3 * stride)), 3);
}

/* Four pairs of 16 stored rows. That is a quarter of a cache line, so four rows are fetched. */
CZ_INLINE void cz_transpose_piece(cz_packer *packer)
{
    const cz_band band = packer->band;
    const size_t depth = packer->depth;
    size_t later = depth + CZ_PIECES_AHEAD * CZ_TRANSPOSED_DEPTH;
    if (later >= band.k)
        later += CZ_LANES * band.stride - band.k;
    later += depth / CZ_TRANSPOSED_DEPTH % 4 * 4 * band.stride;
    __m512i rows[4];
#pragma GCC unroll 4
    for (size_t i = 0; i < 4; i++) {
        cz_fetch(band.data, sizeof *band.data, later + i * band.stride);
        rows[i] = cz_load_quarters(band.data + i * band.stride + depth, 4 * band.stride);
    }

    cz_pair *to = packer->to + depth / 2 * CZ_BAND_WIDTH;
    const __m512i first[2] = {_mm512_unpacklo_epi32(rows[0], rows[1]),
                              _mm512_unpacklo_epi32(rows[2], rows[3])};
    const __m512i last[2] = {_mm512_unpackhi_epi32(rows[0], rows[1]),
                             _mm512_unpackhi_epi32(rows[2], rows[3])};
    _mm512_store_si512(to, _mm512_unpacklo_epi64(first[0], first[1]));
    _mm512_store_si512(to + CZ_BAND_WIDTH, _mm512_unpackhi_epi64(first[0], first[1]));
    _mm512_store_si512(to + 2 * CZ_BAND_WIDTH, _mm512_unpacklo_epi64(last[0], last[1]));
    _mm512_store_si512(to + 3 * CZ_BAND_WIDTH, _mm512_unpackhi_epi64(last[0], last[1]));

    packer->depth += CZ_TRANSPOSED_DEPTH;
    if (packer->depth == band.k && packer->n_pieces > 0) {
        packer->depth = 0;
        packer->band.data += CZ_LANES * band.stride;
        packer->to += CZ_LANES;
    }
}

/* A piece must be left. */
CZ_INLINE void cz_pack_piece(cz_packer *packer)
{
    packer->n_pieces--;
    if (packer->band.runs_along_k)
        cz_transpose_piece(packer);
    else
        cz_interleave_piece(packer);
}

static inline void cz_finish_packing(cz_packer packer)
{
    while (packer.n_pieces > 0)
        cz_pack_piece(&packer);
}

#endif
