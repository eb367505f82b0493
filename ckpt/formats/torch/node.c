#include "ckpt/formats/torch/node.h"

#include <string.h>

#include "ckpt/formats/torch/limits.h"
#include "core/dtype.h"
#include "core/encoding.h"

/* Enough for a tensor's arguments. What lies deeper stays until the arena is cleared. */
#define N_RELEASED_LEVELS 4

bool cz_tensor_layout_fits(const cz_shape *shape, const size_t *strides, size_t offset,
                           size_t limit)
{
    if (cz_shape_numel(shape) == 0)
        return true;
    size_t last = offset;
    for (size_t i = 0; i < shape->n_dims; i++) {
        size_t reach = 0;
        if (__builtin_mul_overflow(shape->dims[i] - 1, strides[i], &reach) ||
            __builtin_add_overflow(last, reach, &last))
            return false;
    }
    return last < limit;
}

cz_status cz_node_new(cz_arena *arena, int type, cz_value **out, cz_error *err)
{
    *out = cz_arena_take(arena, sizeof **out, err);
    if (!*out)
        return CZ_ERR_MEMORY;
    **out = (cz_value){.type = (uint8_t)type};
    return CZ_OK;
}

cz_status cz_node_new_text(cz_arena *arena, const char *text, size_t length, cz_value **out,
                           cz_error *err)
{
    CZ_TRY(cz_node_new(arena, CZ_VALUE_TEXT, out, err));
    bool is_valid;
    CZ_TRY(cz_check_text(text, length, &is_valid, err));
    if (!is_valid)
        return CZ_OK;
    (*out)->count = (uint32_t)length;
    (*out)->text = cz_arena_text(arena, text, length, err);
    return (*out)->text ? CZ_OK : CZ_ERR_MEMORY;
}

cz_status cz_node_add_instance(cz_arena *arena, cz_value *value, cz_error *err)
{
    if (value->instance)
        return CZ_OK;
    value->instance = cz_arena_take(arena, sizeof *value->instance, err);
    if (!value->instance)
        return CZ_ERR_MEMORY;
    *value->instance = (cz_instance){0};
    return CZ_OK;
}

bool cz_node_is_container(const cz_value *value)
{
    return value && (value->type == CZ_VALUE_LIST || value->type == CZ_VALUE_DICT ||
                     value->type == CZ_VALUE_OBJECT);
}

cz_status cz_node_nest(cz_value *container, const cz_value *value, cz_error *err)
{
    if (value->is_shared || value->depth < container->depth)
        return CZ_OK;
    if (value->depth == CZ_PICKLE_MAX_DEPTH)
        return cz_fail(err, CZ_ERR_UNSUPPORTED,
                       "its values nest deeper than the limit of %d levels", CZ_PICKLE_MAX_DEPTH);
    container->depth = (uint16_t)(value->depth + 1);
    return CZ_OK;
}

/* A container's room is the power of two that holds its slots. */
static size_t room_nbytes(size_t n_slots)
{
    size_t capacity = n_slots > 0;
    while (capacity < n_slots)
        capacity *= 2;
    return capacity * sizeof(cz_value *);
}

cz_status cz_node_append(cz_arena *arena, cz_value *container, cz_value *const *values,
                         size_t count, cz_error *err)
{
    const size_t old_nbytes = room_nbytes(container->count);
    const size_t new_nbytes = room_nbytes(container->count + count);
    if (new_nbytes > old_nbytes) {
        cz_value **items = cz_arena_take(arena, new_nbytes, err);
        if (!items)
            return CZ_ERR_MEMORY;
        if (container->count > 0)
            memcpy(items, container->items, container->count * sizeof *items);
        cz_arena_give(arena, container->items, old_nbytes);
        container->items = items;
    }
    for (size_t i = 0; i < count; i++) {
        CZ_TRY(cz_node_nest(container, values[i], err));
        container->items[container->count++] = values[i];
    }
    return CZ_OK;
}

cz_value *cz_node_share_item(cz_value *list, size_t index)
{
    if (!list || list->type != CZ_VALUE_LIST || index >= list->count)
        return NULL;
    list->items[index]->is_shared = true;
    return list->items[index];
}

/* NOLINTNEXTLINE(misc-no-recursion): `n_levels` bounds it. */
static void release(cz_arena *arena, cz_value *value, size_t n_levels)
{
    if (value->is_shared || n_levels == 0)
        return;
    if (cz_node_is_container(value)) {
        for (size_t i = 0; i < value->count; i++)
            release(arena, value->items[i], n_levels - 1);
        cz_arena_give(arena, value->items, room_nbytes(value->count));
        cz_arena_give(arena, value->instance, sizeof *value->instance);
    } else if (value->type == CZ_VALUE_TEXT) {
        cz_arena_give(arena, value->text, value->count + (size_t)1);
    } else if (value->type == CZ_NODE_STORAGE) {
        cz_arena_give(arena, value->storage, sizeof *value->storage);
    }
    cz_arena_give(arena, value, sizeof *value);
}

void cz_node_release(cz_arena *arena, cz_value *value)
{
    release(arena, value, N_RELEASED_LEVELS);
}
