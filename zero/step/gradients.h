/* A micro-batch's gradients: where the caller writes them, and how a reduce adds them to the step's
 * accumulated gradient. Where that is sharded, a reduce asks the other ranks for a reduce-scatter
 * (reduce_scatter.h). Otherwise each rank accumulates by itself until the step. */
#ifndef CZ_ZERO_STEP_GRADIENTS_H
#define CZ_ZERO_STEP_GRADIENTS_H

#include <czero/engine.h>

#include "zero/engine/shard_buffer.h"

/* Reduces the gradients that are left, even of units that are acquired. */
cz_status cz_reduce_rest(cz_engine *engine, cz_error *err);

/* Zeroes all of a whole flat parameter that this rank gave no gradient for, padding included.
 * `buffer` is its `gradients` or its `accumulated`. It reports into `engine->failure.error`. */
cz_status cz_zero_gaps(cz_engine *engine, size_t flat, const cz_shard_buffer *buffer);

#endif
