/* The CUDA module's one export, which hands out the tables of all layers. */
#include "core/device/module.h"

#include "core/comm/nccl/api.h"
#include "core/comm/nccl/collectives.h"
#include "core/comm/nccl/link.h"
#include "core/device/cuda/device.h"
#include "optim/cuda/kernels.h"
#include "train/ops/cuda/ops.h"

CZ_API const cz_module *cz_cuda_module(void);

static cz_status prepare(const cz_device *device, cz_rendezvous axes[CZ_N_AXES], cz_error *err)
{
    CZ_TRY(cz_nccl_load(err));
    return cz_nccl_prepare(device, axes, err);
}

const cz_module *cz_cuda_module(void)
{
    static const cz_module module = {
        .version = CZ_VERSION,
        .count = cz_cuda_count,
        .describe = cz_cuda_describe,
        .open = cz_cuda_open,
        .close = cz_cuda_close,
        .free_nbytes = cz_cuda_free_nbytes,
        .prepare = prepare,
        .connect = cz_nccl_connect,
        .probe = cz_nccl_probe,
        .optim = &cz_cuda_optim,
        .ops = &cz_cuda_ops,
    };
    return &module;
}
