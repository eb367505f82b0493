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
        for (size_t i = 0; i < CZ_LENGTH(limits); i++) {
            assert_ok(run_ranks((test_ranks){count, limits[i]}, body, NULL, &err));
            assert_ok(run_ranks_on_swaps((test_ranks){count, limits[i]}, body, NULL, &err));
        }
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
    cz_reduction reduction = {.whole = rank == 1 ? NULL : whole,
                              .whole_dtype = dtype,
                              .shard = shard,
                              .shard_dtype = CZ_FP32,
                              .shard_numel = SHARD_NUMEL,
                              .route.dtype = dtype};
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

static float rounded(float value)
{
    uint16_t bits;
    cz_convert(&bits, CZ_BF16, &value, CZ_FP32, 1);
    cz_convert(&value, CZ_FP32, &bits, CZ_BF16, 1);
    return value;
}

static cz_status reduce_rounded(cz_comm *comm, bool shares_sum, cz_error *err)
{
    const size_t rank = cz_comm_rank(comm);
    const size_t numel = cz_comm_n_ranks(comm) * SHARD_NUMEL;
    float whole[MOST_RANKS * SHARD_NUMEL];
    for (size_t i = 0; i < numel; i++)
        whole[i] = term(rank, i, CZ_FP32);
    const cz_reduction reduction = {
        .whole = whole,
        .shard = whole + rank * SHARD_NUMEL,
        .shard_numel = SHARD_NUMEL,
        .route.dtype = CZ_BF16,
        .shares_sum = shares_sum,
    };
    CZ_TRY(cz_host_collectives(comm).reduce_scatter(comm, &reduction, NULL, err));

    for (size_t i = 0; i < numel; i++) {
        const size_t owner = i / SHARD_NUMEL;
        float sum = 0;
        for (size_t other = 0; other < cz_comm_n_ranks(comm); other++)
            sum += other == owner ? term(other, i, CZ_FP32) : rounded(term(other, i, CZ_FP32));
        if (shares_sum)
            EXPECT(whole[i] == rounded(sum));
        else
            EXPECT(whole[i] == (owner == rank ? sum : term(rank, i, CZ_FP32)));
    }
    return CZ_OK;
}

static cz_status reduce_in_16_bits(cz_comm *comm, void *context, cz_error *err)
{
    (void)context;
    CZ_TRY(cz_comm_agree(comm, reduce_rounded(comm, false, err), err));
    return cz_comm_agree(comm, reduce_rounded(comm, true, err), err);
}

static void only_what_travels_is_rounded(void **state)
{
    (void)state;
    run_on_all_shapes(reduce_in_16_bits);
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

#define MANY_RANKS 17
#define MANY_FLAGS 5000

static size_t ceil_log2(size_t count)
{
    size_t n_steps = 0;
    while ((size_t)1 << n_steps < count)
        n_steps++;
    return n_steps;
}

static cz_status gather_in_log_steps(cz_comm *comm, cz_comm *group, cz_error *err)
{
    const size_t n_swaps = rank_n_swaps();
    const uint64_t n_exchanges = cz_comm_n_exchanges(comm);
    const size_t rank = cz_comm_rank(comm);
    size_t all[MANY_RANKS];
    CZ_TRY(cz_comm_collect(group, &rank, all, sizeof rank, err));
    for (size_t other = 0; other < cz_comm_n_ranks(group); other++)
        EXPECT(all[other] == rank - cz_comm_rank(group) + other);
    EXPECT(rank_n_swaps() - n_swaps == ceil_log2(cz_comm_n_ranks(group)));
    EXPECT(cz_comm_n_exchanges(comm) - n_exchanges == (cz_comm_n_ranks(group) > 1));
    return CZ_OK;
}

static cz_status exchange_in_log_steps(cz_comm *comm, void *context, cz_error *err)
{
    (void)context;
    const size_t rank = cz_comm_rank(comm);
    const size_t n_ranks = cz_comm_n_ranks(comm);
    const size_t n_steps = ceil_log2(n_ranks);
    CZ_TRY(gather_in_log_steps(comm, comm, err));
    CZ_TRY(cz_comm_set_stages(comm, n_ranks % 2 ? 1 : 2, err));
    CZ_TRY(gather_in_log_steps(comm, cz_comm_data_parallel(comm), err));

    for (size_t root = 0; root < n_ranks; root++) {
        const size_t n_swaps = rank_n_swaps();
        size_t value = rank;
        CZ_TRY(cz_comm_broadcast(comm, &value, sizeof value, root, err));
        EXPECT(value == root && rank_n_swaps() - n_swaps <= n_steps);
    }

    const size_t sent_nbytes = rank_sent_nbytes();
    bool flags[MANY_FLAGS] = {false};
    flags[MANY_FLAGS - 1 - rank] = true;
    CZ_TRY(cz_comm_any(comm, flags, MANY_FLAGS, err));
    for (size_t i = 0; i < MANY_FLAGS; i++)
        EXPECT(flags[MANY_FLAGS - 1 - i] == (i < n_ranks));
    EXPECT(rank_sent_nbytes() - sent_nbytes == n_steps * MANY_FLAGS);
    return CZ_OK;
}

static void exchanges_take_log_n_steps(void **state)
{
    (void)state;
    for (size_t count = 1; count <= MANY_RANKS; count++)
        assert_ok(run_ranks_on_swaps((test_ranks){count, 0}, exchange_in_log_steps, NULL, &err));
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
    transport.swap = count_swap;
    assert_ok(cz_comm_create(&transport, &comm, &err));
    assert_ok(cz_comm_set_stages(comm, n_stages, &err));

    const cz_collectives host = cz_host_collectives(comm);
    const cz_reduction reduction = {
        .whole = whole, .shard = whole, .shard_numel = CZ_LENGTH(whole[0])};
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
        cmocka_unit_test(only_what_travels_is_rounded),
        cmocka_unit_test(gathers_reach_the_ranks_that_want_them),
        cmocka_unit_test(small_values_reach_every_rank),
        cmocka_unit_test(exchanges_take_log_n_steps),
        cmocka_unit_test(the_first_failure_becomes_everyones),
        cmocka_unit_test(larger_chunks_take_fewer_swaps),
        cmocka_unit_test(a_transport_without_functions_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
