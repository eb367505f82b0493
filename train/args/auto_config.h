/* Filling a config from the options. A flag that was given fills a key that is "auto" or omitted,
 * and must agree with a literal. A default fills "auto", and never contradicts. */
#ifndef CZ_TRAIN_ARGS_AUTO_CONFIG_H
#define CZ_TRAIN_ARGS_AUTO_CONFIG_H

#include "train/args/options.h"
#include "zero/config/config.h"

/* Fills all that does not depend on the length of the run. */
cz_status cz_fill_from_options(cz_config *config, const cz_train_options *options, size_t n_ranks,
                               cz_error *err);

/* Fills the rest, after the function above. */
cz_status cz_fill_run_length(cz_config *config, const cz_train_options *options, size_t total_steps,
                             cz_error *err);

/* Or else makes the rest up, so that the config resolves where no step will be taken. */
void cz_fill_stand_ins(cz_config *config);

/* The steps that a flag such as --save_steps stands for: below 1 it is a share, rounded up. */
size_t cz_steps_of(double steps_or_share, size_t total_steps);

#endif
