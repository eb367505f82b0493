#include "zero/engine/state_io.h"

#include <assert.h>
#include <string.h>

static cz_range whole_blocks(cz_range range)
{
    return (cz_range){range.begin - range.begin % CZ_BLOCK_NUMEL,
                      cz_round_up(range.end, CZ_BLOCK_NUMEL)};
}

static cz_packed_state packed_in(cz_state_scratch *scratch, const cz_flat_state *flat,
                                 cz_range range)
{
    return (cz_packed_state){scratch->blocks, scratch->weights, cz_masters_of(flat)->dtype,
                             cz_range_numel(range)};
}

cz_status cz_state_read(const cz_flat_state *flat, cz_role role, cz_range range, float *dst,
                        cz_state_scratch *scratch, cz_error *err)
{
    if (!cz_has_blocks(flat))
        return cz_shard_buffer_download(cz_state_array(flat, role), range, dst, err);

    const cz_range whole = whole_blocks(range);
    const cz_packed_state packed = packed_in(scratch, flat, whole);
    CZ_TRY(cz_shard_buffer_download(&flat->state[CZ_STATE_BLOCKS], whole, packed.blocks, err));
    if (role == CZ_ROLE_WEIGHT)
        CZ_TRY(cz_shard_buffer_download(cz_masters_of(flat), whole, packed.weights, err));
    cz_unpack_state(&packed, role, scratch->values);
    memcpy(dst, scratch->values + (range.begin - whole.begin), cz_range_numel(range) * sizeof *dst);
    return CZ_OK;
}

static cz_status write_blocks(const cz_flat_state *flat, cz_role role, cz_range range,
                              const float *src, cz_state_scratch *scratch, cz_error *err)
{
    const cz_shard_buffer *blocks = &flat->state[CZ_STATE_BLOCKS];
    const cz_packed_state packed = packed_in(scratch, flat, range);
    assert(range.begin % CZ_BLOCK_NUMEL == 0);
    CZ_TRY(cz_shard_buffer_download(blocks, range, packed.blocks, err));
    cz_pack_state(&packed, role, src);
    return cz_shard_buffer_upload(blocks, range, packed.blocks, err);
}

cz_status cz_state_write(const cz_flat_state *flat, cz_role role, cz_range range, const float *src,
                         cz_state_scratch *scratch, cz_error *err)
{
    const bool has_blocks = cz_has_blocks(flat);
    if (has_blocks)
        CZ_TRY(write_blocks(flat, role, range, src, scratch, err));
    if (cz_shard_buffer_exists(&flat->state[role]))
        CZ_TRY(cz_shard_buffer_upload(&flat->state[role], range,
                                      has_blocks ? scratch->weights : src, err));
    if (role != CZ_ROLE_WEIGHT)
        return CZ_OK;
    if (!has_blocks)
        cz_convert(scratch->weights, flat->weights.dtype, src, CZ_FP32, cz_range_numel(range));
    return cz_shard_buffer_upload(&flat->weights, range, scratch->weights, err);
}

cz_status cz_state_zero_moment(const cz_flat_state *flat, cz_role role, cz_range range,
                               cz_state_scratch *scratch, cz_error *err)
{
    if (!cz_has_blocks(flat))
        return cz_shard_buffer_zero(&flat->state[role], range, err);
    for (size_t begin = range.begin; begin < range.end; begin += CZ_CHUNK_NUMEL) {
        const cz_range chunk = {begin, cz_min(begin + CZ_CHUNK_NUMEL, range.end)};
        memset(scratch->values, 0, cz_range_numel(chunk) * sizeof(float));
        CZ_TRY(write_blocks(flat, role, chunk, scratch->values, scratch, err));
    }
    return CZ_OK;
}
