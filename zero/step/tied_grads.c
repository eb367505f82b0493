/* A unit on several pipeline stages. Each adds all stages' sums in the same order, and so gets the
 * same bits. */
#include "zero/step/negotiate.h"

#define PIECE_NUMEL (CZ_CHUNK_NUMEL / 2)

static cz_status sum_piece(cz_engine *engine, const cz_shard_buffer *sum, cz_stage_set stages,
                           cz_range piece, cz_error *err)
{
    const size_t numel = cz_range_numel(piece);
    const size_t nbytes = numel * cz_dtype_nbytes(sum->dtype);
    float *total = engine->chunks[0];
    void *mine = engine->chunks[1];
    void *theirs = engine->chunks[1] + PIECE_NUMEL;
    CZ_TRY(cz_shard_buffer_download(sum, piece, mine, err));
    for (cz_stage_set rest = stages; rest; rest &= rest - 1) {
        const size_t rank = cz_lowest_stage(rest) * engine->plan.n_ranks + engine->replica;
        const cz_swap swap = {mine, nbytes, rank, theirs, nbytes, rank};
        if (rank != engine->rank)
            CZ_TRY(cz_comm_swap(engine->comm, &swap, err));
        const void *terms = rank == engine->rank ? mine : theirs;
        if (rest == stages)
            cz_convert(total, CZ_FP32, terms, sum->dtype, numel);
        else
            cz_add(total, CZ_FP32, terms, sum->dtype, numel);
    }
    cz_convert(mine, sum->dtype, total, CZ_FP32, numel);
    return cz_shard_buffer_upload(sum, piece, mine, err);
}

cz_status cz_sum_shared(cz_engine *engine, cz_error *err)
{
    if (engine->dp_group == engine->comm)
        return CZ_OK;
    CZ_TRY(cz_barrier(engine, CZ_BARRIER_STEP));
    for (size_t i = 0; i < engine->plan.n_flats; i++) {
        if (!cz_is_flat_shared(engine, i) || !cz_is_flat_used(engine, i))
            continue;
        const cz_stage_set stages = cz_unit_stages(engine->params, i / CZ_FLATS_PER_UNIT);
        const cz_flat_state *flat = &engine->flats[i];
        const cz_range range = cz_updated_range(engine, i);
        if (engine->plan.shards_gradients && !flat->has_sum)
            CZ_TRY(cz_shard_buffer_zero(&flat->sum, range, err));
        for (size_t begin = range.begin; begin < range.end; begin += PIECE_NUMEL) {
            const cz_range piece = {begin, cz_min(begin + PIECE_NUMEL, range.end)};
            CZ_TRY(sum_piece(engine, &flat->sum, stages, piece, err));
        }
    }
    return CZ_OK;
}
