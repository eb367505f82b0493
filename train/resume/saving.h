/* A run's checkpoints. One that fails is reported, and only the last one fails the run. */
#ifndef CZ_TRAIN_RESUME_SAVING_H
#define CZ_TRAIN_RESUME_SAVING_H

#include "train/run.h"

/* Logs how the run saves, and warns if the disk cannot hold its tags. */
cz_status cz_run_describe_saving(const cz_run *run, cz_error *err);

/* Collective: begins a tag, after which `keep` of the run's tags stay, or with 0 all. A
 * save that fails is logged, and is no failure of this call or the next. */
cz_status cz_run_save(cz_run *run, size_t keep, cz_error *err);

/* Collective, between passes: moves a save in flight on, or with `wait` to its end. */
cz_status cz_run_poll_save(cz_run *run, bool wait, cz_error *err);

/* Collective: returns once a tag of the current step is committed, or with the reason why
 * none can be. A step that is saved already, or being saved, is not saved again. */
cz_status cz_run_save_and_wait(cz_run *run, cz_error *err);

/* Collective: waits for a save in flight, also if the loop has failed with `status`. */
cz_status cz_run_finish_saving(cz_run *run, cz_status status, cz_error *err);

/* Collective: whether a tag of the present step would replace one, or another run. */
cz_status cz_run_save_would_replace(cz_run *run, bool *replaces, cz_error *err);

/* Collective: fails if the last step's save has, and the model would replace anything. */
cz_status cz_run_check_last_save(const cz_run *run, cz_error *err);

/* `status`, which is that of writing the model, or else that of the last step's save. */
cz_status cz_run_judge_last_save(const cz_run *run, cz_status status, cz_error *err);

#endif
