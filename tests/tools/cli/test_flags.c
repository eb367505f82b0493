#include <stdio.h>

#include "tests/tools/cli/words.h"
#include "tools/cli/help.h"

typedef struct values {
    const char *input;
    const char *tag;
    const char *const *skips;
    bool dry_run;
    size_t n_ranks;
    int64_t limit;
    double rate;
    size_t shard_nbytes;
    int dtype;
    bool has_ranks;
    bool has_dry_run;
} values;

static const char *const dtypes[] = {"fp32", "bf16", NULL};

static const cz_flag flags[] = {
    {"INPUT", CZ_FLAG_TEXT, offsetof(values, input), .positional = true, .help = "What to read."},
    {"Choices", .type = CZ_FLAG_HEADING},
    {"tag", CZ_FLAG_TEXT, offsetof(values, tag), "TAG", "Which one.", .letter = 't'},
    {"skip", CZ_FLAG_LIST, .offset = offsetof(values, skips)},
    {"dry_run", CZ_FLAG_BOOLEAN, offsetof(values, dry_run), .letter = 'n',
     .given_offset = offsetof(values, has_dry_run)},
    {"ranks", CZ_FLAG_COUNT, offsetof(values, n_ranks), .alias = "world_size", .min = 1, .max = 64,
     .given_offset = offsetof(values, has_ranks)},
    {"limit", CZ_FLAG_INTEGER, offsetof(values, limit), .min = -1},
    {"rate", CZ_FLAG_NUMBER, .offset = offsetof(values, rate)},
    {"max_shard_size", CZ_FLAG_BYTES, offsetof(values, shard_nbytes), .min = 1},
    {"dtype", CZ_FLAG_CHOICE, offsetof(values, dtype), .choices = dtypes, .help = "The type."},
    {"report_to", .type = CZ_FLAG_IGNORED},
    {"upload", CZ_FLAG_REFUSED, .help = "copy it yourself"},
};

static const cz_command command = {
    "tool", "INPUT [flags]", "Does things.", "  tool a -t b\n", flags, CZ_LENGTH(flags),
};

static cz_status parse(const char *line, values *out, cz_args *args, cz_error *err)
{
    const words w = split_words(line);
    *out = (values){.n_ranks = 1};
    return cz_args_parse(&command, w.argc, w.argv, out, args, err);
}

static values values_of(const char *line)
{
    values v;
    cz_args args;
    assert_ok(parse(line, &v, &args, &err));
    cz_args_clear(&args);
    return v;
}

static void every_type_and_spelling_is_read(void **state)
{
    (void)state;
    values v;
    cz_args args;
    assert_ok(parse("--skip a --world-size=4 in -t x=y --limit -1 --rate 1e-3 --rate=.5 "
                    "--skip=-b --dtype BF16 --report_to none wandb --upload False",
                    &v, &args, &err));
    assert_string_equal(v.input, "in");
    assert_string_equal(v.tag, "x=y");
    assert_string_equal(v.skips[0], "a");
    assert_string_equal(v.skips[1], "-b");
    assert_null(v.skips[2]);
    assert_true(v.n_ranks == 4 && v.limit == -1 && v.rate == 0.5 && v.dtype == 1);
    assert_true(v.has_ranks);
    assert_false(v.has_dry_run);
    cz_args_clear(&args);

    assert_string_equal(values_of("-- --help").input, "--help");
    assert_int_equal(values_of("in").n_ranks, 1);
}

static void a_boolean_may_take_a_value(void **state)
{
    (void)state;
    assert_true(values_of("--dry-run in").dry_run);
    assert_true(values_of("in -n").dry_run);
    assert_true(values_of("--dry_run TRUE in").dry_run);
    assert_false(values_of("--dry_run False in").dry_run);
    assert_false(values_of("in -n --dry_run=0").dry_run);
    assert_string_equal(values_of("--dry_run 0").input, "0");
}

static void sizes_have_units(void **state)
{
    (void)state;
    assert_int_equal(values_of("in --max_shard_size 5GB").shard_nbytes, 5000000000);
    assert_int_equal(values_of("in --max_shard_size 1.5kib").shard_nbytes, 1536);
    assert_int_equal(values_of("in --max_shard_size 4096").shard_nbytes, 4096);
}

static void wrong_usage_says_what_to_do(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"", "INPUT is missing; the usage is `tool INPUT [flags]`"},
        {"a b", "unexpected argument \"b\""},
        {"a --skip x --rnaks=2", "unknown flag --rnaks; did you mean --ranks?"},
        {"a --shard", "did you mean --max_shard_size?"},
        {"a -ranks 2", "did you mean --ranks?"},
        {"a --qqqqqqqq", "`tool --help` lists the flags"},
        {"a --INPUT b", "unknown flag"},
        {"a --tag", "--tag needs a value"},
        {"a -t --dry_run", "-t needs a value"},
        {"a --tag=", "--tag is empty"},
        {"a --dry_run=maybe", "give true or false"},
        {"a --world_size 65", "--world_size is \"65\"; give a whole number from 1 to 64"},
        {"a --ranks 1.5", "whole number"},
        {"a --limit -2", "from -1 up"},
        {"a --limit 9007199254740993", "to 9007199254740991"},
        {"a --rate 0,5", "give a number"},
        {"a --rate nan", "give a number"},
        {"a --rate 1e999", "give a number"},
        {"a --rate 0x10", "give a number"},
        {"a --max_shard_size 5G", "such as 5GB"},
        {"a --dtype int8", "give fp32|bf16"},
        {"a --upload", "--upload is not supported; copy it yourself"},
    };
    for (size_t i = 0; i < CZ_LENGTH(cases); i++) {
        values v;
        cz_args args;
        assert_fails(parse(cases[i][0], &v, &args, &err), CZ_ERR_ARGUMENT, cases[i][1]);
    }
}

static const char *answer_to(const char *line)
{
    values v;
    cz_args args;
    assert_ok(parse(line, &v, &args, &err));
    const size_t nbytes = 4096;
    char *text = scratch_alloc(nbytes + 1, 1);
    FILE *stream = fmemopen(text, nbytes, "w");
    cz_args_answer(&args, stream);
    fclose(stream);
    return text;
}

static void help_and_version_win_over_mistakes(void **state)
{
    (void)state;
    const char *help = answer_to("--nonsense -h");
    assert_contains(help, "usage: tool INPUT [flags]\n\nDoes things.\n");
    assert_contains(help, "\nChoices:\n  -t, --tag TAG                 Which one.\n");
    assert_contains(help, "--dtype fp32|bf16");
    assert_contains(help, "Examples:\n  tool a -t b\n");
    assert_null(strstr(help, "upload"));
    assert_string_equal(answer_to("--version"), scratch_format("tool (czero) %s\n", cz_version()));
    assert_string_equal(answer_to("in"), "");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_type_and_spelling_is_read),
        cmocka_unit_test(a_boolean_may_take_a_value),
        cmocka_unit_test(sizes_have_units),
        cmocka_unit_test(wrong_usage_says_what_to_do),
        cmocka_unit_test(help_and_version_win_over_mistakes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
