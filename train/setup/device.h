/* Choosing where a run computes, and setting aside the model's memory there. */
#ifndef CZ_TRAIN_SETUP_DEVICE_H
#define CZ_TRAIN_SETUP_DEVICE_H

#include "train/run.h"

/* Collective: opens a GPU if one is wanted and there, and makes the ops. */
cz_status cz_run_choose_device(cz_run *run, cz_error *err);

/* Collective: checks that the run fits, and sets aside all but the engine's memory. */
cz_status cz_run_prepare_model(cz_run *run, cz_error *err);

/* Makes room for the largest batches, with the tensors that are frozen now. */
cz_status cz_run_reserve_slots(cz_run *run, cz_error *err);
cz_workload cz_run_workload(const cz_run *run);

#endif
