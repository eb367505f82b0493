/* What the CUDA module offers. Its one export is `const cz_module *cz_cuda_module(void)`. It holds
 * its own copy of the few core files that it needs, and links nothing of libczero. */
#ifndef CZ_CORE_DEVICE_MODULE_H
#define CZ_CORE_DEVICE_MODULE_H

#include "core/comm/collectives.h"
#include "core/comm/watchdog.h"
#include "core/numbers.h"

#define CZ_MODULE_EXPORT "cz_cuda_module"

typedef struct cz_gpu_info {
    char name[256];
    unsigned char uuid[16];
    int capability; /* 75 for 7.5 */
    size_t total_nbytes;
    size_t shared_nbytes; /* The most shared memory that a block may ask for. */
} cz_gpu_info;

/* The ranks form a grid, and a GPU has a communicator along each axis that is longer than one. */
typedef enum cz_axis {
    CZ_IN_STAGE,      /* Its data-parallel group. */
    CZ_ACROSS_STAGES, /* The ranks that have its place in their pipeline stages. */
    CZ_N_AXES,
} cz_axis;

typedef struct cz_rendezvous {
    size_t rank;
    size_t n_ranks;
    char id[128]; /* What rank 0 hands to the others, so that they find each other. */
} cz_rendezvous;

typedef struct cz_module {
    const char *version; /* cz_version() of its build. This field stays the first for good. */

    /* The GPUs that this process sees. CZ_ERR_NOT_FOUND, with what is missing, if there is none. */
    cz_status (*count)(size_t *out, cz_error *err);
    cz_status (*describe)(size_t index, cz_gpu_info *out, cz_error *err);

    /* The device belongs to the calling thread. Closing accepts NULL, and ends its collectives. */
    cz_status (*open)(size_t index, const cz_device **out, cz_error *err);
    void (*close)(const cz_device *device);
    cz_status (*free_nbytes)(const cz_device *device, size_t *out, cz_error *err);

    /* All ranks must have got through `prepare`, which loads NCCL and makes the ids of an axis's
     * rank 0, before any calls `connect` with those. */
    cz_status (*prepare)(const cz_device *device, cz_rendezvous axes[CZ_N_AXES], cz_error *err);
    cz_status (*connect)(const cz_device *device, const cz_rendezvous axes[CZ_N_AXES],
                         cz_collectives *out, cz_error *err);
    cz_gpu_probe *probe; /* Takes the context of those collectives. */

    /* The tables of the layers above, which declare them: optim/gpu.h and train/ops/gpu.h. */
    const struct cz_gpu_optim *optim;
    const struct cz_gpu_ops *ops;
} cz_module;

#endif
