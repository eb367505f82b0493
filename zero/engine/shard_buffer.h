/* Device memory that holds a range of a flat parameter, and is addressed by positions in it. The
 * engine's code is then the same whether a rank holds a whole flat parameter or only its shard. */
#ifndef CZ_ZERO_ENGINE_SHARD_BUFFER_H
#define CZ_ZERO_ENGINE_SHARD_BUFFER_H

#include "core/device/device.h"
#include "core/dtype.h"
#include "zero/plan/plan.h"

/* Start it zeroed. */
typedef struct cz_shard_buffer {
    cz_buffer buffer;
    cz_dtype dtype;
    cz_range range;
    /* It holds a cz_state_block for each CZ_BLOCK_NUMEL positions, in place of `dtype`. Ranges then
     * start with a block, and count to the end of their last. */
    bool has_blocks;
} cz_shard_buffer;

static inline bool cz_shard_buffer_exists(const cz_shard_buffer *shard)
{
    return shard->buffer.data != NULL;
}

static inline size_t cz_shard_buffer_nbytes(const cz_shard_buffer *shard, size_t numel)
{
    return shard->has_blocks ? cz_divide_up(numel, CZ_BLOCK_NUMEL) * sizeof(cz_state_block)
                             : numel * cz_dtype_nbytes(shard->dtype);
}

static inline void *cz_shard_buffer_at(const cz_shard_buffer *shard, size_t position)
{
    return (char *)shard->buffer.data +
           cz_shard_buffer_nbytes(shard, position - shard->range.begin);
}

void cz_shard_buffer_free(cz_shard_buffer *shard);

/* These take a part of the buffer's range, and host memory in the buffer's type. They work on the
 * compute stream, and the copies wait for it. */
cz_status cz_shard_buffer_zero(const cz_shard_buffer *shard, cz_range range, cz_error *err);
cz_status cz_shard_buffer_upload(const cz_shard_buffer *shard, cz_range range, const void *src,
                                 cz_error *err);
cz_status cz_shard_buffer_download(const cz_shard_buffer *shard, cz_range range, void *dst,
                                   cz_error *err);

#endif
