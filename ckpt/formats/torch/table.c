#include "ckpt/formats/torch/table.h"

#include <string.h>

#include "ckpt/formats/torch/file.h"
#include "core/dtype.h"
#include "core/memory.h"
#include "core/numbers.h"

/* How many inner dicts to search. They may all be the same large dict. */
#define MAX_INNER_DICTS 64

/* What a tensor's entry does not tell. Its index is the entry's key, and its place in the table. */
typedef struct place {
    size_t storage;
    size_t offset;
    size_t strides[CZ_MAX_DIMS];
} place;

typedef struct state_dict {
    cz_torch_file *file;
    const cz_table *table;
    place *places;
    size_t *order; /* The entries, as they lie in the file. */
    size_t count;
} state_dict;

static cz_torch_tensor tensor_of(const state_dict *dict, const cz_entry *entry)
{
    const place *at = &dict->places[entry->key];
    cz_torch_tensor tensor = {entry->dtype, entry->shape, at->storage, at->offset, {0}};
    memcpy(tensor.strides, at->strides, sizeof tensor.strides);
    return tensor;
}

static cz_status read_elements(void *context, const cz_entry *entry, size_t begin, size_t numel,
                               void *dst, cz_error *err)
{
    const state_dict *dict = context;
    const cz_torch_tensor tensor = tensor_of(dict, entry);
    return cz_torch_read(dict->file, &tensor, begin, numel, dst, err);
}

static void close_dict(void *context)
{
    state_dict *dict = context;
    free(dict->order);
    free(dict->places);
    cz_torch_close(dict->file);
    free(dict);
}

static cz_status walk(void *context, cz_role role, const cz_visitor *visitor, cz_error *err)
{
    const state_dict *dict = context;
    cz_status status = CZ_OK;
    cz_torch_begin_checks(dict->file);
    for (size_t i = 0; i < dict->count && status == CZ_OK; i++) {
        const cz_entry *entry = cz_table_entry(dict->table, dict->order[i]);
        const size_t numel = cz_shape_numel(&entry->shape);
        if (entry->role == role && !entry->tied_to && numel > 0)
            status = visitor->visit(visitor->state, entry, 0, numel, err);
    }
    const cz_status checked = cz_torch_finish_checks(dict->file, status == CZ_OK ? err : NULL);
    return status == CZ_OK ? checked : status;
}

static cz_status verify(void *context, cz_audit *audit, cz_error *err)
{
    const state_dict *dict = context;
    if (!cz_audit_takes(audit))
        return CZ_OK;
    return cz_audit_note(audit, cz_torch_verify(dict->file, audit, err), err);
}

static void park(void *context)
{
    cz_torch_park(((const state_dict *)context)->file);
}

static bool allows_threads(void *context, const cz_entry *entry)
{
    const state_dict *dict = context;
    const cz_torch_tensor tensor = tensor_of(dict, entry);
    return cz_torch_allows_threads(dict->file, &tensor);
}

static const cz_table_hooks hooks = {
    .walk = walk,
    .verify = verify,
    .park = park,
    .allows_threads = allows_threads,
};

static bool is_tensor(const cz_value *value)
{
    return cz_value_type_of(value) == CZ_VALUE_TENSOR;
}

static size_t count_tensors(const cz_value *dict)
{
    size_t count = 0;
    for (size_t i = 0; cz_value_key(dict, i); i++)
        count += is_tensor(cz_value_item(dict, i));
    return count;
}

/* A wrapper may hold tensors of its own, such as a random state, so it is looked into first. */
static const cz_value *unwrap(const cz_value *root)
{
    static const char *const keys[] = {"state_dict", "model_state_dict", "model", "module"};
    for (size_t i = 0; i < CZ_LENGTH(keys); i++) {
        const cz_value *inner = cz_value_get(root, keys[i]);
        if (count_tensors(inner) > 0)
            return inner;
    }
    return root;
}

/* Refuses a dict whose tensors are not the model's: it has only other things, or fewer than a
 * dict within it. */
static cz_status check_is_model(const char *path, const cz_value *dict, size_t n_tensors,
                                cz_error *err)
{
    for (size_t i = 0, n_seen = 0; cz_value_key(dict, i) && n_seen < MAX_INNER_DICTS; i++) {
        const cz_value *inner = cz_value_item(dict, i);
        const char *key = cz_value_text(cz_value_key(dict, i));
        n_seen += cz_value_type_of(inner) == CZ_VALUE_DICT;
        if (key && count_tensors(inner) > n_tensors)
            return cz_fail(err, CZ_ERR_FORMAT,
                           "%s keeps its tensors under \"%s\"; save that dict alone, or under "
                           "\"state_dict\"",
                           path, key);
    }
    const bool is_empty = cz_value_type_of(dict) == CZ_VALUE_DICT && cz_value_count(dict) == 0;
    if (n_tensors == 0 && !is_empty)
        return cz_fail(err, CZ_ERR_FORMAT,
                       "%s holds no dict of tensors; save the model with "
                       "torch.save(model.state_dict(), path)",
                       path);
    return CZ_OK;
}

/* A tensor while the table is made. */
typedef struct item {
    const char *name;
    const cz_value *value;
    const char *tied_to;
    uint64_t shape_hash; /* Brings equal views of one storage together when they are sorted. */
} item;

static cz_status list_items(state_dict *dict, const cz_value *values, item *items, cz_error *err)
{
    for (size_t i = 0; i < cz_value_count(values); i++) {
        const cz_value *value = cz_value_item(values, i);
        const char *name = cz_value_text(cz_value_key(values, i));
        if (!is_tensor(value))
            continue;
        if (!name)
            return cz_fail(err, CZ_ERR_FORMAT,
                           "%s: the key of item %zu is not a name; save a model's state_dict()",
                           cz_torch_path(dict->file), i);
        cz_torch_tensor tensor;
        CZ_TRY(cz_torch_describe(dict->file, value, name, &tensor, err));
        place *at = &dict->places[dict->count];
        *at = (place){.storage = tensor.storage, .offset = tensor.offset};
        uint64_t hash = cz_mix(tensor.dtype, tensor.shape.n_dims);
        for (size_t d = 0; d < tensor.shape.n_dims; d++) {
            at->strides[d] = tensor.shape.dims[d] > 1 ? tensor.strides[d] : 0;
            hash = cz_mix(cz_mix(hash, tensor.shape.dims[d]), at->strides[d]);
        }
        items[dict->count] = (item){.name = name, .value = value, .shape_hash = hash};
        dict->order[dict->count] = dict->count;
        dict->count++;
    }
    return CZ_OK;
}

typedef struct sorting {
    const place *places;
    const item *items;
} sorting;

static int compare_places(const void *a, const void *b, void *context)
{
    const sorting *by = context;
    const size_t i = *(const size_t *)a;
    const size_t j = *(const size_t *)b;
    const uint64_t keys[][2] = {{by->places[i].storage, by->places[j].storage},
                                {by->places[i].offset, by->places[j].offset},
                                {by->items[i].shape_hash, by->items[j].shape_hash},
                                {i, j}};
    for (size_t k = 0; k < CZ_LENGTH(keys); k++) {
        if (keys[k][0] != keys[k][1])
            return keys[k][0] < keys[k][1] ? -1 : 1;
    }
    return 0;
}

/* Tensors without elements share none, so they are never tied. */
static cz_status find_ties(const state_dict *dict, item *items, cz_error *err)
{
    cz_torch_tensor first = {0};
    const char *first_name = NULL;
    for (size_t i = 0; i < dict->count; i++) {
        item *next = &items[dict->order[i]];
        cz_torch_tensor tensor;
        CZ_TRY(cz_torch_describe(dict->file, next->value, next->name, &tensor, err));
        if (first_name && cz_shape_numel(&tensor.shape) > 0 && cz_torch_is_same(&first, &tensor)) {
            next->tied_to = first_name;
        } else {
            first = tensor;
            first_name = next->name;
        }
    }
    return CZ_OK;
}

static cz_status add_entries(cz_table *table, const state_dict *dict, const item *items,
                             cz_error *err)
{
    for (size_t i = 0; i < dict->count; i++) {
        cz_torch_tensor tensor;
        CZ_TRY(cz_torch_describe(dict->file, items[i].value, items[i].name, &tensor, err));
        cz_entry entry = CZ_ENTRY_INIT;
        entry.name = items[i].name;
        entry.dtype = tensor.dtype;
        entry.shape = tensor.shape;
        entry.tied_to = items[i].tied_to;
        entry.key = i;
        CZ_TRY(cz_table_add(table, &entry, err));
    }
    return CZ_OK;
}

static cz_status fill_table(cz_table *table, state_dict *dict, cz_error *err)
{
    const cz_value *values = unwrap(cz_torch_root(dict->file));
    const size_t count = count_tensors(values);
    item *items = NULL;
    cz_status status;

    CZ_TRY(check_is_model(cz_torch_path(dict->file), values, count, err));
    CZ_TRY(CZ_NEW(dict->places, count, err));
    CZ_TRY(CZ_NEW(dict->order, count, err));
    CZ_TRY(CZ_NEW(items, count, err));
    CZ_TRY_CLEANUP(list_items(dict, values, items, err));
    qsort_r(dict->order, count, sizeof *dict->order, compare_places,
            &(sorting){dict->places, items});
    CZ_TRY_CLEANUP(find_ties(dict, items, err));
    status = add_entries(table, dict, items, err);

cleanup:
    free(items);
    return status;
}

cz_status cz_torch_open_table(const cz_fs *fs, const char *path, cz_table **out, cz_error *err)
{
    *out = NULL;
    state_dict *dict = NULL;
    cz_table *table = NULL;
    cz_status status;

    CZ_TRY(CZ_NEW(dict, 1, err));
    const cz_source source = {sizeof source, path, dict, read_elements, close_dict};
    CZ_TRY(cz_table_create(&source, &table, err));
    dict->table = table;
    CZ_TRY_CLEANUP(cz_torch_open(fs, path, &dict->file, err));
    CZ_TRY_CLEANUP(fill_table(table, dict, err));
    cz_torch_drop_values(dict->file);
    cz_table_set_hooks(table, &hooks);
    *out = table;
    return CZ_OK;

cleanup:
    cz_table_close(table);
    return status;
}
