/* Files that take many pieces to read, and rows that are kept on the disk. */
#include <signal.h>
#include <string.h>
#include <sys/resource.h>

#include "tests/train/data/loading.h"

#define N_ROWS 10000

static const char *many_rows(void)
{
    cz_string text = {0};
    assert_ok(cz_string_format(&text, &err, "text,label\n"));
    for (size_t i = 0; i < N_ROWS; i++)
        assert_ok(cz_string_format(&text, &err, "n%zu,%zu\n", i, i % 3));
    const char *path = scratch_file("a.csv", text.data);
    free(text.data);
    return path;
}

static void spilled_rows_are_the_same_and_leave_no_file(void **state)
{
    (void)state;
    const char *path = many_rows();
    options.spill_dir = scratch_format("%s/new", scratch_folder());
    assert_ok(load_path(path, &err));
    assert_null(strstr(heard->text, "of disk"));
    const char *held = shown_tokens();
    const uint64_t fingerprint = loaded()->fingerprint;
    assert_contains(held, "|n4095|n4096|n4097|");

    options.spill_nbytes = 1001;
    assert_ok(load_path(path, &err));
    assert_contains(heard->text, scratch_format("of disk in %s", options.spill_dir));
    assert_string_equal(list_folder(options.spill_dir), "");
    assert_string_equal(shown_tokens(), held);
    assert_int_equal(loaded()->fingerprint, fingerprint);
    const cz_batch *batch = whole_batch((cz_epoch){0});
    assert_int_equal(batch->n_targets, N_ROWS);
    for (size_t i = 0; i < N_ROWS; i++)
        assert_true(batch->answers[i] == (double)(i % 3));
}

static void a_disk_that_takes_no_more_is_an_error(void **state)
{
    (void)state;
    const char *path = many_rows();
    options.spill_dir = scratch_folder();
    options.spill_nbytes = 1000;
    assert_ok(load_path(path, &err)); /* That writes the tokenizer's files. */

    struct rlimit old;
    assert_int_equal(getrlimit(RLIMIT_FSIZE, &old), 0);
    signal(SIGXFSZ, SIG_IGN);
    assert_int_equal(setrlimit(RLIMIT_FSIZE, &(struct rlimit){50000, old.rlim_max}), 0);
    cz_error err = {0};
    const cz_status status = load_path(path, &err);
    assert_int_equal(setrlimit(RLIMIT_FSIZE, &old), 0);
    assert_int_equal(status, CZ_ERR_IO);
    assert_contains(err.message, scratch_format("a large dataset in %s", options.spill_dir));
    assert_string_equal(list_folder(options.spill_dir), "");
}

static void a_long_text_loses_nothing_between_pieces(void **state)
{
    (void)state;
    const size_t nbytes = 2560000;
    char *text = scratch_alloc(nbytes + 1, 1);
    for (size_t i = 0; i < nbytes; i++)
        text[i] = "abcdefghijklm \n."[cz_mix(1, i) % 16];
    options.max_positions = 512;
    assert_ok(load("a.txt", text, &err));
    assert_true(heard->last_done == (double)nbytes && heard->last_total == (double)nbytes);
    const cz_batch *batch = whole_batch((cz_epoch){0});
    assert_int_equal(batch->n_tokens, nbytes);
    size_t n_same = 0;
    for (size_t i = 0; i < nbytes; i++)
        n_same += batch->tokens[i] == text[i];
    assert_int_equal(n_same, nbytes);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(spilled_rows_are_the_same_and_leave_no_file, start_loading),
        cmocka_unit_test_setup(a_disk_that_takes_no_more_is_an_error, start_loading),
        cmocka_unit_test_setup(a_long_text_loses_nothing_between_pieces, start_loading),
    };
    return cmocka_run_group_tests(tests, NULL, end_loading);
}
