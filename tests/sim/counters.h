/* What the simulator measures. Tests find these functions in its module with dlsym(). */
#ifndef CZ_TESTS_SIM_COUNTERS_H
#define CZ_TESTS_SIM_COUNTERS_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Of one GPU, in this process. Bytes are those asked for, with no rounding. */
typedef struct cz_sim_counters {
    size_t nbytes;
    size_t peak_nbytes;
    size_t pinned_nbytes;
    size_t peak_pinned_nbytes;
    size_t n_allocations;  /* Of device and of pinned memory. */
    size_t n_device_waits; /* cudaDeviceSynchronize(), and each release of either memory. */
    size_t n_launches;     /* Kernels, matmuls, memsets and collectives. Copies are none. */
    /* Synchronizations, queries and copies with pageable memory that ask about work for which the
     * host has not asked before. Events and waits between streams are no work, but pass it on. */
    size_t n_host_waits;
    size_t n_heuristics; /* Calls of cublasLtMatmulAlgoGetHeuristic(). */
    /* Of the copies that were queued between the host and the GPU. */
    size_t uploaded_nbytes;
    size_t downloaded_nbytes;
    size_t n_nccl_calls;     /* A group is one call. */
    size_t nccl_sent_nbytes; /* To other ranks, as a ring or an exchange between pairs sends. */
} cz_sim_counters;

__attribute__((visibility("default"))) cz_sim_counters cz_sim_read_counters(size_t gpu);

/* Sets the counts to 0, and the peaks to what is held now. */
__attribute__((visibility("default"))) void cz_sim_reset_counters(size_t gpu);

#ifdef __cplusplus
}
#endif

#endif
