/* The caller's access to weights: prefetch, acquire, release. Where weights are sharded, a prefetch
 * or an acquire asks the other ranks for an all-gather (all_gather.h). */
#ifndef CZ_ZERO_STEP_WEIGHTS_H
#define CZ_ZERO_STEP_WEIGHTS_H

#include "zero/step/negotiate.h"

/* At the end of a pass: frees the gathered weights, but for the retained ones that the call at this
 * barrier cannot change. A save frees them all. */
cz_status cz_drop_gathered(cz_engine *engine, cz_barrier_id barrier, cz_error *err);

/* Right after the barrier that ends a pass: if the ranks have retained different units, all drop
 * theirs. Else they would fall out of step in the next pass, and reduce each unit twice. */
cz_status cz_align_gathered(cz_engine *engine, cz_error *err);

#endif
