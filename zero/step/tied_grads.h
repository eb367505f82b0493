/* The gradients of a unit that several pipeline stages hold. Each pipeline stage adds all of them
 * in the same order, and so gets the same bits. */
#ifndef CZ_ZERO_STEP_TIED_GRADS_H
#define CZ_ZERO_STEP_TIED_GRADS_H

#include <czero/engine.h>

/* Collective, after cz_finish_accumulation(). It does nothing without a pipeline. */
cz_status cz_all_reduce_tied_grads(cz_engine *engine, cz_error *err);

#endif
