/* The end of a pass, with which a step, a save and the other collective calls begin. */
#ifndef CZ_ZERO_STEP_END_PASS_H
#define CZ_ZERO_STEP_END_PASS_H

#include "zero/step/negotiate.h"

/* These report into `engine->failure.error`. */

/* Reduces the gradients that are left, and does all else that comes before the barrier. */
cz_status cz_close_pass(cz_engine *engine, cz_barrier_id barrier);
/* That, and the barrier. */
cz_status cz_end_pass(cz_engine *engine, cz_barrier_id barrier);

#endif
