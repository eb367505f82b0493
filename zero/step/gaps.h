/* The parts of a gradient buffer that the caller has not written. */
#ifndef CZ_ZERO_STEP_GAPS_H
#define CZ_ZERO_STEP_GAPS_H

#include <czero/engine.h>

#include "zero/engine/shard_buffer.h"

/* Zeros them, padding included. `buffer` is the flat parameter's `gradients`, or its `accumulated`
 * where that is whole. */
cz_status cz_zero_gaps(cz_engine *engine, size_t flat, const cz_shard_buffer *buffer,
                       cz_error *err);

#endif
