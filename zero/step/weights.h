/* The caller's access to weights: prefetch, acquire, release. Where weights are sharded, a prefetch
 * or an acquire asks the other ranks for an all-gather (all_gather.h). */
#ifndef CZ_ZERO_STEP_WEIGHTS_H
#define CZ_ZERO_STEP_WEIGHTS_H

#include <czero/engine.h>

/* Frees the gathered weights of all units that are not acquired. */
cz_status cz_drop_prefetched(cz_engine *engine, cz_error *err);

#endif
