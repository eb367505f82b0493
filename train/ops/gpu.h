/* The trainer's part of the CUDA module. */
#ifndef CZ_TRAIN_OPS_GPU_H
#define CZ_TRAIN_OPS_GPU_H

#include "core/device/module.h"
#include "train/ops/ops.h"

/* The ops queue their work on the device's compute stream, and none waits for it. All their
 * device memory is what `reserve` sets aside: exactly `workspace_nbytes`. */
typedef struct cz_gpu_ops {
    cz_status (*create)(const cz_device *device, const cz_gpu_info *info, cz_dtype weight_dtype,
                        cz_ops *out, cz_error *err);
} cz_gpu_ops;

/* Ops with only the name, the types and `workspace_nbytes`, for planning. It needs no module. */
cz_ops cz_gpu_ops_outline(cz_dtype weight_dtype);

#endif
