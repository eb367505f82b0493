/* Work that may fail, divided among all threads. */
#ifndef CZ_CORE_PARALLEL_H
#define CZ_CORE_PARALLEL_H

#include "core/error.h"

/* False in a forked child, such as a data loader's worker. It lacks its parent's OpenMP threads,
 * and a parallel region would wait for them for ever. */
bool cz_has_threads(void);

typedef cz_status (*cz_piece_job)(void *state, size_t piece, cz_error *err);

/* Does the job for each piece, in any order and on any thread. If some fail, the result is that of
 * the lowest, and higher ones may be left undone. */
cz_status cz_parallel_for(size_t n_pieces, cz_piece_job job, void *state, cz_error *err);

#endif
