/* Each group's rate, decay, betas and eps: the config's, or else those that the caller has set. */
#ifndef CZ_ZERO_STEP_HYPERPARAMS_H
#define CZ_ZERO_STEP_HYPERPARAMS_H

#include <czero/engine.h>

/* Both arrays go by group. */
typedef struct cz_hyperparams {
    cz_update_numbers *overrides; /* The caller's, unless their `size` is 0. */
    cz_update_numbers *current;   /* Those of the step that is under way. */
} cz_hyperparams;

cz_status cz_hyperparams_init(cz_engine *engine, cz_error *err);
void cz_hyperparams_clear(cz_hyperparams *hyperparams);

cz_update_numbers cz_hyperparams_of(const cz_engine *engine, size_t group);

/* Whether two groups can be updated in one call of the kernel. */
bool cz_can_update_together(const cz_update_numbers *a, const cz_update_numbers *b);

/* Equal on ranks whose callers have set the same. */
uint64_t cz_hyperparams_hash(const cz_engine *engine);

#endif
