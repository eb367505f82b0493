/* A GPU's NCCL communicators: their start, their faults and their end. */
#ifndef CZ_CORE_COMM_NCCL_LINK_H
#define CZ_CORE_COMM_NCCL_LINK_H

#include "core/comm/nccl/api.h"
#include "core/comm/nccl/progress.h"
#include "core/device/module.h"

/* The device owns it. */
typedef struct cz_nccl_link {
    const cz_device *device;
    ncclComm_t
        comms[CZ_N_AXES]; /* NULL before joining, on an axis of one rank, and once aborted. */
    size_t rank;          /* In its pipeline stage. */
    size_t n_ranks;
    cz_nccl_progress progress;
    char fault[CZ_KIB];
} cz_nccl_link;

/* cz_module's `prepare`, once NCCL is loaded. */
cz_status cz_nccl_prepare(const cz_device *device, cz_rendezvous axes[CZ_N_AXES], cz_error *err);

/* Collective, after that. */
cz_status cz_nccl_join(const cz_device *device, const cz_rendezvous axes[CZ_N_AXES],
                       cz_nccl_link **out, cz_error *err);

/* Gives the device up, unless `result` is a success. */
cz_status cz_nccl_check(cz_nccl_link *link, ncclResult_t result, const char *action, cz_error *err);

#endif
