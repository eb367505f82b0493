/* How values are laid out and built. A value that is not marked as shared has one owner, so what a
 * call has consumed can be reused at once. */
#ifndef CZ_CKPT_FORMATS_TORCH_NODE_H
#define CZ_CKPT_FORMATS_TORCH_NODE_H

#include "ckpt/formats/torch/arena.h"
#include "ckpt/formats/torch/value.h"

/* Types beyond cz_value_type. */
enum {
    CZ_NODE_CLASS = CZ_VALUE_OTHER + 1, /* Shows as an object. */
    CZ_NODE_STORAGE,                    /* Shows as other. */
};

typedef struct cz_instance {
    cz_value *maker; /* The class or function. */
    cz_value *arguments;
    cz_value *state;
} cz_instance;

/* The part of a record that a pickle calls a storage. */
typedef struct cz_storage {
    const cz_value *type; /* A class. */
    size_t record;
    size_t offset_nbytes;
    size_t nbytes;
} cz_storage;

typedef struct cz_tensor_layout {
    uint32_t record;
    cz_dtype dtype;
    size_t offset;
    size_t sizes[]; /* The dimensions, then the strides. */
} cz_tensor_layout;

struct cz_value {
    uint8_t type;
    bool is_shared;
    uint16_t depth;
    uint32_t count; /* Of the slots in `items`, the bytes of `text`, or a tensor's dimensions. */
    union {
        int64_t integer;
        double number;
        char *text;       /* Also a class's name. NULL if it is no C string in UTF-8. */
        cz_value **items; /* A dict's keys and items take turns. */
        cz_storage *storage;
        cz_tensor_layout *layout; /* NULL for a tensor that cannot be read. */
    };
    union {
        cz_instance *instance;              /* Of a list, a dict or an object. May be NULL. */
        const struct cz_known_class *known; /* Of a class. May be NULL. */
        /* Of a tensor without a layout: its kind or type, or NULL if it makes no sense. */
        const char *unsupported;
    };
};

/* Whether all of a tensor's elements are among the first `limit` of its storage. */
bool cz_tensor_layout_fits(const cz_shape *shape, const size_t *strides, size_t offset,
                           size_t limit);

/* A zeroed value. */
cz_status cz_node_new(cz_arena *arena, int type, cz_value **out, cz_error *err);
cz_status cz_node_new_text(cz_arena *arena, const char *text, size_t length, cz_value **out,
                           cz_error *err);
/* Gives a list, a dict or an object an empty instance, unless it has one. */
cz_status cz_node_add_instance(cz_arena *arena, cz_value *value, cz_error *err);

/* Whether it is a list, a dict or an object that is no class. */
bool cz_node_is_container(const cz_value *value);

/* Notes that `value` is nested in `container`. The depth of a shared value counts only where it was
 * first written. */
cz_status cz_node_nest(cz_value *container, const cz_value *value, cz_error *err);
cz_status cz_node_append(cz_arena *arena, cz_value *container, cz_value *const *values,
                         size_t count, cz_error *err);

/* An item of a list, marked as shared so that it outlives the list. NULL if there is none. */
cz_value *cz_node_share_item(cz_value *list, size_t index);

/* Gives back the memory of a value and of what only it holds, unless it is shared. */
void cz_node_release(cz_arena *arena, cz_value *value);

#endif
