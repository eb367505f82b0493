/* Misuse and failures: each gives one error, the same on all ranks, and never a hang. */
#include <math.h>
#include <string.h>
#include <sys/wait.h>

#include "tests/support/ranks.h"
#include "tests/support/support.h"
#include "tests/support/tables.h"
#include "tests/zero/engine/fixture.h"

static const test_ranks three_ranks = {3, 0};

static void bad_declarations_are_refused(void **state)
{
    (void)state;
    cz_params *params = NULL;
    cz_param param = CZ_PARAM_INIT;
    cz_group group = CZ_GROUP_INIT;
    assert_ok(cz_params_create(&params, &err));
    param.name = "w";
    assert_fails(cz_params_add(params, &param, &err), CZ_ERR_ARGUMENT, "add its group first");
    assert_ok(cz_params_add_group(params, &group, &err));
    assert_ok(cz_params_add(params, &param, &err));
    assert_fails(cz_params_add(params, &param, &err), CZ_ERR_ARGUMENT, "\"w\" is declared twice");
    assert_fails(cz_params_tie(params, 0, "w", &err), CZ_ERR_ARGUMENT, "declared twice");
    assert_fails(cz_params_tie(params, 1, "v", &err), CZ_ERR_ARGUMENT, "add the tensor first");
    param.name = NULL;
    assert_fails(cz_params_add(params, &param, &err), CZ_ERR_ARGUMENT, "needs a name");
    param.name = "v";
    param.unit = SIZE_MAX;
    assert_fails(cz_params_add(params, &param, &err), CZ_ERR_ARGUMENT, "number units from 0");
    group.rate_factor = NAN;
    assert_fails(cz_params_add_group(params, &group, &err), CZ_ERR_ARGUMENT, "finite");

    cz_engine *engine = NULL;
    cz_config *config = NULL;
    cz_engine_options options = CZ_ENGINE_OPTIONS_INIT;
    assert_fails(cz_engine_create(&options, &engine, &err), CZ_ERR_ARGUMENT, "needs a config");
    assert_ok(cz_config_parse("{}", &config, &err));
    assert_ok(pattern_table(&options.weights, &err));
    options.config = config;
    options.params = params;
    assert_fails(cz_engine_create(&options, &engine, &err), CZ_ERR_FORMAT, "it lacks \"w\"");
    assert_ok(pattern_add(options.weights, "w", CZ_FP32, (cz_shape){1, {2}}, 0, &err));
    assert_fails(cz_engine_create(&options, &engine, &err), CZ_ERR_FORMAT,
                 "another shape in \"w\" ([2], not [])");
    assert_null(engine);
    cz_table_close(options.weights);
    cz_config_destroy(config);
    cz_params_destroy(params);
}

/* The context is the fixture of the last rank. The others have the usual one. */
static cz_status create_with_one_apart(cz_comm *comm, void *context, cz_error *err)
{
    const bool is_last = cz_comm_rank(comm) + 1 == cz_comm_n_ranks(comm);
    cz_engine *engine = NULL;
    const cz_status status =
        fixture_create(is_last ? *(fixture *)context : (fixture){0}, comm, &engine, err);
    cz_engine_destroy(engine);
    return status;
}

static void ranks_that_differ_are_told_at_the_start(void **state)
{
    (void)state;
    assert_fails(run_ranks(three_ranks, create_with_one_apart, &(fixture){.numel = 95}, &err),
                 CZ_ERR_CONFIG, "rank 2 and rank 0 differ in their declared parameters");
    assert_fails(run_ranks(three_ranks, create_with_one_apart, &(fixture){.config = "{}"}, &err),
                 CZ_ERR_CONFIG, "differ in their configs");
    assert_fails(
        run_ranks(three_ranks, create_with_one_apart, &(fixture){.all_frozen = true}, &err),
        CZ_ERR_CONFIG, "rank 2: nothing to train: all 4 parameters are frozen");
}

typedef enum mistake {
    ABORTS,
    RELEASES_TOO_OFTEN,
    KEEPS_A_UNIT,
    NAMES_NO_UNIT,
    NAMES_NO_TENSOR,
    ENDS_ITS_PASS_ALONE,
} mistake;

static cz_status make_mistake(cz_engine *engine, mistake m, cz_error *err)
{
    switch (m) {
    case ABORTS:
        return cz_engine_abort(engine, cz_fail(err, CZ_ERR_IO, "the data is gone"), err);
    case RELEASES_TOO_OFTEN:
        return cz_engine_release(engine, 1, err);
    case KEEPS_A_UNIT:
        return cz_engine_acquire(engine, 1, err);
    case NAMES_NO_UNIT:
        return cz_engine_acquire(engine, FIXTURE_N_UNITS, err);
    case NAMES_NO_TENSOR:
        return cz_engine_gradient(engine, FIXTURE_N_TENSORS, &(cz_gradient){0}, err);
    default:
        return cz_engine_end_pass(engine, err);
    }
}

static cz_status err_on_rank_1(cz_comm *comm, void *context, cz_error *err)
{
    cz_engine *engine = NULL;
    CZ_TRY(fixture_create((fixture){0}, comm, &engine, err));
    cz_status status = cz_comm_rank(comm) == 1 ? make_mistake(engine, *(mistake *)context, err)
                                               : fixture_pass(engine, 1, err);
    if (status == CZ_OK)
        status = cz_engine_step(engine, NULL, err);
    const bool stays_stopped = cz_engine_step(engine, NULL, NULL) == status &&
                               cz_engine_acquire(engine, 0, NULL) == status &&
                               !cz_engine_weight(engine, 0);
    cz_engine_destroy(engine);
    EXPECT(stays_stopped);
    return status;
}

static void one_ranks_mistake_stops_all(void **state)
{
    (void)state;
    static const char *const messages[] = {
        [ABORTS] = "rank 1: the data is gone",
        [RELEASES_TOO_OFTEN] = "rank 1: unit 1 is not acquired",
        [KEEPS_A_UNIT] = "rank 1: unit 1 is still acquired",
        [NAMES_NO_UNIT] = "rank 1: there is no unit 3",
        [NAMES_NO_TENSOR] = "rank 1: there is no tensor 4",
        [ENDS_ITS_PASS_ALONE] = "rank 0 tried to step while rank 1 tried to end a pass",
    };
    for (mistake m = 0; m < CZ_LENGTH(messages); m++)
        assert_fails(run_ranks(three_ranks, err_on_rank_1, &m, &err),
                     m == ABORTS ? CZ_ERR_IO : CZ_ERR_ARGUMENT, messages[m]);
}

static void overflow_lowers_the_scale_down_to_its_floor(void **state)
{
    (void)state;
    cz_engine *engine = NULL;
    cz_step_result result = CZ_STEP_RESULT_INIT;
    const fixture f = {
        .config = "{\"fp16\": {\"enabled\": true, \"initial_scale_power\": 2, \"hysteresis\": 1}}"};
    assert_ok(fixture_create(f, NULL, &engine, &err));
    for (size_t step = 1; step <= 2; step++) {
        cz_engine_info info = CZ_ENGINE_INFO_INIT;
        assert_ok(fixture_pass(engine, 1e6F, &err));
        assert_ok(cz_engine_step(engine, &result, &err));
        cz_engine_get_info(engine, &info);
        assert_int_equal(result.outcome, CZ_STEP_OVERFLOW);
        assert_true(info.loss_scale == 4 >> step && info.n_steps == step && info.n_skipped == step);
    }
    for (size_t step = 3; step < 12; step++) {
        assert_ok(fixture_pass(engine, NAN, &err));
        assert_ok(cz_engine_step(engine, &result, &err));
    }
    assert_ok(fixture_pass(engine, NAN, &err));
    assert_fails(cz_engine_step(engine, &result, &err), CZ_ERR_NUMERIC, "up to step 12",
                 "at its floor", "train in bf16");
    cz_engine_destroy(engine);
}

/* Nine skips, a good step, and then skips until the engine gives up. */
static cz_status diverge_on_rank_2(cz_comm *comm, void *context, cz_error *err)
{
    const fixture *f = context;
    cz_engine *engine = NULL;
    cz_status status = fixture_create((fixture){.config = f->config}, comm, &engine, err);
    for (size_t step = 1; step <= 30 && status == CZ_OK; step++) {
        status = fixture_pass(engine, cz_comm_rank(comm) == 2 && step != 10 ? NAN : 1, err);
        if (status == CZ_OK)
            status = cz_engine_step(engine, NULL, err);
    }
    cz_save_options options = CZ_SAVE_OPTIONS_INIT;
    options.dir = f->resume_dir;
    const bool can_save = engine && cz_engine_save(engine, &options, NULL) == CZ_OK;
    cz_engine_destroy(engine);
    EXPECT(can_save);
    return status;
}

static void ten_skips_in_a_row_end_a_run_with_its_state_intact(void **state)
{
    (void)state;
    static const char *const configs[] = {
        "{\"zero_optimization\": {\"stage\": 1}}",
        "{\"bf16\": {\"enabled\": true}, \"zero_optimization\": {\"stage\": 3}}",
        "{\"fp16\": {\"enabled\": true, \"loss_scale\": 1}}",
    };
    for (size_t i = 0; i < CZ_LENGTH(configs); i++) {
        fixture f = {.config = configs[i], .resume_dir = scratch_folder()};
        assert_fails(run_ranks(three_ranks, diverge_on_rank_2, &f, &err), CZ_ERR_NUMERIC,
                     "10 steps in a row were skipped, up to step 20",
                     "the gradient of \"a.w\" is not finite on rank 2");
        cz_ckpt *ckpt = NULL;
        assert_ok(cz_ckpt_open(f.resume_dir, NULL, &ckpt, &err));
        /* The one update moved each weight by the default rate. */
        assert_near(*read_weight(cz_ckpt_table(ckpt), "a.w", NULL),
                    pattern_value(1, 0, CZ_FP32) - 1e-3, 1e-6);
        cz_ckpt_close(ckpt);
    }
}

static cz_status overflow_in_the_sum(cz_comm *comm, void *context, cz_error *err)
{
    cz_engine *engine = NULL;
    cz_step_result result = CZ_STEP_RESULT_INIT;
    CZ_TRY(fixture_create((fixture){.config = context}, comm, &engine, err));
    cz_status status = fixture_pass(engine, 60000, err);
    if (status == CZ_OK)
        status = cz_engine_step(engine, &result, err);
    if (status == CZ_OK && result.notice)
        status = cz_fail(err, CZ_ERR_NUMERIC, "%s", result.notice);
    cz_engine_destroy(engine);
    return status;
}

static void no_rank_is_blamed_for_a_sum_that_overflows(void **state)
{
    (void)state;
    char config[] = "{\"fp16\": {\"enabled\": true}, \"zero_optimization\": {\"stage\": 2}}";
    assert_fails(run_ranks(three_ranks, overflow_in_the_sum, config, &err), CZ_ERR_NUMERIC,
                 "\"a.w\" is finite on each rank, but its sum is not");
}

static void an_unused_tensor_is_named_once(void **state)
{
    (void)state;
    cz_engine *engine = NULL;
    assert_ok(fixture_create((fixture){0}, NULL, &engine, &err));
    for (size_t step = 0; step < 2; step++) {
        cz_gradient gradient;
        cz_step_result result = CZ_STEP_RESULT_INIT;
        assert_ok(cz_engine_gradient(engine, 1, &gradient, &err));
        memset(gradient.data, 0, 96 * cz_dtype_nbytes(CZ_BF16));
        assert_ok(cz_engine_step(engine, &result, &err));
        if (step > 0) {
            assert_null(result.notice);
        } else {
            assert_contains(result.notice, "\"a.b\", \"b.w\" got no gradient on any rank");
            assert_contains(result.notice, "freezing");
        }
    }
    cz_engine_destroy(engine);
}

static void an_unused_tensor_is_an_error_only_on_request(void **state)
{
    (void)state;
    cz_engine *engine = NULL;
    cz_gradient gradient;
    const fixture f = {
        .config = "{\"zero_optimization\": {\"stage\": 2, \"ignore_unused_parameters\": false}}"};
    assert_ok(fixture_create(f, NULL, &engine, &err));
    assert_ok(fixture_pass(engine, 1, &err));
    assert_ok(cz_engine_step(engine, NULL, &err));
    assert_null(cz_engine_weight(engine, 1));
    assert_ok(cz_engine_gradient(engine, 1, &gradient, &err));
    assert_fails(cz_engine_step(engine, NULL, &err), CZ_ERR_CONFIG, "\"a.b\" got no gradient");
    cz_engine_destroy(engine);
}

static void a_forked_child_leaves_the_disk_alone(void **state)
{
    (void)state;
    const char *config = scratch_format("{bf16: {enabled: true}, zero_optimization: {stage: 2,"
                                        " offload_optimizer: {device: nvme, nvme_path: \"%s\"}}}",
                                        scratch_folder());
    cz_engine *engine = NULL;
    assert_ok(fixture_create((fixture){.config = config}, NULL, &engine, &err));
    const pid_t child = fork();
    if (child == 0) {
        alarm(20);
        const cz_status status = cz_engine_step(engine, NULL, NULL);
        cz_engine_destroy(engine);
        _exit(status != CZ_ERR_ARGUMENT);
    }
    int wait_status = -1;
    assert_int_equal(waitpid(child, &wait_status, 0), child);
    assert_int_equal(wait_status, 0);

    cz_table *table = NULL;
    assert_ok(cz_engine_open_table(engine, &table, &err));
    assert_near(read_weight(table, "a.w", NULL)[5], pattern_value(1, 5, CZ_FP32), 0);
    cz_table_close(table);
    cz_engine_destroy(engine);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bad_declarations_are_refused),
        cmocka_unit_test(ranks_that_differ_are_told_at_the_start),
        cmocka_unit_test(one_ranks_mistake_stops_all),
        cmocka_unit_test(overflow_lowers_the_scale_down_to_its_floor),
        cmocka_unit_test(ten_skips_in_a_row_end_a_run_with_its_state_intact),
        cmocka_unit_test(no_rank_is_blamed_for_a_sum_that_overflows),
        cmocka_unit_test(an_unused_tensor_is_named_once),
        cmocka_unit_test(an_unused_tensor_is_an_error_only_on_request),
        cmocka_unit_test(a_forked_child_leaves_the_disk_alone),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
