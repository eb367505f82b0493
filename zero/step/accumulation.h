/* The end of gradient accumulation: from what each rank holds to the sum over all ranks. */
#ifndef CZ_ZERO_STEP_ACCUMULATION_H
#define CZ_ZERO_STEP_ACCUMULATION_H

#include "zero/step/negotiate.h"

/* Collective, once all ranks have ended their pass and agree on which tensors were used. Leaves the
 * sum wherever this rank updates, ready for the compute stream. A unit that is tied across pipeline
 * stages is summed only within each: see tied_grads.h. */
cz_status cz_finish_accumulation(cz_engine *engine, cz_barrier_id barrier, cz_error *err);

/* Marks the accumulated gradients as empty, for the next step. */
void cz_reset_accumulation(cz_engine *engine);

#endif
