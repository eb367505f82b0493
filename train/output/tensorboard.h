/* An event file for TensorBoard, with the scalars of a run's logs. */
#ifndef CZ_TRAIN_OUTPUT_TENSORBOARD_H
#define CZ_TRAIN_OUTPUT_TENSORBOARD_H

#include "core/files.h"

/* Starts a new file in `dir`, which is made if missing. It has TensorBoard hide what earlier files
 * there say from `first_step` on. Close `*out` also after a failure. */
cz_status cz_board_open(const char *dir, uint64_t first_step, cz_file **out, cz_error *err);

/* Adds the numbers of a log's JSON line, at its "step", under the Trainer's tags, such as
 * "train/loss" and "eval/accuracy". It does nothing without a file. */
cz_status cz_board_add(cz_file *file, const char *section, const char *line, cz_error *err);

cz_status cz_board_close(cz_file *file, cz_error *err); /* Accepts NULL. */

#endif
