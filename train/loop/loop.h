/* The training loop: each step, and the logging, evaluation and saving that follow it. */
#ifndef CZ_TRAIN_LOOP_LOOP_H
#define CZ_TRAIN_LOOP_LOOP_H

#include "train/run.h"

/* Collective: takes the steps that are left, or only evaluates. It answers signals,
 * and leaves one that stops it in the result. */
cz_status cz_run_loop(cz_run *run, cz_error *err);

#endif
