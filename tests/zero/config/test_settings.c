/* What configs come to: defaults, filling, the rules between keys, and the way back to JSON. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "tests/zero/config/resolving.h"

static void an_empty_config_is_plain_adamw(void **state)
{
    (void)state;
    const cz_settings s = settings_of("{}");
    assert_true(s.stage == 0 && s.micro_batch_rows == 0 && s.accumulation_steps == 1);
    assert_true(s.weight_dtype == CZ_FP32 && s.accumulation_dtype == CZ_FP32);
    assert_true(s.beta1 == 0.9 && s.beta2 == 0.999 && s.eps == 1e-8 && s.weight_decay == 0);
    assert_true(s.bias_correction && !s.l2_decay && s.max_grad_norm == 1);
    assert_true(s.skip_overflow && s.allow_unused);
    assert_true(s.schedule.type == CZ_SCHEDULE_CONSTANT && s.schedule.peak_rate == 1e-3);
    assert_true(!s.loss_scale.dynamic && s.loss_scale.initial == 1);
}

static void check_batch(const char *total, const char *micro, const char *accumulation,
                        size_t expected_micro, size_t expected_accumulation)
{
    const char *text = scratch_format("{train_batch_size: %s, train_micro_batch_size_per_gpu: %s, "
                                      "gradient_accumulation_steps: %s}",
                                      total, micro, accumulation);
    cz_settings settings;
    assert_ok(resolve_text(text, 2, &settings, &err));
    assert_int_equal(settings.micro_batch_rows, expected_micro);
    assert_int_equal(settings.accumulation_steps, expected_accumulation);
}

static void two_batch_sizes_give_the_third(void **state)
{
    (void)state;
    check_batch("24", "4", "3", 4, 3);
    check_batch("24", "4", "auto", 4, 3);
    check_batch("24", "auto", "3", 4, 3);
    check_batch("auto", "4", "3", 4, 3);
    check_batch("24", "null", "null", 12, 1);
    check_batch("null", "4", "null", 4, 1);
    check_batch("null", "null", "3", 0, 3);

    cz_settings s;
    assert_fails(resolve_text("{train_batch_size: 9}", 2, &s, &err), CZ_ERR_CONFIG,
                 "train_batch_size is 9", "2 ranks");
    assert_fails(resolve_text("{train_batch_size: 1}", 2, &s, &err), CZ_ERR_CONFIG, "2 ranks");
    assert_fails(check_text("{train_batch_size: 4\ntrain_micro_batch_size_per_gpu: 8}", &err),
                 CZ_ERR_CONFIG, "is 4 (the config, line 1)", "is 8 (the config, line 2)");
}

static void sums_are_fp32_only_where_needed(void **state)
{
    (void)state;
    const char *bf16 = "{bf16: {enabled: true}, gradient_accumulation_steps: %d, "
                       "data_types: {grad_accum_dtype: %s}}";
    assert_int_equal(settings_of(scratch_format(bf16, 1, "null")).accumulation_dtype, CZ_BF16);
    assert_int_equal(settings_of(scratch_format(bf16, 2, "null")).accumulation_dtype, CZ_FP32);
    assert_int_equal(settings_of(scratch_format(bf16, 1, "float32")).accumulation_dtype, CZ_FP32);
    assert_int_equal(settings_of(scratch_format(bf16, 2, "bf16")).accumulation_dtype, CZ_BF16);
    assert_fails(check_text(scratch_format(bf16, 2, "fp16"), &err), CZ_ERR_CONFIG, "are bf16");
}

static void fp16_has_a_loss_scale(void **state)
{
    (void)state;
    const cz_loss_scale_rule rule = settings_of("{fp16: {enabled: true}}").loss_scale;
    assert_true(rule.dynamic && rule.initial == 65536 && rule.minimum == 1);
    assert_true(rule.window == 1000 && rule.hysteresis == 2 && !rule.consecutive_hysteresis);

    const cz_settings fixed =
        settings_of("{fp16: {enabled: true, loss_scale: 128}, bf16: {check_grad_overflow: false}}");
    assert_true(!fixed.loss_scale.dynamic && fixed.loss_scale.initial == 128);
    assert_true(fixed.skip_overflow);
    assert_true(settings_of("{fp16: {enabled: auto, loss_scale: 128}}").loss_scale.initial == 1);
    assert_false(settings_of("{bf16: {enabled: true, check_grad_overflow: false}}").skip_overflow);
    assert_fails(check_text("{fp16: {enabled: true}, bf16: {enabled: true}}", &err), CZ_ERR_CONFIG,
                 "fp16.enabled is true", "bf16.enabled is true");
}

static void adam_means_adamw_unless_told_otherwise(void **state)
{
    (void)state;
    assert_false(settings_of("{optimizer: {type: adam}}").l2_decay);
    assert_true(settings_of("{optimizer: {type: Adam, params: {adam_w_mode: false}}}").l2_decay);
    assert_false(settings_of("{optimizer: {type: AdamW, params: {adam_w_mode: false}}}").l2_decay);
    assert_true(settings_of("{optimizer: {params: {torch_adam: true}}}").weight_decay == 0.01);
}

static cz_schedule schedule_of(const char *type, const char *params)
{
    return settings_of(scratch_format("{optimizer: {params: {lr: 0.5}}, "
                                      "scheduler: {type: %s, params: {%s}}}",
                                      type, params))
        .schedule;
}

static void a_default_rate_never_replaces_a_chosen_one(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"scheduler: {type: WarmupDecayLR, params: {total_num_steps: 9}}", "warmup_max_lr"},
        {"scheduler: {type: LRRangeTest}", "lr_range_test_min_lr"},
    };
    for (size_t i = 0; i < CZ_LENGTH(cases); i++) {
        const char *block = cases[i][0];
        assert_fails(
            check_text(scratch_format("{optimizer: {params: {lr: 0.5}}, %s}", block), &err),
            CZ_ERR_CONFIG, "lr is 0.5", cases[i][1], "default is 0.001");
        settings_of(scratch_format("{optimizer: {params: {lr: 0.001}}, %s}", block));
        settings_of(scratch_format("{%s}", block));
    }
}

static void schedules_have_deepspeeds_defaults(void **state)
{
    (void)state;
    const cz_schedule warmup = schedule_of("WarmupLR", "");
    assert_true(warmup.peak_rate == 0.5 && warmup.warmup_steps == 1000 &&
                warmup.warmup_curve == CZ_CURVE_LOG);
    assert_true(schedule_of("WarmupLR", "warmup_max_lr: [0.25, 0.25]").peak_rate == 0.25);
    assert_true(schedule_of("WarmupCosineLR", "total_num_steps: 9").end_ratio == 1e-4);
    const cz_schedule linear = schedule_of("linear", "total_num_steps: 9");
    assert_true(linear.peak_rate == 0.5 && linear.warmup_steps == 0 && linear.total_steps == 9);

    assert_fails(check_text("{scheduler: {type: cosine}}", &err), CZ_ERR_CONFIG, "total_num_steps");
    assert_fails(check_text("{scheduler: {type: WarmupLR, params: {total_num_steps: 9}}}", &err),
                 CZ_ERR_CONFIG, "WarmupLR does not take it");
    assert_fails(check_text("{scheduler: {params: {warmup_num_steps: 9}}}", &err), CZ_ERR_CONFIG,
                 "add scheduler.type");
    assert_fails(check_text("{scheduler: {params: {warmup_type: steep}}}", &err), CZ_ERR_CONFIG,
                 "one of \"log\", \"linear\"");
}

static void auto_must_be_filled(void **state)
{
    (void)state;
    cz_config *config = NULL;
    cz_settings s;
    assert_ok(cz_config_parse("{optimizer: {params: {lr: auto, eps: 1e-6,\nbetas: [auto, auto]}},"
                              "zero_optimization: {stage: auto, reduce_bucket_size: auto}}",
                              &config, &err));
    assert_fails(cz_config_resolve(config, 1, &s, &err), CZ_ERR_CONFIG,
                 "line 1: optimizer.params.lr is still \"auto\"", "line 2: optimizer.params.betas",
                 "cz_config_fill()");

    assert_ok(cz_config_fill(config, "optimizer.params.lr", "3e-4", "--lr", &err));
    assert_ok(cz_config_fill(config, "optimizer.params.betas", "[0.8, 0.9]", "--betas", &err));
    assert_ok(cz_config_fill(config, "optimizer.params.eps", "0.000001", "--eps", &err));
    assert_ok(cz_config_fill(config, "gradient_clipping", "0", NULL, &err));
    assert_fails(cz_config_fill(config, "optimizer.params.eps", "1e-7", "--eps", &err),
                 CZ_ERR_CONFIG, "is 1e-06 (the config, line 1)", "--eps makes it 1e-07");
    assert_fails(cz_config_fill(config, "optimizer.params.lr", "1", "b", &err), CZ_ERR_CONFIG,
                 "(from --lr)");
    assert_fails(cz_config_fill(config, "zero_optimization.stage", "7", "--stage", &err),
                 CZ_ERR_CONFIG, "--stage: zero_optimization.stage is 7");
    assert_fails(cz_config_fill(config, "optimizer.lr", "1", "a", &err), CZ_ERR_ARGUMENT,
                 "optimizer.params.lr?");
    assert_fails(cz_config_fill(config, "fp16", "{}", "a", &err), CZ_ERR_ARGUMENT, "block");

    assert_ok(cz_config_resolve(config, 1, &s, &err));
    assert_true(s.schedule.peak_rate == 3e-4 && s.beta1 == 0.8 && s.beta2 == 0.9);
    assert_true(s.eps == 1e-6 && s.max_grad_norm == 0 && s.stage == 0);
    cz_config_destroy(config);
}

/* test_schedules.c takes every type through JSON. */
static cz_schedule random_schedule(test_rng *rng)
{
    cz_schedule s = {.peak_rate = exp(rng_between(rng, -30, 0))};
    if (rng_chance(rng, 0.2))
        return s;
    s.type = CZ_SCHEDULE_WARMUP_COSINE_LR;
    s.warmup_steps = 1 + rng_below(rng, 3000);
    s.total_steps = 1 + rng_below(rng, (size_t)1 << 45);
    s.warmup_curve = rng_chance(rng, 0.5) ? CZ_CURVE_LINEAR : CZ_CURVE_LOG;
    s.start_ratio = rng_between(rng, 0, 1);
    s.end_ratio = rng_between(rng, 0, 1);
    return s;
}

static cz_loss_scale_rule random_loss_scale(test_rng *rng)
{
    cz_loss_scale_rule rule = {.initial = rng_between(rng, 0.5, 1e6)};
    rule.dynamic = rng_chance(rng, 0.7);
    if (rule.dynamic) {
        rule.initial = ldexp(1, (int)rng_below(rng, 64));
        rule.minimum = rng_between(rng, 0, 1);
        rule.window = 1 + rng_below(rng, 5000);
        rule.hysteresis = rng_below(rng, 5);
        rule.consecutive_hysteresis = rng_chance(rng, 0.5);
    }
    return rule;
}

static cz_offload_device random_device(test_rng *rng, bool may_offload, char *nvme_path)
{
    static const char *const paths[] = {"/local_nvme", "a\", \"ratio\": 0, \"b\\", "%s // \xc3\xa9",
                                        "NaN", "0"};
    const cz_offload_device device = (cz_offload_device)rng_below(rng, may_offload ? 3 : 1);
    if (device == CZ_OFFLOAD_NVME)
        snprintf(nvme_path, PATH_MAX, "%s", paths[rng_below(rng, CZ_LENGTH(paths))]);
    return device;
}

static cz_settings random_settings(test_rng *rng)
{
    cz_settings s = {.stage = (int)rng_below(rng, 4), .loss_scale = {.initial = 1}};
    s.offload_optimizer = random_device(rng, s.stage > 0, s.optimizer_nvme_path);
    s.offload_param = random_device(rng, s.stage == 3, s.param_nvme_path);
    s.offload_ratio = 1;
    if (s.offload_optimizer != CZ_OFFLOAD_NONE && rng_chance(rng, 0.5))
        s.offload_ratio = rng_chance(rng, 0.2) ? 0 : rng_between(rng, 0, 1);
    else if (s.offload_optimizer != CZ_OFFLOAD_NONE)
        s.has_auto_ratio = rng_chance(rng, 0.5);
    s.has_8bit_state = rng_chance(rng, 0.5);
    s.waits_for_update = rng_chance(rng, 0.5);
    s.micro_batch_rows = rng_below(rng, 5);
    s.accumulation_steps = 1 + rng_below(rng, 3);
    s.weight_dtype = (cz_dtype)rng_below(rng, 3);
    s.accumulation_dtype = rng_chance(rng, 0.5) ? CZ_FP32 : s.weight_dtype;
    s.beta1 = rng_between(rng, 0, 1);
    s.beta2 = rng_between(rng, 0, 1);
    s.eps = exp(rng_between(rng, -40, 0));
    s.weight_decay = rng_chance(rng, 0.2) ? 0 : rng_between(rng, 0, 1);
    s.bias_correction = rng_chance(rng, 0.5);
    s.l2_decay = rng_chance(rng, 0.5);
    s.max_grad_norm = rng_chance(rng, 0.2) ? 0 : rng_between(rng, 0, 9);
    s.skip_overflow = s.weight_dtype == CZ_FP16 || rng_chance(rng, 0.5);
    s.allow_unused = rng_chance(rng, 0.5);
    s.gather_on_save = rng_chance(rng, 0.5);
    s.drop_last = rng_chance(rng, 0.5);
    s.spare_biases = rng_chance(rng, 0.5);
    s.schedule = random_schedule(rng);
    if (s.weight_dtype == CZ_FP16)
        s.loss_scale = random_loss_scale(rng);
    return s;
}

static bool same_schedule(const cz_schedule *a, const cz_schedule *b)
{
    return a->type == b->type && a->peak_rate == b->peak_rate &&
           a->warmup_steps == b->warmup_steps && a->total_steps == b->total_steps &&
           a->warmup_curve == b->warmup_curve && a->start_ratio == b->start_ratio &&
           a->end_ratio == b->end_ratio;
}

static bool same_loss_scale(const cz_loss_scale_rule *a, const cz_loss_scale_rule *b)
{
    return a->dynamic == b->dynamic && a->initial == b->initial && a->minimum == b->minimum &&
           a->window == b->window && a->hysteresis == b->hysteresis &&
           a->consecutive_hysteresis == b->consecutive_hysteresis;
}

static bool same_state(const cz_settings *a, const cz_settings *b)
{
    return a->offload_optimizer == b->offload_optimizer && a->offload_param == b->offload_param &&
           strcmp(a->optimizer_nvme_path, b->optimizer_nvme_path) == 0 &&
           strcmp(a->param_nvme_path, b->param_nvme_path) == 0 &&
           a->offload_ratio == b->offload_ratio && a->has_auto_ratio == b->has_auto_ratio &&
           a->has_8bit_state == b->has_8bit_state && a->waits_for_update == b->waits_for_update;
}

static bool same_settings(const cz_settings *a, const cz_settings *b)
{
    return a->stage == b->stage && same_state(a, b) && a->micro_batch_rows == b->micro_batch_rows &&
           a->accumulation_steps == b->accumulation_steps && a->weight_dtype == b->weight_dtype &&
           a->accumulation_dtype == b->accumulation_dtype && a->beta1 == b->beta1 &&
           a->beta2 == b->beta2 && a->eps == b->eps && a->weight_decay == b->weight_decay &&
           a->bias_correction == b->bias_correction && a->l2_decay == b->l2_decay &&
           a->max_grad_norm == b->max_grad_norm && a->skip_overflow == b->skip_overflow &&
           a->allow_unused == b->allow_unused && a->gather_on_save == b->gather_on_save &&
           a->drop_last == b->drop_last && a->spare_biases == b->spare_biases &&
           same_schedule(&a->schedule, &b->schedule) &&
           same_loss_scale(&a->loss_scale, &b->loss_scale);
}

static void settings_survive_json_exactly(void **state)
{
    (void)state;
    for (size_t seed = 0; seed < 2000; seed++) {
        test_rng rng = {seed, 0};
        const cz_settings settings = random_settings(&rng);
        char *json = NULL;
        assert_ok(cz_settings_to_json(&settings, &json, &err));
        cz_settings again;
        cz_error err = {0};
        if (resolve_text(json, 1 + rng_below(&rng, 7), &again, &err) != CZ_OK ||
            !same_settings(&settings, &again))
            test_fail("seed %zu: %s\n%s", seed, err.message, json);
        free(json);
    }
}

static const char *offloading(int stage, const char *block, const char *keys)
{
    return scratch_format("{zero_optimization: {stage: %d, %s: {%s}}}", stage, block, keys);
}

static void nvme_needs_a_path_where_it_has_an_effect(void **state)
{
    (void)state;
    static const char *const blocks[] = {"offload_optimizer", "offload_param"};
    static const char *const absent[] = {"null", "''", "none", "auto", "false"};
    for (size_t i = 0; i < CZ_LENGTH(blocks); i++) {
        for (size_t j = 0; j < CZ_LENGTH(absent); j++) {
            const char *keys = scratch_format("device: nvme, nvme_path: %s", absent[j]);
            assert_fails(check_text(offloading(3, blocks[i], keys), &err), CZ_ERR_CONFIG,
                         scratch_format("set zero_optimization.%s.nvme_path", blocks[i]));
            assert_ok(check_text(offloading(0, blocks[i], keys), &err));
        }
    }
    const cz_settings on_cpu = settings_of(offloading(3, blocks[1], "device: cpu, nvme_path: /a"));
    assert_int_equal(on_cpu.offload_param, CZ_OFFLOAD_CPU);
    assert_string_equal(on_cpu.param_nvme_path, "");
    assert_fails(check_text(offloading(3, blocks[1], "device: disk"), &err), CZ_ERR_CONFIG,
                 "\"none\", \"cpu\", \"nvme\"");
}

static void a_home_folder_must_be_spelled_out(void **state)
{
    (void)state;
    static const char block[] = "offload_optimizer";
    assert_fails(check_text(offloading(2, block, "device: nvme, nvme_path: '~/x'"), &err),
                 CZ_ERR_CONFIG, "nvme_path", "~/x", "write the whole path");
    assert_ok(check_text(offloading(2, block, "device: nvme, nvme_path: './~/x'"), &err));
    assert_ok(check_text(offloading(2, block, "device: cpu, nvme_path: '~/x'"), &err));
}

static void a_path_is_kept_whole_or_refused(void **state)
{
    (void)state;
    static const char key[] = "zero_optimization.offload_param.nvme_path";
    char backslashes[2001] = "";
    memset(backslashes, '\\', 2000);
    const char *longest = scratch_format("\"%s\"", backslashes);
    cz_config *config = NULL;
    assert_ok(cz_config_parse(offloading(3, "offload_param", "device: nvme"), &config, &err));
    assert_fails(cz_config_fill(config, key, scratch_format("\"/%s\"", backslashes), "--to", &err),
                 CZ_ERR_CONFIG, "has 1001 bytes, and the limit is 1000");
    assert_fails(cz_config_fill(config, key, "\"a\\nb\"", "--to", &err), CZ_ERR_CONFIG, "control");
    assert_fails(cz_config_fill(config, key, "\"\xff\"", "--to", &err), CZ_ERR_CONFIG, "UTF-8");
    assert_ok(cz_config_fill(config, key, longest, "--to", &err));
    assert_string_equal(cz_config_get(config, key), longest);
    assert_fails(cz_config_fill(config, key, "\"/b\"", "--other", &err), CZ_ERR_CONFIG,
                 "--other makes it \"/b\"");
    cz_settings settings;
    assert_ok(cz_config_resolve(config, 1, &settings, &err));
    assert_string_equal(settings.param_nvme_path, backslashes + 1000);
    cz_config_destroy(config);
}

static void the_ratio_counts_only_with_offload(void **state)
{
    (void)state;
    static const char block[] = "offload_optimizer";
    assert_true(settings_of(offloading(1, block, "device: cpu")).offload_ratio == 1);
    assert_true(settings_of(offloading(1, block, "device: cpu, ratio: 0.3")).offload_ratio == 0.3);
    assert_true(settings_of(offloading(2, block, "device: cpu, ratio: auto")).has_auto_ratio);
    assert_true(settings_of(offloading(0, block, "device: cpu, ratio: 0.3")).offload_ratio == 1);
    assert_false(settings_of(offloading(2, block, "ratio: auto")).has_auto_ratio);
    assert_fails(check_text(offloading(2, block, "device: cpu, ratio: 1.5"), &err), CZ_ERR_CONFIG,
                 "a number from 0 to 1");
}

static void state_is_fp32_unless_told_otherwise(void **state)
{
    (void)state;
    assert_false(settings_of("{}").has_8bit_state);
    assert_false(settings_of("{czero: {optimizer_state: auto}}").has_8bit_state);
    assert_true(settings_of("{czero: {optimizer_state: '8bit'}}").has_8bit_state);
    assert_fails(check_text("{czero: {optimizer_state: '4bit'}}", &err), CZ_ERR_CONFIG,
                 "\"fp32\", \"8bit\"");
}

static void the_update_overlaps_unless_told_otherwise(void **state)
{
    (void)state;
    assert_false(settings_of("{}").waits_for_update);
    assert_false(settings_of("{czero: {overlap_update: auto}}").waits_for_update);
    assert_true(settings_of("{czero: {overlap_update: false}}").waits_for_update);
}

static void a_caller_can_ask_what_a_key_holds(void **state)
{
    (void)state;
    cz_config *config = NULL;
    assert_ok(cz_config_parse("{bfloat16: {enabled: 'true'}, optimizer: {params: {lr: 'auto'}}}",
                              &config, &err));
    assert_string_equal(cz_config_get(config, "bf16.enabled"), "true");
    assert_string_equal(cz_config_get(config, "optimizer"), "true");
    assert_string_equal(cz_config_get(config, "optimizer.params.lr"), "\"auto\"");
    assert_ok(cz_config_fill(config, "optimizer.params.lr", "0.5", "--rate", &err));
    assert_string_equal(cz_config_get(config, "optimizer.params.lr"), "0.5");
    assert_null(cz_config_get(config, "scheduler.type"));
    assert_null(cz_config_get(config, "no.such.key"));
    cz_config_destroy(config);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_empty_config_is_plain_adamw),
        cmocka_unit_test(two_batch_sizes_give_the_third),
        cmocka_unit_test(sums_are_fp32_only_where_needed),
        cmocka_unit_test(fp16_has_a_loss_scale),
        cmocka_unit_test(adam_means_adamw_unless_told_otherwise),
        cmocka_unit_test(a_default_rate_never_replaces_a_chosen_one),
        cmocka_unit_test(schedules_have_deepspeeds_defaults),
        cmocka_unit_test(auto_must_be_filled),
        cmocka_unit_test(nvme_needs_a_path_where_it_has_an_effect),
        cmocka_unit_test(a_home_folder_must_be_spelled_out),
        cmocka_unit_test(a_path_is_kept_whole_or_refused),
        cmocka_unit_test(the_ratio_counts_only_with_offload),
        cmocka_unit_test(state_is_fp32_unless_told_otherwise),
        cmocka_unit_test(the_update_overlaps_unless_told_otherwise),
        cmocka_unit_test(a_caller_can_ask_what_a_key_holds),
        cmocka_unit_test(settings_survive_json_exactly),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
