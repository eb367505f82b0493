#include <string.h>

#include "core/comm/collectives.h"
#include "core/comm/comm.h"
#include "core/dtype.h"
#include "core/numbers.h"
#include "tests/support/ranks.h"
#include "tests/support/support.h"
#include "tests/support/tables.h"

#define SHARD_NUMEL 333
#define MOST_RANKS 7

static void run_on_all_shapes(rank_body *body)
{
    static const size_t limits[] = {0, 8, 100};
    for (size_t count = 1; count <= MOST_RANKS; count += count < 3 ? 1 : 4) {
        for (size_t i = 0; i < CZ_LENGTH(limits); i++)
            assert_ok(run_ranks((test_ranks){count, limits[i]}, body, NULL, &err));
    }
}

/* Rank 1 has nothing to give. The terms are such that another order gives other bits. */
static float term(size_t rank, size_t index, cz_dtype dtype)
{
    return rank == 1 ? 0 : pattern_value(rank, index, dtype) * (rank % 2 ? 4096.0F : 1.0F);
}

static cz_status reduce_as(cz_comm *comm, cz_dtype dtype, cz_error *err)
{
    const size_t rank = cz_comm_rank(comm);
    float whole[MOST_RANKS * SHARD_NUMEL];
    float shard[SHARD_NUMEL];
    for (size_t i = 0; i < cz_comm_n_ranks(comm) * SHARD_NUMEL; i++)
        cz_convert(cz_element(whole, dtype, i), dtype, &(float){term(rank, i, dtype)}, CZ_FP32, 1);
    cz_reduction reduction = {rank == 1 ? NULL : whole, dtype, shard, CZ_FP32, SHARD_NUMEL, false};
    CZ_TRY(cz_host_collectives(comm).reduce_scatter(comm, &reduction, NULL, err));
    reduction.add = true;
    CZ_TRY(cz_host_collectives(comm).reduce_scatter(comm, &reduction, NULL, err));

    for (size_t i = 0; i < SHARD_NUMEL; i++) {
        float sum = 0;
        for (size_t other = 0; other < cz_comm_n_ranks(comm); other++)
            sum += term(other, rank * SHARD_NUMEL + i, dtype);
        EXPECT(shard[i] == 2 * sum);
    }
    return CZ_OK;
}

static cz_status reduce_in_rank_order(cz_comm *comm, void *context, cz_error *err)
{
    (void)context;
    CZ_TRY(cz_comm_agree(comm, reduce_as(comm, CZ_FP32, err), err));
    return cz_comm_agree(comm, reduce_as(comm, CZ_BF16, err), err);
}

static void reductions_sum_in_fp32_and_in_rank_order(void **state)
{
    (void)state;
    run_on_all_shapes(reduce_in_rank_order);
}

static cz_status gather_with_a_bystander(cz_comm *comm, void *context, cz_error *err)
{
    (void)context;
    const size_t rank = cz_comm_rank(comm);
    size_t shard[SHARD_NUMEL];
    size_t whole[MOST_RANKS * SHARD_NUMEL];
    for (size_t i = 0; i < SHARD_NUMEL; i++)
        shard[i] = rank * SHARD_NUMEL + i;
    const cz_gathering gathering = {
        .shard = shard, .whole = rank == 1 ? NULL : whole, .shard_nbytes = sizeof shard};
    CZ_TRY(cz_host_collectives(comm).all_gather(comm, &gathering, NULL, err));
    for (size_t i = 0; rank != 1 && i < cz_comm_n_ranks(comm) * SHARD_NUMEL; i++)
        EXPECT(whole[i] == i);
    return CZ_OK;
}

static void gathers_reach_the_ranks_that_want_them(void **state)
{
    (void)state;
    run_on_all_shapes(gather_with_a_bystander);
}

static cz_status share_small_values(cz_comm *comm, void *context, cz_error *err)
{
    (void)context;
    const size_t rank = cz_comm_rank(comm);
    const size_t n_ranks = cz_comm_n_ranks(comm);
    double values[2] = {1, (double)rank};
    bool flags[20] = {false};
    char text[] = "from the last rank";
    size_t dissenter = 0;
    flags[2 * rank] = true;
    if (rank + 1 < n_ranks)
        memset(text, 0, sizeof text);

    CZ_TRY(cz_comm_sum(comm, values, 2, err));
    CZ_TRY(cz_comm_any(comm, flags, CZ_LENGTH(flags), err));
    CZ_TRY(cz_comm_broadcast(comm, text, sizeof text, n_ranks - 1, err));
    CZ_TRY(cz_comm_find_dissent(comm, rank >= 2, &dissenter, err));
    EXPECT(values[0] == (double)n_ranks && 2 * values[1] == (double)(n_ranks * (n_ranks - 1)));
    for (size_t i = 0; i < CZ_LENGTH(flags); i++)
        EXPECT(flags[i] == (i % 2 == 0 && i / 2 < n_ranks));
    EXPECT(strcmp(text, "from the last rank") == 0);
    EXPECT(dissenter == (n_ranks > 2 ? 2 : 0));
    return CZ_OK;
}

static void small_values_reach_every_rank(void **state)
{
    (void)state;
    run_on_all_shapes(share_small_values);
}

static cz_status fail_from_rank(cz_comm *comm, void *first, cz_error *err)
{
    const size_t rank = cz_comm_rank(comm);
    const cz_status status =
        rank >= *(size_t *)first ? cz_fail(err, CZ_ERR_IO, "disk %zu is full", rank) : CZ_OK;
    return cz_comm_agree(comm, status, err);
}

static void the_first_failure_becomes_everyones(void **state)
{
    (void)state;
    const test_ranks ranks = {4, 100};
    assert_ok(run_ranks(ranks, fail_from_rank, &(size_t){4}, &err));
    assert_fails(run_ranks(ranks, fail_from_rank, &(size_t){2}, &err), CZ_ERR_IO,
                 "rank 2: disk 2 is full");

    cz_error err;
    assert_int_equal(run_ranks(ranks, fail_from_rank, &(size_t){0}, &err), CZ_ERR_IO);
    assert_string_equal(err.message, "disk 0 is full");
}

static cz_status count_swap(void *n_swaps, const cz_swap *swap, cz_error *err)
{
    (void)err;
    memset(swap->receive, 0, swap->receive_nbytes);
    ++*(size_t *)n_swaps;
    return CZ_OK;
}

static cz_status refuse_to_gather(void *context, const void *mine, void *all, size_t nbytes,
                                  cz_error *err)
{
    (void)context, (void)mine, (void)all;
    return cz_fail(err, CZ_ERR_COMM, "%zu bytes were gathered, not swapped", nbytes);
}

/* The swaps of a reduction of 256 KiB, and a gather, among a stage's two ranks. */
static size_t swaps_with(size_t chunk_nbytes, size_t n_stages)
{
    static float whole[2][32768];
    size_t n_swaps = 0;
    cz_comm *comm = NULL;
    cz_transport transport = CZ_TRANSPORT_INIT;
    transport.n_ranks = 2 * n_stages;
    transport.chunk_nbytes = chunk_nbytes;
    transport.context = &n_swaps;
    transport.all_gather = refuse_to_gather;
    transport.swap = count_swap;
    assert_ok(cz_comm_create(&transport, &comm, &err));
    assert_ok(cz_comm_set_stages(comm, n_stages, &err));

    const cz_collectives host = cz_host_collectives(cz_comm_data_parallel(comm));
    const cz_reduction reduction = {whole, CZ_FP32, whole, CZ_FP32, CZ_LENGTH(whole[0]), false};
    const cz_gathering gathering = {.shard = whole, .whole = whole, .shard_nbytes = sizeof *whole};
    assert_ok(host.reduce_scatter(host.context, &reduction, NULL, &err));
    assert_ok(host.all_gather(host.context, &gathering, NULL, &err));
    cz_comm_destroy(comm);
    return n_swaps;
}

static void larger_chunks_take_fewer_swaps(void **state)
{
    (void)state;
    for (size_t n_stages = 1; n_stages <= 2; n_stages++) {
        assert_int_equal(swaps_with(0, n_stages), 32 + 16);
        assert_int_equal(swaps_with(64 * CZ_KIB, n_stages), 4 + 2);
        assert_int_equal(swaps_with(256 * CZ_KIB, n_stages), 1 + 1);
    }
}

static void a_transport_without_functions_is_refused(void **state)
{
    (void)state;
    cz_comm *comm = NULL;
    cz_transport transport = CZ_TRANSPORT_INIT;
    transport.n_ranks = 2;
    assert_fails(cz_comm_create(&transport, &comm, &err), CZ_ERR_ARGUMENT, "rank 0 of 2");
    assert_null(comm);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reductions_sum_in_fp32_and_in_rank_order),
        cmocka_unit_test(gathers_reach_the_ranks_that_want_them),
        cmocka_unit_test(small_values_reach_every_rank),
        cmocka_unit_test(the_first_failure_becomes_everyones),
        cmocka_unit_test(larger_chunks_take_fewer_swaps),
        cmocka_unit_test(a_transport_without_functions_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
