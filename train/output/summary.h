/* What a run says about itself before its first step. */
#ifndef CZ_TRAIN_OUTPUT_SUMMARY_H
#define CZ_TRAIN_OUTPUT_SUMMARY_H

#include "train/run.h"

/* Logs what trains, what is frozen, the bytes a rank, and the threads and kernels. */
cz_status cz_run_summarize(const cz_run *run, cz_error *err);

#endif
