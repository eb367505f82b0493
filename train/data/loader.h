/* What the readers of each kind of row share while a file is loaded. */
#ifndef CZ_TRAIN_DATA_LOADER_H
#define CZ_TRAIN_DATA_LOADER_H

#include "train/data/builder.h"
#include "train/data/columns.h"
#include "train/data/holdout.h"
#include "train/data/labels.h"

/* Rows that were skipped or changed for one reason, to be reported to the user. */
typedef struct cz_row_count {
    size_t n_rows;
    size_t n_tokens;
    size_t first_line;
} cz_row_count;

typedef struct cz_loader {
    const char *path;
    const cz_dataset_options *options;
    size_t block_tokens;
    cz_data_reader *reader;
    cJSON *classes; /* From cz_prepared_classes(), or NULL. */
    cz_holdout side;
    cz_columns columns;
    cz_labels labels;
    cz_dataset *dataset;
    cz_tokenizer *tokenizer; /* NULL until it is needed. */
    size_t n_file_rows;
    size_t n_tail_tokens; /* Too few for a block. */
    bool packs_whole_rows;
    bool shows_progress;
    bool has_lost_tools; /* The user has been told. */
    cz_row_count blank;
    cz_row_count unanswered;
    cz_row_count zero_weight;
    cz_row_count no_targets;
    cz_row_count cut;
    cz_row_count padded;
} cz_loader;

void cz_row_count_add(cz_row_count *count, size_t line, size_t n_tokens);

/* Counts the row as skipped, and returns true, unless it is one to predict. */
bool cz_loader_skips(const cz_loader *l, cz_row_count *count, size_t line);

/* How many more rows the dataset takes. */
size_t cz_loader_room(const cz_loader *l);

cz_status cz_loader_need_tokenizer(cz_loader *l, cz_error *err);

/* For ids that the tokenizer gave. */
cz_status cz_loader_check_ids(const cz_loader *l, const cz_token_list *tokens, cz_error *err);

/* The row's label or score, or NaN if it has none or the task needs none. */
cz_status cz_loader_read_answer(cz_loader *l, const cJSON *row, size_t line, double *answer,
                                cz_error *err);

/* Whether the row is skipped because that answer is missing. */
bool cz_loader_skips_unanswered(cz_loader *l, double answer, size_t line);

cz_status cz_loader_add(cz_loader *l, const cz_example *example, cz_error *err);

/* Adds a row of causal-lm, cut to a block, unless that leaves it nothing to predict. */
cz_status cz_loader_add_labelled(cz_loader *l, const cz_token_list *tokens,
                                 const cz_token_list *labels, size_t line, cz_error *err);

/* Shows nothing for a file that is read quickly. */
void cz_loader_show_progress(cz_loader *l, bool is_over);

#endif
