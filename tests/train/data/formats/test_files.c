/* Files as people save them, each read in the smallest pieces and in large ones. Texts use ' for
 * the quote that would need an escape in C. */
#include <string.h>

#include "tests/train/data/formats/dump.h"
#include "tests/train/data/recorded_log.h"
#include "train/data/formats/foreign.h"

#define BYTES(literal) (literal), sizeof(literal) - 1
#define CLEAN "{'text':'a b','label':'x'}\n{'text':'c','label':'y'}\n"

static recorded_log *heard;
static bool with_lines;
static cz_string dumped;

static char *quoted(const char *text)
{
    char *copy = scratch_format("%s", text);
    for (char *at = copy; (at = strchr(at, '\''));)
        *at = '"';
    return copy;
}

static cz_status read_bytes(const char *name, const char *bytes, size_t nbytes, cz_error *err)
{
    const char *path = scratch_file(name, "");
    write_file(path, bytes, nbytes);
    heard = recorded_log_new();
    dumped.length = 0;
    const cz_status status = dump_file(path, CZ_MIB, &heard->log, with_lines, &dumped, err);
    if (nbytes > CZ_MIB)
        return status;
    cz_string again = {0};
    cz_error other = {0};
    assert_int_equal(dump_file(path, 4, NULL, with_lines, &again, &other), status);
    assert_string_equal(status ? other.message : again.data, status ? err->message : dumped.data);
    free(again.data);
    return status;
}

static cz_status read_text(const char *name, const char *text, cz_error *err)
{
    return read_bytes(name, quoted(text), strlen(text), err);
}

static void expect(const char *name, const char *text, const char *rows)
{
    cz_error err;
    if (read_text(name, text, &err) != CZ_OK)
        test_fail("%s\n%s", text, err.message);
    if (strcmp(dumped.data, quoted(rows)) != 0)
        test_fail("%s\ngives\n%s", text, dumped.data);
}

static void a_table_reads_the_same_however_it_was_saved(void **state)
{
    (void)state;
    const char *const forms[] = {
        "text,label\na b,x\nc,y\n",
        "\ufefftext;label\r\na b;x\r\nc;y",
        "text\tlabel\ra b\tx\rc\ty\r",
        "text|label\r\r\na b|x\r\r\nc|y\r\r\n",
        "sep=:\ntext:label\na b:x\nc:y\n",
        "'sep=;'\n'text';'label'\n'a b';'x'\n'c';'y'\n",
        "\n \n text\u00a0,label \na b,x\n\n  \nc,y\n\n",
        "text, label\n'a b' , x\nc, 'y'\n",
        "text,label,,\na b,x,\nc,y,,,\n",
        "Report, as of March\ntext,label\na b,x\nc,y\n",
        "Made by me, today;;\n;;\nDraft;;\ntext;label;\na b;x;\nc;y;\n",
        ",,\n,text,label\n,a b,x\n,c,y\n",
        "Unnamed: 0,text,label\n0,a b,x\n1,c,y\n",
        "text,label\na b,x\n\ufefftext,label\nc,y\n",
    };
    for (size_t i = 0; i < CZ_LENGTH(forms); i++) {
        expect("a.csv", forms[i], CLEAN);
        expect("A.TSV", forms[i], CLEAN);
    }
    expect("no-ending", forms[0], CLEAN);
    expect("unpacked.csv.gz", forms[0], CLEAN);
    expect("a.csv", CLEAN, CLEAN);
    expect("a.csv", "Poems\npoem;kind\na, b;c\n", "{'poem':'a, b','kind':'c'}\n");
    expect("a.csv", ",poem\nfirst,a\n", "{'poem':'a'}\n");
    expect("a.csv", "text;price, net\na;1,5\n", "{'text':'a','price, net':'1,5'}\n");
    expect("a.csv", "q,kind\nwhy,text\n", "{'q':'why','kind':'text'}\n");
    expect("a.csv", "My notes\n\ntext\nOne, two\n'Three; four'\n",
           "{'text':'One, two'}\n{'text':'Three; four'}\n");
}

static void what_is_passed_over_is_reported(void **state)
{
    (void)state;
    with_lines = true;
    expect("a.csv", "Title\n,text,label\n0,'a\r\nb',x\n,,\n\n,text,label\n1,c,y\n",
           "3:{'text':'a\\nb','label':'x'}\n8:{'text':'c','label':'y'}\n");
    with_lines = false;
    assert_contains(heard->text, "the header is on line 2");
    assert_contains(heard->text, "1 column with no name");
    assert_contains(heard->text, "1 row of empty cells, first on line 5");
    assert_contains(heard->text, "1 row equal to the header, first on line 7");
    expect("a.csv", "a,1\nb,2\n", "{'a':'b','1':'2'}\n");
    expect("a.txt", "text\tlabel\r\na\tb\r", "text\tlabel\na\tb\n");
    assert_contains(heard->text, "looks like a table");
    expect("a.txt", CLEAN, CLEAN);
    assert_contains(heard->text, "looks like JSON");
    expect("a.csv", "\ntext,label\na b,x\n\nc,y\n", CLEAN);
    assert_string_equal(heard->text, "");
}

static void tsv_may_quote_its_cells_or_not(void **state)
{
    (void)state;
    expect("a.tsv", "text\tn\n'a'\t1\n'b' c\t2\n",
           "{'text':'\\'a\\'','n':'1'}\n{'text':'\\'b\\' c','n':'2'}\n");
    expect("a.tsv", "text\tn\n'a\t1\nb\t2\n", "{'text':'\\'a','n':'1'}\n{'text':'b','n':'2'}\n");
    expect("a.tsv", "text\tn\n'a'\t1\n5' b\t2\n",
           "{'text':'\\'a\\'','n':'1'}\n{'text':'5\\' b','n':'2'}\n");
    expect("a.tsv", "text\tn\n'a'\t1\n'''b''\tc'\t2\n\n'd\ne'\t3\n",
           "{'text':'a','n':'1'}\n{'text':'\\'b\\'\\tc','n':'2'}\n{'text':'d\\ne','n':'3'}\n");
    assert_fails(read_text("a.tsv", "text\tn\n'a\t1\nb'\t2\n", &err), CZ_ERR_FORMAT, "line 2",
                 "up to line 3", "quoting=3");
    expect("a.tsv", "'text'\t'n'\n'a\t1\nb'\t2\n", "{'text':'a\\t1\\nb','n':'2'}\n");
}

static void json_reads_the_same_however_it_was_saved(void **state)
{
    (void)state;
    const char *const forms[] = {
        "\ufeff{'text': 'a b', 'label': 'x'}\r\n\r\n\ufeff{'text': 'c', 'label': 'y'}",
        " [\n{\n'text': 'a b',\n'label': 'x'\n},\n{'text': 'c', 'label': 'y'},\n]\n",
        "{'text': '\\u0061 b', 'label': 'x'},{'text': 'c', 'label': 'y'},\n",
    };
    for (size_t i = 0; i < CZ_LENGTH(forms); i++) {
        expect("a.JSONL", forms[i], CLEAN);
        expect("a.data", forms[i], CLEAN);
    }
    expect("a.json", "{\n'a': [\n{\n'b': '}\\'\\\\'\n}\n]\n}", "{'a':[{'b':'}\\'\\\\'}]}\n");
    expect("a.json", "{'a': NaN, 'b': 'NaN'}", "{'a':null,'b':'NaN'}\n");
    expect("a.json", "[]", "");
}

static void a_fault_is_named_with_its_line(void **state)
{
    (void)state;
    const char *const bad[][4] = {
        {"a.csv", "text,label\na,x\nb, c,y\n", "line 3", "3 cells, but the header on line 1 has 2"},
        {"a.csv", "text,label,\na,x,\nb, c,y\n", "line 3", "3 cells"},
        {"a.csv", "text,label\na,x\nb\nc,y\n", "line 3", "1 cell,"},
        {"a.csv", "text,label\na,x\n'b,y\nc,z\n", "line 3", "never closed"},
        {"a.csv", "text,label\n'a,x\n'b',y\n", "line 2", "quote on line 3"},
        {"a.csv", "text,label\n'a \\'b\\'',x\n", "line 2", "goes on after"},
        {"a.csv", "a,b;c\n1,2;3\n", "line 1", "sep=;"},
        {"a.csv", "It was a dark night.\nIt rained.\n", "line 1", "not like a header"},
        {"a.csv", ",Unnamed: 1\n0,1\n", "line 1", "no column has a name"},
        {"a.csv", "text\r\na\rcaf\xe9\n", "line 3: byte 0xe9", "iconv -f WINDOWS-1252"},
        {"a.txt", "a\n\xe2\x82", "line 2", "0xe2"},
        {"a.txt", "\ufeff \r\n", "a.txt is empty", ""},
        {"a.jsonl", "{}\n{'a': [1,\n{}\n", "line 2", "not valid JSON"},
        {"a.jsonl", "{}\n{'a': 'b\\", "line 2", "not valid JSON"},
        {"a.jsonl", "{}\n[1]\n", "line 2", "starts with {"},
        {"a.json", "[{}\n{}]", "line 2", "comma"},
        {"a.json", "[{},\n", "line 2", "cut short"},
        {"a.json", "[{}]\n[{}]", "line 2", "nothing after"},
        {"a.csv", "version https://git-lfs.github.com/spec/v1\n", "a.csv", "git lfs pull"},
        {"a.txt", "\n<!DOCTYPE html>\n", "a.txt", "web page"},
    };
    for (size_t i = 0; i < CZ_LENGTH(bad); i++)
        assert_fails(read_text(bad[i][0], bad[i][1], &err), CZ_ERR_FORMAT, bad[i][2], bad[i][3]);
    assert_fails(read_bytes("a.txt", BYTES("a\0b\0"), &err), CZ_ERR_FORMAT, "0x00", "UTF-16LE");
    assert_fails(read_bytes("a.csv", BYTES("text\na\0b\n"), &err), CZ_ERR_FORMAT, "line 2", "a NUL",
                 "tr -d '\\000'");
    assert_fails(read_bytes("a.txt", BYTES("\xff\xfe\n\0z"), &err), CZ_ERR_FORMAT, "line 2");
    assert_fails(read_bytes("a.txt", BYTES("\xff\xfez\0\0\0z\0"), &err), CZ_ERR_FORMAT, "line 1");
    expect("a.html", "<html>", "<html>");
}

static void gzip_must_be_whole(void **state)
{
    (void)state;
    cz_string file = {0};
    append_gzip_member(&file, BYTES("one\r"));
    const size_t first_nbytes = file.length;
    append_gzip_member(&file, BYTES("\ntwo"));
    for (size_t nbytes = 2; nbytes < file.length; nbytes++) {
        if (nbytes != first_nbytes)
            assert_fails(read_bytes("a.gz", file.data, nbytes, &err), CZ_ERR_FORMAT, "cut short");
    }
    assert_ok(cz_string_append(&file, BYTES("\0\0\0more"), &err));
    assert_ok(read_bytes("a.txt", file.data, file.length - 4, &err));
    assert_string_equal(dumped.data, "one\ntwo");
    assert_fails(read_bytes("a.gz", file.data, file.length, &err), CZ_ERR_FORMAT, "damaged");
    file.data[first_nbytes - 8] ^= 1; /* The checksum. */
    assert_fails(read_bytes("a.gz", file.data, first_nbytes, &err), CZ_ERR_FORMAT, "damaged");
    free(file.data);
}

/* Random letters, which gzip cannot make much shorter. */
static char *noise(size_t nbytes)
{
    test_rng rng = {1, 0};
    char *text = scratch_alloc(nbytes + 1, 1);
    for (size_t i = 0; i < nbytes; i++)
        text[i] = (char)('a' + rng_below(&rng, 26));
    return text;
}

static void gzip_that_is_cut_where_a_read_ends_is_refused(void **state)
{
    (void)state;
    const size_t nbytes = 4096;
    cz_string file = {0};
    append_gzip_member(&file, noise(nbytes), nbytes);
    const char *path = scratch_file("a.txt.gz", "");
    for (size_t n_lost = 1; n_lost <= 12; n_lost++) {
        write_file(path, file.data, file.length - n_lost);
        for (size_t piece_nbytes = nbytes - 8; piece_nbytes <= nbytes; piece_nbytes++) {
            cz_string text = {0};
            assert_fails(dump_file(path, piece_nbytes, NULL, false, &text, &err), CZ_ERR_FORMAT,
                         "ends within its gzip data");
            free(text.data);
        }
    }
    free(file.data);
}

static void a_gzip_member_with_a_damaged_start_is_not_dropped(void **state)
{
    (void)state;
    cz_string file = {0};
    append_gzip_member(&file, BYTES("one"));
    const size_t first_nbytes = file.length;
    append_gzip_member(&file, BYTES("two"));
    assert_ok(cz_string_append(&file, scratch_alloc(4096, 1), 4096, &err));
    assert_ok(read_bytes("a.gz", file.data, file.length, &err));
    file.data[first_nbytes] ^= 1;
    assert_fails(read_bytes("a.gz", file.data, file.length, &err), CZ_ERR_FORMAT, "damaged");
    free(file.data);
}

static void other_formats_get_the_line_that_converts_them(void **state)
{
    (void)state;
    assert_fails(read_text("a.PARQUET", "x", &err), CZ_ERR_UNSUPPORTED, "czero prepare");
    assert_fails(read_text("a.csv", "PAR1\x15", &err), CZ_ERR_UNSUPPORTED, "czero prepare");
    assert_fails(read_text("a.xlsx", "PK\3\4", &err), CZ_ERR_UNSUPPORTED, "save it as CSV");
    assert_fails(read_text("a.csv", "PK\3\4", &err), CZ_ERR_UNSUPPORTED, "zip");
    assert_fails(read_text("a.arrow", "x", &err), CZ_ERR_UNSUPPORTED, "czero prepare");
    assert_fails(read_text("a $b.tar.gz", "x", &err), CZ_ERR_UNSUPPORTED, "tar -xf '",
                 "/a $b.tar.gz'");
    assert_string_equal(cz_shell_path("-it's").text, "'./-it'\\''s'");
    assert_string_equal(cz_shell_path("a\nb").text, "FILE");
    assert_string_equal(cz_shell_path(scratch_format("%400d", 1)).text, "FILE");
}

static cz_status read_run(const char *name, const char *start, char filler, size_t count,
                          cz_error *err)
{
    const size_t nbytes = strlen(start) + count;
    char *text = scratch_alloc(nbytes, 1);
    memset(text, filler, nbytes);
    memcpy(text, quoted(start), nbytes - count);
    return read_bytes(name, text, nbytes, err);
}

static void limits_are_kept(void **state)
{
    (void)state;
    assert_ok(read_run("a.csv", "text\n", 'a', 16 * CZ_MIB, &err));
    assert_int_equal(dumped.length, 16 * CZ_MIB + strlen("{'text':''}\n"));
    assert_fails(read_run("a.csv", "text\n'", '\n', 16 * CZ_MIB, &err), CZ_ERR_FORMAT, "line 2",
                 "16.0 MiB");
    assert_fails(read_run("a.json", "{}\n{'a': '", 'a', 16 * CZ_MIB, &err), CZ_ERR_FORMAT, "line 2",
                 "16.0 MiB");
    assert_ok(read_run("a.csv", "text,label\na", ',', 16383, &err));
    assert_fails(read_run("a.csv", "text,label\na", ',', 16384, &err), CZ_ERR_FORMAT, "line 2",
                 "16,384");
    assert_fails(read_run("a.json", "{'a': ", '[', 100, &err), CZ_ERR_FORMAT, "100 levels");
}

static bool read_number(const char *table, const char *text, double *out)
{
    cz_data_reader *reader;
    assert_ok(cz_data_open(scratch_file("a.csv", table), NULL, &reader, &err));
    cJSON *value = cJSON_CreateString(text);
    const bool is_number = cz_data_number(reader, value, out);
    cJSON_Delete(value);
    cz_data_close(reader);
    return is_number;
}

static void a_comma_is_decimal_where_it_can_be_nothing_else(void **state)
{
    (void)state;
    const struct {
        const char *text;
        double value;
    } good[] = {{" 1.5 ", 1.5},    {"-0,125", -0.125}, {"1,25", 1.25},
                {"+2,5E-1", 0.25}, {"\u22123", -3},    {"1234,500", 1234.5}};
    const char *const bad[] = {"",    " ",     "1,234", "1.234,5", "1,2,3",
                               "nan", "1e999", "0x10",  "1 2",     "5%"};
    double value;
    for (size_t i = 0; i < CZ_LENGTH(good); i++)
        assert_true(read_number("a,b", good[i].text, &value) && value == good[i].value);
    for (size_t i = 0; i < CZ_LENGTH(bad); i++)
        assert_false(read_number("a,b", bad[i], &value));
    assert_true(read_number("a;b", "1,250", &value) && value == 1.25);
}

static void a_column_is_found_in_any_letter_case(void **state)
{
    (void)state;
    cJSON *row = cJSON_Parse(quoted("{'Text': 1, 'text': 2, 'LABEL': 3}"));
    const cJSON *column;
    assert_ok(cz_data_column(row, "text", &column, &err));
    assert_int_equal(column->valueint, 2);
    assert_ok(cz_data_column(row, "label", &column, &err));
    assert_int_equal(column->valueint, 3);
    assert_ok(cz_data_column(row, "score", &column, &err));
    assert_null(column);
    assert_fails(cz_data_column(row, "TEXT", &column, &err), CZ_ERR_FORMAT, "twice");
    cJSON_Delete(row);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_table_reads_the_same_however_it_was_saved),
        cmocka_unit_test(what_is_passed_over_is_reported),
        cmocka_unit_test(tsv_may_quote_its_cells_or_not),
        cmocka_unit_test(json_reads_the_same_however_it_was_saved),
        cmocka_unit_test(a_fault_is_named_with_its_line),
        cmocka_unit_test(gzip_must_be_whole),
        cmocka_unit_test(gzip_that_is_cut_where_a_read_ends_is_refused),
        cmocka_unit_test(a_gzip_member_with_a_damaged_start_is_not_dropped),
        cmocka_unit_test(other_formats_get_the_line_that_converts_them),
        cmocka_unit_test(limits_are_kept),
        cmocka_unit_test(a_comma_is_decimal_where_it_can_be_nothing_else),
        cmocka_unit_test(a_column_is_found_in_any_letter_case),
    };
    const int n_failed = cmocka_run_group_tests(tests, NULL, NULL);
    free(dumped.data);
    return n_failed;
}
