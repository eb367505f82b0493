/* Building a dataset row by row. */
#ifndef CZ_TRAIN_DATA_BUILDER_H
#define CZ_TRAIN_DATA_BUILDER_H

#include "train/data/dataset.h"

/* Of the options, it keeps the use, the vocabulary's size and where to spill. */
cz_status cz_dataset_create(cz_train_task task, const cz_dataset_options *options, cz_dataset **out,
                            cz_error *err);

/* Call it before the first row of masked-lm that has no labels. Further calls do nothing. */
cz_status cz_dataset_use_masks(cz_dataset *dataset, const cz_tokenizer *tokenizer,
                               const cz_dataset_options *options, cz_error *err);

typedef struct cz_example {
    const int32_t *tokens; /* At least one, all within the vocabulary. */
    size_t n_tokens;
    /* Optional, and not shifted: ids or CZ_NO_TARGET. Without them the tokens are the labels. */
    const int32_t *labels;
    const int32_t *types; /* Optional. */
    size_t n_first;       /* Of sentence-similarity: the first text's tokens. Neither is empty. */
    double answer;        /* Unless the targets are tokens: a score, a label's index, or NaN. */
} cz_example;

cz_status cz_dataset_add_row(cz_dataset *dataset, const cz_example *example, cz_error *err);

void cz_dataset_set_stop(cz_dataset *dataset, int32_t id);

/* Takes over the names, and `numbers`, which gives the label's number for each index. */
void cz_dataset_set_labels(cz_dataset *dataset, cz_names names, size_t *numbers, size_t n_indices);

/* Call it after the last row, and before cz_dataset_count() or cz_dataset_fill(). */
cz_status cz_dataset_seal(cz_dataset *dataset, const cz_log *log, const char *path, cz_error *err);

/* Fits the rows of a sealed dataset into blocks, which take their place in its order and counts.
 * Its targets must be tokens, and no row longer than a block. */
cz_status cz_dataset_pack(cz_dataset *dataset, size_t block_tokens, cz_error *err);

#endif
