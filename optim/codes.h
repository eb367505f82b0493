/* The codes of 8-bit state, written once for every device. Include it after lane.h, or after the
 * wider vectors of an instruction set or of CUDA.
 *
 * Each code is a small float with subnormals, which for a moment is the A-law of telephony:
 *
 *                Sign  Exponent  Fraction  Least normal value
 *   exp_avg      1     3         4         The block's scale, which is a power of two
 *   exp_avg_sq         4         4         The same
 *   bf16 master  1     8         7 + 8     2^-126
 *   fp16 master  1     5         10 + 8    2^-14
 *
 * A magnitude's "level" is its code followed by the bits that rounding drops. Between two codes it
 * is linear in the value, so to add uniform noise and drop those bits is to round without bias.
 * Floats are handled by their bits, whose order as integers is that of the magnitudes. */
#ifndef CZ_OPTIM_CODES_H
#define CZ_OPTIM_CODES_H

#include "optim/blocks.h"

#ifdef __CUDACC__
#define LANEWISE static __device__ __forceinline__
#else
#define LANEWISE static inline __attribute__((always_inline))
#endif

#define SIGN_BIT 0x80000000U
#define INFINITY_BITS 0x7f800000U
#define NAN_BITS 0x7fc00000U
#define POWER_OF_TWO_BITS(exponent) ((uint32_t)(127 + (exponent)) << 23)

#define MOMENT_SHIFT 19                        /* The bits that a moment's level drops. */
#define MAX_MOMENT_BITS POWER_OF_TWO_BITS(126) /* level_of() doubles it. */
#define AVG_BINADES 7U                         /* Of normal codes. */
#define AVG_SQ_BINADES 15U

#define FP16_SCALE_BITS POWER_OF_TWO_BITS(-14)
#define FP16_INFINITY_LEVEL (0x7c00U << 13)
/* The floats whose levels are those of fp16's infinity and of its NAN. */
#define FP16_INFINITY_BITS POWER_OF_TWO_BITS(16)
#define FP16_NAN_BITS (FP16_INFINITY_BITS | 1U << 22)

LANEWISE words magnitude_of(words bits)
{
    return bits & ~SIGN_BIT;
}

/* Adding the scale to a smaller value gives it the even spacing of subnormals, and a larger value
 * is doubled to make room for them. With a scale of 0, fp32's own subnormals serve. */
LANEWISE words level_of(words magnitude, words scale)
{
    return as_words(as_vec(magnitude) + as_vec(words_max(magnitude, scale))) - scale;
}

LANEWISE words magnitude_at(words level, words scale)
{
    const vec sum = as_vec(level + scale);
    return words_min(as_words(sum - as_vec(scale)), as_words(sum * 0.5F));
}

/* `top` is the block's largest sum of a magnitude and its noise. It lands in the last binade after
 * rounding, so the rounded values give the same scale again. */
LANEWISE uint32_t scale_for(uint32_t top, uint32_t n_binades)
{
    const uint32_t power = top & INFINITY_BITS;
    const uint32_t span = (n_binades - 1) << 23;
    return power > span ? power - span : 0;
}

/* An encoder's code is the low byte of its result. A decoder takes the field of cz_state_block,
 * widened as its type says. */

LANEWISE words encode_avg(words bits, words scale, words noise)
{
    const words level = level_of(magnitude_of(bits), scale) + noise;
    return level >> MOMENT_SHIFT | (bits >> 24 & 0x80U);
}

LANEWISE words decode_avg(words code, words scale)
{
    return magnitude_at((code & 0x7fU) << MOMENT_SHIFT, scale) | (code & SIGN_BIT);
}

/* Only zero gets the code 0: the next step would divide what is left of exp_avg by eps alone. */
LANEWISE words encode_avg_sq(words bits, words scale, words noise)
{
    const words code = (level_of(bits, scale) + noise) >> MOMENT_SHIFT;
    return words_max(code, words_min(bits, words_of(1)));
}

LANEWISE words decode_avg_sq(words code, words scale)
{
    return magnitude_at(code << MOMENT_SHIFT, scale);
}

/* A master's code is 256 times its weight's bits, plus the residual, which has a sign. */

/* The bits that a master's level drops. */
LANEWISE uint32_t master_shift(cz_dtype dtype)
{
    return dtype == CZ_BF16 ? 8 : 5;
}

/* With the sign, where a code has it. Every NaN gets the level of NAN, and what is too large for
 * the weight's type that of infinity. */
LANEWISE words master_level(words bits, cz_dtype dtype)
{
    const uint32_t infinity = dtype == CZ_BF16 ? INFINITY_BITS : FP16_INFINITY_BITS;
    const uint32_t nan = dtype == CZ_BF16 ? NAN_BITS : FP16_NAN_BITS;
    const words magnitude = magnitude_of(bits);
    if (__builtin_expect(words_any_above(magnitude, infinity), false)) {
        const words cut = words_min(magnitude, words_of(infinity)) | (bits & SIGN_BIT);
        bits = words_if_above(magnitude, INFINITY_BITS, words_of(nan), cut);
    }
    if (dtype == CZ_BF16)
        return bits;
    return level_of(magnitude_of(bits), words_of(FP16_SCALE_BITS)) | (bits >> 3 & SIGN_BIT >> 3);
}

LANEWISE words decode_master(words weight, words residual, cz_dtype dtype)
{
    const uint32_t shift = master_shift(dtype);
    const words weights_level = weight << (shift + 8) & 0x7fffU << (shift + 8);
    /* A weight that was zeroed from outside may still have a residual below zero. */
    const words level = words_max(weights_level + (residual << shift), words_of(0));
    words magnitude = level;
    if (dtype == CZ_FP16) {
        magnitude = magnitude_at(level, words_of(FP16_SCALE_BITS));
        if (__builtin_expect(words_any_above(level, FP16_INFINITY_LEVEL - 1), false))
            magnitude =
                words_if_above(level, FP16_INFINITY_LEVEL - 1, level | INFINITY_BITS, magnitude);
    }
    return magnitude | (weight << 16 & SIGN_BIT);
}

#endif
