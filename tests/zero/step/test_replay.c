/* Ranks that repeat a pass do not negotiate within it. test_property.c has ranks that stray. */
#include "tests/support/ranks.h"
#include "tests/support/support.h"
#include "tests/zero/engine/fixture.h"

#define N_RANKS 3
#define N_STEP_EXCHANGES 3 /* The end of the pass, the norm, and the outcome of the update. */

typedef cz_status trial(cz_engine *engine, cz_error *err);

typedef struct setting {
    trial *run;
    const char *config;
} setting;

static cz_status try_on_rank(cz_comm *comm, void *context, cz_error *err)
{
    const setting *s = context;
    cz_engine *engine = NULL;
    CZ_TRY(fixture_create((fixture){.config = s->config}, comm, &engine, err));
    const cz_status status = s->run(engine, err);
    cz_engine_destroy(engine);
    return status;
}

static cz_status try_in_stage(trial *run, int stage, cz_error *err)
{
    setting s = {run, scratch_format("{zero_optimization: {stage: %d}}", stage)};
    return run_ranks((test_ranks){N_RANKS, 0}, try_on_rank, &s, err);
}

static cz_status take_step(cz_engine *engine, cz_phase phase, uint64_t *n_exchanges, cz_error *err)
{
    const uint64_t before = cz_comm_n_exchanges(engine->comm);
    CZ_TRY(cz_engine_set_phase(engine, phase, err));
    CZ_TRY(fixture_pass(engine, 1, err));
    CZ_TRY(cz_engine_step(engine, NULL, err));
    *n_exchanges = cz_comm_n_exchanges(engine->comm) - before - N_STEP_EXCHANGES;
    return CZ_OK;
}

static cz_status repeat_passes(cz_engine *engine, cz_error *err)
{
    const uint64_t n_collectives = engine->plan.shards_weights ? 5 : 2;
    uint64_t n_exchanges = 0;
    for (size_t step = 0; step < 3; step++) {
        CZ_TRY(take_step(engine, CZ_PHASE_LAST_BACKWARD, &n_exchanges, err));
        EXPECT(n_exchanges == (step == 0 ? n_collectives : 1));
    }
    for (size_t step = 0; step < 2; step++) {
        CZ_TRY(take_step(engine, CZ_PHASE_OUTSIDE, &n_exchanges, err));
        EXPECT(n_exchanges == (engine->plan.shards_gradients ? n_collectives : 0));
    }
    return CZ_OK;
}

static void a_pass_that_repeats_negotiates_once(void **state)
{
    (void)state;
    for (int stage = 0; stage <= 3; stage++)
        assert_ok(try_in_stage(repeat_passes, stage, &err));
}

static cz_status reduce_in_the_pass(cz_engine *engine, cz_error *err)
{
    const size_t sent_at_first = rank_sent_nbytes();
    CZ_TRY(cz_engine_set_phase(engine, CZ_PHASE_BACKWARD, err));
    CZ_TRY(fixture_pass(engine, 1, err));
    EXPECT(rank_sent_nbytes() == sent_at_first);

    CZ_TRY(cz_engine_set_phase(engine, CZ_PHASE_LAST_BACKWARD, err));
    CZ_TRY(fixture_pass(engine, 1, err));
    const size_t sent_in_pass = rank_sent_nbytes();
    EXPECT(sent_in_pass > sent_at_first);
    cz_sum_part parts[FIXTURE_N_TENSORS];
    CZ_TRY(cz_engine_open_sum(engine, parts, err));
    EXPECT(rank_sent_nbytes() == sent_in_pass);
    for (size_t i = 1; i < FIXTURE_N_TENSORS; i++)
        EXPECT(parts[i].numel == 0 || *(const float *)parts[i].data == 2 * N_RANKS);
    return CZ_OK;
}

static void stages_0_and_1_reduce_in_the_last_backward_pass(void **state)
{
    (void)state;
    for (int stage = 0; stage <= 1; stage++)
        assert_ok(try_in_stage(reduce_in_the_pass, stage, &err));
}

static cz_status fail_within_a_replay(cz_engine *engine, cz_error *err)
{
    uint64_t n_exchanges = 0;
    CZ_TRY(take_step(engine, CZ_PHASE_ANY, &n_exchanges, err));
    if (engine->rank != 1)
        return take_step(engine, CZ_PHASE_ANY, &n_exchanges, err);
    CZ_TRY(cz_engine_acquire(engine, 0, err));
    EXPECT(engine->negotiation.n_promised == 4);
    return cz_engine_abort(engine, cz_fail(err, CZ_ERR_IO, "the data has gone"), err);
}

static void a_rank_that_fails_keeps_its_promise_and_then_stops_all(void **state)
{
    (void)state;
    cz_error err;
    assert_int_equal(try_in_stage(fail_within_a_replay, 3, &err), CZ_ERR_IO);
    assert_string_equal(err.message, "rank 1: the data has gone");
}

#define N_HELD_UP_ROUNDS 4

static _Thread_local const cz_engine *held_up_engine;
static _Thread_local bool would_hang;

/* By a collective of the caller's, which the other ranks launch only after those rounds. */
static bool is_held_up(void)
{
    return held_up_engine && cz_engine_n_rounds(held_up_engine) <= N_HELD_UP_ROUNDS;
}

static cz_status query_held_up(void *context, cz_stream *stream, bool *is_idle, cz_error *err)
{
    (void)context, (void)stream, (void)err;
    *is_idle = !is_held_up();
    return CZ_OK;
}

static cz_status copy_held_up(void *context, void *dst, const void *src, size_t nbytes,
                              cz_copy_kind kind, cz_stream *stream, cz_error *err)
{
    would_hang |= kind == CZ_HOST_TO_DEVICE && is_held_up();
    return cz_cpu_device()->copy(context, dst, src, nbytes, kind, stream, err);
}

static cz_status ask_while_held_up(cz_engine *engine, cz_error *err)
{
    if (engine->rank == 1) {
        held_up_engine = engine;
        cz_engine_note_collectives(engine, 1);
    } else { /* A thread serves, and then the rank asks for weights before that collective. */
        cz_engine_note_collectives(engine, SIZE_MAX);
        CZ_TRY(cz_engine_serve(engine, err));
        CZ_TRY(cz_engine_serve(engine, err));
        cz_engine_note_collectives(engine, 0);
    }
    CZ_TRY(cz_engine_acquire(engine, engine->rank, err));
    CZ_TRY(cz_engine_release(engine, engine->rank, err));
    cz_engine_note_collectives(engine, 1);
    CZ_TRY(cz_engine_end_pass(engine, err));
    EXPECT(!would_hang);
    return CZ_OK;
}

static cz_status try_held_up(cz_comm *comm, void *context, cz_error *err)
{
    cz_engine *engine = NULL;
    CZ_TRY(fixture_create((fixture){.device = context}, comm, &engine, err));
    const cz_status status = ask_while_held_up(engine, err);
    held_up_engine = NULL;
    cz_engine_destroy(engine);
    return status;
}

static void a_rank_whose_gpu_is_held_up_goes_on_serving(void **state)
{
    (void)state;
    cz_device device = *cz_cpu_device();
    device.query_stream = query_held_up;
    device.copy = copy_held_up;
    assert_ok(run_ranks((test_ranks){N_RANKS, 0}, try_held_up, &device, &err));
}

static size_t play_trace(cz_tracer *tracer, cz_collective_id second)
{
    const cz_collective_id *ids = NULL;
    cz_trace_note(tracer, 0, 0);
    const size_t n_predicted = cz_trace_predict(tracer, &ids);
    cz_trace_note(tracer, second, 0);
    cz_trace_end(tracer);
    return n_predicted;
}

static void an_order_that_keeps_changing_is_soon_not_predicted(void **state)
{
    (void)state;
    cz_tracer tracer = {0};
    assert_ok(cz_tracer_init(&tracer, 3, &err));
    size_t n_predictions = 0;
    for (size_t i = 0; i < 1000; i++)
        n_predictions += play_trace(&tracer, i % 4 == 3 ? 1 : 2);
    assert_in_range(n_predictions, 1, 5);
    for (size_t i = 0; i < 10; i++)
        play_trace(&tracer, 2);
    assert_int_equal(play_trace(&tracer, 2), 1);
    cz_tracer_clear(&tracer);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_pass_that_repeats_negotiates_once),
        cmocka_unit_test(stages_0_and_1_reduce_in_the_last_backward_pass),
        cmocka_unit_test(a_rank_that_fails_keeps_its_promise_and_then_stops_all),
        cmocka_unit_test(a_rank_whose_gpu_is_held_up_goes_on_serving),
        cmocka_unit_test(an_order_that_keeps_changing_is_soon_not_predicted),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
