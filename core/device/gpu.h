/* Inside a cz_gpu. */
#ifndef CZ_CORE_DEVICE_GPU_H
#define CZ_CORE_DEVICE_GPU_H

#include <czero/gpu.h>

#include "core/device/module.h"

#define CZ_BF16_CAPABILITY 80

struct cz_gpu {
    const cz_module *module;
    const cz_device *device;
    size_t index;
    cz_gpu_info info;
    size_t n_ranks; /* Of its pipeline stage. */
    size_t n_stages;
    bool spans_machines;        /* Its stage has other ranks on this machine, and on others too. */
    cz_collectives collectives; /* Only with several ranks. */
    cz_comm *watching_comm;     /* Whose timeout covers them, or NULL. */
};

#endif
