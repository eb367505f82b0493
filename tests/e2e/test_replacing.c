/* What zero_train may remove or replace: only its own work, no input, and nothing if it fails. */
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "core/folders.h"
#include "tests/e2e/results.h"
#include "tests/support/support.h"

static command overwriting(const char *out)
{
    return WITH(from_scratch(out), "--max_steps", "4", "--save_steps", "2",
                "--overwrite_output_dir");
}

static const char *good_run(void)
{
    const char *out = scratch_folder();
    run_command(WITH(overwriting(out), "--validation_file", text_file()), 0);
    return out;
}

static const char *copy(const char *from, const char *to)
{
    run_command(COMMAND("/bin/cp", "-r", from, to), 0);
    return to;
}

/* The command must exit with 1, and leave every byte of `out` as it was. */
static void assert_fails_harmlessly(command c, const char *out, const char *cause)
{
    const char *before = copy(out, in(scratch_folder(), "before"));
    assert_contains(run_command(c, 1).err, cause);
    run_command(COMMAND("/usr/bin/diff", "-r", before, out), 0);
}

static void the_users_files_in_tags_stay(void **state)
{
    (void)state;
    /* The old step 2 is replaced at once, or is removed by one run and saved by the next. */
    for (int is_removed = 0; is_removed <= 1; is_removed++) {
        const char *out = good_run();
        assert_ok(cz_make_folders(cz_system_fs(), in(out, "global_step2/mine"), &err));
        write_file(in(out, "global_step2/mine/notes.md"), "mine", 4);
        write_file(in(out, "pytorch_model.bin"), "mine", 4);
        if (is_removed)
            run_command(WITH(overwriting(out), "--max_steps", "1"), 0);
        run_command(overwriting(out), 0);
        assert_string_equal(read_file(in(out, "global_step2/mine/notes.md"), NULL), "mine");
        assert_string_equal(read_file(in(out, "pytorch_model.bin"), NULL), "mine");
        assert_null(strstr(list_folder(in(out, "global_step2")), ".czero"));
        consolidate(in(out, "global_step2"));
    }
}

static void tags_that_the_user_has_kept_stay(void **state)
{
    (void)state;
    const char *out = good_run();
    const char *weights = consolidate(out);
    copy(in(out, "global_step4"), in(out, "best"));
    assert_int_equal(symlink("global_step4", in(out, "good")), 0);
    const command c = WITH(overwriting(out), "--seed", "1");
    assert_fails_harmlessly(c, out, "global_step4 was copied, moved or linked to");
    run_command(WITH(c, "--max_steps", "3"), 0);
    assert_same_file(consolidate(in(out, "best")), weights);
    assert_same_file(consolidate(in(out, "good")), weights);
    assert_fails_harmlessly(WITH(from_scratch(out), "--resume_from_checkpoint", in(out, "best")),
                            out, "from another run");
}

static void no_input_is_replaced(void **state)
{
    (void)state;
    const char *out = good_run();
    const char *cause = "is an input of this run";
    const char *link = in(scratch_folder(), "link");
    assert_int_equal(symlink(out, link), 0);
    assert_fails_harmlessly(COMMAND("zero_train", "--model_name_or_path", link, "--train_file",
                                    text_file(), "--output_dir", out, "--overwrite_output_dir"),
                            out, cause);
    const command c = overwriting(out);
    assert_fails_harmlessly(WITH(c, "--tokenizer_name", in(out, "global_step2")), out, cause);
    assert_fails_harmlessly(WITH(c, "--config_name", in(out, "global_step4/config.json")), out,
                            cause);
    const char *row = "{\"index\": 0, \"text\": \"The tide turns at one, and again at two.\"}\n";
    write_file(in(out, "predictions.jsonl"), row, strlen(row));
    assert_fails_harmlessly(WITH(c, "--train_file", in(out, "predictions.jsonl")), out, cause);
    write_file(in(out, "resolved_config.json"), "{}", 2);
    assert_fails_harmlessly(WITH(c, "--deepspeed", in(out, "resolved_config.json")), out, cause);
}

static void files_of_others_are_not_replaced(void **state)
{
    (void)state;
    static const char *const names[] = {"chat_template.jinja",  "tokenizer.json",
                                        "metrics.jsonl",        "eval_results.json",
                                        "resolved_config.json", "training.svg"};
    const char *run = good_run();
    for (size_t i = 0; i < CZ_LENGTH(names); i++) {
        const char *out = copy(run, in(scratch_folder(), "out"));
        write_file(in(out, names[i]), "mine", 4);
        assert_fails_harmlessly(overwriting(out), out, in(out, names[i]));
    }
    const char *swapped = copy(run, in(scratch_folder(), "out"));
    copy(REFERENCE_DIR "/gpt2-plain/model/model.safetensors", in(swapped, "model.safetensors"));
    assert_fails_harmlessly(overwriting(swapped), swapped, in(swapped, "model.safetensors"));

    const char *foreign = scratch_folder();
    write_file(in(foreign, "model.safetensors"), "mine", 4);
    assert_fails_harmlessly(overwriting(foreign), foreign, "not known as the work of zero_train");
}

static void a_failed_run_replaces_nothing(void **state)
{
    (void)state;
    const char *out = good_run();
    const char *config =
        scratch_file("ds.json", "{\"fp16\": {\"enabled\": true, \"initial_scale_power\": 32}}");
    const command c = WITH(overwriting(out), "--validation_file", text_file(), "--eval_steps", "1");
    assert_fails_harmlessly(WITH(c, "--deepspeed", config), out, "nothing was learnt");
    const command diverging = WITH(c, "--learning_rate", "1e30");
    assert_fails_harmlessly(diverging, out, "at step 4 its loss is not finite");
    assert_fails_harmlessly(WITH(diverging, "--nproc", "2"), out, "the run has diverged");
    assert_fails_harmlessly(WITH(diverging, "--max_steps", "1"), out, "its evaluation loss");
}

static void a_diverged_run_prunes_nothing_and_fails_again_when_resumed(void **state)
{
    (void)state;
    const char *out = scratch_folder();
    const command c =
        WITH(from_scratch(out), "--learning_rate", "1e30", "--max_steps", "3", "--save_steps", "1",
             "--save_total_limit", "1", "--resume_from_checkpoint", "auto");
    for (int attempt = 0; attempt < 2; attempt++) {
        assert_contains(run_command(c, 1).err, "the run has diverged");
        assert_contains(list_folder(out), "global_step1 global_step2 latest");
        assert_null(strstr(list_folder(out), "model"));
    }
}

static void the_old_run_goes_only_when_the_new_one_has_succeeded(void **state)
{
    (void)state;
    const char *out = good_run();
    const char *before = copy(out, in(scratch_folder(), "before"));
    const command c = WITH(overwriting(out), "--seed", "1", "--save_steps", "1");
    run_command(WITH(c, "--learning_rate", "1e30", "--warmup_steps", "1", "--max_steps", "6"), 1);
    assert_same_file(consolidate(in(out, "global_step4")), consolidate(before));
    assert_same_file(in(out, "model.safetensors"), in(before, "model.safetensors"));
    assert_same_file(in(out, "metrics.jsonl.overwritten"), in(before, "metrics.jsonl"));

    run_command(WITH(c, "--max_steps", "1"), 0);
    assert_contains(list_folder(out), "config.json global_step1 latest metrics.jsonl model.");
    assert_null(strstr(list_folder(out), "overwritten"));
}

/* Files may be as large as the model's, and a shard is three times that. */
static void a_last_save_that_fails_replaces_nothing(void **state)
{
    (void)state;
    const char *out = good_run();
    const char *before = copy(out, in(scratch_folder(), "before"));
    size_t nbytes = 0;
    struct rlimit usual;
    read_file(in(out, "model.safetensors"), &nbytes);
    const command c = WITH(overwriting(out), "--seed", "1");
    assert_int_equal(getrlimit(RLIMIT_FSIZE, &usual), 0);
    assert_int_equal(setrlimit(RLIMIT_FSIZE, &(struct rlimit){2 * nbytes, usual.rlim_max}), 0);
    const outcome result = run_command(c, ANY_STATUS);
    assert_int_equal(setrlimit(RLIMIT_FSIZE, &usual), 0);
    assert_int_equal(result.exit_status, 1);
    assert_contains(result.err, "error: step 4 was not saved");
    run_command(COMMAND("/usr/bin/diff", "-r", before, out), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_users_files_in_tags_stay),
        cmocka_unit_test(tags_that_the_user_has_kept_stay),
        cmocka_unit_test(no_input_is_replaced),
        cmocka_unit_test(files_of_others_are_not_replaced),
        cmocka_unit_test(a_failed_run_replaces_nothing),
        cmocka_unit_test(a_diverged_run_prunes_nothing_and_fails_again_when_resumed),
        cmocka_unit_test(the_old_run_goes_only_when_the_new_one_has_succeeded),
        cmocka_unit_test(a_last_save_that_fails_replaces_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
