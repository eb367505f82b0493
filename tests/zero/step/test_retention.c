/* Retained units: which stay gathered and for how long, and that they are never stale. */
#include <string.h>

#include "tests/support/ranks.h"
#include "tests/support/support.h"
#include "tests/zero/engine/fixture.h"
#include "zero/plan/retention.h"

#define NUMEL ((size_t)384)
#define TENSOR_NBYTES (2 * NUMEL)

/* As in "1-1", if units 0 and 2 are gathered. */
static bool has_gathered(const cz_engine *engine, const char *units)
{
    for (size_t unit = 0; unit < FIXTURE_N_UNITS; unit++) {
        if ((engine->units[unit].gathered != NULL) != (units[unit] == '1'))
            return false;
    }
    return true;
}

typedef struct trial {
    size_t n_tensors; /* That the budget holds. */
    const char *after_pass;
    const char *after_step;
} trial;

static cz_status follow_units(cz_engine *engine, const trial *t, cz_error *err)
{
    const char *const none = "---";
    EXPECT(has_gathered(engine, none));
    CZ_TRY(fixture_pass(engine, 1, err));
    CZ_TRY(cz_engine_end_pass(engine, err));
    EXPECT(has_gathered(engine, t->after_pass));
    CZ_TRY(cz_engine_step(engine, NULL, err));
    EXPECT(has_gathered(engine, t->after_step));
    CZ_TRY(cz_engine_freeze(engine, &(cz_freeze_change){"a.b", true}, 1, err));
    EXPECT(has_gathered(engine, none));
    return CZ_OK;
}

static cz_status run_trial(cz_comm *comm, void *context, cz_error *err)
{
    const trial *t = context;
    const fixture f = {.numel = NUMEL, .max_retained_nbytes = t->n_tensors * TENSOR_NBYTES};
    cz_engine *engine = NULL;
    CZ_TRY(fixture_create(f, comm, &engine, err));
    const cz_status status = follow_units(engine, t, err);
    cz_engine_destroy(engine);
    return status;
}

static void frozen_units_come_first_and_outlast_a_step(void **state)
{
    (void)state;
    trial trials[] = {
        {0, "---", "---"},
        {1, "1--", "1--"},
        {3, "1-1", "1--"},
        {4, "111", "1--"},
    };
    for (size_t i = 0; i < CZ_LENGTH(trials); i++)
        assert_ok(run_ranks((test_ranks){2, 0}, run_trial, &trials[i], &err));
}

/* Reads the frozen embedding, or with `writes` sets it. */
static cz_status visit_embedding(cz_engine *engine, uint16_t *values, bool writes, cz_error *err)
{
    CZ_TRY(cz_engine_acquire(engine, 0, err));
    void *weights = (void *)cz_engine_weight(engine, 0);
    memcpy(writes ? weights : values, writes ? values : weights, TENSOR_NBYTES);
    if (writes)
        CZ_TRY(cz_engine_keep_weight(engine, 0, err));
    CZ_TRY(cz_engine_release(engine, 0, err));
    return cz_engine_end_pass(engine, err);
}

static cz_status pass_without_rank_1(cz_engine *engine, const char *dir, cz_error *err)
{
    for (int steps = 0; steps <= 1; steps++) {
        if (engine->rank != 1)
            CZ_TRY(fixture_pass(engine, 1, err));
        CZ_TRY(steps ? cz_engine_step(engine, NULL, err) : cz_engine_end_pass(engine, err));
        EXPECT(has_gathered(engine, "---"));
    }
    CZ_TRY(fixture_step_and_save(engine, dir, 0, err));
    EXPECT(has_gathered(engine, "---"));
    return CZ_OK;
}

static cz_status write_and_load(cz_engine *engine, const char *dir, cz_error *err)
{
    uint16_t first[NUMEL];
    uint16_t zeros[NUMEL] = {0};
    uint16_t seen[NUMEL];
    CZ_TRY(fixture_step_and_save(engine, dir, 0, err));
    CZ_TRY(visit_embedding(engine, first, false, err));
    EXPECT(memcmp(first, zeros, sizeof first) != 0);

    CZ_TRY(visit_embedding(engine, zeros, true, err));
    CZ_TRY(cz_engine_step(engine, NULL, err));
    CZ_TRY(visit_embedding(engine, seen, false, err));
    EXPECT(memcmp(seen, zeros, sizeof seen) == 0);

    cz_load_options load = CZ_LOAD_OPTIONS_INIT;
    CZ_TRY(cz_ckpt_open(dir, NULL, &load.resume, err));
    const cz_status status = cz_engine_load(engine, &load, err);
    cz_ckpt_close(load.resume);
    CZ_TRY(status);
    CZ_TRY(visit_embedding(engine, seen, false, err));
    EXPECT(memcmp(seen, first, sizeof seen) == 0);
    return CZ_OK;
}

typedef struct script {
    cz_status (*run)(cz_engine *engine, const char *dir, cz_error *err);
    const char *dir;
} script;

static cz_status run_script(cz_comm *comm, void *context, cz_error *err)
{
    const script *s = context;
    cz_engine *engine = NULL;
    CZ_TRY(fixture_create((fixture){.numel = NUMEL, .max_retained_nbytes = CZ_GIB}, comm, &engine,
                          err));
    const cz_status status = s->run(engine, s->dir, err);
    cz_engine_destroy(engine);
    return status;
}

static void a_write_and_a_load_reach_a_retained_unit(void **state)
{
    (void)state;
    assert_ok(run_ranks((test_ranks){3, 0}, run_script, &(script){write_and_load, scratch_folder()},
                        &err));
}

static void ranks_start_a_pass_with_the_same_units_and_after_a_save_with_none(void **state)
{
    (void)state;
    script s = {pass_without_rank_1, scratch_folder()};
    assert_ok(run_ranks((test_ranks){3, 0}, run_script, &s, &err));
}

static void the_configs_budget_is_what_deepspeed_holds(void **state)
{
    (void)state;
    const struct {
        const char *keys;
        size_t gpu_numel;
        size_t cpu_numel;
    } cases[] = {
        {"", 500000000, 0},
        {"stage3_max_live_parameters: \"auto\"", 500000000, 0},
        {"stage3_max_live_parameters: 1e9", 500000000, 500000000},
        {"stage3_max_live_parameters: 70, stage3_max_reuse_distance: 1e30", 70, 70},
        {"stage3_max_reuse_distance: 100", 50, 0},
        {"max_live_parameters: 1e9, max_reuse_distance: 0", 0, 0},
    };
    for (size_t i = 0; i < CZ_LENGTH(cases); i++) {
        cz_config *config = NULL;
        cz_settings settings;
        assert_ok(cz_config_parse(scratch_format("{zero_optimization: {%s}}", cases[i].keys),
                                  &config, &err));
        assert_ok(cz_config_resolve(config, 2, &settings, &err));
        cz_config_destroy(config);
        assert_int_equal(cz_configured_retained_nbytes(&settings, true), 4 * cases[i].gpu_numel);
        assert_int_equal(cz_configured_retained_nbytes(&settings, false), 4 * cases[i].cpu_numel);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(frozen_units_come_first_and_outlast_a_step),
        cmocka_unit_test(a_write_and_a_load_reach_a_retained_unit),
        cmocka_unit_test(ranks_start_a_pass_with_the_same_units_and_after_a_save_with_none),
        cmocka_unit_test(the_configs_budget_is_what_deepspeed_holds),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
