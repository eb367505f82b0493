/* zero_train on what other tools wrote: the Trainer's checkpoint, and models in other forms. */
#include <string.h>

#include "tests/e2e/results.h"
#include "tests/tools/fixtures.h"

#define TRAINER_DIR TEST_SOURCE_DIR "/tests/e2e/trainer"
#define CASE_DIR REFERENCE_DIR "/gpt2-frozen-embedding"

static command train(const char *model, const char *out)
{
    static const char rows[] = CASE_DIR "/train.jsonl";
    return COMMAND("zero_train", "--model_name_or_path", model, "--train_file", rows,
                   "--output_dir", out, "--freeze", "*.wte.*", "--shuffle", "false",
                   "--logging_steps", "1", "--device", "cpu");
}

static command resume(const char *from, const char *out)
{
    return WITH(train(CASE_DIR "/model", out), "--resume_from_checkpoint", from);
}

static void assert_goes_on_as_trainer(const char *out)
{
    cJSON *ours = read_lines(out, "metrics.jsonl");
    cJSON *theirs = read_lines(TRAINER_DIR, "metrics.jsonl");
    assert_int_equal(cJSON_GetArraySize(ours), cJSON_GetArraySize(theirs));
    for (const cJSON *a = ours->child, *b = theirs->child; a; a = a->next, b = b->next) {
        assert_near(number_in(a, "step"), number_in(b, "step"), 0);
        assert_near(number_in(a, "learning_rate"), number_in(b, "learning_rate"), 1e-12);
        assert_near(number_in(a, "epoch"), number_in(b, "epoch"), 1e-5);
        assert_near(number_in(a, "loss"), number_in(b, "loss"), 1e-4);
    }
    cJSON_Delete(ours);
    cJSON_Delete(theirs);
}

static void the_trainers_run_goes_on_with_no_flag_repeated(void **state)
{
    (void)state;
    const char *out = scratch_folder();
    const outcome result = run_command(WITH(resume(TRAINER_DIR "/run", out), "--nproc", "2"), 0);
    assert_contains(result.err, "--learning_rate 0.003");
    assert_goes_on_as_trainer(out);
}

static void it_goes_on_with_other_ranks_and_another_stage(void **state)
{
    (void)state;
    const char *same = scratch_folder();
    run_command(WITH(resume(TRAINER_DIR "/run/checkpoint-7", same), "--nproc", "3", "--zero_stage",
                     "3", "--per_device_train_batch_size", "2"),
                0);
    assert_goes_on_as_trainer(same);

    const char *halved = scratch_folder();
    run_command(WITH(resume(TRAINER_DIR "/run", halved), "--num_train_epochs", "3"), 0);
    cJSON *ours = read_lines(halved, "metrics.jsonl");
    cJSON *theirs = read_lines(TRAINER_DIR, "metrics.jsonl");
    assert_int_equal(cJSON_GetArraySize(ours), 2 * cJSON_GetArraySize(theirs));
    for (const cJSON *a = ours->child, *b = theirs->child; a; a = a->next->next, b = b->next) {
        assert_near(number_in(a->next, "epoch"), number_in(b, "epoch"), 1e-5);
        assert_near(number_in(a, "learning_rate"), number_in(b, "learning_rate"), 1e-12);
    }
    cJSON_Delete(ours);
    cJSON_Delete(theirs);
}

static void later_checkpoints_hand_the_trainers_arguments_on(void **state)
{
    (void)state;
    const char *out = scratch_folder();
    run_command(WITH(resume(TRAINER_DIR "/run", out), "--nproc", "2", "--save_steps", "10"), 0);
    write_file(scratch_format("%s/latest", out), "global_step10", 13);
    assert_contains(run_command(WITH(resume("auto", out), "--nproc", "2"), 0).err, "after step 10");
    assert_goes_on_as_trainer(out);
}

static void flags_win_over_the_trainers_arguments(void **state)
{
    (void)state;
    const char *out = scratch_folder();
    run_command(WITH(resume(TRAINER_DIR "/run", out), "--max_steps", "9", "--learning_rate", "1e-4",
                     "--lr_scheduler_type", "constant"),
                0);
    cJSON *lines = read_lines(out, "metrics.jsonl");
    assert_int_equal(cJSON_GetArraySize(lines), 2);
    assert_near(number_in(lines->child, "learning_rate"), 1e-4, 0);
    cJSON_Delete(lines);
}

/* A copy of the Trainer's checkpoint, with one file exchanged. */
static const char *checkpoint_with(const char *name, const char *swap)
{
    const char *dir = copy_of(TRAINER_DIR "/run/checkpoint-7");
    copy_tree(in(TRAINER_DIR "/swaps", swap), in(dir, name));
    return dir;
}

static void no_schedule_is_exchanged_unasked(void **state)
{
    (void)state;
    const char *cycles = checkpoint_with("training_args.bin", "two-cycles.bin");
    const char *out = scratch_folder();
    assert_contains(run_command(resume(cycles, out), 0).err, "kwargs '{\"num_cycles\": 2}'");
    assert_contains(read_file(in(out, "resolved_config.json"), NULL), "\"num_cycles\": 2");
    const char *dir = checkpoint_with("training_args.bin", "deepspeed-scheduler.bin");
    assert_contains(run_command(resume(dir, scratch_folder()), 1).err, "scheduler WarmupLR");
    run_command(WITH(resume(dir, scratch_folder()), "--lr_scheduler_type", "linear"), 0);

    static const char config[] = "{\"scheduler\": {\"type\": \"WarmupLR\", \"params\": {}}}";
    write_file(in(dir, "ds.json"), config, strlen(config));
    run_command(WITH(resume(dir, scratch_folder()), "--deepspeed", in(dir, "ds.json")), 0);
}

static void the_trainers_count_wins_where_deepspeed_fell_behind(void **state)
{
    (void)state;
    static const char text[] = "{\"global_step\":9,\"max_steps\":15,\"log_history\":[NaN]}";
    const char *dir = checkpoint_with("scheduler.pt", "scheduler-at-9.pt");
    write_file(in(dir, "trainer_state.json"), text, strlen(text));
    const char *out = scratch_folder();
    run_command(resume(dir, out), 0);
    cJSON *ours = read_lines(out, "metrics.jsonl");
    cJSON *theirs = read_lines(TRAINER_DIR, "metrics.jsonl");
    const cJSON *tenth = cJSON_GetArrayItem(theirs, 2);
    assert_near(number_in(ours->child, "step"), number_in(tenth, "step"), 0);
    assert_near(number_in(ours->child, "learning_rate"), number_in(tenth, "learning_rate"), 1e-12);
    cJSON_Delete(ours);
    cJSON_Delete(theirs);
}

static void the_trainers_folder_counts_as_another_run(void **state)
{
    (void)state;
    const char *out = copy_of(TRAINER_DIR "/run");
    assert_contains(run_command(train(CASE_DIR "/model", out), 1).err, "holds checkpoint-7");
    run_command(WITH(resume("auto", out), "--nproc", "2"), 0);
    assert_goes_on_as_trainer(out);
}

static void a_forgotten_freeze_is_refused(void **state)
{
    (void)state;
    const command c =
        COMMAND("zero_train", "--model_name_or_path", in(CASE_DIR, "model"), "--train_file",
                in(CASE_DIR, "train.jsonl"), "--output_dir", scratch_folder(), "--device", "cpu",
                "--resume_from_checkpoint", in(TRAINER_DIR, "run"));
    assert_contains(run_command(c, 1).err, "with \"transformer.wte.weight\" frozen");
    assert_contains(run_command(WITH(c, "--train_only", "*"), 0).err, "trained from now on");
}

static const char *trained_from(const char *model)
{
    const char *out = scratch_folder();
    run_command(WITH(train(model, out), "--max_steps", "2"), 0);
    return scratch_format("%s/model.safetensors", out);
}

static void a_model_trains_the_same_from_every_form(void **state)
{
    (void)state;
    const char *expected = trained_from(CASE_DIR "/model");
    assert_same_file(trained_from(TRAINER_DIR "/sharded"), expected);

    const char *unchanged = scratch_folder();
    run_command(
        WITH(train(CASE_DIR "/model", unchanged), "--max_steps", "1", "--learning_rate", "0"), 0);
    const command forms[] = {
        COMMAND("--no_sync"),
        COMMAND("--safe_serialization", "--max_shard_size", "20KB"),
    };
    for (size_t i = 0; i < CZ_LENGTH(forms); i++) {
        const char *folder = scratch_folder();
        run_command(concat(COMMAND("zero_to_fp32", unchanged, folder), forms[i]), 0);
        assert_same_file(trained_from(folder), expected);
    }
}

static void the_trainers_frozen_weights_tell_another_base(void **state)
{
    (void)state;
    const char *other = scratch_folder();
    run_command(COMMAND("zero_train", "--config_name", in(CASE_DIR, "model"), "--train_file",
                        in(CASE_DIR, "train.jsonl"), "--max_steps", "1", "--output_dir", other),
                0);
    const command c =
        WITH(resume(TRAINER_DIR "/run", scratch_folder()), "--model_name_or_path", other);
    assert_contains(run_command(c, 1).err, "other values in \"transformer.wte.weight\";");
}

static void a_finished_run_of_the_trainers_has_nothing_to_resume(void **state)
{
    (void)state;
    const command c = WITH(resume(TRAINER_DIR "/run", scratch_folder()), "--max_steps", "7");
    assert_contains(run_command(c, 1).err, "no step is left");
}

static void the_trainers_best_model_is_not_forgotten(void **state)
{
    (void)state;
    static const char text[] = "{\"global_step\": 7, \"best_model_checkpoint\": \"checkpoint-7\"}";
    const char *dir = copy_of(TRAINER_DIR "/run/checkpoint-7");
    write_file(in(dir, "trainer_state.json"), text, strlen(text));
    const command c = WITH(resume(dir, scratch_folder()), "--load_best_model_at_end",
                           "--eval_steps", "2", "--validation_file", in(CASE_DIR, "train.jsonl"));
    assert_contains(run_command(c, 1).err, "has a best model");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_trainers_run_goes_on_with_no_flag_repeated),
        cmocka_unit_test(it_goes_on_with_other_ranks_and_another_stage),
        cmocka_unit_test(later_checkpoints_hand_the_trainers_arguments_on),
        cmocka_unit_test(flags_win_over_the_trainers_arguments),
        cmocka_unit_test(no_schedule_is_exchanged_unasked),
        cmocka_unit_test(the_trainers_count_wins_where_deepspeed_fell_behind),
        cmocka_unit_test(the_trainers_folder_counts_as_another_run),
        cmocka_unit_test(a_forgotten_freeze_is_refused),
        cmocka_unit_test(a_model_trains_the_same_from_every_form),
        cmocka_unit_test(the_trainers_frozen_weights_tell_another_base),
        cmocka_unit_test(a_finished_run_of_the_trainers_has_nothing_to_resume),
        cmocka_unit_test(the_trainers_best_model_is_not_forgotten),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
