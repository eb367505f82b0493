/* What a run takes over from the Hugging Face Trainer's run that it continues: its length, and its
 * arguments, as the defaults of the flags that are not given. Checkpoints hand this on. */
#ifndef CZ_TRAIN_RESUME_RESUMED_ARGS_H
#define CZ_TRAIN_RESUME_RESUMED_ARGS_H

#include "core/json.h"
#include "train/args/resolved_args.h"
#include "train/log.h"

/* Appends a heritage, as a JSON object, from the Trainer's folder and its trainer_state.json. */
cz_status cz_resumed_args_from_trainer(const char *dir, const cJSON *state, cz_string *json,
                                       cz_error *err);

/* The batches that the Trainer's `n_ranks` took at a time, and how often in a step: 0 if unknown.
 */
cz_status cz_resumed_args_batch(const char *json, size_t n_ranks, size_t *n_batches,
                                size_t *n_accumulated, cz_error *err);

/* Changes the options that were not given, and logs which. */
cz_status cz_resumed_args_apply(const char *json, cz_train_options *options, const cz_log *log,
                                cz_error *err);

/* Fails if the run's schedule was in its DeepSpeed config, and the recipe has dropped it unasked.
 */
cz_status cz_resumed_args_check(const char *json, const cz_resolved_args *resolved, cz_error *err);

#endif
