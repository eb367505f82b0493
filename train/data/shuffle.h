/* Shuffling without a table: any position of a permutation, in constant time and memory. */
#ifndef CZ_TRAIN_DATA_SHUFFLE_H
#define CZ_TRAIN_DATA_SHUFFLE_H

#include <stddef.h>
#include <stdint.h>

/* What is at `position` in the permutation of [0, count) that `key` picks. Checkpoints record
 * positions, so changing this function would change what a resumed run trains on. */
size_t cz_permute(uint64_t key, size_t count, size_t position);

#endif
