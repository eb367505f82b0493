/* What a run makes of the GPU's free memory. First it chooses the head's chunk. Then it shares out
 * the rest, between the micro-batches that it runs together and the state that an automatic ratio
 * leaves on the GPU, so that a step moves the fewest bytes through the host's memory. What is
 * still left retains gathered weights. */
#ifndef CZ_TRAIN_SETUP_TUNING_H
#define CZ_TRAIN_SETUP_TUNING_H

#include "train/setup/footprint.h"

/* CUDA loads kernels at their first use, and rounds each allocation up. */
#define CZ_GPU_RESERVE_NBYTES (256 * CZ_MIB)

static inline bool cz_fits_gpu(const cz_footprint *footprint, size_t free_nbytes)
{
    return footprint->gpu_nbytes + CZ_GPU_RESERVE_NBYTES <= free_nbytes;
}

/* Whether it runs micro-batches together without being asked. */
static inline bool cz_merges_by_itself(const cz_workload *workload)
{
    return workload->on_gpu && cz_offloads(&workload->settings) && workload->train.n_rows > 0 &&
           workload->inputs->split.n_cuts == 0;
}

/* Sets the workload's `tuning`, and gives its footprint then. It takes `asked_n_merged` in any
 * case, and `resumed_n_merged` if that fits. One that cannot fit gets the tuning that needs least.
 * `gpu_nbytes` is SIZE_MAX where it is not known: then nothing is spent on speed. */
cz_status cz_tune(cz_workload *workload, size_t gpu_nbytes, cz_footprint *out, cz_error *err);

#endif
