/* A data file, read from start to end in bounded memory: as plain text, or as rows. It hides the
 * compression, the encoding, the line ends, and whether the rows are JSON or a table. */
#ifndef CZ_TRAIN_DATA_FORMATS_READER_H
#define CZ_TRAIN_DATA_FORMATS_READER_H

#include "core/json.h"
#include "train/log.h"

typedef struct cz_data_reader cz_data_reader;

/* The name's ending gives the format, or else the content does. `path` and `log` are borrowed. A
 * blank file is refused, and so is another format, with what converts it. */
cz_status cz_data_open(const char *path, const cz_log *log, cz_data_reader **out, cz_error *err);
void cz_data_close(cz_data_reader *reader); /* Accepts NULL. */

/* The same through `fs`, whose handles must be descriptors, taking `piece_nbytes` of the file at a
 * time: at least 4. */
cz_status cz_data_open_on(const cz_fs *fs, size_t piece_nbytes, const char *path, const cz_log *log,
                          cz_data_reader **out, cz_error *err);

bool cz_data_has_rows(const cz_data_reader *reader);

/* The line of a table's header that looks like a row, or else 0. */
size_t cz_data_doubtful_header(const cz_data_reader *reader);

/* From 0 to 1: how much of the file has been read. */
double cz_data_fraction_read(const cz_data_reader *reader);

/* Appends the next MiB or so of plain text: whole characters of UTF-8, with lines that end in \n.
 * At the end it appends nothing. */
cz_status cz_data_read_text(cz_data_reader *reader, cz_string *text, cz_error *err);

/* Leaves the next row in `*row`, an object that the caller deletes, or NULL at the end. `*line` is
 * where it starts. A table's cells are strings, under the names of its header. */
cz_status cz_data_read_row(cz_data_reader *reader, cJSON **row, size_t *line, cz_error *err);

/* How the file spells the row of JSON that was just read, until the next is. NULL in a table. */
const char *cz_data_row_text(const cz_data_reader *reader, size_t *nbytes);

/* Appends a number or a boolean of that row as the file spells it, with all of its digits. */
cz_status cz_data_spell(const cz_data_reader *reader, const cJSON *row, const cJSON *value,
                        cz_string *text, cz_error *err);

/* Finds a column by its name in any letter case, an exact match first. `*out` is NULL if the row
 * lacks it. A name that is there twice is refused, since readers disagree on which counts. */
cz_status cz_data_column(const cJSON *row, const char *name, const cJSON **out, cz_error *err);

/* Whether a value is a finite number, or a string that spells one as this file does: with a decimal
 * comma too, where that can mean nothing else. */
bool cz_data_number(const cz_data_reader *reader, const cJSON *value, double *out);

#endif
