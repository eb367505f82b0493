/* The CUDA module's one export, which hands out the tables of all layers. */
#include "core/device/module.h"

#include "core/comm/nccl/collectives.h"
#include "core/device/cuda/device.h"
#include "optim/cuda/kernels.h"
#include "train/ops/cuda/ops.h"

CZ_API const cz_module *cz_cuda_module(void);

const cz_module *cz_cuda_module(void)
{
    static const cz_module module = {
        .version = CZ_VERSION,
        .count = cz_cuda_count,
        .describe = cz_cuda_describe,
        .open = cz_cuda_open,
        .close = cz_cuda_close,
        .free_nbytes = cz_cuda_free_nbytes,
#ifdef CZ_HAS_NCCL
        .prepare = cz_nccl_prepare,
        .connect = cz_nccl_connect,
#endif
        .optim = &cz_cuda_optim,
        .ops = &cz_cuda_ops,
    };
    return &module;
}
