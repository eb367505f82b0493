#include <math.h>
#include <string.h>

#include "core/json.h"
#include "tests/support/tables.h"
#include "tests/tools/fixtures.h"

#define TIED "z3-w4-fp32-gpt2-tied-frozen"

static void assert_json(const char *text)
{
    cJSON *root = NULL;
    assert_ok(cz_json_parse(text, strlen(text), "stdout", 1, &root, &err));
    cJSON_Delete(root);
}

/* A safetensors file of one tensor. */
static const char *file_of(const char *name, const char *dtype, size_t numel, const void *data,
                           size_t nbytes)
{
    char *bytes = scratch_format("12345678%-200s%*s",
                                 scratch_format("{\"%s\":{\"dtype\":\"%s\",\"shape\":[%zu],"
                                                "\"data_offsets\":[0,%zu]}}",
                                                name, dtype, numel, nbytes),
                                 (int)nbytes, "");
    memcpy(bytes, &(uint64_t){200}, 8);
    memcpy(bytes + 208, data, nbytes);
    const char *path = in(scratch_folder(), "w.safetensors");
    write_file(path, bytes, 208 + nbytes);
    return path;
}

#define FILE_OF(name, dtype, type, ...)                                                            \
    file_of((name), (dtype), CZ_LENGTH(((type[]){__VA_ARGS__})), (type[]){__VA_ARGS__},            \
            sizeof((type[]){__VA_ARGS__}))

static const char *diff(const char *a, const char *b, int exit_status)
{
    assert_json(run_command(COMMAND("zero_ckpt", "diff", a, b, "--json"), exit_status).out);
    return run_command(COMMAND("zero_ckpt", "diff", a, b), exit_status).out;
}

static void inspect_tells_of_the_run_and_its_tensors(void **state)
{
    (void)state;
    const command c = COMMAND("zero_ckpt", "inspect", deepspeed_case(TIED, "checkpoint"));
    assert_contains(run_command(c, 0).out, "stage 3, 4 ranks");
    assert_contains(run_command(c, 0).out, "frozen  tied to transformer.wte.weight");
    const char *json = run_command(WITH(c, "--json"), 0).out;
    assert_json(json);
    assert_contains(json, "\"ranks\": 4");
    assert_contains(json, "\"trainable\": false, \"kind\": \"frozen\"");
    assert_contains(run_command(WITH(c, "-t", "absent"), 1).err, "no tag \"absent\"");
}

static void names_cannot_steer_a_terminal(void **state)
{
    (void)state;
    const char *path = FILE_OF("a\\u001b\\\"\\ud83d\\ude00", "F32", float, 1);
    const command c = COMMAND("zero_ckpt", "inspect", path);
    assert_contains(run_command(c, 0).out, "a\\x1b\"\xf0\x9f\x98\x80");
    assert_contains(run_command(WITH(c, "--json"), 0).out, "\"a\\u001b\\\"\\ud83d\\ude00\"");
    assert_contains(diff(path, FILE_OF("b", "F32", float, 1), 1), "a\\x1b");
}

static void verify_names_each_bad_file(void **state)
{
    (void)state;
    const char *run = copy_of(deepspeed_case(TIED, "checkpoint"));
    const char *tag = in(run, read_file(in(run, "latest"), NULL));
    const command c = COMMAND("zero_ckpt", "verify", run);
    assert_contains(run_command(c, 0).out, "no fault in 8 files");
    for (size_t rank = 1; rank < 3; rank++) {
        const char *shard =
            scratch_format("%s/zero_pp_rank_%zu_mp_rank_00_optim_states.pt", tag, rank);
        size_t nbytes = 0;
        char *bytes = read_file(shard, &nbytes);
        bytes[nbytes / 2] ^= 1;
        write_file(shard, bytes, nbytes);
        assert_contains(run_command(c, 1).out, shard);
    }
    assert_contains(run_command(c, 1).out, "2 bad of 8 files");
    assert_contains(
        run_command(COMMAND("zero_ckpt", "verify", FILE_OF("a", "F32", float, 1)), 0).out,
        "no checksum in 1");
}

static void verify_goes_on_past_a_file_that_the_rest_depends_on(void **state)
{
    (void)state;
    const char *tag = copy_of(TEST_SOURCE_DIR "/tests/e2e/trainer/run/checkpoint-7/global_step7");
    const char *model = scratch_folder();
    run_command(COMMAND("zero_to_fp32", tag, model, "--max_shard_size", "30KB"), 0);
    const char *const files[][3] = {
        {tag, "mp_rank_00_model_states.pt", "zero_pp_rank_1_mp_rank_00_optim_states.pt"},
        {model, "pytorch_model-00001-of-00003.bin", "pytorch_model-00003-of-00003.bin"},
    };
    for (size_t i = 0; i < CZ_LENGTH(files); i++) {
        const char *cut = in(files[i][0], files[i][1]);
        const char *changed = in(files[i][0], files[i][2]);
        size_t nbytes = 0;
        write_file(cut, read_file(cut, NULL), 100);
        char *bytes = read_file(changed, &nbytes);
        bytes[nbytes / 2] ^= 1;
        write_file(changed, bytes, nbytes);
        const char *out = run_command(COMMAND("zero_ckpt", "verify", files[i][0]), 1).out;
        assert_contains(out, cut);
        assert_contains(out, changed);
        assert_contains(out, "2 bad of 3 files");
    }
}

static void diff_goes_by_value(void **state)
{
    (void)state;
    const char *a = FILE_OF("w", "F32", float, 1, NAN, 0.0F, INFINITY);
    diff(a, FILE_OF("w", "F64", double, 1, -NAN, -0.0, INFINITY), 0);
    assert_contains(diff(a, FILE_OF("w", "F32", float, 1.25F, 2, 0, INFINITY), 1),
                    "w: 2 of 4 elements differ, by up to 0.25, 1 with a NaN");
    assert_contains(diff(a, FILE_OF("w", "F32", float, 1), 1), "w: [4] in A, [1] in B");
    assert_contains(diff(a, FILE_OF("v", "F32", float, 1), 1),
                    "w: only in A\nv: only in B\n2 of 2");
    diff(FILE_OF("w", "I8", int8_t, -3), FILE_OF("w", "F32", float, -3), 0);
    assert_contains(diff(FILE_OF("w", "I64", int64_t, INT64_MAX),
                         FILE_OF("w", "I64", int64_t, INT64_MAX - 1), 1),
                    "by up to 1\n");
}

static void diff_looks_at_each_name_of_a_tie(void **state)
{
    (void)state;
    const char *untied = copy_of(deepspeed_case(TIED, "expected.safetensors"));
    const char *run = deepspeed_case(TIED, "checkpoint");
    diff(untied, run, 0);
    assert_contains(diff(run, FILE_OF("w", "F32", float, 1), 1),
                    "lm_head.weight: only in A, as another name of transformer.wte.weight");
    cz_table *table = NULL;
    assert_ok(cz_table_open(untied, &table, &err));
    const size_t offset = cz_table_find(table, "lm_head.weight", CZ_ROLE_WEIGHT)->key;
    cz_table_close(table);
    size_t nbytes = 0;
    char *bytes = read_file(untied, &nbytes);
    bytes[offset] ^= 1;
    write_file(untied, bytes, nbytes);
    assert_contains(diff(untied, run, 1), "lm_head.weight: 1 of");
    assert_contains(diff(run, untied, 1), "\n1 of");
}

static void diff_takes_the_moments_of_two_checkpoints(void **state)
{
    (void)state;
    const char *run = deepspeed_case("z1-w1-fp32-gpt2-tags", "checkpoint");
    assert_contains(diff(run, run, 0), "moments included");
    const command c = COMMAND("zero_ckpt", "diff", run, run, "--tag_b", "global_step1");
    assert_contains(run_command(c, 1).out, "(exp_avg_sq)");
    assert_null(strstr(run_command(WITH(c, "--weights_only"), 1).out, "exp_avg"));
}

static void usage_is_explained(void **state)
{
    (void)state;
    assert_contains(run_command(COMMAND("zero_ckpt", "--help"), 0).out, "Examples");
    assert_contains(run_command(COMMAND("zero_ckpt", "diff", "--help"), 0).out, "--weights_only");
    assert_contains(run_command(COMMAND("zero_ckpt", "--version"), 0).out, cz_version());
    run_command(COMMAND("zero_ckpt"), 2);
    assert_contains(run_command(COMMAND("zero_ckpt", "verfy", "a"), 2).err, "verify");
    assert_contains(run_command(COMMAND("zero_ckpt", "diff", "a"), 2).err, "B is missing");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(inspect_tells_of_the_run_and_its_tensors),
        cmocka_unit_test(names_cannot_steer_a_terminal),
        cmocka_unit_test(verify_names_each_bad_file),
        cmocka_unit_test(verify_goes_on_past_a_file_that_the_rest_depends_on),
        cmocka_unit_test(diff_goes_by_value),
        cmocka_unit_test(diff_looks_at_each_name_of_a_tie),
        cmocka_unit_test(diff_takes_the_moments_of_two_checkpoints),
        cmocka_unit_test(usage_is_explained),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
