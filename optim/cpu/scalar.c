/* The loops in plain C, with vectors of one float: the twin that the others must match. */
#include <math.h>
#include <stdbool.h>

#include "core/half.h"
#include "optim/lane.h"

#define VEC_NUMEL 1

typedef double vec_sums;

static inline bool vec_has_nan(vec x)
{
    return isnan(x);
}

static inline vec vec_unify_nans(vec x)
{
    return isnan(x) ? NAN : x;
}

static inline vec vec_load_fp32(const float *src)
{
    return *src;
}

static inline vec vec_load_bf16(const uint16_t *src)
{
    return cz_bf16_to_float(*src);
}

static inline vec vec_load_fp16(const uint16_t *src)
{
    return cz_fp16_to_float(*src);
}

static inline void vec_store_fp32(float *dst, vec x)
{
    *dst = x;
}

static inline void vec_store_bf16(uint16_t *dst, vec x)
{
    *dst = cz_float_to_bf16(x);
}

static inline void vec_store_fp16(uint16_t *dst, vec x)
{
    *dst = cz_float_to_fp16(x);
}

static inline vec_sums vec_add_squares(vec_sums sums, vec x)
{
    return sums + (double)x * x;
}

static inline void words_largest(uint32_t largest[2], words a, words b)
{
    largest[0] = a;
    largest[1] = b;
}

static inline words words_load_i8(const int8_t *src)
{
    return (words)*src;
}

static inline words words_load_u8(const uint8_t *src)
{
    return *src;
}

static inline words words_load_u16(const uint16_t *src)
{
    return *src;
}

static inline void words_store_8(void *dst, words x)
{
    *(uint8_t *)dst = (uint8_t)x;
}

static inline void words_store_16(uint16_t *dst, words x)
{
    *dst = (uint16_t)x;
}

#include "optim/cpu/block_loop.h"

const cz_loops cz_scalar_loops = {adamw, adamw_blocks, add_squares, accumulate};
