/* ZeRO's all-gather: from each rank's shard to a whole flat parameter. The calls are collective
 * over the data-parallel group, and queue their work on the stream `comm`. */
#ifndef CZ_ZERO_STEP_ALL_GATHER_H
#define CZ_ZERO_STEP_ALL_GATHER_H

#include <czero/engine.h>

/* Stage 3: gathers a unit's weights into its `gathered` buffer on the ranks where it is `wanted`.
 * The other ranks only send their shards. Shards on a disk must have been swapped in. */
cz_status cz_all_gather_unit(cz_engine *engine, size_t unit, bool wanted, cz_error *err);

/* Stages 0 to 2: completes weights of which each rank has updated or loaded only its shard. The
 * unit's next acquire waits for them. */
cz_status cz_all_gather_weights(cz_engine *engine, size_t flat, cz_error *err);

#endif
