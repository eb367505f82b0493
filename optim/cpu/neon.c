/* The loops for NEON on 64-bit Arm. */
#include <arm_neon.h>
#include <math.h>
#include <stdbool.h>
#include <string.h>

#define VEC_NUMEL 4

typedef float32x4_t vec;
typedef struct vec_sums {
    float64x2_t low;
    float64x2_t high;
} vec_sums;

static inline vec vec_sqrt(vec x)
{
    return vsqrtq_f32(x);
}

static inline bool vec_has_nan(vec x)
{
    return vminvq_u32(vceqq_f32(x, x)) == 0;
}

static inline vec vec_unify_nans(vec x)
{
    return vbslq_f32(vceqq_f32(x, x), x, vdupq_n_f32(NAN));
}

static inline vec vec_load_fp32(const float *src)
{
    return vld1q_f32(src);
}

static inline vec vec_load_bf16(const uint16_t *src)
{
    return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(src), 16));
}

static inline vec vec_load_fp16(const uint16_t *src)
{
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(src)));
}

static inline void vec_store_fp32(float *dst, vec x)
{
    vst1q_f32(dst, x);
}

static inline void vec_store_bf16(uint16_t *dst, vec x)
{
    const uint32x4_t bits = vreinterpretq_u32_f32(x);
    const uint32x4_t odd = vandq_u32(vshrq_n_u32(bits, 16), vdupq_n_u32(1));
    const uint32x4_t rounded = vaddq_u32(vaddq_u32(bits, vdupq_n_u32(0x7fff)), odd);
    const uint32x4_t quiet = vorrq_u32(bits, vdupq_n_u32(0x400000));
    vst1_u16(dst, vshrn_n_u32(vbslq_u32(vceqq_f32(x, x), rounded, quiet), 16));
}

static inline void vec_store_fp16(uint16_t *dst, vec x)
{
    vst1_u16(dst, vreinterpret_u16_f16(vcvt_f16_f32(x)));
}

static inline vec_sums vec_add_squares(vec_sums sums, vec x)
{
    const float64x2_t low = vcvt_f64_f32(vget_low_f32(x));
    const float64x2_t high = vcvt_high_f64_f32(x);
    return (vec_sums){vfmaq_f64(sums.low, low, low), vfmaq_f64(sums.high, high, high)};
}

#include "optim/cpu/words.h"

static inline words words_min(words a, words b)
{
    return (words)vminq_s32((int32x4_t)a, (int32x4_t)b);
}

static inline words words_max(words a, words b)
{
    return (words)vmaxq_s32((int32x4_t)a, (int32x4_t)b);
}

static inline bool words_any_above(words x, uint32_t limit)
{
    return vmaxvq_s32((int32x4_t)x) > (int32_t)limit;
}

static inline void words_largest(uint32_t largest[2], words a, words b)
{
    largest[0] = vmaxvq_u32((uint32x4_t)a);
    largest[1] = vmaxvq_u32((uint32x4_t)b);
}

static inline words words_load_i8(const int8_t *src)
{
    uint32_t bytes;
    memcpy(&bytes, src, sizeof bytes);
    return (words)vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(bytes))));
}

static inline words words_load_u8(const uint8_t *src)
{
    uint32_t bytes;
    memcpy(&bytes, src, sizeof bytes);
    return (words)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(bytes))));
}

static inline words words_load_u16(const uint16_t *src)
{
    return (words)vmovl_u16(vld1_u16(src));
}

static inline void words_store_8(void *dst, words x)
{
    const uint16x4_t halves = vmovn_u32((uint32x4_t)x);
    const uint8x8_t bytes = vmovn_u16(vcombine_u16(halves, halves));
    memcpy(dst, &bytes, VEC_NUMEL);
}

static inline void words_store_16(uint16_t *dst, words x)
{
    vst1_u16(dst, vmovn_u32((uint32x4_t)x));
}

#include "optim/cpu/block_loop.h"

const cz_loops cz_neon_loops = {adamw, adamw_blocks, add_squares, accumulate};
