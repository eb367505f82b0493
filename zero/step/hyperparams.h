/* Each group's rate, decay, betas and eps: the config's, or else those that the caller has set. */
#ifndef CZ_ZERO_STEP_HYPERPARAMS_H
#define CZ_ZERO_STEP_HYPERPARAMS_H

#include "zero/engine/engine.h"

cz_update_numbers cz_hyperparams_of(const cz_engine *engine, size_t group);

/* Whether two groups can be updated in one pass of the kernel. */
bool cz_share_a_pass(const cz_update_numbers *a, const cz_update_numbers *b);

/* Equal on ranks whose callers have set the same. */
uint64_t cz_hyperparams_hash(const cz_engine *engine);

#endif
