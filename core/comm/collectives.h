/* All-gather and reduce-scatter on device memory, as a table: host_collectives.c for the CPU, and
 * nccl/collectives.c for GPUs. A whole buffer is one equal shard for each rank. Calls queue their
 * work on a stream, allocate nothing, and come in the same order, on one stream at a time, on every
 * rank. */
#ifndef CZ_CORE_COMM_COLLECTIVES_H
#define CZ_CORE_COMM_COLLECTIVES_H

#include <czero/comm.h>

#include "core/device/device.h"

typedef struct cz_gathering {
    const void *shard; /* May be this rank's part of `whole`. */
    void *whole;       /* NULL on a rank that only serves the others. */
    size_t shard_nbytes;
    bool shard_on_host;
    bool all_want; /* No rank's `whole` is NULL. */
} cz_gathering;

typedef struct cz_reduction {
    const void *whole; /* This rank's terms. NULL stands for zeros. */
    cz_dtype whole_dtype;
    void *shard; /* Gets this rank's shard of the sum. It may be that part of `whole`. */
    cz_dtype shard_dtype;
    size_t shard_numel;
    bool add; /* Add to what `shard` holds. */
} cz_reduction;

typedef struct cz_collectives {
    void *context;
    cz_status (*all_gather)(void *context, const cz_gathering *gathering, cz_stream *stream,
                            cz_error *err);
    /* Sums in fp32, and rounds once to the shard's type. */
    cz_status (*reduce_scatter)(void *context, const cz_reduction *reduction, cz_stream *stream,
                                cz_error *err);
} cz_collectives;

/* For host memory. These sum in rank order. */
cz_collectives cz_host_collectives(cz_comm *comm);

#endif
