/* The overflow check. Gradients have overflowed if their norm is not finite. The step is then
 * skipped, the loss scale falls, and the user is told which gradient it was. */
#ifndef CZ_ZERO_STEP_OVERFLOW_H
#define CZ_ZERO_STEP_OVERFLOW_H

#include <czero/engine.h>

#include "zero/engine/shard_buffer.h"

typedef struct cz_overflow {
    /* With several ranks, a bool a tensor, on the device: this rank gave a non-finite gradient. */
    cz_buffer flags;
    bool *host_flags;            /* Their copy. */
    struct cz_culprit *culprits; /* By rank. */
    size_t n_hopeless_steps;     /* Overflows in a row that no lower loss scale could mend. */
} cz_overflow;

/* These two are for its host memory. The engine frees `flags` with its other device memory. */
cz_status cz_overflow_init(cz_engine *engine, cz_error *err);
void cz_overflow_clear(cz_overflow *overflow);
cz_status cz_overflow_flags_alloc(cz_engine *engine, cz_error *err);

/* Flags the tensors that are not finite in a flat parameter's `gradients` or `accumulated`, before
 * they are summed over the ranks. It waits for nothing. */
cz_status cz_flag_overflow(cz_engine *engine, size_t flat, const cz_shard_buffer *buffer,
                           cz_error *err);

/* Collective, after cz_grad_norm(). Decides whether the step skips its update. If the norm is not
 * finite, the step's notice says why. */
cz_status cz_check_overflow(cz_engine *engine, double grad_norm, bool *skips, cz_error *err);

/* After every step that had gradients. */
void cz_adapt_loss_scale(cz_engine *engine, bool skipped);

/* Fails with CZ_ERR_NUMERIC once too many steps in a row have overflowed beyond the loss scale's
 * help. */
cz_status cz_check_hopeless_overflow(const cz_engine *engine, cz_error *err);

#endif
