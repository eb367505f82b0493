/* Heads that are new, unused, or made for something else than the run asks. */
#include <string.h>

#include "tests/e2e/results.h"
#include "tests/support/support.h"

#define MASKED_LM REFERENCE_DIR "/roberta-mlm-frozen"
#define BARE_ENCODER REFERENCE_DIR "/roberta-unused-pooler"

static command tune(const char *model, const char *data, const char *out)
{
    return COMMAND("zero_train", "--model_name_or_path", model, "--train_file", data, "--max_steps",
                   "1", "--save_strategy", "no", "--output_dir", out);
}

static const char *rows_with(const char *label, const char *other_label)
{
    return scratch_file("rows.jsonl", scratch_format("{\"input_ids\": [0, 5], \"label\": \"%s\"}\n"
                                                     "{\"input_ids\": [0, 6], \"label\": \"%s\"}\n",
                                                     label, other_label));
}

static void lora_needs_a_base_that_has_the_head(void **state)
{
    (void)state;
    const char *data = MASKED_LM "/train.jsonl";
    const char *base = scratch_folder();
    const command c = tune(BARE_ENCODER "/model", data, base);
    assert_contains(run_command(WITH(c, "--lora_r", "2"), 1).err, "lacks lm_head.dense.weight");
    run_command(c, 0);
    run_command(WITH(tune(base, data, scratch_folder()), "--lora_r", "2"), 0);
}

static void a_new_classifier_must_train(void **state)
{
    (void)state;
    const command c = WITH(tune(MASKED_LM "/model", rows_with("no", "yes"), scratch_folder()),
                           "--overwrite_output_dir", "--train_only", "*.layer.2.*");
    assert_contains(run_command(c, 1).err, "has no trained \"classifier.dense.weight\"");
    run_command(WITH(c, "--unfreeze_at", "1:classifier.*"), 1);
    run_command(WITH(c, "--unfreeze_at", "1:classifier.*", "--max_steps", "2"), 0);
    run_command(WITH(c, "--train_only", "classifier.*"), 0);
}

static void a_classifier_for_other_labels_must_train(void **state)
{
    (void)state;
    const char *out = scratch_folder();
    run_command(tune(MASKED_LM "/model", rows_with("no", "yes"), out), 0);
    const command frozen =
        WITH(tune(out, rows_with("up", "down"), scratch_folder()), "--freeze", "classifier.*");
    assert_contains(run_command(frozen, 1).err, "has no trained \"classifier.out_proj.weight\"");
    assert_contains(run_command(tune(out, rows_with("up", "down"), scratch_folder()), 0).err,
                    "what was \"no\" is now \"down\"");
    assert_null(strstr(run_command(tune(out, rows_with("yes", "no"), scratch_folder()), 0).err,
                       "other labels"));
}

static void a_sentence_encoder_cannot_train_its_pooler_alone(void **state)
{
    (void)state;
    const command c = tune(BARE_ENCODER "/model", BARE_ENCODER "/train.jsonl", scratch_folder());
    assert_contains(run_command(WITH(c, "--train_only", "pooler.*"), 1).err, "never uses");
    assert_contains(run_command(WITH(c, "--freeze_at", "1:e*"), 1).err, "never uses");
}

static void lora_flags_of_other_scripts_are_refused_with_a_remedy(void **state)
{
    (void)state;
    const command c = from_scratch(scratch_folder());
    assert_contains(run_command(WITH(c, "--use_peft_lora"), 2).err, "give --lora_r");
    assert_contains(run_command(WITH(c, "--use_dora", "True"), 2).err, "plain LoRA");
    run_command(WITH(c, "--use_peft_lora", "False"), 0);
}

static void nothing_is_scored_with_a_random_head(void **state)
{
    (void)state;
    static const char *const flags[] = {"--validation_file", "--test_file"};
    const char *out = scratch_folder();
    const command c = COMMAND("zero_train", "--output_dir", out, "--model_name_or_path");
    for (size_t i = 0; i < CZ_LENGTH(flags); i++) {
        const command classifying = WITH(c, in(MASKED_LM, "model"), flags[i], rows_with("a", "b"),
                                         "--task", "sequence-classification");
        assert_contains(run_command(classifying, 1).err, "the results would be random");
        const command masking = WITH(c, in(BARE_ENCODER, "model"), flags[i],
                                     in(MASKED_LM, "train.jsonl"), "--task", "masked-lm");
        assert_contains(run_command(masking, 1).err, "has no trained \"lm_head.dense.weight\"");
    }
    assert_string_equal(list_folder(out), "");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(lora_needs_a_base_that_has_the_head),
        cmocka_unit_test(a_new_classifier_must_train),
        cmocka_unit_test(a_classifier_for_other_labels_must_train),
        cmocka_unit_test(a_sentence_encoder_cannot_train_its_pooler_alone),
        cmocka_unit_test(lora_flags_of_other_scripts_are_refused_with_a_remedy),
        cmocka_unit_test(nothing_is_scored_with_a_random_head),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
