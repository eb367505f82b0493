/* The sum of all ranks' terms for one shard, with the bits of host_collectives.c. */
#ifndef CZ_CORE_COMM_NCCL_SUM_H
#define CZ_CORE_COMM_NCCL_SUM_H

#include "core/device/cuda/status.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The types are fp32, bf16 or fp16. */
typedef struct cz_cuda_terms {
    const void *received; /* [n_ranks][numel]. This rank's row is not read. */
    cz_dtype received_dtype;
    const void *own; /* [numel] */
    cz_dtype own_dtype;
    void *sum; /* [numel]. It may be `own`. */
    cz_dtype sum_dtype;
    size_t rank;
    size_t n_ranks;
    size_t numel;
    bool add; /* Add to what `sum` holds. */
} cz_cuda_terms;

/* Adds in fp32 and in rank order, and rounds once. */
cz_status cz_cuda_sum_terms(const cz_device *device, const cz_cuda_terms *terms, cz_stream *stream,
                            cz_error *err);

#ifdef __cplusplus
}
#endif

#endif
