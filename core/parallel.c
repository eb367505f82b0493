#include "core/parallel.h"

#include <pthread.h>
#include <stdatomic.h>

static bool is_forked;

static void note_fork(void)
{
    is_forked = true;
}

__attribute__((constructor)) static void watch_for_forks(void)
{
    pthread_atfork(NULL, NULL, note_fork);
}

bool cz_has_threads(void)
{
    return !is_forked;
}

cz_status cz_parallel_for(size_t n_pieces, cz_piece_job job, void *state, cz_error *err)
{
    atomic_size_t lowest_failed = n_pieces;
    cz_status result = CZ_OK;
#pragma omp parallel for schedule(guided) if (n_pieces > 1 && cz_has_threads())
    for (size_t piece = 0; piece < n_pieces; piece++) {
        cz_error own;
        const cz_status status = piece < lowest_failed ? job(state, piece, &own) : CZ_OK;
        if (status == CZ_OK)
            continue;
#pragma omp critical(cz_parallel_for)
        if (piece < lowest_failed) {
            lowest_failed = piece;
            result = cz_fail(err, status, "%s", own.message);
        }
    }
    return result;
}
