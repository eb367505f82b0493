/* The optimizer's kernels. A launch takes a batch of segments, whose descriptions travel as the
 * kernel's argument, so that nothing has to be copied or kept alive for it. */
#ifndef CZ_OPTIM_CUDA_BATCH_H
#define CZ_OPTIM_CUDA_BATCH_H

#include "core/device/cuda/status.h"

#ifdef __cplusplus
extern "C" {
#endif

#include "optim/update.h"

#define CZ_BATCH_LENGTH 32 /* A kernel's arguments are limited to 4 KiB. */
#define CZ_BATCH_THREADS 256
#define CZ_BATCH_TILE_NUMEL ((size_t)8192) /* A block's part of a segment. */

/* Segment i belongs to the blocks from first[i] up to first[i + 1], which may be none. */
typedef struct cz_batch_blocks {
    unsigned n_segments;
    unsigned first[CZ_BATCH_LENGTH + 1];
} cz_batch_blocks;

/* A segment needs a block for each tile. */
typedef struct cz_adamw_batch {
    cz_batch_blocks blocks;
    cz_update updates[CZ_BATCH_LENGTH];
} cz_adamw_batch;

cz_status cz_launch_adamw(const cz_device *device, const cz_adamw_batch *batch, cz_error *err);

/* A segment may have any number of blocks, which fixes the order of its sum. */
typedef struct cz_squares_batch {
    cz_batch_blocks blocks;
    cz_dtype dtype;
    const void *grads[CZ_BATCH_LENGTH];
    size_t numels[CZ_BATCH_LENGTH];
    double *block_sums; /* Scratch, on the device like `sums`. */
    double *sums;       /* [n_segments] */
} cz_squares_batch;

cz_status cz_launch_squares(const cz_device *device, const cz_squares_batch *batch, cz_error *err);

#ifdef __cplusplus
}
#endif

#endif
