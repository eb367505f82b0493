/* Parquet, Arrow and the hub's data sets as files of JSON Lines, with the same columns. Python
 * writes each once, whichever processes ask for it, and keeps it under a hash of its source. */
#ifndef CZ_TRAIN_PREPARE_ROWS_H
#define CZ_TRAIN_PREPARE_ROWS_H

#include "core/json.h"
#include "train/log.h"

/* Both leave the path of the result in `*out`, to be freed by the caller. */

cz_status cz_prepare_file(const char *path, const cz_log *log, char **out, cz_error *err);

typedef struct cz_hub_split {
    const char *name;       /* A hub id or a folder. */
    const char *config;     /* May be NULL, */
    const char *revision;   /* and so may this. */
    const char *choices[2]; /* The first that the data set has is taken. The second may be NULL. */
    const char *flag;       /* What chooses another. */
    bool follows;           /* Another rank has just asked the hub for the revision's commit. */
} cz_hub_split;

cz_status cz_prepare_split(const cz_hub_split *split, const cz_log *log, char **out, cz_error *err);

/* For either result: an object with the list of names of each column that `datasets` calls a
 * ClassLabel, and in which the rows have numbers. The caller deletes it. */
cz_status cz_prepared_classes(const char *rows_path, cJSON **out, cz_error *err);

#endif
