/* NCCL's collectives against the host's, with ranks as threads, each on a GPU of its own. */
#include <inttypes.h>

#include "core/dtype.h"
#include "tests/gpu/cuda/fixture.h"
#include "tests/support/ranks.h"

#define N_SEEDS 72

static const cz_dtype dtypes[] = {CZ_FP32, CZ_BF16, CZ_FP16};

/* One case, as one rank sees it. */
typedef struct trial {
    cz_comm *comm;
    const cz_gpu *gpu;
    uint64_t seed;
    test_rng rng; /* This rank's own choices. */
    bool is_long; /* The flat parameter is longer than the scratch. */
    size_t shard_numel;
    twin whole;
    twin shard;
} trial;

typedef cz_status trial_body(trial *t, cz_error *err);

/* Whole numbers below 2^16. Their sums are exact in fp32, in any order, but not in 16 bits. */
static cz_status draw_array(trial *t, cz_dtype dtype, size_t numel, twin *out, cz_error *err)
{
    float values[1021];
    for (size_t i = 0; i < CZ_LENGTH(values); i++)
        values[i] = (float)rng_below(&t->rng, 20000) - 10000;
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

static cz_status draw_arrays(trial *t, cz_dtype whole_dtype, cz_dtype shard_dtype, cz_error *err)
{
    const size_t whole_numel = t->gpu->n_ranks * t->shard_numel;
    cz_status status = draw_array(t, whole_dtype, whole_numel, &t->whole, err);
    if (status == CZ_OK)
        status = draw_array(t, shard_dtype, t->shard_numel, &t->shard, err);
    return meet(t, status, err);
}

static void *own_part(const trial *t, void *whole)
{
    return cz_element(whole, t->whole.dtype, cz_comm_rank(t->comm) * t->shard_numel);
}

static cz_status try_gathering(trial *t, cz_error *err)
{
    const cz_collectives host = cz_host_collectives(t->comm);
    const cz_collectives *tested = &t->gpu->collectives;
    const cz_dtype dtype = t->is_long ? CZ_FP32 : CZ_BF16;
    CZ_TRY(draw_arrays(t, dtype, dtype, err));
    cz_gathering expected = {t->shard.host, t->whole.host, t->shard_numel * cz_dtype_nbytes(dtype),
                             .all_want = t->seed % 2};
    cz_gathering actual = {t->shard.device, t->whole.device, expected.shard_nbytes,
                           .all_want = expected.all_want};
    const size_t place = rng_below(&t->rng, 3);
    if (place == 0) {
        expected.shard = own_part(t, t->whole.host);
        actual.shard = own_part(t, t->whole.device);
    } else if (place == 1) {
        actual.shard = t->shard.host;
        actual.shard_on_host = true;
    }
    if (!expected.all_want && t->seed / 2 % (t->gpu->n_ranks + 1) == cz_comm_rank(t->comm))
        expected.whole = actual.whole = NULL;
    CZ_TRY(host.all_gather(host.context, &expected, NULL, err));
    return tested->all_gather(tested->context, &actual, t->gpu->device->stream, err);
}

static cz_status try_reduction(trial *t, cz_error *err)
{
    const cz_collectives host = cz_host_collectives(t->comm);
    const cz_collectives *tested = &t->gpu->collectives;
    CZ_TRY(draw_arrays(t, dtypes[t->seed % 3], dtypes[t->seed / 3 % 3], err));
    cz_reduction expected = {t->whole.host,  t->whole.dtype, t->shard.host,
                             t->shard.dtype, t->shard_numel, .add = t->seed / 9 % 2};
    cz_reduction actual = expected;
    actual.whole = t->whole.device;
    actual.shard = t->shard.device;
    if (t->whole.dtype == t->shard.dtype && rng_chance(&t->rng, 0.6)) {
        expected.shard = own_part(t, t->whole.host);
        actual.shard = own_part(t, t->whole.device);
    }
    if (!t->is_long && rng_chance(&t->rng, 0.25))
        expected.whole = actual.whole = NULL;
    CZ_TRY(host.reduce_scatter(host.context, &expected, NULL, err));
    return tested->reduce_scatter(tested->context, &actual, t->gpu->device->stream, err);
}

static cz_status run_trial(cz_comm *comm, const cz_gpu *gpu, trial_body *body, uint64_t seed,
                           bool is_long, cz_error *err)
{
    const cz_device *device = gpu->device;
    trial t = {comm, gpu, seed, {cz_mix(seed, cz_comm_rank(comm)), 0}, .is_long = is_long};
    t.shard_numel = seed % 25 == 24 ? 0 : 1 + cz_mix(0, seed) % 10000;
    if (is_long)
        t.shard_numel += CZ_COLLECTIVES_NBYTES / sizeof(float) / gpu->n_ranks;

    cz_status status = body(&t, err);
    if (status == CZ_OK)
        status = device->finish_stream(device->context, device->stream, err);
    CZ_TRY_CLEANUP(meet(&t, status, err));
    status = twin_compare(&t.whole, "the whole", err);
    if (status == CZ_OK)
        status = twin_compare(&t.shard, "the shard", err);
    status = meet(&t, status, err);

cleanup:
    twin_free(&t.shard);
    twin_free(&t.whole);
    cz_error_prefix(status, err, "seed %" PRIu64 "%s", seed, is_long ? ", long" : "");
    return status;
}

typedef struct series {
    trial_body *body;
    uint64_t long_seed;
} series;

static cz_status run_series(cz_comm *comm, void *context, cz_error *err)
{
    const series *s = context;
    cz_gpu *gpu = NULL;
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
    run_on(state, 2, (series){try_gathering, .long_seed = 0}); /* Rank 0 only serves. */
}

static void test_three_ranks_gather(void **state)
{
    run_on(state, 3, (series){try_gathering, .long_seed = 4}); /* Rank 2 only serves. */
}

static void test_two_ranks_reduce(void **state)
{
    run_on(state, 2, (series){try_reduction, .long_seed = 4}); /* From bf16 to bf16. */
}

static void test_three_ranks_reduce(void **state)
{
    run_on(state, 3, (series){try_reduction, .long_seed = 10}); /* Adds bf16 to fp32. */
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_two_ranks_gather),
        cmocka_unit_test(test_three_ranks_gather),
        cmocka_unit_test(test_two_ranks_reduce),
        cmocka_unit_test(test_three_ranks_reduce),
    };
    return cmocka_run_group_tests(tests, open_gpu, close_gpu);
}
