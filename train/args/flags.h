/* The command line of zero_train: the flags of flags.def, and those of the Trainer's that czero
 * ignores or refuses. */
#ifndef CZ_TRAIN_ARGS_FLAGS_H
#define CZ_TRAIN_ARGS_FLAGS_H

#include "core/flag.h"
#include "train/args/options.h"

/* Its flags fill a cz_train_options, which may be the first member of a larger struct. */
extern const cz_command cz_train_command;

/* Parse a command line into these, and then call cz_train_options_settle(). */
cz_train_options cz_train_options_default(void);

#endif
