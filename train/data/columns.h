/* Choosing the task and the columns, from the flags and a row that stands for the file. */
#ifndef CZ_TRAIN_DATA_COLUMNS_H
#define CZ_TRAIN_DATA_COLUMNS_H

#include "train/data/dataset.h"
#include "train/data/formats/reader.h"

typedef enum cz_row_kind {
    CZ_ROWS_OF_TEXT, /* For causal-lm, two texts are a prompt and its completion. */
    CZ_ROWS_OF_MESSAGES,
    CZ_ROWS_OF_TOKENS,
} cz_row_kind;

/* What two strings are to causal-lm. Through a chat template they become rows of messages. */
typedef enum cz_prompt_kind {
    CZ_NO_PROMPTS,
    CZ_BEGINNINGS,   /* The completion goes on where the prompt stops. */
    CZ_INSTRUCTIONS, /* The completion answers it. */
} cz_prompt_kind;

typedef struct cz_columns {
    cz_train_task task;
    cz_row_kind kind;
    cz_prompt_kind prompts;
    char *inputs[2]; /* The second may be NULL. */
    char *context;   /* What follows a prompt in the rows that have it, or NULL. */
    char *answer;    /* The label's or the score's, or NULL. */
    bool is_guessed; /* The inputs have no usual name, and are all that could be the text. */
} cz_columns;

/* Clear `out` also after a failure. */
cz_status cz_choose_columns(const cz_data_reader *reader, const cJSON *row,
                            const cz_dataset_options *options, cz_columns *out, cz_error *err);
void cz_columns_clear(cz_columns *columns);

bool cz_columns_include(const cz_columns *columns, const char *name);

/* Whether a flag names the column of the text, or of a prompt. */
bool cz_inputs_are_named(const cz_dataset_options *options);

/* The string in a column that every row must have. Null is the empty one. */
cz_status cz_read_text_column(const cJSON *row, const char *column, const char **out,
                              cz_error *err);

/* Whether a row's value is text, under a name that is not that of an index. */
bool cz_could_be_the_text(const cz_data_reader *reader, const cJSON *column);

/* Refuses a later row of JSON with a key that the first row lacks, and that would have been chosen.
 */
cz_status cz_check_later_row(const cz_data_reader *reader, const cJSON *first,
                             const cz_columns *chosen, const cJSON *row,
                             const cz_dataset_options *options, cz_error *err);

/* The same choice for plain text, which has no columns. */
cz_status cz_choose_text_task(const cz_dataset_options *options, cz_columns *out, cz_error *err);

/* Says what was chosen. `row` is NULL for plain text. */
void cz_log_columns(const cz_columns *columns, const cJSON *row, const char *path,
                    const cz_dataset_options *options);

#endif
