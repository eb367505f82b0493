/* The records of a table: lines of cells, or several lines where a quoted cell has line breaks. */
#ifndef CZ_TRAIN_DATA_FORMATS_RECORDS_H
#define CZ_TRAIN_DATA_FORMATS_RECORDS_H

#include "train/data/formats/stream.h"

#define CZ_MAX_COLUMNS 16384 /* As in Excel. */
#define CZ_NO_SEPARATOR '\n' /* The table has one column. */

typedef struct cz_dialect {
    char separator;
    bool has_bare_quotes; /* A quote is a character like any other. */
    bool pads_cells;      /* Spaces around a cell are not part of it. */
} cz_dialect;

typedef enum cz_record_fault {
    CZ_RECORD_OK,
    CZ_RECORD_OPEN_QUOTE,
    CZ_RECORD_TEXT_AFTER_QUOTE,
    CZ_RECORD_TOO_LONG,
    CZ_RECORD_TOO_WIDE,
} cz_record_fault;

/* Start it zeroed. It can be scanned into again. */
typedef struct cz_record {
    size_t nbytes; /* With its line end. 0 at the end of the file. */
    size_t n_cells;
    size_t width; /* The cells up to the last that is not blank. */
    cz_record_fault fault;
    size_t fault_offset;  /* In the stream. */
    size_t n_quoted;      /* Cells. */
    size_t n_padded;      /* Cells after the first that start with a space. */
    bool needs_quotes;    /* A quoted cell holds a quote, a separator or a line break. */
    bool has_stray_quote; /* A cell that is not quoted holds a quote. */

    cz_string text; /* The cells, each with a NUL. */
    size_t *starts;
    size_t starts_capacity;
} cz_record;

/* Reads the record that is `offset` bytes ahead, and takes nothing from the stream. */
cz_status cz_record_scan(cz_record *record, cz_text_stream *stream, size_t offset,
                         cz_dialect dialect, cz_error *err);
void cz_record_clear(cz_record *record);

char *cz_record_cell(const cz_record *record, size_t index);
/* Cuts the white space off a cell for good, as names are read. */
const char *cz_record_trim(cz_record *record, size_t index);

/* Turns the fault of the record that is next in the stream, if it has one, into an error. */
cz_status cz_record_check(const cz_record *record, const cz_text_stream *stream, cz_error *err);

#endif
