#include "zero/step/tied_grads.h"

#include "zero/engine/engine.h"
#include "zero/engine/shard_buffer.h"
#include "zero/offload/download.h"
#include "zero/step/negotiate.h"

#define PIECE_NUMEL (CZ_CHUNK_NUMEL / 2)

static cz_status sum_piece(cz_engine *engine, const cz_shard_buffer *accumulated,
                           cz_stage_set stages, cz_range piece, cz_error *err)
{
    const size_t numel = cz_range_numel(piece);
    const size_t nbytes = numel * cz_dtype_nbytes(accumulated->dtype);
    float *total = engine->master_io.chunks[0];
    void *mine = engine->master_io.chunks[1];
    void *theirs = engine->master_io.chunks[1] + PIECE_NUMEL;
    CZ_TRY(cz_shard_buffer_download(accumulated, piece, mine, err));
    for (cz_stage_set rest = stages; rest; rest &= rest - 1) {
        const size_t rank = cz_lowest_stage(rest) * engine->plan.n_ranks + engine->dp_rank;
        const cz_swap swap = {mine, nbytes, rank, theirs, nbytes, rank};
        if (rank != engine->rank)
            CZ_TRY(cz_comm_swap(engine->comm, &swap, err));
        const void *terms = rank == engine->rank ? mine : theirs;
        if (rest == stages)
            cz_convert(total, CZ_FP32, terms, accumulated->dtype, numel);
        else
            cz_add(total, CZ_FP32, terms, accumulated->dtype, numel);
    }
    cz_convert(mine, accumulated->dtype, total, CZ_FP32, numel);
    return cz_shard_buffer_upload(accumulated, piece, mine, err);
}

cz_status cz_all_reduce_tied_grads(cz_engine *engine, cz_error *err)
{
    if (engine->dp_group == engine->comm)
        return CZ_OK;
    CZ_TRY(cz_barrier(engine, CZ_BARRIER_STEP));
    for (size_t i = 0; i < engine->plan.n_flats; i++) {
        if (!cz_is_flat_tied(engine, i) || !cz_is_flat_used(engine, i))
            continue;
        const cz_stage_set stages = cz_unit_stages(engine->params, i / CZ_FLATS_PER_UNIT);
        const cz_flat_state *flat = &engine->flats[i];
        const cz_range range = cz_updated_range(engine, i);
        cz_downloads_note_change(engine, i);
        if (engine->plan.shards_gradients && !flat->has_accumulated)
            CZ_TRY(cz_shard_buffer_zero(&flat->accumulated, range, err));
        for (size_t begin = range.begin; begin < range.end; begin += PIECE_NUMEL) {
            const cz_range piece = {begin, cz_min(begin + PIECE_NUMEL, range.end)};
            CZ_TRY(sum_piece(engine, &flat->accumulated, stages, piece, err));
        }
    }
    return CZ_OK;
}
