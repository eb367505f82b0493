/* Checking and decoding text, with iconv. A file's byte-order mark names its encoding, and a file
 * without one is UTF-8. */
#ifndef CZ_CORE_ENCODING_H
#define CZ_CORE_ENCODING_H

#include "core/text.h"

#define CZ_BYTE_ORDER_MARK "\xef\xbb\xbf"
#define CZ_UTF8 "UTF-8"
#define CZ_MAX_CHARACTER_NBYTES 4

/* The encoding of a file that starts with these bytes. */
const char *cz_encoding_of(const char *bytes, size_t nbytes);

/* Appends text in that encoding as UTF-8, up to the first character that is broken or not whole.
 * `*used_nbytes` says where that is. */
cz_status cz_append_as_utf8(cz_string *text, const char *encoding, const char *bytes, size_t nbytes,
                            size_t *used_nbytes, cz_error *err);

/* Turns a whole file's bytes into UTF-8 with no byte-order mark. Refuses a broken character or a
 * NUL, naming `path` and the line. */
cz_status cz_decode_text(cz_string *text, const char *path, cz_error *err);

/* Finds whether the bytes are UTF-8 and hold no NUL. */
cz_status cz_check_text(const char *text, size_t nbytes, bool *is_valid, cz_error *err);

/* Reads the first character of a string that need not be UTF-8. Returns the character's length in
 * bytes, or 0 if it is broken. */
size_t cz_first_character(const char *text, uint32_t *character);

/* The line of `text`, counted from 1, that holds byte `offset`. */
size_t cz_line_at(const char *text, size_t offset);

#endif
