/* The weights that a run begins with: which model they are, and which of them are random. */
#ifndef CZ_TRAIN_SETUP_BASE_H
#define CZ_TRAIN_SETUP_BASE_H

#include "train/run.h"

/* Collective, once the weights are open: notes the model that a new run begins with, and
 * refuses to resume with another. */
cz_status cz_run_check_base(cz_run *run, cz_error *err);

/* Fails if random weights would be used, and never trained. */
cz_status cz_run_check_new_weights(const cz_run *run, cz_error *err);

#endif
