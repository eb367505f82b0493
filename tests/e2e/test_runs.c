/* Whole runs of zero_train on text, with dropout and shuffling: evaluating, replacing. */
#include <math.h>
#include <string.h>

#include "core/folders.h"
#include "tests/e2e/results.h"
#include "tests/support/programs.h"
#include "tests/support/support.h"
#include "tests/support/tables.h"

static void a_diverged_run_stops_and_keeps_all_its_tags(void **state)
{
    (void)state;
    const char *out = scratch_folder();
    const outcome result =
        run_command(WITH(from_scratch(out), "--learning_rate", "1e30", "--max_steps", "40",
                         "--save_steps", "8", "--save_total_limit", "1"),
                    1);
    assert_contains(result.err, "step 2 was skipped, since the gradient of \"transformer.");
    assert_contains(result.err, "10 steps in a row were skipped, up to step 11");
    assert_contains(list_folder(out), "global_step11 global_step8");
}

static void recomputing_and_more_ranks_change_nothing(void **state)
{
    (void)state;
    const char *plain = scratch_folder();
    const char *recomputed = scratch_folder();
    const char *spread = scratch_folder();
    const command flags = COMMAND("--logging_steps", "1");
    const outcome first = run_command(concat(from_scratch(plain), flags), 0);
    assert_contains(first.err, "trains:  everything");
    assert_contains(first.err, "AdamW ");
    run_command(WITH(concat(from_scratch(recomputed), flags), "--gradient_checkpointing"), 0);
    assert_same_file(consolidate(plain), consolidate(recomputed));

    const outcome second = run_command(WITH(concat(from_scratch(spread), flags), "--nproc", "4",
                                            "--per_device_train_batch_size", "1"),
                                       0);
    assert_int_equal(count_occurrences(second.err, "trains:"), 1);
    assert_int_equal(count_occurrences(second.out, "steps:"), 1);
    assert_same_losses(plain, spread, 1e-5);
}

static double last_eval_loss(const char *dir)
{
    cJSON *lines = read_lines(dir, "eval_results.json");
    const double loss = number_in(lines->child, "eval_loss");
    cJSON_Delete(lines);
    return loss;
}

static void the_output_folder_is_a_model_that_has_learnt(void **state)
{
    (void)state;
    const char *out = scratch_folder();
    run_command(WITH(from_scratch(out), "--validation_file", text_file(), "--eval_steps", "3"), 0);
    cJSON *lines = read_lines(out, "eval_metrics.jsonl");
    assert_int_equal(cJSON_GetArraySize(lines), 3);
    assert_near(number_in(cJSON_GetArrayItem(lines, 2), "step"), 8, 0);
    assert_true(last_eval_loss(out) < number_in(lines->child, "eval_loss") - 0.2);
    cJSON_Delete(lines);

    /* The last batch of 3 ranks x 5 rows leaves one rank without any. */
    const char *judged = scratch_folder();
    run_command(COMMAND("zero_train", "--model_name_or_path", out, "--do_eval", "--validation_file",
                        text_file(), "--output_dir", judged, "--nproc", "3", "--zero_stage", "3",
                        "--per_device_eval_batch_size", "5"),
                0);
    assert_near(last_eval_loss(judged), last_eval_loss(out), 1e-5);
    assert_string_equal(list_folder(judged), "eval_metrics.jsonl eval_results.json");
}

static void the_model_keeps_its_type_unless_told(void **state)
{
    (void)state;
    const char *first = scratch_folder();
    const char *second = scratch_folder();
    run_command(WITH(from_scratch(first), "--save_dtype", "bf16", "--save_strategy", "no"), 0);
    run_command(COMMAND("zero_train", "--model_name_or_path", first, "--train_file", text_file(),
                        "--output_dir", second, "--max_steps", "1"),
                0);
    cz_table *table = NULL;
    assert_ok(cz_table_open(in(second, "model.safetensors"), &table, &err));
    assert_int_equal(cz_table_entry(table, 0)->dtype, CZ_BF16);
    cz_table_close(table);
    assert_contains(read_file(in(second, "config.json"), NULL), "\"dtype\": \"bfloat16\"");
    assert_contains(run_command(COMMAND("zero_to_fp32", first, in(second, "x.safetensors")), 1).err,
                    "holds no checkpoint");
}

static void another_run_is_replaced_only_on_request(void **state)
{
    (void)state;
    const char *out = scratch_folder();
    run_command(WITH(from_scratch(out), "--save_steps", "2", "--save_total_limit", "2"), 0);
    write_file(in(out, "notes.txt"), "mine", 4);
    const char *before = list_folder(out);
    assert_contains(before, "config.json global_step6 global_step8 latest");

    const command c = WITH(from_scratch(out), "--max_steps", "3");
    assert_contains(run_command(c, 1).err, "--overwrite_output_dir");
    run_command(WITH(c, "--overwrite_output_dir", "--freeze", "*"), 1);
    assert_string_equal(list_folder(out), before);

    run_command(WITH(c, "--overwrite_output_dir"), 0);
    assert_string_equal(list_folder(out),
                        "config.json global_step3 latest metrics.jsonl "
                        "model.safetensors notes.txt resolved_config.json tokenizer.json "
                        "tokenizer_config.json training.svg");
}

static void runs_that_commit_nothing_lose_no_log(void **state)
{
    (void)state;
    const char *out = scratch_folder();
    const command c = WITH(from_scratch(out), "--logging_steps", "1");
    run_command(c, 0);
    const char *log = read_file(in(out, "metrics.jsonl"), NULL);
    const command diverging =
        WITH(c, "--overwrite_output_dir", "--fp16", "--learning_rate", "1e5", "--max_steps", "50");
    for (int attempt = 0; attempt < 2; attempt++) {
        assert_contains(run_command(diverging, 1).err, "the loss scale is at its floor");
        assert_string_equal(read_file(in(out, "metrics.jsonl"), NULL), log);
    }
    run_command(WITH(c, "--resume_from_checkpoint", "auto"), 0);
    assert_string_equal(read_file(in(out, "metrics.jsonl"), NULL), log);
}

static void checkpoints_without_latest_are_not_started_over(void **state)
{
    (void)state;
    const char *out = scratch_folder();
    const command c =
        WITH(from_scratch(out), "--resume_from_checkpoint", "auto", "--overwrite_output_dir");
    run_command(c, 0);
    assert_ok(cz_remove_tree(cz_system_fs(), in(out, "latest"), &err));
    assert_contains(run_command(c, 0).err, "after step 8");

    /* Beside one that cannot be read, it may not be the newest. */
    assert_ok(cz_make_folders(cz_system_fs(), in(out, "global_step9"), &err));
    write_file(in(out, "global_step9/manifest.json"), "{", 1);
    assert_contains(run_command(c, 1).err, in(out, "global_step8"));
}

static void a_foreign_folder_with_a_tags_name_is_found_before_training(void **state)
{
    (void)state;
    const char *out = scratch_folder();
    assert_ok(cz_make_folders(cz_system_fs(), in(out, "global_step8/data"), &err));
    assert_contains(run_command(from_scratch(out), 1).err, "is not a czero checkpoint");
    assert_string_equal(list_folder(out), "global_step8");
}

static void a_fork_does_not_pass_for_the_run_it_left(void **state)
{
    (void)state;
    const char *trunk = scratch_folder();
    const char *fork = scratch_folder();
    run_command(WITH(from_scratch(trunk), "--save_steps", "4"), 0);
    run_command(WITH(from_scratch(fork), "--resume_from_checkpoint", in(trunk, "global_step4"),
                     "--max_steps", "6"),
                0);
    const command back = WITH(from_scratch(trunk), "--resume_from_checkpoint", fork);
    assert_contains(run_command(back, 1).err, "--overwrite_output_dir");
}

static void pruning_spares_the_tag_that_is_the_runs_model(void **state)
{
    (void)state;
    const char *out = scratch_folder();
    const char *tag = in(out, "global_step2");
    run_command(WITH(from_scratch(out), "--max_steps", "2"), 0);
    run_command(COMMAND("zero_train", "--model_name_or_path", tag, "--resume_from_checkpoint", out,
                        "--train_file", text_file(), "--output_dir", out, "--max_steps", "4",
                        "--save_steps", "1", "--save_total_limit", "1"),
                0);
    assert_contains(list_folder(out), "config.json global_step2 global_step4 latest");
    assert_contains(list_folder(in(out, "global_step4")), "tokenizer.json");
}

static void zero_to_fp32_picks_tags_and_tensors(void **state)
{
    (void)state;
    const char *out = scratch_folder();
    const char *path = in(scratch_folder(), "w.safetensors");
    run_command(WITH(from_scratch(out), "--save_steps", "5", "--freeze", "*.wte.*"), 0);
    const command c = COMMAND("zero_to_fp32", out, path, "-t", "global_step5");
    assert_contains(run_command(c, 0).out,
                    "(27 trained, 1 frozen, 1 tied, 0 buffers), from step 5");
    assert_same_file(path, consolidate(in(out, "global_step5")));
    assert_contains(run_command(WITH(c, "--exclude_frozen_parameters", "--dtype", "fp16"), 0).out,
                    "27 tensors in fp16");
    assert_contains(run_command(WITH(c, "-d"), 0).err, "lm_head.weight [257, 16], frozen, tied to");
}

static void words_that_mpirun_knows_stay_text(void **state)
{
    (void)state;
    const char *out = in(scratch_folder(), "a b; $(c) \"d\"");
    run_command(WITH(from_scratch(out), "--nproc", "2", "--run_name", ":", "--max_steps", "1"), 0);
    consolidate(out);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_diverged_run_stops_and_keeps_all_its_tags),
        cmocka_unit_test(recomputing_and_more_ranks_change_nothing),
        cmocka_unit_test(the_output_folder_is_a_model_that_has_learnt),
        cmocka_unit_test(the_model_keeps_its_type_unless_told),
        cmocka_unit_test(another_run_is_replaced_only_on_request),
        cmocka_unit_test(runs_that_commit_nothing_lose_no_log),
        cmocka_unit_test(checkpoints_without_latest_are_not_started_over),
        cmocka_unit_test(a_foreign_folder_with_a_tags_name_is_found_before_training),
        cmocka_unit_test(a_fork_does_not_pass_for_the_run_it_left),
        cmocka_unit_test(pruning_spares_the_tag_that_is_the_runs_model),
        cmocka_unit_test(zero_to_fp32_picks_tags_and_tensors),
        cmocka_unit_test(words_that_mpirun_knows_stay_text),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
