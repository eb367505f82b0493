/* Evaluations and predictions of whole runs, the best model, and the flags around them. */
#include <math.h>
#include <string.h>

#include "core/folders.h"
#include "tests/e2e/results.h"
#include "tests/support/support.h"

static double result_of(const char *dir, const char *name, const char *key)
{
    cJSON *lines = read_lines(dir, name);
    const double value = number_in(cJSON_GetArrayItem(lines, cJSON_GetArraySize(lines) - 1), key);
    cJSON_Delete(lines);
    return value;
}

/* The loss falls from each evaluation to the next, so the first has the highest. */
static command keeping_the_worst(const char *out)
{
    return WITH(from_scratch(out), "--validation_file", text_file(), "--eval_steps", "3",
                "--save_steps", "2", "--save_total_limit", "1", "--load_best_model_at_end",
                "--greater_is_better", "--lr_scheduler_type", "constant");
}

static void the_best_model_is_kept_and_ends_the_run(void **state)
{
    (void)state;
    const char *out = scratch_folder();
    const command c = WITH(keeping_the_worst(out), "--nproc", "2", "--zero_stage", "3");
    assert_contains(run_command(c, 0).err, "step 3 had the highest loss");
    assert_contains(list_folder(out), "global_step3 global_step8 latest");
    assert_int_equal(count_occurrences(list_folder(out), "global_step"), 2);

    cJSON *lines = read_lines(out, "eval_metrics.jsonl");
    assert_int_equal(cJSON_GetArraySize(lines), 3);
    const double loss = number_in(lines->child, "eval_loss");
    cJSON_Delete(lines);
    assert_near(result_of(out, "eval_results.json", "step"), 3, 0);
    assert_near(result_of(out, "eval_results.json", "eval_loss"), loss, 0);

    const char *judged = scratch_folder();
    run_command(COMMAND("zero_train", "--model_name_or_path", out, "--test_file", text_file(),
                        "--output_dir", judged),
                0);
    assert_near(result_of(judged, "predict_results.json", "predict_loss"), loss, 1e-5);
}

static void only_the_best_and_the_last_step_are_saved(void **state)
{
    (void)state;
    const char *out = scratch_folder();
    const command c = WITH(from_scratch(out), "--validation_file", text_file(), "--eval_steps", "3",
                           "--save_strategy", "best", "--lr_scheduler_type", "constant");
    run_command(WITH(c, "--greater_is_better"), 0);
    assert_contains(list_folder(out), "global_step3 global_step8 latest");
    assert_int_equal(count_occurrences(list_folder(out), "global_step"), 2);
    assert_near(result_of(out, "eval_results.json", "step"), 8, 0);

    run_command(WITH(c, "--overwrite_output_dir"), 0);
    assert_contains(list_folder(out), "global_step3 global_step6 global_step8 latest");
}

static void a_resumed_run_remembers_its_best(void **state)
{
    (void)state;
    const char *out = scratch_folder();
    const char *fork = scratch_folder();
    run_command(WITH(keeping_the_worst(out), "--max_steps", "4"), 0);
    run_command(WITH(keeping_the_worst(fork), "--resume_from_checkpoint", out), 0);
    run_command(WITH(keeping_the_worst(out), "--resume_from_checkpoint", "auto"), 0);
    assert_near(result_of(out, "eval_results.json", "step"), 3, 0);
    assert_same_file(in(out, "model.safetensors"), in(fork, "model.safetensors"));

    run_command(
        WITH(keeping_the_worst(fork), "--resume_from_checkpoint", "auto", "--max_steps", "9"), 0);
    assert_same_file(in(out, "model.safetensors"), in(fork, "model.safetensors"));
    assert_contains(run_command(WITH(keeping_the_worst(out), "--resume_from_checkpoint", "auto",
                                     "--max_eval_samples", "3", "--max_steps", "9"),
                                1)
                        .err,
                    "chose its best model on other rows");

    const command other = WITH(keeping_the_worst(out), "--resume_from_checkpoint", "auto",
                               "--greater_is_better", "false", "--max_steps", "9");
    assert_contains(run_command(other, 1).err, "by the highest loss, not by the lowest loss");
    assert_contains(run_command(WITH(other, "--metric_for_best_model", "f1"), 1).err,
                    "give one of \"loss\", \"perplexity\"");

    const char *alone = copy_of(in(out, "global_step8"));
    const command lost = WITH(keeping_the_worst(scratch_folder()), "--resume_from_checkpoint",
                              alone, "--max_steps", "9");
    assert_contains(run_command(lost, 1).err, "of step 3, is not beside the checkpoint");
}

static void a_tag_of_only_the_model_has_its_weights_and_cannot_resume(void **state)
{
    (void)state;
    const char *full = scratch_folder();
    const char *slim = scratch_folder();
    run_command(from_scratch(full), 0);
    run_command(WITH(from_scratch(slim), "--save_only_model"), 0);
    assert_same_file(consolidate(full), consolidate(slim));
    run_command(COMMAND("zero_ckpt", "verify", slim), 0);
    size_t full_nbytes = 0;
    size_t slim_nbytes = 0;
    read_file(in(full, "global_step8/state-00000.h5"), &full_nbytes);
    read_file(in(slim, "global_step8/state-00000.h5"), &slim_nbytes);
    assert_true(slim_nbytes < full_nbytes * 2 / 5);
    const command resume = WITH(from_scratch(slim), "--resume_from_checkpoint", "auto");
    assert_contains(run_command(resume, 1).err, "holds no Adam moments");
}

static void dropping_the_last_rows_shortens_the_epoch(void **state)
{
    (void)state;
    const char *out = scratch_folder();
    const command c = WITH(from_scratch(out), "--dataloader_drop_last", "--max_steps", "-1",
                           "--num_train_epochs", "2");
    assert_contains(run_command(c, 0).err, "leaves out 1 of 21 rows an epoch");
    assert_near(result_of(out, "metrics.jsonl", "step"), 10, 0);
    assert_near(result_of(out, "metrics.jsonl", "epoch"), 2, 0);
    assert_contains(
        run_command(WITH(c, "--per_device_train_batch_size", "22", "--overwrite_output_dir"), 1)
            .err,
        "would drop all 21 rows");
}

static void an_evaluation_may_come_first(void **state)
{
    (void)state;
    const char *out = scratch_folder();
    run_command(WITH(from_scratch(out), "--validation_file", text_file(), "--eval_on_start"), 0);
    cJSON *lines = read_lines(out, "eval_metrics.jsonl");
    assert_near(number_in(lines->child, "step"), 0, 0);
    assert_near(number_in(lines->child, "eval_loss"), log(257), 0.1);
    cJSON_Delete(lines);
}

static void an_evaluation_scores_the_folders_model_or_none(void **state)
{
    (void)state;
    const char *out = scratch_folder();
    const char *other = scratch_folder();
    run_command(keeping_the_worst(out), 0);
    run_command(from_scratch(other), 0);
    const double loss = result_of(out, "eval_results.json", "eval_loss");
    const command c = COMMAND("zero_train", "--validation_file", text_file(), "--output_dir", out);
    const command resumed = WITH(keeping_the_worst(out), "--do_eval", "--resume_from_checkpoint");

    const command meant[] = {WITH(c, "--model_name_or_path", out), WITH(resumed, "auto"),
                             WITH(c, "--model_name_or_path", copy_of(out)), WITH(resumed, out)};
    for (size_t i = 0; i < CZ_LENGTH(meant); i++) {
        run_command(meant[i], 0);
        assert_near(result_of(out, "eval_results.json", "step"), 3, 0);
        assert_near(result_of(out, "eval_results.json", "eval_loss"), loss, 0);
    }
    const command others[] = {WITH(c, "--model_name_or_path", other),
                              WITH(keeping_the_worst(out), "--do_eval"),
                              WITH(resumed, in(out, "global_step8"))};
    for (size_t i = 0; i < CZ_LENGTH(others); i++)
        assert_contains(run_command(others[i], 1).err, "holds another model");
    assert_near(result_of(out, "eval_results.json", "eval_loss"), loss, 0);

    const char *empty = scratch_folder();
    run_command(WITH(resumed, "auto", "--output_dir", empty), 1);
    run_command(WITH(resumed, out, "--output_dir", empty), 0);
    assert_near(result_of(empty, "eval_results.json", "eval_loss"), loss, 0);

    run_command(WITH(from_scratch(other), "--resume_from_checkpoint", "auto", "--max_steps", "9",
                     "--save_strategy", "no"),
                0);
    assert_contains(run_command(WITH(resumed, other, "--output_dir", empty), 1).err,
                    "is not that of");
}

static void the_results_of_an_earlier_model_go_with_it(void **state)
{
    (void)state;
    const char *out = scratch_folder();
    const command c = WITH(from_scratch(out), "--resume_from_checkpoint", "auto");
    run_command(WITH(c, "--validation_file", text_file(), "--test_file", text_file()), 0);
    run_command(c, 0);
    assert_int_equal(count_occurrences(list_folder(out), "_results.json"), 2);
    run_command(WITH(c, "--max_steps", "9"), 0);
    assert_int_equal(count_occurrences(list_folder(out), "_results.json"), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_best_model_is_kept_and_ends_the_run),
        cmocka_unit_test(only_the_best_and_the_last_step_are_saved),
        cmocka_unit_test(a_resumed_run_remembers_its_best),
        cmocka_unit_test(a_tag_of_only_the_model_has_its_weights_and_cannot_resume),
        cmocka_unit_test(dropping_the_last_rows_shortens_the_epoch),
        cmocka_unit_test(an_evaluation_may_come_first),
        cmocka_unit_test(an_evaluation_scores_the_folders_model_or_none),
        cmocka_unit_test(the_results_of_an_earlier_model_go_with_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
