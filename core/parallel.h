/* Work that may fail, divided among all threads. */
#ifndef CZ_CORE_PARALLEL_H
#define CZ_CORE_PARALLEL_H

#include "core/error.h"

typedef cz_status (*cz_piece_job)(void *state, size_t piece, cz_error *err);

/* Does the job for each piece, in any order and on any thread. If some fail, the result is that of
 * the lowest, and higher ones may be left undone. A forked child, such as a data loader's worker
 * that reads a checkpoint, does all on the calling thread. */
cz_status cz_parallel_for(size_t n_pieces, cz_piece_job job, void *state, cz_error *err);

#endif
