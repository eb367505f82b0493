#include "zero/step/host_gather.h"

#include <string.h>

#include "zero/engine/engine.h"
#include "zero/offload/swap_in.h"

#define PIECE_NBYTES (CZ_CHUNK_NUMEL * sizeof(float))

static cz_status copy_and_wait(const cz_device *device, void *dst, const void *src, size_t nbytes,
                               cz_copy_kind kind, cz_stream *stream, cz_error *err)
{
    CZ_TRY(device->copy(device->context, dst, src, nbytes, kind, stream, err));
    return device->finish_stream(device->context, stream, err);
}

static cz_status read_shard(cz_engine *engine, size_t flat, size_t begin, size_t nbytes, void *dst,
                            cz_error *err)
{
    const cz_location location = engine->plan.flats[flat].weight_location;
    const char *shard = location == CZ_ON_DISK ? cz_swapped_shard(engine, flat)
                                               : engine->flats[flat].weights.buffer.data;
    if (location == CZ_ON_DEVICE)
        return copy_and_wait(engine->device, dst, shard + begin, nbytes, CZ_DEVICE_TO_HOST,
                             engine->streams.copy, err);
    memcpy(dst, shard + begin, nbytes);
    return CZ_OK;
}

static cz_status move_shard(cz_engine *engine, size_t flat, size_t dp_rank, size_t reader,
                            cz_error *err)
{
    const size_t owner = engine->rank - engine->dp_rank + dp_rank;
    const size_t shard_nbytes = engine->flats[flat].weights.buffer.nbytes;
    void *piece = engine->master_io.chunks[0];
    for (size_t begin = 0; begin < shard_nbytes; begin += PIECE_NBYTES) {
        const size_t nbytes = cz_min(PIECE_NBYTES, shard_nbytes - begin);
        if (engine->rank == owner)
            CZ_TRY(read_shard(engine, flat, begin, nbytes, piece, err));
        CZ_TRY(cz_comm_move(engine->comm, piece, owner, piece, reader, nbytes, err));
        if (engine->rank != reader)
            continue;
        char *dst = (char *)cz_gathered_flat(engine, flat) + dp_rank * shard_nbytes + begin;
        CZ_TRY(copy_and_wait(engine->device, dst, piece, nbytes, CZ_HOST_TO_DEVICE,
                             engine->streams.comm, err));
    }
    return CZ_OK;
}

cz_status cz_gather_through_host(cz_engine *engine, size_t unit, size_t reader, cz_error *err)
{
    for (size_t flat = cz_flat_index(unit, false); flat <= cz_flat_index(unit, true); flat++) {
        for (size_t dp_rank = 0; dp_rank < engine->plan.n_ranks; dp_rank++)
            CZ_TRY(move_shard(engine, flat, dp_rank, reader, err));
    }
    return CZ_OK;
}
