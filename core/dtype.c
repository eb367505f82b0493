#include "core/dtype.h"

#include <assert.h>
#include <stdio.h>
#include <string.h>

#include "core/half.h"
#include "core/numbers.h"
#include "core/parallel.h"
#include "core/vectors.h"

/* Conversions that pass through fp32 do so in blocks that stay in the L1 cache. */
#define BLOCK_NUMEL 1024

#define PIECE_NUMEL ((size_t)1 << 13)
#define THREADED_MIN_NUMEL ((size_t)1 << 17)

static const struct {
    const char *name;
    size_t nbytes;
} dtypes[] = {
    [CZ_FP32] = {"fp32", 4},   [CZ_BF16] = {"bf16", 2},   [CZ_FP16] = {"fp16", 2},
    [CZ_FP64] = {"fp64", 8},   [CZ_INT64] = {"int64", 8}, [CZ_INT32] = {"int32", 4},
    [CZ_INT16] = {"int16", 2}, [CZ_INT8] = {"int8", 1},   [CZ_UINT8] = {"uint8", 1},
    [CZ_BOOL] = {"bool", 1},
};

bool cz_dtype_is_valid(cz_dtype dtype)
{
    return (size_t)dtype < CZ_LENGTH(dtypes);
}

bool cz_dtype_is_float(cz_dtype dtype)
{
    return dtype == CZ_FP32 || dtype == CZ_BF16 || dtype == CZ_FP16 || dtype == CZ_FP64;
}

size_t cz_dtype_nbytes(cz_dtype dtype)
{
    return cz_dtype_is_valid(dtype) ? dtypes[dtype].nbytes : 0;
}

const char *cz_dtype_name(cz_dtype dtype)
{
    return cz_dtype_is_valid(dtype) ? dtypes[dtype].name : "an unknown type";
}

bool cz_dtype_from_name(const char *name, cz_dtype *out)
{
    for (size_t i = 0; i < CZ_LENGTH(dtypes); i++) {
        if (strcmp(name, dtypes[i].name) == 0) {
            *out = (cz_dtype)i;
            return true;
        }
    }
    return false;
}

CZ_WITH_WIDEST_VECTORS static void to_floats(float *restrict dst, const void *restrict src,
                                             cz_dtype dtype, size_t numel)
{
    const uint16_t *halves = src;
    const double *doubles = src;
    if (dtype == CZ_BF16) {
        for (size_t i = 0; i < numel; i++)
            dst[i] = cz_bf16_to_float(halves[i]);
    } else if (dtype == CZ_FP16) {
        for (size_t i = 0; i < numel; i++)
            dst[i] = cz_fp16_to_float(halves[i]);
    } else {
        for (size_t i = 0; i < numel; i++)
            dst[i] = (float)doubles[i];
    }
}

CZ_WITH_WIDEST_VECTORS static void from_floats(void *restrict dst, cz_dtype dtype,
                                               const float *restrict src, size_t numel)
{
    uint16_t *halves = dst;
    double *doubles = dst;
    if (dtype == CZ_BF16) {
        for (size_t i = 0; i < numel; i++)
            halves[i] = cz_float_to_bf16(src[i]);
    } else if (dtype == CZ_FP16) {
        for (size_t i = 0; i < numel; i++)
            halves[i] = cz_float_to_fp16(src[i]);
    } else {
        for (size_t i = 0; i < numel; i++)
            doubles[i] = src[i];
    }
}

void cz_convert(void *dst, cz_dtype dst_dtype, const void *src, cz_dtype src_dtype, size_t numel)
{
    assert(dst_dtype == src_dtype ||
           (cz_dtype_is_float(dst_dtype) && cz_dtype_is_float(src_dtype)));
    if (numel == 0)
        return;
    if (dst_dtype == src_dtype) {
        memcpy(dst, src, numel * cz_dtype_nbytes(dst_dtype));
    } else if (dst_dtype == CZ_FP32) {
        to_floats(dst, src, src_dtype, numel);
    } else if (src_dtype == CZ_FP32) {
        from_floats(dst, dst_dtype, src, numel);
    } else {
        float block[BLOCK_NUMEL];
        for (size_t begin = 0; begin < numel; begin += BLOCK_NUMEL) {
            const size_t count = cz_min(BLOCK_NUMEL, numel - begin);
            to_floats(block, cz_element(src, src_dtype, begin), src_dtype, count);
            from_floats(cz_element(dst, dst_dtype, begin), dst_dtype, block, count);
        }
    }
}

void cz_convert_threaded(void *dst, cz_dtype dst_dtype, const void *src, cz_dtype src_dtype,
                         size_t numel)
{
#pragma omp parallel for schedule(static) if (numel >= THREADED_MIN_NUMEL && cz_has_threads())
    for (size_t begin = 0; begin < numel; begin += PIECE_NUMEL)
        cz_convert(cz_element(dst, dst_dtype, begin), dst_dtype, cz_element(src, src_dtype, begin),
                   src_dtype, cz_min(PIECE_NUMEL, numel - begin));
}

/* The elements as floats: themselves if they are, and else a copy in `block`. */
static float *as_floats(const void *elements, cz_dtype dtype, size_t numel, float *block)
{
    if (dtype == CZ_FP32)
        return (float *)elements;
    to_floats(block, elements, dtype, numel);
    return block;
}

CZ_WITH_WIDEST_VECTORS static void add_floats(float *restrict totals, const float *restrict terms,
                                              size_t numel)
{
    for (size_t i = 0; i < numel; i++)
        totals[i] += terms[i];
}

void cz_add(void *sum, cz_dtype sum_dtype, const void *src, cz_dtype src_dtype, size_t numel)
{
    float sum_block[BLOCK_NUMEL];
    float src_block[BLOCK_NUMEL];
    for (size_t begin = 0; begin < numel; begin += BLOCK_NUMEL) {
        const size_t count = cz_min(BLOCK_NUMEL, numel - begin);
        void *sum_part = cz_element(sum, sum_dtype, begin);
        float *totals = as_floats(sum_part, sum_dtype, count, sum_block);
        add_floats(totals,
                   as_floats(cz_element(src, src_dtype, begin), src_dtype, count, src_block),
                   count);
        if (sum_dtype != CZ_FP32)
            from_floats(sum_part, sum_dtype, totals, count);
    }
}

/* Adding 1 to an exponent carries into the sign exactly if all of its bits are set. */
CZ_WITH_WIDEST_VECTORS static bool are_finite(const void *array, cz_dtype dtype, size_t numel)
{
    if (dtype == CZ_FP32) {
        const float *floats = array;
        uint32_t carries = 0;
        for (size_t i = 0; i < numel; i++)
            carries |= (cz_float_bits(floats[i]) & 0x7f800000U) + 0x00800000U;
        return carries >> 31 == 0;
    }
    const uint16_t *halves = array;
    const uint16_t exponent = dtype == CZ_BF16 ? 0x7f80 : 0x7c00;
    const uint16_t one = dtype == CZ_BF16 ? 0x0080 : 0x0400;
    uint16_t carries = 0;
    for (size_t i = 0; i < numel; i++)
        carries |= (uint16_t)((halves[i] & exponent) + one);
    return carries >> 15 == 0;
}

bool cz_is_finite(const void *array, cz_dtype dtype, size_t numel)
{
    return are_finite(array, dtype, numel);
}

bool cz_shape_is_valid(const cz_shape *shape)
{
    if (shape->n_dims > CZ_MAX_DIMS)
        return false;
    size_t numel = 1;
    for (size_t i = 0; i < shape->n_dims; i++) {
        const size_t dim = cz_max(shape->dims[i], 1);
        if (dim > CZ_MAX_NUMEL / numel)
            return false;
        numel *= dim;
    }
    return true;
}

size_t cz_shape_numel(const cz_shape *shape)
{
    size_t numel = 1;
    for (size_t i = 0; i < shape->n_dims; i++)
        numel *= shape->dims[i];
    return numel;
}

bool cz_shape_equal(const cz_shape *a, const cz_shape *b)
{
    return a->n_dims == b->n_dims && memcmp(a->dims, b->dims, a->n_dims * sizeof a->dims[0]) == 0;
}

cz_shape_label cz_shape_text(const cz_shape *shape)
{
    cz_shape_label label = {"["};
    size_t length = 1;
    for (size_t i = 0; i < shape->n_dims; i++)
        length += (size_t)snprintf(label.text + length, sizeof label.text - length, "%s%zu",
                                   i > 0 ? ", " : "", shape->dims[i]);
    label.text[length] = ']';
    return label;
}
