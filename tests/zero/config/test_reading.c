/* Reading configs: their syntax, their keys, and what is said about bad ones. */
#include <string.h>

#include "tests/zero/config/resolving.h"
#include "zero/config/keys.h"

static const char *warnings_of(const char *text)
{
    cz_config *config = NULL;
    assert_ok(cz_config_parse(text, &config, &err));
    const char *warnings = scratch_format("%s", cz_config_warnings(config));
    cz_config_destroy(config);
    return warnings;
}

static void relaxed_syntax_reads_as_strict_json_does(void **state)
{
    (void)state;
    static const char *const texts[] = {
        "{\"gradient_clipping\": 0.5, \"bf16\": {\"enabled\": true}}",
        "\xef\xbb\xbf{\"gradient_clipping\": 0.5,\r\n\"bf16\": {\"enabled\": true,},\r\n}\r\n",
        "# a \"note\n{ // another: {\n gradient_clipping: 5e-1/* , */\n bf16: {enabled: True}}",
        "{'gradient_clipping': '0.5'\r'bf16': {'enabled': 'TRUE'}} // the end",
        "{\xc2\xa0\"gradient_clipping\": \"5e-1\", \"bfloat16\": {\"enabled\": 1}}",
        ("{\"_comment\": \"a \\\" // /* # \\\\\", '_comment2': 'it\\'s \"so\"',\n"
         " \"gradient_clipping\": 0.5, \"bf16\": {\"enabled\": true}, \"optimizer\": null}"),
        "```json\n{gradient_clipping: 0.5, bf16: {enabled: ' true '}}\n```\n",
        "# No braces\ngradient_clipping: 0.5\nbf16: {enabled: true},\n",
        ("{_comment: '''\n  a \"b\": {\n'''\n_comment2: 2 GPUs at C:\\runs # Both\n"
         "aio: {path: /local nvme}, gradient_clipping: 0.5\xc2\xa0\nbf16: {enabled: true}}"),
    };
    for (size_t i = 0; i < CZ_LENGTH(texts); i++) {
        const cz_settings settings = settings_of(texts[i]);
        assert_near(settings.max_grad_norm, 0.5, 0);
        assert_int_equal(settings.weight_dtype, CZ_BF16);
        assert_string_equal(warnings_of(texts[i]), "");
    }
}

static void broken_syntax_names_the_line(void **state)
{
    (void)state;
    assert_fails(check_text("", &err), CZ_ERR_FORMAT, "empty");
    assert_fails(check_text("[1]", &err), CZ_ERR_FORMAT, "object");
    assert_fails(check_text("{,}", &err), CZ_ERR_FORMAT, "line 1");
    assert_fails(check_text("{\n/* a\n*/ a: 1 b: 2}", &err), CZ_ERR_FORMAT, "line 3", "comma");
    assert_fails(check_text("{\n'gradient_clipping': 0,5\n}", &err), CZ_ERR_FORMAT, "line 2");
    assert_fails(check_text("{\n\"a: 1\n}", &err), CZ_ERR_FORMAT, "line 2", "string");
    assert_fails(check_text("{\n\n/* a\n}", &err), CZ_ERR_FORMAT, "line 3", "*/");
    assert_fails(check_text("{\na: '''b}", &err), CZ_ERR_FORMAT, "line 2", "never ends");
    assert_fails(check_text("{log_level: a b: 2}", &err), CZ_ERR_FORMAT, "line 1");
    assert_fails(check_text("{} {}", &err), CZ_ERR_FORMAT, "more text");
}

static void all_faults_come_at_once_with_file_and_line(void **state)
{
    (void)state;
    const char *path = scratch_file("ds.json", "{\n"
                                               " 'aio': {'a': [{'b': 1}], 'c': 'x:y'},\n"
                                               " 'zero_optimization': {'stage': 4,\n"
                                               "   'ofload_optimizer': {}},\n"
                                               " 'optimizer': {'lr': 1, 'params': {\n"
                                               "   'betas': [0.9, 1], 'amsgrad': true}},\n"
                                               " 'train_batch_size': 2.5,\n"
                                               " 'fp16': {'enabled': 'yes'}, 'bf16': true}");
    cz_config *config = NULL;
    assert_fails(cz_config_load(path, &config, &err), CZ_ERR_CONFIG,
                 "ds.json, line 3: zero_optimization.stage is 4; make it 0, 1, 2 or 3",
                 "line 4: unknown key \"ofload_optimizer\"",
                 "did you mean zero_optimization.offload_optimizer?",
                 "line 5: unknown key \"lr\" in optimizer; did you mean optimizer.params.lr?",
                 "line 6: optimizer.params.betas is [0.9,1]", "line 6: optimizer.params.amsgrad",
                 "line 7: train_batch_size is 2.5", "line 8: fp16.enabled is \"yes\"",
                 "line 8: bf16 is true; make it a block");
    assert_null(config);
    assert_fails(cz_config_load(scratch_format("%s.gone", path), &config, &err), CZ_ERR_NOT_FOUND,
                 "ds.json.gone");
}

static void batch_sizes_are_among_the_faults(void **state)
{
    (void)state;
    assert_fails(
        check_text("{amp: true\ntrain_batch_size: 9, gradient_accumulation_steps: 2}", &err),
        CZ_ERR_CONFIG, "line 1: amp", "train_batch_size is 9 (the config, line 2)");
}

static void faults_past_the_room_are_counted(void **state)
{
    (void)state;
    const char *members = "";
    for (int i = 0; i < 200; i++)
        members = scratch_format("%s'key\\n%d': 1,", members, i);
    assert_fails(check_text(scratch_format("{'fp16': {%s}}", members), &err), CZ_ERR_CONFIG,
                 "\"key?0\"", "\nand ", " more");
}

static void a_key_may_be_given_once(void **state)
{
    (void)state;
    assert_fails(check_text("{gradient_clipping: 1\ngradient_clipping: 2}", &err), CZ_ERR_CONFIG,
                 "line 2: gradient_clipping is given twice", "on line 1");
    assert_fails(check_text("{zero_optimization: {max_live_parameters: 1, "
                            "stage3_max_live_parameters: 1}}",
                            &err),
                 CZ_ERR_CONFIG, "twice");
    assert_fails(check_text("{zero_optimization: {cpu_offload: false, "
                            "offload_optimizer: {device: cpu}}}",
                            &err),
                 CZ_ERR_CONFIG, "first as \"cpu_offload\"");
}

static void old_names_still_count(void **state)
{
    (void)state;
    assert_int_equal(settings_of("{zero_optimization: true, allgather_size: 5}").stage, 1);
    assert_int_equal(settings_of("{zero_optimization: false}").stage, 0);
    const cz_settings settings =
        settings_of("{zero_optimization: {stage: '3', cpu_offload: true, cpu_offload_params: true,"
                    "stage3_gather_fp16_weights_on_model_save: true}}");
    assert_true(settings.offload_optimizer && settings.offload_param);

    const char *both = "{bfloat16: {enabled: true}, bf16: {enabled: false}}";
    assert_int_equal(settings_of(both).weight_dtype, CZ_FP32);
    assert_contains(warnings_of(both), "bfloat16 has no effect");
}

/* A config that holds one key. */
static const char *config_with(const char *path, const char *value)
{
    const char *dot = strchr(path, '.');
    if (!dot)
        return scratch_format("{'%s': %s}", path, value);
    return scratch_format("{'%.*s': %s}", (int)(dot - path), path, config_with(dot + 1, value));
}

static void every_feature_is_refused_by_name_unless_off(void **state)
{
    (void)state;
    for (const cz_key *key = cz_keys; key < cz_keys + cz_n_keys; key++) {
        const char *on = "true";
        const char *off = "false";
        if (key->kind == CZ_RULE_SWITCHED) {
            on = "{a: {enabled: false}, b: {c: {enabled: true}}}";
            off = "{a: {enabled: false, bits: 8}}";
        } else if (key->kind == CZ_RULE_SIZE || key->kind == CZ_RULE_FIXED) {
            on = "2";
            off = key->usual ? key->usual : "1";
        } else if (key->kind != CZ_RULE_FEATURE) {
            continue;
        }
        assert_non_null(key->remedy);
        assert_fails(check_text(config_with(key->path, on), &err), CZ_ERR_UNSUPPORTED, key->path,
                     key->remedy);
        assert_ok(check_text(config_with(key->path, off), &err));
    }
    assert_fails(check_text("{sparse_attention: {mode: fixed}}", &err), CZ_ERR_UNSUPPORTED,
                 "sparse_attention");
    assert_fails(check_text("{optimizer: {params: {max_coeff: 1}, type: Lamb}}", &err),
                 CZ_ERR_UNSUPPORTED, "Lamb", "AdamW");
    assert_fails(check_text("{scheduler: {type: StepLR, params: {gamma: 0.1}}}", &err),
                 CZ_ERR_UNSUPPORTED, "StepLR", "WarmupLR");
    assert_fails(check_text("{scheduler: {type: reduce_lr_on_plateau}}", &err), CZ_ERR_UNSUPPORTED,
                 "reduce_lr_on_plateau", "no metric");
}

static void every_honoured_key_refuses_nonsense(void **state)
{
    (void)state;
    static const char *const values[] = {"-1", "1e999", "'1,5'", "''", "[]", "[1, -2]", "NaN"};
    for (cz_key_id id = CZ_KEY_NONE + 1; id < CZ_KEY_COUNT; id++) {
        const char *path = cz_key_of(id)->path;
        /* Any text may be a path. */
        const size_t n_values = cz_key_of(id)->kind == CZ_RULE_PATH ? 2 : CZ_LENGTH(values);
        for (size_t i = 0; i < n_values; i++) {
            cz_error err;
            assert_int_not_equal(check_text(config_with(path, values[i]), &err), CZ_OK);
            assert_contains(err.message, scratch_format("line 1: %s is ", path));
        }
    }
}

static void a_misspelt_key_that_would_count_is_an_error(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"{Zero_Optimization: {stage: 2}}", "did you mean zero_optimization?"},
        {"{gradient_acumulation_step: 4}", "did you mean gradient_accumulation_steps?"},
        {"{optimiser: {params: {lr: 1}}}", "did you mean optimizer?"},
        {"{'bf16.enabled': true}", "unknown key \"bf16.enabled\""},
    };
    for (size_t i = 0; i < CZ_LENGTH(cases); i++)
        assert_fails(check_text(cases[i][0], &err), CZ_ERR_CONFIG, cases[i][1]);
    assert_contains(warnings_of("{fp8: true}"), "has no effect");
}

static void what_has_no_effect_gets_a_warning(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"{zero_optimization: {stage: 2, offload_optimizer: {ratio: 0.5}}}", "no state is offl"},
        {"{\nsteps_per_prnt: 1}", "line 2: unknown key \"steps_per_prnt\" has no effect; "
                                  "did you mean steps_per_print?"},
        {"{stage: 2}", "did you mean zero_optimization.stage?"},
        {"{zero_optimization: {stage: 2, offload_param: {device: cpu}}}", "only stage 3"},
        {"{zero_optimization: {cpu_offload: true}}", "stage 0 offloads nothing"},
        {"{zero_optimization: {load_from_fp32_weights: false}}", "fp32 masters"},
        {"{optimizer: {type: AdamW, params: {adam_w_mode: false}}}", "AdamW ignores"},
        {"{scheduler: {type: constant, params: {warmup_num_steps: 5}}}", "constant_with_warmup"},
        {"{optimizer: {params: {betas: [0.9, 0.95]}}, scheduler: {type: OneCycle}}", "replaces"},
    };
    for (size_t i = 0; i < CZ_LENGTH(cases); i++)
        assert_contains(warnings_of(cases[i][0]), cases[i][1]);
}

static void a_damaged_config_is_read_or_refused_with_its_name(void **state)
{
    (void)state;
    static const char bytes[] = "{}[]:,\"'\\/*#\n\r -e.0a\xc2\xa0";
    const char *whole = read_file(TEST_SOURCE_DIR "/configs/offload.json", NULL);
    char *text = scratch_format("%s", whole);
    const size_t length = strlen(whole);
    for (uint64_t seed = 0; seed < 20000; seed++) {
        test_rng rng = {seed, 0};
        memcpy(text, whole, length + 1);
        for (size_t n = rng_below(&rng, 4) + 1; n > 0; n--)
            text[rng_below(&rng, length)] = bytes[rng_below(&rng, sizeof bytes)];
        cz_config *config = NULL;
        cz_error err = {0};
        const cz_status status = cz_config_parse(text, &config, &err);
        if (status == CZ_OK ? !config : config || !strstr(err.message, "the config"))
            test_fail("seed %zu: %s", (size_t)seed, err.message);
        cz_config_destroy(config);
    }
}

static void the_manual_names_every_key(void **state)
{
    (void)state;
    const char *manual = read_file(TEST_SOURCE_DIR "/docs/config.md", NULL);
    for (size_t i = 0; i < cz_n_keys; i++) {
        const char *dot = strrchr(cz_keys[i].path, '.');
        const char *name = dot ? dot + 1 : cz_keys[i].path;
        if (!strstr(manual, scratch_format("%s`", name)) &&
            !strstr(manual, scratch_format("%s.", name)))
            test_fail("docs/config.md lacks %s", cz_keys[i].path);
    }
}

static void the_manual_names_every_schedule(void **state)
{
    (void)state;
    const char *manual = read_file(TEST_SOURCE_DIR "/docs/config.md", NULL);
    for (const cz_choice *type = cz_key_of(CZ_KEY_SCHEDULER_TYPE)->choices; type->name; type++)
        assert_contains(manual, scratch_format("`%s`", type->name));
}

static void limits_are_enforced(void **state)
{
    (void)state;
    char *text = scratch_alloc(CZ_MIB + 2, 1);
    memset(text, '[', CZ_MIB);
    assert_fails(check_text(text, &err), CZ_ERR_FORMAT, "more than 64 deep");
    text[CZ_MIB] = '[';
    assert_fails(check_text(text, &err), CZ_ERR_FORMAT, "limit is 1.0 MiB");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(relaxed_syntax_reads_as_strict_json_does),
        cmocka_unit_test(broken_syntax_names_the_line),
        cmocka_unit_test(all_faults_come_at_once_with_file_and_line),
        cmocka_unit_test(batch_sizes_are_among_the_faults),
        cmocka_unit_test(faults_past_the_room_are_counted),
        cmocka_unit_test(a_key_may_be_given_once),
        cmocka_unit_test(old_names_still_count),
        cmocka_unit_test(every_feature_is_refused_by_name_unless_off),
        cmocka_unit_test(every_honoured_key_refuses_nonsense),
        cmocka_unit_test(a_misspelt_key_that_would_count_is_an_error),
        cmocka_unit_test(what_has_no_effect_gets_a_warning),
        cmocka_unit_test(a_damaged_config_is_read_or_refused_with_its_name),
        cmocka_unit_test(the_manual_names_every_key),
        cmocka_unit_test(the_manual_names_every_schedule),
        cmocka_unit_test(limits_are_enforced),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
