/* What the classes and functions that a pickle names would make. Messages give only the cause. */
#ifndef CZ_CKPT_FORMATS_TORCH_CLASSES_H
#define CZ_CKPT_FORMATS_TORCH_CLASSES_H

#include "ckpt/formats/torch/node.h"

/* Gives the record of the storage with this key, whose elements take `width` bytes each. */
typedef struct cz_storage_finder {
    cz_status (*find)(void *state, const char *key, size_t width, size_t numel, size_t *record,
                      cz_error *err);
    void *state;
} cz_storage_finder;

cz_status cz_class_new(cz_arena *arena, const char *module, size_t module_length, const char *name,
                       size_t name_length, cz_value **out, cz_error *err);

/* These two take over `arguments` and `id`. Without a finder, storages are refused. */
cz_status cz_class_call(cz_arena *arena, cz_value *maker, cz_value *arguments, cz_value **out,
                        cz_error *err);
cz_status cz_load_persistent_id(cz_arena *arena, const cz_storage_finder *finder, cz_value *id,
                                cz_value **out, cz_error *err);

#endif
