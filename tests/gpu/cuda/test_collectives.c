/* NCCL's collectives against the host's, with ranks as threads, each on a GPU of its own. */
#include <inttypes.h>

#include "core/comm/comm.h"
#include "core/dtype.h"
#include "tests/gpu/cuda/fixture.h"
#include "tests/support/ranks.h"

#define N_SEEDS 108
#define LONG_NUMEL 300000 /* More than the simulator and the host move at a time. */

static const cz_dtype dtypes[] = {CZ_FP32, CZ_BF16, CZ_FP16};

/* One case, as one rank sees it. */
typedef struct trial {
    cz_comm *comm;
    const cz_gpu *gpu;
    uint64_t seed;
    test_rng rng;  /* This rank's own choices. */
    bool is_exact; /* The values have exact sums in all types, in any order. */
    size_t shard_numel;
    twin whole;
    twin shard;
    cz_buffer scratch;
} trial;

typedef cz_status trial_body(trial *t, cz_error *err);

static cz_status draw_array(trial *t, cz_dtype dtype, size_t numel, twin *out, cz_error *err)
{
    float values[1021];
    for (size_t i = 0; i < CZ_LENGTH(values); i++)
        values[i] = t->is_exact ? (float)rng_below(&t->rng, 64) - 32
                                : ((float)rng_below(&t->rng, 20000) - 10000) / 7;
    const size_t shift = rng_chance(&t->rng, 0.5) ? 0 : rng_below(&t->rng, 8);
    CZ_TRY(twin_create(t->gpu->device, dtype, numel, shift, out, err));
    for (size_t done = 0; done < numel; done += CZ_LENGTH(values))
        cz_convert(cz_element(out->host, dtype, done), dtype, values, CZ_FP32,
                   cz_min(CZ_LENGTH(values), numel - done));
    return twin_upload(out, err);
}

/* Threads of one process can deadlock if one allocates or frees while another is in NCCL. */
static cz_status meet(const trial *t, cz_status status, cz_error *err)
{
    return cz_comm_agree(t->comm, status, err);
}

static cz_status draw_arrays(trial *t, cz_dtype whole_dtype, cz_dtype shard_dtype,
                             size_t scratch_nbytes, cz_error *err)
{
    const size_t whole_numel = t->gpu->n_ranks * t->shard_numel;
    cz_status status = draw_array(t, whole_dtype, whole_numel, &t->whole, err);
    if (status == CZ_OK)
        status = draw_array(t, shard_dtype, t->shard_numel, &t->shard, err);
    if (status == CZ_OK)
        status = cz_buffer_alloc(t->gpu->device, scratch_nbytes, &t->scratch, err);
    return meet(t, status, err);
}

static void *own_part(const trial *t, void *whole)
{
    return cz_element(whole, t->whole.dtype,
                      cz_comm_rank(t->comm) % t->gpu->n_ranks * t->shard_numel);
}

static cz_status try_gathering(trial *t, cz_error *err)
{
    const cz_collectives host = cz_host_collectives(t->comm);
    const cz_collectives *tested = &t->gpu->collectives;
    const size_t nbytes = t->shard_numel * cz_dtype_nbytes(CZ_BF16);
    CZ_TRY(draw_arrays(t, CZ_BF16, CZ_BF16, t->gpu->n_ranks * nbytes, err));
    cz_gathering expected = {
        .shard = t->shard.host, .whole = t->whole.host, .shard_nbytes = nbytes};
    cz_gathering actual = {.shard = t->shard.device,
                           .whole = t->whole.device,
                           .shard_nbytes = nbytes,
                           .scratch = t->scratch.data};
    const size_t place = rng_below(&t->rng, 3);
    if (place == 0) {
        expected.shard = own_part(t, t->whole.host);
        actual.shard = own_part(t, t->whole.device);
    } else if (place == 1) {
        actual.shard = t->shard.host;
        actual.shard_on_host = true;
    }
    if (rng_chance(&t->rng, 0.3))
        expected.whole = actual.whole = NULL;
    CZ_TRY(host.all_gather(host.context, &expected, NULL, err));
    return tested->all_gather(tested->context, &actual, t->gpu->device->stream, err);
}

/* The seed goes through all types of the terms, the route and the sum, on both routes. The second
 * half of the seeds add, or else share the sum. */
static cz_status try_reduction(trial *t, cz_error *err)
{
    const cz_collectives host = cz_host_collectives(t->comm);
    const cz_collectives *tested = &t->gpu->collectives;
    cz_reduction expected = {
        .whole_dtype = dtypes[t->seed % 3],
        .shard_dtype = dtypes[t->seed / 3 % 3],
        .shard_numel = t->shard_numel,
        .route = {dtypes[t->seed / 9 % 3], t->seed / 27 % 2},
    };
    const bool has_one_type = expected.whole_dtype == expected.shard_dtype;
    expected.shares_sum = t->seed / 54 && has_one_type;
    expected.add = t->seed / 54 && !has_one_type;
    const bool serves = !expected.shares_sum && rng_chance(&t->rng, 0.25);
    const bool is_in_place = expected.shares_sum || (has_one_type && rng_chance(&t->rng, 0.6));
    const size_t scratch_nbytes =
        cz_reduction_scratch_nbytes(expected.route, expected.whole_dtype,
                                    t->gpu->n_ranks * t->shard_numel, is_in_place && !serves);
    t->is_exact = expected.route.sums_in_transit;
    CZ_TRY(draw_arrays(t, expected.whole_dtype, expected.shard_dtype, scratch_nbytes, err));

    cz_reduction actual = expected;
    expected.whole = serves ? NULL : t->whole.host;
    actual.whole = serves ? NULL : t->whole.device;
    expected.shard = is_in_place ? own_part(t, t->whole.host) : t->shard.host;
    actual.shard = is_in_place ? own_part(t, t->whole.device) : t->shard.device;
    actual.scratch = t->scratch.data;
    CZ_TRY(host.reduce_scatter(host.context, &expected, NULL, err));
    return tested->reduce_scatter(tested->context, &actual, t->gpu->device->stream, err);
}

/* Each stage sends to a later one, round the pipeline, and then the stages gather. */
static cz_status try_swap(trial *t, cz_error *err)
{
    const cz_collectives host = cz_host_collectives(t->comm);
    const cz_collectives *tested = &t->gpu->collectives;
    const size_t n_ranks = cz_comm_n_ranks(t->comm);
    const size_t distance = (1 + t->seed % (t->gpu->n_stages - 1)) * t->gpu->n_ranks;
    const size_t nbytes = t->shard_numel * sizeof(float);
    CZ_TRY(draw_arrays(t, CZ_FP32, CZ_FP32, 0, err));
    cz_swap swap = {
        .send = t->whole.host,
        .send_nbytes = nbytes,
        .to_rank = (cz_comm_rank(t->comm) + distance) % n_ranks,
        .receive = t->shard.host,
        .receive_nbytes = nbytes,
        .from_rank = (cz_comm_rank(t->comm) + n_ranks - distance) % n_ranks,
    };
    cz_gathering gathering = {
        .shard = t->shard.host, .whole = t->whole.host, .shard_nbytes = nbytes};
    CZ_TRY(host.swap(host.context, &swap, NULL, err));
    CZ_TRY(host.all_gather(host.context, &gathering, NULL, err));
    swap.send = gathering.whole = t->whole.device;
    gathering.shard = swap.receive = t->shard.device;
    CZ_TRY(tested->swap(tested->context, &swap, t->gpu->device->stream, err));
    return tested->all_gather(tested->context, &gathering, t->gpu->device->stream, err);
}

static cz_status run_trial(cz_comm *comm, const cz_gpu *gpu, trial_body *body, uint64_t seed,
                           bool is_long, cz_error *err)
{
    const cz_device *device = gpu->device;
    trial t = {
        .comm = comm, .gpu = gpu, .seed = seed, .rng = {cz_mix(seed, cz_comm_rank(comm)), 0}};
    t.shard_numel = seed % 25 == 24 ? 0 : 1 + cz_mix(0, seed) % 10000;
    if (is_long)
        t.shard_numel += LONG_NUMEL;

    cz_status status = body(&t, err);
    if (status == CZ_OK)
        status = device->finish_stream(device->context, device->stream, err);
    CZ_TRY_CLEANUP(meet(&t, status, err));
    status = twin_compare(&t.whole, "the whole", err);
    if (status == CZ_OK)
        status = twin_compare(&t.shard, "the shard", err);
    status = meet(&t, status, err);

cleanup:
    cz_buffer_free(&t.scratch);
    twin_free(&t.shard);
    twin_free(&t.whole);
    cz_error_prefix(status, err, "seed %" PRIu64 "%s", seed, is_long ? ", long" : "");
    return status;
}

typedef struct series {
    trial_body *body;
    uint64_t long_seed;
    size_t n_stages;
} series;

static cz_status run_series(cz_comm *comm, void *context, cz_error *err)
{
    const series *s = context;
    cz_gpu *gpu = NULL;
    CZ_TRY(cz_comm_set_stages(comm, s->n_stages, err));
    CZ_TRY(cz_gpu_open(comm, CZ_ANY_GPU, &gpu, err));
    cz_status status = run_trial(comm, gpu, s->body, s->long_seed, true, err);
    for (uint64_t seed = 0; seed < N_SEEDS && status == CZ_OK; seed++)
        status = run_trial(comm, gpu, s->body, seed, false, err);
    cz_gpu_close(gpu);
    return status;
}

static void run_on(void **state, size_t n_ranks, series s)
{
    const cz_gpu *gpu = *state;
    size_t n_gpus = 0;
    assert_ok(gpu->module->count(&n_gpus, &err));
    if (n_gpus < n_ranks || !gpu->module->connect)
        skip();
    assert_ok(run_ranks((test_ranks){.count = n_ranks}, run_series, &s, &err));
}

static void test_two_ranks_gather(void **state)
{
    run_on(state, 2, (series){try_gathering, 0, 1});
}

static void test_three_ranks_gather(void **state)
{
    run_on(state, 3, (series){try_gathering, 4, 1});
}

static void test_two_ranks_reduce(void **state)
{
    run_on(state, 2, (series){try_reduction, 63, 1}); /* Shares an fp32 sum, through bf16. */
}

static void test_three_ranks_reduce(void **state)
{
    run_on(state, 3, (series){try_reduction, 64, 1}); /* Adds bf16 to fp32. */
}

static void test_three_stages_of_two_ranks_swap(void **state)
{
    run_on(state, 6, (series){try_swap, 1, 3});
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_two_ranks_gather),
        cmocka_unit_test(test_three_ranks_gather),
        cmocka_unit_test(test_two_ranks_reduce),
        cmocka_unit_test(test_three_ranks_reduce),
        cmocka_unit_test(test_three_stages_of_two_ranks_swap),
    };
    return cmocka_run_group_tests(tests, open_gpu, close_gpu);
}
