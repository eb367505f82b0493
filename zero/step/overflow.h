/* What a step has to tell: where a gradient was not finite, and which tensors are never used. */
#ifndef CZ_ZERO_STEP_OVERFLOW_H
#define CZ_ZERO_STEP_OVERFLOW_H

#include "zero/engine/engine.h"

/* The first tensors that a rank found not finite; SIZE_MAX for none. */
typedef struct cz_culprit {
    size_t given;  /* Among its own gradients. */
    size_t summed; /* In its share of the sum. */
} cz_culprit;

cz_status cz_watch_open(cz_engine *engine, cz_error *err);

/* Looks at this rank's part of a span's gradients, or of its whole sum, before ranks add theirs up.
 * It waits for nothing. */
cz_status cz_watch(cz_engine *engine, size_t flat, const cz_shard_buffer *slab, cz_error *err);

/* These two leave a text in `engine->notice`. */

/* Collective, once the norm has turned out not finite. */
cz_status cz_explain_overflow(cz_engine *engine, cz_error *err);
/* After an update. The text is empty if there is nothing new. */
void cz_name_unused(cz_engine *engine);

#endif
