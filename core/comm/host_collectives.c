/* The collectives for the CPU, as chunked exchanges between pairs of ranks. */
#include <string.h>

#include "core/comm/collectives.h"
#include "core/comm/internal.h"
#include "core/dtype.h"
#include "core/numbers.h"

static cz_status gather_one(cz_comm *comm, const cz_gathering *gathering, cz_error *err)
{
    const cz_transport *transport = &comm->transport;
    const void *shard = gathering->shard;
    const size_t shard_nbytes = gathering->shard_nbytes;
    char *shards = gathering->whole;
    if (shards && shards + transport->rank * shard_nbytes != shard)
        memcpy(shards + transport->rank * shard_nbytes, shard, shard_nbytes);

    const size_t chunk_nbytes =
        cz_min(transport->n_ranks * comm->piece_nbytes, transport->max_nbytes);
    for (size_t done = 0; done < shard_nbytes; done += chunk_nbytes) {
        for (size_t turn = 1; turn < transport->n_ranks; turn++) {
            cz_swap swap =
                cz_swap_of_turn(transport, turn, cz_min(chunk_nbytes, shard_nbytes - done));
            swap.send = (const char *)shard + done;
            swap.receive = shards ? shards + swap.from_rank * shard_nbytes + done : comm->pieces;
            CZ_TRY(cz_transport_swap(comm, &swap, err));
        }
    }
    return CZ_OK;
}

static cz_status all_gather(void *context, const cz_gathering *gathering, cz_stream *stream,
                            cz_error *err)
{
    (void)stream;
    for (; gathering; gathering = gathering->next)
        CZ_TRY(gather_one(cz_comm_data_parallel(context), gathering, err));
    return CZ_OK;
}

static void *piece_of(const cz_comm *comm, size_t rank)
{
    return comm->pieces + rank * comm->piece_nbytes;
}

/* This rank's terms for the shard of `owner`, from element `begin` of that shard. */
static void *terms_for(const cz_comm *comm, const cz_reduction *reduction, size_t owner,
                       size_t begin)
{
    if (!reduction->whole)
        return comm->zeros;
    return cz_element(reduction->whole, reduction->whole_dtype,
                      owner * reduction->shard_numel + begin);
}

/* Leaves the other ranks' terms in their pieces. This rank's piece serves for rounding. */
static cz_status exchange_terms(cz_comm *comm, const cz_reduction *reduction, size_t begin,
                                size_t numel, cz_error *err)
{
    const cz_transport *transport = &comm->transport;
    const cz_dtype dtype = reduction->route.dtype;
    for (size_t turn = 1; turn < transport->n_ranks; turn++) {
        cz_swap swap = cz_swap_of_turn(transport, turn, numel * cz_dtype_nbytes(dtype));
        swap.send = terms_for(comm, reduction, swap.to_rank, begin);
        swap.receive = piece_of(comm, swap.from_rank);
        if (reduction->whole && reduction->whole_dtype != dtype) {
            void *rounded = piece_of(comm, transport->rank);
            cz_convert(rounded, dtype, swap.send, reduction->whole_dtype, numel);
            swap.send = rounded;
        }
        CZ_TRY(cz_transport_swap(comm, &swap, err));
    }
    return CZ_OK;
}

static void sum_terms(cz_comm *comm, const cz_reduction *reduction, size_t begin, size_t numel)
{
    for (size_t rank = 0; rank < comm->transport.n_ranks; rank++) {
        const bool is_own = rank == comm->transport.rank;
        const void *terms = is_own ? terms_for(comm, reduction, rank, begin) : piece_of(comm, rank);
        const cz_dtype dtype =
            is_own && reduction->whole ? reduction->whole_dtype : reduction->route.dtype;
        if (rank == 0)
            cz_convert(comm->totals, CZ_FP32, terms, dtype, numel);
        else
            cz_add(comm->totals, CZ_FP32, terms, dtype, numel);
    }

    void *sum = cz_element(reduction->shard, reduction->shard_dtype, begin);
    if (reduction->add)
        cz_add(sum, reduction->shard_dtype, comm->totals, CZ_FP32, numel);
    else
        cz_convert(sum, reduction->shard_dtype, comm->totals, CZ_FP32, numel);
}

static cz_status share_rounded_sum(cz_comm *comm, const cz_reduction *reduction, size_t begin,
                                   size_t numel, cz_error *err)
{
    const cz_transport *transport = &comm->transport;
    const cz_dtype dtype = reduction->route.dtype;
    void *rounded = piece_of(comm, transport->rank);
    cz_convert(rounded, dtype, terms_for(comm, reduction, transport->rank, begin),
               reduction->whole_dtype, numel);
    for (size_t turn = 1; turn < transport->n_ranks; turn++) {
        cz_swap swap = cz_swap_of_turn(transport, turn, numel * cz_dtype_nbytes(dtype));
        swap.send = rounded;
        swap.receive = piece_of(comm, swap.from_rank);
        CZ_TRY(cz_transport_swap(comm, &swap, err));
    }
    for (size_t rank = 0; rank < transport->n_ranks; rank++)
        cz_convert(terms_for(comm, reduction, rank, begin), reduction->whole_dtype,
                   piece_of(comm, rank), dtype, numel);
    return CZ_OK;
}

static cz_status reduce_scatter(void *context, const cz_reduction *reduction, cz_stream *stream,
                                cz_error *err)
{
    (void)stream;
    cz_comm *comm = cz_comm_data_parallel(context);
    const bool narrows = cz_route_narrows(reduction->route, reduction->whole_dtype);
    const size_t piece_numel = comm->piece_nbytes / cz_dtype_nbytes(reduction->route.dtype);
    for (size_t begin = 0; begin < reduction->shard_numel; begin += piece_numel) {
        const size_t numel = cz_min(piece_numel, reduction->shard_numel - begin);
        CZ_TRY(exchange_terms(comm, reduction, begin, numel, err));
        sum_terms(comm, reduction, begin, numel);
        if (reduction->shares_sum && narrows)
            CZ_TRY(share_rounded_sum(comm, reduction, begin, numel, err));
    }
    if (!reduction->shares_sum || narrows)
        return CZ_OK;
    const cz_gathering sum = {
        .shard = reduction->shard,
        .whole = terms_for(comm, reduction, 0, 0),
        .shard_nbytes = reduction->shard_numel * cz_dtype_nbytes(reduction->shard_dtype),
    };
    return gather_one(comm, &sum, err);
}

static cz_status swap_between_stages(void *context, const cz_swap *swap, cz_stream *stream,
                                     cz_error *err)
{
    (void)stream;
    return cz_comm_swap(context, swap, err);
}

cz_collectives cz_host_collectives(cz_comm *comm)
{
    return (cz_collectives){comm, all_gather, reduce_scatter, swap_between_stages};
}
