/* zero_to_fp32 against what PEFT saved and merged: see lora/README.md. */
#include <string.h>

#include "ckpt/hf/names.h"
#include "tests/support/tables.h"
#include "tests/tools/fixtures.h"

static const struct {
    const char *name;
    const char *head; /* Where the merge unties it. */
} cases[] = {
    {"gpt2-z2", "lm_head.weight"},
    {"gpt2-copy-z2", "lm_head.weight"},
    {"llama-z3", NULL},
    {"llama-copy-z2", "lm_head.weight"},
};

static const char *lora_case(const char *name, const char *file)
{
    return scratch_format(TEST_SOURCE_DIR "/tests/tools/lora/%s/%s", name, file);
}

static void the_adapter_is_the_one_that_peft_saved(void **state)
{
    (void)state;
    for (size_t i = 0; i < CZ_LENGTH(cases); i++) {
        const char *checkpoint = lora_case(cases[i].name, "checkpoint-3");
        const char *out = scratch_folder();
        assert_contains(run_command(COMMAND("zero_to_fp32", checkpoint, out), 0).out, "adapter");
        assert_string_equal(list_folder(out), "adapter_config.json adapter_model.bin");
        assert_equal_weights(out, in(checkpoint, "adapter_model.safetensors"));
    }
}

/* PEFT adds the adapters of a tied embedding and head to their one tensor. Ours get one each. */
static float *join_updates(cz_table *merged, const char *base_path)
{
    cz_table *base = NULL;
    size_t numel = 0;
    assert_ok(cz_table_open(base_path, &base, &err));
    const float *before = read_weight(base, "wte.weight", &numel);
    cz_table_close(base);
    const float *head = read_weight(merged, "lm_head.weight", NULL);
    float *sum = read_weight(merged, "transformer.wte.weight", NULL);
    assert_memory_not_equal(head, sum, numel * sizeof *sum);
    for (size_t i = 0; i < numel; i++)
        sum[i] += head[i] - before[i];
    return sum;
}

static void assert_merged(const char *out, const char *case_name, const char *head)
{
    cz_table *actual = NULL;
    cz_table *expected = NULL;
    assert_ok(cz_table_open(out, &actual, &err));
    assert_ok(cz_table_open(lora_case(case_name, "merged.safetensors"), &expected, &err));
    assert_int_equal(cz_table_n_entries(actual), cz_table_n_entries(expected) - !head);
    for (size_t i = 0; i < cz_table_n_entries(actual); i++) {
        const char *name = cz_table_entry(actual, i)->name;
        size_t numel = 0;
        const float *values = read_weight(actual, name, &numel);
        if (strcmp(case_name, "gpt2-z2") == 0 && cz_name_tie(name) == CZ_TIE_EMBEDDING)
            values = join_updates(actual, lora_case(case_name, "base"));
        if (!cz_table_find(expected, name, CZ_ROLE_WEIGHT) && !head)
            name = scratch_format("transformer.%s", name);
        const float *wanted = read_weight(expected, name, NULL);
        for (size_t j = 0; j < numel; j++)
            assert_near(values[j], wanted[j], 1e-6);
    }
    cz_table_close(expected);
    cz_table_close(actual);
}

static void the_merge_is_that_of_peft(void **state)
{
    (void)state;
    for (size_t i = 0; i < CZ_LENGTH(cases); i++) {
        const char *name = cases[i].name;
        const char *out = scratch_folder();
        run_command(COMMAND("zero_to_fp32", lora_case(name, "checkpoint-3"), out, "--merge_lora",
                            "--base", lora_case(name, "base")),
                    0);
        assert_string_equal(list_folder(out),
                            "config.json generation_config.json pytorch_model.bin");
        assert_merged(out, name, cases[i].head);
        assert_contains(read_file(in(out, "config.json"), NULL),
                        cases[i].head ? "\"tie_word_embeddings\": false"
                                      : "\"tie_word_embeddings\": true");
    }
}

static void assert_not_merged(const char *settings, const char *base_case, const char *text)
{
    const char *checkpoint = copy_of(lora_case("llama-z3", "checkpoint-3"));
    const char *config = scratch_format("{%s, \"peft_type\": \"LORA\", \"r\": 2}", settings);
    const char *out = scratch_folder();
    write_file(in(checkpoint, "adapter_config.json"), config, strlen(config));
    const command c = COMMAND("zero_to_fp32", checkpoint, out, "--merge_lora");
    assert_contains(run_command(WITH(c, "--base", lora_case(base_case, "base")), 1).err, text);
    assert_string_equal(list_folder(out), "");
}

static void what_would_merge_wrongly_is_refused(void **state)
{
    (void)state;
    assert_not_merged("\"use_dora\": true", "llama-z3", "use_dora");
    assert_not_merged("\"peft_type\": \"IA3\"", "llama-z3", "IA3");
    assert_not_merged("\"init_lora_weights\": \"pissa\"", "llama-z3", "pissa");
    assert_not_merged("\"alpha_pattern\": {\"(?!a)\": 1}", "llama-z3", "alpha_pattern");
    assert_not_merged("\"r\": 4", "llama-z3", "has rank 2");
    assert_not_merged("\"bias\": \"none\"", "gpt2-z2", "no tensor in common");
    const command c =
        COMMAND("zero_to_fp32", lora_case("llama-z3", "checkpoint-3"), scratch_folder());
    assert_contains(run_command(WITH(c, "--merge_lora"), 1).err, "add --base");
}

static void a_damaged_adapter_is_not_merged(void **state)
{
    (void)state;
    const char *checkpoint = copy_of(lora_case("llama-z3", "checkpoint-3"));
    cz_table *saved = NULL;
    assert_ok(cz_table_open(in(checkpoint, "adapter_model.safetensors"), &saved, &err));
    const float *factor = read_weight(saved, cz_table_entry(saved, 0)->name, NULL);
    cz_table_close(saved);

    const char *shard = in(checkpoint, "global_step3/zero_pp_rank_0_mp_rank_00_optim_states.pt");
    size_t nbytes = 0;
    char *bytes = read_file(shard, &nbytes);
    char *place = memmem(bytes, nbytes, factor, 2 * sizeof *factor);
    assert_non_null(place);
    *place ^= 1;
    write_file(shard, bytes, nbytes);
    const command c = COMMAND("zero_to_fp32", checkpoint, scratch_folder(), "--merge_lora",
                              "--base", lora_case("llama-z3", "base"));
    assert_contains(run_command(c, 1).err, shard);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_adapter_is_the_one_that_peft_saved),
        cmocka_unit_test(the_merge_is_that_of_peft),
        cmocka_unit_test(what_would_merge_wrongly_is_refused),
        cmocka_unit_test(a_damaged_adapter_is_not_merged),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
