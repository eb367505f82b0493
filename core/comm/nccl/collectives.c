#include "core/comm/nccl/collectives.h"

#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "core/comm/nccl/api.h"
#include "core/device/cuda/convert.h"
#include "core/device/cuda/device.h"
#include "core/dtype.h"
#include "core/memory.h"

#define PIECE_ALIGNMENT 128
#define ABORT_SECONDS 3
#define WARM_UP_NUMEL 4096

_Static_assert(sizeof(ncclUniqueId) == sizeof(cz_rendezvous_id),
               "an id must fit in a cz_rendezvous_id");

typedef struct nccl_link {
    const cz_device *device;
    ncclComm_t comm; /* NULL before `connect`, and once aborted. */
    size_t rank;
    size_t n_ranks;
    cz_buffer scratch;
    size_t piece_nbytes; /* The scratch holds a piece of every rank's shard. */
    char fault[CZ_KIB];
} nccl_link;

static const char *describe(nccl_link *link, ncclResult_t result)
{
    const char *detail = cz_nccl.GetLastError(link->comm);
    snprintf(link->fault, sizeof link->fault, "NCCL: %s; %s", cz_nccl.GetErrorString(result),
             detail && detail[0] ? detail : "run with NCCL_DEBUG=WARN to see more");
    return link->fault;
}

static cz_status check(nccl_link *link, ncclResult_t result, const char *action, cz_error *err)
{
    if (result == ncclSuccess)
        return CZ_OK;
    return cz_cuda_lose(link->device, action, describe(link, result), err);
}

static const char *find_fault(void *context)
{
    nccl_link *link = context;
    if (!link->comm)
        return NULL;
    ncclResult_t state = ncclSuccess;
    const ncclResult_t result = cz_nccl.CommGetAsyncError(link->comm, &state);
    state = result == ncclSuccess ? state : result;
    return state == ncclSuccess || state == ncclInProgress ? NULL : describe(link, state);
}

static void *run_abort(void *comm)
{
    cz_nccl.CommAbort(comm);
    return NULL;
}

/* NCCL wants all ranks to abort, and may wait for those that know of no failure. */
static bool abort_link(void *context)
{
    nccl_link *link = context;
    ncclComm_t comm = link->comm;
    pthread_t thread;
    struct timespec deadline;
    link->comm = NULL;
    if (!comm)
        return true;
    if (pthread_create(&thread, NULL, run_abort, comm) != 0)
        return false;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += ABORT_SECONDS;
    if (pthread_timedjoin_np(thread, NULL, &deadline) == 0)
        return true;
    pthread_detach(thread);
    return false;
}

static void close_link(void *context)
{
    nccl_link *link = context;
    if (link->comm)
        cz_nccl.CommDestroy(link->comm);
    cz_buffer_free(&link->scratch);
    free(link);
}

/* Gathers `nbytes` of every shard, from `begin` on, side by side at `dst`. */
static cz_status gather_range(nccl_link *link, const cz_gathering *gathering, size_t begin,
                              size_t nbytes, char *dst, cz_stream *stream, cz_error *err)
{
    const cz_device *device = link->device;
    const char *src = (const char *)gathering->shard + begin;
    if (gathering->shard_on_host) {
        char *own = dst + link->rank * nbytes;
        CZ_TRY(device->copy(device->context, own, src, nbytes, CZ_HOST_TO_DEVICE, stream, err));
        src = own;
    }
    return check(link,
                 cz_nccl.AllGather(src, dst, nbytes, ncclUint8, link->comm, cz_cuda_stream(stream)),
                 "an all-gather", err);
}

static cz_status all_gather(void *context, const cz_gathering *gathering, cz_stream *stream,
                            cz_error *err)
{
    nccl_link *link = context;
    const cz_device *device = link->device;
    const size_t shard_nbytes = gathering->shard_nbytes;
    char *whole = gathering->whole;
    CZ_TRY(cz_cuda_check_alive(device, err));
    if (gathering->all_want && shard_nbytes > 0)
        return gather_range(link, gathering, 0, shard_nbytes, whole, stream, err);

    /* A rank with no `whole` has only the scratch to receive in, and all must count alike. */
    char *pieces = link->scratch.data;
    for (size_t begin = 0; begin < shard_nbytes; begin += link->piece_nbytes) {
        const size_t nbytes = cz_min(link->piece_nbytes, shard_nbytes - begin);
        CZ_TRY(gather_range(link, gathering, begin, nbytes, pieces, stream, err));
        for (size_t rank = 0; whole && rank < link->n_ranks; rank++) {
            char *part = whole + rank * shard_nbytes;
            if (part != gathering->shard)
                CZ_TRY(device->copy(device->context, part + begin, pieces + rank * nbytes, nbytes,
                                    CZ_DEVICE_TO_DEVICE, stream, err));
        }
    }
    return CZ_OK;
}

/* Lays this rank's terms for `numel` elements of every shard side by side in the scratch. */
static cz_status stage_terms(nccl_link *link, const cz_reduction *reduction, size_t begin,
                             size_t numel, cz_stream *stream, cz_error *err)
{
    const cz_device *device = link->device;
    if (!reduction->whole)
        return device->zero(device->context, link->scratch.data,
                            link->n_ranks * numel * sizeof(float), stream, err);
    const cz_cuda_conversion widening = {
        .dst = link->scratch.data,
        .dst_dtype = CZ_FP32,
        .src = cz_element(reduction->whole, reduction->whole_dtype, begin),
        .src_dtype = reduction->whole_dtype,
        .n_rows = link->n_ranks,
        .row_numel = numel,
        .src_stride = reduction->shard_numel,
    };
    return cz_cuda_convert(device, &widening, stream, err);
}

static cz_status reduce_piece(nccl_link *link, const cz_reduction *reduction, size_t begin,
                              size_t numel, cz_stream *stream, cz_error *err)
{
    float *terms = link->scratch.data;
    float *sums = terms + link->rank * numel;
    CZ_TRY(stage_terms(link, reduction, begin, numel, stream, err));
    const ncclResult_t result = cz_nccl.ReduceScatter(terms, sums, numel, ncclFloat32, ncclSum,
                                                      link->comm, cz_cuda_stream(stream));
    CZ_TRY(check(link, result, "a reduce-scatter", err));
    const cz_cuda_conversion rounding = {
        .dst = cz_element(reduction->shard, reduction->shard_dtype, begin),
        .dst_dtype = reduction->shard_dtype,
        .src = sums,
        .src_dtype = CZ_FP32,
        .n_rows = 1,
        .row_numel = numel,
        .add = reduction->add,
    };
    return cz_cuda_convert(link->device, &rounding, stream, err);
}

/* Even fp32 terms go in pieces, since another rank may have none and send zeros in their place. */
static cz_status reduce_scatter(void *context, const cz_reduction *reduction, cz_stream *stream,
                                cz_error *err)
{
    nccl_link *link = context;
    const size_t piece_numel = link->piece_nbytes / sizeof(float);
    CZ_TRY(cz_cuda_check_alive(link->device, err));
    for (size_t begin = 0; begin < reduction->shard_numel; begin += piece_numel) {
        const size_t numel = cz_min(piece_numel, reduction->shard_numel - begin);
        CZ_TRY(reduce_piece(link, reduction, begin, numel, stream, err));
    }
    return CZ_OK;
}

cz_status cz_nccl_prepare(const cz_device *device, size_t rank, cz_rendezvous_id *id, cz_error *err)
{
    nccl_link *link = NULL;
    CZ_TRY(CZ_NEW(link, 1, err));
    link->device = device;
    *cz_cuda_link_of(device) = (cz_cuda_link){link, find_fault, abort_link, close_link};
    CZ_TRY(cz_buffer_alloc(device, CZ_COLLECTIVES_NBYTES, &link->scratch, err));
    if (rank != 0)
        return CZ_OK;
    ncclUniqueId unique_id;
    CZ_TRY(check(link, cz_nccl.GetUniqueId(&unique_id), "making the communicator's id", err));
    memcpy(id->bytes, &unique_id, sizeof unique_id);
    return CZ_OK;
}

/* NCCL allocates its buffers at the first collectives. They should be gone from the free memory
 * before anyone counts on that. */
static cz_status warm_up(nccl_link *link, cz_error *err)
{
    const cz_device *device = link->device;
    const size_t numel = cz_min(link->piece_nbytes / sizeof(float), WARM_UP_NUMEL);
    float *whole = link->scratch.data;
    float *shard = whole + link->rank * numel;
    const cz_gathering gathering = {shard, whole, numel * sizeof(float), .all_want = true};
    CZ_TRY(device->zero(device->context, shard, gathering.shard_nbytes, device->stream, err));
    CZ_TRY(all_gather(link, &gathering, device->stream, err));
    const ncclResult_t result = cz_nccl.ReduceScatter(whole, shard, numel, ncclFloat32, ncclSum,
                                                      link->comm, cz_cuda_stream(device->stream));
    CZ_TRY(check(link, result, "a reduce-scatter", err));
    return device->finish_stream(device->context, device->stream, err);
}

cz_status cz_nccl_connect(const cz_device *device, const cz_rendezvous_id *id, size_t rank,
                          size_t n_ranks, cz_collectives *out, cz_error *err)
{
    nccl_link *link = cz_cuda_link_of(device)->context;
    link->rank = rank;
    link->n_ranks = n_ranks;
    link->piece_nbytes = CZ_COLLECTIVES_NBYTES / n_ranks / PIECE_ALIGNMENT * PIECE_ALIGNMENT;

    ncclUniqueId unique_id;
    memcpy(&unique_id, id->bytes, sizeof unique_id);
    ncclComm_t comm = NULL;
    CZ_TRY(check(link, cz_nccl.CommInitRank(&comm, (int)n_ranks, unique_id, (int)rank),
                 "joining the communicator", err));
    link->comm = comm;
    *out = (cz_collectives){link, all_gather, reduce_scatter};
    return warm_up(link, err);
}
