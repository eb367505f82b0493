/* The rules between keys. They are checked on the values that are known so far. */
#ifndef CZ_ZERO_CONFIG_RULES_H
#define CZ_ZERO_CONFIG_RULES_H

#include "zero/config/scheduler.h"

cz_dtype cz_config_weight_dtype(const cz_config *config);

/* Adds the contradictions that filling more keys cannot mend. */
void cz_config_check(const cz_config *config, cz_notes *faults);

/* Adds batch sizes that no number of ranks can reconcile. */
void cz_config_check_batch(const cz_config *config, cz_notes *faults);

/* Brings `config->warnings` up to date. */
void cz_config_review(cz_config *config);

#endif
