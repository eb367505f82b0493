/* What a run makes of the GPU's free memory. In this order, it chooses the head's chunk, the
 * micro-batches that it runs together, and the state that an automatic ratio leaves on the GPU. */
#ifndef CZ_TRAIN_SETUP_TUNING_H
#define CZ_TRAIN_SETUP_TUNING_H

#include "train/setup/footprint.h"

/* CUDA loads kernels at their first use, and rounds each allocation up. */
#define CZ_GPU_RESERVE_NBYTES (256 * CZ_MIB)

static inline bool cz_fits_gpu(const cz_footprint *footprint, size_t free_nbytes)
{
    return footprint->gpu_nbytes + CZ_GPU_RESERVE_NBYTES <= free_nbytes;
}

/* Sets the workload's `tuning`, and gives its footprint then. One that cannot fit gets the tuning
 * that needs least. `gpu_nbytes` is SIZE_MAX where it is not known: everything then fits, but an
 * automatic ratio keeps nothing. */
cz_status cz_tune(cz_workload *workload, size_t gpu_nbytes, cz_footprint *out, cz_error *err);

#endif
