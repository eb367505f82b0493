/* Taking a run from one frozen set to the next. */
#ifndef CZ_TRAIN_LOOP_FREEZE_SCHEDULE_H
#define CZ_TRAIN_LOOP_FREEZE_SCHEDULE_H

#include "train/run.h"

/* Collective: changes the frozen set if the next step is due another. */
cz_status cz_run_follow_freezing(cz_run *run, cz_error *err);

/* Warns of a change that the run will not reach. */
void cz_run_check_phases(const cz_run *run);

#endif
