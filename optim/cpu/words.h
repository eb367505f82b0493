/* The operations of optim/lane.h that the compiler can write for a vector of any width. */
#ifndef CZ_OPTIM_CPU_WORDS_H
#define CZ_OPTIM_CPU_WORDS_H

#include <stdint.h>

typedef uint32_t words __attribute__((vector_size(sizeof(vec))));
typedef int32_t signed_words __attribute__((vector_size(sizeof(vec))));

static inline words as_words(vec x)
{
    return (words)x;
}

static inline vec as_vec(words bits)
{
    return (vec)bits;
}

static inline words words_of(uint32_t value)
{
    return (words){0} + value;
}

static inline words words_if_above(words x, uint32_t limit, words above, words other)
{
    const words is_above = (words)((signed_words)x > (int32_t)limit);
    return (above & is_above) | (other & ~is_above);
}

#endif
