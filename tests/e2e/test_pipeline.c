/* --pipeline_stages, beside the same runs on one rank. */
#include <stdlib.h>
#include <string.h>

#include "tests/e2e/results.h"
#include "tests/support/support.h"

#define CASE_DIR(name) REFERENCE_DIR "/" name

/* 60 rows make steps of 28, 28 and 4, which leave micro-batches and replicas empty. */
static command on_case(const char *dir, const char *out)
{
    const char *rows = in(dir, "train.jsonl");
    const command files =
        COMMAND("zero_train", "--model_name_or_path", in(dir, "model"), "--train_file", rows,
                "--validation_file", rows, "--test_file", rows, "--output_dir", out);
    return WITH(files, "--per_device_train_batch_size", "2", "--per_device_eval_batch_size", "7",
                "--max_steps", "4", "--logging_steps", "1", "--learning_rate", "1e-3", "--device",
                "cpu");
}

static void assert_same_numbers(const char *dir, const char *other, const char *name,
                                const char *key)
{
    cJSON *lines = read_lines(dir, name);
    cJSON *others = read_lines(other, name);
    assert_true(lines->child && cJSON_GetArraySize(lines) == cJSON_GetArraySize(others));
    for (const cJSON *a = lines->child, *b = others->child; a && b; a = a->next, b = b->next)
        assert_near(number_in(a, key), number_in(b, key), 1e-4 * (1 + number_in(b, key)));
    cJSON_Delete(others);
    cJSON_Delete(lines);
}

static void each_task_trains_evaluates_and_predicts_as_on_one_rank(void **state)
{
    (void)state;
    const struct {
        const char *dir;
        command flags;
        bool predicts;
    } cases[] = {
        {CASE_DIR("gpt2cls-offload"),
         COMMAND("--zero_stage", "3", "--lora_r", "2", "--lora_dropout", "0.2"), true},
        {CASE_DIR("roberta-unused-pooler"),
         COMMAND("--zero_stage", "1", "--gradient_checkpointing"), true},
        {CASE_DIR("llama-3-tied"),
         COMMAND("--train_only", "*.norm.*", "--unfreeze_at", "2:*embed*"), false},
    };
    for (size_t i = 0; i < CZ_LENGTH(cases); i++) {
        const char *one = scratch_folder();
        const char *four = scratch_folder();
        run_command(WITH(concat(on_case(cases[i].dir, one), cases[i].flags),
                         "--gradient_accumulation_steps", "14"),
                    0);
        run_command(WITH(concat(on_case(cases[i].dir, four), cases[i].flags),
                         "--gradient_accumulation_steps", "7", "--nproc", "4", "--pipeline_stages",
                         "2"),
                    0);
        assert_same_losses(one, four, 1e-4);
        assert_same_numbers(one, four, "metrics.jsonl", "grad_norm");
        assert_same_numbers(one, four, "eval_metrics.jsonl", "eval_loss");
        if (cases[i].predicts)
            assert_same_numbers(one, four, "predictions.jsonl", "score");
    }
}

static void a_tag_resumes_with_another_split_or_none(void **state)
{
    (void)state;
    const char *dir = CASE_DIR("pipeline-trained-tied");
    const char *whole = scratch_folder();
    const command saving =
        COMMAND("--gradient_accumulation_steps", "2", "--save_steps", "2", "--freeze", "*.wpe.*");
    run_command(
        WITH(concat(on_case(dir, whole), saving), "--nproc", "3", "--pipeline_split", "0,head"), 0);
    assert_contains(run_command(COMMAND("zero_ckpt", "inspect", whole), 0).out,
                    "3 ranks in 3 pipeline stages");
    run_command(COMMAND("zero_ckpt", "verify", whole), 0);

    const command layouts[] = {COMMAND("--nproc", "2", "--pipeline_split", "h.1"),
                               COMMAND("--nproc", "1")};
    for (size_t i = 0; i < CZ_LENGTH(layouts); i++) {
        const char *out = scratch_folder();
        run_command(WITH(concat(concat(on_case(dir, out), saving), layouts[i]),
                         "--resume_from_checkpoint", in(whole, "global_step2")),
                    0);
        assert_same_numbers(whole, out, "eval_metrics.jsonl", "eval_loss");
    }
}

static command planning(void)
{
    const char *config = "{\"model_type\": \"roberta\", \"type_vocab_size\": 1}";
    return COMMAND("zero_plan", "--config_name", scratch_file("config.json", config),
                   "--max_seq_length", "128", "--gradient_accumulation_steps", "8");
}

static const char *first_stage_of(command c)
{
    cJSON *plan = cJSON_Parse(run_command(WITH(c, "--json"), 0).out);
    const cJSON *stage = cz_json_get(cz_json_get(plan, "layouts")->child, "pipeline")->child;
    const char *units = scratch_format("%s", cz_json_get(stage, "units")->valuestring);
    cJSON_Delete(plan);
    return units;
}

static void the_split_counts_a_frozen_layer_as_cheaper(void **state)
{
    (void)state;
    const command two = WITH(planning(), "--ranks", "2", "--pipeline_stages", "2");
    assert_string_equal(first_stage_of(two), "embedding to layer 5");
    assert_string_equal(
        first_stage_of(WITH(two, "--freeze", "*.embeddings.*", "--freeze", "*.layer.[0-7].*")),
        "embedding to layer 8");
    static const char *const names[] = {"9", "layer.9", "roberta.encoder.layer.9"};
    for (size_t i = 0; i < CZ_LENGTH(names); i++)
        assert_string_equal(first_stage_of(WITH(two, "--pipeline_split", names[i])),
                            "embedding to layer 8");
    assert_string_equal(first_stage_of(WITH(two, "--pipeline_split", "lm_head")),
                        "embedding to layer 11");
}

static void the_plan_shows_each_stage_and_the_idle_share(void **state)
{
    (void)state;
    const command c = WITH(planning(), "--ranks", "8", "--pipeline_split", "3,6,9", "--train_only",
                           "*.layer.1?.*");
    assert_contains(run_command(c, 0).out, "layer 9 to head");
    cJSON *plan = cJSON_Parse(run_command(WITH(c, "--json"), 0).out);
    const cJSON *layout = cz_json_get(plan, "layouts")->child;
    double slowest = 0;
    for (const cJSON *stage = cz_json_get(layout, "pipeline")->child; stage; stage = stage->next) {
        assert_int_equal(number_in(cz_json_get(stage, "device"), "state") > 0, stage->next == NULL);
        assert_true(number_in(stage, "device_bytes") <= number_in(layout, "device_bytes"));
        slowest = number_in(stage, "work");
    }
    assert_near(number_in(plan, "idle_share"), 1 - 8 / (4 * (1 + 7 * slowest)), 1e-3);
    cJSON_Delete(plan);
}

static void an_impossible_pipeline_is_refused(void **state)
{
    (void)state;
    const struct {
        command flags;
        int status;
        const char *cause;
    } cases[] = {
        {COMMAND("--ranks", "15", "--pipeline_stages", "15"), 1, "use at most 14"},
        {COMMAND("--ranks", "3", "--pipeline_stages", "2"), 1, "start a multiple of 2 ranks"},
        {COMMAND("--pipeline_stages", "2", "--pipeline_split", "1,2"), 2, "makes 3 stages"},
        {COMMAND("--ranks", "2", "--pipeline_split", "12"), 1, "a number from 0 to 11"},
        {COMMAND("--ranks", "2", "--pipeline_split", "ayer.1"), 1, "names no layer"},
        {COMMAND("--ranks", "3", "--pipeline_split", "5", "5"), 1, "empty"},
        {COMMAND("--ranks", "2", "--pipeline_split", "embeddings"), 1, "empty"},
    };
    for (size_t i = 0; i < CZ_LENGTH(cases); i++)
        assert_contains(run_command(concat(planning(), cases[i].flags), cases[i].status).err,
                        cases[i].cause);
    assert_contains(
        run_command(WITH(from_scratch(scratch_folder()), "--pipeline_stages", "2"), 1).err,
        "start a multiple of 2 ranks");
}

/* The first stage is only the embedding, and needs next to nothing. */
static void advice_on_memory_holds_for_all_stages(void **state)
{
    (void)state;
    const char *config = scratch_file(
        "wide.json", "{\"model_type\": \"gpt2\", \"vocab_size\": 257, \"n_positions\": 16,"
                     " \"n_embd\": 512, \"n_head\": 8, \"n_layer\": 8}");
    const command c = WITH(from_scratch(scratch_folder()), "--config_name", config, "--device",
                           "cpu", "--nproc", "4", "--pipeline_split", "0", "--zero_stage", "0");
    setenv("CZ_FREE_RAM_MIB", "300", true);
    const char *hopeless = run_command(c, 1).err;
    setenv("CZ_FREE_RAM_MIB", "850", true);
    const char *mendable = run_command(c, 1).err;
    unsetenv("CZ_FREE_RAM_MIB");
    assert_contains(hopeless, "no stage makes it fit");
    assert_contains(mendable, "with ZeRO stage 2");
}

static void a_total_batch_counts_the_ranks_of_one_stage(void **state)
{
    (void)state;
    const command c = WITH(planning(), "--ranks", "4", "--per_device_train_batch_size", "1",
                           "--deepspeed", scratch_file("total.json", "{\"train_batch_size\": 16}"));
    run_command(WITH(c, "--pipeline_stages", "2"), 0);
    assert_contains(run_command(WITH(c, "--pipeline_stages", "4"), 1).err,
                    "1 rank to share out the rows");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_task_trains_evaluates_and_predicts_as_on_one_rank),
        cmocka_unit_test(a_tag_resumes_with_another_split_or_none),
        cmocka_unit_test(the_split_counts_a_frozen_layer_as_cheaper),
        cmocka_unit_test(the_plan_shows_each_stage_and_the_idle_share),
        cmocka_unit_test(an_impossible_pipeline_is_refused),
        cmocka_unit_test(advice_on_memory_holds_for_all_stages),
        cmocka_unit_test(a_total_batch_counts_the_ranks_of_one_stage),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
