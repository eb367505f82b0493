/* Reads and writes a flat parameter's masters and moments as fp32 in host memory, whatever their
 * format and wherever they lie. */
#ifndef CZ_ZERO_ENGINE_STATE_IO_H
#define CZ_ZERO_ENGINE_STATE_IO_H

#include <czero/engine.h>

#include "zero/engine/model_state.h"

/* Tensors move between files and the device in chunks of this many elements. */
#define CZ_CHUNK_NUMEL (CZ_MIB / sizeof(float))

/* Room for a chunk, which may begin and end within a block. */
typedef struct cz_state_scratch {
    cz_state_block blocks[CZ_CHUNK_NUMEL / CZ_BLOCK_NUMEL + 1];
    float weights[CZ_CHUNK_NUMEL + CZ_BLOCK_NUMEL]; /* In their own type. */
    float values[CZ_CHUNK_NUMEL + CZ_BLOCK_NUMEL];
} cz_state_scratch;

/* At most a chunk. Only 8-bit state needs `scratch`. */
cz_status cz_state_read(const cz_flat_state *flat, cz_role role, cz_range range, float *dst,
                        cz_state_scratch *scratch, cz_error *err);

/* Where a write makes what cannot be made in place, since it does not lie in RAM. */
typedef struct cz_state_staging {
    cz_state_block *blocks;
    void *weights;
    bool blocks_are_zero; /* Those that the write replaces, so they need not be fetched. */
} cz_state_staging;

static inline cz_state_staging cz_staging_in(cz_state_scratch *scratch)
{
    return (cz_state_staging){.blocks = scratch->blocks, .weights = scratch->weights};
}

/* Rounds values into an array. `src` may be the array's own memory. */
cz_status cz_array_write(const cz_engine *engine, const cz_shard_buffer *array, cz_range range,
                         const void *src, cz_dtype src_dtype, void *staging, cz_error *err);

/* As much as `staging` holds, from the start of a block to the end of a block or of a tensor.
 * Masters are also rounded into the weights. `src` may be the role's own memory. */
cz_status cz_state_write(const cz_engine *engine, const cz_flat_state *flat, cz_role role,
                         cz_range range, const float *src, const cz_state_staging *staging,
                         cz_error *err);

/* Of any length. */
cz_status cz_state_zero_moment(const cz_engine *engine, const cz_flat_state *flat, cz_role role,
                               cz_range range, cz_state_scratch *scratch, cz_error *err);

#endif
