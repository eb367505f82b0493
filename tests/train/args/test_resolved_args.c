#include "tests/tools/cli/words.h"
#include "tests/train/args/heard.h"
#include "tools/cli/flags.h"
#include "train/args/flags.h"
#include "train/args/resolved_args.h"

#define N_RANKS 2
#define AUTO_ADAM "optimizer: {type: AdamW, params: {lr: auto, betas: auto, weight_decay: auto}},"
#define RANGE_TEST "{scheduler: {type: LRRangeTest, params: {lr_range_test_min_lr: 0.1}}}"
#define AUTO_WARMUP "warmup_min_lr: auto, warmup_max_lr: auto, warmup_num_steps: auto,"

static cz_train_options options;
static const char *warnings;

/* `config` is the text of the file, or NULL for none. */
static cz_status start(const char *config, const char *flags, cz_resolved_args *out, cz_error *err)
{
    const words w = split_words(scratch_format("--config_name m --train_file t.txt %s", flags));
    cz_args args;
    options = cz_train_options_default();
    CZ_TRY(cz_args_parse(&cz_train_command, w.argc, w.argv, &options, &args, err));
    if (config)
        options.deepspeed = scratch_file("ds.json", config);
    CZ_TRY(cz_train_options_settle(&options, err));
    const cz_log log = log_into(&warnings);
    return cz_resolve_args(&options, N_RANKS, &log, out, err);
}

/* Resolves the arguments, checks that the config suits the engine, and then frees the config. */
static cz_status make(const char *config, const char *flags, size_t n_rows, cz_resolved_args *out,
                      cz_error *err)
{
    CZ_TRY(start(config, flags, out, err));
    const cz_log log = {.context = &warnings, .message = hear};
    cz_status status = cz_resolve_length(out, n_rows, &log, err);
    if (status == CZ_OK)
        status = cz_config_resolve(out->config, N_RANKS, &out->settings, err);
    cz_config_destroy(out->config);
    out->config = NULL;
    return status;
}

static cz_resolved_args resolved_of(const char *config, const char *flags, size_t n_rows)
{
    cz_resolved_args resolved;
    assert_ok(make(config, flags, n_rows, &resolved, &err));
    return resolved;
}

static cz_settings settings_of(const char *config, const char *flags)
{
    return resolved_of(config, flags, 160).settings;
}

static void without_a_file_the_defaults_are_the_trainers(void **state)
{
    (void)state;
    const cz_resolved_args r = resolved_of(NULL, "", 33);
    const cz_settings *s = &r.settings;
    assert_true(s->stage == 2 && s->weight_dtype == CZ_FP32 && !r.decay_all);
    assert_true(s->micro_batch_rows == 8 && s->accumulation_steps == 1 && r.step_rows == 16);
    assert_true(s->beta1 == 0.9 && s->beta2 == 0.999 && s->eps == 1e-8 && s->weight_decay == 0);
    assert_true(s->max_grad_norm == 1 && s->schedule.peak_rate == 5e-5);
    assert_true(s->schedule.type == CZ_SCHEDULE_LINEAR && s->schedule.total_steps == 9);
    assert_true(r.steps_per_epoch == 3 && r.total_steps == 9);
    assert_true(r.log_interval == 500 && r.save_interval == 500 && r.eval_interval == 0);
    assert_string_equal(warnings, "");
}

static void the_shipped_configs_leave_it_to_the_flags(void **state)
{
    (void)state;
    static const char *const names[] = {"stage1", "stage2", "stage3", "offload"};
    static const int stages[] = {1, 2, 3, 2};
    for (size_t i = 0; i < CZ_LENGTH(names); i++) {
        const cz_settings s = settings_of(
            read_file(scratch_format("%s/configs/%s.json", TEST_SOURCE_DIR, names[i]), NULL),
            "--fp16 --per_device_train_batch_size 3 --gradient_accumulation_steps 5 "
            "--max_grad_norm 0 --adam_beta2 0.95 --adam_epsilon 1e-5 --weight_decay 0.1");
        assert_true(s.stage == stages[i] && s.offload_optimizer == (i == 3));
        assert_true(s.weight_dtype == CZ_FP16 && s.accumulation_dtype == CZ_FP32 &&
                    s.max_grad_norm == 0);
        assert_true(s.micro_batch_rows == 3 && s.accumulation_steps == 5);
        assert_true(s.beta1 == 0.9 && s.beta2 == 0.95 && s.eps == 1e-5 && s.weight_decay == 0.1);
        assert_string_equal(warnings, "");
    }
}

/* The rates are those that transformers' and DeepSpeed's own schedulers gave in PyTorch. */
static void learning_rates_are_those_of_pytorch_runs(void **state)
{
    (void)state;
    static const struct {
        const char *config;
        const char *flags;
        double rates[5];
    } cases[] = {
        {"{}", "--max_steps 8 --warmup_steps 2", {0, .0025, .005, .0041666666667, .0033333333333}},
        {"{}", "--max_steps 8 --lr_scheduler_type constant", {.005, .005, .005, .005, .005}},
        {"{}",
         "--max_steps 8 --lr_scheduler_type cosine --warmup_ratio 0.2",
         {0, .0025, .005, .0046650635095, .00375}},
        {"{" AUTO_ADAM "scheduler: {type: WarmupLR, params: {" AUTO_WARMUP "}}}",
         "--max_steps 8 --warmup_steps 3",
         {0, 0, .0031546487679, .005, .005}},
        {"{" AUTO_ADAM "scheduler: {type: WarmupDecayLR, params: {" AUTO_WARMUP
         "total_num_steps: auto, warmup_type: linear}}}",
         "--num_train_epochs 3 --warmup_steps 2",
         {0, 0, .0025, .005, .0042857142857}},
        {"{scheduler: {type: WarmupCosineLR, params: {total_num_steps: auto, warmup_num_steps: 2, "
         "warmup_min_ratio: 0.1}}}",
         "--max_steps 8",
         {0, .0005, .005, .0046650970031, .003750125}},
    };
    for (size_t i = 0; i < CZ_LENGTH(cases); i++) {
        const char *flags = scratch_format("--learning_rate 5e-3 --per_device_train_batch_size 2 "
                                           "--gradient_accumulation_steps 3 %s",
                                           cases[i].flags);
        const cz_resolved_args resolved = resolved_of(cases[i].config, flags, 25);
        for (size_t n = 0; n < CZ_LENGTH(cases[i].rates); n++)
            assert_near(cz_schedule_rate(&resolved.settings.schedule, 0, n), cases[i].rates[n],
                        1e-13);
        assert_int_equal(resolved.decay_all, strstr(cases[i].config, "optimizer") != NULL);
        assert_string_equal(warnings, "");
    }
}

static void a_contradiction_shows_before_the_data_is_read(void **state)
{
    (void)state;
    static const char *const cases[][3] = {
        {"{optimizer: {params: {lr: 1e-4}}}", "--learning_rate 2e-4", "lr is 0.0001"},
        {"{scheduler: {type: WarmupLR, params: {warmup_max_lr: 1}}}", "--learning_rate 2",
         "max_lr"},
        {"{optimizer: {params: {betas: [0.8, 0.9]}}}", "--adam_beta2 0.95", "it [0.8, 0.95]"},
        {"{bf16: {enabled: false}}", "--bf16", "bf16.enabled is false"},
        {"{fp16: {enabled: true}}", "--bf16", "fp16.enabled is true"},
        {"{zero_optimization: {stage: 3}}", "--zero_stage 1", "stage is 3"},
        {"{czero: {optimizer_state: fp32}}", "--optim adamw_8bit", "it \"8bit\""},
        {"{czero: {optimizer_state: '8bit'}}", "--optim adamw_torch", "it \"fp32\""},
        {"{scheduler: {type: cosine}}", "--lr_scheduler_type linear", "\"cosine\""},
        {"{scheduler: {params: {total_num_steps: 9}}}", "--max_steps 8", "steps is 9"},
        {"{scheduler: {params: {warmup_num_steps: 9}}}", "--warmup_steps 8", "steps is 9"},
        {"{dataloader_drop_last: true}", "--dataloader_drop_last false", "last is true"},
        {"{train_batch_size: 12}", "--per_device_train_batch_size 4", "size is 12"},
        {"{train_batch_size: 12}", "--gradient_accumulation_steps 4", "size is 12"},
    };
    for (size_t i = 0; i < CZ_LENGTH(cases); i++) {
        cz_resolved_args resolved;
        assert_fails(start(cases[i][0], cases[i][1], &resolved, &err), CZ_ERR_CONFIG, cases[i][2],
                     "ds.json, line 1", split_words(cases[i][1]).argv[1]);
        assert_null(resolved.config);
    }
}

static void optim_chooses_the_state(void **state)
{
    (void)state;
    static const char *const names[] = {"adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit",
                                        "adamw_torch_8bit"};
    for (size_t i = 0; i < CZ_LENGTH(names); i++) {
        assert_true(settings_of("{}", scratch_format("--optim %s", names[i])).has_8bit_state);
        assert_string_equal(warnings, "");
    }
    assert_true(settings_of(NULL, "--optim adamw_torch_4bit").has_8bit_state);
    assert_contains(warnings, "gets czero's 8-bit state");
    assert_false(settings_of(NULL, "--optim paged_adamw_32bit").has_8bit_state);
    assert_false(settings_of("{czero: {optimizer_state: auto}}", "").has_8bit_state);
    assert_true(settings_of("{czero: {optimizer_state: '8bit'}}", "").has_8bit_state);
}

static void a_default_never_contradicts(void **state)
{
    (void)state;
    const char *literals = "{optimizer: {params: {lr: 0.25, betas: [0.8, 0.9]}}, "
                           "scheduler: {type: WarmupLR, params: {" AUTO_WARMUP "}}, "
                           "fp16: {enabled: true}, gradient_clipping: 3}";
    const cz_settings s = settings_of(literals, "--adam_beta2 0.9");
    assert_true(s.schedule.peak_rate == 0.25 && s.beta1 == 0.8 && s.max_grad_norm == 3);
    assert_true(s.weight_dtype == CZ_FP16 && s.stage == 0 && s.schedule.warmup_steps == 1);
    assert_string_equal(warnings, "");
}

static void a_literal_total_decides_the_other_batch_sizes(void **state)
{
    (void)state;
    static const struct {
        const char *keys;
        const char *flags;
        size_t micro_batch_rows;
    } cases[] = {
        {"", "", 18},
        {"", "--per_device_train_batch_size 3", 3},
        {"", "--gradient_accumulation_steps 2", 9},
        {"train_micro_batch_size_per_gpu: 2", "", 2},
        {"train_micro_batch_size_per_gpu: 9, gradient_accumulation_steps: auto", "", 9},
        {"train_micro_batch_size_per_gpu: auto, gradient_accumulation_steps: 18", "", 1},
        {"train_micro_batch_size_per_gpu: auto, gradient_accumulation_steps: auto", "", 6},
    };
    for (size_t i = 0; i < CZ_LENGTH(cases); i++) {
        const char *config = scratch_format("{train_batch_size: 36, %s}", cases[i].keys);
        const cz_resolved_args resolved = resolved_of(config, cases[i].flags, 99);
        assert_int_equal(resolved.settings.micro_batch_rows, cases[i].micro_batch_rows);
        assert_int_equal(resolved.step_rows, 36);
    }
}

static void only_a_given_flag_fills_an_omitted_key(void **state)
{
    (void)state;
    const char *config = "{optimizer: {type: Adam}, scheduler: {type: WarmupLR}}";
    const cz_schedule own = settings_of(config, "").schedule;
    assert_true(own.peak_rate == 1e-3 && own.warmup_steps == 1000);
    assert_contains(warnings, "the warmup of 1,000 steps outlasts the run's 30");

    const cz_settings s =
        settings_of(config, "--learning_rate 0.5 --warmup_steps 0.25 --bf16 --zero_stage 3");
    assert_true(s.schedule.peak_rate == 0.5 && s.schedule.warmup_steps == 8);
    assert_true(s.weight_dtype == CZ_BF16 && s.stage == 3);
}

static void split_batches_divides_the_batch_among_the_ranks(void **state)
{
    (void)state;
    const char *file = scratch_file("accelerator.json", "{\"split_batches\": true}");
    assert_int_equal(resolved_of(NULL, "--split_batches", 99).step_rows, 8);
    assert_int_equal(resolved_of(NULL, "--accelerator_config {split_batches:true}", 99).step_rows,
                     8);
    assert_int_equal(
        resolved_of(NULL, scratch_format("--accelerator_config %s", file), 99).step_rows, 8);
    const char *usual = "--accelerator_config {split_batches:false,non_blocking:true}";
    assert_int_equal(resolved_of(NULL, usual, 99).step_rows, 16);
    cz_resolved_args r;
    assert_fails(start(NULL, "--split_batches --per_device_train_batch_size 3", &r, &err),
                 CZ_ERR_CONFIG, "a batch of 3 among 2 ranks");
}

static size_t epoch_rows_of(const char *config, const char *flags, size_t n_rows)
{
    cz_resolved_args resolved;
    assert_ok(start(config, flags, &resolved, &err));
    assert_ok(cz_resolve_length(&resolved, n_rows, NULL, &err));
    const size_t epoch_rows = resolved.epoch_rows;
    cz_resolved_args_clear(&resolved);
    return epoch_rows;
}

static void the_config_may_drop_the_last_rows(void **state)
{
    (void)state;
    assert_int_equal(epoch_rows_of("{dataloader_drop_last: true}", "", 33), 32);
    assert_int_equal(epoch_rows_of("{dataloader_drop_last: auto}", "", 33), 33);
    assert_int_equal(epoch_rows_of("{}", "--dataloader_drop_last", 33), 32);
}

static void some_flags_may_only_ask_for_what_the_run_does(void **state)
{
    (void)state;
    settings_of(NULL,
                "--average_tokens_across_devices --validation_file v --bf16 --bf16_full_eval");
    settings_of("{fp16: {enabled: true}}", "--validation_file v --fp16_full_eval");
    cz_resolved_args r;
    assert_fails(start(NULL, "--average_tokens_across_devices false", &r, &err), CZ_ERR_CONFIG,
                 "all 2 ranks");
    assert_fails(start(NULL, "--validation_file v --bf16_full_eval", &r, &err), CZ_ERR_CONFIG,
                 "evaluates in fp32");
    assert_fails(start(NULL, "--validation_file v --bf16 --fp16_full_eval", &r, &err),
                 CZ_ERR_CONFIG, "run with --fp16");
}

static void what_has_no_effect_gets_a_warning(void **state)
{
    (void)state;
    static const char *const cases[][3] = {
        {RANGE_TEST, "--warmup_steps 1", "steps has no effect"},
        {"{scheduler: {type: WarmupLR}}", "--lr_scheduler_kwargs {}", "kwargs has no effect"},
        {"{scheduler: {type: WarmupLR}}", "--lr_scheduler_type cosine", "type has no effect"},
        {"{scheduler: {params: {total_num_steps: 99}}}", "", "but the run has 30 steps"},
        {"{a: 1, b: 2}", "", "unknown key \"b\""},
        {NULL, "--lr_scheduler_type constant --warmup_ratio 0.1", "ignores the warmup"},
        {NULL, "--warmup_steps 2 --warmup_ratio 0.1", "--warmup_ratio has no effect"},
        {NULL, "--max_steps 2 --num_train_epochs 1", "--num_train_epochs has no effect"},
        {NULL, "--save_steps 2 --save_strategy no", "--save_steps has no effect"},
        {NULL, "--eval_steps 2", "--eval_steps has no effect"},
        {NULL, "--do_train --validation_file v", "--validation_file is not used"},
    };
    for (size_t i = 0; i < CZ_LENGTH(cases); i++) {
        settings_of(cases[i][0], cases[i][1]);
        assert_contains(warnings, cases[i][2]);
    }
}

static void a_train_file_is_used_by_an_evaluation_of_its_split(void **state)
{
    (void)state;
    settings_of(NULL, "--do_eval --validation_file v");
    assert_contains(warnings, "--train_file is not used");
    settings_of(NULL, "--do_eval --validation_split_percentage 5");
    assert_null(strstr(warnings, "--train_file is not used"));
}

/* For each step, x if the thing is due. */
static const char *steps_due(const cz_resolved_args *resolved,
                             bool (*is_due)(const cz_resolved_args *, size_t))
{
    char *marks = scratch_alloc(resolved->total_steps + 1, 1);
    for (size_t step = 1; step <= resolved->total_steps; step++)
        marks[step - 1] = is_due(resolved, step) ? 'x' : '.';
    return marks;
}

static void intervals_come_from_steps_shares_and_epochs(void **state)
{
    (void)state;
    cz_resolved_args r =
        resolved_of(NULL,
                    "--num_train_epochs 2.1 --logging_steps 0.3 --logging_first_step "
                    "--save_strategy epoch --validation_file v --eval_strategy steps",
                    64);
    assert_true(r.steps_per_epoch == 4 && r.total_steps == 9);
    assert_string_equal(steps_due(&r, cz_logs_at), "x.x..x..x");
    assert_string_equal(steps_due(&r, cz_saves_at), "...x...xx");
    assert_string_equal(steps_due(&r, cz_evaluates_at), "..x..x..x");

    r = resolved_of(NULL, "--max_steps 5 --logging_steps 2 --save_strategy no", 1);
    assert_true(r.steps_per_epoch == 1 && r.total_steps == 5);
    assert_string_equal(steps_due(&r, cz_logs_at), ".x.xx");
    assert_string_equal(steps_due(&r, cz_saves_at), ".....");
    assert_string_equal(steps_due(&r, cz_evaluates_at), ".....");

    assert_int_equal(resolved_of(NULL, "--do_eval --validation_file v", 0).total_steps, 0);
}

static void a_run_must_be_possible(void **state)
{
    (void)state;
    cz_resolved_args r;
    assert_fails(make(NULL, "", 0, &r, &err), CZ_ERR_CONFIG, "t.txt gives no row");
    assert_fails(make(NULL, "--num_train_epochs 1e300", 9, &r, &err), CZ_ERR_CONFIG, "limit");
    assert_fails(make(NULL, "--gradient_accumulation_steps 1e9", 9, &r, &err), CZ_ERR_CONFIG,
                 "limit");
    assert_fails(make("{scheduler: {params: {total_num_steps: 9}}}", "", 160, &r, &err),
                 CZ_ERR_CONFIG, "past its schedule");
    assert_fails(make(RANGE_TEST, "--learning_rate 1", 9, &r, &err), CZ_ERR_CONFIG,
                 "--learning_rate is 1, but");
    assert_fails(make(NULL, "--adam_epsilon 0", 9, &r, &err), CZ_ERR_CONFIG, "--adam_epsilon");
    assert_fails(
        make("{scheduler: {params: {total_num_steps: 9}}}", "--num_train_epochs 1", 16, &r, &err),
        CZ_ERR_CONFIG, "--num_train_epochs makes it 1");
}

static void keywords_shape_the_trainers_schedules(void **state)
{
    (void)state;
    const char *flags =
        "--lr_scheduler_type cosine_with_min_lr --learning_rate 0.5 --lr_scheduler_kwargs %s";
    const cz_schedule schedule =
        settings_of(NULL, scratch_format(flags, "{\"min_lr\":0.125,\"num_cycles\":2}")).schedule;
    assert_true(schedule.end_ratio == 0.25 && schedule.n_cycles == 2);

    static const char *const faults[][2] = {
        {"{}", "--lr_scheduler_kwargs"},
        {"[1]", "JSON object"},
        {"{min_lrr:0}", "did you mean scheduler.params.min_lr?"},
        {"{min_lr:-1}", "--lr_scheduler_kwargs: scheduler.params.min_lr is -1"},
        {"{min_lr:0,power:2}", "does not take it"},
    };
    cz_resolved_args r;
    for (size_t i = 0; i < CZ_LENGTH(faults); i++)
        assert_fails(start(NULL, scratch_format(flags, faults[i][0]), &r, &err), CZ_ERR_CONFIG,
                     faults[i][1]);
}

static void the_resolved_config_resolves_to_the_same_arguments(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {NULL, "--weight_decay 0.1 --bf16 --warmup_ratio 0.1"},
        {NULL, "--lr_scheduler_type polynomial --lr_scheduler_kwargs {power:2}"},
        {"{" AUTO_ADAM "scheduler: {type: WarmupLR, params: {" AUTO_WARMUP "}}}",
         "--warmup_steps 0"},
        {"{scheduler: {type: OneCycle, params: {cycle_min_lr: 0, cycle_max_lr: auto}}}",
         "--learning_rate 0.5"},
    };
    for (size_t i = 0; i < 2 * CZ_LENGTH(cases); i++) {
        const char *flags = cases[i / 2][1];
        const cz_resolved_args first = resolved_of(cases[i / 2][0], flags, 160);
        char *json = NULL;
        char *json_again = NULL;
        assert_ok(cz_settings_to_json(&first.settings, &json, &err));
        const cz_resolved_args second = resolved_of(json, i % 2 ? flags : "", 160);
        assert_ok(cz_settings_to_json(&second.settings, &json_again, &err));
        assert_string_equal(json, json_again);
        assert_int_equal(first.decay_all, second.decay_all);
        free(json);
        free(json_again);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(without_a_file_the_defaults_are_the_trainers),
        cmocka_unit_test(the_shipped_configs_leave_it_to_the_flags),
        cmocka_unit_test(learning_rates_are_those_of_pytorch_runs),
        cmocka_unit_test(a_contradiction_shows_before_the_data_is_read),
        cmocka_unit_test(optim_chooses_the_state),
        cmocka_unit_test(a_default_never_contradicts),
        cmocka_unit_test(a_literal_total_decides_the_other_batch_sizes),
        cmocka_unit_test(only_a_given_flag_fills_an_omitted_key),
        cmocka_unit_test(split_batches_divides_the_batch_among_the_ranks),
        cmocka_unit_test(the_config_may_drop_the_last_rows),
        cmocka_unit_test(some_flags_may_only_ask_for_what_the_run_does),
        cmocka_unit_test(what_has_no_effect_gets_a_warning),
        cmocka_unit_test(a_train_file_is_used_by_an_evaluation_of_its_split),
        cmocka_unit_test(intervals_come_from_steps_shares_and_epochs),
        cmocka_unit_test(a_run_must_be_possible),
        cmocka_unit_test(keywords_shape_the_trainers_schedules),
        cmocka_unit_test(the_resolved_config_resolves_to_the_same_arguments),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
