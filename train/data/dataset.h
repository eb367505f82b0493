/* A data file as examples for a task, and batches of them. Here a row is one example, which for
 * sentence-similarity is two rows of a batch. Where whole rows are packed, it is a block of them,
 * and each remains a row of its own in a batch. */
#ifndef CZ_TRAIN_DATA_DATASET_H
#define CZ_TRAIN_DATA_DATASET_H

#include "core/folders.h"
#include "train/batch.h"
#include "train/log.h"
#include "train/task.h"
#include "train/tokenizer/tokenizer.h"

typedef struct cz_dataset cz_dataset;

typedef enum cz_data_use {
    CZ_DATA_TO_TRAIN,
    CZ_DATA_TO_EVALUATE,
    CZ_DATA_TO_PREDICT, /* Rows need no label or score, and none is skipped. */
} cz_data_use;

/* A flag whose default depends on the rows. */
typedef enum cz_wish {
    CZ_UNSAID,
    CZ_WANTED,
    CZ_UNWANTED,
} cz_wish;

typedef struct cz_dataset_options {
    cz_data_use use;
    /* If not NULL, this file is read, and the path only names the data in messages. */
    const char *converted_path;
    cz_train_task task; /* If undecided, the columns and `for_encoder` decide. */
    bool for_encoder;
    size_t n_types; /* The model's. */
    /* The labels by number, or NULL. Unless `labels_are_fixed`, they are the model's own, and count
     * only if they hold all of the file's, or the file's are numbers below their count. */
    const cz_names *labels;
    bool labels_are_fixed;
    size_t vocab_size;        /* The model's. */
    size_t max_positions;     /* The longest row that the model takes. */
    size_t max_seq_length;    /* --max_seq_length; 0 if it was not given. */
    bool packing;             /* --packing. Unless it is given, it is only for rows of text. */
    bool packing_is_given;    /* Then a file to train on that cannot follow it is an error. */
    const char *text_column;  /* --dataset_text_field; NULL to look for the usual names. */
    const char *text_columns; /* --text_columns: one name, or two with a comma; or NULL. */
    const char *label_column; /* --label_column, for the label or the score; or NULL. */
    double score_max;         /* --score_max, by which scores are divided; 0 if it was not given. */
    const char *prompt_column; /* --prompt_column: one name, or two with a comma; or NULL. */
    const char *completion_column;
    const char *chat_template; /* Jinja that replaces the tokenizer's, or NULL. */
    cz_wish apply_chat_template;
    cz_wish assistant_only_loss; /* These two hold unless they are unwanted. */
    cz_wish completion_only_loss;
    double mlm_probability;
    double held_out_percent; /* Of the file: its start is only to evaluate, the rest to train. */
    size_t max_rows;         /* --max_train_samples and the like: only the first ones. 0: all. */
    /* Where unnamed files keep the rows of a large dataset. NULL: $TMPDIR, or else /var/tmp. */
    const char *spill_dir;
    size_t spill_nbytes; /* Tokens, or an index of rows, larger than this go there. 0: 32 MiB. */
    /* Called only where a tokenizer is needed. The tokenizer stays the caller's, who may
     * close it once the dataset is loaded. */
    cz_status (*get_tokenizer)(void *context, cz_tokenizer **out, cz_error *err);
    void *context;
    const cz_log *log; /* Gets what was read, cut and dropped, and the first row. */
} cz_dataset_options;

static inline const char *cz_file_to_read(const char *path, const cz_dataset_options *options)
{
    return options->converted_path ? options->converted_path : path;
}

/* The length of the blocks into which text is cut. It goes by the two limits alone. */
cz_status cz_dataset_block_tokens(const cz_dataset_options *options, size_t *out, cz_error *err);

/* The task that cz_dataset_load() would take the file for. It looks at 1,000 rows at most. */
cz_status cz_dataset_find_task(const char *path, const cz_dataset_options *options,
                               cz_train_task *out, cz_error *err);

/* Reads and checks the whole file. A dataset has at least one row and one target. */
cz_status cz_dataset_load(const char *path, const cz_dataset_options *options, cz_dataset **out,
                          cz_error *err);
void cz_dataset_free(cz_dataset *dataset); /* Accepts NULL. */

typedef struct cz_dataset_info {
    cz_train_task task;
    cz_names labels;  /* Of classification, by number. */
    bool has_answers; /* Every row has its label or score, or the targets are tokens. */
    bool has_blocks;  /* Whole rows are packed. */
    size_t n_rows;
    size_t n_tokens;
    size_t n_targets;      /* Masks change with the epoch: these are epoch 0's, with seed 0. */
    size_t max_row_tokens; /* The longest row's of a batch, or the fullest block's. */
    uint64_t fingerprint;  /* Of all that batches are made from, in file order. */
    int32_t stop_id; /* The token that ends each answer of a chat or prompt, or CZ_NO_TOKEN. */
} cz_dataset_info;

const cz_dataset_info *cz_dataset_describe(const cz_dataset *dataset);

/* One pass over the rows. Their order is a function of these fields and the number of rows. */
typedef struct cz_epoch {
    uint64_t seed;
    uint64_t index;
    bool shuffle; /* Otherwise the order is the file's. */
} cz_epoch;

/* The rows at positions [begin, end) of an epoch's order. Positions past the last row hold none. */
typedef struct cz_row_range {
    cz_epoch epoch;
    size_t begin;
    size_t end;
} cz_row_range;

typedef struct cz_row_totals {
    size_t n_rows;
    size_t n_tokens;
    size_t n_targets;
} cz_row_totals;

/* What cz_dataset_fill() would give. It reads no tokens, unless masks are drawn. */
cz_row_totals cz_dataset_count(const cz_dataset *dataset, cz_row_range range);

/* Makes a batch with room for `max_rows` rows of a batch, not examples, or for as many blocks.
 * Clear it also after a failure. */
cz_status cz_batch_init(cz_batch *batch, size_t max_rows, size_t max_row_tokens, cz_error *err);
void cz_batch_clear(cz_batch *batch);

/* Replaces the rows of a batch that has room for the range. A token's target is the next label, or
 * for masked-lm its own. Masks follow the epoch only in a dataset to train on. */
void cz_dataset_fill(const cz_dataset *dataset, cz_row_range range, cz_batch *batch);

#endif
