/* A GPU as a cz_device. The first five functions are cz_module's, where their contracts are. */
#ifndef CZ_CORE_DEVICE_CUDA_DEVICE_H
#define CZ_CORE_DEVICE_CUDA_DEVICE_H

#include "core/device/cuda/status.h"
#include "core/device/module.h"

cz_status cz_cuda_count(size_t *out, cz_error *err);
cz_status cz_cuda_describe(size_t index, cz_gpu_info *out, cz_error *err);
cz_status cz_cuda_open(size_t index, const cz_device **out, cz_error *err);
void cz_cuda_close(const cz_device *device);
cz_status cz_cuda_free_nbytes(const cz_device *device, size_t *out, cz_error *err);

/* A device's connection to the other ranks. Work that waits for a failed rank never ends, so the
 * device watches the link whenever the host waits. */
typedef struct cz_cuda_link {
    void *context;                       /* NULL without a link. */
    const char *(*fault)(void *context); /* What has gone wrong, or NULL. */
    bool (*abort)(void *context);        /* Ends the collectives under way; false if it cannot. */
    void (*close)(void *context);
} cz_cuda_link;

/* To be filled in once. The device closes it. */
cz_cuda_link *cz_cuda_link_of(const cz_device *device);

/* Lets another thread than the device's own query its events. */
void cz_cuda_prepare_thread(const cz_device *device);

/* Fails, with the first cause, if the device is lost. */
cz_status cz_cuda_check_alive(const cz_device *device, cz_error *err);

#endif
