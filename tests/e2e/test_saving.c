/* How zero_train saves: in the background or directly, and when a save fails. */
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "core/folders.h"
#include "tests/e2e/results.h"
#include "tests/support/programs.h"
#include "tests/support/support.h"

static command saving(const char *out)
{
    return WITH(from_scratch(out), "--save_steps", "2", "--bf16", "--freeze", "*.wte.*");
}

static ino_t frozen_inode(const char *dir, size_t step)
{
    struct stat info;
    assert_int_equal(stat(scratch_format("%s/global_step%zu/frozen-00001.h5", dir, step), &info),
                     0);
    return info.st_ino;
}

static void background_and_direct_saves_hold_the_same(void **state)
{
    (void)state;
    const char *late = scratch_folder();
    const char *direct = scratch_folder();
    const command flags = COMMAND("--nproc", "2", "--zero_stage", "3", "--freeze_at", "4:*.wpe.*",
                                  "--validation_file", text_file(), "--eval_steps", "3");
    const char *said = run_command(concat(saving(late), flags), 0).err;
    assert_contains(said, "in the background, from a snapshot of");
    assert_int_equal(count_occurrences(said, "training stood still"), 4);
    said = run_command(WITH(concat(saving(direct), flags), "--background_save", "false"), 0).err;
    assert_contains(said, "each, directly");
    assert_null(strstr(said, "training stood still"));
    for (size_t step = 2; step <= 8; step += 2)
        assert_same_file(consolidate(scratch_format("%s/global_step%zu", late, step)),
                         consolidate(scratch_format("%s/global_step%zu", direct, step)));
}

static void frozen_files_stay_one_across_a_resume(void **state)
{
    (void)state;
    const char *out = scratch_folder();
    const command c = WITH(saving(out), "--nproc", "2", "--resume_from_checkpoint", "auto");
    run_command(WITH(c, "--max_steps", "4"), 0);
    const ino_t first = frozen_inode(out, 2);
    run_command(WITH(c, "--save_total_limit", "1"), 0);
    assert_int_equal(frozen_inode(out, 8), first);
    assert_contains(list_folder(out), "config.json global_step8 latest");
}

/* Files may be as large as the model's, and a shard is three times that. */
static void failed_saves_are_told_and_the_last_one_fails_the_run(void **state)
{
    (void)state;
    const char *good = scratch_folder();
    const command flags = COMMAND("--save_steps", "4");
    size_t model_nbytes = 0;
    run_command(concat(from_scratch(good), flags), 0);
    read_file(in(good, "model.safetensors"), &model_nbytes);

    struct rlimit usual;
    assert_int_equal(getrlimit(RLIMIT_FSIZE, &usual), 0);
    for (int background = 0; background <= 1; background++) {
        const char *out = scratch_folder();
        const command c = WITH(concat(from_scratch(out), flags), "--background_save",
                               background ? "true" : "false");
        const struct rlimit tight = {2 * model_nbytes, usual.rlim_max};
        assert_int_equal(setrlimit(RLIMIT_FSIZE, &tight), 0);
        const outcome result = run_command(c, ANY_STATUS);
        assert_int_equal(setrlimit(RLIMIT_FSIZE, &usual), 0);
        assert_int_equal(result.exit_status, 1);
        assert_contains(result.err, "warning: step 4 was not saved: cannot write");
        assert_contains(result.err, "error: step 8 was not saved: cannot write");
        assert_null(strstr(list_folder(out), "global_step"));
        assert_same_file(in(out, "model.safetensors"), in(good, "model.safetensors"));
    }
}

static void a_snapshot_that_does_not_fit_is_done_without(void **state)
{
    (void)state;
    const char *config = scratch_file(
        "config.json", "{\"model_type\": \"gpt2\", \"n_layer\": 1, \"n_head\": 1, \"n_embd\": 256, "
                       "\"n_positions\": 16, \"vocab_size\": 512}");
    const char *rows = scratch_file("rows.jsonl", "{\"input_ids\": [1, 2, 3, 4]}\n");
    const command flags =
        COMMAND("--config_name", config, "--train_file", rows, "--device", "cpu", "--max_steps",
                "1", "--per_device_train_batch_size", "1", "--output_dir", scratch_folder());
    cJSON *plan = cJSON_Parse(run_command(concat(COMMAND("zero_plan", "--json"), flags), 0).out);
    const cJSON *layout = cz_json_get(plan, "layouts")->child;
    const double snapshot_nbytes = number_in(cz_json_get(layout, "host"), "snapshot");
    const double free_nbytes = number_in(layout, "host_bytes") - snapshot_nbytes / 2;
    assert_near(snapshot_nbytes, 12 * number_in(plan, "trainable_parameters"), 4096);
    cJSON_Delete(plan);

    setenv("CZ_FREE_RAM_MIB", scratch_format("%.0f", free_nbytes / CZ_MIB), true);
    const outcome result = run_command(concat(COMMAND("zero_train"), flags), 0);
    setenv("CZ_FREE_RAM_MIB", "unlimited", true);
    assert_contains(result.err, "directly, since RAM has no room");
    assert_contains(result.err, "global_step1 in ");
}

/* The run diverges, which ends it long before its tags could fill any disk. */
static void a_disk_that_cannot_hold_the_tags_is_warned_of(void **state)
{
    (void)state;
    const command flags = COMMAND("--learning_rate", "1e30", "--max_steps", "1000000000000000",
                                  "--save_steps", "100");
    const char *warning = "checkpoints and the model take";
    assert_contains(run_command(concat(from_scratch(scratch_folder()), flags), 1).err, warning);
    const command limited =
        WITH(concat(from_scratch(scratch_folder()), flags), "--save_total_limit", "2");
    assert_null(strstr(run_command(limited, 1).err, warning));
}

/* A tag is then as large as the snapshot of a lone rank. */
static void frozen_weights_that_are_left_out_take_no_room(void **state)
{
    (void)state;
    const char *model = scratch_folder();
    run_command(WITH(from_scratch(model), "--save_strategy", "no"), 0);
    const command c = COMMAND("zero_train", "--model_name_or_path", model, "--train_file",
                              text_file(), "--max_steps", "1", "--freeze", "*.h.*", "--freeze",
                              "*.wte.*", "--freeze", "*.wpe.*", "--exclude_frozen_parameters");
    const char *said = run_command(WITH(c, "--output_dir", scratch_folder()), 0).err;
    assert_contains(said, "saves:   ");
    const char *size = strstr(said, "saves:   ") + strlen("saves:   ");
    const int length = (int)(strstr(size, " each") - size);
    assert_contains(said, scratch_format("from a snapshot of %.*s a rank", length, size));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(background_and_direct_saves_hold_the_same),
        cmocka_unit_test(frozen_files_stay_one_across_a_resume),
        cmocka_unit_test(failed_saves_are_told_and_the_last_one_fails_the_run),
        cmocka_unit_test(a_snapshot_that_does_not_fit_is_done_without),
        cmocka_unit_test(a_disk_that_cannot_hold_the_tags_is_warned_of),
        cmocka_unit_test(frozen_weights_that_are_left_out_take_no_room),
    };
    setenv("CZ_FREE_RAM_MIB", "unlimited", true);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
