#include "ckpt/formats/deepspeed/module.h"

#include <string.h>

#include "core/dtype.h"
#include "core/memory.h"
#include "core/numbers.h"
#include "core/text.h"

#define NO_TENSOR SIZE_MAX

/* The state dict, while its names are given to tensors. */
typedef struct survey {
    cz_ds_layout *layout;
    const cz_torch_file *file;
    const cz_value *root;
    const cz_value *module;
    cz_name_map items;   /* From the name of each of its tensors to the index. */
    cz_name_map buffers; /* Just a set. */
    cz_name_map shared;  /* From an alias to its index in shared_params. */
    /* What stage 3 leaves of a parameter: no element, or in the first releases one. */
    size_t placeholder_numel;
} survey;

/* False for extra state, and for a tensor that czero cannot read. */
static bool describe_item(const cz_torch_file *file, const cz_value *dict, size_t index,
                          cz_torch_tensor *out)
{
    const cz_value *item = cz_value_item(dict, index);
    return cz_value_text(cz_value_key(dict, index)) && cz_value_type_of(item) == CZ_VALUE_TENSOR &&
           cz_torch_describe(file, item, "", out, NULL) == CZ_OK;
}

static const char *name_at(const cz_value *dict, size_t index)
{
    return cz_value_text(cz_value_key(dict, index));
}

/* The tensor that has this name, or NO_TENSOR. */
static size_t find(const cz_ds_layout *layout, const char *name)
{
    size_t index = 0;
    return name && cz_name_map_get(&layout->by_name, name, &index) ? index : NO_TENSOR;
}

void cz_ds_find_rounded(cz_ds_layout *layout, const cz_torch_file *model)
{
    const cz_value *module = cz_value_get(cz_torch_root(model), "module");
    for (size_t i = 0; i < cz_value_count(module); i++) {
        const size_t index = find(layout, name_at(module, i));
        cz_torch_tensor view;
        if (index == NO_TENSOR || !describe_item(model, module, i, &view) ||
            !cz_dtype_is_float(view.dtype))
            continue;
        cz_ds_tensor *tensor = &layout->tensors[index];
        /* If a few are kept in fp32, it is still a 16-bit run. */
        if (cz_dtype_nbytes(view.dtype) < cz_dtype_nbytes(layout->weight_dtype))
            layout->weight_dtype = view.dtype;
        if (!layout->cuts_tensors && cz_shape_equal(&view.shape, &tensor->shape))
            cz_ds_flatten(&view, &tensor->rounded);
    }
}

static cz_status add_mention(cz_ds_layout *layout, const char *name, cz_error *err)
{
    cz_ds_tensor *tensor = NULL;
    if (!name || find(layout, name) != NO_TENSOR)
        return CZ_OK;
    return cz_ds_add_tensor(layout, name, &(cz_shape){0}, &tensor, err);
}

/* A tensor of a type that czero lacks, such as a complex buffer, need not cost the user the rest.
 */
static cz_status describe_or_skip(const survey *s, const cz_value *value, const char *name,
                                  cz_torch_tensor *out, bool *is_skipped, cz_error *err)
{
    cz_error cause;
    const cz_status status = cz_torch_describe(s->file, value, name, out, &cause);
    const bool is_foreign = status == CZ_ERR_UNSUPPORTED;
    *is_skipped = is_foreign && s->layout->options.allow_unreadable;
    if (status == CZ_OK || *is_skipped)
        return CZ_OK;
    return cz_fail(err, status, "%s%s", cause.message,
                   is_foreign ? ", or leave it out with zero_to_fp32 --allow_missing" : "");
}

/* `shape` is NULL unless the fragment is one rank's partition. */
static cz_status add_fragment(survey *s, const char *name, const cz_value *fragment,
                              const cz_shape *shape, cz_error *err)
{
    cz_torch_tensor view;
    cz_ds_tensor *tensor = NULL;
    bool is_skipped = false;
    CZ_TRY(describe_or_skip(s, fragment, name, &view, &is_skipped, err));
    if (is_skipped)
        /* The tensor is listed as missing later, since the fragments must be consecutive. */
        return CZ_OK;
    CZ_TRY(cz_ds_add_tensor(s->layout, name, shape ? shape : &view.shape, &tensor, err));
    tensor->kind = CZ_KIND_FROZEN;
    tensor->origin = "frozen fragments";
    if (!shape)
        return cz_ds_set_view(tensor, CZ_ROLE_WEIGHT, &view, err);
    tensor->home = CZ_DS_IN_FRAGMENTS;
    tensor->part = s->layout->n_fragments++;
    tensor->dtypes[CZ_ROLE_WEIGHT] = view.dtype;
    return CZ_OK;
}

/* A tensor that was frozen after the optimizer took it keeps its master, which is more exact and
 * which the optimizer goes on updating. */
static cz_status add_frozen(survey *s, cz_error *err)
{
    const cz_value *shapes = cz_value_get(s->root, "frozen_param_shapes");
    const cz_value *fragments = cz_value_get(s->root, "frozen_param_fragments");
    s->layout->first_fragment = s->layout->n_tensors;
    for (size_t i = 0; i < cz_value_count(fragments); i++) {
        const char *name = name_at(fragments, i);
        const char *listed = name_at(shapes, i);
        cz_shape shape;
        if (!name || !listed || strcmp(name, listed) != 0 ||
            !cz_value_shape(cz_value_item(shapes, i), &shape))
            return cz_fail(
                err, CZ_ERR_FORMAT,
                "frozen fragment %zu has no shape in frozen_param_shapes" CZ_RESTORE_HINT, i);
        if (find(s->layout, name) == NO_TENSOR)
            CZ_TRY(add_fragment(s, name, cz_value_item(fragments, i),
                                s->layout->cuts_tensors ? &shape : NULL, err));
    }
    return CZ_OK;
}

static cz_status index_names(survey *s, cz_error *err)
{
    for (size_t i = 0; i < cz_value_count(s->module); i++) {
        const char *name = name_at(s->module, i);
        if (name && cz_value_type_of(cz_value_item(s->module, i)) == CZ_VALUE_TENSOR)
            CZ_TRY(cz_name_map_put(&s->items, name, i, err));
    }
    const cz_value *buffers = cz_value_get(s->root, "buffer_names");
    for (size_t i = 0; i < cz_value_count(buffers); i++) {
        const char *name = cz_value_text(cz_value_item(buffers, i));
        if (name)
            CZ_TRY(cz_name_map_put(&s->buffers, name, i, err));
    }
    const cz_value *shared = cz_value_get(s->root, "shared_params");
    for (size_t i = 0; i < cz_value_count(shared); i++) {
        if (name_at(shared, i))
            CZ_TRY(cz_name_map_put(&s->shared, name_at(shared, i), i, err));
    }
    return CZ_OK;
}

static void measure_placeholders(survey *s)
{
    for (size_t i = 0; s->layout->cuts_tensors && i < cz_value_count(s->module); i++) {
        const size_t index = find(s->layout, name_at(s->module, i));
        cz_torch_tensor view;
        if (index != NO_TENSOR && s->layout->tensors[index].numel > 1 &&
            describe_item(s->file, s->module, i, &view) && cz_shape_numel(&view.shape) == 1)
            s->placeholder_numel = 1;
    }
    /* With no tensor to compare with, go by the release. */
    if (s->layout->n_tensors == 0 && !cz_ds_has_key(s->root, "param_shapes"))
        s->placeholder_numel = 1;
}

static bool is_buffer(const survey *s, const char *name)
{
    return cz_name_map_get(&s->buffers, name, NULL) || cz_ends_with(name, "_extra_state");
}

static bool is_placeholder(const survey *s, const char *name, const cz_torch_tensor *view)
{
    return s->layout->cuts_tensors && view->shape.n_dims == 1 &&
           view->shape.dims[0] <= s->placeholder_numel && !is_buffer(s, name);
}

/* An item of the state dict, by the elements that it shows. */
typedef struct alias {
    uint64_t hash;
    size_t item;
} alias;

static int compare_aliases(const void *a, const void *b)
{
    const alias *left = a;
    const alias *right = b;
    if (left->hash != right->hash)
        return left->hash < right->hash ? -1 : 1;
    return (left->item > right->item) - (left->item < right->item);
}

static uint64_t hash_view(const cz_torch_tensor *view)
{
    uint64_t hash = cz_mix(cz_mix(view->storage, view->offset), view->dtype);
    for (size_t i = 0; i < view->shape.n_dims; i++)
        hash = cz_mix(cz_mix(hash, view->shape.dims[i]), view->strides[i]);
    return hash;
}

/* Chooses which of the items with the same elements stands for them all: the item that the layout
 * already has as a tensor, or else the first. If the layout has several, nothing is tied. */
static void choose_leader(const survey *s, const alias *aliases, size_t count, size_t *leaders)
{
    size_t leader = aliases[0].item;
    size_t n_known = 0;
    for (size_t i = 0; i < count; i++) {
        if (find(s->layout, name_at(s->module, aliases[i].item)) != NO_TENSOR) {
            leader = aliases[i].item;
            n_known++;
        }
    }
    for (size_t i = 0; n_known <= 1 && i < count; i++)
        leaders[aliases[i].item] = leader;
}

/* shared_params misses the names of a module that is used twice, and old releases lack it. But
 * the names of one tensor show the same storage, even in stage 3, where that is empty. */
static cz_status find_leaders(const survey *s, size_t *leaders, cz_error *err)
{
    alias *aliases = NULL;
    size_t count = 0;
    CZ_TRY(CZ_NEW(aliases, cz_value_count(s->module), err));
    for (size_t i = 0; i < cz_value_count(s->module); i++) {
        cz_torch_tensor view;
        leaders[i] = i;
        if (describe_item(s->file, s->module, i, &view) &&
            (cz_shape_numel(&view.shape) > 0 || s->layout->cuts_tensors))
            aliases[count++] = (alias){hash_view(&view), i};
    }
    qsort(aliases, count, sizeof *aliases, compare_aliases);
    for (size_t first = 0, end = 0; first < count; first = end) {
        while (end < count && aliases[end].hash == aliases[first].hash)
            end++;
        choose_leader(s, aliases + first, end - first, leaders);
    }
    free(aliases);
    return CZ_OK;
}

/* The tensor that shared_params gives for a name. Outside stage 3 it goes by addresses, which
 * tensors that are not the same can share, so there it only serves to find a master. */
static size_t find_shared(const survey *s, const char *name, const cz_torch_tensor *view)
{
    size_t at = 0;
    if (!cz_name_map_get(&s->shared, name, &at))
        return NO_TENSOR;
    const cz_value *shared = cz_value_get(s->root, "shared_params");
    const size_t index = find(s->layout, cz_value_text(cz_value_item(shared, at)));
    if (index == NO_TENSOR || s->layout->cuts_tensors)
        return index;
    const cz_ds_tensor *tensor = &s->layout->tensors[index];
    const bool is_master = tensor->home == CZ_DS_IN_GROUP && tensor->numel > 0;
    return is_master && cz_shape_equal(&tensor->shape, &view->shape) ? index : NO_TENSOR;
}

static cz_status add_item(survey *s, size_t item, size_t leader, cz_error *err)
{
    const char *name = name_at(s->module, item);
    cz_torch_tensor view;
    bool is_skipped = false;
    CZ_TRY(describe_or_skip(s, cz_value_item(s->module, item), name, &view, &is_skipped, err));
    if (is_skipped)
        return add_mention(s->layout, name, err);
    size_t index = find(s->layout, name_at(s->module, leader));
    if (index == NO_TENSOR)
        index = find_shared(s, name, &view);
    if (index != NO_TENSOR)
        return cz_ds_add_name(s->layout, name, index, err);

    cz_ds_tensor *tensor = NULL;
    CZ_TRY(cz_ds_add_tensor(s->layout, name, &view.shape, &tensor, err));
    if (is_placeholder(s, name, &view))
        return CZ_OK;
    tensor->origin = is_buffer(s, name) ? "buffers" : "module";
    if (is_buffer(s, name))
        tensor->kind = CZ_KIND_BUFFER;
    else if (s->layout->n_groups > 0)
        tensor->kind = CZ_KIND_FROZEN;
    return cz_ds_set_view(tensor, CZ_ROLE_WEIGHT, &view, err);
}

static bool is_item(const survey *s, size_t index)
{
    const char *name = name_at(s->module, index);
    size_t last = 0;
    return name && cz_name_map_get(&s->items, name, &last) && last == index;
}

static cz_status add_items(survey *s, cz_error *err)
{
    size_t *leaders = NULL;
    CZ_TRY(CZ_NEW(leaders, cz_value_count(s->module), err));
    cz_status status = find_leaders(s, leaders, err);
    for (size_t i = 0; i < cz_value_count(s->module) && status == CZ_OK; i++) {
        if (is_item(s, i) && find(s->layout, name_at(s->module, i)) == NO_TENSOR)
            status = add_item(s, i, leaders[i], err);
    }
    free(leaders);
    return status;
}

/* exclude_frozen_parameters removes only the first name of a tie, so either may be the one that
 * the state dict lacks. */
static cz_status add_absent_tie(cz_ds_layout *layout, const char *alias_name, const char *first,
                                cz_error *err)
{
    if (find(layout, alias_name) == NO_TENSOR)
        CZ_TRY(add_mention(layout, first, err));
    const size_t by_alias = find(layout, alias_name);
    const size_t by_first = find(layout, first);
    if (by_alias == NO_TENSOR)
        return cz_ds_add_name(layout, alias_name, by_first, err);
    if (by_first != NO_TENSOR)
        return CZ_OK;
    /* All empty tensors have the same address. */
    if (layout->tensors[by_alias].numel == 0)
        return add_mention(layout, first, err);
    return cz_ds_add_name(layout, first, by_alias, err);
}

static cz_status add_absent(survey *s, cz_error *err)
{
    const cz_value *shared = cz_value_get(s->root, "shared_params");
    for (size_t i = 0; i < cz_value_count(shared); i++) {
        const char *first = cz_value_text(cz_value_item(shared, i));
        if (first && name_at(shared, i))
            CZ_TRY(add_absent_tie(s->layout, name_at(shared, i), first, err));
    }
    const cz_value *frozen = cz_value_get(s->root, "frozen_param_shapes");
    for (size_t i = 0; i < cz_value_count(frozen); i++)
        CZ_TRY(add_mention(s->layout, name_at(frozen, i), err));
    return CZ_OK;
}

/* Those of the state dict come first. Every name is one of the layout's own strings. */
static cz_status order_names(survey *s, cz_error *err)
{
    cz_ds_layout *layout = s->layout;
    const size_t n_items = cz_value_count(s->module);
    CZ_TRY(CZ_NEW(layout->order, n_items + layout->names.count, err));
    size_t end = n_items;
    for (size_t i = 0; i < layout->names.count; i++) {
        const char *name = layout->names.names[i];
        size_t item = 0;
        layout->order[cz_name_map_get(&s->items, name, &item) ? item : end++] = name;
    }
    for (size_t i = 0; i < end; i++) {
        if (layout->order[i])
            layout->order[layout->n_ordered++] = layout->order[i];
    }
    return CZ_OK;
}

cz_status cz_ds_add_module(cz_ds_layout *layout, const cz_torch_file *model, cz_error *err)
{
    const cz_value *root = cz_torch_root(model);
    survey s = {.layout = layout, .file = model, .root = root};
    s.module = cz_value_get(root, "module");
    cz_status status;

    CZ_TRY_CLEANUP(index_names(&s, err));
    CZ_TRY_CLEANUP(add_frozen(&s, err));
    measure_placeholders(&s);
    CZ_TRY_CLEANUP(add_items(&s, err));
    CZ_TRY_CLEANUP(add_absent(&s, err));
    CZ_TRY_CLEANUP(order_names(&s, err));

cleanup:
    cz_name_map_clear(&s.shared);
    cz_name_map_clear(&s.buffers);
    cz_name_map_clear(&s.items);
    return status;
}
