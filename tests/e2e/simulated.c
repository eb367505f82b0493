#include "tests/e2e/simulated.h"

#include <ctype.h>
#include <string.h>

#include "tests/support/support.h"

static const char model[] = REFERENCE_DIR "/gpt2-plain/model";
static const char rows[] = RAGGED_ROWS;

command training(const char *out)
{
    return COMMAND("zero_train", "--device", "cuda", "--model_name_or_path", model, "--train_file",
                   rows, "--per_device_train_batch_size", "2", "--max_steps", "2", "--output_dir",
                   out);
}

const char *config_with(const char *zero_keys)
{
    return scratch_file("ds.json", scratch_format("{\"zero_optimization\": {%s}}", zero_keys));
}

outcome run_with(const char *variable, const char *value, command c, int expected_status)
{
    setenv(variable, value, true);
    const outcome result = run_command(c, ANY_STATUS);
    unsetenv(variable);
    if (result.exit_status != expected_status)
        test_fail("it ended with %d: %s", result.exit_status, result.err);
    return result;
}

/* From the summary's "in all 1.2 MiB on the GPU (1,234,567 bytes)". */
static double planned_nbytes(const char *log)
{
    double nbytes = 0;
    assert_contains(log, "on the GPU (");
    for (const char *at = strstr(log, "on the GPU ("); *at != ')'; at++)
        nbytes = isdigit((unsigned char)*at) ? 10 * nbytes + (*at - '0') : nbytes;
    return nbytes;
}

usage measure(command c)
{
    const char *dir = scratch_folder();
    const outcome result = run_with("CZ_SIM_REPORT", dir, c, 0);
    cJSON *report = NULL;
    assert_ok(
        cz_json_load(cz_system_fs(), scratch_format("%s/gpu0.json", dir), CZ_MIB, &report, &err));
    const usage u = {planned_nbytes(result.err),
                     number_in(report, "peak_nbytes"),
                     number_in(report, "n_allocations"),
                     number_in(report, "n_device_waits"),
                     number_in(report, "n_launches"),
                     number_in(report, "n_host_waits"),
                     number_in(report, "n_heuristics"),
                     number_in(report, "n_nccl_calls"),
                     result.err};
    cJSON_Delete(report);
    return u;
}

const char *made_up_rows(size_t length, bool has_labels)
{
    const char *text = "";
    for (size_t row = 0; row < 8; row++) {
        const char *ids = "7";
        for (size_t t = 1; t < length - row; t++)
            ids = scratch_format("%s, %zu", ids, 3 + (t * t + row) % 50);
        const char *label = has_labels ? scratch_format(", \"label\": %zu", row % 2) : "";
        text = scratch_format("%s{\"input_ids\": [%s]%s}\n", text, ids, label);
    }
    return scratch_file("rows.jsonl", text);
}

/* An error in a gradient shows in its norm, and at this rate in the next losses. */
void assert_same_course(const char *dir, const char *other_dir)
{
    cJSON *lines = read_lines(dir, "metrics.jsonl");
    cJSON *others = read_lines(other_dir, "metrics.jsonl");
    assert_same_losses(dir, other_dir, 2e-3);
    for (int i = 0; i < cJSON_GetArraySize(lines); i++) {
        const double norm = number_in(cJSON_GetArrayItem(others, i), "grad_norm");
        assert_near(number_in(cJSON_GetArrayItem(lines, i), "grad_norm"), norm, 0.02 * norm);
    }
    cJSON_Delete(others);
    cJSON_Delete(lines);
}
