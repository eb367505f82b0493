/* Vectors of one lane, on which codes.h and block_arithmetic.h compile to plain C. The wider ones
 * of cpu/ and cuda/ have the same operations. */
#ifndef CZ_OPTIM_LANE_H
#define CZ_OPTIM_LANE_H

#include <math.h>
#include <stdbool.h>

#include "core/half.h"

typedef float vec;
typedef uint32_t words; /* Comparisons take them as signed. */

static inline vec vec_sqrt(vec x)
{
    return sqrtf(x);
}

static inline words as_words(vec x)
{
    return cz_float_bits(x);
}

static inline vec as_vec(words bits)
{
    return cz_bits_float(bits);
}

static inline words words_of(uint32_t value)
{
    return value;
}

static inline words words_min(words a, words b)
{
    return (words)((int32_t)a < (int32_t)b ? (int32_t)a : (int32_t)b);
}

static inline words words_max(words a, words b)
{
    return (words)((int32_t)a > (int32_t)b ? (int32_t)a : (int32_t)b);
}

static inline bool words_any_above(words x, uint32_t limit)
{
    return (int32_t)x > (int32_t)limit;
}

static inline words words_if_above(words x, uint32_t limit, words above, words other)
{
    return words_any_above(x, limit) ? above : other;
}

#endif
