#include "tests/e2e/results.h"

#include <string.h>

#include "tests/support/programs.h"
#include "tests/support/support.h"

static const char byte_tokenizer[] = TEST_SOURCE_DIR "/tools/demo/small-model";

const char *text_file(void)
{
    static const char *path;
    const char *text = "";
    for (int i = 0; i < 12; i++)
        text = scratch_format("%sThe tide turns at %d o'clock.\n", text, i % 10);
    return path ? path : (path = scratch_file("tides.txt", text));
}

command from_scratch(const char *out)
{
    const char *config = scratch_file(
        "tiny.json", "{\"model_type\": \"gpt2\", \"vocab_size\": 257, \"n_positions\": 16,"
                     " \"n_embd\": 16, \"n_head\": 2, \"n_layer\": 2}");
    return COMMAND("zero_train", "--config_name", config, "--tokenizer_name", byte_tokenizer,
                   "--train_file", text_file(), "--output_dir", out, "--learning_rate", "1e-2",
                   "--per_device_train_batch_size", "4", "--max_steps", "8");
}

cJSON *read_lines(const char *dir, const char *name)
{
    cJSON *lines = cJSON_CreateArray();
    const char *text = read_file(scratch_format("%s/%s", dir, name), NULL);
    for (const char *end; (end = strchr(text, '\n')); text = end + 1) {
        cJSON *line = NULL;
        assert_ok(cz_json_parse(text, (size_t)(end - text), name, 1, &line, &err));
        cJSON_AddItemToArray(lines, line);
    }
    assert_string_equal(text, "");
    return lines;
}

double number_in(const cJSON *object, const char *key)
{
    const cJSON *value = cz_json_get(object, key);
    if (!value || !cJSON_IsNumber(value))
        test_fail("\"%s\" is missing or no number", key);
    return value->valuedouble;
}

const char *consolidate(const char *dir)
{
    const char *path = scratch_format("%s/model.safetensors", scratch_folder());
    run_command(COMMAND("zero_to_fp32", dir, path, "--no_sync"), 0);
    return path;
}

void assert_same_file(const char *path, const char *other_path)
{
    size_t nbytes = 0;
    size_t other_nbytes = 0;
    const char *bytes = read_file(path, &nbytes);
    const char *other_bytes = read_file(other_path, &other_nbytes);
    if (nbytes != other_nbytes || memcmp(bytes, other_bytes, nbytes) != 0)
        test_fail("%s and %s differ", path, other_path);
}

void assert_same_losses(const char *dir, const char *other_dir, double relative)
{
    cJSON *lines = read_lines(dir, "metrics.jsonl");
    cJSON *others = read_lines(other_dir, "metrics.jsonl");
    assert_int_equal(cJSON_GetArraySize(lines), cJSON_GetArraySize(others));
    assert_true(cJSON_GetArraySize(lines) > 1);
    for (const cJSON *a = lines->child, *b = others->child; a; a = a->next, b = b->next) {
        assert_near(number_in(a, "step"), number_in(b, "step"), 0);
        assert_near(number_in(a, "loss"), number_in(b, "loss"), relative * number_in(b, "loss"));
    }
    cJSON_Delete(others);
    cJSON_Delete(lines);
}
