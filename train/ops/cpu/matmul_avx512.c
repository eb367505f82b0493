/* The result is made a band of columns at a time. The band of the right side is packed, and stays
 * in the L2 cache while the left side passes by, a few rows at a time. */
#include "train/ops/cpu/matmul_avx512.h"

#include "core/dtype.h"
#include "train/ops/cpu/packing_avx512.h"

#define N_VECTORS (CZ_BAND_WIDTH / CZ_LANES)
#define N_ROWS ((size_t)6)         /* Their sums fill 24 of the 32 registers. */
#define N_NARROW_ROWS ((size_t)12) /* Of a result as narrow as an adapter's. */

_Static_assert(CZ_A_BAND_WIDTH % N_NARROW_ROWS == 0 && N_NARROW_ROWS % N_ROWS == 0,
               "a patch lies within one band of the left side");

/* Some rows of the result, in one band of columns. */
typedef struct patch {
    const uint16_t *a;
    size_t row_stride; /* Of `a`, in elements. */
    size_t pair_stride;
    const cz_pair *b;
    size_t k;
    float factor;
    const float *earlier;
    size_t earlier_stride;
    cz_gemm_result out;
    uint64_t columns; /* A bit each. The other lanes sum what the room held before. */
    cz_packer next_band;
    size_t pairs_per_piece; /* How many pairs are multiplied for each piece of that band. */
} patch;

/* It is a constant wherever it is passed, so that loops unroll and the sums stay in registers. */
typedef struct shape {
    size_t n_rows;
    size_t n_vectors;
} shape;

typedef __m512 patch_sums[N_NARROW_ROWS][N_VECTORS];

CZ_INLINE void add_products(patch_sums sums, shape size, const uint16_t *a, size_t row_stride,
                            const cz_pair *b, bool is_whole_pair)
{
#pragma GCC unroll 12
    for (size_t row = 0; row < size.n_rows; row++) {
        const uint16_t *at = a + row * row_stride;
        const __m512i left = _mm512_set1_epi32(is_whole_pair ? (int)*(const cz_pair *)at : *at);
#pragma GCC unroll 4
        for (size_t v = 0; v < size.n_vectors; v++)
            sums[row][v] = _mm512_dpbf16_ps(sums[row][v], (__m512bh)left,
                                            (__m512bh)_mm512_load_si512(b + v * CZ_LANES));
    }
}

CZ_INLINE __mmask16 lanes_of(uint64_t columns, size_t vector)
{
    return (__mmask16)(columns >> (vector * CZ_LANES));
}

CZ_INLINE __m512 load(const void *matrix, cz_dtype dtype, size_t at, __mmask16 lanes)
{
    if (dtype == CZ_FP32)
        return _mm512_maskz_loadu_ps(lanes, (const float *)matrix + at);
    const __m256i halves = _mm256_maskz_loadu_epi16(lanes, (const uint16_t *)matrix + at);
    return (__m512)_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves), 16);
}

CZ_INLINE void store(void *matrix, cz_dtype dtype, size_t at, __mmask16 lanes, __m512 values)
{
    if (dtype == CZ_FP32)
        _mm512_mask_storeu_ps((float *)matrix + at, lanes, values);
    else
        _mm256_mask_storeu_epi16((uint16_t *)matrix + at, lanes,
                                 (__m256i)_mm512_cvtneps_pbh(values));
}

CZ_INLINE void add_matrix(patch_sums sums, shape size, uint64_t columns, const void *matrix,
                          cz_dtype dtype, size_t stride)
{
#pragma GCC unroll 12
    for (size_t row = 0; row < size.n_rows; row++) {
#pragma GCC unroll 4
        for (size_t v = 0; v < size.n_vectors; v++)
            sums[row][v] += load(matrix, dtype, row * stride + v * CZ_LANES, lanes_of(columns, v));
    }
}

CZ_INLINE void give_sums(patch_sums sums, shape size, uint64_t columns, cz_gemm_result out,
                         cz_dtype dtype)
{
    if (out.add)
        add_matrix(sums, size, columns, out.data, dtype, out.stride);
#pragma GCC unroll 12
    for (size_t row = 0; row < size.n_rows; row++) {
#pragma GCC unroll 4
        for (size_t v = 0; v < size.n_vectors; v++)
            store(out.data, dtype, row * out.stride + v * CZ_LANES, lanes_of(columns, v),
                  sums[row][v]);
    }
}

CZ_INLINE void fetch_matrix(shape size, const void *matrix, size_t element_nbytes, size_t stride)
{
    for (size_t row = 0; row < size.n_rows; row++) {
        for (size_t i = 0; i < size.n_vectors * CZ_LANES; i += sizeof(__m512) / element_nbytes)
            cz_fetch(matrix, element_nbytes, row * stride + i);
    }
}

CZ_INLINE void multiply_rows(patch *p, shape size)
{
    if (p->earlier)
        fetch_matrix(size, p->earlier, sizeof(float), p->earlier_stride);
    if (p->out.dtype == CZ_FP32)
        fetch_matrix(size, p->out.data, sizeof(float), p->out.stride);
    else
        fetch_matrix(size, p->out.data, sizeof(uint16_t), p->out.stride);

    patch_sums sums = {0};
    const uint16_t *a = p->a;
    const cz_pair *b = p->b;
    for (size_t n_left = p->k / 2; n_left > 0;) {
        size_t n_pairs = n_left;
        if (size.n_rows == N_ROWS && p->next_band.n_pieces > 0) {
            cz_pack_piece(&p->next_band);
            n_pairs = cz_min(n_left, p->pairs_per_piece);
        }
        for (size_t i = 0; i < n_pairs; i++, a += p->pair_stride, b += CZ_BAND_WIDTH)
            add_products(sums, size, a, p->row_stride, b, true);
        n_left -= n_pairs;
    }
    if (p->k % 2 == 1)
        add_products(sums, size, a, p->row_stride, b, false);

    if (p->factor != 1) {
#pragma GCC unroll 24
        for (size_t i = 0; i < size.n_rows * size.n_vectors; i++)
            sums[i / size.n_vectors][i % size.n_vectors] *= p->factor;
    }
    if (p->earlier)
        add_matrix(sums, size, p->columns, p->earlier, CZ_FP32, p->earlier_stride);
    if (p->out.dtype == CZ_FP32)
        give_sums(sums, size, p->columns, p->out, CZ_FP32);
    else
        give_sums(sums, size, p->columns, p->out, CZ_BF16);
}

/* Returns how many of the rows it took. */
static size_t multiply_patch(patch *p, size_t n_rows)
{
    if (n_rows >= N_NARROW_ROWS && p->columns <= cz_band_columns(CZ_LANES)) {
        multiply_rows(p, (shape){N_NARROW_ROWS, 1});
        return N_NARROW_ROWS;
    }
    if (n_rows >= N_NARROW_ROWS && p->columns <= cz_band_columns(2 * CZ_LANES)) {
        multiply_rows(p, (shape){N_NARROW_ROWS, 2});
        return N_NARROW_ROWS;
    }
    if (n_rows >= N_ROWS) {
        multiply_rows(p, (shape){N_ROWS, N_VECTORS});
        return N_ROWS;
    }
    if (n_rows >= 2) {
        multiply_rows(p, (shape){2, N_VECTORS});
        return 2;
    }
    multiply_rows(p, (shape){1, N_VECTORS});
    return 1;
}

/* It has no work past the last column. */
static cz_packer start_packing_b(const cz_cpu_gemm_args *gemm, size_t column, cz_pair *to)
{
    if (column >= gemm->n)
        return (cz_packer){0};
    const cz_operand *b = &gemm->b;
    const uint16_t *data = (const uint16_t *)b->data + column * (b->transposed ? b->stride : 1);
    const size_t width = cz_min(gemm->n - column, CZ_BAND_WIDTH);
    return cz_start_packing((cz_band){data, b->stride, b->transposed, width, gemm->k}, to);
}

static void pack_a(const cz_cpu_gemm_args *gemm, size_t band_size, cz_pair *to)
{
    for (size_t row = 0; row < gemm->m; row += CZ_A_BAND_WIDTH, to += band_size) {
        const size_t width = cz_min(gemm->m - row, CZ_A_BAND_WIDTH);
        const uint16_t *data = (const uint16_t *)gemm->a.data + row;
        cz_finish_packing(
            cz_start_packing((cz_band){data, gemm->a.stride, false, width, gemm->k}, to));
    }
}

static const uint16_t *row_of_a(const cz_cpu_gemm_args *gemm, size_t row, size_t band_size,
                                const cz_pair *packed)
{
    if (!gemm->a.transposed)
        return (const uint16_t *)gemm->a.data + row * gemm->a.stride;
    return (const uint16_t *)(packed + row / CZ_A_BAND_WIDTH * band_size + row % CZ_A_BAND_WIDTH);
}

void cz_matmul_avx512(const cz_cpu_gemm_args *gemm, float factor, const float *earlier,
                      cz_gemm_result out, float *room)
{
    const size_t band_size = cz_divide_up(gemm->k, 2) * CZ_BAND_WIDTH;
    cz_pair *packed_b = (cz_pair *)room; /* Two bands, which take turns. */
    cz_pair *packed_a = packed_b + 2 * band_size;
    const size_t element_nbytes = cz_dtype_nbytes(out.dtype);
    patch p = {
        .row_stride = gemm->a.transposed ? 2 : gemm->a.stride,
        .pair_stride = gemm->a.transposed ? 2 * CZ_BAND_WIDTH : 2,
        .k = gemm->k,
        .factor = factor,
        .earlier_stride = gemm->n,
        .out = out,
        .next_band = start_packing_b(gemm, 0, packed_b),
        .pairs_per_piece = cz_max(gemm->m / N_ROWS, 1), /* A band has about a piece a pair. */
    };
    if (gemm->a.transposed)
        pack_a(gemm, band_size, packed_a);
    for (size_t band = 0; band * CZ_BAND_WIDTH < gemm->n; band++) {
        const size_t column = band * CZ_BAND_WIDTH;
        cz_finish_packing(p.next_band);
        p.b = packed_b + band % 2 * band_size;
        p.columns = p.next_band.columns;
        p.next_band =
            start_packing_b(gemm, column + CZ_BAND_WIDTH, packed_b + (band + 1) % 2 * band_size);
        for (size_t row = 0; row < gemm->m;) {
            p.a = row_of_a(gemm, row, band_size, packed_a);
            p.earlier = earlier ? earlier + row * gemm->n + column : NULL;
            p.out.data = (char *)out.data + (row * out.stride + column) * element_nbytes;
            row += multiply_patch(&p, gemm->m - row);
        }
    }
}
