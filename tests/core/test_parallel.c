#include "core/parallel.h"

#include <omp.h>
#include <sys/wait.h>
#include <unistd.h>

#include "core/dtype.h"
#include "core/memory.h"
#include "tests/support/support.h"

#define N_PIECES 1000
#define LARGE_NUMEL (2 * CZ_MIB)
#define PATIENCE_SECONDS 60

typedef struct tally {
    size_t first_bad;
    size_t counts[N_PIECES];
} tally;

static cz_status count(void *state, size_t piece, cz_error *err)
{
    tally *t = state;
    t->counts[piece]++;
    return piece < t->first_bad ? CZ_OK : cz_fail(err, CZ_ERR_IO, "piece %zu.", piece);
}

static void the_lowest_failure_wins_and_all_below_it_are_done_once(void **state)
{
    (void)state;
    omp_set_num_threads(3);
    tally t = {.first_bad = 300};
    assert_fails(cz_parallel_for(N_PIECES, count, &t, &err), CZ_ERR_IO, "piece 300.");
    for (size_t i = 0; i <= t.first_bad; i++)
        assert_int_equal(t.counts[i], 1);
    assert_int_equal(cz_parallel_for(N_PIECES, count, &t, NULL), CZ_ERR_IO);
}

static void a_forked_child_does_not_wait_for_its_parents_threads(void **state)
{
    (void)state;
    omp_set_num_threads(3);
    tally t = {.first_bad = N_PIECES};
    assert_ok(cz_parallel_for(N_PIECES, count, &t, &err));
    float *floats = scratch_alloc(2 * LARGE_NUMEL, sizeof *floats);
    const pid_t child = fork();
    if (child == 0) {
        alarm(PATIENCE_SECONDS);
        cz_pages_touch(floats, LARGE_NUMEL * sizeof *floats);
        cz_zero_threaded(floats, LARGE_NUMEL * sizeof *floats);
        cz_convert_threaded(floats + LARGE_NUMEL, CZ_BF16, floats, CZ_FP32, LARGE_NUMEL);
        _exit(cz_parallel_for(N_PIECES, count, &t, NULL) != CZ_OK || t.counts[N_PIECES - 1] != 2);
    }
    int wait_status = -1;
    assert_int_equal(waitpid(child, &wait_status, 0), child);
    assert_int_equal(wait_status, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_lowest_failure_wins_and_all_below_it_are_done_once),
        cmocka_unit_test(a_forked_child_does_not_wait_for_its_parents_threads),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
