/* Hands the flags that have a config key to cz_config_fill_auto(), which has the rules. */
#ifndef CZ_TRAIN_ARGS_AUTO_CONFIG_H
#define CZ_TRAIN_ARGS_AUTO_CONFIG_H

#include <czero/config.h>

#include "train/args/options.h"

#define CZ_UNKNOWN_LENGTH SIZE_MAX

/* The config of --deepspeed, or else one in which the flags' defaults decide everything. */
cz_status cz_config_of_options(const cz_train_options *options, cz_config **out, cz_error *err);

/* With CZ_UNKNOWN_LENGTH, the keys that depend on `total_steps` stay open for a second call. */
cz_status cz_fill_from_options(cz_config *config, const cz_train_options *options, size_t n_ranks,
                               size_t total_steps, cz_error *err);

/* The steps that a flag such as --save_steps stands for: below 1, a fraction of the run. */
size_t cz_steps_of(double steps_or_fraction, size_t total_steps);

#endif
