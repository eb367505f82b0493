/* From each rank's gradients to their sum over the ranks. These are collective. */
#ifndef CZ_ZERO_STEP_GRADIENT_SUM_H
#define CZ_ZERO_STEP_GRADIENT_SUM_H

#include "zero/step/negotiate.h"

/* Once all ranks have ended their pass and agree on `used`: leaves the sum wherever this rank
 * updates, ready for the compute stream. Shared units are summed only within a stage. */
cz_status cz_finish_sums(cz_engine *engine, cz_barrier_id meeting, cz_error *err);

#endif
