/* 8-bit optimizer state. A master is its 16-bit weight and 8 more bits, and each moment is a byte,
 * companded, with a scale for each block. An fp32 weight is its own master. codes.h has the
 * formats.
 *
 * Blocks are counted from the start of their tensor, so no result depends on how ranks share it. */
#ifndef CZ_OPTIM_BLOCKS_H
#define CZ_OPTIM_BLOCKS_H

#include <stdalign.h>

#include <czero/table.h>

#define CZ_BLOCK_NUMEL ((size_t)32)

/* All zeros stand for masters that equal their weights, and for moments of zero. */
typedef struct cz_state_block {
    alignas(8) float exp_avg_scale; /* A GPU moves a block in words of 8 bytes. */
    float exp_avg_sq_scale;
    int8_t residual[CZ_BLOCK_NUMEL];
    int8_t exp_avg[CZ_BLOCK_NUMEL];
    uint8_t exp_avg_sq[CZ_BLOCK_NUMEL];
} cz_state_block;

/* Elements in host memory, from the start of a block to the end of a block or of their tensor. */
typedef struct cz_packed_state {
    cz_state_block *blocks;
    void *weights; /* Needed only for CZ_ROLE_WEIGHT. */
    cz_dtype weight_dtype;
    size_t numel;
} cz_packed_state;

/* One role's values in fp32. cz_convert() rounds each master to its weight. */
void cz_unpack_state(const cz_packed_state *state, cz_role role, float *dst);

/* Rounds to the nearest, and leaves the other roles as they are. Packing what was unpacked gives
 * the same bytes, which is how a checkpoint in fp32 resumes bit for bit. Each weight is what
 * cz_convert() makes of its master. A moment is cut to 2^126, and becomes 0 if it is NaN, or a
 * negative exp_avg_sq. */
void cz_pack_state(const cz_packed_state *state, cz_role role, const float *src);

#endif
