/* Before the first step: a run stops if it would cost an input, or a file that czero did not write.
 * The folder itself tells what is czero's, so this holds for runs of any version. */
#ifndef CZ_TRAIN_OUTPUT_GUARD_H
#define CZ_TRAIN_OUTPUT_GUARD_H

#include "train/run.h"

/* On rank 0, once the inputs and the arguments are resolved: fails if the run would replace or
 * remove an input, or a file that czero did not write. */
cz_status cz_run_guard_folder(cz_run *run, cz_error *err);

#endif
