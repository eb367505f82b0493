#include "core/encoding.h"

#include <endian.h>
#include <errno.h>
#include <iconv.h>
#include <string.h>

#include "core/memory.h"
#include "core/numbers.h"

#define CHECKED_NBYTES 4096 /* At a time. */

typedef struct byte_order_mark {
    const char *bytes;
    size_t nbytes;
    const char *encoding;
} byte_order_mark;

/* UTF-32LE comes first because its mark starts with that of UTF-16LE. */
static const byte_order_mark marks[] = {
    {"\xff\xfe\0\0", 4, "UTF-32LE"},
    {"\0\0\xfe\xff", 4, "UTF-32BE"},
    {"\xff\xfe", 2, "UTF-16LE"},
    {"\xfe\xff", 2, "UTF-16BE"},
};

const char *cz_encoding_of(const char *bytes, size_t nbytes)
{
    for (size_t i = 0; i < CZ_LENGTH(marks); i++) {
        const byte_order_mark *mark = &marks[i];
        if (nbytes >= mark->nbytes && memcmp(bytes, mark->bytes, mark->nbytes) == 0)
            return mark->encoding;
    }
    return CZ_UTF8;
}

/* Converts until the input ends, a character is broken, or `out` has no room for the next one.
 * Moves `*used_nbytes` and `out->length` past what was converted. */
static cz_status convert(const char *from, const char *bytes, size_t nbytes, size_t *used_nbytes,
                         const char *to, cz_string *out, cz_error *err)
{
    iconv_t converter = iconv_open(to, from);
    if ((intptr_t)converter == -1 && errno == ENOMEM)
        return cz_fail(err, CZ_ERR_MEMORY, "out of memory while decoding text; free some memory");
    if ((intptr_t)converter == -1)
        return cz_fail(err, CZ_ERR_UNSUPPORTED,
                       "iconv cannot convert %s to %s: %s; install the C library's gconv modules",
                       from, to, strerror(errno));
    char *in;
    memcpy(&in, &bytes, sizeof in); /* iconv() does not write to its input, but takes no const. */
    in += *used_nbytes;
    size_t in_nbytes = nbytes - *used_nbytes;
    char *end = out->data + out->length;
    size_t room_nbytes = out->capacity - out->length;
    iconv(converter, &in, &in_nbytes, &end, &room_nbytes);
    iconv_close(converter);
    *used_nbytes = nbytes - in_nbytes;
    out->length = out->capacity - room_nbytes;
    return CZ_OK;
}

/* Counts the bytes before the first broken character. It converts to UTF-32 and drops the result,
 * because from UTF-8 to UTF-8 glibc lets through numbers beyond U+10FFFF. */
static cz_status measure_utf8(const char *bytes, size_t nbytes, size_t *valid_nbytes, cz_error *err)
{
    uint32_t characters[CHECKED_NBYTES];
    *valid_nbytes = 0;
    while (*valid_nbytes < nbytes) {
        cz_string dropped = {.data = (char *)characters, .capacity = sizeof characters};
        const size_t end = cz_min(nbytes, *valid_nbytes + CHECKED_NBYTES);
        CZ_TRY(convert(CZ_UTF8, bytes, end, valid_nbytes, "UTF-32LE", &dropped, err));
        if (dropped.length == 0)
            break;
    }
    return CZ_OK;
}

cz_status cz_append_as_utf8(cz_string *text, const char *encoding, const char *bytes, size_t nbytes,
                            size_t *used_nbytes, cz_error *err)
{
    if (strcmp(encoding, CZ_UTF8) == 0) {
        CZ_TRY(measure_utf8(bytes, nbytes, used_nbytes, err));
        return cz_string_append(text, bytes, *used_nbytes, err);
    }
    /* Two bytes of UTF-16 become at most three. */
    CZ_TRY(CZ_RESERVE(text->data, text->capacity, text->length + nbytes / 2 * 3 + 1, err));
    *used_nbytes = 0;
    if (nbytes > 0)
        CZ_TRY(convert(encoding, bytes, nbytes, used_nbytes, CZ_UTF8, text, err));
    text->data[text->length] = '\0';
    return CZ_OK;
}

static cz_status refuse_byte(const char *path, size_t line, char byte, const char *encoding,
                             cz_error *err)
{
    return cz_fail(err, CZ_ERR_FORMAT,
                   "%s, line %zu: byte 0x%02x is not %s text; save the file as UTF-8, and unpack "
                   "it if it is compressed",
                   path, line, (unsigned char)byte, encoding);
}

/* Replaces text in another encoding by the same text in UTF-8. */
static cz_status recode(cz_string *text, const char *encoding, const char *path, cz_error *err)
{
    cz_string decoded = {0};
    size_t used_nbytes;
    cz_status status;

    CZ_TRY_CLEANUP(
        cz_append_as_utf8(&decoded, encoding, text->data, text->length, &used_nbytes, err));
    if (used_nbytes < text->length)
        CZ_TRY_CLEANUP(refuse_byte(path, cz_line_at(decoded.data, decoded.length),
                                   text->data[used_nbytes], encoding, err));
    free(text->data);
    *text = decoded;
    return CZ_OK;

cleanup:
    free(decoded.data);
    return status;
}

cz_status cz_decode_text(cz_string *text, const char *path, cz_error *err)
{
    if (text->length == 0)
        return CZ_OK;
    const char *encoding = cz_encoding_of(text->data, text->length);
    if (strcmp(encoding, CZ_UTF8) != 0)
        CZ_TRY(recode(text, encoding, path, err));
    if (cz_starts_with(text->data, CZ_BYTE_ORDER_MARK)) {
        text->length -= strlen(CZ_BYTE_ORDER_MARK);
        memmove(text->data, text->data + strlen(CZ_BYTE_ORDER_MARK), text->length + 1);
    }
    size_t offset;
    CZ_TRY(measure_utf8(text->data, strnlen(text->data, text->length), &offset, err));
    if (offset < text->length)
        return refuse_byte(path, cz_line_at(text->data, offset), text->data[offset], CZ_UTF8, err);
    return CZ_OK;
}

cz_status cz_check_text(const char *text, size_t nbytes, bool *is_valid, cz_error *err)
{
    size_t valid_nbytes = 0;
    if (nbytes > 0)
        CZ_TRY(measure_utf8(text, strnlen(text, nbytes), &valid_nbytes, err));
    *is_valid = valid_nbytes == nbytes;
    return CZ_OK;
}

size_t cz_first_character(const char *text, uint32_t *character)
{
    *character = (unsigned char)*text;
    if (*character < 0x80)
        return 1;
    cz_string one = {.data = (char *)character, .capacity = sizeof *character};
    size_t nbytes = 0;
    convert(CZ_UTF8, text, strnlen(text, CZ_MAX_CHARACTER_NBYTES), &nbytes, "UTF-32LE", &one, NULL);
    *character = le32toh(*character);
    return nbytes;
}

size_t cz_line_at(const char *text, size_t offset)
{
    size_t line = 1;
    for (size_t i = 0; i < offset; i++)
        line += text[i] == '\n' || (text[i] == '\r' && text[i + 1] != '\n');
    return line;
}
