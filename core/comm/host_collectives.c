/* All-gather and reduce-scatter for the CPU, as chunked exchanges between pairs of ranks. */
#include <string.h>

#include "core/comm/collectives.h"
#include "core/comm/internal.h"
#include "core/dtype.h"
#include "core/numbers.h"

static cz_status all_gather(void *context, const cz_gathering *gathering, cz_stream *stream,
                            cz_error *err)
{
    (void)stream;
    cz_comm *comm = context;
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

/* This rank's terms for the shard of `owner`, from element `begin` of that shard. */
static const void *terms_for(const cz_comm *comm, const cz_reduction *reduction, size_t owner,
                             size_t begin)
{
    if (!reduction->whole)
        return comm->zeros;
    return cz_element(reduction->whole, reduction->whole_dtype,
                      owner * reduction->shard_numel + begin);
}

static cz_status reduce_piece(cz_comm *comm, const cz_reduction *reduction, size_t begin,
                              size_t numel, cz_error *err)
{
    const cz_transport *transport = &comm->transport;
    const cz_dtype dtype = reduction->whole_dtype;
    for (size_t turn = 1; turn < transport->n_ranks; turn++) {
        cz_swap swap = cz_swap_of_turn(transport, turn, numel * cz_dtype_nbytes(dtype));
        swap.send = terms_for(comm, reduction, swap.to_rank, begin);
        swap.receive = comm->pieces + swap.from_rank * comm->piece_nbytes;
        CZ_TRY(cz_transport_swap(comm, &swap, err));
    }

    for (size_t rank = 0; rank < transport->n_ranks; rank++) {
        const void *terms = rank == transport->rank ? terms_for(comm, reduction, rank, begin)
                                                    : comm->pieces + rank * comm->piece_nbytes;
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
    return CZ_OK;
}

static cz_status reduce_scatter(void *context, const cz_reduction *reduction, cz_stream *stream,
                                cz_error *err)
{
    (void)stream;
    cz_comm *comm = context;
    const size_t piece_numel = comm->piece_nbytes / cz_dtype_nbytes(reduction->whole_dtype);
    for (size_t begin = 0; begin < reduction->shard_numel; begin += piece_numel) {
        const size_t numel = cz_min(piece_numel, reduction->shard_numel - begin);
        CZ_TRY(reduce_piece(comm, reduction, begin, numel, err));
    }
    return CZ_OK;
}

cz_collectives cz_host_collectives(cz_comm *comm)
{
    return (cz_collectives){comm, all_gather, reduce_scatter};
}
