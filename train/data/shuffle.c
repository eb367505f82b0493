#include "train/data/shuffle.h"

#include <assert.h>

#include "core/numbers.h"

/* With fewer of either, the orders of a handful of rows are not equally likely. */
#define MIN_HALF_BITS 3
#define N_ROUNDS 12

/* A Feistel network: a permutation of the numbers that have twice `half_bits` bits. */
static uint64_t feistel(uint64_t key, unsigned half_bits, uint64_t value)
{
    const uint64_t mask = ((uint64_t)1 << half_bits) - 1;
    uint64_t left = value >> half_bits;
    uint64_t right = value & mask;
    for (uint64_t round = 0; round < N_ROUNDS; round++) {
        const uint64_t mixed = left ^ (cz_mix(key, right * N_ROUNDS + round) & mask);
        left = right;
        right = mixed;
    }
    return left << half_bits | right;
}

size_t cz_permute(uint64_t key, size_t count, size_t position)
{
    assert(position < count);
    unsigned half_bits = MIN_HALF_BITS;
    while (half_bits < 32 && (count - 1) >> (2 * half_bits) != 0)
        half_bits++;
    /* Following a cycle until it is back in range leaves a permutation of the range. */
    do {
        position = feistel(key, half_bits, position);
    } while (position >= count);
    return position;
}
