#include "ckpt/formats/torch/classes.h"

#include <string.h>

#include "ckpt/formats/torch/limits.h"
#include "core/dtype.h"
#include "core/encoding.h"
#include "core/numbers.h"
#include "core/text.h"

typedef enum meaning {
    UNKNOWN = 0,
    DICT, /* Of its first argument: a dict, or pairs. */
    EMPTY_DICT,
    LIST, /* Of its first argument. */
    BYTES,
    RECONSTRUCTOR, /* (class, base class, the value as the base class) */
    TENSOR,        /* (storage, offset, shape, strides, requires_grad, hooks, flags) */
    TYPED_TENSOR,  /* The same, with a dtype before the flags. */
    PARAMETER,     /* (tensor, ...) */
    SUBCLASS,      /* (function, class, the function's arguments, state) */
    OTHER_TENSOR,
    STORAGE,
    DTYPE,
} meaning;

typedef struct cz_known_class {
    const char *name;
    meaning meaning;
    cz_dtype dtype;          /* Of a storage or a dtype, unless it is unsupported. */
    const char *unsupported; /* What to call it when it is refused. */
    size_t width;            /* Of the elements of an unsupported storage. */
} known_class;

#define UTILS "torch._utils._rebuild_"

static const known_class known_classes[] = {
    {"collections.OrderedDict", .meaning = DICT},
    {"collections.Counter", .meaning = DICT},
    {"builtins.dict", .meaning = DICT},
    {"collections.defaultdict", .meaning = EMPTY_DICT},
    {"torch.Size", .meaning = LIST},
    {"builtins.list", .meaning = LIST},
    {"builtins.tuple", .meaning = LIST},
    {"builtins.set", .meaning = LIST},
    {"builtins.frozenset", .meaning = LIST},
    {"_codecs.encode", .meaning = BYTES},
    {"builtins.bytes", .meaning = BYTES},
    {"builtins.bytearray", .meaning = BYTES},
    {"copyreg._reconstructor", .meaning = RECONSTRUCTOR},

    {UTILS "tensor", .meaning = TENSOR},
    {UTILS "tensor_v2", .meaning = TENSOR},
    {UTILS "tensor_v3", .meaning = TYPED_TENSOR},
    {UTILS "parameter", .meaning = PARAMETER},
    {UTILS "parameter_with_state", .meaning = PARAMETER},
    {UTILS "device_tensor_from_cpu_tensor", .meaning = PARAMETER},
    {"torch.nn.parameter.Parameter", .meaning = PARAMETER},
    {"torch._tensor._rebuild_from_type", .meaning = SUBCLASS},
    {"torch._tensor._rebuild_from_type_v2", .meaning = SUBCLASS},
    {"torch.tensor._rebuild_from_type", .meaning = SUBCLASS},
    {UTILS "meta_tensor_no_storage", OTHER_TENSOR, .unsupported = "a meta tensor, without data"},
    {UTILS "sparse_tensor", OTHER_TENSOR, .unsupported = "a sparse tensor"},
    {UTILS "sparse_csr_tensor", OTHER_TENSOR, .unsupported = "a sparse tensor"},
    {UTILS "qtensor", OTHER_TENSOR, .unsupported = "a quantized tensor"},
    {UTILS "nested_tensor", OTHER_TENSOR, .unsupported = "a nested tensor"},
    {UTILS "wrapper_subclass", OTHER_TENSOR, .unsupported = "a wrapper such as a DTensor"},
    {UTILS "device_tensor_from_numpy", OTHER_TENSOR,
     .unsupported = "an XLA or other device tensor"},
    {UTILS "xla_tensor", OTHER_TENSOR, .unsupported = "an XLA or other device tensor"},

    {"torch.FloatStorage", STORAGE, .dtype = CZ_FP32},
    {"torch.BFloat16Storage", STORAGE, .dtype = CZ_BF16},
    {"torch.HalfStorage", STORAGE, .dtype = CZ_FP16},
    {"torch.DoubleStorage", STORAGE, .dtype = CZ_FP64},
    {"torch.LongStorage", STORAGE, .dtype = CZ_INT64},
    {"torch.IntStorage", STORAGE, .dtype = CZ_INT32},
    {"torch.ShortStorage", STORAGE, .dtype = CZ_INT16},
    {"torch.CharStorage", STORAGE, .dtype = CZ_INT8},
    {"torch.ByteStorage", STORAGE, .dtype = CZ_UINT8},
    {"torch.BoolStorage", STORAGE, .dtype = CZ_BOOL},
    {"torch.storage.UntypedStorage", STORAGE, .dtype = CZ_UINT8},
    {"torch.storage._UntypedStorage", STORAGE, .dtype = CZ_UINT8},
    {"torch.UntypedStorage", STORAGE, .dtype = CZ_UINT8},
    {"torch.ComplexFloatStorage", STORAGE, .unsupported = "a complex tensor", .width = 8},
    {"torch.ComplexDoubleStorage", STORAGE, .unsupported = "a complex tensor", .width = 16},
    {"torch.QInt32Storage", STORAGE, .unsupported = "a quantized tensor", .width = 4},

    {"torch.float32", DTYPE, .dtype = CZ_FP32},
    {"torch.bfloat16", DTYPE, .dtype = CZ_BF16},
    {"torch.float16", DTYPE, .dtype = CZ_FP16},
    {"torch.float64", DTYPE, .dtype = CZ_FP64},
    {"torch.int64", DTYPE, .dtype = CZ_INT64},
    {"torch.int32", DTYPE, .dtype = CZ_INT32},
    {"torch.int16", DTYPE, .dtype = CZ_INT16},
    {"torch.int8", DTYPE, .dtype = CZ_INT8},
    {"torch.uint8", DTYPE, .dtype = CZ_UINT8},
    {"torch.bool", DTYPE, .dtype = CZ_BOOL},
};

/* Protocols 0 to 2 use the modules of Python 2, and old releases name storages by their device. */
static void rename_module(const char **module, size_t *length)
{
    static const char *const renames[][2] = {
        {"__builtin__", "builtins"}, {"copy_reg", "copyreg"}, {"torch.cuda", "torch"}};
    for (size_t i = 0; i < CZ_LENGTH(renames); i++) {
        if (strlen(renames[i][0]) == *length && memcmp(renames[i][0], *module, *length) == 0) {
            *module = renames[i][1];
            *length = strlen(*module);
        }
    }
}

/* A pickle can use one long text again and again, at the cost of two bytes. */
static cz_status check_name_length(size_t length, cz_error *err)
{
    if (length <= CZ_PICKLE_MAX_NAME_NBYTES)
        return CZ_OK;
    return cz_fail(err, CZ_ERR_UNSUPPORTED,
                   "the name of a class or a storage is longer than the limit of %zu bytes",
                   CZ_PICKLE_MAX_NAME_NBYTES);
}

cz_status cz_class_new(cz_arena *arena, const char *module, size_t module_length, const char *name,
                       size_t name_length, cz_value **out, cz_error *err)
{
    CZ_TRY(check_name_length(module_length + 1 + name_length, err));
    bool module_is_text;
    bool name_is_text;
    CZ_TRY(cz_check_text(module, module_length, &module_is_text, err));
    CZ_TRY(cz_check_text(name, name_length, &name_is_text, err));
    if (!module_is_text || !name_is_text)
        return cz_fail(err, CZ_ERR_FORMAT, "the name of a class is no text");
    rename_module(&module, &module_length);
    CZ_TRY(cz_node_new(arena, CZ_NODE_CLASS, out, err));
    char *text = cz_arena_take(arena, module_length + name_length + 2, err);
    if (!text)
        return CZ_ERR_MEMORY;
    memcpy(text, module, module_length);
    text[module_length] = '.';
    memcpy(text + module_length + 1, name, name_length);
    text[module_length + 1 + name_length] = '\0';

    (*out)->text = text;
    (*out)->is_shared = true; /* Storages and tensors point to it and to its name. */
    for (size_t i = 0; i < CZ_LENGTH(known_classes) && !(*out)->known; i++) {
        if (strcmp(text, known_classes[i].name) == 0)
            (*out)->known = &known_classes[i];
    }
    return CZ_OK;
}

static bool is_class(const cz_value *value)
{
    return value && value->type == CZ_NODE_CLASS;
}

static meaning meaning_of(const cz_value *value)
{
    return is_class(value) && value->known ? value->known->meaning : UNKNOWN;
}

/* The storages that are not listed hold quantized bytes. */
static size_t storage_width(const cz_value *type)
{
    if (meaning_of(type) != STORAGE)
        return 1;
    return type->known->unsupported ? type->known->width : cz_dtype_nbytes(type->known->dtype);
}

static bool has_text(const cz_value *value, const char *text)
{
    return cz_value_text(value) && strcmp(value->text, text) == 0;
}

/* The id is ("storage", class, key, device, numel). The older container adds None, or the part
 * that is meant: (key, offset, numel). */
static cz_status find_storage(const cz_storage_finder *finder, const cz_value *id, cz_storage *out,
                              cz_error *err)
{
    const char *key = cz_value_text(cz_value_item(id, 2));
    const cz_value *view = cz_value_item(id, 5);
    size_t numel = 0;
    out->type = cz_value_item(id, 1);
    if (!finder || !has_text(cz_value_item(id, 0), "storage") || !is_class(out->type) || !key ||
        !cz_value_size(cz_value_item(id, 4), &numel) || numel > CZ_MAX_NUMEL)
        return cz_fail(err, CZ_ERR_FORMAT, "a persistent id names no storage");
    CZ_TRY(check_name_length(strlen(key), err));

    size_t view_offset = 0;
    size_t view_numel = numel;
    if (cz_value_type_of(view) != CZ_VALUE_NONE &&
        (!cz_value_size(cz_value_item(view, 1), &view_offset) ||
         !cz_value_size(cz_value_item(view, 2), &view_numel) || view_offset + view_numel > numel))
        return cz_fail(err, CZ_ERR_FORMAT, "a view lies outside the storage \"%s\"", key);
    const size_t width = storage_width(out->type);
    out->offset_nbytes = view_offset * width;
    out->nbytes = view_numel * width;
    return finder->find(finder->state, key, width, numel, &out->record, err);
}

cz_status cz_load_persistent_id(cz_arena *arena, const cz_storage_finder *finder, cz_value *id,
                                cz_value **out, cz_error *err)
{
    /* The older container keeps the source of a module's class: ("module", class, path, text). */
    if (has_text(cz_value_item(id, 0), "module") && (*out = cz_node_share_item(id, 1)))
        return CZ_OK;
    cz_storage storage;
    CZ_TRY(find_storage(finder, id, &storage, err));
    cz_node_release(arena, id);
    CZ_TRY(cz_node_new(arena, CZ_NODE_STORAGE, out, err));
    (*out)->storage = cz_arena_take(arena, sizeof storage, err);
    if (!(*out)->storage)
        return CZ_ERR_MEMORY;
    *(*out)->storage = storage;
    return CZ_OK;
}

/* Leaves the tensor without a layout if the arguments make no sense. */
static cz_status lay_out(cz_arena *arena, const cz_value *arguments, cz_dtype dtype,
                         cz_value *tensor, cz_error *err)
{
    const cz_storage *storage = cz_value_item(arguments, 0)->storage;
    const cz_value *stride_list = cz_value_item(arguments, 3);
    const size_t width = cz_dtype_nbytes(dtype);
    size_t offset = 0;
    size_t strides[CZ_MAX_DIMS] = {0};
    cz_shape shape;
    if (!cz_value_size(cz_value_item(arguments, 1), &offset) ||
        !cz_value_shape(cz_value_item(arguments, 2), &shape) ||
        cz_value_count(stride_list) != shape.n_dims || storage->offset_nbytes % width != 0)
        return CZ_OK;
    for (size_t i = 0; i < shape.n_dims; i++) {
        if (!cz_value_size(cz_value_item(stride_list, i), &strides[i]))
            return CZ_OK;
    }
    if (!cz_tensor_layout_fits(&shape, strides, offset, storage->nbytes / width))
        return CZ_OK;

    const size_t dims_nbytes = shape.n_dims * sizeof(size_t);
    cz_tensor_layout *layout = cz_arena_take(arena, sizeof *layout + 2 * dims_nbytes, err);
    if (!layout)
        return CZ_ERR_MEMORY;
    layout->record = (uint32_t)storage->record;
    layout->dtype = dtype;
    layout->offset = storage->offset_nbytes / width + offset;
    memcpy(layout->sizes, shape.dims, dims_nbytes);
    memcpy(layout->sizes + shape.n_dims, strides, dims_nbytes);
    tensor->layout = layout;
    tensor->count = (uint32_t)shape.n_dims;
    return CZ_OK;
}

static cz_status rebuild_dense(cz_arena *arena, const cz_value *arguments, bool has_dtype,
                               cz_value *tensor, cz_error *err)
{
    const cz_value *storage = cz_value_item(arguments, 0);
    if (!storage || storage->type != CZ_NODE_STORAGE) {
        tensor->unsupported = "a tensor that was pickled without torch.save()";
        return CZ_OK;
    }
    const cz_value *type = has_dtype ? cz_value_item(arguments, 6) : storage->storage->type;
    if (!is_class(type))
        return CZ_OK;
    if (meaning_of(type) != (has_dtype ? DTYPE : STORAGE))
        tensor->unsupported = type->text;
    else if (type->known->unsupported)
        tensor->unsupported = type->known->unsupported;
    else if (cz_value_count(cz_value_item(arguments, has_dtype ? 7 : 6)) > 0)
        tensor->unsupported = "a negated or conjugated view";
    else if (cz_value_count(cz_value_item(arguments, 2)) > CZ_MAX_DIMS)
        tensor->unsupported = "a tensor of more than 8 dimensions";
    else
        return lay_out(arena, arguments, type->known->dtype, tensor, err);
    return CZ_OK;
}

_Static_assert(CZ_MAX_DIMS == 8, "a message above spells out the limit");

static cz_status rebuild_tensor(cz_arena *arena, const cz_value *maker, cz_value *arguments,
                                cz_value **out, cz_error *err)
{
    if (meaning_of(maker) == SUBCLASS) {
        maker = cz_value_item(arguments, 0);
        arguments = arguments->count > 2 ? arguments->items[2] : NULL;
    }
    const meaning its = meaning_of(maker);
    if (its == PARAMETER && cz_value_type_of(cz_value_item(arguments, 0)) == CZ_VALUE_TENSOR &&
        (*out = cz_node_share_item(arguments, 0)))
        return CZ_OK;

    CZ_TRY(cz_node_new(arena, CZ_VALUE_TENSOR, out, err));
    if (its == TENSOR || its == TYPED_TENSOR)
        return rebuild_dense(arena, arguments, its == TYPED_TENSOR, *out, err);
    (*out)->unsupported =
        its == OTHER_TENSOR ? maker->known->unsupported : "a tensor of an unknown kind";
    return CZ_OK;
}

/* Fills a new container from another of its type, or a dict from a list of pairs. */
static cz_status copy_items(cz_arena *arena, cz_value *container, cz_value *source, cz_error *err)
{
    if (!source || !cz_node_is_container(source))
        return CZ_OK;
    const bool has_pairs = container->type == CZ_VALUE_DICT && source->type == CZ_VALUE_LIST;
    if (!has_pairs && source->type != container->type)
        return CZ_OK;
    for (size_t i = 0; i < source->count; i++) {
        cz_value *item = source->items[i];
        if (!has_pairs) {
            item->is_shared = true;
            CZ_TRY(cz_node_append(arena, container, &item, 1, err));
        } else if (item->count == 2 && cz_node_share_item(item, 0) && cz_node_share_item(item, 1)) {
            CZ_TRY(cz_node_append(arena, container, item->items, 2, err));
        } else {
            return cz_fail(err, CZ_ERR_FORMAT, "a key lacks its item");
        }
    }
    return CZ_OK;
}

static cz_status new_object(cz_arena *arena, cz_value *maker, cz_value *arguments, cz_value **out,
                            cz_error *err)
{
    CZ_TRY(cz_node_new(arena, CZ_VALUE_OBJECT, out, err));
    CZ_TRY(cz_node_add_instance(arena, *out, err));
    *(*out)->instance = (cz_instance){.maker = maker, .arguments = arguments};
    CZ_TRY(cz_node_nest(*out, maker, err));
    return cz_node_nest(*out, arguments, err);
}

/* How protocols 0 and 1 make an instance. That of a subclass of dict or list comes with items. */
static cz_status reconstruct(cz_arena *arena, cz_value *arguments, cz_value **out, cz_error *err)
{
    if (arguments->count != 3)
        return cz_fail(err, CZ_ERR_FORMAT, "an instance lacks its class");
    cz_value *none = NULL;
    cz_value *base = arguments->items[2];
    CZ_TRY(cz_node_new(arena, CZ_VALUE_LIST, &none, err));
    CZ_TRY(new_object(arena, cz_node_share_item(arguments, 0), none, out, err));
    if (cz_node_is_container(base))
        (*out)->type = base->type;
    return copy_items(arena, *out, base, err);
}

static cz_status call_known(cz_arena *arena, const cz_value *maker, cz_value *arguments,
                            cz_value **out, cz_error *err)
{
    const meaning its = meaning_of(maker);
    switch (its) {
    case DICT:
    case LIST:
        CZ_TRY(cz_node_new(arena, its == DICT ? CZ_VALUE_DICT : CZ_VALUE_LIST, out, err));
        return copy_items(arena, *out, arguments->count > 0 ? arguments->items[0] : NULL, err);
    case EMPTY_DICT:
        return cz_node_new(arena, CZ_VALUE_DICT, out, err);
    case BYTES:
        return cz_node_new(arena, CZ_VALUE_OTHER, out, err);
    case RECONSTRUCTOR:
        return reconstruct(arena, arguments, out, err);
    default:
        return rebuild_tensor(arena, maker, arguments, out, err);
    }
}

cz_status cz_class_call(cz_arena *arena, cz_value *maker, cz_value *arguments, cz_value **out,
                        cz_error *err)
{
    if (arguments->type != CZ_VALUE_LIST)
        return cz_fail(err, CZ_ERR_FORMAT, "the arguments of a call are no tuple");
    const meaning its = meaning_of(maker);
    /* A kind of tensor that a later release adds is still a tensor, and must not be skipped. */
    const bool is_tensor = its == UNKNOWN && is_class(maker) && cz_starts_with(maker->text, UTILS);
    if ((its == UNKNOWN && !is_tensor) || its == STORAGE || its == DTYPE)
        return new_object(arena, maker, arguments, out, err);
    CZ_TRY(call_known(arena, maker, arguments, out, err));
    cz_node_release(arena, arguments);
    return CZ_OK;
}
