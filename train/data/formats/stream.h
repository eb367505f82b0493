/* A window that moves over a file's text: UTF-8 with no NUL, in which lines end with \n. */
#ifndef CZ_TRAIN_DATA_FORMATS_STREAM_H
#define CZ_TRAIN_DATA_FORMATS_STREAM_H

#include "core/numbers.h"
#include "train/data/formats/bytes.h"

#define CZ_MAX_ROW_NBYTES (16 * CZ_MIB)
#define CZ_BLANKS " \t\n\f\v"

typedef struct cz_text_stream {
    const char *path; /* Borrowed. */
    const char *at;   /* The text ahead, up to a NUL. Looking further moves it. */
    size_t n_ahead;
    size_t n_taken; /* By the last take. They lie before `at` until the next look. */
    size_t line;    /* That of `at`, from 1. */
    bool has_ended; /* All that is left is ahead. */

    cz_bytes *bytes;
    size_t piece_nbytes;
    cz_string raw; /* Read, and not yet decoded. */
    bool raw_has_ended;
    const char *encoding;
    bool follows_return;
    cz_string window;
} cz_text_stream;

/* Refuses a foreign file. The caller closes the stream, also after a failure. */
cz_status cz_text_stream_open(cz_text_stream *stream, const cz_fs *fs, const char *path,
                              size_t piece_nbytes, cz_error *err);
void cz_text_stream_close(cz_text_stream *stream);

/* Reads until `nbytes` are ahead, or all that is left. */
cz_status cz_text_stream_look(cz_text_stream *stream, size_t nbytes, cz_error *err);
/* Reads on for a row that starts at `offset`, in amounts so large that it is scanned few times. */
cz_status cz_text_stream_look_further(cz_text_stream *stream, size_t offset, cz_error *err);

void cz_text_stream_take(cz_text_stream *stream, size_t nbytes);
size_t cz_text_stream_line_at(const cz_text_stream *stream, size_t offset);

#endif
