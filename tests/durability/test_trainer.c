/* zero_train on the real disk: a write that fails, a damaged tag, and what a killed run leaves. */
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>

#include "core/folders.h"
#include "tests/e2e/results.h"
#include "tests/support/programs.h"
#include "tests/support/support.h"

#define CASE_DIR REFERENCE_DIR "/gpt2-plain"

static command train(const char *out, const char *n_steps)
{
    return COMMAND("zero_train", "--model_name_or_path", in(CASE_DIR, "model"), "--train_file",
                   in(CASE_DIR, "train.jsonl"), "--output_dir", out, "--max_steps", n_steps,
                   "--lr_scheduler_type", "constant", "--save_steps", "1", "--logging_steps", "1",
                   "--resume_from_checkpoint", "auto");
}

static void assert_ends_as_undisturbed(const char *out)
{
    const char *whole = scratch_folder();
    run_command(train(whole, "3"), 0);
    assert_same_file(in(whole, "model.safetensors"), in(out, "model.safetensors"));
    assert_same_losses(whole, out, 0);
}

static void a_limit_on_file_size_fails_the_save_and_harms_nothing(void **state)
{
    (void)state;
    const char *out = scratch_folder();
    run_command(train(out, "1"), 0);
    const char *before = list_folder(out);

    /* The model's file fits, and a shard with its moments does not. */
    struct rlimit usual;
    size_t nbytes = 0;
    read_file(in(out, "model.safetensors"), &nbytes);
    assert_int_equal(getrlimit(RLIMIT_FSIZE, &usual), 0);
    assert_int_equal(setrlimit(RLIMIT_FSIZE, &(struct rlimit){2 * nbytes, usual.rlim_max}), 0);
    const outcome result = run_command(train(out, "3"), ANY_STATUS);
    assert_int_equal(setrlimit(RLIMIT_FSIZE, &usual), 0);

    assert_int_equal(result.exit_status, 1);
    assert_contains(result.err, "state-00000.h5");
    assert_contains(result.err, "ulimit -f");
    assert_string_equal(list_folder(out), before);
    assert_string_equal(read_file(in(out, "latest"), NULL), "global_step1");
    assert_contains(run_command(train(out, "3"), 0).err, "after step 1");
    assert_ends_as_undisturbed(out);
}

static void a_damaged_newest_tag_points_to_the_last_good_one(void **state)
{
    (void)state;
    static const char *const names[] = {"manifest.json", "state-00000.h5", "config.json"};
    const char *out = scratch_folder();
    const char *good = in(out, "global_step1");
    run_command(train(out, "2"), 0);
    for (size_t i = 0; i < CZ_LENGTH(names); i++) {
        const char *path = in(in(out, "global_step2"), names[i]);
        size_t nbytes = 0;
        char *bytes = read_file(path, &nbytes);
        bytes[nbytes / 2] ^= 1;
        write_file(path, bytes, nbytes);
        const outcome result = run_command(WITH(train(out, "3"), "--nproc", i == 1 ? "2" : "1"), 1);
        assert_contains(result.err, path);
        assert_contains(result.err, scratch_format("the last good tag is %s", good));
        bytes[nbytes / 2] ^= 1;
        write_file(path, bytes, i + 1 < CZ_LENGTH(names) ? nbytes : 0);
    }
    run_command(WITH(train(out, "3"), "--resume_from_checkpoint", good), 0);
    assert_ends_as_undisturbed(out);
}

static void a_run_killed_within_a_commit_goes_on_and_tidies_up(void **state)
{
    (void)state;
    static const char *const leftovers[] = {".global_step7.saving/x", ".global_step0.removed/x",
                                            ".draft-0123456789abcdef/x", ".draft-mine/x"};
    for (int has_latest = 0; has_latest < 2; has_latest++) {
        const char *out = scratch_folder();
        run_command(train(out, "1"), 0);
        for (size_t i = 0; i < CZ_LENGTH(leftovers); i++)
            assert_ok(cz_make_folders(cz_system_fs(), in(out, leftovers[i]), &err));
        if (has_latest)
            assert_int_equal(rename(in(out, "global_step1"), in(out, ".global_step1.replaced")), 0);
        else
            assert_int_equal(rename(in(out, "latest"), in(out, ".latest.saving")), 0);

        assert_contains(run_command(train(out, "3"), 0).err, "after step 1");
        assert_ends_as_undisturbed(out);
        const char *names = list_folder(out);
        assert_contains(names, "global_step1 global_step2 global_step3 latest");
        assert_contains(names, ".draft-mine");
        assert_int_equal(count_occurrences(names, ".draft-"), 1);
        assert_null(strstr(names, ".global_step"));
        assert_null(strstr(names, ".latest"));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_limit_on_file_size_fails_the_save_and_harms_nothing),
        cmocka_unit_test(a_damaged_newest_tag_points_to_the_last_good_one),
        cmocka_unit_test(a_run_killed_within_a_commit_goes_on_and_tidies_up),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
