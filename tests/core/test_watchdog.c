/* The timeout ends its process, so each job of ranks runs in a child. */
#include <time.h>
#include <unistd.h>

#include "core/comm/comm.h"
#include "core/comm/watchdog.h"
#include "core/system.h"
#include "tests/support/ranks.h"
#include "tests/support/support.h"

#define LONGER_THAN_A_ROLL_CALL_SECONDS 5
#define DELAYS_PER_SECOND 5

static cz_status meet(cz_comm *comm, cz_error *err)
{
    return cz_comm_agree(comm, CZ_OK, err);
}

static cz_status hang_in_rank_3(cz_comm *comm, void *context, cz_error *err)
{
    (void)context;
    CZ_TRY(set_short_timeout(comm, err));
    CZ_TRY(cz_comm_set_stages(comm, 2, err));
    if (cz_comm_rank(comm) == 3)
        hang();
    /* A rank that only waits gives nobody more time, whatever it has declared. */
    cz_comm_set_activity(comm, CZ_ACTIVITY_WORKING_ALONE);
    CZ_TRY(meet(cz_comm_data_parallel(comm), err));
    return meet(comm, err);
}

/* Most ranks wait for one that is itself waiting. */
static void only_the_hung_rank_is_named(void **state)
{
    (void)state;
    const char *expected = scratch_format(
        "czero: error: a collective timed out after 1 s: rank 3 on %s has hung, or is busy "
        "elsewhere; if a rank may take that long, raise cz_timeout.seconds\n",
        cz_this_host().text);
    assert_string_equal(run_ranks_in_child(8, hang_in_rank_3, NULL, 1), expected);
}

/* Without an answer it blocks, as a driver may. */
static cz_gpu_progress report(void *wait)
{
    if (!wait)
        hang();
    return (cz_gpu_progress){.wait = *(cz_gpu_wait *)wait};
}

/* Rank 2's host waits for the others, but its GPU never gets to the collective that theirs are in.
 */
static cz_status hang_in_gpu_2(cz_comm *comm, void *context, cz_error *err)
{
    (void)context;
    cz_gpu_wait wait = cz_comm_rank(comm) == 2 ? CZ_GPU_BEHIND : CZ_GPU_WAITING;
    CZ_TRY(set_short_timeout(comm, err));
    cz_comm_watch_gpu(comm, report, cz_comm_rank(comm) == 1 ? NULL : &wait);
    if (wait == CZ_GPU_WAITING)
        hang();
    return meet(comm, err);
}

static void a_rank_whose_gpu_hangs_is_named(void **state)
{
    (void)state;
    assert_contains(run_ranks_in_child(3, hang_in_gpu_2, NULL, 1),
                    scratch_format("after 1 s: rank 2 on %s has hung", cz_this_host().text));
}

static cz_status receive_from_each_other(cz_comm *comm, void *context, cz_error *err)
{
    (void)context;
    char byte = 0;
    const size_t rank = cz_comm_rank(comm);
    CZ_TRY(set_short_timeout(comm, err));
    return cz_comm_move(comm, NULL, 1 - rank, &byte, rank, 1, err);
}

static void a_deadlock_blames_no_rank(void **state)
{
    (void)state;
    assert_contains(run_ranks_in_child(2, receive_from_each_other, NULL, 1),
                    "all 2 ranks are waiting");
}

static cz_status work_alone_in_rank_0(cz_comm *comm, void *context, cz_error *err)
{
    (void)context;
    CZ_TRY(set_short_timeout(comm, err));
    if (cz_comm_rank(comm) == 0) {
        const cz_activity before = cz_comm_set_activity(comm, CZ_ACTIVITY_WORKING_ALONE);
        sleep(LONGER_THAN_A_ROLL_CALL_SECONDS);
        EXPECT(cz_comm_set_activity(comm, before) == CZ_ACTIVITY_WORKING_ALONE);
    }
    return meet(comm, err);
}

static void a_rank_that_works_alone_is_waited_for(void **state)
{
    (void)state;
    assert_string_equal(run_ranks_in_child(3, work_alone_in_rank_0, NULL, 0), "");
}

static cz_status be_late_in_rank_1(cz_comm *comm, void *context, cz_error *err)
{
    (void)context;
    CZ_TRY(set_short_timeout(comm, err));
    for (int i = 0; i < LONGER_THAN_A_ROLL_CALL_SECONDS * DELAYS_PER_SECOND; i++) {
        if (cz_comm_rank(comm) == 1)
            nanosleep(&(struct timespec){.tv_nsec = 1000000000 / DELAYS_PER_SECOND}, NULL);
        CZ_TRY(meet(comm, err));
    }
    return CZ_OK;
}

static void waits_do_not_add_up(void **state)
{
    (void)state;
    assert_string_equal(run_ranks_in_child(2, be_late_in_rank_1, NULL, 0), "");
}

static cz_status set_twice(cz_comm *comm, void *seconds, cz_error *err)
{
    cz_timeout timeout = CZ_TIMEOUT_INIT;
    timeout.seconds = *(double *)seconds;
    CZ_TRY(cz_comm_set_timeout(comm, &timeout, err));
    return cz_comm_set_timeout(comm, &timeout, err);
}

static void bad_timeouts_are_refused(void **state)
{
    (void)state;
    const test_ranks ranks = {.count = 2};
    assert_fails(run_ranks(ranks, set_twice, &(double){0}, &err), CZ_ERR_ARGUMENT, "above 0");
    assert_fails(run_ranks(ranks, set_twice, &(double){600}, &err), CZ_ERR_ARGUMENT, "already");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_the_hung_rank_is_named),
        cmocka_unit_test(a_rank_whose_gpu_hangs_is_named),
        cmocka_unit_test(a_deadlock_blames_no_rank),
        cmocka_unit_test(a_rank_that_works_alone_is_waited_for),
        cmocka_unit_test(waits_do_not_add_up),
        cmocka_unit_test(bad_timeouts_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
