/* Ranks as threads of the test, which start in microseconds and run under the sanitizers. */
#ifndef CZ_TESTS_SUPPORT_RANKS_H
#define CZ_TESTS_SUPPORT_RANKS_H

#include <czero/comm.h>

#include "core/error.h"

/* A rank reports what is wrong through its result: cmocka's checks work on the main thread only. */
typedef cz_status rank_body(cz_comm *comm, void *context, cz_error *err);

/* For a rank_body: returns a failure that quotes the condition, unless it holds. */
#define EXPECT(condition)                                                                          \
    CZ_TRY((condition) ? CZ_OK : cz_fail(err, CZ_ERR_NUMERIC, "line %d: %s", __LINE__, #condition))

typedef struct test_ranks {
    size_t count;
    size_t max_nbytes; /* The transport's limit on one message, which it enforces. 0: 1 GiB. */
} test_ranks;

/* Runs `body` on every rank, and returns their result. The test fails if they differ in it. */
cz_status run_ranks(test_ranks ranks, rank_body *body, void *context, cz_error *err);
/* The same, over a transport that has no all-gather of its own. */
cz_status run_ranks_on_swaps(test_ranks ranks, rank_body *body, void *context, cz_error *err);

_Noreturn void hang(void);
/* For a rank_body: a timeout of a second, which ends the process. */
cz_status set_short_timeout(cz_comm *comm, cz_error *err);
/* run_ranks_on_swaps() in a process of its own, which must exit with that status: 0 after CZ_OK.
 * Returns what it wrote to stderr, in scratch memory. */
const char *run_ranks_in_child(size_t count, rank_body *body, void *context, int expected_status);

/* What the calling rank has sent so far through swaps, which move all weights and gradients. */
size_t rank_sent_nbytes(void);
size_t rank_n_swaps(void);

#endif
