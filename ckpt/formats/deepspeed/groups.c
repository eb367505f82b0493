#include "ckpt/formats/deepspeed/groups.h"

#include "ckpt/formats/deepspeed/module.h"
#include "core/dtype.h"
#include "core/memory.h"
#include "core/numbers.h"

static cz_status add_tensors(cz_ds_layout *layout, const cz_value *shapes, cz_error *err)
{
    for (size_t i = 0; i < cz_value_count(shapes); i++) {
        const char *name = cz_value_text(cz_value_key(shapes, i));
        cz_shape shape;
        if (!name || !cz_value_shape(cz_value_item(shapes, i), &shape) ||
            cz_name_map_get(&layout->by_name, name, NULL))
            return cz_fail(err, CZ_ERR_FORMAT,
                           "entry %zu of param_shapes is not a new name with a shape of at most "
                           "%d dimensions" CZ_RESTORE_HINT,
                           layout->n_tensors, CZ_MAX_DIMS);
        cz_ds_tensor *tensor = NULL;
        CZ_TRY(cz_ds_add_tensor(layout, name, &shape, &tensor, err));
        tensor->home = CZ_DS_IN_GROUP;
        tensor->kind = CZ_KIND_TRAINABLE;
    }
    return CZ_OK;
}

static size_t room_for(const cz_ds_layout *layout, const cz_ds_tensor *tensor)
{
    return layout->cuts_tensors ? cz_divide_up(tensor->numel, layout->n_ranks) : tensor->numel;
}

static size_t flat_numel(const cz_torch_file *optimizer, const cz_value *wrapper, size_t group)
{
    cz_ds_flat flat = {0};
    cz_ds_describe_flat(optimizer, cz_value_item(cz_ds_masters(wrapper), group), &flat);
    return flat.numel;
}

/* Stages 1 and 2 pad a group to twice the ranks, or in the first releases to the ranks. */
static size_t partition_of(const cz_ds_layout *layout, size_t index, const cz_torch_file *optimizer,
                           const cz_value *wrapper)
{
    const size_t numel = layout->groups[index].numel;
    const size_t least = cz_divide_up(numel, layout->n_ranks);
    if (layout->cuts_tensors)
        return numel;
    if (!cz_value_get(wrapper, "group_paddings") && flat_numel(optimizer, wrapper, index) == least)
        return least;
    return cz_round_up(least, 2);
}

static cz_status place_tensors(cz_ds_layout *layout, size_t index, const cz_value *paddings,
                               cz_error *err)
{
    cz_ds_group *group = &layout->groups[index];
    for (size_t i = group->first; i < group->end; i++) {
        cz_ds_tensor *tensor = &layout->tensors[i];
        const size_t padding = cz_ds_size_or(cz_value_item(paddings, i - group->first), 0);
        tensor->part = index;
        tensor->offset = group->numel;
        group->numel += room_for(layout, tensor) + cz_min(padding, CZ_MAX_NUMEL);
        if (group->numel > CZ_MAX_NUMEL)
            return cz_fail(err, CZ_ERR_FORMAT,
                           "group %zu has more than 2^48 elements" CZ_RESTORE_HINT, index);
    }
    return CZ_OK;
}

static cz_status add_listed(cz_ds_layout *layout, const cz_value *shapes, cz_error *err)
{
    CZ_TRY(CZ_NEW(layout->groups, cz_value_count(shapes), err));
    for (size_t i = 0; i < cz_value_count(shapes); i++) {
        const size_t first = layout->n_tensors;
        CZ_TRY(add_tensors(layout, cz_value_item(shapes, i), err));
        layout->groups[layout->n_groups++] = (cz_ds_group){first, layout->n_tensors, 0, 0};
    }
    return CZ_OK;
}

/* In stage 3, a group ends where its flat is full. */
static size_t end_by_size(const cz_ds_layout *layout, size_t first, size_t numel)
{
    size_t end = first;
    for (size_t taken = 0; end < layout->n_tensors && taken < numel; end++)
        taken += room_for(layout, &layout->tensors[end]);
    return end;
}

/* In stages 1 and 2 padding blurs the sizes, but the weights of a group share one storage. */
static size_t end_by_storage(const cz_ds_layout *layout, size_t first)
{
    size_t end = first;
    while (end < layout->n_tensors &&
           (layout->tensors[end].numel == 0 ||
            layout->tensors[end].rounded.storage == layout->tensors[first].rounded.storage))
        end++;
    return end;
}

/* Before release 0.5, one dict runs through all the groups. */
static cz_status add_unbroken(cz_ds_layout *layout, const cz_value *shapes,
                              const cz_torch_file *model, const cz_torch_file *optimizer,
                              const cz_value *wrapper, cz_error *err)
{
    const size_t n_groups = cz_value_count(cz_ds_masters(wrapper));
    CZ_TRY(add_tensors(layout, shapes, err));
    CZ_TRY(CZ_NEW(layout->groups, n_groups, err));
    cz_ds_find_rounded(layout, model);
    for (size_t i = 0, first = 0; i < n_groups; i++) {
        size_t end = layout->n_tensors;
        if (i + 1 < n_groups && layout->cuts_tensors)
            end = end_by_size(layout, first, flat_numel(optimizer, wrapper, i));
        else if (i + 1 < n_groups)
            end = end_by_storage(layout, first);
        layout->groups[layout->n_groups++] = (cz_ds_group){first, end, 0, 0};
        first = end;
    }
    return CZ_OK;
}

/* Up to release 0.4.0, param_shapes follows the model and not the optimizer, which is the same
 * order only if there is one group. */
static bool is_in_model_order(const cz_value *root)
{
    const cz_value *wrapper = cz_value_get(root, "optimizer_state_dict");
    const cz_value *groups = CZ_DS_GET(wrapper, "optimizer_state_dict", "param_groups");
    return !cz_value_get(root, "ds_version") &&
           cz_value_count(groups ? groups : cz_ds_masters(wrapper)) > 1;
}

cz_status cz_ds_add_groups(cz_ds_layout *layout, const cz_torch_file *model,
                           const cz_torch_file *optimizer, cz_error *err)
{
    const cz_value *root = optimizer ? cz_torch_root(optimizer) : NULL;
    const cz_value *wrapper = cz_value_get(root, "optimizer_state_dict");
    const cz_value *shapes = cz_value_get(cz_torch_root(model), "param_shapes");
    if (cz_value_count(shapes) == 0 && cz_ds_masters(wrapper) && !is_in_model_order(root))
        shapes = cz_value_get(root, "param_shapes");

    if (cz_value_type_of(shapes) == CZ_VALUE_LIST) {
        CZ_TRY(add_listed(layout, shapes, err));
        cz_ds_find_rounded(layout, model);
    } else if (cz_value_count(shapes) > 0 && cz_value_count(cz_ds_masters(wrapper)) > 0) {
        CZ_TRY(add_unbroken(layout, shapes, model, optimizer, wrapper, err));
    }

    const cz_value *paddings = cz_value_get(wrapper, "param_alignment_paddings");
    for (size_t i = 0; i < layout->n_groups; i++) {
        CZ_TRY(place_tensors(layout, i, cz_value_item(paddings, i), err));
        layout->groups[i].partition_numel = partition_of(layout, i, optimizer, wrapper);
    }
    return CZ_OK;
}
