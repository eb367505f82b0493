/* zero_train and zero_to_fp32 against PyTorch's runs in reference/, in every layout. It is
 * built once for each DEVICE. */
#include <limits.h>
#include <math.h>
#include <string.h>

#include "core/folders.h"
#include "tests/e2e/results.h"
#include "tests/support/programs.h"
#include "tests/support/support.h"
#include "tests/support/tables.h"

#define RATE_TOLERANCE 1e-5

typedef struct layout {
    int stage;
    int ranks;
    int accumulation;
    int pipeline_stages; /* 0 for no pipeline. */
    bool offload_optimizer;
    bool offload_param;
    bool uses_nvme;
    double kept_share; /* 1 - the offload ratio. */
    bool on_one_gpu;
} layout;

static layout read_layout(const cJSON *json)
{
    const bool has_pipeline = cz_json_get(json, "pipeline_stages") != NULL;
    return (layout){
        .stage = (int)number_in(json, "stage"),
        .ranks = (int)number_in(json, "ranks"),
        .accumulation = (int)number_in(json, "accumulation"),
        .pipeline_stages = has_pipeline ? (int)number_in(json, "pipeline_stages") : 0,
        .offload_optimizer = cJSON_IsTrue(cz_json_get(json, "offload_optimizer")),
        .offload_param = cJSON_IsTrue(cz_json_get(json, "offload_param")),
    };
}

static const char *write_config(const char *dir, const layout *l)
{
    const char *rest = strchr(read_file(scratch_format("%s/config.json", dir), NULL), '{') + 1;
    const char *device = l->uses_nvme ? "nvme" : "cpu";
    const char *nvme_path = scratch_folder();
    return scratch_file(
        "ds.json",
        scratch_format("{\"zero_optimization\": {\"stage\": %d,"
                       " \"offload_optimizer\": {\"device\": \"%s\", \"nvme_path\": \"%s\","
                       "                         \"ratio\": %g},"
                       " \"offload_param\": {\"device\": \"%s\", \"nvme_path\": \"%s\"}}, %s",
                       l->stage, l->offload_optimizer ? device : "none", nvme_path,
                       1 - l->kept_share, l->offload_param ? device : "none", nvme_path, rest));
}

static command training(const char *dir, const cJSON *info, const layout *l, const char *out)
{
    const char *ranks = scratch_format("%d", l->ranks);
    const int stages = l->pipeline_stages > 0 ? l->pipeline_stages : 1;
    const int rows = (int)number_in(info, "batch") / (l->ranks / stages) / l->accumulation;
    command c = COMMAND("zero_train");
    if (l->on_one_gpu)
        c = COMMAND(source_path("tests/gpu/on_one_gpu.sh"), ranks, program_path("zero_train"));
    c = WITH(c, "--shuffle", "false", "--logging_steps", "1", "--device", DEVICE);
    c = WITH(c, "--nproc", ranks, "--output_dir", out);
    c = WITH(c, "--pipeline_stages", scratch_format("%d", stages));
    c = WITH(c, "--deepspeed", write_config(dir, l));
    c = WITH(c, "--model_name_or_path", scratch_format("%s/model", dir));
    c = WITH(c, "--train_file", scratch_format("%s/train.jsonl", dir));
    c = WITH(c, "--per_device_train_batch_size", scratch_format("%d", rows));
    c = WITH(c, "--gradient_accumulation_steps", scratch_format("%d", l->accumulation));
    for (const cJSON *word = cz_json_get(info, "args")->child; word; word = word->next)
        c = WITH(c, word->valuestring);
    return c;
}

/* Runs the command, and returns NULL, or else what the machine lacks for it. */
static const char *train(command c, const layout *l)
{
    /* Finding out takes seconds on a real GPU, so it is not done twice. */
    static int fewest_ranks_refused = INT_MAX;
    if (!l->on_one_gpu && l->ranks >= fewest_ranks_refused)
        return "more GPUs";

    const outcome result = run_command(c, ANY_STATUS);
    if (result.exit_status == 0)
        return NULL;
    if (l->ranks > 1 && !l->on_one_gpu && strstr(result.err, "would share one GPU")) {
        fewest_ranks_refused = l->ranks;
        return "more GPUs";
    }
    if (strstr(result.err, "has no bf16 tensor cores"))
        return "a GPU with bf16";
    if (strstr(result.err, "several GPUs need NCCL"))
        return "NCCL";
    test_fail("%s", result.err);
}

static void assert_close(const cJSON *line, const cJSON *expected, const char *key, double relative)
{
    const double value = number_in(expected, key);
    assert_near(number_in(line, key), value, relative * fabs(value) + 1e-12);
}

static void check_metrics(const char *out, const cJSON *info)
{
    const cJSON *tolerance = cz_json_get(info, "tolerance");
    const cJSON *expected = cz_json_get(info, "metrics");
    cJSON *lines = read_lines(out, "metrics.jsonl");
    assert_int_equal(cJSON_GetArraySize(lines), cJSON_GetArraySize(expected));
    expected = expected->child;
    for (const cJSON *line = lines->child; line; line = line->next, expected = expected->next) {
        assert_close(line, expected, "step", 0);
        assert_close(line, expected, "learning_rate", RATE_TOLERANCE);
        assert_close(line, expected, "loss", number_in(tolerance, "loss"));
        assert_close(line, expected, "grad_norm", number_in(tolerance, "grad_norm"));
    }
    cJSON_Delete(lines);
}

static void check_weights(const char *out, const char *dir, const cJSON *info)
{
    const cJSON *tolerances = cz_json_get(cz_json_get(info, "tolerance"), "weights");
    cz_table *actual = NULL;
    cz_table *expected = NULL;
    assert_ok(cz_table_open(consolidate(out), &actual, &err));
    assert_ok(cz_table_open(scratch_format("%s/expected.safetensors", dir), &expected, &err));
    assert_int_equal(cz_table_n_entries(actual), cz_table_n_entries(expected));
    for (size_t i = 0; i < cz_table_n_entries(expected); i++) {
        const char *name = cz_table_entry(expected, i)->name;
        size_t numel = 0;
        size_t actual_numel = 0;
        const float *wanted = read_weight(expected, name, &numel);
        const float *values = read_weight(actual, name, &actual_numel);
        assert_int_equal(actual_numel, numel);
        double sum_of_squares = 0;
        for (size_t j = 0; j < numel; j++)
            sum_of_squares += pow((double)values[j] - wanted[j], 2);
        const double error = sqrt(sum_of_squares / (double)numel);
        if (!(error <= number_in(tolerances, name)))
            test_fail("%s is off by %g; the tolerance is %g", name, error,
                      number_in(tolerances, name));
    }
    cz_table_close(expected);
    cz_table_close(actual);
}

static const char *case_folder(const char *name)
{
    return source_path(scratch_format("tests/e2e/reference/%s", name));
}

/* The caller deletes it. */
static cJSON *load_case(const char *name)
{
    const char *path = scratch_format("%s/case.json", case_folder(name));
    cJSON *info = NULL;
    assert_ok(cz_json_load(cz_system_fs(), path, CZ_MIB, &info, &err));
    return info;
}

static void check_layout(const char *name, const cJSON *info, layout l)
{
    const char *dir = case_folder(name);
    const char *out = scratch_folder();
    print_message("%s: stage %d on %d ranks%s%s\n", name, l.stage, l.ranks,
                  l.offload_optimizer ? ", offload" : "", l.pipeline_stages ? ", pipeline" : "");
    const char *lack = train(training(dir, info, &l, out), &l);
    if (lack) {
        print_message("skipped: needs %s\n", lack); /* tests/gpu.sh counts these lines. */
        return;
    }
    check_metrics(out, info);
    check_weights(out, dir, info);
}

static void matches_pytorch(void **name)
{
    cJSON *info = load_case(*name);
    const cJSON *layouts = cz_json_get(info, "layouts");
    assert_true(cJSON_GetArraySize(layouts) > 0);
    for (const cJSON *json = layouts->child; json; json = json->next)
        check_layout(*name, info, read_layout(json));
    cJSON_Delete(info);
}

/* So that a machine with one GPU also tests NCCL, in each stage and each type. */
static void ranks_on_one_gpu(void **state)
{
    static const struct {
        const char *name;
        layout layout;
    } runs[] = {
        {"gpt2-plain", {.stage = 0, .ranks = 2}},
        {"gpt2-fp16", {.stage = 1, .ranks = 2}},
        {"roberta-mlm-frozen", {.stage = 2, .ranks = 3}},
        {"gpt2-bf16", {.stage = 3, .ranks = 2}},
        {"gpt2cls-offload", {.stage = 2, .ranks = 2, .offload_optimizer = true}},
        {"llama-qwen2", {.stage = 3, .ranks = 2, .offload_optimizer = true, .offload_param = true}},
        {"pipeline-trained-tied", {.stage = 1, .ranks = 4, .pipeline_stages = 2}},
        {"gemma3-windows", {.stage = 1, .ranks = 3, .pipeline_stages = 3}},
    };
    (void)state;
    if (strcmp(DEVICE, "cuda") != 0)
        skip();
    for (size_t i = 0; i < CZ_LENGTH(runs); i++) {
        layout l = runs[i].layout;
        l.accumulation = 2;
        l.on_one_gpu = true;
        cJSON *info = load_case(runs[i].name);
        check_layout(runs[i].name, info, l);
        cJSON_Delete(info);
    }
}

static void disks_and_ratios(void **state)
{
    static const struct {
        const char *name;
        layout layout;
    } runs[] = {
        {"gpt2-fp16", {.stage = 1, .ranks = 1, .uses_nvme = true}},
        {"gpt2-bf16", {.stage = 2, .ranks = 1, .kept_share = 0.5}},
        {"thaw-gradual",
         {.stage = 3, .ranks = 2, .offload_param = true, .uses_nvme = true, .kept_share = 0.4}},
    };
    (void)state;
    for (size_t i = 0; i < CZ_LENGTH(runs); i++) {
        layout l = runs[i].layout;
        l.accumulation = 2;
        l.offload_optimizer = true;
        cJSON *info = load_case(runs[i].name);
        check_layout(runs[i].name, info, l);
        cJSON_Delete(info);
    }
}

#define CASE(case_name)                                                                            \
    {                                                                                              \
        .name = (case_name), .test_func = matches_pytorch, .initial_state = (case_name)            \
    }

/* An argument is a pattern for the cases to run. */
int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE("gpt2-plain"),
        CASE("gpt2-bf16"),
        CASE("gpt2-fp16"),
        CASE("gpt2-only-biases"),
        CASE("gpt2-only-embedding"),
        CASE("gpt2-frozen-embedding"),
        CASE("gpt2-ragged"),
        CASE("thaw-gradual"),
        CASE("gpt2cls-offload"),
        CASE("llama-3-tied"),
        CASE("llama-only-embedding"),
        CASE("llama-qwen2"),
        CASE("qwen3-tied"),
        CASE("gemma3-windows"),
        CASE("phi3-fused"),
        CASE("roberta-mlm-frozen"),
        CASE("roberta-unused-pooler"),
        CASE("pipeline-frozen-tied"),
        CASE("pipeline-trained-tied"),
        cmocka_unit_test(disks_and_ratios),
        cmocka_unit_test(ranks_on_one_gpu),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
