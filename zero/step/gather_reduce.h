/* What a step and a save need of a pass. Both report into `engine->failure`. */
#ifndef CZ_ZERO_STEP_GATHER_REDUCE_H
#define CZ_ZERO_STEP_GATHER_REDUCE_H

#include "zero/step/negotiate.h"

/* Reduces the gradients that are left, and serves the others until all are at the meeting. */
cz_status cz_end_pass(cz_engine *engine, cz_barrier_id meeting);

/* Reduces the gradients that are left, even of units that are acquired. */
cz_status cz_reduce_rest(cz_engine *engine, cz_error *err);

/* Zeroes all of a whole span that this rank gave no gradient for, padding included. `slab` is the
 * span's `gradients` or its `sum`. */
cz_status cz_zero_gaps(cz_engine *engine, size_t flat, const cz_shard_buffer *slab);

/* Fails if this rank has given a gradient since the last step. `action` is a verb, such as "load".
 */
cz_status cz_check_between_steps(const cz_engine *engine, const char *action, cz_error *err);

#endif
