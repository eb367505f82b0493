/* What only simulated GPUs can show of zero_train: its allocations, and GPUs that lack or fail. */
#include <string.h>

#include "tests/e2e/simulated.h"
#include "tests/support/support.h"
#include "train/setup/fit.h"

static const char rows[] = RAGGED_ROWS;
static const char full_rows[] = REFERENCE_DIR "/gpt2-plain/train.jsonl";

static void the_plan_is_the_peak_and_steps_allocate_nothing(void **state)
{
    (void)state;
    const char *untied = scratch_file(
        "config.json",
        "{\"model_type\": \"gpt2\", \"vocab_size\": 53, \"n_positions\": 24,"
        " \"n_embd\": 16, \"n_head\": 2, \"n_layer\": 3, \"tie_word_embeddings\": false}");
    const char *offload = "\"cpu_offload\": true";
    const char *both = "\"stage\": 3, \"cpu_offload\": true, \"cpu_offload_param\": true";
    const command layouts[] = {
        COMMAND("--zero_stage", "0"),
        COMMAND("--zero_stage", "1", "--nproc", "2", "--fp16", "--gradient_accumulation_steps",
                "2"),
        COMMAND("--zero_stage", "2", "--nproc", "2", "--bf16", "--validation_file", rows),
        COMMAND("--zero_stage", "3", "--nproc", "3", "--gradient_checkpointing"),
        COMMAND("--deepspeed", config_with(scratch_format("\"stage\": 1, %s", offload)), "--fp16",
                "--gradient_accumulation_steps", "2", "--freeze", "*.wpe.*"),
        COMMAND("--deepspeed", config_with(both), "--nproc", "2", "--freeze", "*.wte.*", "--bf16"),
    };
    for (size_t i = 0; i < CZ_LENGTH(layouts); i++) {
        const usage two_steps = measure(concat(training(scratch_folder()), layouts[i]));
        const usage three_steps =
            measure(WITH(concat(training(scratch_folder()), layouts[i]), "--max_steps", "3"));
        assert_near(three_steps.peak_nbytes, three_steps.planned_nbytes, 0);
        assert_near(three_steps.n_allocations, two_steps.n_allocations, 0);
        assert_near(three_steps.n_device_waits, two_steps.n_device_waits, 0);
    }
    const usage u = measure(COMMAND("zero_train", "--device", "cuda", "--config_name", untied,
                                    "--train_file", rows, "--max_steps", "2", "--deepspeed",
                                    config_with(both), "--output_dir", scratch_folder()));
    assert_near(u.peak_nbytes, u.planned_nbytes, 0);

    /* The second step's row is not the longest. */
    const usage thawed =
        measure(WITH(training(scratch_folder()), "--freeze", "*.wte.*", "--unfreeze_at",
                     "1:*.wte.*", "--per_device_train_batch_size", "1", "--bf16"));
    assert_near(thawed.peak_nbytes, thawed.planned_nbytes, 0);
}

#define N_LAYERS 3
#define LLAMA "\"model_type\": \"llama\", \"num_key_value_heads\": 1, \"intermediate_size\": 32"

static const char *small_model(const char *members)
{
    return scratch_file("config.json",
                        scratch_format("{%s, \"vocab_size\": 53, \"num_hidden_layers\": %d,"
                                       " \"hidden_size\": 32, \"num_attention_heads\": 2,"
                                       " \"max_position_embeddings\": 400}",
                                       members, N_LAYERS));
}

static const char *write_base(const char *config)
{
    const char *dir = scratch_folder();
    run_command(COMMAND("zero_train", "--device", "cpu", "--config_name", config, "--train_file",
                        rows, "--max_steps", "1", "--output_dir", dir),
                0);
    return dir;
}

/* The counts of the second step. */
static usage measure_step(command flags)
{
    const command c =
        concat(COMMAND("zero_train", "--device", "cuda", "--bf16", "--shuffle", "false",
                       "--per_device_train_batch_size", "1", "--save_strategy", "no"),
               flags);
    const usage one = measure(WITH(c, "--max_steps", "1", "--output_dir", scratch_folder()));
    const usage two = measure(WITH(c, "--max_steps", "2", "--output_dir", scratch_folder()));
    return (usage){.n_launches = two.n_launches - one.n_launches,
                   .n_host_waits = two.n_host_waits - one.n_host_waits,
                   .n_heuristics = two.n_heuristics - one.n_heuristics};
}

static void a_step_makes_few_launches_and_waits_once(void **state)
{
    (void)state;
    const char *llama = small_model(LLAMA);
    const char *base = write_base(llama);
    const struct {
        command flags;
        bool has_labels;
        double n_launches; /* For each layer. */
    } jobs[] = {
        {COMMAND("--config_name", small_model("\"model_type\": \"gpt2\", \"resid_pdrop\": 0")),
         false, 26},
        {COMMAND("--config_name", llama), false, 26},
        {COMMAND("--config_name",
                 small_model("\"model_type\": \"roberta\", \"intermediate_size\": 32"), "--task",
                 "sequence-classification"),
         true, 32},
        {COMMAND("--model_name_or_path", base, "--lora_r", "8", "--lora_target_modules",
                 "all-linear"),
         false, 50},
    };
    for (size_t i = 0; i < CZ_LENGTH(jobs); i++) {
        const usage step = measure_step(
            WITH(jobs[i].flags, "--train_file", made_up_rows(300, jobs[i].has_labels)));
        assert_in_range(step.n_launches, 10 * N_LAYERS, jobs[i].n_launches * N_LAYERS + 40);
        assert_near(step.n_host_waits, 1, 0);
        assert_near(step.n_heuristics, 0, 0); /* Though its row is shorter than the first step's. */
    }
    const usage accumulating =
        measure_step(COMMAND("--config_name", llama, "--train_file", made_up_rows(20, false),
                             "--gradient_accumulation_steps", "4"));
    assert_near(accumulating.n_host_waits, 1, 0);
}

static void adapters_that_share_kernels_train_as_on_the_cpu(void **state)
{
    (void)state;
    const char *base =
        write_base(small_model(LLAMA ", \"mlp_bias\": true, \"attention_bias\": true,"
                                     " \"initializer_range\": 0.2"));
    const command c =
        COMMAND("zero_train", "--bf16", "--model_name_or_path", base, "--train_file",
                made_up_rows(30, false), "--lora_r", "8", "--lora_alpha", "16", "--learning_rate",
                "5e-3", "--max_steps", "4", "--logging_steps", "1", "--per_device_train_batch_size",
                "2", "--gradient_accumulation_steps", "2");
    const command choices[] = {
        COMMAND("--lora_target_modules", "all-linear"),
        COMMAND("--lora_target_modules", "all-linear", "--lora_dropout", "0.2", "--nproc", "2",
                "--zero_stage", "3"),
        COMMAND("--lora_target_modules", "all-linear", "--freeze", "*.1.mlp.up_proj.lora_A.*",
                "--nproc", "2", "--pipeline_stages", "2"),
        COMMAND("--lora_target_modules", "q_proj", "v_proj", "down_proj"),
    };
    for (size_t i = 0; i < CZ_LENGTH(choices); i++) {
        const char *dirs[] = {scratch_folder(), scratch_folder(), scratch_folder()};
        const command run = concat(c, choices[i]);
        run_command(WITH(run, "--device", "cpu", "--output_dir", dirs[0]), 0);
        const usage u = measure(WITH(run, "--device", "cuda", "--output_dir", dirs[1]));
        run_command(
            WITH(run, "--device", "cuda", "--gradient_checkpointing", "--output_dir", dirs[2]), 0);
        assert_same_course(dirs[1], dirs[0]);
        assert_same_file(consolidate(dirs[1]), consolidate(dirs[2]));
        assert_near(u.peak_nbytes, u.planned_nbytes, 0);
    }
}

static const char *model_with_large_head(void)
{
    return scratch_file("config.json",
                        "{\"model_type\": \"gpt2\", \"vocab_size\": 2000, \"n_positions\": 128,"
                        " \"n_embd\": 8, \"n_head\": 1, \"n_layer\": 1}");
}

static void the_head_takes_smaller_chunks_on_a_smaller_gpu(void **state)
{
    (void)state;
    const char *config = model_with_large_head();
    const char *dirs[] = {scratch_folder(), scratch_folder()};
    const command c = COMMAND("zero_train", "--device", "cuda", "--bf16", "--config_name", config,
                              "--train_file", made_up_rows(128, false), "--max_steps", "2",
                              "--logging_steps", "1", "--per_device_train_batch_size", "8");
    const usage roomy = measure(WITH(c, "--output_dir", dirs[0]));
    assert_null(strstr(roomy.log, "the head takes"));
    const size_t nbytes = (size_t)roomy.planned_nbytes + CZ_GPU_RESERVE_NBYTES - 1;
    setenv("CZ_SIM_MEMORY", scratch_format("%zu", nbytes), true);
    const usage lean = measure(WITH(c, "--output_dir", dirs[1]));
    unsetenv("CZ_SIM_MEMORY");
    assert_contains(lean.log, "the head takes 512 targets at a time");
    assert_near(lean.peak_nbytes, lean.planned_nbytes, 0);
    assert_same_losses(dirs[1], dirs[0], 1e-4);

    const command plan = COMMAND("zero_plan", "--bf16", "--config_name", config, "--json",
                                 "--per_device_train_batch_size", "8", "--gpu_memory",
                                 scratch_format("%zu", nbytes));
    const char *report = run_command(plan, 0).out;
    assert_null(strstr(report, "\"fits\": false"));
    assert_contains(report, scratch_format("%.0f", lean.peak_nbytes));
}

static void a_run_with_dropout_moves_between_gpu_and_cpu(void **state)
{
    (void)state;
    const char *config = scratch_file(
        "config.json", "{\"model_type\": \"gpt2\", \"vocab_size\": 53, \"n_positions\": 24,"
                       " \"n_embd\": 24, \"n_head\": 2, \"n_layer\": 2, \"attn_pdrop\": 0.3}");
    const char *on_cpu = scratch_folder();
    const char *moving = scratch_folder();
    const command c = COMMAND("zero_train", "--config_name", config, "--train_file", full_rows,
                              "--learning_rate", "1e-2", "--lr_scheduler_type", "constant",
                              "--logging_steps", "1", "--resume_from_checkpoint", "auto");
    run_command(WITH(c, "--device", "cpu", "--max_steps", "6", "--output_dir", on_cpu), 0);
    run_command(WITH(c, "--device", "cuda", "--max_steps", "2", "--output_dir", moving), 0);
    run_command(WITH(c, "--device", "cpu", "--max_steps", "4", "--output_dir", moving), 0);
    run_command(WITH(c, "--device", "cuda", "--max_steps", "6", "--output_dir", moving,
                     "--deepspeed", config_with("\"stage\": 2, \"cpu_offload\": true")),
                0);
    assert_same_losses(moving, on_cpu, 2e-5);
}

static void a_background_save_reads_frozen_weights_from_the_gpu(void **state)
{
    (void)state;
    const char *late = scratch_folder();
    const char *direct = scratch_folder();
    const command flags = COMMAND("--nproc", "2", "--bf16", "--freeze", "*.wte.*", "--save_steps",
                                  "1", "--max_steps", "3");
    assert_contains(run_command(concat(training(late), flags), 0).err, "training stood still");
    run_command(WITH(concat(training(direct), flags), "--background_save", "false"), 0);
    for (size_t step = 1; step <= 2; step++)
        assert_same_file(consolidate(scratch_format("%s/global_step%zu", late, step)),
                         consolidate(scratch_format("%s/global_step%zu", direct, step)));
}

static void auto_says_what_it_chose(void **state)
{
    (void)state;
    const command c = COMMAND("--device", "auto");
    assert_contains(run_command(concat(training(scratch_folder()), c), 0).err, "on the GPU (");
    assert_contains(run_with("CZ_SIM_GPUS", "0", concat(training(scratch_folder()), c), 0).err,
                    "using the CPU, since ");
}

static void assert_refused(const char *variable, const char *value, command flags, const char *text)
{
    const char *parent = scratch_folder();
    const outcome result =
        run_with(variable, value, concat(training(scratch_format("%s/out", parent)), flags), 1);
    assert_contains(result.err, text);
    assert_int_equal(count_occurrences(result.err, "error:"), 1);
    assert_string_equal(list_folder(parent), "");
}

static void a_gpu_that_will_not_do_is_explained(void **state)
{
    (void)state;
    assert_refused("CZ_SIM_GPUS", "0", COMMAND("--nproc", "2"), "--device cuda: ");
    assert_refused("CZ_SIM_GPUS", "2", COMMAND("--nproc", "3"),
                   "ranks 0 and 2 would share one GPU");
    assert_refused("CZ_SIM_CAPABILITY", "75", COMMAND("--bf16"), "use --fp16");
    assert_refused("CZ_SIM_MEMORY", "100000", COMMAND("--fp16"), "but 97.7 KiB are free; ");
}

/* The largest unit is an embedding of 16,000 parameters, so a rank's shard has 8,000. */
static void what_nccl_takes_for_the_largest_call_is_not_free(void **state)
{
    (void)state;
    const struct {
        const char *config;
        const char *large_call_nbytes;
        const char *refusal;
    } cases[] = {
        {"{}", "16000", "but 2.0 MiB are free"},
        {"{}", "17000", "but 3.0 MiB are free"},
        {"{communication_data_type: \"fp32\"}", "32000", "but 2.0 MiB are free"},
    };
    const command c = COMMAND("zero_train", "--device", "cuda", "--bf16", "--nproc", "2",
                              "--config_name", model_with_large_head(), "--train_file",
                              made_up_rows(16, false), "--output_dir", scratch_folder());
    for (size_t i = 0; i < CZ_LENGTH(cases); i++) {
        const command with_config =
            WITH(c, "--deepspeed", scratch_file("ds.json", cases[i].config));
        setenv("CZ_SIM_MEMORY", scratch_format("%zu", 3 * CZ_MIB), true);
        const outcome result =
            run_with("CZ_SIM_NCCL_LARGE_CALL", cases[i].large_call_nbytes, with_config, 1);
        unsetenv("CZ_SIM_MEMORY");
        assert_contains(result.err, cases[i].refusal);
    }
}

/* Rank 1's sixth call from the end of the first step. The model has five units, so in stage 2 that
 * is the last reduction. */
static const char *call_in_first_step(command flags)
{
    const command c = WITH(concat(training(scratch_folder()), flags), "--nproc", "3");
    return scratch_format("1:%.0f", measure(WITH(c, "--max_steps", "1")).n_nccl_calls - 5);
}

static void a_failure_on_one_gpu_ends_every_rank(void **state)
{
    (void)state;
    const command plain = COMMAND("--zero_stage", "3");
    const command offloaded =
        COMMAND("--deepspeed", config_with("\"stage\": 2, \"cpu_offload\": true"));
    /* In the last, offload's thread waits for gradients that never come. */
    const struct {
        const char *knob;
        const char *value;
        command flags;
    } faults[] = {
        {"CZ_SIM_FAIL", "1:40", plain},
        {"CZ_SIM_FAIL_NCCL", "1:1", plain}, /* In the warm-up. */
        {"CZ_SIM_FAIL_NCCL", call_in_first_step(plain), plain},
        {"CZ_SIM_FAIL_NCCL", call_in_first_step(offloaded), offloaded},
    };
    for (size_t i = 0; i < CZ_LENGTH(faults); i++) {
        const command c = WITH(concat(training(scratch_folder()), faults[i].flags), "--nproc", "3");
        /* The other ranks then hear nothing from NCCL, and the failed one gets no help from it. */
        setenv("CZ_SIM_ABORT_HANGS", "1", true);
        const outcome result = run_with(faults[i].knob, faults[i].value, c, 1);
        unsetenv("CZ_SIM_ABORT_HANGS");
        assert_int_equal(count_occurrences(result.err, "error:"), 1);
        assert_contains(result.err, "error: rank 1 on ");
        assert_string_equal(result.out, "");
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_plan_is_the_peak_and_steps_allocate_nothing),
        cmocka_unit_test(a_step_makes_few_launches_and_waits_once),
        cmocka_unit_test(adapters_that_share_kernels_train_as_on_the_cpu),
        cmocka_unit_test(the_head_takes_smaller_chunks_on_a_smaller_gpu),
        cmocka_unit_test(a_run_with_dropout_moves_between_gpu_and_cpu),
        cmocka_unit_test(a_background_save_reads_frozen_weights_from_the_gpu),
        cmocka_unit_test(auto_says_what_it_chose),
        cmocka_unit_test(a_gpu_that_will_not_do_is_explained),
        cmocka_unit_test(what_nccl_takes_for_the_largest_call_is_not_free),
        cmocka_unit_test(a_failure_on_one_gpu_ends_every_rank),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
