/* The collectives of GPUs, through NCCL. These are cz_module's `connect` and `probe`. */
#ifndef CZ_CORE_COMM_NCCL_COLLECTIVES_H
#define CZ_CORE_COMM_NCCL_COLLECTIVES_H

#include "core/device/module.h"

cz_status cz_nccl_connect(const cz_device *device, const cz_rendezvous axes[CZ_N_AXES],
                          cz_collectives *out, cz_error *err);
cz_gpu_probe cz_nccl_probe;

#endif
