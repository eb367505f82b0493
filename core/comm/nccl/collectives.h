/* The collectives of GPUs, through NCCL. These are cz_module's `prepare` and `connect`. */
#ifndef CZ_CORE_COMM_NCCL_COLLECTIVES_H
#define CZ_CORE_COMM_NCCL_COLLECTIVES_H

#include "core/device/module.h"

cz_status cz_nccl_prepare(const cz_device *device, size_t rank, cz_rendezvous_id *id,
                          cz_error *err);
cz_status cz_nccl_connect(const cz_device *device, const cz_rendezvous_id *id, size_t rank,
                          size_t n_ranks, cz_collectives *out, cz_error *err);

#endif
