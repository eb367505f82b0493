/* What a run takes over from the Hugging Face Trainer's run that it continues: its length, and its
 * arguments, as the defaults of the flags that are not given. Our checkpoints keep them too. */
#ifndef CZ_TRAIN_RESUME_RESUMED_ARGS_H
#define CZ_TRAIN_RESUME_RESUMED_ARGS_H

#include "core/json.h"
#include "train/args/resolved_args.h"
#include "train/log.h"

/* Appends the resumed arguments as a JSON object. `dir` is the Trainer's checkpoint folder, and
 * `state` its trainer_state.json. */
cz_status cz_resumed_args_from_trainer(const char *dir, const cJSON *state, cz_string *json,
                                       cz_error *err);

/* How many micro-batches the Trainer's `n_ranks` ranks took at a time, and how many times they did
 * so in a step. `*n_accumulated` is 0 if that is unknown. */
cz_status cz_resumed_args_batch(const char *json, size_t n_ranks, size_t *n_batches,
                                size_t *n_accumulated, cz_error *err);

/* Changes the options that were not given, and logs which. */
cz_status cz_resumed_args_apply(const char *json, cz_train_options *options, const cz_log *log,
                                cz_error *err);

/* Makes the kind of optimizer state in a checkpoint's config, which may be NULL, the default. */
void cz_resumed_args_keep_state(const cJSON *config, cz_train_options *options);

/* Fails if the Trainer's run had its schedule in a DeepSpeed config, and this run has neither such
 * a config nor --lr_scheduler_type. */
cz_status cz_resumed_args_check(const char *json, const cz_resolved_args *resolved, cz_error *err);

#endif
