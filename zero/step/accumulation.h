/* The end of gradient accumulation: from what each rank holds to the sum over all ranks. */
#ifndef CZ_ZERO_STEP_ACCUMULATION_H
#define CZ_ZERO_STEP_ACCUMULATION_H

#include "zero/step/negotiate.h"

/* Collective. Ends the pass, and makes the step's `used` and `is_unreduced` say what holds on any
 * rank. Fails if the ranks' hyperparameters differ at the barrier of a step. */
cz_status cz_end_accumulation(cz_engine *engine, cz_barrier_id barrier, cz_error *err);

/* Collective, after that. Leaves the sum wherever this rank updates, ready for the compute stream.
 * A unit that is tied across pipeline stages is summed only within each: see tied_grads.h. */
cz_status cz_finish_accumulation(cz_engine *engine, cz_error *err);

/* Marks the accumulated gradients as empty, for the next step. */
void cz_reset_accumulation(cz_engine *engine);

#endif
