#include "core/comm/nccl/link.h"

#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "core/device/cuda/device.h"
#include "core/memory.h"

#define ABORT_SECONDS 3

_Static_assert(sizeof(ncclUniqueId) == sizeof((cz_rendezvous){0}.id),
               "an id must fit in a cz_rendezvous");

static const char *describe(cz_nccl_link *link, ncclResult_t result)
{
    const char *detail = cz_nccl.GetLastError(NULL); /* NCCL keeps one for the whole process. */
    snprintf(link->fault, sizeof link->fault, "NCCL: %s; %s", cz_nccl.GetErrorString(result),
             detail && detail[0] ? detail : "run with NCCL_DEBUG=WARN to see more");
    return link->fault;
}

cz_status cz_nccl_check(cz_nccl_link *link, ncclResult_t result, const char *action, cz_error *err)
{
    if (result == ncclSuccess)
        return CZ_OK;
    return cz_cuda_lose(link->device, action, describe(link, result), err);
}

static const char *find_fault(void *context)
{
    cz_nccl_link *link = context;
    for (cz_axis axis = 0; axis < CZ_N_AXES; axis++) {
        if (!link->comms[axis])
            continue;
        ncclResult_t state = ncclSuccess;
        const ncclResult_t result = cz_nccl.CommGetAsyncError(link->comms[axis], &state);
        state = result == ncclSuccess ? state : result;
        if (state != ncclSuccess && state != ncclInProgress)
            return describe(link, state);
    }
    return NULL;
}

static void *run_abort(void *comm)
{
    cz_nccl.CommAbort(comm);
    return NULL;
}

/* NCCL wants all ranks to abort, and may wait for those that know of no failure. It also waits for
 * queued work, which may be behind the other communicator's, so both are aborted at once. */
static bool abort_link(void *context)
{
    cz_nccl_link *link = context;
    pthread_t threads[CZ_N_AXES];
    size_t n_threads = 0;
    bool has_ended = true;
    for (cz_axis axis = 0; axis < CZ_N_AXES; axis++) {
        ncclComm_t comm = link->comms[axis];
        link->comms[axis] = NULL;
        if (comm && pthread_create(&threads[n_threads], NULL, run_abort, comm) == 0)
            n_threads++;
        else if (comm)
            has_ended = false;
    }
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += ABORT_SECONDS;
    for (size_t i = 0; i < n_threads; i++) {
        if (pthread_timedjoin_np(threads[i], NULL, &deadline) != 0) {
            pthread_detach(threads[i]);
            has_ended = false;
        }
    }
    return has_ended;
}

static void close_link(void *context)
{
    cz_nccl_link *link = context;
    for (cz_axis axis = 0; axis < CZ_N_AXES; axis++) {
        if (link->comms[axis])
            cz_nccl.CommDestroy(link->comms[axis]);
    }
    cz_nccl_progress_close(&link->progress);
    free(link);
}

cz_status cz_nccl_prepare(const cz_device *device, cz_rendezvous axes[CZ_N_AXES], cz_error *err)
{
    cz_nccl_link *link = NULL;
    CZ_TRY(CZ_NEW(link, 1, err));
    link->device = device;
    link->rank = axes[CZ_IN_STAGE].rank;
    link->n_ranks = axes[CZ_IN_STAGE].n_ranks;
    *cz_cuda_link_of(device) = (cz_cuda_link){link, find_fault, abort_link, close_link};
    CZ_TRY(cz_nccl_progress_open(&link->progress, device, err));
    for (cz_axis axis = 0; axis < CZ_N_AXES; axis++) {
        if (axes[axis].rank != 0 || axes[axis].n_ranks == 1)
            continue;
        ncclUniqueId id;
        CZ_TRY(cz_nccl_check(link, cz_nccl.GetUniqueId(&id), "making the communicator's id", err));
        memcpy(axes[axis].id, &id, sizeof id);
    }
    return CZ_OK;
}

cz_status cz_nccl_join(const cz_device *device, const cz_rendezvous axes[CZ_N_AXES],
                       cz_nccl_link **out, cz_error *err)
{
    cz_nccl_link *link = *out = cz_cuda_link_of(device)->context;
    for (cz_axis axis = 0; axis < CZ_N_AXES; axis++) {
        const cz_rendezvous *place = &axes[axis];
        if (place->n_ranks == 1)
            continue;
        ncclUniqueId id;
        ncclComm_t comm = NULL;
        memcpy(&id, place->id, sizeof id);
        const ncclResult_t result =
            cz_nccl.CommInitRank(&comm, (int)place->n_ranks, id, (int)place->rank);
        CZ_TRY(cz_nccl_check(link, result, "joining the communicator", err));
        link->comms[axis] = comm;
    }
    return CZ_OK;
}
