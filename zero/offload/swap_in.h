/* Weights that lie on the disk are read into staging memory, a unit at a time, and all-gathered
 * from there. */
#ifndef CZ_ZERO_OFFLOAD_SWAP_IN_H
#define CZ_ZERO_OFFLOAD_SWAP_IN_H

#include <czero/engine.h>

/* Reads this rank's shards of a unit, in place of the last one's. */
cz_status cz_swap_in(cz_engine *engine, size_t unit, cz_error *err);

/* Where a flat parameter of that unit then is. */
void *cz_swapped_shard(const cz_engine *engine, size_t flat);

#endif
