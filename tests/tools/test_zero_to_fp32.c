#include <string.h>
#include <unistd.h>

#include "tests/support/tables.h"
#include "tests/tools/fixtures.h"

#define WHOLE "z3-w4-fp32-gpt2-tied-frozen"
#define LACKING "z3-w2-fp32-left-out-of-optimizer"

static command convert(const char *name, const char *output)
{
    return COMMAND("zero_to_fp32", deepspeed_case(name, "checkpoint"), output, "--no_sync");
}

static void every_form_holds_the_same_weights(void **state)
{
    (void)state;
    const char *expected = deepspeed_case(WHOLE, "expected.safetensors");
    const char *const names[] = {"w.safetensors", "w.bin", "w.pt", "w.pth", "w.h5", "folder"};
    for (size_t i = 0; i < CZ_LENGTH(names); i++) {
        const char *out = in(scratch_folder(), names[i]);
        assert_contains(run_command(convert(WHOLE, out), 0).out, "from fp32 masters");
        assert_equal_weights(out, expected);
    }
    const char *out = scratch_folder();
    const outcome result =
        run_command(WITH(convert(WHOLE, out), "--safe_serialization", "--max_shard_size=4KB"), 0);
    assert_contains(result.err, "no config.json");
    assert_contains(list_folder(out), "model.safetensors.index.json");
    assert_equal_weights(out, expected);
}

static void what_is_missing_needs_a_flag(void **state)
{
    (void)state;
    const char *dir = scratch_folder();
    const char *expected = deepspeed_case(LACKING, "expected.safetensors");
    const command c = convert(LACKING, in(dir, "w.bin"));
    const char *refusal = run_command(c, 1).err;
    assert_contains(refusal, "\"blocks.1.weight\", \"blocks.1.bias\"");
    assert_contains(refusal, "--base MODEL, or write the rest with --allow_missing");
    assert_string_equal(list_folder(dir), "");
    assert_contains(run_command(WITH(c, "--allow_missing"), 0).err, "warning: left out");
    assert_contains(run_command(WITH(c, "--base", expected), 0).out, "2 from the base");
    assert_equal_weights(in(dir, "w.bin"), expected);
    assert_contains(run_command(WITH(c, "--base", "org/model"), 1).err, "no folder or file");
    const command excluded = convert("z2-w2-bf16-exclude-frozen", in(dir, "w.bin"));
    assert_contains(run_command(excluded, 1).err, "may lack tensors");
    run_command(WITH(excluded, "--allow_missing"), 0);
}

static void overflow_names_the_tensor(void **state)
{
    (void)state;
    const char *base = copy_of(deepspeed_case(LACKING, "expected.safetensors"));
    cz_table *table = NULL;
    assert_ok(cz_table_open(base, &table, &err));
    const float *bias = read_weight(table, "blocks.1.bias", NULL);
    cz_table_close(table);
    size_t nbytes = 0;
    char *bytes = read_file(base, &nbytes);
    char *place = memmem(bytes, nbytes, bias, 2 * sizeof *bias);
    assert_non_null(place);
    memcpy(place, &(float){70000}, sizeof(float));
    write_file(base, bytes, nbytes);

    const char *dir = scratch_folder();
    const command c = WITH(convert(LACKING, in(dir, "w.bin")), "--base", base);
    assert_contains(run_command(WITH(c, "--dtype", "fp16"), 1).err, "\"blocks.1.bias\" has values");
    assert_string_equal(list_folder(dir), "");
    assert_null(strstr(run_command(WITH(c, "--dtype", "bf16"), 0).err, "warning"));
}

static void no_input_is_overwritten(void **state)
{
    (void)state;
    const char *run = copy_of(deepspeed_case(LACKING, "checkpoint"));
    const char *tag = in(run, read_file(in(run, "latest"), NULL));
    const char *shard = in(tag, "zero_pp_rank_0_mp_rank_00_optim_states.pt");
    const char *base = scratch_folder();
    const char *links = scratch_folder();
    copy_tree(deepspeed_case(LACKING, "expected.safetensors"), in(base, "model.safetensors"));
    assert_int_equal(symlink(shard, in(links, "soft.pt")), 0);
    assert_int_equal(link(shard, in(links, "hard.pt")), 0);
    assert_int_equal(symlink(base, in(links, "folder")), 0);

    const char *const outputs[] = {
        shard, in(tag, "new_model_states.pt"),  in(links, "soft.pt"), in(links, "hard.pt"),
        base,  in(base, "./model.safetensors"), in(links, "folder/"),
    };
    for (size_t i = 0; i < CZ_LENGTH(outputs); i++)
        assert_contains(
            run_command(COMMAND("zero_to_fp32", run, outputs[i], "--base", base), 1).err,
            "choose another OUTPUT");
    run_command(COMMAND("zero_to_fp32", run, base, "--base", in(base, "model.safetensors")), 1);
    run_command(COMMAND("zero_to_fp32", run, in(base, "other.bin"), "--base", base), 0);
    run_command(COMMAND("zero_ckpt", "verify", run), 0);
}

static void the_trainers_own_files_are_spared(void **state)
{
    (void)state;
    const char *run = copy_of(TEST_SOURCE_DIR "/tests/e2e/trainer/run/checkpoint-7");
    const command c = COMMAND("zero_to_fp32", run, in(run, "training_args.bin"));
    assert_contains(run_command(c, 1).err, "would replace");
}

static void the_output_may_go_into_the_checkpoint(void **state)
{
    (void)state;
    const char *config = "{\"dtype\": \"bfloat16\"}";
    const char *run = copy_of(deepspeed_case(WHOLE, "checkpoint"));
    const char *elsewhere = scratch_folder();
    assert_int_equal(chdir(run), 0);
    write_file("config.json", config, strlen(config));
    run_command(COMMAND("zero_to_fp32", ".", "pytorch_model.bin"), 0);
    assert_contains(run_command(COMMAND("zero_to_fp32", ".", "."), 0).err, "still says bfloat16");
    assert_string_equal(read_file("config.json", NULL), config);
    assert_equal_weights("pytorch_model.bin", deepspeed_case(WHOLE, "expected.safetensors"));
    run_command(COMMAND("zero_to_fp32", ".", elsewhere, "--dtype", "fp16"), 0);
    assert_contains(read_file(in(elsewhere, "config.json"), NULL), "\"dtype\": \"float16\"");
    assert_int_equal(chdir("/"), 0);
}

/* Mamba's config has such a limit. */
static void a_config_keeps_pythons_words_for_floats(void **state)
{
    (void)state;
    static const char config[] =
        "{\"limit\":[0.0,Infinity],\"a\\\"NaN\":\"NaN\",\"low\":-Infinity}";
    const char *base = scratch_folder();
    const char *out = scratch_folder();
    const char *run = deepspeed_case(WHOLE, "checkpoint");
    run_command(COMMAND("zero_to_fp32", run, base), 0);
    write_file(in(base, "config.json"), config, strlen(config));
    run_command(COMMAND("zero_to_fp32", run, out, "--base", base), 0);
    assert_contains(read_file(in(out, "config.json"), NULL),
                    "\"limit\":[0.0,Infinity],\n  \"a\\\"NaN\":\"NaN\",\n  \"low\":-Infinity,\n");
}

static void an_adapters_config_loses_its_byte_order_mark(void **state)
{
    (void)state;
    const char *run = copy_of(TEST_SOURCE_DIR "/tests/tools/lora/gpt2-z2/checkpoint-3");
    const char *clean = read_file(in(run, "adapter_config.json"), NULL);
    const char *marked = scratch_format("\xef\xbb\xbf%s", clean);
    write_file(in(run, "adapter_config.json"), marked, strlen(marked));
    const char *out = scratch_folder();
    run_command(COMMAND("zero_to_fp32", run, out), 0);
    assert_string_equal(read_file(in(out, "adapter_config.json"), NULL), clean);
}

static void put(const char *dir, const char *name, const char *text)
{
    write_file(in(dir, name), text, strlen(text));
}

static void a_config_may_name_the_bases_weights(void **state)
{
    (void)state;
    const char *expected = deepspeed_case(LACKING, "expected.safetensors");
    const char *base = scratch_folder();
    const char *out = scratch_folder();
    copy_tree(deepspeed_case(WHOLE, "expected.safetensors"), in(base, "model.safetensors"));
    put(base, "config.json", "{\"transformers_weights\": \"ema.safetensors\"}");
    const command c = WITH(convert(LACKING, out), "--base", base);
    assert_contains(run_command(c, 1).err, "has no ema.safetensors");
    copy_tree(expected, in(base, "ema.safetensors"));
    run_command(c, 0);
    assert_equal_weights(out, expected);
    assert_null(strstr(read_file(in(out, "config.json"), NULL), "transformers_weights"));
    run_command(WITH(convert(LACKING, in(base, "ema.safetensors")), "--base", base), 1);
    assert_contains(run_command(convert(WHOLE, base), 1).err, "transformers_weights does not fit");
}

static void a_runs_folder_keeps_the_model_of_its_results(void **state)
{
    (void)state;
    const char *run = scratch_folder();
    const char *best = in(run, "checkpoint-3");
    const char *last = in(run, "checkpoint-7");
    copy_tree(TEST_SOURCE_DIR "/tests/e2e/trainer/run/checkpoint-7", last);
    copy_tree(deepspeed_case(WHOLE, "checkpoint"), best);
    put(last, "trainer_state.json", "{\"best_model_checkpoint\": \"moved/checkpoint-3\"}");
    const command c = COMMAND("zero_to_fp32", run, run, "--safe_serialization");
    assert_contains(run_command(WITH(c, "--tag", "checkpoint-3"), 0).out,
                    "best is step 3: --tag checkpoint-3");
    assert_contains(run_command(c, 1).err, "checkpoint-3");
    run_command(COMMAND("zero_to_fp32", run, in(run, "model.safetensors")), 1);
    run_command(COMMAND("zero_to_fp32", run, in(run, "last.safetensors")), 0);
    run_command(WITH(c, "--tag", "checkpoint-3", "--exclude_frozen_parameters"), 1);
    for (int i = 0; i < 2; i++)
        run_command(COMMAND("zero_to_fp32", last, last), 0);
    run_command(COMMAND("zero_to_fp32", best, last), 1);

    put(run, "eval_results.json", "{\"step\": 7}");
    run_command(WITH(c, "--tag", "checkpoint-3"), 1);
    run_command(c, 0);
    put(run, "eval_results.json", "{\"step\": 5}");
    assert_contains(run_command(c, 1).err, "has no checkpoint there");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_form_holds_the_same_weights),
        cmocka_unit_test(what_is_missing_needs_a_flag),
        cmocka_unit_test(overflow_names_the_tensor),
        cmocka_unit_test(no_input_is_overwritten),
        cmocka_unit_test(the_trainers_own_files_are_spared),
        cmocka_unit_test(the_output_may_go_into_the_checkpoint),
        cmocka_unit_test(a_config_keeps_pythons_words_for_floats),
        cmocka_unit_test(an_adapters_config_loses_its_byte_order_mark),
        cmocka_unit_test(a_config_may_name_the_bases_weights),
        cmocka_unit_test(a_runs_folder_keeps_the_model_of_its_results),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
