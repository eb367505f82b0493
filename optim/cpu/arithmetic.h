/* The arithmetic of the loops in loops.h, written once. The file of each instruction set includes
 * it after defining:
 *
 *   vec                     VEC_NUMEL floats, on which + - * / work, also with a float on one side
 *   vec_sqrt                correctly rounded
 *   vec_has_nan             whether any element is one
 *   vec_unify_nans          turns every NaN into NAN
 *   vec_load_*, vec_store_* for fp32, bf16 and fp16, unaligned, converting as core/half.h does
 *   vec_sums                VEC_NUMEL doubles
 *   vec_add_squares         sums + x * x, in double precision, where the product is exact
 *
 * Every operation is IEEE 754's and none is fused, so all instruction sets give the same bits. The
 * standard leaves only the sign and payload of a NaN open, which is why results are unified. */
#ifndef CZ_OPTIM_CPU_ARITHMETIC_H
#define CZ_OPTIM_CPU_ARITHMETIC_H

#include <string.h>

#include "core/numbers.h"
#include "optim/cpu/loops.h"

#define MIN_STREAMED_NUMEL 4096 /* Fewer do not pay for the fence. */
#define ALWAYS_INLINE inline __attribute__((always_inline))

static inline vec load(const void *array, cz_dtype dtype, size_t index)
{
    if (dtype == CZ_BF16)
        return vec_load_bf16((const uint16_t *)array + index);
    if (dtype == CZ_FP16)
        return vec_load_fp16((const uint16_t *)array + index);
    return vec_load_fp32((const float *)array + index);
}

static inline void store(void *array, cz_dtype dtype, size_t index, vec value)
{
    if (dtype == CZ_BF16)
        vec_store_bf16((uint16_t *)array + index, value);
    else if (dtype == CZ_FP16)
        vec_store_fp16((uint16_t *)array + index, value);
    else
        vec_store_fp32((float *)array + index, value);
}

/* Two things bring x86 the last tenth of the memory's speed: asking for the four arrays that are
 * read ahead of their use, and writing the weights without reading their cache lines first. */
#if defined(__SSE2__) && VEC_NUMEL >= 8

#define AHEAD_NBYTES 1024

static ALWAYS_INLINE void prefetch(const cz_update *u, size_t i)
{
    const size_t grad_nbytes = u->grad_dtype == CZ_FP32 ? sizeof(float) : sizeof(uint16_t);
    __builtin_prefetch((const char *)u->grad + i * grad_nbytes + AHEAD_NBYTES);
    __builtin_prefetch((const char *)(u->master + i) + AHEAD_NBYTES);
    __builtin_prefetch((const char *)(u->exp_avg + i) + AHEAD_NBYTES);
    __builtin_prefetch((const char *)(u->exp_avg_sq + i) + AHEAD_NBYTES);
}

static inline bool can_stream(const void *weights)
{
    return (uintptr_t)weights % sizeof(__m128i) == 0;
}

static ALWAYS_INLINE void stream(void *weights, cz_dtype dtype, size_t index, vec value)
{
    __m128i halves[VEC_NUMEL / 8];
    if (dtype == CZ_BF16)
        vec_store_bf16((uint16_t *)halves, value);
    else
        vec_store_fp16((uint16_t *)halves, value);
    for (size_t i = 0; i < CZ_LENGTH(halves); i++)
        _mm_stream_si128((__m128i *)weights + index / 8 + i, halves[i]);
}

static inline void end_streaming(void)
{
    _mm_sfence();
}

#else

static inline void prefetch(const cz_update *u, size_t i)
{
    (void)u, (void)i;
}

static inline bool can_stream(const void *weights)
{
    (void)weights;
    return false;
}

static inline void stream(void *weights, cz_dtype dtype, size_t index, vec value)
{
    store(weights, dtype, index, value);
}

static inline void end_streaming(void)
{
}

#endif

static ALWAYS_INLINE void update_moments(const cz_update *u, size_t i)
{
    vec grad = load(u->grad, u->grad_dtype, i) * u->grad_factor;
    if (u->has_l2_decay)
        grad += vec_load_fp32(u->master + i) * u->l2_decay;
    const vec avg = vec_load_fp32(u->exp_avg + i);
    const vec avg_sq = vec_load_fp32(u->exp_avg_sq + i);
    vec_store_fp32(u->exp_avg + i, avg * u->beta1 + grad * u->one_minus_beta1);
    vec_store_fp32(u->exp_avg_sq + i, avg_sq * u->beta2 + grad * u->one_minus_beta2 * grad);
}

static ALWAYS_INLINE void update_weights(const cz_update *u, size_t i, bool streams)
{
    const vec avg = vec_load_fp32(u->exp_avg + i);
    const vec avg_sq = vec_load_fp32(u->exp_avg_sq + i);
    const vec old = vec_load_fp32(u->master + i);
    vec moved = old * u->shrink - avg / (vec_sqrt(avg_sq) + u->eps) * u->step_size;
    /* A NaN in either moment reaches `moved`, so one test covers all three. */
    if (__builtin_expect(vec_has_nan(moved), false)) {
        vec_store_fp32(u->exp_avg + i, vec_unify_nans(avg));
        vec_store_fp32(u->exp_avg_sq + i, vec_unify_nans(avg_sq));
        moved = vec_unify_nans(moved);
    }
    /* Even a step of zero could flip the sign of a zero, or bring in a NaN. */
    const vec weight = u->moves_weights ? moved : old;
    vec_store_fp32(u->master + i, weight);
    if (u->weight_dtype != CZ_FP32 && streams)
        stream(u->weight, u->weight_dtype, i, weight);
    else if (u->weight_dtype != CZ_FP32)
        store(u->weight, u->weight_dtype, i, weight);
}

/* The weights follow a few cache lines behind the moments: a CPU overlaps two short chains of
 * operations better than one long one. No store can alias `update`, so it stays in registers. */
static ALWAYS_INLINE void adamw_loop(cz_update update, size_t begin, size_t end)
{
    const size_t lag = cz_min(end - begin, 4 * CZ_LANES);
    const bool streams = end - begin >= MIN_STREAMED_NUMEL && can_stream(update.weight);
    for (size_t i = begin; i < begin + lag; i += VEC_NUMEL)
        update_moments(&update, i);
    for (size_t i = begin + lag; i < end; i += VEC_NUMEL) {
        prefetch(&update, i);
        update_moments(&update, i);
        update_weights(&update, i - lag, streams);
    }
    for (size_t i = end - lag; i < end; i += VEC_NUMEL)
        update_weights(&update, i, streams);
    if (streams)
        end_streaming();
}

/* What follows a true answer compiles to a loop of its own, with no choices left inside. */
static ALWAYS_INLINE bool is_usual(const cz_update *u, cz_dtype grad_dtype, cz_dtype weight_dtype)
{
    return u->grad_dtype == grad_dtype && u->weight_dtype == weight_dtype && !u->has_l2_decay &&
           u->moves_weights;
}

static ALWAYS_INLINE bool try_usual_loop(const cz_update *u, cz_dtype grad_dtype,
                                         cz_dtype weight_dtype, size_t begin, size_t end)
{
    if (!is_usual(u, grad_dtype, weight_dtype))
        return false;
    adamw_loop(*u, begin, end);
    return true;
}

static void adamw(const cz_update *update, size_t begin, size_t end)
{
    if (try_usual_loop(update, CZ_BF16, CZ_BF16, begin, end) ||
        try_usual_loop(update, CZ_FP32, CZ_BF16, begin, end) ||
        try_usual_loop(update, CZ_FP16, CZ_FP16, begin, end) ||
        try_usual_loop(update, CZ_FP32, CZ_FP16, begin, end) ||
        try_usual_loop(update, CZ_FP32, CZ_FP32, begin, end))
        return;
    adamw_loop(*update, begin, end);
}

static void add_squares(double *lanes, const void *grad, cz_dtype dtype, size_t begin, size_t end)
{
    vec_sums sums[CZ_LANES / VEC_NUMEL];
    memcpy(sums, lanes, sizeof sums);
    for (size_t i = begin; i < end; i += CZ_LANES) {
        for (size_t k = 0; k < CZ_LANES / VEC_NUMEL; k++)
            sums[k] = vec_add_squares(sums[k], load(grad, dtype, i + k * VEC_NUMEL));
    }
    memcpy(lanes, sums, sizeof sums);
}

static void accumulate(const cz_accumulation *accumulation, size_t begin, size_t end)
{
    const cz_accumulation local = *accumulation;
    for (size_t i = begin; i < end; i += VEC_NUMEL) {
        vec value = load(local.src, local.src_dtype, i);
        if (local.add)
            value = vec_unify_nans(load(local.dst, local.dst_dtype, i) + value);
        store(local.dst, local.dst_dtype, i, value);
    }
}

#endif
