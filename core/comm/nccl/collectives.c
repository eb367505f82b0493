/* Each collective is one call of NCCL, or one group, whatever its size. A rank without a `whole`
 * makes the same calls as the others, on the scratch. */
#include "core/comm/nccl/collectives.h"

#include "core/comm/nccl/link.h"
#include "core/comm/nccl/sum.h"
#include "core/device/cuda/convert.h"
#include "core/device/cuda/device.h"
#include "core/dtype.h"

/* A group must be ended also after a failure in it. */
static cz_status end_group(cz_nccl_link *link, ncclResult_t result, const char *action,
                           cz_error *err)
{
    const ncclResult_t ending = cz_nccl.GroupEnd();
    const cz_status status =
        cz_nccl_check(link, result == ncclSuccess ? ending : result, action, err);
    const cz_status leaving = cz_nccl_progress_leave(&link->progress, status == CZ_OK ? err : NULL);
    return status == CZ_OK ? leaving : status;
}

static cz_status start_group(cz_nccl_link *link, const char *action, cz_stream *stream,
                             cz_error *err)
{
    CZ_TRY(cz_cuda_check_alive(link->device, err));
    CZ_TRY(cz_nccl_progress_enter(&link->progress, stream, err));
    return cz_nccl_check(link, cz_nccl.GroupStart(), action, err);
}

/* Within a group. The ranks are the communicator's. */
static ncclResult_t send_and_receive(ncclComm_t comm, const cz_swap *swap, cz_stream *stream)
{
    ncclResult_t result = ncclSuccess;
    if (swap->send_nbytes > 0)
        result = cz_nccl.Send(swap->send, swap->send_nbytes, ncclUint8, (int)swap->to_rank, comm,
                              cz_cuda_stream(stream));
    if (swap->receive_nbytes > 0 && result == ncclSuccess)
        result = cz_nccl.Recv(swap->receive, swap->receive_nbytes, ncclUint8, (int)swap->from_rank,
                              comm, cz_cuda_stream(stream));
    return result;
}

static char *destination(const cz_gathering *gathering)
{
    return gathering->whole ? gathering->whole : gathering->scratch;
}

static void *own_part(const cz_nccl_link *link, const cz_gathering *gathering)
{
    return destination(gathering) + link->rank * gathering->shard_nbytes;
}

static cz_status all_gather(void *context, const cz_gathering *first, cz_stream *stream,
                            cz_error *err)
{
    cz_nccl_link *link = context;
    const cz_device *device = link->device;
    for (const cz_gathering *g = first; g; g = g->next) {
        if (g->shard_on_host)
            CZ_TRY(device->copy(device->context, own_part(link, g), g->shard, g->shard_nbytes,
                                CZ_HOST_TO_DEVICE, stream, err));
    }
    CZ_TRY(start_group(link, "an all-gather", stream, err));
    ncclResult_t result = ncclSuccess;
    for (const cz_gathering *g = first; g && result == ncclSuccess; g = g->next)
        result = cz_nccl.AllGather(g->shard_on_host ? own_part(link, g) : g->shard, destination(g),
                                   g->shard_nbytes, ncclUint8, link->comms[CZ_IN_STAGE],
                                   cz_cuda_stream(stream));
    return end_group(link, result, "an all-gather", err);
}

/* A rank's part of a whole in the type that travels. */
static void *row_of(const cz_reduction *reduction, const void *whole, size_t rank)
{
    return cz_element(whole, reduction->route.dtype, rank * reduction->shard_numel);
}

static size_t row_nbytes(const cz_reduction *reduction)
{
    return reduction->shard_numel * cz_dtype_nbytes(reduction->route.dtype);
}

static cz_status convert(const cz_nccl_link *link, void *dst, cz_dtype dst_dtype, const void *src,
                         cz_dtype src_dtype, size_t numel, bool add, cz_stream *stream,
                         cz_error *err)
{
    const cz_cuda_conversion conversion = {dst, dst_dtype, src, src_dtype, 1, numel, 0, add};
    return cz_cuda_convert(link->device, &conversion, stream, err);
}

/* Points `*terms` at the `whole` in the type that travels: itself, or a copy at `staging`. */
static cz_status stage_terms(const cz_nccl_link *link, const cz_reduction *reduction, void *staging,
                             const void **terms, cz_stream *stream, cz_error *err)
{
    const bool converts = reduction->whole_dtype != reduction->route.dtype;
    *terms = converts ? staging : reduction->whole;
    if (!converts)
        return CZ_OK;
    return convert(link, staging, reduction->route.dtype, reduction->whole, reduction->whole_dtype,
                   link->n_ranks * reduction->shard_numel, false, stream, err);
}

/* The scratch has a row for each rank's terms, and then the staging. This rank's row is spare, and
 * serves for zeros. */
static cz_status exchange_and_sum(cz_nccl_link *link, const cz_reduction *reduction,
                                  cz_stream *stream, cz_error *err)
{
    const cz_device *device = link->device;
    const size_t nbytes = row_nbytes(reduction);
    void *zeros = row_of(reduction, reduction->scratch, link->rank);
    const void *terms = NULL;
    if (reduction->whole)
        CZ_TRY(stage_terms(link, reduction, row_of(reduction, reduction->scratch, link->n_ranks),
                           &terms, stream, err));
    else
        CZ_TRY(device->zero(device->context, zeros, nbytes, stream, err));

    CZ_TRY(start_group(link, "a reduce-scatter", stream, err));
    ncclResult_t result = ncclSuccess;
    for (size_t peer = 0; peer < link->n_ranks && result == ncclSuccess; peer++) {
        const void *send = terms ? row_of(reduction, terms, peer) : zeros;
        const cz_swap swap = {send,   nbytes, peer, row_of(reduction, reduction->scratch, peer),
                              nbytes, peer};
        if (peer != link->rank)
            result = send_and_receive(link->comms[CZ_IN_STAGE], &swap, stream);
    }
    CZ_TRY(end_group(link, result, "a reduce-scatter", err));

    const size_t own_begin = link->rank * reduction->shard_numel;
    const cz_cuda_terms all = {
        .received = reduction->scratch,
        .received_dtype = reduction->route.dtype,
        .own = terms ? cz_element(reduction->whole, reduction->whole_dtype, own_begin) : zeros,
        .own_dtype = terms ? reduction->whole_dtype : reduction->route.dtype,
        .sum = reduction->shard,
        .sum_dtype = reduction->shard_dtype,
        .rank = link->rank,
        .n_ranks = link->n_ranks,
        .numel = reduction->shard_numel,
        .add = reduction->add,
    };
    return cz_cuda_sum_terms(device, &all, stream, err);
}

static ncclDataType_t nccl_type(cz_dtype dtype)
{
    if (dtype == CZ_FP32)
        return ncclFloat32;
    return dtype == CZ_BF16 ? ncclBfloat16 : ncclFloat16;
}

static cz_status sum_in_transit(cz_nccl_link *link, const cz_reduction *reduction,
                                cz_stream *stream, cz_error *err)
{
    const cz_device *device = link->device;
    const cz_dtype dtype = reduction->route.dtype;
    const void *terms = reduction->scratch;
    if (reduction->whole)
        CZ_TRY(stage_terms(link, reduction, reduction->scratch, &terms, stream, err));
    else
        CZ_TRY(device->zero(device->context, reduction->scratch,
                            link->n_ranks * row_nbytes(reduction), stream, err));

    const bool is_direct = reduction->shard_dtype == dtype && !reduction->add;
    void *sum = is_direct ? reduction->shard : row_of(reduction, reduction->scratch, link->rank);
    CZ_TRY(start_group(link, "a reduce-scatter", stream, err));
    const ncclResult_t result =
        cz_nccl.ReduceScatter(terms, sum, reduction->shard_numel, nccl_type(dtype), ncclSum,
                              link->comms[CZ_IN_STAGE], cz_cuda_stream(stream));
    CZ_TRY(end_group(link, result, "a reduce-scatter", err));
    if (is_direct)
        return CZ_OK;
    return convert(link, reduction->shard, reduction->shard_dtype, sum, dtype,
                   reduction->shard_numel, reduction->add, stream, err);
}

static cz_status share_sum(cz_nccl_link *link, const cz_reduction *reduction, cz_stream *stream,
                           cz_error *err)
{
    const cz_dtype dtype = reduction->whole_dtype;
    const size_t numel = reduction->shard_numel;
    void *whole = cz_element(reduction->whole, dtype, 0);
    if (!cz_route_narrows(reduction->route, dtype)) {
        const cz_gathering exact = {.shard = reduction->shard,
                                    .whole = whole,
                                    .shard_nbytes = numel * cz_dtype_nbytes(dtype)};
        return all_gather(link, &exact, stream, err);
    }
    void *own = row_of(reduction, reduction->scratch, link->rank);
    const cz_gathering rounded = {
        .shard = own, .whole = reduction->scratch, .shard_nbytes = row_nbytes(reduction)};
    CZ_TRY(convert(link, own, reduction->route.dtype, reduction->shard, dtype, numel, false, stream,
                   err));
    CZ_TRY(all_gather(link, &rounded, stream, err));
    return convert(link, whole, dtype, reduction->scratch, reduction->route.dtype,
                   link->n_ranks * numel, false, stream, err);
}

static cz_status reduce_scatter(void *context, const cz_reduction *reduction, cz_stream *stream,
                                cz_error *err)
{
    cz_nccl_link *link = context;
    CZ_TRY(cz_cuda_check_alive(link->device, err));
    if (reduction->route.sums_in_transit)
        CZ_TRY(sum_in_transit(link, reduction, stream, err));
    else
        CZ_TRY(exchange_and_sum(link, reduction, stream, err));
    return reduction->shares_sum ? share_sum(link, reduction, stream, err) : CZ_OK;
}

static cz_status swap_between_stages(void *context, const cz_swap *swap, cz_stream *stream,
                                     cz_error *err)
{
    static const char action[] = "a transfer between pipeline stages";
    cz_nccl_link *link = context;
    cz_swap by_stage = *swap;
    by_stage.to_rank /= link->n_ranks;
    by_stage.from_rank /= link->n_ranks;
    CZ_TRY(start_group(link, action, stream, err));
    const ncclResult_t result = send_and_receive(link->comms[CZ_ACROSS_STAGES], &by_stage, stream);
    return end_group(link, result, action, err);
}

cz_status cz_nccl_connect(const cz_device *device, const cz_rendezvous axes[CZ_N_AXES],
                          cz_collectives *out, cz_error *err)
{
    cz_nccl_link *link = NULL;
    CZ_TRY(cz_nccl_join(device, axes, &link, err));
    *out = (cz_collectives){link, all_gather, reduce_scatter, swap_between_stages};
    return CZ_OK;
}

cz_gpu_progress cz_nccl_probe(void *context)
{
    cz_nccl_link *link = context;
    return cz_nccl_progress_probe(&link->progress);
}
