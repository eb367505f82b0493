/* How far a run has come, in its data and in its schedule. */
#ifndef CZ_TRAIN_LOOP_PROGRESS_H
#define CZ_TRAIN_LOOP_PROGRESS_H

#include "train/run.h"

/* Resolves the run's length, and finds how much of it a resumed run has done. */
cz_status cz_run_find_progress(cz_run *run, cz_error *err);

/* The steps done, as the run's length, schedule and --freeze_at count them. */
size_t cz_run_counted_steps(const cz_run *run);

/* The rows of the next step. An epoch's last step takes those that are left. */
cz_row_range cz_run_next_rows(const cz_run *run);

/* Moves past the rows of a step, in the data and in the schedule. */
void cz_run_advance(cz_run *run, cz_row_range rows, bool has_updated);

#endif
