/* AdamW on 8-bit state, element by element, for the CPU and for CUDA. Include it as codes.h says.
 *
 * Between decoding and encoding, the operations are those on fp32 state, and the step is taken from
 * the moments before they are rounded. Everything is rounded stochastically: at beta2 = 0.999, or
 * at a small rate, a value changes by far less than a code, and the nearest would be its old one.
 */
#ifndef CZ_OPTIM_BLOCK_ARITHMETIC_H
#define CZ_OPTIM_BLOCK_ARITHMETIC_H

#include "core/numbers.h"
#include "optim/codes.h"
#include "optim/update.h"

#define MAX_FINITE_BITS (INFINITY_BITS - 1)
#define MAX_GRAD_BITS POWER_OF_TWO_BITS(60) /* Its square is below the largest moment. */

/* One hash serves a block, counted here from the start of the segment. */
LANEWISE uint64_t block_hash(const cz_update *u, size_t block)
{
    return cz_mix(u->noise_seed, u->first_block + block);
}

/* MOMENT_SHIFT bits for a block's element `index`, which are uniform, and new in every step. Both
 * moments take them all, and the master the lowest. */
LANEWISE words noise_at(uint64_t hash, words index)
{
    return (index * (uint32_t)(hash >> 32) + (uint32_t)hash) >> (32 - MOMENT_SHIFT);
}

typedef struct adam_state {
    vec master;
    vec avg;
    vec avg_sq;
} adam_state;

/* Moments stay finite, since a block shares their scale. A gradient that is not finite counts as 0
 * for them, and makes the master NaN, as it does with fp32 state. A huge one is cut down. */
LANEWISE adam_state advance_moments(const cz_update *u, adam_state state, vec raw_grad)
{
    vec grad = raw_grad * u->grad_factor;
    if (u->has_l2_decay)
        grad = grad + state.master * u->l2_decay;
    const words size = magnitude_of(as_words(grad));
    if (__builtin_expect(words_any_above(size, MAX_GRAD_BITS), false)) {
        const words cut = words_min(size, words_of(MAX_GRAD_BITS)) | (as_words(grad) & SIGN_BIT);
        const words master = as_words(state.master);
        grad = as_vec(words_if_above(size, MAX_FINITE_BITS, words_of(0), cut));
        state.master = as_vec(words_if_above(size, MAX_FINITE_BITS, words_of(NAN_BITS), master));
    }
    state.avg = state.avg * u->beta1 + grad * u->one_minus_beta1;
    state.avg_sq = state.avg_sq * u->beta2 + grad * u->one_minus_beta2 * grad;
    return state;
}

LANEWISE vec moved_master(const cz_update *u, adam_state state)
{
    return state.master * u->shrink - state.avg / (vec_sqrt(state.avg_sq) + u->eps) * u->step_size;
}

/* The residual is the low byte of its field. */
typedef struct split_master {
    words weight;
    words residual;
} split_master;

LANEWISE split_master encode_master(words bits, cz_dtype dtype, words noise)
{
    const uint32_t shift = master_shift(dtype);
    const words code = (master_level(bits, dtype) + (noise & ((1U << shift) - 1))) >> shift;
    const split_master split = {(code + 0x80U) >> 8, code};
    return split;
}

#endif
