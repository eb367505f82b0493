#include "zero/engine/warm_up.h"

#include "core/comm/comm.h"
#include "core/device/gpu.h"

#define LEAST_SHARD_NBYTES ((size_t)64)
#define MOST_NBYTES (1024 * CZ_MIB) /* Far beyond where latency sways NCCL's choice. */
#define SIZE_RATIO 4

static size_t largest_shard_nbytes(const cz_plan *plan)
{
    size_t nbytes = 0;
    for (size_t unit = 0; plan->n_ranks > 1 && unit < plan->n_flats / CZ_FLATS_PER_UNIT; unit++) {
        const size_t flat = cz_flat_index(unit, false);
        const size_t terms_nbytes =
            cz_plan_whole(plan, flat).end * cz_dtype_nbytes(plan->route.dtype);
        if (plan->flats[flat].is_held)
            nbytes = cz_max(nbytes, cz_max(cz_unit_nbytes(plan, unit), terms_nbytes));
    }
    return cz_max(cz_min(nbytes, MOST_NBYTES) / plan->n_ranks, 2 * LEAST_SHARD_NBYTES);
}

static cz_status call_in_group(const cz_gpu *gpu, const cz_plan *plan, size_t dp_rank,
                               const cz_buffer *buffer, cz_error *err)
{
    const cz_collectives *collectives = &gpu->collectives;
    cz_stream *stream = gpu->device->stream;
    for (size_t most = buffer->nbytes / plan->n_ranks; most >= LEAST_SHARD_NBYTES;
         most /= SIZE_RATIO) {
        const size_t nbytes = most / LEAST_SHARD_NBYTES * LEAST_SHARD_NBYTES;
        char *shard = (char *)buffer->data + dp_rank * nbytes;
        const cz_reduction reduction = {
            .whole_dtype = plan->route.dtype,
            .shard = shard,
            .shard_dtype = plan->route.dtype,
            .shard_numel = nbytes / cz_dtype_nbytes(plan->route.dtype),
            .route = plan->route,
            .scratch = buffer->data,
        };
        const cz_gathering gathering = {
            .shard = shard, .whole = buffer->data, .shard_nbytes = nbytes};
        if (plan->trainable_numel > 0)
            CZ_TRY(collectives->reduce_scatter(collectives->context, &reduction, stream, err));
        CZ_TRY(collectives->all_gather(collectives->context, &gathering, stream, err));
    }
    return CZ_OK;
}

/* Round the stages in both directions, since the first and the last often share an embedding. */
static cz_status call_neighbours(const cz_gpu *gpu, const cz_comm *comm, const cz_buffer *buffer,
                                 cz_error *err)
{
    const cz_collectives *collectives = &gpu->collectives;
    const size_t n_ranks = cz_comm_n_ranks(comm);
    const size_t neighbours[] = {(cz_comm_rank(comm) + gpu->n_ranks) % n_ranks,
                                 (cz_comm_rank(comm) + n_ranks - gpu->n_ranks) % n_ranks};
    for (size_t i = 0; i < CZ_LENGTH(neighbours); i++) {
        const cz_swap swap = {
            .send = buffer->data,
            .send_nbytes = LEAST_SHARD_NBYTES,
            .to_rank = neighbours[i],
            .receive = (char *)buffer->data + LEAST_SHARD_NBYTES,
            .receive_nbytes = LEAST_SHARD_NBYTES,
            .from_rank = neighbours[1 - i],
        };
        CZ_TRY(collectives->swap(collectives->context, &swap, gpu->device->stream, err));
    }
    return CZ_OK;
}

static cz_status make_calls(const cz_gpu *gpu, const cz_comm *comm, const cz_plan *plan,
                            const cz_buffer *buffer, cz_error *err)
{
    const cz_device *device = gpu->device;
    CZ_TRY(device->zero(device->context, buffer->data, buffer->nbytes, device->stream, err));
    if (gpu->n_ranks > 1)
        CZ_TRY(call_in_group(gpu, plan, cz_comm_rank(comm) % gpu->n_ranks, buffer, err));
    if (gpu->n_stages > 1)
        CZ_TRY(call_neighbours(gpu, comm, buffer, err));
    return device->finish_stream(device->context, device->stream, err);
}

cz_status cz_warm_up_collectives(const cz_gpu *gpu, cz_comm *comm, const cz_plan *plan,
                                 cz_error *err)
{
    if (!gpu || cz_comm_n_ranks(comm) == 1)
        return CZ_OK;
    cz_buffer buffer = {0};
    const size_t nbytes = plan->n_ranks * largest_shard_nbytes(plan);
    cz_status status = cz_comm_agree(comm, cz_buffer_alloc(gpu->device, nbytes, &buffer, err), err);
    if (status == CZ_OK)
        status = cz_comm_agree(comm, make_calls(gpu, comm, plan, &buffer, err), err);
    cz_buffer_free(&buffer);
    /* Then the plan cannot fit either, and whoever finds that has more to say about it. */
    return status == CZ_ERR_MEMORY ? CZ_OK : status;
}
