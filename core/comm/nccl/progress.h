/* How far a GPU has got with its collectives, as events before and after each tell. The host
 * queues them without waiting, and may then block anywhere, even in another library. */
#ifndef CZ_CORE_COMM_NCCL_PROGRESS_H
#define CZ_CORE_COMM_NCCL_PROGRESS_H

#include <stdatomic.h>

#include "core/comm/watchdog.h"
#include "core/device/device.h"

/* The latest ones. CUDA makes the host wait before it has queued as many. */
#define CZ_N_TRACKED_CALLS 512

typedef struct cz_tracked_call {
    cz_event *start;
    cz_event *end;
} cz_tracked_call;

typedef struct cz_nccl_progress {
    const cz_device *device;
    cz_tracked_call calls[CZ_N_TRACKED_CALLS]; /* A ring. */
    cz_stream *stream;                         /* Of the call that the host is in. */
    atomic_bool is_in_call;                    /* NCCL may block there, to connect to a rank. */
    _Atomic uint64_t n_queued;
    uint64_t n_finished; /* The probe's own. */
} cz_nccl_progress;

/* On zeroed memory. It must be closed also after a failure. */
cz_status cz_nccl_progress_open(cz_nccl_progress *progress, const cz_device *device, cz_error *err);
void cz_nccl_progress_close(cz_nccl_progress *progress);

/* Around each group of NCCL's calls. */
cz_status cz_nccl_progress_enter(cz_nccl_progress *progress, cz_stream *stream, cz_error *err);
cz_status cz_nccl_progress_leave(cz_nccl_progress *progress, cz_error *err);

/* For one other thread. A GPU that has failed is idle: its own thread reports that. */
cz_gpu_progress cz_nccl_progress_probe(cz_nccl_progress *progress);

#endif
