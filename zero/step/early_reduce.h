/* Stages 0 and 1, where each rank accumulates whole gradients by itself, and the ranks sum them
 * once a step. In the last backward pass a unit is summed as soon as all ranks ask for it, which
 * hides the collective behind the next unit's work. Once the ranks ask for different things, the
 * rest waits for the step.
 *
 * The sum takes the place of a rank's own terms. If another gradient comes after all, the rank
 * keeps its shard of the sum and zeros the rest, so that summing again counts each term once. */
#ifndef CZ_ZERO_STEP_EARLY_REDUCE_H
#define CZ_ZERO_STEP_EARLY_REDUCE_H

#include <czero/engine.h>

/* Whether this rank should ask for units to be summed now. */
bool cz_reduces_early(const cz_engine *engine);

/* Collective over the data-parallel group. Sums what the ranks have accumulated so far. */
cz_status cz_reduce_accumulated(cz_engine *engine, size_t flat, cz_error *err);

/* Makes an accumulated gradient that may have been summed fit for this rank to add to. */
cz_status cz_reopen_accumulated(cz_engine *engine, size_t flat, cz_error *err);

#endif
