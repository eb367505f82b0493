/* Whole rows fitted into blocks, and the part of a file that is held out. */
#include <stdlib.h>
#include <string.h>

#include "tests/train/data/loading.h"
#include "train/data/best_fit.h"

static const cz_epoch shuffled = {.seed = 7, .index = 1, .shuffle = true};

/* Row i is the token i + 1, as often as its length says. */
static const char *rows_of_lengths(const size_t *lengths, size_t count)
{
    cz_string rows = {0};
    for (size_t i = 0; i < count; i++) {
        for (size_t k = 0; k < lengths[i]; k++)
            assert_ok(
                cz_string_format(&rows, &err, "%s%zu", k == 0 ? "{\"input_ids\": [" : ",", i + 1));
        assert_ok(cz_string_format(&rows, &err, "]}\n"));
    }
    const char *text = scratch_format("%s", rows.data);
    free(rows.data);
    return text;
}

static size_t tokens_of_block(cz_epoch epoch, size_t position)
{
    return cz_dataset_count(dataset, (cz_row_range){epoch, position, position + 1}).n_tokens;
}

static void the_longest_row_goes_into_the_tightest_block(void **state)
{
    (void)state;
    const size_t lengths[] = {1, 4, 7, 2, 4, 3, 9};
    const char *rows = rows_of_lengths(lengths, CZ_LENGTH(lengths));
    options.max_positions = 10;
    assert_ok(load("a.jsonl", rows, &err));
    assert_int_equal(loaded()->n_rows, 7);
    const uint64_t unpacked = loaded()->fingerprint;

    options.packing_is_given = true;
    assert_string_equal(rows_of("a.jsonl", rows), "777777777|1|3333333|666|2222|5555|44|");
    assert_string_equal(shown_targets(), "77777777-|-|333333-|66-|222-|555-|4-|");
    assert_int_equal(loaded()->n_rows, 3);
    assert_int_equal(loaded()->max_row_tokens, 10);
    assert_true(loaded()->fingerprint != unpacked);
    assert_contains(heard->text, "packed into 3 blocks of 10 tokens, 100% full");

    options.use = CZ_DATA_TO_EVALUATE;
    assert_ok(load("a.jsonl", rows, &err));
    assert_true(loaded()->fingerprint == unpacked);
}

static void every_row_is_in_one_block_whatever_the_order(void **state)
{
    (void)state;
    enum {
        N_ROWS = 2 * CZ_FITTED_ROWS + 7
    };
    size_t lengths[N_ROWS];
    test_rng rng = {1, 0};
    for (size_t i = 0; i < N_ROWS; i++)
        lengths[i] = 1 + rng_below(&rng, 12);
    options.vocab_size = N_ROWS + 1;
    options.max_positions = 32;
    options.packing_is_given = true;
    options.spill_nbytes = 512;
    options.spill_dir = scratch_folder();
    assert_ok(load("a.jsonl", rows_of_lengths(lengths, N_ROWS), &err));
    assert_true(loaded()->n_rows <= loaded()->n_tokens / 32 + 3);
    for (size_t i = 0; i < loaded()->n_rows; i++)
        assert_in_range(tokens_of_block(shuffled, i), 1, 32);

    const cz_batch *batch = whole_batch(shuffled);
    assert_int_equal(batch->n_rows, N_ROWS);
    for (size_t r = 0; r < N_ROWS; r++) {
        size_t *length = &lengths[batch->tokens[batch->row_starts[r]] - 1];
        assert_int_equal(batch->row_starts[r + 1] - batch->row_starts[r], *length);
        *length = 0;
    }
}

static void chats_and_completions_stay_whole(void **state)
{
    (void)state;
    options.packing_is_given = true;
    const char *const chat = "{\"messages\": [" QUESTION "," ANSWER "]}\n";
    options.max_seq_length = 50;
    assert_string_equal(learnt_of(scratch_format("%s%s%s", chat, chat, chat)), "a>|a>|a>|");
    assert_int_equal(loaded()->n_rows, 2);
    options.max_seq_length = 9;
    assert_string_equal(rows_of("a.csv", "prompt,completion\nq,a\nq,bcdefghijk\nr,bc\n"),
                        "^qbcdefgh|^rbc$|^qa$|");
    assert_int_equal(loaded()->n_rows, 2);
}

static void a_tokenized_row_is_cut_to_the_default_block(void **state)
{
    (void)state;
    const size_t lengths[] = {1030, 2};
    options.max_positions = 2048;
    options.packing_is_given = true;
    assert_ok(load("a.jsonl", rows_of_lengths(lengths, 2), &err));
    assert_int_equal(loaded()->n_tokens, 1026);
    assert_contains(heard->text, "1 of 2 rows were truncated to 1024 tokens");
}

static void packing_that_cannot_be_done_is_refused(void **state)
{
    (void)state;
    options.packing_is_given = true;
    assert_fails(load("a.csv", "text,label\na,0\nb,1\n", &err), CZ_ERR_CONFIG, "cannot join");
    options.packing = false;
    assert_fails(load("a.txt", "abcdef", &err), CZ_ERR_CONFIG, "--packing false");
    assert_string_equal(rows_of("a.csv", "prompt,completion\nq,a\nr,b\n"), "qa$|rb$|");
    assert_int_equal(loaded()->n_rows, 2);
}

static void assert_sides(const char *name, const char *text, const char *held, const char *rest)
{
    options.use = CZ_DATA_TO_EVALUATE;
    assert_string_equal(rows_of(name, text), held);
    options.use = CZ_DATA_TO_TRAIN;
    assert_string_equal(rows_of(name, text), rest);
}

static void the_first_rows_are_held_out(void **state)
{
    (void)state;
    const char *const rows = "text\na\n\"b\nb\"\nc\nd\ne\n";
    options.packing = false;
    options.held_out_percent = 50;
    assert_sides("a.csv", rows, "a$|b\nb$|", "c$|d$|e$|");
    options.held_out_percent = 55;
    assert_sides("a.csv", rows, "a$|b\nb$|c$|", "d$|e$|");
    assert_fails(load("a.jsonl", "{\"text\": \"a\"}\n{\"text\": \"b\", \"label\": 1}", &err),
                 CZ_ERR_FORMAT, "line 2", "the first row");
    options.max_rows = 1;
    assert_sides("a.csv", rows, "a$|", "d$|");
    options.held_out_percent = 5;
    assert_fails(load("a.csv", rows, &err), CZ_ERR_CONFIG, "holds out 0 of its 5 rows");
    options.held_out_percent = 95;
    assert_fails(load("a.csv", rows, &err), CZ_ERR_CONFIG, "holds out 5 of its 5 rows");
}

static void plain_text_is_held_out_by_lines(void **state)
{
    (void)state;
    options.max_positions = 3;
    options.held_out_percent = 25;
    assert_sides("a.txt", "ab\r\ncd\nef\nghi", "ab\n|", "cd\n|ef\n|ghi|");

    /* Each side is longer than a piece of the file. */
    const size_t line_nbytes = 999;
    const size_t n_lines = 2400;
    char *text = scratch_alloc(n_lines * line_nbytes + 1, 1);
    for (size_t i = 0; i < n_lines * line_nbytes; i++)
        text[i] = (char)((i + 1) % line_nbytes == 0 ? '\n' : i < 1200 * line_nbytes ? '.' : ',');
    options.max_positions = line_nbytes;
    options.held_out_percent = 50;
    for (size_t side = 0; side < 2; side++) {
        options.use = side == 0 ? CZ_DATA_TO_EVALUATE : CZ_DATA_TO_TRAIN;
        const char *shown = rows_of("a.txt", text);
        assert_int_equal(loaded()->n_rows, 1200);
        assert_null(strchr(shown, side == 0 ? ',' : '.'));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(the_longest_row_goes_into_the_tightest_block, start_loading),
        cmocka_unit_test_setup(every_row_is_in_one_block_whatever_the_order, start_loading),
        cmocka_unit_test_setup(chats_and_completions_stay_whole, start_chatting),
        cmocka_unit_test_setup(a_tokenized_row_is_cut_to_the_default_block, start_loading),
        cmocka_unit_test_setup(packing_that_cannot_be_done_is_refused, start_loading),
        cmocka_unit_test_setup(the_first_rows_are_held_out, start_loading),
        cmocka_unit_test_setup(plain_text_is_held_out_by_lines, start_loading),
    };
    return cmocka_run_group_tests(tests, NULL, end_loading);
}
