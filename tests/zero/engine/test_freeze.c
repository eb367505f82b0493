/* Changing the frozen set: refusals, what freezing saves, and tensors of several chunks.
 * test_property.c checks the values. */
#include <stdio.h>
#include <string.h>

#include "ckpt/table/table.h"
#include "core/memory.h"
#include "tests/support/ranks.h"
#include "tests/support/support.h"
#include "tests/support/tables.h"
#include "tests/zero/engine/fixture.h"

#define N_TENSORS 100
#define NUMEL ((size_t)4096)
#define N_LARGE_TENSORS 3
#define LARGE_NUMEL (2 * CZ_CHUNK_NUMEL + 1001)
#define BF16_ONE 0x3f80

typedef enum mistake {
    MISSPELLS,
    FREEZES_ALL,
    HAS_A_GRADIENT,
    DISAGREES,
} mistake;

static cz_status request_on_rank_1(cz_engine *engine, mistake m, cz_error *err)
{
    cz_freeze_change changes[] = {{"a.w", true}, {"a.b", true}, {"b.w", false}};
    if (m == HAS_A_GRADIENT)
        CZ_TRY(fixture_pass(engine, 1, err));
    if (engine->rank == 1) {
        changes[0].name = m == MISSPELLS ? "a.x" : "a.w";
        changes[1].frozen = m != DISAGREES;
        changes[2].frozen = m == FREEZES_ALL;
    }
    return cz_engine_freeze(engine, changes, CZ_LENGTH(changes), err);
}

static cz_status be_refused(cz_comm *comm, void *context, cz_error *err)
{
    cz_engine *engine = NULL;
    cz_param param = CZ_PARAM_INIT;
    CZ_TRY(fixture_create((fixture){0}, comm, &engine, err));
    const cz_status status = request_on_rank_1(engine, *(mistake *)context, err);
    const bool is_unchanged = cz_params_get(cz_engine_params(engine), 1, &param) && !param.frozen &&
                              strcmp(param.name, "a.w") == 0;
    const bool goes_on =
        fixture_pass(engine, 1, NULL) == CZ_OK && cz_engine_step(engine, NULL, NULL) == CZ_OK;
    cz_engine_destroy(engine);
    EXPECT(is_unchanged && goes_on);
    return status;
}

static void a_refused_request_changes_nothing(void **state)
{
    (void)state;
    static const struct {
        cz_status status;
        const char *message;
    } refusals[] = {
        [MISSPELLS] = {CZ_ERR_ARGUMENT, "rank 1: there is no tensor \"a.x\""},
        [FREEZES_ALL] = {CZ_ERR_CONFIG, "nothing would be left to train"},
        [HAS_A_GRADIENT] = {CZ_ERR_ARGUMENT, "freeze or unfreeze after the step"},
        [DISAGREES] = {CZ_ERR_CONFIG, "rank 1 and rank 0 differ in their frozen tensors"},
    };
    for (mistake m = 0; m < CZ_LENGTH(refusals); m++)
        assert_fails(run_ranks((test_ranks){3, 0}, be_refused, &m, &err), refusals[m].status,
                     refusals[m].message);
}

/* Counts the bytes of gradients that a rank hands to reductions. */
typedef struct tap {
    cz_collectives inner;
    size_t nbytes;
} tap;

static cz_status tap_reduce(void *context, const cz_reduction *reduction, cz_stream *stream,
                            cz_error *err)
{
    tap *t = context;
    t->nbytes += reduction->shard_numel * cz_dtype_nbytes(reduction->whole_dtype);
    return t->inner.reduce_scatter(t->inner.context, reduction, stream, err);
}

static cz_status tap_gather(void *context, const cz_gathering *gathering, cz_stream *stream,
                            cz_error *err)
{
    const tap *t = context;
    return t->inner.all_gather(t->inner.context, gathering, stream, err);
}

static cz_status step_with_all(cz_engine *engine, cz_error *err)
{
    for (size_t i = 0; i < N_TENSORS; i++) {
        cz_gradient gradient;
        CZ_TRY(cz_engine_gradient(engine, i, &gradient, err));
        if (gradient.data)
            memset(gradient.data, 0, NUMEL * sizeof(uint16_t));
    }
    return cz_engine_step(engine, NULL, err);
}

static cz_status compare_costs(cz_engine *engine, cz_error *err)
{
    tap t = {.inner = engine->collectives};
    engine->collectives = (cz_collectives){&t, tap_gather, tap_reduce, NULL};
    CZ_TRY(step_with_all(engine, err));
    const size_t reduced_nbytes = t.nbytes;
    const size_t state_nbytes = engine->plan.state_nbytes;

    cz_freeze_change changes[N_TENSORS];
    cz_param param = CZ_PARAM_INIT;
    for (size_t i = 0; cz_params_get(cz_engine_params(engine), i, &param); i++)
        changes[i] = (cz_freeze_change){param.name, i != 42};
    CZ_TRY(cz_engine_freeze(engine, changes, N_TENSORS, err));
    t.nbytes = 0;
    CZ_TRY(step_with_all(engine, err));
    EXPECT(t.nbytes > 0 && 100 * t.nbytes == reduced_nbytes);
    EXPECT(100 * engine->plan.state_nbytes == state_nbytes);
    return CZ_OK;
}

/* A model in bf16 of equal tensors, ten to a unit, and what to do with its engine. */
typedef struct trial {
    int stage;
    size_t n_tensors;
    size_t numel;
    cz_status (*run)(cz_engine *engine, cz_error *err);
} trial;

static cz_status run_trial(cz_comm *comm, void *context, cz_error *err)
{
    const trial *t = context;
    char text[128];
    cz_engine_options options = CZ_ENGINE_OPTIONS_INIT;
    cz_config *config = NULL;
    cz_params *params = NULL;
    cz_engine *engine = NULL;
    cz_status status;

    snprintf(text, sizeof text, "{bf16: {enabled: true}, zero_optimization: {stage: %d}}",
             t->stage);
    CZ_TRY_CLEANUP(cz_config_parse(text, &config, err));
    CZ_TRY_CLEANUP(pattern_table(&options.weights, err));
    CZ_TRY_CLEANUP(cz_params_create(&params, err));
    CZ_TRY_CLEANUP(cz_params_add_group(params, &(cz_group)CZ_GROUP_INIT, err));
    for (size_t i = 0; i < t->n_tensors; i++) {
        snprintf(text, sizeof text, "layer.%zu", i);
        const cz_param param = {sizeof param, text, {1, {t->numel}}, .unit = i / 10};
        CZ_TRY_CLEANUP(cz_params_add(params, &param, err));
        CZ_TRY_CLEANUP(pattern_add(options.weights, text, CZ_FP32, param.shape, i, err));
    }
    options.config = config;
    options.params = params;
    options.comm = comm;
    CZ_TRY_CLEANUP(cz_engine_create(&options, &engine, err));
    status = t->run(engine, err);

cleanup:
    cz_engine_destroy(engine);
    cz_params_destroy(params);
    cz_table_close(options.weights);
    cz_config_destroy(config);
    return status;
}

static void one_percent_that_trains_costs_one_percent(void **state)
{
    (void)state;
    for (int stage = 0; stage <= 3; stage++) {
        trial t = {stage, N_TENSORS, NUMEL, compare_costs};
        assert_ok(run_ranks((test_ranks){4, 0}, run_trial, &t, &err));
    }
}

static cz_status step_unevenly(cz_engine *engine, cz_error *err)
{
    for (size_t i = 0; i < N_LARGE_TENSORS; i++) {
        cz_gradient gradient;
        CZ_TRY(cz_engine_gradient(engine, i, &gradient, err));
        uint16_t *bits = gradient.data;
        for (size_t j = 0; j < LARGE_NUMEL; j++)
            bits[j] = (uint16_t)(BF16_ONE + cz_mix(i, j) % 512);
    }
    return cz_engine_step(engine, NULL, err);
}

/* Leaves 0 for values that are all zero, or that the engine does not hold. */
static cz_status hash_values(cz_table *table, const char *name, cz_role role, uint64_t *hash,
                             cz_error *err)
{
    const cz_entry *entry = cz_table_find(table, name, role);
    uint32_t *bits = NULL;
    CZ_TRY(CZ_NEW(bits, LARGE_NUMEL, err));
    const cz_status status =
        entry ? cz_table_read(table, entry, 0, LARGE_NUMEL, CZ_FP32, bits, err) : CZ_OK;
    *hash = 0;
    for (size_t i = 0; i < LARGE_NUMEL; i++)
        *hash += bits[i] ? cz_mix(i, bits[i]) : 0;
    free(bits);
    return status;
}

typedef struct hashes {
    uint64_t of[N_LARGE_TENSORS][CZ_N_ROLES];
} hashes;

static cz_status hash_state(cz_engine *engine, hashes *out, cz_error *err)
{
    cz_table *table = NULL;
    cz_param param = CZ_PARAM_INIT;
    cz_status status = cz_engine_open_table(engine, &table, err);
    for (size_t i = 0; cz_params_get(cz_engine_params(engine), i, &param); i++) {
        for (cz_role role = 0; role < CZ_N_ROLES && status == CZ_OK; role++)
            status = hash_values(table, param.name, role, &out->of[i][role], err);
    }
    cz_table_close(table);
    return status;
}

static cz_status freeze_and_unfreeze(cz_engine *engine, cz_error *err)
{
    hashes expected = {0};
    CZ_TRY(step_unevenly(engine, err));
    CZ_TRY(hash_state(engine, &expected, err));
    EXPECT(expected.of[0][CZ_ROLE_EXP_AVG] != 0);
    expected.of[0][CZ_ROLE_EXP_AVG] = expected.of[0][CZ_ROLE_EXP_AVG_SQ] = 0;
    for (int frozen = 1; frozen >= 0; frozen--) {
        hashes actual = {0};
        CZ_TRY(cz_engine_freeze(engine, &(cz_freeze_change){"layer.0", frozen}, 1, err));
        CZ_TRY(hash_state(engine, &actual, err));
        EXPECT(memcmp(&actual, &expected, sizeof actual) == 0);
    }
    return cz_engine_end_pass(engine, err);
}

/* Each shard of each tensor is longer than a chunk, and moves to another offset or rank. */
static void large_tensors_keep_every_bit(void **state)
{
    (void)state;
    for (int stage = 0; stage <= 3; stage++) {
        trial t = {stage, N_LARGE_TENSORS, LARGE_NUMEL, freeze_and_unfreeze};
        assert_ok(run_ranks((test_ranks){2, 0}, run_trial, &t, &err));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_refused_request_changes_nothing),
        cmocka_unit_test(one_percent_that_trains_costs_one_percent),
        cmocka_unit_test(large_tensors_keep_every_bit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
