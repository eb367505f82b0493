/* Collectives on host values, over a transport. They work through a scratch area of a few chunks
 * that is set aside at the start, so none can fail on one rank for lack of memory. Sums are taken
 * in rank order. */
#ifndef CZ_CORE_COMM_COMM_H
#define CZ_CORE_COMM_COMM_H

#include <czero/comm.h>

#include "core/error.h"

#define CZ_MAX_RANKS ((size_t)1 << 20)
#define CZ_MAX_PIPELINE_STAGES ((size_t)64)

size_t cz_comm_n_pipeline_stages(const cz_comm *comm);
/* The ranks of this rank's pipeline stage, numbered from 0. Without a pipeline it is `comm`. */
cz_comm *cz_comm_data_parallel(cz_comm *comm);
/* Fails unless so many ranks can make so many pipeline stages. */
cz_status cz_check_stages(size_t n_ranks, size_t n_stages, cz_error *err);

/* Breaks the communicator if the other ranks cannot be told of `status`. Returns whether it is
 * broken. */
bool cz_comm_break_on(cz_comm *comm, cz_status status);

/* An all-gather: leaves every rank's `nbytes` in `all`, in rank order. */
cz_status cz_comm_collect(cz_comm *comm, const void *mine, void *all, size_t nbytes, cz_error *err);
/* Sets each flag that is set on any rank. */
cz_status cz_comm_any(cz_comm *comm, bool *flags, size_t n_flags, cz_error *err);
/* Replaces each byte with its exclusive or over the ranks. */
cz_status cz_comm_xor(cz_comm *comm, void *data, size_t nbytes, cz_error *err);
/* The lowest rank whose value differs from rank 0's, or 0 if none does. */
cz_status cz_comm_find_dissent(cz_comm *comm, uint64_t value, size_t *rank, cz_error *err);
cz_status cz_comm_broadcast(cz_comm *comm, void *data, size_t nbytes, size_t root, cz_error *err);
/* A send and a receive of any size. Only the ranks that it names take part. */
cz_status cz_comm_swap(cz_comm *comm, const cz_swap *swap, cz_error *err);
/* Copies `src` on rank `from` to `dst` on rank `to`. Other ranks return at once. */
cz_status cz_comm_move(cz_comm *comm, const void *src, size_t from, void *dst, size_t to,
                       size_t nbytes, cz_error *err);

#endif
