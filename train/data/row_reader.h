/* A reader for each kind of row. It is opened once the columns are chosen. */
#ifndef CZ_TRAIN_DATA_ROW_READER_H
#define CZ_TRAIN_DATA_ROW_READER_H

#include "train/data/loader.h"

typedef struct cz_row_reader {
    size_t state_nbytes;                                         /* The state starts zeroed. */
    cz_status (*open)(cz_loader *l, void *state, cz_error *err); /* Optional. */
    /* The caller puts the file and the line before an error. */
    cz_status (*read)(cz_loader *l, void *state, const cJSON *row, size_t line, cz_error *err);
    /* Optional, for a reader that holds rows back: called after each, and once more at the end. It
     * names the file and the line itself. */
    cz_status (*flush)(cz_loader *l, void *state, bool is_last, cz_error *err);
    void (*close)(void *state); /* Also after a failure. */
} cz_row_reader;

extern const cz_row_reader cz_text_rows;
extern const cz_row_reader cz_chat_rows;
extern const cz_row_reader cz_tokenized_rows;

/* Reads a whole file that has no rows. */
cz_status cz_read_plain_text(cz_loader *l, cz_error *err);

#endif
