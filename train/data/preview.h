/* Showing parts of a data file in messages: short, on one line, and safe for a terminal. */
#ifndef CZ_TRAIN_DATA_PREVIEW_H
#define CZ_TRAIN_DATA_PREVIEW_H

#include "core/json.h"
#include "train/data/builder.h"

typedef struct cz_preview {
    char text[512];
} cz_preview;

/* `the columns "a", "b"`. Use its `.text` within the same expression. */
cz_preview cz_column_names(const cJSON *row);
cz_preview cz_quoted(const char *name); /* Of a column or a label. */

/* Logs how the row starts, and where labels choose, what is learnt of it: as text or, without a
 * tokenizer, as ids. */
cz_status cz_log_first_row(const cz_log *log, const char *path, const cz_tokenizer *tokenizer,
                           cz_train_task task, const cz_example *example, cz_error *err);

#endif
