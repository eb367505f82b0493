#include "train/data/formats/table.h"

#include <string.h>
#include <strings.h>

#include "train/data/formats/foreign.h"
#include "train/data/formats/header.h"

#define SEPARATORS "\t,;|"
#define QUOTES_SAMPLE_NBYTES CZ_MIB

cz_status cz_looks_like_table(cz_text_stream *stream, bool *out, cz_error *err)
{
    cz_csv_layout layout;
    CZ_TRY(cz_find_csv_layout(stream, SEPARATORS, &layout, err));
    *out = layout.header_offset == 0 && layout.n_cells > 1 && layout.n_usual > 0 &&
           layout.has_names && layout.fit > 0.5;
    return CZ_OK;
}

/* Takes a first line such as `sep=;`, by which Excel is told the separator. */
static cz_status take_declared_separator(cz_text_stream *stream, char *separator, cz_error *err)
{
    CZ_TRY(cz_text_stream_look(stream, sizeof "\"sep=;\"\n", err));
    const bool is_quoted = *stream->at == '"';
    const char *at = stream->at + is_quoted;
    if (strncasecmp(at, "sep=", strlen("sep=")) != 0)
        return CZ_OK;
    at += strlen("sep=");
    if (*at == '\0' || strchr("\"\n", *at) || (is_quoted && at[1] != '"') ||
        at[1 + is_quoted] != '\n')
        return CZ_OK;
    *separator = *at;
    cz_text_stream_take(stream, (size_t)(at - stream->at) + is_quoted + 2);
    return CZ_OK;
}

static void take_title(cz_data_table *table, size_t nbytes)
{
    cz_text_stream *stream = table->stream;
    const size_t start = strspn(stream->at, CZ_BLANKS SEPARATORS "\"");
    if (start < nbytes)
        cz_log_message(table->log, CZ_LOG_WARNING,
                       "%s: the header is on line %zu; the text above it is taken for a title, and "
                       "skipped",
                       stream->path, cz_text_stream_line_at(stream, nbytes));
    cz_text_stream_take(stream, nbytes);
}

/* pandas leaves its index without a name, and calls it "Unnamed: 0" once it has read it back. */
static bool is_unnamed(const char *name)
{
    return *name == '\0' || cz_starts_with(name, "Unnamed: ");
}

static cz_status read_header(cz_data_table *table, cz_error *err)
{
    cz_record *header = &table->header;
    CZ_TRY(cz_record_scan(header, table->stream, 0, table->dialect, err));
    CZ_TRY(cz_record_check(header, table->stream, err));
    table->header_line = table->stream->line;
    cz_text_stream_take(table->stream, header->nbytes);
    table->dialect.pads_cells = header->width > 1 && header->n_padded >= header->width - 1;
    table->may_have_bare_quotes = table->may_have_bare_quotes && header->n_quoted == 0;

    size_t n_unnamed = 0;
    for (size_t i = 0; i < header->width; i++)
        n_unnamed += is_unnamed(cz_record_trim(header, i));
    if (n_unnamed == header->width)
        return cz_fail(err, CZ_ERR_FORMAT,
                       "%s, line %zu: no column has a name; start the file with a header, such as "
                       "`text,label`",
                       table->stream->path, table->header_line);
    if (n_unnamed > 0)
        cz_log_message(table->log, CZ_LOG_INFO, "%s: ignoring %zu column%s with no name",
                       table->stream->path, n_unnamed, n_unnamed > 1 ? "s" : "");
    return CZ_OK;
}

cz_status cz_data_table_open(cz_data_table *table, cz_text_stream *stream, const cz_log *log,
                             cz_error *err)
{
    *table = (cz_data_table){.stream = stream, .log = log};
    char declared[2] = "";
    cz_csv_layout layout;
    CZ_TRY(take_declared_separator(stream, declared, err));
    CZ_TRY(cz_find_csv_layout(stream, *declared ? declared : SEPARATORS, &layout, err));
    take_title(table, layout.header_offset);
    if (layout.rival)
        return cz_fail(err, CZ_ERR_FORMAT,
                       "%s, line %zu: both `%c` and `%c` could separate the columns; say which "
                       "does in a first line, such as `sep=%c`",
                       stream->path, stream->line, layout.separator, layout.rival, layout.rival);

    table->dialect.separator = layout.separator;
    table->may_have_bare_quotes = layout.separator == '\t';
    if (layout.n_cells == 1) {
        table->dialect.separator = CZ_NO_SEPARATOR;
        table->may_have_bare_quotes = cz_has_data_ending(stream->path, ".tsv");
    }
    CZ_TRY(read_header(table, err));
    /* Of several columns, one may well be named by a year or a survey's question. */
    table->header_may_be_row = layout.n_cells > 1 && !layout.has_names && layout.n_usual == 0;
    if (layout.n_cells == 1 && !layout.has_names)
        return cz_fail(err, CZ_ERR_FORMAT,
                       "%s, line %zu: this looks like a row and not like a header; start the file "
                       "with the column's name, such as `text`",
                       stream->path, table->header_line);
    return CZ_OK;
}

void cz_data_table_close(cz_data_table *table)
{
    cz_record_clear(&table->record);
    cz_record_clear(&table->header);
}

static bool fits(const cz_data_table *table)
{
    const cz_record *record = &table->record;
    const size_t width = table->header.width;
    return !record->fault &&
           (record->width == 0 || (record->n_cells >= width && record->width <= width));
}

/* Whether the lines that start within the next `nbytes` are all rows, if quotes mean nothing. */
static cz_status lines_fit(cz_data_table *table, size_t nbytes, bool *out, cz_error *err)
{
    cz_dialect bare = table->dialect;
    bare.has_bare_quotes = true;
    *out = true;
    for (size_t offset = 0; offset < nbytes && *out; offset += table->record.nbytes) {
        CZ_TRY(cz_record_scan(&table->record, table->stream, offset, bare, err));
        *out = fits(table);
    }
    return CZ_OK;
}

/* Some programs quote the cells of TSV as in CSV, and others write them as they are. The rows from
 * the first quote on tell which. */
static cz_status learn_quotes(cz_data_table *table, cz_error *err)
{
    const cz_record *record = &table->record;
    bool are_needed = false;
    bool are_stray = false;
    bool are_broken = false;
    size_t offset = 0;
    do {
        CZ_TRY(cz_record_scan(&table->record, table->stream, offset, table->dialect, err));
        are_needed = are_needed || record->needs_quotes;
        are_stray = are_stray || record->has_stray_quote;
        are_broken = !fits(table);
        offset += record->fault ? 1 : record->nbytes;
    } while (!are_broken && record->nbytes > 0 && offset < QUOTES_SAMPLE_NBYTES);

    table->knows_quotes = true;
    if (are_broken || (are_stray && !are_needed))
        CZ_TRY(lines_fit(table, offset, &table->dialect.has_bare_quotes, err));
    return CZ_OK;
}

/* Two bare quotes on different lines would silently join the rows from one to the other. */
static cz_status refuse_joined_rows(cz_data_table *table, cz_error *err)
{
    const cz_text_stream *stream = table->stream;
    const size_t nbytes = table->record.nbytes;
    const size_t last_line = cz_text_stream_line_at(stream, nbytes - 1);
    if (last_line == stream->line || table->header.width == 1)
        return CZ_OK;
    bool are_rows;
    CZ_TRY(lines_fit(table, nbytes, &are_rows, err));
    if (!are_rows)
        return cz_record_scan(&table->record, table->stream, 0, table->dialect, err);
    return cz_fail(err, CZ_ERR_FORMAT,
                   "%s, line %zu: up to line %zu, this is either one row with a quoted cell, or "
                   "several with quotes in their text; if it is one, put the header's names in "
                   "quotes, and if not, convert the file:\n  python -c 'import sys, pandas; "
                   "pandas.read_table(sys.argv[1], quoting=3, dtype=str, na_filter=False)"
                   ".to_csv(sys.argv[1] + \".csv\", index=False)' %s",
                   stream->path, stream->line, last_line, cz_shell_path(stream->path).text);
}

static cz_status scan_row(cz_data_table *table, cz_error *err)
{
    cz_record *record = &table->record;
    CZ_TRY(cz_record_scan(record, table->stream, 0, table->dialect, err));
    if (table->may_have_bare_quotes && !table->knows_quotes &&
        memchr(table->stream->at, '"', record->nbytes)) {
        CZ_TRY(learn_quotes(table, err));
        CZ_TRY(cz_record_scan(record, table->stream, 0, table->dialect, err));
    }
    CZ_TRY(cz_record_check(record, table->stream, err));
    if (!fits(table)) {
        const bool is_short = record->n_cells < table->header.width;
        const size_t n_cells = is_short ? record->n_cells : record->width;
        return cz_fail(
            err, CZ_ERR_FORMAT,
            "%s, line %zu: the row has %zu cell%s, but the header on line %zu has %zu; %s",
            table->stream->path, table->stream->line, n_cells, n_cells > 1 ? "s" : "",
            table->header_line, table->header.width,
            is_short ? "add what is missing, put a cell that has line breaks in "
                       "quotes, or remove a line that is no row"
                     : "put a cell that holds the separator in quotes, or give every "
                       "column a name");
    }
    if (table->may_have_bare_quotes && record->needs_quotes)
        CZ_TRY(refuse_joined_rows(table, err));
    return CZ_OK;
}

/* The header comes again where files were joined. With one column, the repeat could be a row. */
static bool repeats_header(const cz_data_table *table)
{
    const size_t width = table->header.width;
    for (size_t i = 0; i < width; i++) {
        if (strcmp(cz_record_cell(&table->record, i), cz_record_cell(&table->header, i)) != 0)
            return false;
    }
    return width > 1;
}

static void pass_over(cz_passed_over *lines, size_t line)
{
    if (lines->count++ == 0)
        lines->first_line = line;
}

static void report(const cz_data_table *table, cz_passed_over *lines, const char *what)
{
    if (lines->count > 0)
        cz_log_message(table->log, CZ_LOG_INFO, "%s: skipped %s row%s %s, first on line %zu",
                       table->stream->path, cz_count_text(lines->count).text,
                       lines->count > 1 ? "s" : "", what, lines->first_line);
    lines->count = 0;
}

static cz_status build_row(const cz_data_table *table, cJSON **row, cz_error *err)
{
    *row = cJSON_CreateObject();
    for (size_t i = 0; i < table->header.width && *row; i++) {
        const char *name = cz_record_cell(&table->header, i);
        if (!is_unnamed(name) &&
            !cJSON_AddStringToObject(*row, name, cz_record_cell(&table->record, i))) {
            cJSON_Delete(*row);
            *row = NULL;
        }
    }
    return *row ? CZ_OK
                : cz_fail(err, CZ_ERR_MEMORY, "out of memory while reading %s; free some memory",
                          table->stream->path);
}

cz_status cz_data_table_read_row(cz_data_table *table, cJSON **row, size_t *line, cz_error *err)
{
    const cz_record *record = &table->record;
    do {
        *line = table->stream->line;
        CZ_TRY(scan_row(table, err));
        cz_text_stream_take(table->stream, record->nbytes);
        if (record->width > 0 && !repeats_header(table))
            return build_row(table, row, err);
        if (record->width > 0)
            pass_over(&table->repeated_headers, *line);
        else if (record->n_cells > 1 || record->n_quoted > 0)
            pass_over(&table->empty_rows, *line);
    } while (record->nbytes > 0);
    report(table, &table->empty_rows, "of empty cells");
    report(table, &table->repeated_headers, "equal to the header");
    return CZ_OK;
}
