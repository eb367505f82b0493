/* Reads and writes a flat parameter's masters and moments as fp32 in host memory, whatever their
 * format and wherever they lie. */
#ifndef CZ_ZERO_ENGINE_STATE_IO_H
#define CZ_ZERO_ENGINE_STATE_IO_H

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

/* At most a chunk, from the start of a block to the end of a block or of a tensor. Masters are also
 * rounded into the weights. */
cz_status cz_state_write(const cz_flat_state *flat, cz_role role, cz_range range, const float *src,
                         cz_state_scratch *scratch, cz_error *err);

/* The same, of any length. */
cz_status cz_state_zero_moment(const cz_flat_state *flat, cz_role role, cz_range range,
                               cz_state_scratch *scratch, cz_error *err);

#endif
