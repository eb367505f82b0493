/* A micro-batch's gradients: where the caller writes them, and how a reduce adds them to the step's
 * accumulated gradient. Where that is sharded, a reduce asks the other ranks for a reduce-scatter
 * (reduce_scatter.h). Otherwise each rank accumulates by itself (early_reduce.h). */
#ifndef CZ_ZERO_STEP_GRADIENTS_H
#define CZ_ZERO_STEP_GRADIENTS_H

#include <czero/engine.h>

/* Reduces the gradients that are left, even of units that are acquired. */
cz_status cz_reduce_rest(cz_engine *engine, cz_error *err);

#endif
