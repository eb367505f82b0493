/* Data files for a causal language model. */
#include <stdio.h>
#include <string.h>

#include "tests/train/data/loading.h"

static void a_text_is_cut_into_blocks(void **state)
{
    (void)state;
    assert_string_equal(rows_of("a.txt", "ab\n\033efghijklmn"), "ab\n\033ef|ghijkl|");
    assert_string_equal(shown_targets(), "b\n\033ef-|hijkl-|");
    assert_contains(heard->text, "the first row is \"ab\\n\\x1bef\"");
    assert_contains(heard->text, "2 rows of 6 tokens");
    assert_contains(heard->text, "dropped a tail of 2 tokens");
    options.max_seq_length = 2;
    assert_string_equal(rows_of("notes", "[ab]"), "[a|b]|");

    options.max_seq_length = 0;
    options.max_positions = 2000;
    assert_ok(load("a.txt", scratch_format("%2100d", 1), &err));
    assert_int_equal(loaded()->n_tokens, 2048);
}

static void rows_of_text_are_packed_or_cut(void **state)
{
    (void)state;
    const char *const rows = "{\"id\": \"x\", \"text\": \"abc\"}\n{\"text\": \" \"}\n"
                             "{\"text\": null}\n{\"text\": \"defghijk\"}\n{\"text\": \"l\"}\n";
    assert_string_equal(rows_of("a.jsonl", rows), "abc$de|fghijk|");
    assert_int_equal(n_tokenizer_calls, 1);
    assert_contains(heard->text, "the text is in \"text\"");
    assert_contains(heard->text, "2 of 5 rows had no text and were skipped, first on line 2");
    assert_contains(heard->text, "dropped a tail of 3 tokens");
    options.packing = false;
    assert_string_equal(rows_of("a.jsonl", rows), "abc$|defghi|l$|");
    assert_contains(heard->text,
                    "1 of 5 rows were truncated to 6 tokens (--max_seq_length), first on line 4");
}

static void no_row_is_lost_as_a_header(void **state)
{
    (void)state;
    const char *const rows = "What did you see there?,2024\nabcde,1\n";
    assert_fails(load("a.csv", rows, &err), CZ_ERR_FORMAT, "line 1: this looks like a row");
    options.text_column = "What did you see there?";
    assert_string_equal(rows_of("a.csv", rows), "abcde$|");
}

static void the_text_column_is_found_or_named(void **state)
{
    (void)state;
    options.packing = false;
    assert_string_equal(rows_of("a.json", "{\"title\": \"t\", \"Content\": \"c\"}"), "c$|");
    assert_string_equal(rows_of("a.json", "{\"poem\": \"p\"}"), "p$|");
    const char *const both = "{\"text\": \"t\", \"input_ids\": [1, 2]}";
    assert_string_equal(rows_of("a.json", both), "12|");
    assert_fails(load("a.json", "{\"id\": \"1\", \"notes\": []}", &err), CZ_ERR_FORMAT, "line 1",
                 "\"id\", \"notes\"", "--dataset_text_field");
    assert_string_equal(rows_of("a.csv", "id,year,poem\nx,1999,p\n"), "p$|");
    assert_string_equal(rows_of("a.csv", "body,text\nb,t\n"), "t$|");
    assert_fails(load("a.csv", "body,content\nb,c\n", &err), CZ_ERR_CONFIG,
                 "\"content\" and \"body\"", "--dataset_text_field");
    options.text_column = "text";
    assert_string_equal(rows_of("a.json", both), "t$|");
    assert_fails(load("a.json", "{\"poem\": \"p\"}", &err), CZ_ERR_CONFIG, "\"text\"", "\"poem\"");
}

static void tokenized_rows_need_no_tokenizer(void **state)
{
    (void)state;
    const char *const rows =
        "{\"input_ids\": [1, 2, 3]}\n"
        "{\"input_ids\": [4, 5, 6, 7], \"labels\": [4, -100, 9, 7]}\n"
        "{\"input_ids\": [8]}\n"
        "{\"input_ids\": [0, 1, 2, 0, 0, 0, 0], \"labels\": [0, 1, 3, 0, 0, 0, "
        "0], \"attention_mask\": [0, 1, 1, 0, 0, 0, 0]}\n";
    assert_string_equal(rows_of("a.jsonl", rows), "123|4567|8|12|");
    assert_string_equal(shown_targets(), "23-|-97-|-|3-|");
    assert_int_equal(loaded()->n_targets, 5);
    assert_contains(heard->text, "the first row is [1, 2, 3]");
    assert_contains(heard->text, "1 of 4 rows had their padding removed, first on line 4");
    assert_null(strstr(heard->text, "tail"));

    options.max_seq_length = 3;
    assert_string_equal(rows_of("a.jsonl", rows), "123|456|8|12|");
    assert_string_equal(shown_targets(), "23-|-9-|-|3-|");
    assert_contains(heard->text, "1 of 4 rows were truncated to 3 tokens");
    assert_int_equal(n_tokenizer_calls, 0);
    style = UNREADABLE;
    assert_string_equal(rows_of("a.csv", "input_ids,labels\n\"[1, 2]\",\"[-100, 5]\"\n"), "12|");
    assert_string_equal(shown_targets(), "5-|");
    assert_contains(heard->text, "is \"1 [[5]]\"");
}

static void a_file_reads_the_same_however_it_was_saved(void **state)
{
    (void)state;
    options.packing = false;
    const char *const forms[][2] = {
        {"a.jsonl", "{\"text\": \"a}\\\"\"}\n{\"text\": \"\\\\\"}\n"},
        {"a.JSONL", "\xef\xbb\xbf{\"text\": \"a}\\\"\"}\r\n\r\n\xef\xbb\xbf{\"TEXT\": \"\\\\\"}"},
        {"a.json", " [\n{\n  \"text\": \"a}\\\"\"\n},\n{\"x\": {}, \"text\": \"\\\\\"}\n]\n"},
        {"a.data", "{\n  \"text\": \"\\u0061}\\\"\"\n}\r{\"text\": \"\\\\\"}\r"},
    };
    for (size_t i = 0; i < CZ_LENGTH(forms); i++)
        assert_string_equal(rows_of(forms[i][0], forms[i][1]), "a}\"$|\\$|");

    assert_string_equal(rows_of("a.txt", "\xef\xbb\xbfwx\r\ny\rz"), "wx\ny\nz|");
    const char *path = scratch_file("a.txt", "");
    write_file(path, "\xff\xfew\0x\0\r\0\n\0y\0\n\0z\0", 16);
    assert_ok(load_path(path, &err));
    assert_string_equal(shown_tokens(), "wx\ny\nz|");

    assert_ok(load("a.txt", forms[0][1], &err));
    assert_contains(heard->text, "looks like JSON");
}

static void a_bad_row_is_named_by_its_line(void **state)
{
    (void)state;
    const char *const bad[][2] = {
        {"{\"input_ids\": [1, 262]}", "input_ids[1] is 262, not a whole number from 0 to 261"},
        {"{\"input_ids\": [-100]}", "input_ids[0] is -100"},
        {"{\"input_ids\": [1.5]}", "1.5"},
        {"{\"input_ids\": [[1, 2]]}", "no number"},
        {"{\"input_ids\": []}", "empty"},
        {"{\"input_ids\": [1], \"input_ids\": [2]}", "twice"},
        {"{\"input_ids\": [1, 2], \"labels\": [1]}", "\"labels\" has 1 numbers"},
        {"{\"input_ids\": [1, 2], \"labels\": [1, -1]}", "labels[1] is -1"},
        {"{\"input_ids\": [1, 2, 3, 4, 5, 6, 7]}", "--max_seq_length 6"},
        {"{\"text\": \"a\"}", "no \"input_ids\""},
        {"{\"input_ids\": [1, 2", "not valid JSON"},
        {"{\"input_ids: [1, 2]}", "not valid JSON"},
        {"[1, 2]", "starts with {"},
    };
    for (size_t i = 0; i < CZ_LENGTH(bad); i++) {
        const char *text = scratch_format("{\"input_ids\": [1, 2]}\r\n\r\n%s\n{}\n", bad[i][0]);
        assert_fails(load("a.jsonl", text, &err), CZ_ERR_FORMAT, "a.jsonl, line 3", bad[i][1]);
    }
    assert_fails(load("a.json", "{\"input_ids\": [1, 2, 3], \"attention_mask\": [1, 0, 1]}", &err),
                 CZ_ERR_UNSUPPORTED, "attention_mask");
    assert_fails(load("a.json", "[{\"text\": \"a\"},\n{\"text\": [5]}]", &err), CZ_ERR_FORMAT,
                 "line 2", "no text");
    assert_fails(load("a.json", "[{\"text\": \"a\"}\n{\"text\": \"b\"}]", &err), CZ_ERR_FORMAT,
                 "line 2", "comma");
    assert_fails(load("a.json", "[{\"text\": \"a\"},", &err), CZ_ERR_FORMAT, "cut short");
}

static void an_unusable_file_is_explained(void **state)
{
    (void)state;
    assert_fails(load("a.txt", " \n", &err), CZ_ERR_FORMAT, "a.txt is empty");
    assert_fails(load("a.json", "[]", &err), CZ_ERR_FORMAT, "no rows");
    assert_fails(load("a.txt", "abcd", &err), CZ_ERR_FORMAT, "only 4 tokens", "--max_seq_length 4");
    assert_fails(load("a.txt", "abc\ncaf\xe9", &err), CZ_ERR_FORMAT, "line 2", "UTF-8");
    assert_fails(load("a.json", "{\"input_ids\": [1]}", &err), CZ_ERR_FORMAT,
                 "no token to predict");
    assert_fails(load_path(scratch_format("%s/a.txt", scratch_folder()), &err), CZ_ERR_NOT_FOUND,
                 "a.txt");
    options.vocab_size = END_ID;
    assert_fails(load("a.json", "{\"text\": \"a\"}", &err), CZ_ERR_CONFIG, "line 1", "id 256");
    assert_fails(load("a.txt", "a<|endoftext|>", &err), CZ_ERR_CONFIG, "a.txt", "id 256");
    options.max_seq_length = 7;
    assert_fails(load("a.txt", "abcdefgh", &err), CZ_ERR_CONFIG, "--max_seq_length is 7", "6");
}

static void a_damaged_file_loads_or_gets_a_message(void **state)
{
    (void)state;
    const char *const clean[] = {
        "[{\"text\": \"ab\\\"c\"},\n{\"text\": \"d\\\\efgh\"}]",
        "{\"input_ids\": [1, 2], \"labels\": [-100, 2]}\n{\"input_ids\": [3, 4]}\n",
        "{\"text\": \"a\", \"label\": 19}\n{\"text\": \"b\", \"label\": \"no\"}\n",
        "{\"text1\": \"a\", \"text2\": \"b\", \"score\": 0.5}\n",
    };
    const char replacements[] = "{}[]\",:\\\n -9e";
    const char *path = scratch_file("a.json", "");
    options.log = NULL;
    for (uint64_t seed = 0; seed < 2000; seed++) {
        test_rng rng = {seed, 0};
        char *text = scratch_format("%s", clean[seed % CZ_LENGTH(clean)]);
        const size_t length = strlen(text);
        for (size_t n = rng_below(&rng, 3); n > 0; n--)
            text[rng_below(&rng, length)] = replacements[rng_below(&rng, sizeof replacements - 1)];
        remove(path); /* Writing over a file would wait for the disk. */
        write_file(path, text, rng_chance(&rng, 0.3) ? rng_below(&rng, length) : length);
        cz_error err = {0};
        if (load_path(path, &err) != CZ_OK && (dataset || !strstr(err.message, path)))
            test_fail("seed %d: %s", (int)seed, err.message);
    }
}

static void the_begin_token_is_the_tokenizers(void **state)
{
    (void)state;
    style = LIKE_LLAMA;
    assert_string_equal(rows_of("a.txt", "abcdefghijk"), "^abcde|fghijk|");
    assert_string_equal(rows_of("a.csv", "text\nab\ncdefgh\n"), "^ab$^c|defgh$|");
    options.packing = false;
    assert_string_equal(rows_of("a.csv", "text\nab\ncdefgh\n"), "^ab$|^cdefg|");
}

static void only_a_completion_and_its_end_are_learnt(void **state)
{
    (void)state;
    style = LIKE_LLAMA;
    const char *const rows = "prompt,completion\nq,ab\nqrstu,c\nqr,defg\nq,a<|endoftext|>\nq,\n";
    assert_string_equal(rows_of("a.csv", rows), "^qab$|^qrdef|^qa$|^q$|");
    assert_string_equal(shown_targets(), "-ab$-|--def-|-a$-|-$-|");
    assert_contains(heard->text, "is \"<s>q[[ab<|endoftext|>]]\"");
    assert_contains(heard->text, "1 of 5 rows had no completion");
    assert_contains(heard->text, "skipped, first on line 3");
    assert_contains(heard->text, "1 of 5 rows were truncated to 6 tokens");
    assert_fails(load("a.csv", "prompt,completion\nqrstu,c\n", &err), CZ_ERR_FORMAT,
                 "raise --max_seq_length");

    /* One token spans the end of this prompt. */
    assert_string_equal(rows_of("a.csv", "prompt,completion\nq<se,p>a\n"), "^q/a$|");
    assert_string_equal(shown_targets(), "-/a$-|");
    options.text_columns = "ask,reply";
    assert_string_equal(rows_of("a.csv", "reply,ask\na,q\n"), "^qa$|");
}

#define SAYS(role, text) "{\"role\": \"" role "\", \"content\": \"" text "\"}"
#define EXCHANGE SAYS("user", "q") "," SAYS("assistant", "a")

static void only_the_assistants_turns_are_learnt(void **state)
{
    (void)state;
    style = LIKE_LLAMA;
    options.max_positions = 64;
    const char *const exchange = "<user\nq>\n<assistant\na>\n|";
    const char *const rows = "{\"messages\": [" EXCHANGE "]}\n"
                             "{\"messages\": [" SAYS("user", "q") "]}\n{\"messages\": []}\n";
    assert_string_equal(rows_of("a.jsonl", rows), exchange);
    assert_string_equal(shown_targets(), "-------------------a>--|");
    assert_contains(heard->text, "2 of 3 rows had no completion or assistant's turn");
    assert_contains(heard->text, "skipped, first on line 2");
    assert_fails(
        load("a.jsonl", scratch_format("%s{\"messages\": [" SAYS("cat", "m") "]}", rows), &err),
        CZ_ERR_UNSUPPORTED, "\"cat\"", "pip install");
    assert_string_equal(rows_of("a.jsonl", "{\"conversations\": [{\"from\": \"human\", \"value\": "
                                           "\"q\"}, {\"from\": \"gpt\", \"value\": \"a\"}]}"),
                        exchange);

    assert_ok(load("a.jsonl", "{\"messages\": [" EXCHANGE "," EXCHANGE "]}", &err));
    assert_int_equal(loaded()->n_targets, 4);
    assert_ok(
        load("a.jsonl", "{\"prompt\": [" EXCHANGE "], \"completion\": [" EXCHANGE "]}", &err));
    assert_int_equal(loaded()->n_targets, 2);
    assert_int_equal(loaded()->n_tokens, 2 * (strlen(exchange) - 1));

    assert_fails(load("a.jsonl", "{\"messages\": [{\"role\": \"user\"}]}", &err), CZ_ERR_FORMAT,
                 "line 1", "messages[0] is no message");
    assert_fails(load("a.jsonl", "{\"messages\": [" EXCHANGE "], \"tools\": [{}]}", &err),
                 CZ_ERR_UNSUPPORTED, "a chat with tools", "pip install");
    assert_fails(load("a.csv", "messages\n[{'role': 'user'}]\n", &err), CZ_ERR_FORMAT,
                 "JSON Lines");
}

static void reading_stops_with_enough_rows(void **state)
{
    (void)state;
    options.max_rows = 2;
    assert_string_equal(rows_of("a.txt", "abcdefghijklmnopqrstuvwxyz"), "abcdef|ghijkl|");
    assert_null(strstr(heard->text, "tail"));
    assert_contains(heard->text, "no more samples were asked for");
    assert_string_equal(rows_of("a.csv", "text\nab\nc\nd\nefghijklmnop\n"), "ab$c$d|$efghi|");
    assert_string_equal(rows_of("a.jsonl", "{\"input_ids\": [1, 2]}\n{\"input_ids\": [3]}\n{oops"),
                        "12|3|");
    options.packing = false;
    assert_string_equal(
        rows_of("a.jsonl", "{\"text\": \"a\"}\n{\"text\": \"\"}\n{\"text\": \"b\"}\n{oops"),
        "a$|b$|");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(a_text_is_cut_into_blocks, start_loading),
        cmocka_unit_test_setup(rows_of_text_are_packed_or_cut, start_loading),
        cmocka_unit_test_setup(no_row_is_lost_as_a_header, start_loading),
        cmocka_unit_test_setup(the_text_column_is_found_or_named, start_loading),
        cmocka_unit_test_setup(tokenized_rows_need_no_tokenizer, start_loading),
        cmocka_unit_test_setup(a_file_reads_the_same_however_it_was_saved, start_loading),
        cmocka_unit_test_setup(a_bad_row_is_named_by_its_line, start_loading),
        cmocka_unit_test_setup(an_unusable_file_is_explained, start_loading),
        cmocka_unit_test_setup(a_damaged_file_loads_or_gets_a_message, start_loading),
        cmocka_unit_test_setup(the_begin_token_is_the_tokenizers, start_loading),
        cmocka_unit_test_setup(only_a_completion_and_its_end_are_learnt, start_loading),
        cmocka_unit_test_setup(only_the_assistants_turns_are_learnt, start_loading),
        cmocka_unit_test_setup(reading_stops_with_enough_rows, start_loading),
    };
    return cmocka_run_group_tests(tests, NULL, end_loading);
}
