/* The schedule, what travels between pipeline stages, and failures. test_property.c checks the
 * values. */
#include <string.h>

#include "core/dtype.h"
#include "tests/support/ranks.h"
#include "tests/support/support.h"
#include "tests/support/tables.h"
#include "zero/engine/engine.h"

#define NUMEL 4096
#define HANDOVER_NBYTES 3000
#define MAX_RANKS 8

/* Stage s has unit s, with one tensor. The first and the last share one more. */
typedef struct job {
    size_t n_stages;
    size_t n_micro_batches;
    int zero_stage;
    size_t first_training; /* The units before it are frozen. */
    bool trains_shared;
    bool first_ignores_shared;
    size_t failing_rank; /* It fails in its call number `failing_call`, counted from 1. */
    size_t failing_call;
    bool steps_in_call;

    /* By rank. */
    size_t most_held[MAX_RANKS];
    size_t n_backwards[MAX_RANKS];
    size_t step_sent_nbytes[MAX_RANKS];
    size_t state_nbytes[MAX_RANKS];
    size_t weight_nbytes[MAX_RANKS];
    float shared[MAX_RANKS][NUMEL];
    double norm;
} job;

typedef struct stage {
    job *job;
    cz_engine *engine;
    size_t index;
    size_t n_calls;
    size_t n_forwards;
    size_t n_held;
    size_t slots[MAX_RANKS]; /* Each one's micro-batch plus 1, or 0. */
} stage;

static bool has_shared(const job *j, size_t index)
{
    return index == 0 || index + 1 == j->n_stages;
}

/* Every third micro-batch is empty. */
static size_t write_message(unsigned char *bytes, size_t micro_batch, size_t giver, bool goes_back)
{
    const size_t nbytes = micro_batch % 3 * HANDOVER_NBYTES / 2;
    for (size_t i = 0; i < nbytes; i++)
        bytes[i] = (unsigned char)cz_mix(cz_mix(micro_batch, 2 * giver + goes_back), i);
    return nbytes;
}

static cz_status relay(stage *s, cz_stage_call *call, bool goes_back, cz_error *err)
{
    const size_t rank = s->engine->rank;
    const size_t giver =
        goes_back ? rank + s->engine->plan.n_ranks : rank - s->engine->plan.n_ranks;
    unsigned char expected[HANDOVER_NBYTES];
    const bool has_giver = giver < cz_engine_n_ranks(s->engine);
    const size_t nbytes =
        has_giver ? write_message(expected, call->micro_batch, giver, goes_back) : 0;
    EXPECT(call->input_nbytes == nbytes && (nbytes == 0 || !memcmp(call->input, expected, nbytes)));
    if (call->output)
        call->output_nbytes = write_message(call->output, call->micro_batch, rank, goes_back);
    if (s->job->steps_in_call)
        return cz_engine_step(s->engine, NULL, err);
    if (++s->n_calls == s->job->failing_call && rank == s->job->failing_rank)
        return cz_fail(err, CZ_ERR_IO, "the disk is on fire");
    return CZ_OK;
}

static cz_status forward(void *context, cz_stage_call *call, cz_error *err)
{
    stage *s = context;
    EXPECT(call->micro_batch == s->n_forwards++);
    EXPECT((call->output != NULL) == (s->index + 1 < s->job->n_stages));
    if (s->job->trains_shared || s->index >= s->job->first_training) {
        EXPECT(call->slot < s->job->n_stages - s->index && s->slots[call->slot] == 0);
        s->slots[call->slot] = call->micro_batch + 1;
        s->job->most_held[s->engine->rank] =
            cz_max(s->job->most_held[s->engine->rank], ++s->n_held);
    }
    CZ_TRY(cz_engine_acquire(s->engine, s->index, err));
    CZ_TRY(cz_engine_release(s->engine, s->index, err));
    return relay(s, call, false, err);
}

static cz_status give_gradient(cz_engine *engine, size_t unit, float value, cz_error *err)
{
    cz_gradient gradient;
    CZ_TRY(cz_engine_gradient(engine, unit, &gradient, err));
    float *values = gradient.data;
    for (size_t i = 0; values && i < NUMEL; i++)
        values[i] = (gradient.add ? values[i] : 0) + value;
    return cz_engine_reduce(engine, unit, err);
}

static cz_status backward(void *context, cz_stage_call *call, cz_error *err)
{
    stage *s = context;
    const job *j = s->job;
    EXPECT(call->micro_batch == s->job->n_backwards[s->engine->rank]++);
    EXPECT(s->slots[call->slot] == call->micro_batch + 1);
    EXPECT((call->output != NULL) == (s->index > (j->trains_shared ? 0 : j->first_training)));
    s->slots[call->slot] = 0;
    s->n_held--;
    CZ_TRY(give_gradient(s->engine, s->index, 1, err));
    if (has_shared(j, s->index) && !(s->index == 0 && j->first_ignores_shared))
        CZ_TRY(give_gradient(s->engine, j->n_stages, s->index == 0 ? 2 : 3, err));
    return relay(s, call, true, err);
}

static cz_status declare(const job *j, cz_params *params, cz_table *weights, cz_error *err)
{
    static const char *const names[] = {"a", "b", "c", "d", "e", "f", "g", "h", "i"};
    CZ_TRY(cz_params_add_group(params, &(cz_group)CZ_GROUP_INIT, err));
    for (size_t unit = 0; unit <= j->n_stages; unit++) {
        const bool frozen = unit < j->n_stages ? unit < j->first_training : !j->trains_shared;
        const cz_param param = {sizeof param, names[unit], {1, {NUMEL}}, 0, unit, frozen};
        CZ_TRY(cz_params_add(params, &param, err));
        CZ_TRY(pattern_add(weights, param.name, CZ_FP32, param.shape, unit, err));
        CZ_TRY(cz_params_place(params, unit, unit < j->n_stages ? unit : 0, err));
    }
    return cz_params_place(params, j->n_stages, j->n_stages - 1, err);
}

static cz_status take_step(stage *s, cz_error *err)
{
    job *j = s->job;
    cz_engine *engine = s->engine;
    const cz_pipeline_pass pass = {sizeof pass, j->n_micro_batches, s, forward, backward};
    cz_step_result result = CZ_STEP_RESULT_INIT;
    CZ_TRY(cz_engine_run_pipeline(engine, &pass, err));
    const size_t sent_before = rank_sent_nbytes();
    CZ_TRY(cz_engine_step(engine, &result, err));
    j->step_sent_nbytes[engine->rank] = rank_sent_nbytes() - sent_before;
    j->state_nbytes[engine->rank] = engine->plan.state_nbytes + engine->plan.gradient_nbytes;
    j->weight_nbytes[engine->rank] = engine->plan.weight_nbytes;
    if (engine->rank == 0)
        j->norm = result.grad_norm;
    if (has_shared(j, s->index)) {
        CZ_TRY(cz_engine_acquire(engine, j->n_stages, err));
        memcpy(j->shared[engine->rank], cz_engine_weight(engine, j->n_stages), sizeof j->shared[0]);
        CZ_TRY(cz_engine_release(engine, j->n_stages, err));
    }
    return cz_engine_end_pass(engine, err);
}

static cz_status run_job(cz_comm *comm, void *context, cz_error *err)
{
    static const char *const configs[] = {
        "{\"zero_optimization\": {\"stage\": 0}}", "{\"zero_optimization\": {\"stage\": 1}}",
        "{\"zero_optimization\": {\"stage\": 2}}", "{\"zero_optimization\": {\"stage\": 3}}"};
    stage s = {.job = context};
    cz_engine_options options = CZ_ENGINE_OPTIONS_INIT;
    cz_config *config = NULL;
    cz_params *params = NULL;
    cz_status status;
    CZ_TRY(cz_comm_set_stages(comm, s.job->n_stages, err));
    s.index = cz_comm_stage(comm);
    CZ_TRY_CLEANUP(cz_config_parse(configs[s.job->zero_stage], &config, err));
    CZ_TRY_CLEANUP(cz_params_create(&params, err));
    CZ_TRY_CLEANUP(pattern_table(&options.weights, err));
    CZ_TRY_CLEANUP(declare(s.job, params, options.weights, err));
    options.config = config;
    options.params = params;
    options.comm = comm;
    options.handover_nbytes = HANDOVER_NBYTES;
    CZ_TRY_CLEANUP(cz_engine_create(&options, &s.engine, err));
    status = take_step(&s, err);

cleanup:
    cz_engine_destroy(s.engine);
    cz_table_close(options.weights);
    cz_params_destroy(params);
    cz_config_destroy(config);
    return status;
}

static job *new_job(size_t n_stages, size_t n_micro_batches, int zero_stage)
{
    job *j = scratch_alloc(1, sizeof *j);
    j->n_stages = n_stages;
    j->n_micro_batches = n_micro_batches;
    j->zero_stage = zero_stage;
    return j;
}

static void a_stage_holds_no_more_micro_batches_than_stages_follow(void **state)
{
    (void)state;
    for (size_t n_stages = 2; n_stages <= 4; n_stages++) {
        for (size_t count = 0; count <= 6; count++) {
            for (size_t first = 0; first < n_stages; first++) {
                job *j = new_job(n_stages, count, (int)(count % 4));
                const size_t n_replicas = 1 + (count + first) % 2;
                j->first_training = first;
                assert_ok(run_ranks((test_ranks){n_stages * n_replicas, 1000}, run_job, j, &err));
                for (size_t rank = 0; rank < n_stages * n_replicas; rank++) {
                    const size_t index = rank / n_replicas;
                    const bool trains = index >= first;
                    assert_int_equal(j->most_held[rank],
                                     trains ? cz_min(count, n_stages - index) : 0);
                    assert_int_equal(j->n_backwards[rank], trains ? count : 0);
                    assert_int_equal(j->state_nbytes[rank] > 0, trains);
                }
            }
        }
    }
}

static void a_frozen_shared_weight_is_never_sent(void **state)
{
    (void)state;
    job *j = new_job(4, 5, 0);
    assert_ok(run_ranks((test_ranks){4, 0}, run_job, j, &err));
    for (size_t rank = 0; rank < 4; rank++) {
        assert_int_equal(j->step_sent_nbytes[rank], 0);
        assert_int_equal(j->weight_nbytes[rank],
                         (has_shared(j, rank) ? 2U : 1U) * NUMEL * sizeof(float));
    }
    for (size_t i = 0; i < NUMEL; i++)
        assert_true(j->shared[3][i] == pattern_value(4, i, CZ_FP32));
}

static void a_shared_weight_counts_once_and_its_copies_keep_their_bits(void **state)
{
    (void)state;
    for (int variant = 0; variant < 16; variant++) {
        job *j = new_job(3, 4, variant % 4);
        const size_t n_replicas = 1 + (size_t)variant / 8;
        j->trains_shared = true;
        j->first_ignores_shared = variant / 4 % 2;
        assert_ok(run_ranks((test_ranks){3 * n_replicas, 0}, run_job, j, &err));
        const double shared = j->first_ignores_shared ? 3 : 2 + 3;
        const double n_terms = 4 * (double)n_replicas;
        assert_near(j->norm * j->norm, n_terms * n_terms * NUMEL * (3 + shared * shared), 1e-3);
        assert_true(j->shared[0][0] != pattern_value(3, 0, CZ_FP32));
        assert_memory_equal(j->shared[0], j->shared[3 * n_replicas - 1], sizeof j->shared[0]);
    }
}

static void a_failure_in_any_call_reaches_all_ranks(void **state)
{
    (void)state;
    for (size_t rank = 0; rank < 6; rank++) {
        for (size_t call = 1; call <= (rank < 2 ? 4 : 8); call++) {
            job *j = new_job(3, 4, (int)((rank + call) % 4));
            j->first_training = 1;
            j->failing_rank = rank;
            j->failing_call = call;
            assert_fails(run_ranks((test_ranks){6, 0}, run_job, j, &err), CZ_ERR_IO,
                         scratch_format("rank %zu: the disk is on fire", rank));
        }
    }
}

static void misuse_is_an_error(void **state)
{
    (void)state;
    assert_fails(run_ranks((test_ranks){4, 0}, run_job, new_job(3, 1, 0), &err), CZ_ERR_CONFIG,
                 "3 pipeline stages", "4 ranks", "multiple of 3");
    job *j = new_job(2, 3, 3);
    j->steps_in_call = true;
    assert_fails(run_ranks((test_ranks){4, 0}, run_job, j, &err), CZ_ERR_ARGUMENT,
                 "after cz_engine_run_pipeline()");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_stage_holds_no_more_micro_batches_than_stages_follow),
        cmocka_unit_test(a_frozen_shared_weight_is_never_sent),
        cmocka_unit_test(a_shared_weight_counts_once_and_its_copies_keep_their_bits),
        cmocka_unit_test(a_failure_in_any_call_reaches_all_ranks),
        cmocka_unit_test(misuse_is_an_error),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
