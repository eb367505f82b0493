/* Taking the output folder: it is this run's alone, and the same one on all hosts. */
#ifndef CZ_TRAIN_OUTPUT_FOLDER_H
#define CZ_TRAIN_OUTPUT_FOLDER_H

#include "train/run.h"

/* Collective: makes and locks the output folder, and checks that all ranks share it. */
cz_status cz_run_take_folder(cz_run *run, cz_error *err);

/* Draws the run so far into it, if the run has committed anything. A failure is only a warning. */
void cz_run_draw_picture(cz_run *run);

/* Unlocks it. Folders that the run made and left empty are removed. */
void cz_run_leave_folder(cz_run *run);

#endif
