/* Element types and shapes, beyond what czero/core.h offers. */
#ifndef CZ_CORE_DTYPE_H
#define CZ_CORE_DTYPE_H

#include <czero/core.h>

bool cz_dtype_is_valid(cz_dtype dtype);
bool cz_dtype_is_float(cz_dtype dtype);

/* The reverse of cz_dtype_name(). False if `name` is none of its results. */
bool cz_dtype_from_name(const char *name, cz_dtype *out);

/* The address of element `index`. Like strchr(), it leaves constness to the caller. */
static inline void *cz_element(const void *array, cz_dtype dtype, size_t index)
{
    return (char *)array + index * cz_dtype_nbytes(dtype);
}

/* cz_convert(), on all threads if there is much to do. */
void cz_convert_threaded(void *dst, cz_dtype dst_dtype, const void *src, cz_dtype src_dtype,
                         size_t numel);

/* sum[i] += src[i], in fp32, rounded once to the sum's type. Both are fp32, bf16 or fp16. */
void cz_add(void *sum, cz_dtype sum_dtype, const void *src, cz_dtype src_dtype, size_t numel);

/* Whether no element is infinite or NaN. The type is fp32, bf16 or fp16. */
bool cz_is_finite(const void *array, cz_dtype dtype, size_t numel);

/* The most elements in a tensor or a model; sizes in bytes then stay exact in a JSON number. */
#define CZ_MAX_NUMEL ((size_t)1 << 48)

/* Whether it has at most CZ_MAX_DIMS dimensions and CZ_MAX_NUMEL elements. */
bool cz_shape_is_valid(const cz_shape *shape);
size_t cz_shape_numel(const cz_shape *shape);
bool cz_shape_equal(const cz_shape *a, const cz_shape *b);

typedef struct cz_shape_label {
    char text[CZ_MAX_DIMS * 22 + 3];
} cz_shape_label;

/* "[50257, 768]", which is JSON too. Use its `.text` within the same expression. */
cz_shape_label cz_shape_text(const cz_shape *shape);

#endif
