/* Resuming zero_train: on the same layout, on others, and with other flags. */
#include <math.h>
#include <string.h>

#include "core/folders.h"
#include "tests/e2e/results.h"
#include "tests/support/support.h"

static void a_resumed_run_ends_in_the_same_bits(void **state)
{
    (void)state;
    const char *whole = scratch_folder();
    const char *broken = scratch_folder();
    const command flags =
        COMMAND("--nproc", "2", "--zero_stage", "3", "--bf16", "--freeze", "*.wpe.*",
                "--logging_steps", "3", "--resume_from_checkpoint", "auto");
    run_command(concat(from_scratch(whole), flags), 0);
    const command c = WITH(concat(from_scratch(broken), flags), "--save_steps", "4");
    run_command(c, 0);

    /* As if it had died in step 8, in the middle of an epoch and of a logging interval. */
    assert_ok(cz_remove_tree(cz_system_fs(), in(broken, "global_step8"), &err));
    assert_ok(cz_remove_tree(cz_system_fs(), in(broken, "model.safetensors"), &err));
    write_file(in(broken, "latest"), "global_step4", 12);
    assert_contains(run_command(c, 0).err, "after step 4");
    assert_same_file(consolidate(whole), consolidate(broken));
    assert_same_file(in(whole, "model.safetensors"), in(broken, "model.safetensors"));
    assert_same_losses(whole, broken, 0);

    assert_contains(run_command(c, 0).err, "after step 8");
    assert_same_losses(whole, broken, 0);
    assert_string_equal(
        list_folder(broken),
        "config.json global_step4 global_step8 latest metrics.jsonl "
        "model.safetensors resolved_config.json tokenizer.json tokenizer_config.json training.svg");
    const char *picture = read_file(in(broken, "training.svg"), NULL);
    assert_contains(picture, "step 8 of 8");
    assert_contains(picture, "<circle cx=\"393.0\""); /* The loss of step 3, before the resume. */
}

static void a_run_that_freezes_on_the_way_resumes_in_the_same_bits(void **state)
{
    (void)state;
    const char *whole = scratch_folder();
    const command flags =
        COMMAND("--nproc", "2", "--bf16", "--freeze", "*.h.0.*", "--freeze_at", "2:*.h.1.*",
                "--unfreeze_at", "4:*.h.0.*", "--unfreeze_at", "6:*.h.1.mlp.*", "--freeze_at",
                "99:*.wte.*", "--freeze_at", "98:*.wpe.*");
    const outcome result =
        run_command(WITH(concat(from_scratch(whole), flags), "--save_steps", "1"), 0);
    assert_contains(result.err, "after step 2: froze 12 and unfroze 0 tensors");
    assert_contains(result.err, "of step 98 has no effect");
    assert_contains(result.err, "of step 99 has no effect");
    for (int step = 3; step <= 4; step++) {
        const char *resumed = scratch_folder();
        run_command(WITH(concat(from_scratch(resumed), flags), "--resume_from_checkpoint",
                         scratch_format("%s/global_step%d", whole, step)),
                    0);
        assert_same_file(consolidate(whole), consolidate(resumed));
    }
}

static void changed_data_is_not_resumed_unasked(void **state)
{
    (void)state;
    const char *out = scratch_folder();
    run_command(WITH(from_scratch(out), "--max_steps", "2"), 0);
    const command c = WITH(from_scratch(out), "--resume_from_checkpoint", out, "--seed", "1");
    assert_contains(run_command(c, 1).err, "--ignore_data_skip");
    assert_contains(run_command(WITH(c, "--ignore_data_skip"), 0).out, "steps:             8");
}

static const char *tag_of(const char *dir, int step)
{
    return scratch_format("%s/global_step%d", dir, step);
}

static double logged(const char *dir, int step, const char *key)
{
    cJSON *lines = read_lines(dir, "metrics.jsonl");
    const cJSON *line = lines->child;
    while (line && number_in(line, "step") != step)
        line = line->next;
    const double value = number_in(line, key);
    cJSON_Delete(lines);
    return value;
}

/* An epoch has 6 steps. The scale doubles after each two clean ones, so overflows keep coming. */
static void ten_and_ten_steps_equal_twenty_across_epochs_and_overflows(void **state)
{
    (void)state;
    const char *whole = scratch_folder();
    const char *config = scratch_file(
        "ds.json", "{\"fp16\": {\"enabled\": true, \"initial_scale_power\": 17,"
                   " \"loss_scale_window\": 2, \"hysteresis\": 2}, \"zero_optimization\": "
                   "{\"stage\": 2}}");
    const command flags = COMMAND("--deepspeed", config, "--max_steps", "20", "--warmup_steps", "3",
                                  "--logging_steps", "1");
    run_command(WITH(concat(from_scratch(whole), flags), "--save_steps", "1"), 0);
    assert_true(logged(whole, 20, "skipped_steps") > logged(whole, 10, "skipped_steps"));
    assert_true(logged(whole, 10, "skipped_steps") > 0);

    for (int step = 5; step <= 13; step++) {
        const char *resumed = scratch_folder();
        const outcome result = run_command(WITH(concat(from_scratch(resumed), flags),
                                                "--resume_from_checkpoint", tag_of(whole, step)),
                                           0);
        assert_int_equal(count_occurrences(result.err, "changed:"), 0);
        assert_same_file(consolidate(whole), consolidate(resumed));
        assert_near(logged(resumed, 20, "loss_scale"), logged(whole, 20, "loss_scale"), 0);
        assert_near(logged(resumed, 20, "skipped_steps"), logged(whole, 20, "skipped_steps"), 0);
    }
}

static void a_run_moves_from_layout_to_layout(void **state)
{
    (void)state;
    const command layouts[] = {
        COMMAND("--zero_stage", "3", "--nproc", "4", "--per_device_train_batch_size", "1"),
        COMMAND("--zero_stage", "1", "--nproc", "2", "--per_device_train_batch_size", "2"),
        COMMAND("--zero_stage", "0", "--per_device_train_batch_size", "1",
                "--gradient_accumulation_steps", "4"),
    };
    const command flags =
        COMMAND("--freeze", "*.wpe.*", "--logging_steps", "1", "--save_steps", "2");
    const char *before = scratch_folder();
    const char *whole = before;
    run_command(concat(from_scratch(whole), flags), 0);
    for (int i = 0; i < 3; i++) {
        const char *out = scratch_folder();
        run_command(WITH(concat(concat(from_scratch(out), flags), layouts[i]),
                         "--resume_from_checkpoint", tag_of(before, 2 * i + 2)),
                    0);
        assert_near(logged(out, 8, "loss"), logged(whole, 8, "loss"), 1e-5);
        assert_near(logged(out, 8, "learning_rate"), logged(whole, 8, "learning_rate"), 0);
        before = out;
    }
}

static void another_precision_and_batch_go_on_from_the_same_row(void **state)
{
    (void)state;
    const char *whole = scratch_folder();
    const char *out = scratch_folder();
    const command flags = COMMAND("--logging_steps", "1", "--learning_rate", "0");
    run_command(WITH(concat(from_scratch(whole), flags), "--save_steps", "2"), 0);
    run_command(WITH(concat(from_scratch(out), flags), "--resume_from_checkpoint", tag_of(whole, 2),
                     "--per_device_train_batch_size", "2", "--bf16"),
                0);
    assert_near(logged(out, 3, "epoch"), 10.0 / 21, 1e-5);
    assert_near((logged(out, 3, "loss") + logged(out, 4, "loss")) / 2, logged(whole, 3, "loss"),
                1e-3);
    assert_same_file(consolidate(whole), consolidate(out));
}

static const char *config_with(const char *keys)
{
    return scratch_file("tiny.json",
                        scratch_format("{\"model_type\": \"gpt2\", \"vocab_size\": 257,"
                                       " \"n_positions\": 16, %s}",
                                       keys));
}

static void each_change_is_printed(void **state)
{
    (void)state;
    const char *out = scratch_folder();
    run_command(WITH(from_scratch(out), "--max_steps", "2", "--freeze", "*.wpe.*"), 0);
    const char *config =
        config_with("\"n_embd\": 16, \"n_head\": 2, \"n_layer\": 2, \"attn_pdrop\": 0");
    const command c =
        WITH(from_scratch(out), "--resume_from_checkpoint", out, "--nproc", "2", "--zero_stage",
             "3", "--learning_rate", "0.003", "--freeze", "*.ln_f.*", "--config_name", config);
    const char *said = run_command(c, 0).err;
    assert_contains(said, "changed: the number of ranks, from 1 to 2");
    assert_contains(said, "changed: the number of steps, from 2 to 8");
    assert_contains(said, "changed: the config's zero_optimization.stage, from 2 to 3");
    assert_contains(said, "changed: the config's optimizer.params.lr, from 0.01 to 0.003");
    assert_contains(said, "changed: the model's attn_pdrop, from unset to 0");
    assert_contains(said, "frozen from now on: \"transformer.ln_f.weight\", \"transformer.ln_f.b");
    assert_contains(said, "trained from now on: \"transformer.wpe.weight\"");
    assert_int_equal(count_occurrences(said, "--seed"), 0);
}

static const char *resume_until(const char *out, const char *n_steps, const char *config)
{
    const command c = WITH(from_scratch(out), "--resume_from_checkpoint", out, "--max_steps",
                           n_steps, "--deepspeed", scratch_file("ds.json", config));
    return run_command(c, 0).err;
}

static void the_kind_of_state_stays_until_it_is_changed(void **state)
{
    (void)state;
    const char *out = scratch_folder();
    run_command(WITH(from_scratch(out), "--max_steps", "1", "--optim", "adamw_8bit"), 0);
    assert_int_equal(count_occurrences(resume_until(out, "2", "{}"), "optimizer_state"), 0);
    assert_contains(resume_until(out, "3", "{czero: {optimizer_state: fp32}}"),
                    "changed: the config's czero.optimizer_state, from 8bit to fp32");
    assert_int_equal(count_occurrences(resume_until(out, "4", "{}"), "optimizer_state"), 0);
}

static void another_model_is_refused_by_its_tensors(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"\"n_embd\": 16, \"n_head\": 2, \"n_layer\": 3", "lacks \"transformer.h.2.ln_1.weight\""},
        {"\"n_embd\": 16, \"n_head\": 2, \"n_layer\": 1", "also has \"transformer.h.1."},
        {"\"n_embd\": 32, \"n_head\": 2, \"n_layer\": 2", "and 24 more ([257, 16], not [257, 32])"},
        {"\"n_embd\": 16, \"n_head\": 4, \"n_layer\": 2", "2 attention heads, not 4"},
    };
    const char *out = scratch_folder();
    run_command(WITH(from_scratch(out), "--max_steps", "2"), 0);
    const char *before = list_folder(out);
    const command c = WITH(from_scratch(out), "--resume_from_checkpoint", out);
    for (size_t i = 0; i < CZ_LENGTH(cases); i++)
        assert_contains(run_command(WITH(c, "--config_name", config_with(cases[i][0])), 1).err,
                        cases[i][1]);
    assert_string_equal(list_folder(out), before);
}

static command from_model(const char *model, const char *out)
{
    return COMMAND("zero_train", "--model_name_or_path", model, "--train_file", text_file(),
                   "--output_dir", out, "--max_steps", "4", "--save_steps", "2", "--bf16",
                   "--per_device_train_batch_size", "2", "--freeze", "*.wte.*", "--freeze",
                   "*.h.0.*", "--learning_rate", "1e-2");
}

static const char *new_model(const char *seed)
{
    const char *dir = scratch_folder();
    run_command(WITH(from_scratch(dir), "--seed", seed, "--save_strategy", "no"), 0);
    return dir;
}

static void a_tag_without_frozen_weights_needs_their_model_and_no_other(void **state)
{
    (void)state;
    const char *model = new_model("1");
    const char *other = new_model("2");
    const char *full = scratch_folder();
    const char *slim = scratch_folder();
    const command ranks = COMMAND("--nproc", "3", "--zero_stage", "3");
    run_command(concat(from_model(model, full), ranks), 0);
    run_command(WITH(concat(from_model(model, slim), ranks), "--exclude_frozen_parameters"), 0);
    assert_int_equal(count_occurrences(list_folder(tag_of(slim, 4)), "frozen-"), 0);

    const char *path = in(scratch_folder(), "model.safetensors");
    const command export = COMMAND("zero_to_fp32", slim, path, "--no_sync");
    assert_contains(run_command(export, 1).err, "--base");
    assert_contains(run_command(WITH(export, "--base", other), 1).err,
                    "has other values in \"transformer.wte.weight\"");
    assert_contains(run_command(WITH(export, "--base", other, "--allow_mismatch"), 0).err,
                    "has other values in");
    run_command(WITH(export, "--base", model), 0);
    run_command(COMMAND("zero_ckpt", "diff", path, full), 0);

    const char *resumed = scratch_folder();
    const command resume = COMMAND("--resume_from_checkpoint", tag_of(slim, 2));
    assert_contains(run_command(concat(from_model(other, resumed), resume), 1).err,
                    "this model has other values in \"transformer.wte.weight\"");
    run_command(concat(from_model(model, scratch_folder()), resume), 0);
    run_command(concat(concat(from_model(model, resumed), resume), ranks), 0);
    assert_same_file(consolidate(resumed), consolidate(full));
}

static void the_only_copy_of_frozen_weights_is_not_pruned_away(void **state)
{
    (void)state;
    const char *out = scratch_folder();
    const char *model = new_model("1");
    run_command(from_model(model, out), 0);
    const command c =
        WITH(from_model(model, out), "--resume_from_checkpoint", "auto", "--max_steps", "6",
             "--save_total_limit", "1", "--exclude_frozen_parameters");
    assert_contains(run_command(c, 0).err, "--exclude_frozen_parameters has no effect");
    assert_contains(list_folder(tag_of(out, 6)), "frozen-");
    consolidate(out);
}

static void weights_that_trained_before_they_froze_are_never_left_out(void **state)
{
    (void)state;
    const char *model = new_model("1");
    const char *out = scratch_folder();
    const command slim = COMMAND("--exclude_frozen_parameters", "--save_steps", "1");
    const command changing = WITH(slim, "--freeze_at", "1:*.ln_f.*");
    run_command(concat(from_model(model, out), changing), 0);
    assert_int_equal(count_occurrences(list_folder(tag_of(out, 1)), "frozen-"), 0);
    consolidate(tag_of(out, 2));
    for (int step = 1; step <= 2; step++) {
        const char *resumed = scratch_folder();
        run_command(WITH(concat(from_model(model, resumed), changing), "--resume_from_checkpoint",
                         tag_of(out, step)),
                    0);
        assert_same_file(consolidate(resumed), consolidate(out));
    }
}

static double last_logged(const char *dir, const char *key)
{
    cJSON *lines = read_lines(dir, "metrics.jsonl");
    const double value = number_in(cJSON_GetArrayItem(lines, cJSON_GetArraySize(lines) - 1), key);
    cJSON_Delete(lines);
    return value;
}

/* Two epochs of 21 rows, in 6 steps each. */
static command two_epochs(const char *out)
{
    return WITH(from_scratch(out), "--max_steps", "-1", "--num_train_epochs", "2", "--warmup_steps",
                "4", "--logging_steps", "1", "--save_steps", "1");
}

/* Each step must have the rate that its first row had in the `whole` run. */
static void assert_follows_schedule(const char *out, const char *whole, double first_epoch)
{
    cJSON *lines = read_lines(out, "metrics.jsonl");
    long row = lround(first_epoch * 21);
    for (const cJSON *line = lines->child; line; line = line->next) {
        const int step = (int)(row / 21 * 6 + row % 21 / 4 + 1);
        assert_near(number_in(line, "learning_rate"), logged(whole, step, "learning_rate"), 0);
        row = lround(number_in(line, "epoch") * 21);
    }
    assert_int_equal(row, 42);
    cJSON_Delete(lines);
}

static void any_batch_ends_with_the_same_epoch_on_the_same_schedule(void **state)
{
    (void)state;
    static const char *const batches[] = {"1", "3", "8", "30"};
    const char *whole = scratch_folder();
    run_command(two_epochs(whole), 0);
    for (size_t i = 0; i < CZ_LENGTH(batches); i++) {
        const char *first = scratch_folder();
        const char *second = scratch_folder();
        run_command(WITH(two_epochs(first), "--resume_from_checkpoint", tag_of(whole, 2),
                         "--per_device_train_batch_size", batches[i]),
                    0);
        assert_follows_schedule(first, whole, 8.0 / 21);
        run_command(WITH(two_epochs(second), "--resume_from_checkpoint", tag_of(first, 3),
                         "--nproc", "2", "--per_device_train_batch_size", "1"),
                    0);
        assert_follows_schedule(second, whole, logged(first, 3, "epoch"));
    }

    const char *out = scratch_folder();
    run_command(WITH(two_epochs(out), "--resume_from_checkpoint", tag_of(whole, 2),
                     "--per_device_train_batch_size", "7", "--logging_strategy", "epoch"),
                0);
    assert_near(logged(out, 4, "epoch"), 1, 0);
    assert_near(logged(out, 7, "epoch"), 2, 0);
}

static void other_data_gets_the_share_of_the_run_that_is_left(void **state)
{
    (void)state;
    const char *whole = scratch_folder();
    const char *out = scratch_folder();
    run_command(WITH(two_epochs(whole), "--warmup_steps", "0"), 0);
    run_command(WITH(two_epochs(out), "--warmup_steps", "0", "--resume_from_checkpoint",
                     tag_of(whole, 6), "--max_train_samples", "8", "--ignore_data_skip"),
                0);
    assert_near(logged(out, 7, "learning_rate"), logged(whole, 7, "learning_rate"), 0);
    assert_near(last_logged(out, "step"), 8, 0);
    assert_near(last_logged(out, "epoch"), 2, 0);
}

static void a_finished_run_refuses_what_it_has_no_step_for(void **state)
{
    (void)state;
    const char *out = scratch_folder();
    const command c = WITH(two_epochs(out), "--resume_from_checkpoint", "auto");
    const command requests[] = {
        COMMAND("--learning_rate", "1e-4"),
        COMMAND("--lr_scheduler_type", "constant"),
        COMMAND("--max_train_samples", "8", "--ignore_data_skip"),
        COMMAND("--max_seq_length", "4", "--ignore_data_skip"),
        COMMAND("--num_train_epochs", "1"),
        COMMAND("--freeze", "*.wpe.*"),
    };
    run_command(c, 0);
    const char *before = list_folder(out);
    for (size_t i = 0; i < CZ_LENGTH(requests); i++)
        assert_contains(run_command(concat(c, requests[i]), 1).err, "no step is left to take with");
    run_command(WITH(c, "--nproc", "2"), 0);
    assert_string_equal(list_folder(out), before);
    run_command(WITH(c, "--learning_rate", "1e-4", "--num_train_epochs", "3"), 0);
    assert_near(last_logged(out, "epoch"), 3, 0);
}

static void another_base_is_refused_but_not_the_runs_own_output(void **state)
{
    (void)state;
    const char *model = new_model("1");
    const char *other = new_model("2");
    const char *out = scratch_folder();
    const command full = COMMAND("zero_train", "--train_file", text_file(), "--max_steps", "4",
                                 "--save_steps", "2", "--model_name_or_path");
    run_command(WITH(full, model, "--output_dir", out), 0);
    const char *exported = in(scratch_folder(), "model");
    run_command(COMMAND("zero_to_fp32", tag_of(out, 2), exported, "--dtype", "fp16"), 0);

    const char *const bases[] = {other, model, copy_of(model), out, exported, tag_of(out, 2)};
    for (size_t i = 0; i < CZ_LENGTH(bases); i++) {
        const command resume = WITH(full, bases[i], "--resume_from_checkpoint", tag_of(out, 2),
                                    "--output_dir", scratch_folder());
        const outcome result = run_command(resume, bases[i] == other);
        assert_int_equal(count_occurrences(result.err, "did not begin with"), bases[i] == other);
    }

    const command lora = COMMAND("--lora_r", "2", "--resume_from_checkpoint", "auto",
                                 "--output_dir", scratch_folder());
    run_command(concat(WITH(full, model), lora), 0);
    assert_contains(run_command(concat(WITH(full, other, "--max_steps", "6"), lora), 1).err,
                    "did not begin with");
}

static void a_tensor_unfreezes_at_its_row_with_any_batch(void **state)
{
    (void)state;
    const char *whole = scratch_folder();
    const command flags = COMMAND("--freeze", "*.wte.*", "--unfreeze_at", "9:*.wte.*");
    run_command(concat(two_epochs(whole), flags), 0);
    const command c = WITH(concat(two_epochs(scratch_folder()), flags), "--resume_from_checkpoint",
                           tag_of(whole, 6), "--per_device_train_batch_size", "12");
    assert_contains(run_command(c, 0).err, "after step 7: froze 0 and unfroze 1");
}

static void an_extension_that_ruins_or_skips_its_steps_costs_nothing(void **state)
{
    (void)state;
    const char *out = scratch_folder();
    run_command(from_scratch(out), 0);
    const char *before = copy_of(out);
    const char *config =
        scratch_file("ds.json", "{\"fp16\": {\"enabled\": true, \"initial_scale_power\": 32}}");
    const command c = WITH(from_scratch(out), "--resume_from_checkpoint", tag_of(out, 8),
                           "--max_steps", "9", "--save_total_limit", "1");
    assert_contains(run_command(WITH(c, "--deepspeed", config), 1).err, "nothing was learnt");
    assert_contains(run_command(WITH(c, "--learning_rate", "1e30"), 1).err, "after the update");
    assert_contains(list_folder(out), "config.json global_step8 latest");
    const command narrow =
        WITH(c, "--learning_rate", "1e6", "--save_dtype", "fp16", "--save_strategy", "no");
    assert_contains(run_command(narrow, 1).err, "too large for fp16");
    assert_same_file(in(out, "model.safetensors"), in(before, "model.safetensors"));
}

static void a_resume_keeps_the_users_files(void **state)
{
    (void)state;
    const char *out = scratch_folder();
    const command c = WITH(from_scratch(out), "--resume_from_checkpoint", "auto");
    run_command(c, 0);
    write_file(in(out, "generation_config.json"), "{}", 2);
    run_command(WITH(c, "--save_dtype", "bf16"), 0);
    assert_string_equal(read_file(in(out, "generation_config.json"), NULL), "{}");

    const char *edited = scratch_format("%s ", read_file(in(out, "config.json"), NULL));
    write_file(in(out, "config.json"), edited, strlen(edited));
    assert_contains(run_command(c, 1).err, "config.json, which is not known as the work of");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_resumed_run_ends_in_the_same_bits),
        cmocka_unit_test(a_run_that_freezes_on_the_way_resumes_in_the_same_bits),
        cmocka_unit_test(changed_data_is_not_resumed_unasked),
        cmocka_unit_test(ten_and_ten_steps_equal_twenty_across_epochs_and_overflows),
        cmocka_unit_test(a_run_moves_from_layout_to_layout),
        cmocka_unit_test(another_precision_and_batch_go_on_from_the_same_row),
        cmocka_unit_test(each_change_is_printed),
        cmocka_unit_test(the_kind_of_state_stays_until_it_is_changed),
        cmocka_unit_test(another_model_is_refused_by_its_tensors),
        cmocka_unit_test(a_tag_without_frozen_weights_needs_their_model_and_no_other),
        cmocka_unit_test(the_only_copy_of_frozen_weights_is_not_pruned_away),
        cmocka_unit_test(weights_that_trained_before_they_froze_are_never_left_out),
        cmocka_unit_test(any_batch_ends_with_the_same_epoch_on_the_same_schedule),
        cmocka_unit_test(other_data_gets_the_share_of_the_run_that_is_left),
        cmocka_unit_test(a_finished_run_refuses_what_it_has_no_step_for),
        cmocka_unit_test(another_base_is_refused_but_not_the_runs_own_output),
        cmocka_unit_test(a_tensor_unfreezes_at_its_row_with_any_batch),
        cmocka_unit_test(an_extension_that_ruins_or_skips_its_steps_costs_nothing),
        cmocka_unit_test(a_resume_keeps_the_users_files),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
