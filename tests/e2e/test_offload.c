/* Offload in zero_train, on simulated GPUs: what it keeps where, and what it runs together. */
#include <string.h>

#include "tests/e2e/simulated.h"
#include "tests/support/support.h"
#include "train/setup/fit.h"

/* `keys` are those of offload_optimizer besides nvme_path. */
static command keeping(const char *state, const char *keys, const char *param_device)
{
    const char *dir = scratch_folder();
    const char *config = scratch_format(
        "{\"czero\": {\"optimizer_state\": \"%s\"}, \"zero_optimization\": {\"stage\": 3,"
        " \"offload_optimizer\": {%s, \"nvme_path\": \"%s\"},"
        " \"offload_param\": {\"device\": \"%s\", \"nvme_path\": \"%s\"}}}",
        state, keys, dir, param_device, dir);
    return COMMAND("--deepspeed", scratch_file("ds.json", config));
}

static command offloading(const char *keys, const char *param_device)
{
    return keeping("fp32", keys, param_device);
}

#define IN_RAM "\"device\": \"cpu\""
#define ON_DISK "\"device\": \"nvme\""
#define HALF ", \"ratio\": 0.5"
#define AUTO ", \"ratio\": \"auto\""

static void the_plan_is_the_peak_wherever_the_state_is(void **state)
{
    (void)state;
    const struct {
        command flags;
        const char *said;
    } layouts[] = {
        {keeping("8bit", "\"device\": \"none\"", "none"), "state:   8-bit, on the GPU"},
        {keeping("8bit", IN_RAM, "none"), "state:   8-bit, in RAM"},
        {WITH(offloading(IN_RAM HALF, "none"), "--nproc", "2"),
         "% on the GPU, and the rest in RAM"},
        {keeping("8bit", IN_RAM HALF, "cpu"), "% on the GPU, and the rest in RAM"},
        {offloading(IN_RAM AUTO, "none"), "state:   fp32, on the GPU"},
        {offloading(ON_DISK HALF, "none"), "% on the GPU, and the rest on the disk"},
        {offloading(ON_DISK, "nvme"), " of weights a rank, in "},
    };
    for (size_t i = 0; i < CZ_LENGTH(layouts); i++) {
        const usage u = measure(WITH(concat(training(scratch_folder()), layouts[i].flags), "--bf16",
                                     "--gradient_accumulation_steps", "2"));
        assert_near(u.peak_nbytes, u.planned_nbytes, 0);
        assert_contains(u.log, layouts[i].said);
    }
}

/* Its weights outweigh its activations. */
static command wide_run(void)
{
    const char *config = scratch_file(
        "config.json", "{\"model_type\": \"gpt2\", \"vocab_size\": 400, \"n_positions\": 12,"
                       " \"n_embd\": 32, \"n_head\": 2, \"n_layer\": 3}");
    return COMMAND("zero_train", "--bf16", "--config_name", config, "--train_file",
                   made_up_rows(12, false), "--per_device_train_batch_size", "1", "--max_steps",
                   "3", "--logging_steps", "1", "--learning_rate", "5e-3");
}

static usage measure_in(double nbytes, command c, const char *out)
{
    setenv("CZ_SIM_MEMORY", scratch_format("%.0f", nbytes + CZ_GPU_RESERVE_NBYTES), true);
    const usage u = measure(WITH(c, "--device", "cuda", "--output_dir", out));
    unsetenv("CZ_SIM_MEMORY");
    assert_near(u.peak_nbytes, u.planned_nbytes, 0);
    assert_true(u.peak_nbytes <= nbytes);
    return u;
}

static void an_automatic_ratio_fills_the_gpu_in_every_phase(void **state)
{
    (void)state;
    const command phases[] = {
        COMMAND("--seed", "1"),
        COMMAND("--freeze", "*.h.0.*", "--unfreeze_at", "1:*.h.0.*"),
        COMMAND("--freeze_at", "1:*.h.0.mlp.*", "--freeze_at", "2:*.h.1.*"),
    };
    for (size_t i = 0; i < CZ_LENGTH(phases); i++) {
        const command c = concat(wide_run(), phases[i]);
        const char *dirs[] = {scratch_folder(), scratch_folder()};
        const usage least = measure_in(CZ_GIB, concat(c, offloading(IN_RAM, "none")), dirs[0]);
        const double nbytes = least.peak_nbytes + 420000;
        command automatic = concat(c, offloading(IN_RAM AUTO, "none"));
        const usage u = measure_in(nbytes, automatic, dirs[1]);
        assert_contains(u.log, "% on the GPU, and the rest in RAM");
        assert_true(u.peak_nbytes > nbytes - 14 * 12 * 32 * 32); /* No room for another block. */
        assert_same_losses(dirs[1], dirs[0], 1e-4);

        automatic.words[0] = "zero_plan";
        const char *size = scratch_format("%.0f", nbytes + CZ_GPU_RESERVE_NBYTES);
        assert_contains(run_command(WITH(automatic, "--json", "--gpu_memory", size), 0).out,
                        scratch_format("\"chosen\": true,\n      \"fits\": true,\n      "
                                       "\"device_bytes\": %.0f,",
                                       u.peak_nbytes));
    }
}

static void offload_runs_the_micro_batches_together_that_fit(void **state)
{
    (void)state;
    const command offloaded = concat(wide_run(), offloading(IN_RAM, "none"));
    const command c = WITH(offloaded, "--gradient_accumulation_steps", "5");
    const char *dirs[] = {scratch_folder(), scratch_folder(), scratch_folder(), scratch_folder()};
    const usage all = measure_in(CZ_GIB, c, dirs[0]);
    assert_contains(all.log, "5 of a step's 5 micro-batches run together");
    const usage large =
        measure_in(CZ_GIB, WITH(offloaded, "--per_device_train_batch_size", "5"), dirs[1]);
    assert_near(all.n_launches, large.n_launches, 0);
    assert_same_file(consolidate(dirs[0]), consolidate(dirs[1]));

    const usage some = measure_in(all.peak_nbytes - 1, c, dirs[2]);
    assert_contains(some.log, "3 of a step's 5 micro-batches run together");
    run_command(WITH(c, "--device", "cpu", "--output_dir", dirs[3]), 0);
    assert_same_course(dirs[0], dirs[3]);
    assert_same_course(dirs[2], dirs[3]);
    assert_same_file(scratch_format("%s/resolved_config.json", dirs[0]),
                     scratch_format("%s/resolved_config.json", dirs[3]));

    /* The checkpoint has the batch that was asked for, and the gradients' true type. */
    const char *said = run_command(WITH(c, "--device", "cpu", "--output_dir", dirs[0],
                                        "--max_steps", "4", "--resume_from_checkpoint", "auto"),
                                   0)
                           .err;
    assert_contains(said, "grad_accum_dtype, from bf16 to fp32");
    assert_null(strstr(said, "gradient_accumulation_steps"));
}

/* With the first block frozen there would be room to merge, which would change the last bits. */
static void a_resumed_run_merges_as_the_whole_run_did(void **state)
{
    (void)state;
    const command c = WITH(concat(wide_run(), offloading(IN_RAM, "none")), "--save_steps", "2",
                           "--gradient_accumulation_steps", "2", "--freeze_at", "1:*.w?e.*",
                           "--freeze_at", "1:*.h.[01].*");
    const char *dirs[] = {scratch_folder(), scratch_folder()};
    const double nbytes = measure_in(CZ_GIB, c, scratch_folder()).peak_nbytes - 1;
    measure_in(nbytes, c, dirs[0]);
    const char *tag = scratch_format("%s/global_step2", dirs[0]);
    const usage resumed = measure_in(nbytes, WITH(c, "--resume_from_checkpoint", tag), dirs[1]);
    assert_null(strstr(resumed.log, "run together"));
    assert_same_file(consolidate(dirs[0]), consolidate(dirs[1]));
}

static void the_number_that_run_together_is_pinned_or_resumed(void **state)
{
    (void)state;
    const command c = WITH(concat(wide_run(), offloading(IN_RAM, "none")), "--save_steps", "2",
                           "--gradient_accumulation_steps", "4");
    const char *dirs[] = {scratch_folder(), scratch_folder(), scratch_folder()};
    const command pinned = WITH(c, "--merged_micro_batches", "2");
    const usage two = measure_in(CZ_GIB, pinned, dirs[0]);
    assert_contains(two.log, "2 of a step's 4 micro-batches run together, as asked");

    const command resumed = WITH(c, "--resume_from_checkpoint", in(dirs[0], "global_step2"));
    const char *said = measure_in(CZ_GIB, resumed, dirs[1]).log;
    assert_contains(said, "2 of a step's 4 micro-batches run together, as in the resumed run");
    assert_null(strstr(said, "changed:"));
    assert_same_file(consolidate(dirs[0]), consolidate(dirs[1]));

    said = measure_in(two.peak_nbytes - 1, resumed, dirs[2]).log;
    assert_contains(said, "warning: the resumed run took its micro-batches 2 at a time");
    assert_contains(said, "changed: --merged_micro_batches, from 2 to 1");

    const command other_batch = WITH(resumed, "--gradient_accumulation_steps", "3");
    assert_contains(measure_in(CZ_GIB, other_batch, scratch_folder()).log, "3 of a step's 3");

    const char *size = scratch_format("%.0f", two.peak_nbytes - 1 + CZ_GPU_RESERVE_NBYTES);
    said = run_with("CZ_SIM_MEMORY", size, WITH(pinned, "--output_dir", scratch_folder()), 1).err;
    assert_contains(said, "iB, with --merged_micro_batches 1");
    assert_null(strstr(said, "--bf16"));
    assert_contains(run_command(WITH(pinned, "--pipeline_stages", "2"), 2).err, "one by one");
}

static void the_advice_knows_the_config_and_the_gpu(void **state)
{
    (void)state;
    const command c = WITH(concat(wide_run(), keeping("fp32", "\"device\": \"none\"", "none")),
                           "--bf16", "false", "--max_steps", "1", "--gradient_checkpointing");
    const double nbytes = measure_in(CZ_GIB, c, scratch_folder()).peak_nbytes - 1;
    const char *size = scratch_format("%.0f", nbytes + CZ_GPU_RESERVE_NBYTES);
    const char *said =
        run_with("CZ_SIM_MEMORY", size, WITH(c, "--output_dir", scratch_folder()), 1).err;
    assert_contains(said, "with \"optimizer_state\": \"8bit\" in the config");
    assert_contains(said, "--bf16 would");
}

static void the_order_of_streams_and_refused_pinning_change_no_bit(void **state)
{
    (void)state;
    const char *dirs[] = {scratch_folder(), scratch_folder(), scratch_folder()};
    const command flags = COMMAND("--nproc", "2", "--bf16", "--deepspeed",
                                  config_with("\"stage\": 3, \"cpu_offload_param\": true"));
    assert_contains(run_with("CZ_SIM_SEED", "1", concat(training(dirs[0]), flags), 0).err,
                    "offload_param takes the optimizer to the CPU too");
    run_with("CZ_SIM_SEED", "2", concat(training(dirs[1]), flags), 0);
    assert_contains(run_with("CZ_SIM_REFUSE_PINNING", "1", concat(training(dirs[2]), flags), 0).err,
                    "warning: the system refused to pin");
    assert_same_file(consolidate(dirs[0]), consolidate(dirs[1]));
    assert_same_file(consolidate(dirs[0]), consolidate(dirs[2]));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_plan_is_the_peak_wherever_the_state_is),
        cmocka_unit_test(an_automatic_ratio_fills_the_gpu_in_every_phase),
        cmocka_unit_test(offload_runs_the_micro_batches_together_that_fit),
        cmocka_unit_test(a_resumed_run_merges_as_the_whole_run_did),
        cmocka_unit_test(the_number_that_run_together_is_pinned_or_resumed),
        cmocka_unit_test(the_advice_knows_the_config_and_the_gpu),
        cmocka_unit_test(the_order_of_streams_and_refused_pinning_change_no_bit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
