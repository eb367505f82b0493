/* The checkpoints that earlier releases wrote, in formats/, still verify, consolidate and resume.
 */
#include <string.h>

#include "tests/e2e/results.h"
#include "tests/support/programs.h"
#include "tests/support/support.h"
#include "tests/support/tables.h"

#define FORMATS_DIR TEST_SOURCE_DIR "/tests/durability/formats"

typedef struct kept {
    const char *version;
    const char *name;
    bool is_bf16;
    bool needs_base;
} kept;

static const kept all_kept[] = {
    {"1", "two-ranks", false, false},
    {"1", "pipeline", false, false},
    {"1", "bf16", true, false},
    {"1", "left-out", false, true},
};

static const char *path_of(const kept *k, const char *name)
{
    return in(in(FORMATS_DIR, k->version), name);
}

static void assert_holds_kept_weights(const kept *k, const char *path)
{
    cz_table *expected = NULL;
    cz_table *actual = NULL;
    assert_ok(cz_table_open(in(path_of(k, k->name), "expected.safetensors"), &expected, &err));
    assert_ok(cz_table_open(path, &actual, &err));
    assert_int_equal(cz_table_n_entries(expected), 16);
    for (size_t i = 0; i < cz_table_n_entries(expected); i++) {
        const char *name = cz_table_entry(expected, i)->name;
        size_t numel = 0;
        size_t actual_numel = 0;
        const float *values = read_weight(expected, name, &numel);
        const float *actual_values = read_weight(actual, name, &actual_numel);
        assert_int_equal(actual_numel, numel);
        assert_memory_equal(actual_values, values, numel * sizeof *values);
    }
    cz_table_close(actual);
    cz_table_close(expected);
}

static void they_verify_and_consolidate(void **state)
{
    (void)state;
    for (const kept *k = all_kept; k < all_kept + CZ_LENGTH(all_kept); k++) {
        const char *path = in(scratch_folder(), "model.safetensors");
        const command c = COMMAND("zero_to_fp32", path_of(k, k->name), path, "--no_sync");
        run_command(COMMAND("zero_ckpt", "verify", path_of(k, k->name)), 0);
        run_command(k->needs_base ? WITH(c, "--base", path_of(k, "base")) : c, 0);
        assert_holds_kept_weights(k, path);
    }
}

static const char *resume(const kept *k, const char *n_steps)
{
    const char *out = scratch_folder();
    run_command(COMMAND("zero_train", "--model_name_or_path", path_of(k, "base"), "--train_file",
                        path_of(k, "train.jsonl"), "--freeze", "transformer.wte.*",
                        "--learning_rate", "3e-2", "--lr_scheduler_type", "constant",
                        "--logging_steps", "1", "--per_device_train_batch_size", "4", "--bf16",
                        k->is_bf16 ? "true" : "false", "--output_dir", out, "--max_steps", n_steps,
                        "--resume_from_checkpoint", path_of(k, k->name)),
                0);
    return out;
}

/* Step 3 shows the place in the data, and step 4 the moments. Other CPUs round in other ways. */
static void they_resume(void **state)
{
    (void)state;
    for (const kept *k = all_kept; k < all_kept + CZ_LENGTH(all_kept); k++) {
        assert_holds_kept_weights(k, in(resume(k, "2"), "model.safetensors"));
        cJSON *expected = read_lines(path_of(k, k->name), "metrics.jsonl");
        cJSON *actual = read_lines(resume(k, "4"), "metrics.jsonl");
        assert_int_equal(cJSON_GetArraySize(actual), 2);
        for (int i = 0; i < 2; i++)
            assert_near(number_in(cJSON_GetArrayItem(actual, i), "loss"),
                        number_in(cJSON_GetArrayItem(expected, 2 + i), "loss"),
                        k->is_bf16 ? 2e-2 : 1e-4);
        cJSON_Delete(actual);
        cJSON_Delete(expected);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(they_verify_and_consolidate),
        cmocka_unit_test(they_resume),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
