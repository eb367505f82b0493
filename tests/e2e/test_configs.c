/* What a config asks for must reach the weights that zero_train writes. */
#include <stdio.h>
#include <string.h>

#include "tests/e2e/results.h"
#include "tests/tools/fixtures.h"

#define CASE_DIR REFERENCE_DIR "/gpt2-plain"

static command train(const char *out)
{
    static const char model[] = CASE_DIR "/model";
    static const char rows[] = CASE_DIR "/train.jsonl";
    return COMMAND("zero_train", "--model_name_or_path", model, "--train_file", rows,
                   "--output_dir", out, "--max_steps", "4", "--device", "cpu");
}

static void assert_same_models(const char *dir, const char *other_dir)
{
    assert_same_file(in(dir, "model.safetensors"), in(other_dir, "model.safetensors"));
}

static void the_resolved_config_repeats_the_run(void **state)
{
    (void)state;
    const char *first = scratch_folder();
    const char *second = scratch_folder();
    run_command(WITH(train(first), "--weight_decay", "0.3", "--learning_rate", "1e-2", "--bf16"),
                0);
    run_command(WITH(train(second), "--deepspeed", in(first, "resolved_config.json")), 0);
    assert_same_models(first, second);
}

static const char *one_cycle(const char *betas, const char *params)
{
    return scratch_file(
        "ds.json",
        scratch_format(
            "{optimizer: {params: {betas: %s}}, czero: {decay_biases_and_norms: false}, "
            "scheduler: {type: OneCycle, params: {cycle_first_step_size: 2, cycle_min_lr: 0, %s}}}",
            betas, params));
}

static void one_cycle_replaces_the_betas(void **state)
{
    (void)state;
    const char *moved = scratch_folder();
    const char *fixed = scratch_folder();
    const char *config =
        one_cycle("[0.9, 0.999]", "cycle_max_lr: 0.01, cycle_min_mom: 0.5, cycle_max_mom: 0.5");
    run_command(WITH(train(moved), "--deepspeed", config), 0);
    config = one_cycle("[0.5, 0.99]", "cycle_max_lr: 0.01, cycle_momentum: false");
    run_command(WITH(train(fixed), "--deepspeed", config), 0);
    assert_same_models(moved, fixed);
}

/* The second group holds the biases and norm weights, and a rate of 0 is as good as freezing. */
static void each_group_has_its_own_rate(void **state)
{
    (void)state;
    const char *listed = scratch_folder();
    const char *frozen = scratch_folder();
    const char *config = one_cycle("auto", "cycle_max_lr: [0.01, 0]");
    run_command(WITH(train(listed), "--max_grad_norm", "0", "--deepspeed", config), 0);
    config = one_cycle("auto", "cycle_max_lr: 0.01");
    run_command(WITH(train(frozen), "--max_grad_norm", "0", "--deepspeed", config, "--freeze",
                     "*.bias", "--freeze", "*.ln_*"),
                0);
    assert_same_models(listed, frozen);

    config = one_cycle("auto", "cycle_max_lr: [1, 2, 3]");
    assert_contains(run_command(WITH(train(scratch_folder()), "--deepspeed", config), 1).err,
                    "in 2 groups");
}

static void the_models_config_may_name_its_weights(void **state)
{
    (void)state;
    const char *model = copy_of(CASE_DIR "/model");
    const char *members = strchr(read_file(in(model, "config.json"), NULL), '{') + 1;
    const char *config =
        scratch_format("{\"transformers_weights\": \"ema.safetensors\",%s", members);
    write_file(in(model, "config.json"), config, strlen(config));
    const char *named = scratch_folder();
    const command c = WITH(train(named), "--model_name_or_path", model);
    assert_contains(run_command(c, 1).err, "ema.safetensors");

    assert_int_equal(rename(in(model, "model.safetensors"), in(model, "ema.safetensors")), 0);
    write_file(in(model, "model.safetensors"), "other", strlen("other"));
    run_command(c, 0);
    const char *plain = scratch_folder();
    run_command(train(plain), 0);
    assert_same_models(named, plain);
    assert_null(strstr(read_file(in(named, "config.json"), NULL), "transformers_weights"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_resolved_config_repeats_the_run),
        cmocka_unit_test(one_cycle_replaces_the_betas),
        cmocka_unit_test(each_group_has_its_own_rate),
        cmocka_unit_test(the_models_config_may_name_its_weights),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
