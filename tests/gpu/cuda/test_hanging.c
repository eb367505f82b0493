/* The timeout, where ranks wait for nothing but NCCL. It ends its process, so each job runs in a
 * child, and the parent opens no GPU. */
#include <time.h>

#include "core/device/gpu.h"
#include "core/system.h"
#include "tests/support/ranks.h"
#include "tests/support/support.h"

#define N_RANKS 3
#define SHARD_NBYTES ((size_t)64)
/* Together they last longer than the timeout and a roll call. */
#define N_DELAYS 100
#define DELAY_NANOSECONDS 50000000

typedef struct job {
    size_t n_gathers;
    void (*before_gather)(size_t rank, size_t n_done);
} job;

static cz_status gather_and_wait(const job *work, size_t rank, const cz_gpu *gpu, char *whole,
                                 cz_error *err)
{
    const cz_device *device = gpu->device;
    const cz_collectives *collectives = &gpu->collectives;
    const cz_gathering gathering = {
        .shard = whole + rank * SHARD_NBYTES, .whole = whole, .shard_nbytes = SHARD_NBYTES};
    for (size_t i = 0; i < work->n_gathers; i++) {
        work->before_gather(rank, i);
        CZ_TRY(collectives->all_gather(collectives->context, &gathering, device->stream, err));
    }
    return device->finish_stream(device->context, device->stream, err);
}

static cz_status run_job(cz_comm *comm, void *work, cz_error *err)
{
    cz_gpu *gpu = NULL;
    cz_buffer whole = {0};
    CZ_TRY(set_short_timeout(comm, err));
    cz_comm_set_activity(comm, CZ_ACTIVITY_WORKING_ALONE);
    CZ_TRY(cz_gpu_open(comm, CZ_ANY_GPU, &gpu, err));
    cz_status status = cz_buffer_alloc(gpu->device, N_RANKS * SHARD_NBYTES, &whole, err);
    cz_comm_set_activity(comm, CZ_ACTIVITY_IN_STEP);
    if (status == CZ_OK)
        status = gather_and_wait(work, cz_comm_rank(comm), gpu, whole.data, err);
    cz_buffer_free(&whole);
    cz_gpu_close(gpu);
    return status;
}

static void hang_in_rank_1(size_t rank, size_t n_done)
{
    if (rank == 1 && n_done == 2)
        hang();
}

static void test_a_rank_that_never_calls_nccl_is_named(void **state)
{
    (void)state;
    assert_contains(run_ranks_in_child(N_RANKS, run_job, &(job){4, hang_in_rank_1}, 1),
                    scratch_format("after 1 s: rank 1 on %s has hung", cz_this_host().text));
}

static void delay_rank_1(size_t rank, size_t n_done)
{
    (void)n_done;
    if (rank == 1)
        nanosleep(&(struct timespec){.tv_nsec = DELAY_NANOSECONDS}, NULL);
}

/* The other ranks queue all their gathers at once, and then wait just once. */
static void test_each_collective_has_a_timeout_of_its_own(void **state)
{
    (void)state;
    assert_string_equal(run_ranks_in_child(N_RANKS, run_job, &(job){N_DELAYS, delay_rank_1}, 0),
                        "");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_rank_that_never_calls_nccl_is_named),
        cmocka_unit_test(test_each_collective_has_a_timeout_of_its_own),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
