/* The rows of CSV and TSV. */
#ifndef CZ_TRAIN_DATA_FORMATS_TABLE_H
#define CZ_TRAIN_DATA_FORMATS_TABLE_H

#include "core/json.h"
#include "train/data/formats/records.h"
#include "train/log.h"

/* Lines that were passed over, and are reported at the end. */
typedef struct cz_passed_over {
    size_t count;
    size_t first_line;
} cz_passed_over;

typedef struct cz_data_table {
    cz_text_stream *stream;
    const cz_log *log;
    cz_dialect dialect;
    bool may_have_bare_quotes; /* It is TSV, and its header has no quotes. */
    bool knows_quotes;
    cz_record header;
    size_t header_line;
    bool header_may_be_row;
    cz_record record;
    cz_passed_over empty_rows;
    cz_passed_over repeated_headers;
} cz_data_table;

/* Whether the stream's first line is a header of several columns, one with a usual name. */
cz_status cz_looks_like_table(cz_text_stream *stream, bool *out, cz_error *err);

/* Reads up to the first row. The caller closes the table, also after a failure. */
cz_status cz_data_table_open(cz_data_table *table, cz_text_stream *stream, const cz_log *log,
                             cz_error *err);
void cz_data_table_close(cz_data_table *table);

/* As cz_data_read_row(). */
cz_status cz_data_table_read_row(cz_data_table *table, cJSON **row, size_t *line, cz_error *err);

#endif
