#include "train/data/formats/header.h"

#include <string.h>
#include <strings.h>

#define MAX_SAMPLED 32
#define MAX_SAMPLE_NBYTES CZ_MIB
#define MAX_TITLE_RECORDS 16
#define MAX_NAME_NBYTES 64
#define MAX_NAME_WORDS 4

/* What is kept of a record that is not blank. */
typedef struct outline {
    size_t offset;
    size_t n_cells;
    size_t width;
    size_t n_filled;
    size_t n_usual;
    bool has_names;
    bool is_one_word;
} outline;

typedef struct sample {
    outline records[MAX_SAMPLED];
    size_t count;
} sample;

static bool is_usual_name(const char *cell)
{
    static const char *const names[] = {
        "text",  "content", "sentence", "sentence1",  "sentence2", "premise",   "hypothesis",
        "label", "labels",  "score",    "completion", "prompt",    "input_ids", "messages"};
    for (size_t i = 0; i < CZ_LENGTH(names); i++) {
        if (strcasecmp(cell, names[i]) == 0)
            return true;
    }
    return false;
}

static bool could_be_name(const char *cell)
{
    const size_t nbytes = strlen(cell);
    size_t n_words = 1;
    for (size_t i = 0; i < nbytes; i++)
        n_words += cell[i] == ' ';
    return nbytes <= MAX_NAME_NBYTES && n_words <= MAX_NAME_WORDS &&
           strspn(cell, "0123456789+-.,") < nbytes && !strchr(".!?", cell[nbytes - 1]);
}

static outline outline_of(cz_record *record, size_t offset)
{
    outline o = {offset, record->n_cells, record->width, .has_names = true};
    for (size_t i = 0; i < record->width; i++) {
        const char *cell = cz_record_trim(record, i);
        if (*cell == '\0')
            continue;
        o.n_filled++;
        o.n_usual += is_usual_name(cell);
        o.has_names = o.has_names && could_be_name(cell);
        o.is_one_word = o.n_filled == 1 && !strchr(cell, ' ');
    }
    return o;
}

/* A record with broken quotes is sampled as a plain line: reading it will give the error. */
static cz_status take_sample(cz_text_stream *stream, char separator, cz_record *record, sample *out,
                             cz_error *err)
{
    out->count = 0;
    for (size_t offset = 0; out->count < MAX_SAMPLED && offset < MAX_SAMPLE_NBYTES;
         offset += record->nbytes) {
        cz_dialect dialect = {.separator = separator};
        CZ_TRY(cz_record_scan(record, stream, offset, dialect, err));
        dialect.has_bare_quotes = true;
        if (record->fault)
            CZ_TRY(cz_record_scan(record, stream, offset, dialect, err));
        if (record->width > 0 || record->fault)
            out->records[out->count++] = outline_of(record, offset);
        if (record->nbytes == 0 || record->fault)
            break;
    }
    return CZ_OK;
}

static double fit_below(const sample *s, size_t header)
{
    const size_t width = s->records[header].width;
    size_t n_fitting = 0;
    for (size_t i = header + 1; i < s->count; i++)
        n_fitting += s->records[i].n_cells >= width && s->records[i].width <= width;
    return (double)n_fitting / (double)cz_max(s->count - header - 1, 1);
}

/* Whether the records above this one are a title, and not a header and its rows. */
static bool is_below_title(const sample *s, size_t index)
{
    const outline *header = &s->records[index];
    bool are_narrower = true;
    bool are_single = true;
    for (size_t i = 0; i < index; i++) {
        are_narrower = are_narrower && s->records[i].width < header->width;
        are_single = are_single && s->records[i].n_filled == 1;
    }
    if (header->n_usual == 0)
        return header->has_names && are_narrower && are_single && fit_below(s, index) > 0.5;
    if (header->n_filled == 1 && are_single)
        return !s->records[0].is_one_word;
    return are_narrower || (header->n_usual > 1 && header->has_names);
}

static size_t find_header(const sample *s)
{
    const size_t count = cz_min(s->count, MAX_TITLE_RECORDS + 1);
    for (size_t i = 0; i < count; i++) {
        if (s->records[i].n_usual > 0 && (i == 0 || is_below_title(s, i)))
            return i;
    }
    for (size_t i = 1; i < count; i++) {
        if (is_below_title(s, i))
            return i;
    }
    return 0;
}

static cz_csv_layout layout_of(const sample *s, char separator)
{
    if (s->count == 0)
        return (cz_csv_layout){.separator = separator};
    const size_t index = find_header(s);
    const outline *header = &s->records[index];
    return (cz_csv_layout){.separator = separator,
                           .header_offset = header->offset,
                           .n_cells = header->n_cells,
                           .n_usual = header->n_usual,
                           .has_names = header->has_names,
                           .fit = fit_below(s, index)};
}

/* Positive if `a` is likelier than `b`, and 0 if nothing tells them apart. */
static int compare(const cz_csv_layout *a, const cz_csv_layout *b)
{
    if (a->n_usual != b->n_usual)
        return a->n_usual > b->n_usual ? 1 : -1;
    if ((a->n_cells > 1) != (b->n_cells > 1))
        return a->n_cells > 1 ? 1 : -1;
    return (a->fit > b->fit) - (a->fit < b->fit);
}

cz_status cz_find_csv_layout(cz_text_stream *stream, const char *separators, cz_csv_layout *out,
                             cz_error *err)
{
    cz_record record = {0};
    cz_status status = CZ_OK;
    for (const char *separator = separators; *separator; separator++) {
        sample s;
        CZ_TRY_CLEANUP(take_sample(stream, *separator, &record, &s, err));
        const cz_csv_layout layout = layout_of(&s, *separator);
        const int order = separator == separators ? 1 : compare(&layout, out);
        if (order > 0)
            *out = layout;
        else if (order == 0 && layout.n_cells > 1 && out->separator != '\t')
            out->rival = *separator; /* A tab in a header is never part of a name. */
    }

cleanup:
    cz_record_clear(&record);
    return status;
}
