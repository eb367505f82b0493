#include "tests/e2e/planning.h"

#include "tests/support/ranks.h"
#include "tests/support/support.h"
#include "tools/cli/flags.h"
#include "train/args/flags.h"
#include "train/loop/trainer.h"

#define N_ROWS 72

const char *config_of(size_t n_blocks, size_t width, size_t vocab_size)
{
    return scratch_file(
        "config.json",
        scratch_format("{\"model_type\": \"gpt2\", \"n_layer\": %zu, \"n_embd\": %zu,"
                       " \"n_head\": 4, \"vocab_size\": %zu, \"n_positions\": 8}",
                       n_blocks, width, vocab_size));
}

command on_full_rows(const char *config)
{
    const char *rows = "";
    for (size_t i = 0; i < N_ROWS; i++)
        rows = scratch_format("%s{\"input_ids\": [1, 2, 3, 4, 5, 6, 7, %zu]}\n", rows, i % 24);
    return COMMAND("zero_train", "--config_name", config, "--train_file",
                   scratch_file("rows.jsonl", rows), "--per_device_train_batch_size", "1");
}

cJSON *plan_of(command c)
{
    c.words[0] = "zero_plan";
    cJSON *plan = cJSON_Parse(run_command(WITH(c, "--json"), 0).out);
    assert_non_null(plan);
    return plan;
}

const cJSON *chosen_layout(const cJSON *plan)
{
    const cJSON *layout = cz_json_get(plan, "layouts")->child;
    while (!cJSON_IsTrue(cz_json_get(layout, "chosen")))
        layout = layout->next;
    return layout;
}

typedef struct noted_run {
    cz_train_options options;
    void (*note)(cz_comm *comm, void *context);
    void *context;
} noted_run;

static cz_status train_and_note(cz_comm *comm, void *context, cz_error *err)
{
    const noted_run *run = context;
    cz_train_result result;
    CZ_TRY(cz_train(&run->options, comm, NULL, NULL, &result, err));
    run->note(comm, run->context);
    return CZ_OK;
}

void train_on_threads(command c, size_t n_ranks, size_t n_steps,
                      void (*note)(cz_comm *comm, void *context), void *context)
{
    c = WITH(c, "--max_steps", scratch_format("%zu", n_steps), "--save_strategy", "no",
             "--output_dir", scratch_folder());
    int argc = 0;
    while (c.words[argc])
        argc++;
    noted_run run = {cz_train_options_default(), note, context};
    cz_args args;
    assert_ok(
        cz_args_parse(&cz_train_command, argc, (char *const *)c.words, &run.options, &args, &err));
    assert_ok(cz_train_options_settle(&run.options, &err));
    assert_ok(run_ranks((test_ranks){.count = n_ranks}, train_and_note, &run, &err));
    cz_args_clear(&args);
}
