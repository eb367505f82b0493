/* Which evaluation is the best, and for --load_best_model_at_end, bringing its weights back. */
#ifndef CZ_TRAIN_LOOP_BEST_H
#define CZ_TRAIN_LOOP_BEST_H

#include "train/run.h"

/* Checks the metric against the task, and what a resumed run has kept. */
cz_status cz_run_prepare_best(cz_run *run, cz_error *err);

/* Collective, after an evaluation. If it is the best so far, its step needs a tag. */
cz_status cz_run_update_best(cz_run *run, bool *is_best, cz_error *err);

/* Collective, once all is saved: brings the best weights back, and evaluates them. */
cz_status cz_run_load_best(cz_run *run, cz_error *err);

#endif
