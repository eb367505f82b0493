/* A language model's examples as JSON Lines, which zero_train reads as rows already tokenized. */
#ifndef CZ_TRAIN_OUTPUT_TOKEN_ROWS_H
#define CZ_TRAIN_OUTPUT_TOKEN_ROWS_H

#include "train/data/dataset.h"

/* For causal-lm. Replaces the file atomically. */
cz_status cz_write_token_rows(const cz_dataset *dataset, const char *path, cz_error *err);

#endif
