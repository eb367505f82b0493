/* AdamW on 8-bit state, element by element, for the CPU and for CUDA. Include it as codes.h says.
 *
 * Between decoding and encoding, the operations are those on fp32 state, and the step is taken from
 * the moments before they are rounded. Everything is rounded stochastically: at beta2 = 0.999, or
 * at a small rate, a value changes by far less than a code, and the nearest would be its old one.
 */
#ifndef CZ_OPTIM_BLOCK_ARITHMETIC_H
#define CZ_OPTIM_BLOCK_ARITHMETIC_H

#include "optim/codes.h"
#include "optim/update.h"

#define MAX_GRAD_BITS POWER_OF_TWO_BITS(60) /* Its square is below the largest moment. */

/* One hash serves a block, counted here from the start of the segment. */
LANEWISE uint64_t block_hash(const cz_update *u, size_t block)
{
    return cz_mix(u->noise_seed, u->first_block + block);
}

/* The noise of a block's element `index` is uniform, and new in every step. Each of the three
 * roundings is decided by another part of it. */
LANEWISE words noise_at(uint64_t hash, words index)
{
    return index * (uint32_t)(hash >> 32) + (uint32_t)hash;
}

LANEWISE words avg_noise(words noise)
{
    return noise & MOMENT_NOISE_MASK;
}

LANEWISE words avg_sq_noise(words noise)
{
    return noise >> (32 - MOMENT_SHIFT);
}

/* The bits of an element's values, as floats. */
typedef struct adam_state {
    words master;
    words avg;
    words avg_sq;
} adam_state;

/* Moments stay finite, since a block shares their scale. A gradient that is not finite leaves its
 * NaN in the master, as it does with fp32 state, and counts as 0. A huge one is cut down. */
LANEWISE adam_state advance(const cz_update *u, adam_state old, vec raw_grad)
{
    vec master = as_vec(old.master);
    vec grad = raw_grad * u->grad_factor;
    if (u->has_l2_decay)
        grad += master * u->l2_decay;
    const words size = magnitude_of(as_words(grad));
    if (__builtin_expect(words_any_above(size, MAX_GRAD_BITS), false)) {
        const words cut = words_min(size, words_of(MAX_GRAD_BITS)) | (as_words(grad) & SIGN_BIT);
        grad = as_vec(words_if_above(size, INFINITY_BITS - 1, words_of(0), cut));
        master = as_vec(words_if_above(size, INFINITY_BITS - 1, words_of(NAN_BITS), old.master));
    }
    const vec avg = as_vec(old.avg) * u->beta1 + grad * u->one_minus_beta1;
    const vec avg_sq = as_vec(old.avg_sq) * u->beta2 + grad * u->one_minus_beta2 * grad;
    const vec moved = master * u->shrink - avg / (vec_sqrt(avg_sq) + u->eps) * u->step_size;
    const adam_state next = {as_words(moved), as_words(avg), as_words(avg_sq)};
    return next;
}

LANEWISE words unify_nans(words bits)
{
    return words_if_above(magnitude_of(bits), INFINITY_BITS, words_of(NAN_BITS), bits);
}

/* In the low 16 and the low 8 bits. */
typedef struct split_master {
    words weight;
    words residual;
} split_master;

LANEWISE split_master encode_master(words bits, cz_dtype dtype, words noise)
{
    const uint32_t shift = master_shift(dtype);
    const words master = unify_nans(bits);
    const words level = master_level(magnitude_of(master), dtype);
    const words code = (level + (noise & ((1U << shift) - 1))) >> shift;
    const split_master split = {(code + 0x80U) >> 8 | (master >> 16 & 0x8000U), code};
    return split;
}

#endif
