#include "train/data/formats/records.h"

#include <string.h>

#include "core/encoding.h"
#include "core/memory.h"

#define NO_BREAK_SPACE "\xc2\xa0"

typedef struct scanner {
    cz_record *record;
    cz_dialect dialect;
    const char *at;
} scanner;

static bool ends_cell(const scanner *s, const char *at)
{
    return *at == s->dialect.separator || *at == '\n' || *at == '\0';
}

static const char *skip_spaces(const char *at)
{
    while (*at == ' ')
        at++;
    return at;
}

/* The quote that closes the one at `at`, or else the end of the text. */
static const char *closing_quote(const char *at)
{
    for (at++;; at += 2) {
        at = strchrnul(at, '"');
        if (*at == '\0' || at[1] != '"')
            return at;
    }
}

static cz_status scan_quoted(scanner *s, const char *open, cz_error *err)
{
    cz_record *record = s->record;
    const char *close = closing_quote(open);
    s->at = *close ? skip_spaces(close + 1) : close;
    if (*close == '\0' || !ends_cell(s, s->at)) {
        record->fault = *close ? CZ_RECORD_TEXT_AFTER_QUOTE : CZ_RECORD_OPEN_QUOTE;
        return CZ_OK;
    }
    const char specials[] = {'"', '\n', s->dialect.separator, '\0'};
    record->n_quoted++;
    record->needs_quotes = record->needs_quotes || strpbrk(open + 1, specials) < close;
    for (const char *at = open + 1; at < close;) {
        const char *quote = strchrnul(at, '"');
        CZ_TRY(cz_string_append(&record->text, at, (size_t)(quote - at) + (quote < close), err));
        at = quote + 2;
    }
    return CZ_OK;
}

static cz_status scan_plain(scanner *s, cz_error *err)
{
    const char ends[] = {'\n', s->dialect.separator, '\0'};
    const char *start = s->dialect.pads_cells ? skip_spaces(s->at) : s->at;
    size_t nbytes = strcspn(start, ends);
    s->at = start + nbytes;
    while (s->dialect.pads_cells && nbytes > 0 && start[nbytes - 1] == ' ')
        nbytes--;
    s->record->has_stray_quote = s->record->has_stray_quote || memchr(start, '"', nbytes);
    return cz_string_append(&s->record->text, start, nbytes, err);
}

/* The opening quote of the next cell, or NULL. After spaces, a quote only counts if it is padding
 * that they are, or if it closes at the end of a cell of the same line. */
static const char *opening_quote(const scanner *s)
{
    const char *open = skip_spaces(s->at);
    if (s->dialect.has_bare_quotes || *open != '"')
        return NULL;
    if (open == s->at || s->dialect.pads_cells)
        return open;
    for (const char *at = open + 1;; at += 2) {
        at += strcspn(at, "\"\n");
        if (*at != '"')
            return NULL;
        if (at[1] != '"')
            return ends_cell(s, skip_spaces(at + 1)) ? open : NULL;
    }
}

static cz_status scan_cell(scanner *s, cz_error *err)
{
    cz_record *record = s->record;
    const size_t start = record->text.length;
    const char *open = opening_quote(s);
    record->n_padded += record->n_cells > 0 && *s->at == ' ';
    CZ_TRY(open ? scan_quoted(s, open, err) : scan_plain(s, err));
    CZ_TRY(cz_string_append(&record->text, "", 1, err));
    CZ_TRY(CZ_RESERVE(record->starts, record->starts_capacity, record->n_cells + 1, err));
    record->starts[record->n_cells++] = start;
    const char *cell = record->text.data + start;
    if (cell[strspn(cell, CZ_BLANKS)] != '\0')
        record->width = record->n_cells;
    return CZ_OK;
}

/* Stops at the record's line end, at its fault, or at the end of the text. */
static cz_status scan_cells(scanner *s, cz_error *err)
{
    cz_record *record = s->record;
    *record = (cz_record){.text = {record->text.data, 0, record->text.capacity},
                          .starts = record->starts,
                          .starts_capacity = record->starts_capacity};
    if (cz_starts_with(s->at, CZ_BYTE_ORDER_MARK)) /* Where two files were joined. */
        s->at += strlen(CZ_BYTE_ORDER_MARK);
    for (;; s->at++) {
        CZ_TRY(scan_cell(s, err));
        if (record->fault || *s->at == '\n' || *s->at == '\0')
            return CZ_OK;
        if (record->n_cells == CZ_MAX_COLUMNS) {
            record->fault = CZ_RECORD_TOO_WIDE;
            return CZ_OK;
        }
    }
}

cz_status cz_record_scan(cz_record *record, cz_text_stream *stream, size_t offset,
                         cz_dialect dialect, cz_error *err)
{
    for (;;) {
        scanner s = {record, dialect, stream->at + offset};
        CZ_TRY(scan_cells(&s, err));
        record->fault_offset = (size_t)(s.at - stream->at);
        record->nbytes = record->fault_offset - offset + (*s.at == '\n');
        if (record->fault_offset - offset > CZ_MAX_ROW_NBYTES)
            record->fault = CZ_RECORD_TOO_LONG;
        /* How far a quote after spaces reaches is only known once its line is whole. */
        const char *line_end = strchrnul(s.at, '\n');
        const bool is_too_long = (size_t)(line_end - stream->at) - offset > CZ_MAX_ROW_NBYTES;
        if (*line_end == '\n' || stream->has_ended || is_too_long)
            return CZ_OK;
        CZ_TRY(cz_text_stream_look_further(stream, offset, err));
    }
}

void cz_record_clear(cz_record *record)
{
    free(record->starts);
    free(record->text.data);
    *record = (cz_record){0};
}

char *cz_record_cell(const cz_record *record, size_t index)
{
    return record->text.data + record->starts[index];
}

const char *cz_record_trim(cz_record *record, size_t index)
{
    char *cell = cz_record_cell(record, index);
    while (*cell && (strchr(CZ_BLANKS, *cell) || cz_starts_with(cell, NO_BREAK_SPACE)))
        cell += *cell == NO_BREAK_SPACE[0] ? 2 : 1;
    char *end = cell + strlen(cell);
    while (end > cell) {
        if (strchr(CZ_BLANKS, end[-1]))
            end--;
        else if (end - cell >= 2 && memcmp(end - 2, NO_BREAK_SPACE, 2) == 0)
            end -= 2;
        else
            break;
    }
    *end = '\0';
    record->starts[index] = (size_t)(cell - record->text.data);
    return cell;
}

cz_status cz_record_check(const cz_record *record, const cz_text_stream *stream, cz_error *err)
{
    switch (record->fault) {
    case CZ_RECORD_OK:
        break;
    case CZ_RECORD_OPEN_QUOTE:
        return cz_fail(err, CZ_ERR_FORMAT,
                       "%s, line %zu: the quote that opens cell %zu is never closed; close it, or "
                       "check whether the file was cut short",
                       stream->path, stream->line, record->n_cells);
    case CZ_RECORD_TEXT_AFTER_QUOTE:
        return cz_fail(err, CZ_ERR_FORMAT,
                       "%s, line %zu: cell %zu starts with a quote, but goes on after the quote on "
                       "line %zu that closes it; put the whole cell in quotes, and write each "
                       "quote within it as \"\"",
                       stream->path, stream->line, record->n_cells,
                       cz_text_stream_line_at(stream, record->fault_offset));
    case CZ_RECORD_TOO_LONG:
        return cz_fail(err, CZ_ERR_FORMAT,
                       "%s, line %zu: the row has more than %s, which is the limit; split it into "
                       "several, or look for a quote that is not closed",
                       stream->path, stream->line, cz_bytes_text(CZ_MAX_ROW_NBYTES).text);
    case CZ_RECORD_TOO_WIDE:
        return cz_fail(err, CZ_ERR_FORMAT,
                       "%s, line %zu: the row has more than %s cells, which is the limit; keep "
                       "only the columns that training needs",
                       stream->path, stream->line, cz_count_text(CZ_MAX_COLUMNS).text);
    }
    return CZ_OK;
}
