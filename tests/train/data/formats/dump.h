/* What the tests of file formats share. */
#ifndef CZ_TESTS_TRAIN_DATA_FORMATS_DUMP_H
#define CZ_TESTS_TRAIN_DATA_FORMATS_DUMP_H

#include "tests/support/support.h"
#include "train/data/formats/reader.h"

/* Appends a file's text, or its rows as JSON Lines, each after "LINE:" if `with_lines`. */
cz_status dump_file(const char *path, size_t piece_nbytes, const cz_log *log, bool with_lines,
                    cz_string *out, cz_error *err);

void append_gzip_member(cz_string *file, const char *bytes, size_t nbytes);

#endif
