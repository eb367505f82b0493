/* Whether a run fits in the memory that is free, and what to change if it does not. */
#ifndef CZ_TRAIN_SETUP_FIT_H
#define CZ_TRAIN_SETUP_FIT_H

#include "train/setup/footprint.h"

/* CUDA loads kernels at their first use, and rounds each allocation up. */
#define CZ_GPU_RESERVE_NBYTES (256 * CZ_MIB)

static inline bool cz_fits_gpu(const cz_footprint *footprint, size_t free_nbytes)
{
    return footprint->gpu_nbytes + CZ_GPU_RESERVE_NBYTES <= free_nbytes;
}

/* Sets the workload's `max_head_chunk` to the largest with which it fits, or else to the one that
 * needs least, and gives its footprint then. */
cz_status cz_fit_head(cz_workload *workload, size_t gpu_nbytes, cz_footprint *out, cz_error *err);

/* Collective. Fails with CZ_ERR_MEMORY unless the run fits in RAM, all ranks of a machine together,
 * and in `gpu_nbytes` if it uses a GPU. The error names the mildest settings that fit both. */
cz_status cz_check_fit(const cz_workload *workload, cz_comm *comm, size_t gpu_nbytes,
                       cz_error *err);

/* Collective. Whether the RAM of every machine would hold the run with its snapshots too. */
cz_status cz_snapshots_fit(cz_workload workload, cz_comm *comm, bool *fits, cz_error *err);

#endif
