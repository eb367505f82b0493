#include "zero/engine/buffer_pool.h"

#include <assert.h>

#include "core/memory.h"

typedef struct cz_pooled_buffer {
    cz_buffer buffer;
    cz_event *last_use;
    bool taken;
    uint64_t returned_at;
} cz_pooled_buffer;

cz_status cz_pool_add(cz_buffer_pool *pool, size_t nbytes, cz_error *err)
{
    const cz_device *device = pool->device;
    CZ_TRY(CZ_RESERVE(pool->buffers, pool->capacity, pool->n_buffers + 1, err));
    cz_pooled_buffer *entry = &pool->buffers[pool->n_buffers++];
    *entry = (cz_pooled_buffer){.taken = true};
    CZ_TRY(device->create_event(device->context, &entry->last_use, err));
    CZ_TRY(cz_buffer_alloc(device, nbytes, &entry->buffer, err));
    entry->taken = false;
    return CZ_OK;
}

void cz_pool_clear(cz_buffer_pool *pool)
{
    for (size_t i = 0; i < pool->n_buffers; i++) {
        cz_buffer_free(&pool->buffers[i].buffer);
        pool->device->destroy_event(pool->device->context, pool->buffers[i].last_use);
    }
    free(pool->buffers);
    *pool = (cz_buffer_pool){0};
}

/* Of two that are as large, the one that has been free for longer makes its user wait less. */
static bool is_better(const cz_pooled_buffer *entry, const cz_pooled_buffer *best)
{
    if (!best || entry->buffer.nbytes != best->buffer.nbytes)
        return !best || entry->buffer.nbytes < best->buffer.nbytes;
    return entry->returned_at < best->returned_at;
}

static cz_pooled_buffer *find_free(const cz_buffer_pool *pool, size_t nbytes)
{
    cz_pooled_buffer *best = NULL;
    for (size_t i = 0; i < pool->n_buffers; i++) {
        cz_pooled_buffer *entry = &pool->buffers[i];
        if (!entry->taken && entry->buffer.nbytes >= nbytes && is_better(entry, best))
            best = entry;
    }
    return best;
}

bool cz_pool_has_room(const cz_buffer_pool *pool, size_t nbytes)
{
    return find_free(pool, nbytes) != NULL;
}

cz_status cz_pool_take(cz_buffer_pool *pool, size_t nbytes, cz_stream *user, void **out,
                       cz_error *err)
{
    if (!cz_pool_has_room(pool, nbytes))
        CZ_TRY(cz_pool_add(pool, nbytes, err));
    cz_pooled_buffer *entry = find_free(pool, nbytes);
    assert(entry);
    entry->taken = true;
    *out = entry->buffer.data;
    return pool->device->wait(pool->device->context, user, entry->last_use, err);
}

cz_status cz_pool_give(cz_buffer_pool *pool, const void *memory, cz_stream *last_user,
                       cz_error *err)
{
    cz_pooled_buffer *entry = pool->buffers;
    while (entry->buffer.data != memory)
        entry++;
    assert(entry->taken);
    entry->taken = false;
    entry->returned_at = ++pool->n_returns;
    return pool->device->record(pool->device->context, entry->last_use, last_user, err);
}
