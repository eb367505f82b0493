#include "tests/train/args/heard.h"
#include "train/args/freeze.h"

#define LIST(...) ((const char *const[]){__VA_ARGS__, NULL})

static const char *warnings;
/* For each tensor, F if it is frozen and t if it trains; later phases follow their step. */
static const char *result;

static cz_status plan_for(const cz_freezable *tensors, size_t count, cz_train_options options,
                          cz_error *err)
{
    const cz_log log = log_into(&warnings);
    cz_freezing freezing;
    const cz_status status = cz_freezing_make(&options, tensors, count, &log, &freezing, err);
    result = "";
    for (size_t phase = 0; status == CZ_OK && phase < freezing.n_phases; phase++) {
        const uint64_t step = freezing.steps[phase];
        assert_int_equal(cz_phase_after(&freezing, step), phase);
        if (phase > 0) {
            assert_int_equal(cz_phase_after(&freezing, step - 1), phase - 1);
            result = scratch_format("%s %d:", result, (int)step);
        }
        for (size_t i = 0; i < count; i++)
            result = scratch_format("%s%c", result, cz_frozen_in(&freezing, phase)[i] ? 'F' : 't');
    }
    cz_freezing_clear(&freezing);
    return status;
}

static cz_status plan(cz_train_options options, cz_error *err)
{
    const cz_freezable tensors[] = {
        {LIST("transformer.wte.weight", "lm_head.weight"), 2, false},
        {LIST("transformer.h.0.mlp.weight"), 1, false},
        {LIST("transformer.h.0.mlp.bias"), 1, false},
        {LIST("transformer.h.1.mlp.weight"), 1, false},
        {LIST("transformer.h.10.mlp.bias"), 1, false},
    };
    return plan_for(tensors, CZ_LENGTH(tensors), options, err);
}

static cz_status plan_lora(cz_train_options options, cz_error *err)
{
    const cz_freezable tensors[] = {
        {LIST("base_model.model.h.0.mlp.base_layer.weight"), 1, true},
        {LIST("base_model.model.h.0.mlp.lora_A.default.weight"), 1, false},
        {LIST("base_model.model.h.1.mlp.lora_A.default.weight"), 1, false},
        {LIST("base_model.model.score.modules_to_save.default.weight"), 1, false},
    };
    options.lora_r = 8;
    return plan_for(tensors, CZ_LENGTH(tensors), options, err);
}

static void under_lora_the_base_stays_frozen(void **state)
{
    (void)state;
    assert_ok(plan_lora((cz_train_options){.freeze = LIST("h.0.mlp.weight")}, &err));
    assert_string_equal(result, "Fttt");
    assert_ok(plan_lora(
        (cz_train_options){.train_only = LIST("score.weight"), .unfreeze_at = LIST("2:h.0.*")},
        &err));
    assert_string_equal(result, "FFFt 2:FtFt");
    assert_fails(plan_lora((cz_train_options){.train_only = LIST("h.0.mlp.weight")}, &err),
                 CZ_ERR_CONFIG, "only the base model");
    assert_fails(plan_lora((cz_train_options){.unfreeze_at = LIST("1:*.base_layer.*")}, &err),
                 CZ_ERR_CONFIG, "only the base model");
    assert_fails(plan_lora((cz_train_options){.freeze = LIST("*.lora_A.*", "score.*")}, &err),
                 CZ_ERR_CONFIG, "2 of the 3 tensors that could train");
}

static cz_status choose(const char *const *freeze, const char *const *train_only, cz_error *err)
{
    return plan((cz_train_options){.freeze = freeze, .train_only = train_only}, err);
}

static const char *chosen(const char *const *freeze, const char *const *train_only)
{
    assert_ok(choose(freeze, train_only, &err));
    return result;
}

static void patterns_choose_what_trains(void **state)
{
    (void)state;
    assert_string_equal(chosen(NULL, NULL), "ttttt");
    assert_string_equal(chosen(LIST("*.h.[01].*"), NULL), "tFFFt");
    assert_string_equal(chosen(LIST("*.wte.*", "*.h.1?.*"), NULL), "FtttF");
    assert_string_equal(chosen(NULL, LIST("*.bias")), "FFtFt");
    assert_string_equal(chosen(LIST("*.h.0.*"), LIST("*.bias", "*wte*")), "tFFFt");
    assert_string_equal(warnings, "");
}

static void a_tie_goes_along_with_a_warning(void **state)
{
    (void)state;
    assert_string_equal(chosen(LIST("lm_head.*"), NULL), "Ftttt");
    assert_contains(warnings, "--freeze 'lm_head.*' matches lm_head.weight, which is tied to "
                              "transformer.wte.weight, so both are frozen");
    assert_string_equal(chosen(NULL, LIST("lm_head.*")), "tFFFF");
    assert_contains(warnings, "both train");
    assert_string_equal(chosen(LIST("lm_head.*", "*.wte.*"), NULL), "Ftttt");
    assert_string_equal(warnings, "");
}

static void a_pattern_must_match(void **state)
{
    (void)state;
    assert_fails(
        choose(LIST("h.1.*"), LIST("lm_haed.weight"), &err), CZ_ERR_CONFIG,
        "--freeze 'h.1.*' matches no tensor; the nearest names are transformer.h.1.mlp",
        "\n--train_only 'lm_haed.weight' matches no tensor; the nearest names are lm_head");
}

static void something_must_train(void **state)
{
    (void)state;
    assert_fails(choose(LIST("*.bias", "transformer.*"), NULL, &err), CZ_ERR_CONFIG,
                 "nothing to train", "'transformer.*' matches 5 of the 5 tensors;");
    assert_fails(choose(LIST("*.bias", "*.weight"), NULL, &err), CZ_ERR_CONFIG,
                 "'*.weight' matches 3 of the 5 tensors, and other patterns the rest");
    assert_fails(choose(LIST("*.wte.*"), LIST("lm_head.*"), &err), CZ_ERR_CONFIG,
                 "'*.wte.*' matches 1 of the 1 tensors that --train_only leaves");
}

static void changes_make_phases_in_the_order_of_their_steps(void **state)
{
    (void)state;
    const cz_train_options options = {
        .freeze = LIST("*"),
        .unfreeze_at = LIST("9:*", "0:*.bias", "3:*.h.0.*"),
        .freeze_at = LIST("9:*.wte.*", "3:*.h.10.*"),
    };
    assert_ok(plan(options, &err));
    assert_string_equal(result, "FFtFt 3:FttFF 9:Ftttt");
    assert_string_equal(warnings, "");
}

static void a_change_is_checked_like_any_pattern(void **state)
{
    (void)state;
    assert_ok(plan((cz_train_options){.unfreeze_at = LIST("2:*.bias")}, &err));
    assert_string_equal(result, "ttttt");
    assert_contains(warnings, "--unfreeze_at '2:*.bias' has no effect");
    assert_ok(plan((cz_train_options){.freeze_at = LIST("2:lm_head.*")}, &err));
    assert_contains(warnings, "so both are frozen");
    assert_fails(plan((cz_train_options){.freeze_at = LIST("2:h.1.*")}, &err), CZ_ERR_CONFIG,
                 "--freeze_at 'h.1.*' matches no tensor");
    assert_fails(plan((cz_train_options){.freeze_at = LIST("2:*.bias", "4:*.weight")}, &err),
                 CZ_ERR_CONFIG, "nothing to train after step 4");

    static const char *const malformed[] = {"*", ":*", "3", "3:", "-1:*", "0.5:*", "1e3:*"};
    for (size_t i = 0; i < CZ_LENGTH(malformed); i++)
        assert_null(cz_read_timed_pattern(malformed[i]).pattern);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(patterns_choose_what_trains),
        cmocka_unit_test(under_lora_the_base_stays_frozen),
        cmocka_unit_test(a_tie_goes_along_with_a_warning),
        cmocka_unit_test(a_pattern_must_match),
        cmocka_unit_test(something_must_train),
        cmocka_unit_test(changes_make_phases_in_the_order_of_their_steps),
        cmocka_unit_test(a_change_is_checked_like_any_pattern),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
