/* Vectors of one lane, on which codes.h and block_arithmetic.h compile to plain C or to CUDA. The
 * wider ones of optim/cpu/ have the same operations. */
#ifndef CZ_OPTIM_LANE_H
#define CZ_OPTIM_LANE_H

#include <math.h>
#include <stdbool.h>
#include <string.h>

#include "core/numbers.h"

typedef float vec;
typedef uint32_t words; /* Comparisons take them as signed. */

CZ_HOST_DEVICE static inline vec vec_sqrt(vec x)
{
    return sqrtf(x);
}

CZ_HOST_DEVICE static inline words as_words(vec x)
{
    words bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

CZ_HOST_DEVICE static inline vec as_vec(words bits)
{
    vec x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

CZ_HOST_DEVICE static inline words words_of(uint32_t value)
{
    return value;
}

CZ_HOST_DEVICE static inline words words_min(words a, words b)
{
    return (words)((int32_t)a < (int32_t)b ? (int32_t)a : (int32_t)b);
}

CZ_HOST_DEVICE static inline words words_max(words a, words b)
{
    return (words)((int32_t)a > (int32_t)b ? (int32_t)a : (int32_t)b);
}

CZ_HOST_DEVICE static inline bool words_any_above(words x, uint32_t limit)
{
    return (int32_t)x > (int32_t)limit;
}

CZ_HOST_DEVICE static inline words words_if_above(words x, uint32_t limit, words above, words other)
{
    return words_any_above(x, limit) ? above : other;
}

#endif
