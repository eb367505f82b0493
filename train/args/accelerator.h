/* The Trainer's --accelerator_config. */
#ifndef CZ_TRAIN_ARGS_ACCELERATOR_H
#define CZ_TRAIN_ARGS_ACCELERATOR_H

#include "train/args/options.h"
#include "zero/config/notes.h"

/* Reads the option, if it is given: a JSON object, or a file that holds one. Sets the options that
 * its keys stand for, and notes each key that asks for what czero does not do. */
void cz_accelerator_settle(cz_train_options *options, cz_notes *faults);

#endif
