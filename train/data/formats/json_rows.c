#include "train/data/formats/json_rows.h"

#include <string.h>

#include "core/encoding.h"
#include "core/memory.h"

#define MAX_DEPTH 100

/* Also takes the byte-order marks that are left where files were joined. */
static cz_status skip_blanks(cz_text_stream *stream, cz_error *err)
{
    for (;;) {
        CZ_TRY(cz_text_stream_look(stream, 1, err));
        const size_t nbytes = cz_starts_with(stream->at, CZ_BYTE_ORDER_MARK)
                                  ? strlen(CZ_BYTE_ORDER_MARK)
                                  : strspn(stream->at, CZ_BLANKS);
        if (nbytes == 0)
            return CZ_OK;
        cz_text_stream_take(stream, nbytes);
    }
}

static bool take(cz_text_stream *stream, char c)
{
    const bool is_next = *stream->at == c;
    cz_text_stream_take(stream, is_next);
    return is_next;
}

/* The closing quote of the string that starts at `at`, or else the end of its line. */
static const char *string_end(const char *at)
{
    for (at++;; at++) {
        at += strcspn(at, "\"\\\n");
        if (*at != '\\')
            return at;
        at += at[1] != '\0' && at[1] != '\n';
    }
}

/* Where the object at `start` ends, or NULL if it is nested too deeply. A broken one ends early
 * enough for the parser's error to name its own line: with a string's line, or before a line that
 * starts another row. */
static const char *row_end(const char *start, bool in_array)
{
    const bool is_one_line = !in_array && start[1] != '\n';
    ptrdiff_t n_objects = 0;
    ptrdiff_t n_arrays = 0;
    for (const char *at = start; n_objects + n_arrays <= MAX_DEPTH; at++) {
        at += strcspn(at, "\"{}[]\n");
        if (*at == '"') {
            at = string_end(at);
            if (*at != '"')
                return at;
        }
        if (*at == '\0' || (*at == '\n' && at[1] == '{' && is_one_line))
            return at;
        n_arrays += (*at == '[') - (*at == ']');
        n_objects += (*at == '{') - (*at == '}');
        if (n_objects == 0)
            return at + 1;
    }
    return NULL;
}

static cz_status measure_row(cz_text_stream *stream, bool in_array, size_t *nbytes, cz_error *err)
{
    for (;;) {
        const char *end = row_end(stream->at, in_array);
        if (!end)
            return cz_fail(err, CZ_ERR_FORMAT,
                           "%s, line %zu: the row is nested more than %d levels deep, which is the "
                           "limit; look for brackets that are not closed",
                           stream->path, stream->line, MAX_DEPTH);
        *nbytes = (size_t)(end - stream->at);
        if (*nbytes > CZ_MAX_ROW_NBYTES)
            return cz_fail(err, CZ_ERR_FORMAT,
                           "%s, line %zu: the row has more than %s, which is the limit; split it "
                           "into several, or, if it holds all the rows, save just their array",
                           stream->path, stream->line, cz_bytes_text(CZ_MAX_ROW_NBYTES).text);
        if (*end != '\0' || stream->has_ended)
            return CZ_OK;
        CZ_TRY(cz_text_stream_look_further(stream, 0, err));
    }
}

/* Python writes a missing value of pandas as NaN, and an endless one as Infinity, which are not
 * JSON. */
static cz_status respell_non_finite(const char *at, const char *end, cz_string *out, cz_error *err)
{
    while (at < end) {
        const char *next = *at == '"' ? string_end(at) + 1 : at + 1;
        if (cz_starts_with(at, "NaN")) {
            next = at + strlen("NaN");
            CZ_TRY(cz_string_format(out, err, "null"));
        } else if (cz_starts_with(at, "Infinity")) {
            next = at + strlen("Infinity");
            CZ_TRY(cz_string_format(out, err, "1e999"));
        } else {
            CZ_TRY(cz_string_append(out, at, (size_t)((next < end ? next : end) - at), err));
        }
        at = next;
    }
    return CZ_OK;
}

static cz_status parse_row(const cz_text_stream *stream, size_t nbytes, cJSON **row, cz_error *err)
{
    cz_status status = cz_json_parse(stream->at, nbytes, stream->path, stream->line, row, err);
    if (status != CZ_ERR_FORMAT)
        return status;
    cz_string text = {0};
    status = respell_non_finite(stream->at, stream->at + nbytes, &text, err);
    if (status == CZ_OK)
        status = cz_json_parse(text.data, text.length, stream->path, stream->line, row, err);
    free(text.data);
    return status;
}

static cz_status expected(const cz_text_stream *stream, const char *what, cz_error *err)
{
    if (*stream->at == '\0')
        return cz_fail(err, CZ_ERR_FORMAT,
                       "%s, line %zu: the file ends within its array; it may have been cut short",
                       stream->path, stream->line);
    return cz_fail(err, CZ_ERR_FORMAT,
                   "%s, line %zu: expected %s; give one object a line, such as {\"text\": \"...\"} "
                   "or {\"input_ids\": [1, 2, 3]}, or one array of such objects",
                   stream->path, stream->line, what);
}

/* Moves to the next row, or to the end. */
static cz_status find_row(cz_text_stream *stream, cz_json_place *place, cz_error *err)
{
    CZ_TRY(skip_blanks(stream, err));
    if (*place == CZ_JSON_AT_START)
        *place = take(stream, '[') ? CZ_JSON_IN_ARRAY : CZ_JSON_AMONG_OBJECTS;
    else if (!take(stream, ',') && *place == CZ_JSON_IN_ARRAY && *stream->at != ']')
        return expected(stream, "a comma or ] after the row", err);
    CZ_TRY(skip_blanks(stream, err));
    if (*place == CZ_JSON_IN_ARRAY && take(stream, ']')) {
        *place = CZ_JSON_AFTER_ARRAY;
        CZ_TRY(skip_blanks(stream, err));
    }
    if (*place != CZ_JSON_IN_ARRAY && *stream->at == '\0')
        return CZ_OK;
    if (*place == CZ_JSON_AFTER_ARRAY)
        return expected(stream, "nothing after the array", err);
    return *stream->at == '{' ? CZ_OK : expected(stream, "a row that starts with {", err);
}

cz_status cz_json_read_row(cz_text_stream *stream, cz_json_place *place, cJSON **row, size_t *line,
                           cz_error *err)
{
    CZ_TRY(find_row(stream, place, err));
    *line = stream->line;
    if (*stream->at == '\0')
        return CZ_OK;
    size_t nbytes;
    CZ_TRY(measure_row(stream, *place == CZ_JSON_IN_ARRAY, &nbytes, err));
    CZ_TRY(parse_row(stream, nbytes, row, err));
    cz_text_stream_take(stream, nbytes);
    return CZ_OK;
}

const char *cz_json_find_scalar(const char *text, const cJSON *row, const cJSON *value,
                                size_t *nbytes)
{
    const char *at = text;
    ptrdiff_t depth = 0;
    for (const cJSON *member = row->child; member != value->next; at++) {
        at += strcspn(at, "\"{}[]:");
        if (*at == '"')
            at = string_end(at);
        depth += (*at == '{' || *at == '[') - (*at == '}' || *at == ']');
        if (*at == ':' && depth == 1)
            member = member->next;
    }
    at += strspn(at, CZ_BLANKS);
    *nbytes = strcspn(at, ",}" CZ_BLANKS);
    return at;
}
