#include "zero/engine/buffer_pool.h"

#include <assert.h>

#include "core/memory.h"

typedef struct cz_work_slot {
    cz_buffer buffer;
    cz_event *last_use;
    bool taken;
    uint64_t returned_at;
} cz_work_slot;

cz_status cz_pool_add(cz_buffer_pool *pool, size_t nbytes, cz_error *err)
{
    const cz_device *device = pool->device;
    CZ_TRY(CZ_RESERVE(pool->slots, pool->capacity, pool->n_slots + 1, err));
    cz_work_slot *slot = &pool->slots[pool->n_slots++];
    *slot = (cz_work_slot){.taken = true};
    CZ_TRY(device->create_event(device->context, &slot->last_use, err));
    CZ_TRY(cz_buffer_alloc(device, nbytes, &slot->buffer, err));
    slot->taken = false;
    return CZ_OK;
}

void cz_pool_clear(cz_buffer_pool *pool)
{
    for (size_t i = 0; i < pool->n_slots; i++) {
        cz_buffer_free(&pool->slots[i].buffer);
        pool->device->destroy_event(pool->device->context, pool->slots[i].last_use);
    }
    free(pool->slots);
    *pool = (cz_buffer_pool){0};
}

/* Of two that are as large, the one that has been free for longer makes its user wait less. */
static bool is_better(const cz_work_slot *slot, const cz_work_slot *best)
{
    if (!best || slot->buffer.nbytes != best->buffer.nbytes)
        return !best || slot->buffer.nbytes < best->buffer.nbytes;
    return slot->returned_at < best->returned_at;
}

static cz_work_slot *find_free(const cz_buffer_pool *pool, size_t nbytes)
{
    cz_work_slot *best = NULL;
    for (size_t i = 0; i < pool->n_slots; i++) {
        cz_work_slot *slot = &pool->slots[i];
        if (!slot->taken && slot->buffer.nbytes >= nbytes && is_better(slot, best))
            best = slot;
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
    cz_work_slot *slot = find_free(pool, nbytes);
    assert(slot);
    slot->taken = true;
    *out = slot->buffer.data;
    return pool->device->wait(pool->device->context, user, slot->last_use, err);
}

cz_status cz_pool_give(cz_buffer_pool *pool, const void *memory, cz_stream *last_user,
                       cz_error *err)
{
    cz_work_slot *slot = pool->slots;
    while (slot->buffer.data != memory)
        slot++;
    assert(slot->taken);
    slot->taken = false;
    slot->returned_at = ++pool->n_returns;
    return pool->device->record(pool->device->context, slot->last_use, last_user, err);
}
