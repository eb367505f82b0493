/* The labels of a classifier. A label gets an index when it is first met, and its number once the
 * whole file is known. */
#ifndef CZ_TRAIN_DATA_LABELS_H
#define CZ_TRAIN_DATA_LABELS_H

#include "core/name_map.h"
#include "train/data/dataset.h"
#include "train/data/formats/reader.h"
#include "train/data/label_names.h"

/* Start it with the first two fields, and the rest zeroed. */
typedef struct cz_labels {
    const char *path;
    const cz_dataset_options *options;
    struct cz_label_seen *seen; /* By index. */
    size_t count;
    size_t capacity;
    cz_name_map indices;
    cz_given_labels given; /* Those of the options, once they are needed. */
    cz_names classes;      /* The data set's own names for its numbers, if it has any. */
    bool goes_by_classes;  /* Those names find the given labels, and not the numbers. */
} cz_labels;

/* Call it before the first label, with a list of strings, or NULL. */
cz_status cz_labels_name_classes(cz_labels *labels, const cJSON *names, cz_error *err);

/* Gives the index of the label in `value`, or NaN if that is NULL or holds none. */
cz_status cz_labels_read(cz_labels *labels, const cz_data_reader *reader, const cJSON *value,
                         size_t line, double *index, cz_error *err);

/* Numbers the labels, gives them to the dataset, and says which they are. */
cz_status cz_labels_finish(cz_labels *labels, cz_dataset *dataset, cz_error *err);
void cz_labels_clear(cz_labels *labels);

/* Whether there are too many for the rows to be examples of them. */
static inline bool cz_labels_are_sparse(const cz_labels *labels, size_t n_rows)
{
    return labels->count > 20 && labels->count > n_rows / 2;
}

#endif
