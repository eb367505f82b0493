/* zero_train with its state and its weights on a disk. */
#include <errno.h>
#include <string.h>
#include <sys/resource.h>

#include "tests/core/small_disk.h"
#include "tests/e2e/results.h"
#include "tests/e2e/running.h"
#include "tests/support/support.h"

/* A block's 192,000 parameters are several windows and a part of one, also on two ranks. */
static command larger_model(void)
{
    const char *config = scratch_file(
        "larger.json", "{\"model_type\": \"gpt2\", \"vocab_size\": 257, \"n_positions\": 16,"
                       " \"n_embd\": 126, \"n_head\": 2, \"n_layer\": 2}");
    return COMMAND("--config_name", config);
}

/* The flag for a config that offloads to these folders. NULL stands for RAM. */
static command offloading(int stage, const char *state_dir, const char *weights_dir)
{
    const char *const dirs[] = {state_dir, weights_dir};
    const char *places[2];
    for (size_t i = 0; i < 2; i++)
        places[i] = dirs[i]
                        ? scratch_format("{\"device\": \"nvme\", \"nvme_path\": \"%s\"}", dirs[i])
                        : "{\"device\": \"none\"}";
    const char *text = scratch_format("{\"zero_optimization\": {\"stage\": %d,"
                                      " \"offload_optimizer\": %s, \"offload_param\": %s}}",
                                      stage, places[0], places[1]);
    return COMMAND("--deepspeed", scratch_file("ds.json", text));
}

static outcome train(const char *out, command flags, command config, int expected_status)
{
    const command c = WITH(concat(from_scratch(out), larger_model()), "--max_steps", "6",
                           "--logging_steps", "1", "--learning_rate", "1e-3");
    return run_command(concat(concat(c, flags), config), expected_status);
}

static void assert_same_result(const char *dir, const char *other_dir)
{
    assert_same_file(consolidate(dir), consolidate(other_dir));
    assert_same_file(in(dir, "model.safetensors"), in(other_dir, "model.safetensors"));
}

/* Tensors freeze and thaw, and a save is written in the background while they train. Returns the
 * output folder of the run on the disk. */
static const char *compare_with_ram(int stage, const char *state_dir, const char *weights_dir,
                                    command more)
{
    const command flags = WITH(more, "--save_steps", "3", "--freeze", "*.h.0.attn.*", "--freeze_at",
                               "2:*.h.1.mlp.*", "--unfreeze_at", "4:*.h.0.attn.*");
    const command config = offloading(stage, state_dir, weights_dir);
    const char *in_ram = scratch_folder();
    const char *on_disk = scratch_folder();
    const char *resumed = scratch_folder();

    train(in_ram, flags, offloading(stage, NULL, NULL), 0);
    assert_contains(train(on_disk, flags, config, 0).err, "in the background");
    assert_same_losses(in_ram, on_disk, 0);
    assert_same_result(in_ram, on_disk);
    train(resumed, WITH(flags, "--resume_from_checkpoint", in(on_disk, "global_step3")), config, 0);
    assert_same_result(in_ram, resumed);

    /* The run has made the folders, and left nothing in them. */
    assert_string_equal(state_dir ? list_folder(state_dir) : "", "");
    assert_string_equal(weights_dir ? list_folder(weights_dir) : "", "");
    return on_disk;
}

static void assert_has_8_bit_state(const char *out)
{
    assert_contains(read_file(in(out, "resolved_config.json"), NULL), "\"8bit\"");
}

static const char *missing_folder(void)
{
    return in(scratch_folder(), "nvme");
}

static void state_on_disk_gives_the_same_bits(void **state)
{
    (void)state;
    compare_with_ram(1, missing_folder(), NULL, COMMAND("--gradient_accumulation_steps", "2"));
}

static void state_in_8_bits_on_disk_gives_the_same_bits(void **state)
{
    (void)state;
    const command flags = COMMAND("--bf16", "--optim", "adamw_8bit");
    assert_has_8_bit_state(compare_with_ram(2, missing_folder(), NULL, flags));
}

static void weights_on_disk_give_the_same_bits(void **state)
{
    (void)state;
    compare_with_ram(3, NULL, missing_folder(), COMMAND("--seed", "1"));
}

static void two_ranks_may_keep_both_in_one_folder(void **state)
{
    (void)state;
    const char *dir = missing_folder();
    compare_with_ram(3, dir, dir, COMMAND("--bf16", "--nproc", "2"));
}

static void two_ranks_may_keep_8_bit_state_and_weights_in_two_folders(void **state)
{
    (void)state;
    const command flags = COMMAND("--fp16", "--nproc", "2", "--optim", "adamw_8bit");
    assert_has_8_bit_state(compare_with_ram(3, missing_folder(), missing_folder(), flags));
}

static void the_summary_and_the_checkpoint_say_where_and_how_the_state_is_kept(void **state)
{
    (void)state;
    const char *out = scratch_folder();
    const char *config =
        scratch_format("{\"zero_optimization\": {\"stage\": 2, \"offload_optimizer\":"
                       " {\"device\": \"nvme\", \"nvme_path\": \"%s\", \"ratio\": 0.5}}}",
                       missing_folder());
    const command c = WITH(from_scratch(out), "--deepspeed", scratch_file("ds.json", config),
                           "--resume_from_checkpoint", "auto");
    const command inspect = COMMAND("zero_ckpt", "inspect", out);
    assert_contains(run_command(WITH(c, "--max_steps", "1"), 0).err,
                    "% in RAM, and the rest on the disk");
    assert_null(strstr(run_command(inspect, 0).out, "8-bit"));

    assert_contains(run_command(WITH(c, "--max_steps", "2", "--optim", "adamw_8bit"), 0).err,
                    "czero.optimizer_state, from fp32 to 8bit");
    assert_contains(run_command(inspect, 0).out, "with moments, from 8-bit state");
    assert_contains(run_command(WITH(inspect, "--json"), 0).out, "\"optimizer_state\": \"8bit\"");
    assert_contains(run_command(WITH(c, "--max_steps", "3", "--optim", "adamw_torch"), 0).err,
                    "czero.optimizer_state, from 8bit to fp32");
}

static void a_disk_that_is_too_small_is_refused_at_the_start(void **state)
{
    (void)state;
    const char *dir = scratch_folder();
    const char *out = scratch_folder();
    if (!mount_small_disk(dir))
        skip();
    const char *said = train(out, COMMAND("--bf16"), offloading(2, dir, NULL), 1).err;
    const char *left = list_folder(dir);
    assert_int_equal(umount2(dir, MNT_DETACH), 0);

    assert_contains(said, scratch_format("needs 4.8 MiB in %s, but 4.0 MiB are free", dir));
    assert_contains(said, "nvme_path");
    assert_string_equal(left, "");
    assert_int_equal(lines_in(out, "metrics.jsonl"), 0);
}

/* A limit on the size of files, set under way, fails one process's writes to most of its state. */
static void fail_writes_under_way(bool has_two_ranks)
{
    const char *dir = missing_folder();
    const char *out = scratch_folder();
    const char *whole = scratch_folder();
    const command flags = WITH(larger_model(), "--bf16", "--nproc", has_two_ranks ? "2" : "1");
    const command c = concat(concat(endless_run(out), flags), offloading(3, dir, dir));

    const process p = start_command(WITH(c, "--save_steps", "2", "--save_total_limit", "2"));
    waiting w = {.pid = p.pid};
    while (latest_step(out) == 0)
        wait_a_moment(&w);
    const struct rlimit limit = {256 * CZ_KIB, 256 * CZ_KIB};
    const pid_t victim = has_two_ranks ? family_of(p).ranks[1] : p.pid;
    assert_int_equal(prlimit(victim, RLIMIT_FSIZE, &limit, NULL), 0);
    assert_contains(
        finish_command(p, 1).err,
        scratch_format("cannot write the offload file in %s: %s", dir, strerror(EFBIG)));
    assert_string_equal(list_folder(dir), "");

    run_command(COMMAND("zero_ckpt", "verify", out), 0);
    const size_t saved_step = latest_step(out);
    const command end = COMMAND("--max_steps", scratch_format("%zu", saved_step + 2));
    assert_contains(run_command(concat(c, end), 0).err,
                    scratch_format("after step %zu", saved_step));
    run_command(concat(concat(concat(endless_run(whole), flags), offloading(3, NULL, NULL)), end),
                0);
    assert_same_result(whole, out);
}

static void a_failed_write_ends_the_run_and_spares_its_checkpoint(void **state)
{
    (void)state;
    fail_writes_under_way(false);
}

static void a_failed_write_of_one_rank_ends_both(void **state)
{
    (void)state;
    fail_writes_under_way(true);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(state_on_disk_gives_the_same_bits),
        cmocka_unit_test(state_in_8_bits_on_disk_gives_the_same_bits),
        cmocka_unit_test(weights_on_disk_give_the_same_bits),
        cmocka_unit_test(two_ranks_may_keep_both_in_one_folder),
        cmocka_unit_test(two_ranks_may_keep_8_bit_state_and_weights_in_two_folders),
        cmocka_unit_test(the_summary_and_the_checkpoint_say_where_and_how_the_state_is_kept),
        cmocka_unit_test(a_disk_that_is_too_small_is_refused_at_the_start),
        cmocka_unit_test(a_failed_write_ends_the_run_and_spares_its_checkpoint),
        cmocka_unit_test(a_failed_write_of_one_rank_ends_both),
    };
    setenv("CZ_FREE_RAM_MIB", "unlimited", true);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
