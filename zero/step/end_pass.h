/* The end of a pass, with which a step, a save and the other collective calls begin. */
#ifndef CZ_ZERO_STEP_END_PASS_H
#define CZ_ZERO_STEP_END_PASS_H

#include "zero/step/negotiate.h"

/* Reduces the gradients that are left, and waits at the barrier. It reports into
 * `engine->failure.error`. */
cz_status cz_end_pass(cz_engine *engine, cz_barrier_id barrier);

#endif
