/* What a rank really allocates, against the formulas of docs/memory.md. */
#include <stdio.h>

#include "tests/support/ranks.h"
#include "tests/support/support.h"
#include "tests/zero/engine/fixture.h"

#define NUMEL ((size_t)12288) /* Needs no padding on 1 to 4 ranks. */

typedef struct meter {
    size_t nbytes;
    size_t peak_nbytes;
    size_t n_allowed; /* Allocations that will still succeed. */
} meter;

static cz_status metered_alloc(void *context, size_t nbytes, void **out, cz_error *err)
{
    meter *m = context;
    if (m->n_allowed == 0)
        return cz_fail(err, CZ_ERR_MEMORY, "the device is full");
    m->n_allowed--;
    m->nbytes += nbytes;
    m->peak_nbytes = cz_max(m->peak_nbytes, m->nbytes);
    return cz_cpu_device()->alloc(NULL, nbytes, out, err);
}

static void metered_free(void *context, void *memory, size_t nbytes)
{
    ((meter *)context)->nbytes -= nbytes;
    cz_cpu_device()->free(NULL, memory, nbytes);
}

static cz_device metered_device(meter *m)
{
    cz_device device = *cz_cpu_device();
    device.context = m;
    device.alloc = metered_alloc;
    device.free = metered_free;
    return device;
}

typedef struct setting {
    int stage;
    bool bf16;
    size_t accumulation;
    bool offload;
    const char *dir;
} setting;

static size_t formula_nbytes(const setting *s, size_t n)
{
    const size_t all = 4 * NUMEL;
    const size_t trainable = 3 * NUMEL;
    const size_t w = s->bf16 ? 2 : 4;
    const size_t g = s->accumulation > 1 ? 4 : w;
    const size_t state = s->bf16 ? 12 : 8;
    return w * all / (s->stage >= 3 ? n : 1) +
           g * trainable / (s->stage >= 2 || s->offload ? n : 1) +
           state * trainable / (s->stage >= 1 ? n : 1);
}

static cz_status check_bytes(cz_engine *engine, const setting *s, const meter *m, cz_error *err)
{
    const size_t held_nbytes = formula_nbytes(s, engine->plan.n_ranks);
    cz_engine_info info = CZ_ENGINE_INFO_INIT;
    cz_engine_get_info(engine, &info);
    EXPECT(m->peak_nbytes == held_nbytes + info.working_nbytes);
    EXPECT(info.weight_nbytes + info.gradient_nbytes + info.state_nbytes == held_nbytes);
    for (size_t step = 0; step < 2; step++)
        CZ_TRY(fixture_step_and_save(engine, s->dir, 1, err));
    EXPECT(m->peak_nbytes == held_nbytes + info.working_nbytes);
    /* No more than the tied unit's weights, and the weights and gradients of the largest other. */
    EXPECT(info.working_nbytes - engine->plan.flags_nbytes <=
           (NUMEL + 2 * (2 * NUMEL)) * cz_dtype_nbytes(info.dtype));

    /* Freezing releases the state, and unfreezing takes it again. */
    for (int frozen = 1; frozen >= 0; frozen--) {
        const cz_freeze_change changes[] = {{"a.w", frozen}, {"b.w", frozen}};
        const size_t state_nbytes = info.state_nbytes;
        CZ_TRY(cz_engine_freeze(engine, changes, CZ_LENGTH(changes), err));
        cz_engine_get_info(engine, &info);
        EXPECT(info.state_nbytes == (frozen ? state_nbytes / 3 : state_nbytes * 3));
        EXPECT(m->nbytes ==
               info.weight_nbytes + info.gradient_nbytes + info.state_nbytes + info.working_nbytes);
    }
    return CZ_OK;
}

static cz_status measure(cz_comm *comm, void *context, cz_error *err)
{
    const setting *s = context;
    char config[512];
    snprintf(config, sizeof config,
             "{\"train_micro_batch_size_per_gpu\": 1, \"gradient_accumulation_steps\": %zu,"
             " \"bf16\": {\"enabled\": %s},"
             " \"zero_optimization\": {\"stage\": %d, \"cpu_offload\": %s}}",
             s->accumulation, s->bf16 ? "true" : "false", s->stage, s->offload ? "true" : "false");
    meter m = {.n_allowed = SIZE_MAX};
    const cz_device device = metered_device(&m);
    cz_engine *engine = NULL;
    CZ_TRY(fixture_create((fixture){config, NUMEL, .device = &device}, comm, &engine, err));
    const cz_status status = check_bytes(engine, s, &m, err);
    cz_engine_destroy(engine);
    CZ_TRY(status);
    EXPECT(m.nbytes == 0);
    return CZ_OK;
}

static void a_rank_holds_what_the_formulas_say(void **state)
{
    (void)state;
    for (int stage = 0; stage <= 3; stage++) {
        for (size_t n_ranks = 1; n_ranks <= 4; n_ranks *= 2) {
            setting settings[] = {
                {stage, true, 1, false, scratch_folder()},
                {stage, true, 2, false, scratch_folder()},
                {stage, false, 1, stage > 0, scratch_folder()},
            };
            for (size_t i = 0; i < CZ_LENGTH(settings); i++)
                assert_ok(run_ranks((test_ranks){n_ranks, 0}, measure, &settings[i], &err));
        }
    }
}

static cz_status run_short_of_memory(cz_comm *comm, void *n_allowed, cz_error *err)
{
    meter m = {.n_allowed = cz_comm_rank(comm) == 1 ? *(size_t *)n_allowed : SIZE_MAX};
    const cz_device device = metered_device(&m);
    cz_engine *engine = NULL;
    cz_status status = fixture_create((fixture){.device = &device}, comm, &engine, err);
    /* Holding one unit beside the others takes more than the planned buffers. */
    if (status == CZ_OK)
        status = cz_engine_acquire(engine, 2, err);
    if (status == CZ_OK)
        status = fixture_pass(engine, 1, err);
    if (status == CZ_OK)
        status = cz_engine_release(engine, 2, err);
    if (status == CZ_OK)
        status = cz_engine_step(engine, NULL, err);
    if (status == CZ_OK)
        status =
            cz_engine_freeze(engine, (cz_freeze_change[]){{"head", false}, {"a.b", true}}, 2, err);
    cz_engine_destroy(engine);
    EXPECT(m.nbytes == 0);
    return status;
}

static void any_failed_allocation_on_one_rank_stops_all(void **state)
{
    (void)state;
    size_t n_allowed = 0;
    cz_error err;
    for (; run_ranks((test_ranks){3, 0}, run_short_of_memory, &n_allowed, &err) != CZ_OK;
         n_allowed++)
        assert_string_equal(err.message, "rank 1: the device is full");
    assert_true(n_allowed > 25); /* At the start, in the pass, and for the other frozen set. */
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_rank_holds_what_the_formulas_say),
        cmocka_unit_test(any_failed_allocation_on_one_rank_stops_all),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
