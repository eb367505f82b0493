/* Collectives on device memory, as a table: host_collectives.c for the CPU, and nccl/collectives.c
 * for GPUs. A whole buffer is one equal shard for each rank of the data-parallel group. Calls queue
 * their work on a stream, allocate nothing, and come in the same order, on one stream at a time, on
 * every rank. No rank needs to know which of the others have a `whole`. */
#ifndef CZ_CORE_COMM_COLLECTIVES_H
#define CZ_CORE_COMM_COLLECTIVES_H

#include <czero/comm.h>

#include "core/device/device.h"

typedef struct cz_gathering {
    const void *shard; /* May be this rank's part of `whole`. */
    void *whole;       /* NULL on a rank that only serves the others. */
    size_t shard_nbytes;
    bool shard_on_host;
    void *scratch; /* On a GPU without `whole`: as much memory, which gets the shards instead. */
    const struct cz_gathering *next; /* Another one that goes in the same call, or NULL. */
} cz_gathering;

/* How the terms of a sum get to their owner. */
typedef struct cz_route {
    cz_dtype dtype; /* They are rounded to it on the way. */
    /* False: the owner gets all terms and adds them in fp32, in rank order, with its own unrounded.
     * True: NCCL adds them on the way, in `dtype` and an order of its own. The CPU ignores it. */
    bool sums_in_transit;
} cz_route;

typedef struct cz_reduction {
    const void *whole; /* This rank's terms. NULL stands for zeros. */
    cz_dtype whole_dtype;
    void *shard; /* Gets this rank's shard of the sum. It may be that part of `whole`. */
    cz_dtype shard_dtype;
    size_t shard_numel;
    bool add; /* Add to what `shard` holds. */
    cz_route route;
    /* An all-reduce, in place: the whole sum then replaces the terms, with the same bits on all
     * ranks. It is rounded to the route's type, if that is the narrower. */
    bool shares_sum;
    void *scratch; /* On a GPU: cz_reduction_scratch_nbytes() of its memory. */
} cz_reduction;

typedef struct cz_collectives {
    void *context;
    cz_status (*all_gather)(void *context, const cz_gathering *gathering, cz_stream *stream,
                            cz_error *err);
    cz_status (*reduce_scatter)(void *context, const cz_reduction *reduction, cz_stream *stream,
                                cz_error *err);
    /* Between pipeline stages. The ranks are numbered in the whole job, have this rank's place in
     * their stages, and must give the same sizes. */
    cz_status (*swap)(void *context, const cz_swap *swap, cz_stream *stream, cz_error *err);
} cz_collectives;

/* For a whole of `numel` elements. `is_in_place`: there is a `whole`, and the sum replaces a part
 * of it. */
static inline size_t cz_reduction_scratch_nbytes(cz_route route, cz_dtype whole_dtype, size_t numel,
                                                 bool is_in_place)
{
    const size_t nbytes = numel * cz_dtype_nbytes(route.dtype);
    const bool converts = route.dtype != whole_dtype;
    if (route.sums_in_transit)
        return converts || !is_in_place ? nbytes : 0;
    return converts ? 2 * nbytes : nbytes;
}

static inline bool cz_route_narrows(cz_route route, cz_dtype dtype)
{
    return cz_dtype_nbytes(route.dtype) < cz_dtype_nbytes(dtype);
}

/* For host memory. `comm` is the whole job's. */
cz_collectives cz_host_collectives(cz_comm *comm);

#endif
