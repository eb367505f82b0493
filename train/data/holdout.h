/* Reading one side of a file whose first rows, or lines of plain text, are held out to evaluate. */
#ifndef CZ_TRAIN_DATA_HOLDOUT_H
#define CZ_TRAIN_DATA_HOLDOUT_H

#include "train/data/dataset.h"
#include "train/data/formats/reader.h"

/* What is left to pass over, and then to take: rows, or lines of plain text. */
typedef struct cz_holdout {
    size_t n_to_skip;
    size_t n_to_take;
} cz_holdout;

/* Takes the whole file if nothing is held out. Otherwise it reads the file once, to count. */
cz_status cz_holdout_find(const char *path, const cz_dataset_options *options, cz_holdout *out,
                          cz_error *err);

/* Counts a row that the caller has read itself, and says whether it is on that side. */
bool cz_holdout_takes_row(cz_holdout *side);

/* As cz_data_read_row() and cz_data_read_text(), within that side. */
cz_status cz_holdout_read_row(cz_holdout *side, cz_data_reader *reader, cJSON **row, size_t *line,
                              cz_error *err);
cz_status cz_holdout_read_text(cz_holdout *side, cz_data_reader *reader, cz_string *text,
                               cz_error *err);

#endif
