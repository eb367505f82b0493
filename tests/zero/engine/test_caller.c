/* What a caller may do to a live engine: set its hyperparameters, write weights, and load
 * in place. */
#include <math.h>
#include <string.h>

#include "tests/support/ranks.h"
#include "tests/support/support.h"
#include "tests/support/tables.h"
#include "tests/zero/engine/fixture.h"

#define NUMEL 96

typedef cz_status trial(cz_engine *engine, const char *dir, cz_error *err);

typedef struct setting {
    trial *run;
    const char *config;
    const char *dir;
} setting;

static cz_status try_on_rank(cz_comm *comm, void *context, cz_error *err)
{
    const setting *s = context;
    cz_engine *engine = NULL;
    CZ_TRY(fixture_create((fixture){.config = s->config}, comm, &engine, err));
    const cz_status status = s->run(engine, s->dir, err);
    cz_engine_destroy(engine);
    return status;
}

static void try_everywhere(trial *run)
{
    for (int i = 0; i < 8; i++) {
        setting s = {run,
                     scratch_format("{bf16: {enabled: %s}, zero_optimization: {stage: %d}}",
                                    i % 2 ? "true" : "false", i / 2),
                     scratch_folder()};
        assert_ok(run_ranks((test_ranks){3, 0}, try_on_rank, &s, &err));
    }
}

/* Collective. */
static cz_status read_live(cz_engine *engine, const char *name, cz_role role, float *dst,
                           cz_error *err)
{
    cz_table *table = NULL;
    CZ_TRY(cz_engine_open_table(engine, &table, err));
    const cz_status status =
        cz_table_read(table, cz_table_find(table, name, role), 0, NUMEL, CZ_FP32, dst, err);
    cz_table_close(table);
    CZ_TRY(status);
    return cz_engine_end_pass(engine, err);
}

static cz_status take_step(cz_engine *engine, float gradient, cz_error *err)
{
    CZ_TRY(fixture_pass(engine, gradient, err));
    return cz_engine_step(engine, NULL, err);
}

/* Group 0 is empty and keeps the config's betas, so the tensors' group needs a pass of its own. */
static cz_status set_hyperparams(cz_engine *engine, const char *dir, cz_error *err)
{
    (void)dir;
    float values[NUMEL];
    cz_update_numbers numbers = CZ_UPDATE_NUMBERS_INIT;
    CZ_TRY(cz_engine_get_numbers(engine, 1, &numbers, err));
    EXPECT(numbers.learning_rate == 1e-3 && numbers.beta2 == 0.999);
    numbers = (cz_update_numbers){sizeof numbers, 0.25, 0.5, 0.5, 0.75, 3.0 / 64};
    CZ_TRY(cz_engine_set_numbers(engine, 1, &numbers, err));
    CZ_TRY(take_step(engine, 1.0F / 64, err));

    /* The three ranks' sum equals eps, so the update is half of the rate. */
    CZ_TRY(read_live(engine, "b.w", CZ_ROLE_WEIGHT, values, err));
    EXPECT(fabs(values[7] - (pattern_value(3, 7, CZ_FP32) * 0.875 - 0.125)) < 1e-6);
    CZ_TRY(read_live(engine, "b.w", CZ_ROLE_EXP_AVG, values, err));
    EXPECT(values[7] == 1.5F / 64);

    numbers.beta1 = 1;
    EXPECT(cz_engine_set_numbers(engine, 1, &numbers, NULL) == CZ_ERR_ARGUMENT);
    EXPECT(cz_engine_set_numbers(engine, 2, NULL, NULL) == CZ_ERR_ARGUMENT);
    CZ_TRY(cz_engine_set_numbers(engine, 1, NULL, err));
    CZ_TRY(cz_engine_get_numbers(engine, 1, &numbers, err));
    EXPECT(numbers.learning_rate == 1e-3);

    numbers.learning_rate = (double)engine->rank;
    CZ_TRY(cz_engine_set_numbers(engine, 1, &numbers, err));
    EXPECT(take_step(engine, 1, err) == CZ_ERR_CONFIG && strstr(err->message, "learning rates"));
    return CZ_OK;
}

static void a_caller_sets_a_groups_numbers(void **state)
{
    (void)state;
    try_everywhere(set_hyperparams);
}

/* Sets every third element to 2, of the frozen embedding and of a tensor that trains. */
static cz_status write_weights(cz_engine *engine, const char *dir, cz_error *err)
{
    (void)dir;
    const cz_dtype dtype = engine->settings.weight_dtype;
    for (size_t tensor = 0; tensor < 2; tensor++) {
        CZ_TRY(cz_engine_acquire(engine, tensor, err));
        for (size_t i = 0; i < NUMEL; i += 3)
            cz_convert(cz_element(cz_engine_weight(engine, tensor), dtype, i), dtype, &(float){2},
                       CZ_FP32, 1);
        CZ_TRY(cz_engine_keep_weight(engine, tensor, err));
        CZ_TRY(cz_engine_release(engine, tensor, err));
    }
    CZ_TRY(take_step(engine, 0, err));
    for (size_t tensor = 0; tensor < 2; tensor++) {
        float values[NUMEL];
        CZ_TRY(read_live(engine, tensor ? "a.w" : "head", CZ_ROLE_WEIGHT, values, err));
        for (size_t i = 0; i < NUMEL; i++)
            EXPECT(values[i] == (i % 3 ? pattern_value(tensor, i, CZ_FP32) : 2));
    }
    EXPECT(cz_engine_keep_weight(engine, 1, NULL) == CZ_ERR_ARGUMENT);
    return CZ_OK;
}

static void written_weights_stay_and_the_others_keep_their_fp32_values(void **state)
{
    (void)state;
    try_everywhere(write_weights);
}

static cz_status load_tag(cz_engine *engine, const char *dir, cz_load_options options,
                          cz_error *err)
{
    options.size = sizeof options;
    CZ_TRY(cz_ckpt_open(dir, NULL, &options.resume, err));
    const cz_status status = cz_engine_load(engine, &options, err);
    cz_ckpt_close(options.resume);
    return status;
}

static cz_status go_back(cz_engine *engine, const char *dir, cz_error *err)
{
    float first[NUMEL];
    float again[NUMEL];
    CZ_TRY(fixture_step_and_save(engine, dir, 0, err));
    CZ_TRY(take_step(engine, -3, err));
    CZ_TRY(read_live(engine, "a.b", CZ_ROLE_WEIGHT, first, err));
    CZ_TRY(take_step(engine, 5, err));

    CZ_TRY(load_tag(engine, dir, (cz_load_options){0}, err));
    EXPECT(engine->step.n_steps == 1 && engine->step.n_updates == 1);
    CZ_TRY(take_step(engine, -3, err));
    CZ_TRY(read_live(engine, "a.b", CZ_ROLE_WEIGHT, again, err));
    for (size_t i = 0; i < NUMEL; i++)
        EXPECT(first[i] == again[i]);

    CZ_TRY(load_tag(engine, dir, (cz_load_options){.reset_moments = true, .keep_schedule = true},
                    err));
    CZ_TRY(read_live(engine, "a.b", CZ_ROLE_EXP_AVG_SQ, again, err));
    EXPECT(again[NUMEL - 1] == 0 && engine->tensors[2].n_updates == 0 &&
           engine->step.n_updates == 2);
    return CZ_OK;
}

static void a_live_engine_goes_back_to_a_tag(void **state)
{
    (void)state;
    try_everywhere(go_back);
}

static cz_status load_one(cz_engine *engine, cz_table *table, cz_error *err)
{
    float values[NUMEL];
    cz_load_options options = CZ_LOAD_OPTIONS_INIT;
    options.weights = table;
    CZ_TRY(pattern_add(table, "head", CZ_FP32, (cz_shape){1, {NUMEL}}, 9, err));
    EXPECT(cz_engine_load(engine, &options, err) == CZ_ERR_FORMAT && strstr(err->message, "a.w"));
    CZ_TRY(read_live(engine, "head", CZ_ROLE_WEIGHT, values, err));
    EXPECT(values[0] == pattern_value(0, 0, CZ_FP32));

    options.partial = true;
    CZ_TRY(cz_engine_load(engine, &options, err));
    CZ_TRY(read_live(engine, "embedding", CZ_ROLE_WEIGHT, values, err));
    EXPECT(values[NUMEL - 1] == pattern_value(9, NUMEL - 1, CZ_FP32));
    CZ_TRY(read_live(engine, "a.w", CZ_ROLE_WEIGHT, values, err));
    EXPECT(values[0] == pattern_value(1, 0, CZ_FP32));

    const cz_dtype dtype = engine->settings.weight_dtype;
    CZ_TRY(cz_engine_acquire(engine, 0, err));
    cz_convert(values, CZ_FP32, cz_engine_weight(engine, 0), dtype, NUMEL);
    for (size_t i = 0; i < NUMEL; i++)
        EXPECT(values[i] == pattern_value(9, i, dtype));
    CZ_TRY(cz_engine_release(engine, 0, err));
    return cz_engine_end_pass(engine, err);
}

static cz_status load_a_part(cz_engine *engine, const char *dir, cz_error *err)
{
    (void)dir;
    cz_table *table = NULL;
    CZ_TRY(pattern_table(&table, err));
    const cz_status status = load_one(engine, table, err);
    cz_table_close(table);
    return status;
}

static void a_part_of_a_model_loads_only_on_request(void **state)
{
    (void)state;
    try_everywhere(load_a_part);
}

static cz_status gather_on_rank_0(cz_comm *comm, void *context, cz_error *err)
{
    (void)context;
    cz_engine *engine = NULL;
    CZ_TRY(
        fixture_create((fixture){.config = "{zero_optimization: {stage: 3}}"}, comm, &engine, err));
    cz_status status =
        engine->rank == 0 ? cz_engine_acquire(engine, 0, err) : cz_engine_serve(engine, err);
    const float *weight = cz_engine_weight(engine, 0);
    const bool is_whole = weight && weight[NUMEL - 1] == pattern_value(0, NUMEL - 1, CZ_FP32);
    /* The others are out of the engine again, so another collective may follow. */
    status = cz_comm_agree(comm, status, err);
    cz_engine_destroy(engine);
    CZ_TRY(status);
    EXPECT(is_whole == (cz_comm_rank(comm) == 0));
    return CZ_OK;
}

static void idle_ranks_serve_one_round(void **state)
{
    (void)state;
    assert_ok(run_ranks((test_ranks){3, 0}, gather_on_rank_0, NULL, &err));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_caller_sets_a_groups_numbers),
        cmocka_unit_test(written_weights_stay_and_the_others_keep_their_fp32_values),
        cmocka_unit_test(idle_ranks_serve_one_round),
        cmocka_unit_test(a_live_engine_goes_back_to_a_tag),
        cmocka_unit_test(a_part_of_a_model_loads_only_on_request),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
