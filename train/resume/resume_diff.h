/* What a resumed run does otherwise than the run that saved. Today's flags win, so say which. */
#ifndef CZ_TRAIN_RESUME_RESUME_DIFF_H
#define CZ_TRAIN_RESUME_RESUME_DIFF_H

#include "train/run.h"

/* Fills the empty `json` with what a checkpoint keeps of the flags, beside the config. */
cz_status cz_run_record_choices(const cz_run *run, cz_string *json, cz_error *err);

/* Whether a resumed run has another length or precision, and so is not just a retry. */
bool cz_run_asks_anew(const cz_run *run);

/* Logs how a resumed run differs from the saved one. Another model is refused, and so
 * is a change for which no step is left. */
cz_status cz_run_report_changes(const cz_run *run, cz_error *err);

/* Logs only the changed flags that decide the rows, for a run that is refused for its rows. */
void cz_run_report_row_changes(const cz_run *run);

/* How many micro-batches the resumed run took together. 0 if it had no such choice to make, if its
 * batches were others, or if there is no such run. */
size_t cz_run_resumed_n_merged(const cz_run *run);

#endif
