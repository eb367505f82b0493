/* cz_config_fill_auto() as a caller of the library sees it. The tests of train/args go through
 * its rules with zero_train's flags. */
#include <czero/config.h>

#include "core/numbers.h"
#include "tests/support/support.h"

#define LR "optimizer.params.lr"
#define PEAK "scheduler.params.warmup_max_lr"

static const cz_config_argument default_rate = {.key = LR, .name = "rate", .value = 0.5};
static const cz_config_argument given_rate = {
    .key = LR, .name = "rate", .value = 0.5, .given = true};

static cz_fill_options options_of(const cz_config_argument *arguments, size_t n_arguments)
{
    cz_fill_options options = CZ_FILL_OPTIONS_INIT;
    options.arguments = arguments;
    options.n_arguments = n_arguments;
    return options;
}

/* Leaves in `*value` what `key` holds afterwards. */
static cz_status fill(const char *text, cz_fill_options options, const char *key,
                      const char **value, cz_error *err)
{
    cz_config *config = NULL;
    CZ_TRY(cz_config_parse(text, &config, err));
    const cz_status status = cz_config_fill_auto(config, &options, err);
    const char *held = cz_config_get(config, key);
    *value = scratch_format("%s", held ? held : "omitted");
    cz_config_destroy(config);
    return status;
}

static const char *filled(const char *text, cz_fill_options options, const char *key)
{
    const char *value = NULL;
    assert_ok(fill(text, options, key, &value, &err));
    return value;
}

static void a_default_yields_unless_it_must_agree(void **state)
{
    (void)state;
    static const char config[] = "{optimizer: {params: {lr: 0.25}}}";
    cz_fill_options options = options_of(&default_rate, 1);
    assert_string_equal(filled("{optimizer: {params: {lr: auto}}}", options, LR), "0.5");
    assert_string_equal(filled(config, options, LR), "0.25");
    options.defaults_must_agree = true;
    const char *value = NULL;
    assert_fails(fill(config, options, LR, &value, &err), CZ_ERR_CONFIG, "but rate makes it 0.5");
}

static void an_own_optimizer_keeps_omitted_blocks_out(void **state)
{
    (void)state;
    static const char warmup[] = "{scheduler: {type: WarmupLR}}";
    cz_fill_options options = options_of(&given_rate, 1);
    assert_string_equal(filled("{}", options, LR), "0.5");
    assert_string_equal(filled(warmup, options, PEAK), "0.5");
    options.has_own_optimizer = true;
    assert_string_equal(filled("{}", options, LR), "omitted");
    assert_string_equal(filled(warmup, options, PEAK), "omitted");
    assert_string_equal(filled("{optimizer: {type: AdamW}}", options, LR), "0.5");
}

static void any_honoured_key_can_have_an_argument(void **state)
{
    (void)state;
    static const char key[] = "data_types.grad_accum_dtype";
    const cz_config_argument type = {.key = key, .name = "type", .text = "bf16", .given = true};
    assert_string_equal(filled("{}", options_of(&type, 1), key), "\"bf16\"");
}

static void an_optimizer_s_name_chooses_the_state(void **state)
{
    (void)state;
    static const char key[] = "czero.optimizer_state";
    static const char *const cases[][2] = {
        {"fp32", "\"fp32\""},
        {"paged_adamw_32bit", "\"fp32\""},
        {"adamw_bnb_8bit", "\"8bit\""},
        {"adamw_torch_4bit", "\"8bit\""},
    };
    cz_config_argument optim = {.key = key, .name = "optim", .given = true};
    const cz_fill_options options = options_of(&optim, 1);
    for (size_t i = 0; i < CZ_LENGTH(cases); i++) {
        optim.text = cases[i][0];
        assert_string_equal(filled("{}", options, key), cases[i][1]);
    }

    cz_config *config = NULL;
    assert_ok(cz_config_parse("{czero: {optimizer_state: '8bit'}}", &config, &err));
    for (size_t i = 0; i < 2; i++) {
        assert_ok(cz_config_fill_auto(config, &options, &err));
        assert_string_equal(cz_config_warnings(config),
                            "optim asks for 4-bit state, and gets czero's 8-bit state");
    }
    cz_config_destroy(config);
}

static void wrong_arguments_are_refused(void **state)
{
    (void)state;
    static const struct {
        cz_config_argument second;
        const char *message;
    } cases[] = {
        {{.key = LR, .name = "other"}, "rate and other both fill"},
        {{.key = "gradient_cliping", .name = "clip"}, "did you mean gradient_clipping?"},
        {{.key = "steps_per_print", .name = "print"}, "keeps no value"},
        {{.key = "optimizer.params.betas[0]", .name = "beta1"}, "give both"},
        {{.key = "gradient_clipping"}, "needs a key and a name"},
    };
    for (size_t i = 0; i < CZ_LENGTH(cases); i++) {
        const cz_config_argument arguments[] = {default_rate, cases[i].second};
        const char *value = NULL;
        assert_fails(fill("{}", options_of(arguments, 2), LR, &value, &err), CZ_ERR_ARGUMENT,
                     cases[i].message);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_default_yields_unless_it_must_agree),
        cmocka_unit_test(an_own_optimizer_keeps_omitted_blocks_out),
        cmocka_unit_test(any_honoured_key_can_have_an_argument),
        cmocka_unit_test(an_optimizer_s_name_chooses_the_state),
        cmocka_unit_test(wrong_arguments_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
