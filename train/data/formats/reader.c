#include "train/data/formats/reader.h"

#include <locale.h>
#include <math.h>
#include <string.h>
#include <strings.h>

#include "core/memory.h"
#include "train/data/formats/foreign.h"
#include "train/data/formats/json_rows.h"
#include "train/data/formats/table.h"

#define PIECE_NBYTES CZ_MIB
#define MAX_NUMBER_NBYTES 127
#define DIGITS "0123456789"
#define MINUS_SIGN "\xe2\x88\x92"

typedef enum data_format {
    FORMAT_TEXT,
    FORMAT_JSON,
    FORMAT_TABLE
} data_format;

struct cz_data_reader {
    cz_text_stream stream;
    data_format format;
    cz_json_place json_place;
    cz_data_table table;
};

static const struct {
    const char *ending;
    data_format format;
} endings[] = {
    {".txt", FORMAT_TEXT},    {".json", FORMAT_JSON}, {".jsonl", FORMAT_JSON},
    {".ndjson", FORMAT_JSON}, {".csv", FORMAT_TABLE}, {".tsv", FORMAT_TABLE},
};

/* Moves `*offset` past white space, or past as much of it as a row may have, and leaves what is
 * then next in `*next`. */
static cz_status peek(cz_text_stream *stream, size_t *offset, char *next, cz_error *err)
{
    do {
        CZ_TRY(cz_text_stream_look(stream, *offset + 1, err));
        *offset += strspn(stream->at + *offset, CZ_BLANKS);
    } while (*offset == stream->n_ahead && !stream->has_ended && *offset <= CZ_MAX_ROW_NBYTES);
    *next = stream->at[*offset];
    if (*offset > CZ_MAX_ROW_NBYTES)
        *next = ' ';
    *offset += *next != '\0' && *next != ' ';
    return CZ_OK;
}

static cz_status format_of_content(cz_text_stream *stream, data_format *out, cz_error *err)
{
    char first[4] = "";
    size_t offset = 0;
    for (size_t i = 0; i + 1 < sizeof first; i++)
        CZ_TRY(peek(stream, &offset, &first[i], err));
    if (first[0] == '\0')
        return cz_fail(err, CZ_ERR_FORMAT, "%s is empty; give a file with text or rows in it",
                       stream->path);
    *out = FORMAT_JSON;
    if (cz_starts_with(first + (first[0] == '['), "{\""))
        return CZ_OK;
    bool is_table;
    CZ_TRY(cz_looks_like_table(stream, &is_table, err));
    *out = is_table ? FORMAT_TABLE : FORMAT_TEXT;
    return CZ_OK;
}

static cz_status choose_format(cz_text_stream *stream, const cz_log *log, data_format *out,
                               cz_error *err)
{
    data_format content;
    CZ_TRY(format_of_content(stream, &content, err));
    *out = content;
    for (size_t i = 0; i < CZ_LENGTH(endings); i++) {
        if (cz_has_data_ending(stream->path, endings[i].ending))
            *out = endings[i].format;
    }
    if (*out != FORMAT_TEXT && content != FORMAT_TEXT)
        *out = content;
    if (*out == FORMAT_TEXT && content != FORMAT_TEXT)
        cz_log_message(log, CZ_LOG_WARNING,
                       "%s looks like %s but is read as plain text; to read its rows, end its name "
                       "in %s",
                       stream->path, content == FORMAT_JSON ? "JSON" : "a table",
                       content == FORMAT_JSON ? ".jsonl" : ".csv");
    return CZ_OK;
}

cz_status cz_data_open_on(const cz_fs *fs, size_t piece_nbytes, const char *path, const cz_log *log,
                          cz_data_reader **out, cz_error *err)
{
    cz_data_reader *reader;
    cz_status status;
    *out = NULL;
    CZ_TRY(CZ_NEW(reader, 1, err));
    CZ_TRY_CLEANUP(cz_text_stream_open(&reader->stream, fs, path, piece_nbytes, err));
    CZ_TRY_CLEANUP(choose_format(&reader->stream, log, &reader->format, err));
    if (reader->format == FORMAT_TABLE)
        CZ_TRY_CLEANUP(cz_data_table_open(&reader->table, &reader->stream, log, err));
    *out = reader;
    return CZ_OK;

cleanup:
    cz_data_close(reader);
    return status;
}

cz_status cz_data_open(const char *path, const cz_log *log, cz_data_reader **out, cz_error *err)
{
    return cz_data_open_on(cz_system_fs(), PIECE_NBYTES, path, log, out, err);
}

void cz_data_close(cz_data_reader *reader)
{
    if (!reader)
        return;
    cz_data_table_close(&reader->table);
    cz_text_stream_close(&reader->stream);
    free(reader);
}

size_t cz_data_doubtful_header(const cz_data_reader *reader)
{
    return reader->table.header_may_be_row ? reader->table.header_line : 0;
}

bool cz_data_has_rows(const cz_data_reader *reader)
{
    return reader->format != FORMAT_TEXT;
}

double cz_data_fraction_read(const cz_data_reader *reader)
{
    return cz_bytes_fraction_read(reader->stream.bytes);
}

cz_status cz_data_read_text(cz_data_reader *reader, cz_string *text, cz_error *err)
{
    cz_text_stream *stream = &reader->stream;
    CZ_TRY(cz_text_stream_look(stream, 1, err));
    CZ_TRY(cz_string_append(text, stream->at, stream->n_ahead, err));
    cz_text_stream_take(stream, stream->n_ahead);
    return CZ_OK;
}

cz_status cz_data_read_row(cz_data_reader *reader, cJSON **row, size_t *line, cz_error *err)
{
    *row = NULL;
    if (reader->format == FORMAT_TABLE)
        return cz_data_table_read_row(&reader->table, row, line, err);
    return cz_json_read_row(&reader->stream, &reader->json_place, row, line, err);
}

const char *cz_data_row_text(const cz_data_reader *reader, size_t *nbytes)
{
    *nbytes = reader->stream.n_taken;
    return reader->format == FORMAT_JSON ? reader->stream.at - *nbytes : NULL;
}

cz_status cz_data_spell(const cz_data_reader *reader, const cJSON *row, const cJSON *value,
                        cz_string *text, cz_error *err)
{
    size_t nbytes;
    const char *row_text = cz_data_row_text(reader, &nbytes);
    const char *start = cz_json_find_scalar(row_text, row, value, &nbytes);
    return cz_string_append(text, start, nbytes, err);
}

cz_status cz_data_column(const cJSON *row, const char *name, const cJSON **out, cz_error *err)
{
    *out = NULL;
    int (*const compare)(const char *, const char *) = cz_json_get(row, name) ? strcmp : strcasecmp;
    for (const cJSON *column = row->child; column; column = column->next) {
        if (compare(column->string, name) != 0)
            continue;
        if (*out)
            return cz_fail(err, CZ_ERR_FORMAT, "the row has \"%s\" twice; remove one", name);
        *out = column;
    }
    return CZ_OK;
}

/* As in 1,234. Semicolons between the cells say that the comma is a decimal one. */
static bool may_group_thousands(const cz_data_reader *reader, const char *text)
{
    text += *text == '-' || *text == '+';
    const size_t n_before = strspn(text, DIGITS);
    return reader->table.dialect.separator != ';' && n_before >= 1 && n_before <= 3 &&
           *text != '0' && text[n_before] == ',' && strspn(text + n_before + 1, DIGITS) == 3 &&
           text[n_before + 4] == '\0';
}

static bool parse_number(const char *text, double *out)
{
    const locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    const locale_t previous = uselocale(plain);
    char *end;
    *out = strtod(text, &end);
    uselocale(previous);
    if (plain)
        freelocale(plain);
    return end > text && *end == '\0' && isfinite(*out);
}

bool cz_data_number(const cz_data_reader *reader, const cJSON *value, double *out)
{
    if (value && cJSON_IsNumber(value)) {
        *out = value->valuedouble;
        return isfinite(*out);
    }
    const char *at = cJSON_GetStringValue(value);
    if (!at)
        return false;
    at += strspn(at, CZ_BLANKS);
    const bool has_minus_sign = cz_starts_with(at, MINUS_SIGN);
    at += has_minus_sign ? strlen(MINUS_SIGN) : 0;
    const size_t nbytes = strspn(at, DIGITS "+-.,eE");
    if (nbytes > MAX_NUMBER_NBYTES || at[nbytes + strspn(at + nbytes, CZ_BLANKS)] != '\0')
        return false;

    char text[MAX_NUMBER_NBYTES + 2] = "-";
    memcpy(text + has_minus_sign, at, nbytes);
    text[has_minus_sign + nbytes] = '\0';
    char *comma = strchr(text, ',');
    if (comma && may_group_thousands(reader, text))
        return false;
    if (comma)
        *comma = '.';
    return parse_number(text, out);
}
