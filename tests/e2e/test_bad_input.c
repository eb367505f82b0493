/* Each mistake gets one message, however many ranks run, and nothing is written. */
#include <sys/resource.h>

#include "core/folders.h"
#include "core/numbers.h"
#include "tests/e2e/results.h"
#include "tests/support/programs.h"
#include "tests/support/support.h"

#define MODEL REFERENCE_DIR "/gpt2-plain/model"
#define ROWS REFERENCE_DIR "/gpt2-plain/train.jsonl"

static void assert_refused(command mistake, int exit_status, const char *text)
{
    static const char *const rank_counts[] = {"1", "3"};
    for (size_t i = 0; i < CZ_LENGTH(rank_counts); i++) {
        const char *parent = scratch_folder();
        const command good =
            COMMAND("zero_train", "--model_name_or_path", MODEL, "--train_file", ROWS, "--nproc",
                    rank_counts[i], "--output_dir", scratch_format("%s/out", parent));
        const outcome result = run_command(concat(good, mistake), exit_status);
        assert_contains(result.err, text);
        assert_int_equal(count_occurrences(result.err, "error:"), 1);
        assert_int_equal(count_occurrences(result.err, "mpirun"), 0);
        assert_string_equal(result.out, "");
        assert_string_equal(list_folder(parent), "");
    }
}

static void bad_flags(void **state)
{
    (void)state;
    assert_refused(COMMAND("--learning_rte", "1"), 2, "--learning_rate");
    assert_refused(COMMAND("--bf16", "--fp16"), 2, "--fp16");
    assert_refused(COMMAND("--freeze", "*"), 1, "nothing to train");
    assert_refused(COMMAND("--freeze", "transformer.wet.*"), 1, "transformer.wte.weight");
    assert_refused(COMMAND("--resume_from_checkpoint", scratch_folder()), 1, "holds no checkpoint");
    assert_refused(COMMAND("--output_dir", ROWS), 1, "is not a folder");
}

static void bad_configs(void **state)
{
    (void)state;
    const char *typo = scratch_file("ds.json", "{\"zero_optimization\": {\n\"stag\": 3}}");
    const char *literal = scratch_file("ds.json", "{\"gradient_clipping\": 2}");
    assert_refused(COMMAND("--deepspeed", typo), 1, "ds.json, line 2");
    assert_refused(COMMAND("--deepspeed", literal, "--max_grad_norm", "3"), 1, "--max_grad_norm");
    assert_refused(COMMAND("--deepspeed", "no-such.json"), 1, "no-such.json");
}

static void bad_models(void **state)
{
    (void)state;
    const char *config = read_file(MODEL "/config.json", NULL);
    const char *path = scratch_file("config.json", config);
    const char *dir = scratch_format("%.*s", (int)(cz_base_name(path) - path), path);
    assert_refused(COMMAND("--model_name_or_path", dir), 1, "found no model.safetensors");

    size_t nbytes = 0;
    const char *weights = read_file(MODEL "/model.safetensors", &nbytes);
    write_file(scratch_format("%s/model.safetensors", dir), weights, nbytes / 2);
    assert_refused(COMMAND("--model_name_or_path", dir), 1, "download or export it again");
    assert_refused(COMMAND("--model_name_or_path", "no/such/folder"), 1, "no/such/folder");
}

static void bad_data(void **state)
{
    (void)state;
    const char *rows =
        scratch_file("rows.jsonl", "{\"input_ids\": [1, 2]}\n{\"input_ids\": [53]}\n");
    assert_refused(COMMAND("--train_file", rows), 1, "rows.jsonl, line 2");
    assert_refused(COMMAND("--validation_file", rows), 1, "rows.jsonl, line 2");
    assert_refused(COMMAND("--train_file", scratch_file("a.txt", "some text")), 1, "tokenizer");
}

static void a_file_limit_too_low_for_mpi(void **state)
{
    (void)state;
    const command c = COMMAND("zero_train", "--model_name_or_path", MODEL, "--train_file", ROWS,
                              "--nproc", "2", "--output_dir", scratch_folder());
    struct rlimit original;
    assert_int_equal(getrlimit(RLIMIT_FSIZE, &original), 0);
    assert_int_equal(setrlimit(RLIMIT_FSIZE, &(struct rlimit){CZ_MIB, original.rlim_max}), 0);
    const outcome result = run_command(c, 1);
    assert_int_equal(setrlimit(RLIMIT_FSIZE, &original), 0);
    assert_contains(result.err, "ulimit -f");
}

static void both_programs_explain_themselves(void **state)
{
    (void)state;
    static const char *const programs[] = {"zero_train", "zero_to_fp32"};
    for (size_t i = 0; i < CZ_LENGTH(programs); i++) {
        assert_contains(run_command(COMMAND(programs[i], "--help"), 0).out, "Examples");
        assert_contains(run_command(COMMAND(programs[i], "--version"), 0).out, cz_version());
        assert_contains(run_command(COMMAND(programs[i]), 2).err, "error:");
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bad_flags),
        cmocka_unit_test(bad_configs),
        cmocka_unit_test(bad_models),
        cmocka_unit_test(bad_data),
        cmocka_unit_test(a_file_limit_too_low_for_mpi),
        cmocka_unit_test(both_programs_explain_themselves),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
