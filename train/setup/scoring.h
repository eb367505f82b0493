/* A run that only evaluates or predicts. The results in a folder describe that folder's model. */
#ifndef CZ_TRAIN_SETUP_SCORING_H
#define CZ_TRAIN_SETUP_SCORING_H

#include "train/run.h"

/* Opens a checkpoint for a run that does not train. A run's folder stands for the step
 * of its model, which may be the best one. */
cz_status cz_open_scored_tag(const char *dir, const cz_ckpt_options *options, cz_ckpt **out,
                             cz_error *err);

/* On rank 0 of such a run, once the weights are open: fails if the output folder holds
 * another model. */
cz_status cz_run_check_scored(cz_run *run, cz_error *err);

#endif
