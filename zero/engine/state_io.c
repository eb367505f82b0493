#include "zero/engine/state_io.h"

#include <assert.h>
#include <string.h>

#include "core/parallel.h"
#include "zero/engine/allocate.h"

#define PIECE_NUMEL (256 * CZ_BLOCK_NUMEL)
#define THREADED_MIN_NUMEL (4 * PIECE_NUMEL)

static cz_range whole_blocks(cz_range range)
{
    return (cz_range){range.begin - range.begin % CZ_BLOCK_NUMEL,
                      cz_round_up(range.end, CZ_BLOCK_NUMEL)};
}

cz_status cz_state_read(const cz_flat_state *flat, cz_role role, cz_range range, float *dst,
                        cz_state_scratch *scratch, cz_error *err)
{
    if (!cz_has_blocks(flat))
        return cz_shard_buffer_download(cz_state_array(flat, role), range, dst, err);

    const cz_range whole = whole_blocks(range);
    const cz_packed_state packed = {scratch->blocks, scratch->weights, cz_masters_of(flat)->dtype,
                                    cz_range_numel(whole)};
    CZ_TRY(cz_shard_buffer_download(&flat->state[CZ_STATE_BLOCKS], whole, packed.blocks, err));
    if (role == CZ_ROLE_WEIGHT)
        CZ_TRY(cz_shard_buffer_download(cz_masters_of(flat), whole, packed.weights, err));
    cz_unpack_state(&packed, role, scratch->values);
    memcpy(dst, scratch->values + (range.begin - whole.begin), cz_range_numel(range) * sizeof *dst);
    return CZ_OK;
}

static void *find_room(const cz_engine *engine, const cz_shard_buffer *array, cz_range range,
                       void *staging)
{
    return cz_is_in_ram(engine, array) ? cz_shard_buffer_at(array, range.begin) : staging;
}

cz_status cz_array_write(const cz_engine *engine, const cz_shard_buffer *array, cz_range range,
                         const void *src, cz_dtype src_dtype, void *staging, cz_error *err)
{
    void *room = find_room(engine, array, range, staging);
    const bool is_in_place = room != staging;
    if (room != src && (is_in_place || array->dtype != src_dtype)) {
        cz_convert_threaded(room, array->dtype, src, src_dtype, cz_range_numel(range));
        src = room;
    }
    return is_in_place ? CZ_OK : cz_shard_buffer_upload(array, range, src, err);
}

static void pack_threaded(const cz_packed_state *state, cz_role role, const float *src, bool clears)
{
#pragma omp parallel for schedule(static) if (state->numel >= THREADED_MIN_NUMEL &&                \
                                              cz_has_threads())
    for (size_t begin = 0; begin < state->numel; begin += PIECE_NUMEL) {
        const cz_packed_state piece = {
            .blocks = state->blocks + begin / CZ_BLOCK_NUMEL,
            .weights = cz_element(state->weights, state->weight_dtype, begin),
            .weight_dtype = state->weight_dtype,
            .numel = cz_min(PIECE_NUMEL, state->numel - begin),
        };
        if (clears)
            memset(piece.blocks, 0,
                   cz_divide_up(piece.numel, CZ_BLOCK_NUMEL) * sizeof *piece.blocks);
        cz_pack_state(&piece, role, src + begin);
    }
}

/* It leaves the weights' part of the masters in `staging`. */
static cz_status write_blocks(const cz_engine *engine, const cz_flat_state *flat, cz_role role,
                              cz_range range, const float *src, const cz_state_staging *staging,
                              cz_error *err)
{
    const cz_shard_buffer *blocks = &flat->state[CZ_STATE_BLOCKS];
    const cz_packed_state packed = {find_room(engine, blocks, range, staging->blocks),
                                    staging->weights, cz_masters_of(flat)->dtype,
                                    cz_range_numel(range)};
    const bool is_staged = packed.blocks == staging->blocks;
    assert(range.begin % CZ_BLOCK_NUMEL == 0);
    if (is_staged && !staging->blocks_are_zero)
        CZ_TRY(cz_shard_buffer_download(blocks, range, packed.blocks, err));
    pack_threaded(&packed, role, src, is_staged && staging->blocks_are_zero);
    return is_staged ? cz_shard_buffer_upload(blocks, range, packed.blocks, err) : CZ_OK;
}

cz_status cz_state_write(const cz_engine *engine, const cz_flat_state *flat, cz_role role,
                         cz_range range, const float *src, const cz_state_staging *staging,
                         cz_error *err)
{
    const void *values = src;
    cz_dtype dtype = CZ_FP32;
    if (cz_has_blocks(flat)) {
        CZ_TRY(write_blocks(engine, flat, role, range, src, staging, err));
        values = staging->weights;
        dtype = cz_masters_of(flat)->dtype;
    }
    const cz_shard_buffer *array = &flat->state[role];
    if (cz_shard_buffer_exists(array))
        CZ_TRY(cz_array_write(engine, array, range, values, dtype, staging->weights, err));
    if (role != CZ_ROLE_WEIGHT)
        return CZ_OK;
    return cz_array_write(engine, &flat->weights, range, values, dtype, staging->weights, err);
}

cz_status cz_state_zero_moment(const cz_engine *engine, const cz_flat_state *flat, cz_role role,
                               cz_range range, cz_state_scratch *scratch, cz_error *err)
{
    if (!cz_has_blocks(flat))
        return cz_shard_buffer_zero(&flat->state[role], range, err);
    const cz_state_staging staging = cz_staging_in(scratch);
    for (size_t begin = range.begin; begin < range.end; begin += CZ_CHUNK_NUMEL) {
        const cz_range chunk = {begin, cz_min(begin + CZ_CHUNK_NUMEL, range.end)};
        memset(scratch->values, 0, cz_range_numel(chunk) * sizeof(float));
        CZ_TRY(write_blocks(engine, flat, role, chunk, scratch->values, &staging, err));
    }
    return CZ_OK;
}
