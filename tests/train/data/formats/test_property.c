/* Random rows, saved in a random way and read in pieces of a random size, come back the same. */
#include <iconv.h>
#include <string.h>

#include "tests/train/data/formats/dump.h"

#define N_SEEDS 1500
#define PICK(rng, choices) ((choices)[rng_below((rng), CZ_LENGTH(choices))])

static const char *const names[] = {"text", "label", "my id", "Größe"};

typedef struct writer {
    test_rng rng;
    bool is_json;
    bool in_array;
    char separator;
    bool quotes_all;
    bool has_bare_quotes;
    bool has_index;
    bool has_trailing_separator;
    size_t n_columns;
    cz_string file;
    cz_string expected;
} writer;

static void put(cz_string *text, const char *part)
{
    assert_ok(cz_string_append(text, part, strlen(part), &err));
}

static size_t next_line(const cz_string *text)
{
    size_t line = 1;
    for (size_t i = 0; i < text->length; i++)
        line += text->data[i] == '\n';
    return line;
}

static void put_random_text(writer *w, size_t max_parts, cz_string *text)
{
    static const char *const parts[] = {"a", "bc", " ",  ",", ";", "|",  "\"", "\\",   "{",
                                        "}", "é",  "語", "😀", "1", "\t", "\n", "\"\"", "NaN"};
    for (size_t n = rng_below(&w->rng, max_parts); n > 0; n--) {
        const char *part = PICK(&w->rng, parts);
        put(text, w->has_bare_quotes && strchr("\t\n", *part) ? "" : part);
    }
}

static void put_cell(writer *w, const char *cell, bool is_first)
{
    const char separator[] = {w->separator, '\0'};
    const bool is_quoted = !w->has_bare_quotes &&
                           (w->quotes_all || strpbrk(cell, "\"\n") || strchr(cell, w->separator));
    put(&w->file, is_first ? "" : separator);
    put(&w->file, is_quoted ? "\"" : "");
    for (const char *at = cell; *at; at++)
        put(&w->file, is_quoted && *at == '"' ? "\"\"" : (char[]){*at, '\0'});
    put(&w->file, is_quoted ? "\"" : "");
}

static void put_record(writer *w, const cJSON *row, bool is_header)
{
    if (w->has_index)
        put_cell(w, is_header ? "" : "7", true);
    for (const cJSON *cell = row->child; cell; cell = cell->next)
        put_cell(w, is_header ? cell->string : cell->valuestring,
                 cell == row->child && !w->has_index);
    if (w->has_trailing_separator)
        put_cell(w, "", false);
}

static cJSON *random_row(writer *w, bool is_first)
{
    cJSON *row = cJSON_CreateObject();
    for (size_t i = 0; i < w->n_columns; i++) {
        cz_string cell = {0};
        put(&cell, is_first && w->has_bare_quotes ? "\"Bare\" quotes" : "");
        put_random_text(w, 8, &cell);
        put(&cell, i == 0 ? "z" : ""); /* A blank row is skipped. */
        cJSON_AddStringToObject(row, names[i], cell.data);
        free(cell.data);
    }
    return row;
}

static void put_head(writer *w, const cJSON *row)
{
    if (w->is_json) {
        put(&w->file, w->in_array ? "[" : "");
        return;
    }
    if (rng_chance(&w->rng, 0.2))
        assert_ok(cz_string_format(&w->file, &err, "sep=%c\n", w->separator));
    put(&w->file, rng_chance(&w->rng, 0.2) ? "Rows of March\n\n" : "");
    put_record(w, row, true);
}

static void put_rows(writer *w)
{
    w->is_json = rng_chance(&w->rng, 0.3);
    w->in_array = w->is_json && rng_chance(&w->rng, 0.5);
    w->separator = ",;\t|"[rng_below(&w->rng, 4)];
    w->n_columns = 1 + rng_below(&w->rng, CZ_LENGTH(names));
    w->has_bare_quotes = w->separator == '\t' && rng_chance(&w->rng, 0.5);
    /* Without quotes in its header, TSV with quoted line breaks and tabs may be ambiguous. */
    w->quotes_all = w->separator == '\t' || rng_chance(&w->rng, 0.3);
    w->has_index = rng_chance(&w->rng, 0.2);
    w->has_trailing_separator = rng_chance(&w->rng, 0.2);
    for (size_t i = 0, n_rows = 1 + rng_below(&w->rng, 70); i < n_rows; i++) {
        cJSON *row = random_row(w, i == 0);
        char *plain = cJSON_PrintUnformatted(row);
        char *indented = cJSON_Print(row);
        if (i == 0)
            put_head(w, row);
        put(&w->file, w->in_array && i > 0 ? "," : "");
        put(&w->file, rng_chance(&w->rng, 0.1) ? "\n\n" : "\n");
        assert_ok(cz_string_format(&w->expected, &err, "%zu:%s\n", next_line(&w->file), plain));
        if (w->is_json)
            put(&w->file, rng_chance(&w->rng, 0.5) ? plain : indented);
        else
            put_record(w, row, false);
        cJSON_free(indented);
        cJSON_free(plain);
        cJSON_Delete(row);
    }
    put(&w->file, w->in_array ? "]" : "");
    put(&w->file, rng_chance(&w->rng, 0.5) ? "\n" : "");
}

static void replace(cz_string *text, cz_string with)
{
    free(text->data);
    *text = with;
}

static void encode(cz_string *text, const char *encoding)
{
    size_t room = 4 * text->length;
    cz_string encoded = {malloc(room), 0, room};
    char *in = text->data;
    char *out = encoded.data;
    iconv_t converter = iconv_open(encoding, "UTF-8");
    assert_int_equal(iconv(converter, &in, &text->length, &out, &room), 0);
    iconv_close(converter);
    encoded.length = encoded.capacity - room;
    replace(text, encoded);
}

static void save_somehow(writer *w, const char *path)
{
    static const char *const line_ends[] = {"\n", "\r\n", "\r"};
    static const char *const encodings[] = {"UTF-8", "UTF-16LE", "UTF-16BE", "UTF-32LE",
                                            "UTF-32BE"};
    const char *line_end = PICK(&w->rng, line_ends);
    const bool is_marked = rng_chance(&w->rng, 0.5);
    cz_string text = {0};
    put(&text, is_marked ? "\ufeff" : "");
    for (const char *at = w->file.data; *at; at++)
        put(&text, *at == '\n' ? line_end : (char[]){*at, '\0'});
    if (is_marked)
        encode(&text, PICK(&w->rng, encodings));
    if (rng_chance(&w->rng, 0.3)) {
        const size_t cut = rng_below(&w->rng, text.length + 1);
        cz_string packed = {0};
        append_gzip_member(&packed, text.data, cut);
        append_gzip_member(&packed, text.data + cut, text.length - cut);
        replace(&text, packed);
    }
    write_file(path, text.data, text.length);
    free(text.data);
}

static void check(writer *w, const char *path)
{
    save_somehow(w, path);
    const size_t piece_nbytes = 4 + rng_below(&w->rng, rng_chance(&w->rng, 0.3) ? 16 : 2000);
    cz_string actual = {0};
    cz_error err;
    if (dump_file(path, piece_nbytes, NULL, true, &actual, &err) != CZ_OK)
        test_fail("seed %d: %s", (int)w->rng.seed, err.message);
    if (strcmp(actual.data, w->expected.data) != 0)
        test_fail("seed %d: %.300s\ngives\n%.300s", (int)w->rng.seed, w->file.data, actual.data);
    free(actual.data);
    free(w->expected.data);
    free(w->file.data);
}

static void rows_come_back_the_same(void **state)
{
    (void)state;
    const char *json = scratch_file("a.json", "");
    const char *csv = scratch_file("a.csv", "");
    const char *tsv = scratch_file("a.tsv.gz", "");
    for (uint64_t seed = 0; seed < N_SEEDS; seed++) {
        writer w = {.rng = {seed, 0}};
        put_rows(&w);
        check(&w, w.is_json ? json : w.separator == '\t' ? tsv : csv);
    }
}

static void text_comes_back_the_same(void **state)
{
    (void)state;
    const char *path = scratch_file("a.txt", "");
    for (uint64_t seed = 0; seed < N_SEEDS / 5; seed++) {
        writer w = {.rng = {seed, 0}};
        put(&w.file, "z");
        put_random_text(&w, 2000, &w.file);
        put(&w.expected, w.file.data);
        check(&w, path);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(rows_come_back_the_same),
        cmocka_unit_test(text_comes_back_the_same),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
