/* Device memory for the units in use: their gathered weights, or their gradients. The plan sizes a
 * few buffers at the start, so a pass that goes unit by unit allocates nothing. A caller that holds
 * more at once makes the pool grow, for good. */
#ifndef CZ_ZERO_ENGINE_BUFFER_POOL_H
#define CZ_ZERO_ENGINE_BUFFER_POOL_H

#include "core/device/device.h"

/* Start it zeroed but for the device. */
typedef struct cz_buffer_pool {
    const cz_device *device;
    struct cz_pooled_buffer *buffers;
    size_t n_buffers;
    size_t capacity;
    uint64_t n_returns;
} cz_buffer_pool;

cz_status cz_pool_add(cz_buffer_pool *pool, size_t nbytes, cz_error *err);
void cz_pool_clear(cz_buffer_pool *pool);

bool cz_pool_has_room(const cz_buffer_pool *pool, size_t nbytes);

/* The smallest free buffer that fits, or a new one. `user` waits until its last use is over. */
cz_status cz_pool_take(cz_buffer_pool *pool, size_t nbytes, cz_stream *user, void **out,
                       cz_error *err);

/* The buffer is free once `last_user` has finished the work that is queued on it now. */
cz_status cz_pool_give(cz_buffer_pool *pool, const void *memory, cz_stream *last_user,
                       cz_error *err);

#endif
