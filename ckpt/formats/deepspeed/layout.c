#include "ckpt/formats/deepspeed/layout.h"

#include "core/dtype.h"
#include "core/memory.h"
#include "core/numbers.h"

#define NO_ENTRY SIZE_MAX

static void clear_names(cz_ds_layout *layout)
{
    free(layout->order);
    layout->order = NULL;
    cz_name_map_clear(&layout->by_name);
    cz_names_clear(&layout->names);
}

void cz_ds_layout_clear(cz_ds_layout *layout)
{
    for (size_t i = 0; i < layout->n_tensors; i++) {
        cz_ds_tensor *tensor = &layout->tensors[i];
        for (cz_role role = 0; tensor->home == CZ_DS_IN_MODEL && role < CZ_N_ROLES; role++)
            free(tensor->views[role]);
    }
    clear_names(layout);
    free(layout->groups);
    free(layout->tensors);
    *layout = (cz_ds_layout){0};
}

cz_status cz_ds_add_name(cz_ds_layout *layout, const char *name, size_t tensor, cz_error *err)
{
    if (layout->names.count == CZ_DS_MAX_TENSORS)
        return cz_fail(err, CZ_ERR_UNSUPPORTED, "it has more than the %zu tensors that czero reads",
                       CZ_DS_MAX_TENSORS);
    CZ_TRY(cz_names_add(&layout->names, name, err));
    return cz_name_map_put(&layout->by_name, layout->names.names[layout->names.count - 1], tensor,
                           err);
}

cz_status cz_ds_add_tensor(cz_ds_layout *layout, const char *name, const cz_shape *shape,
                           cz_ds_tensor **out, cz_error *err)
{
    CZ_TRY(CZ_RESERVE(layout->tensors, layout->capacity, layout->n_tensors + 1, err));
    CZ_TRY(cz_ds_add_name(layout, name, layout->n_tensors, err));
    *out = &layout->tensors[layout->n_tensors++];
    **out = (cz_ds_tensor){
        .name = layout->names.names[layout->names.count - 1],
        .shape = *shape,
        .numel = cz_shape_numel(shape),
        .entry = NO_ENTRY,
    };
    return CZ_OK;
}

cz_status cz_ds_set_view(cz_ds_tensor *tensor, cz_role role, const cz_torch_tensor *view,
                         cz_error *err)
{
    for (cz_role each = 0; tensor->home != CZ_DS_IN_MODEL && each < CZ_N_ROLES; each++)
        tensor->views[each] = NULL;
    tensor->home = CZ_DS_IN_MODEL;
    if (!tensor->views[role])
        CZ_TRY(CZ_NEW(tensor->views[role], 1, err));
    *tensor->views[role] = *view;
    tensor->dtypes[role] = view->dtype;
    return CZ_OK;
}

const char *cz_ds_master_origin(cz_dtype dtype)
{
    return dtype == CZ_FP32 ? "fp32 masters" : "masters";
}

cz_ds_piece cz_ds_piece_of(const cz_ds_layout *layout, const cz_ds_tensor *tensor, size_t rank)
{
    if (layout->cuts_tensors) {
        const size_t partition = cz_divide_up(tensor->numel, layout->n_ranks);
        const size_t begin = cz_min(rank * partition, tensor->numel);
        return (cz_ds_piece){begin, cz_min(partition, tensor->numel - begin), tensor->offset};
    }
    const size_t partition = layout->groups[tensor->part].partition_numel;
    const size_t begin = cz_max(tensor->offset, rank * partition);
    const size_t end = cz_min(tensor->offset + tensor->numel, (rank + 1) * partition);
    if (begin >= end)
        return (cz_ds_piece){0};
    return (cz_ds_piece){begin - tensor->offset, end - begin, begin - rank * partition};
}

size_t cz_ds_rank_of(const cz_ds_layout *layout, const cz_ds_tensor *tensor, size_t element)
{
    if (layout->cuts_tensors)
        return element / cz_divide_up(tensor->numel, layout->n_ranks);
    return (tensor->offset + element) / layout->groups[tensor->part].partition_numel;
}

/* The first tensor of the group that starts at `position` or later. */
static size_t first_from(const cz_ds_layout *layout, const cz_ds_group *group, size_t position)
{
    size_t low = group->first;
    size_t high = group->end;
    while (low < high) {
        const size_t middle = low + (high - low) / 2;
        if (layout->tensors[middle].offset < position)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

void cz_ds_tensors_of(const cz_ds_layout *layout, const cz_ds_group *group, size_t rank,
                      size_t *first, size_t *end)
{
    *first = group->first;
    *end = group->end;
    if (layout->cuts_tensors)
        return;
    *first = first_from(layout, group, rank * group->partition_numel);
    *first -= *first > group->first;
    *end = first_from(layout, group, (rank + 1) * group->partition_numel);
}

static cz_status add_entries(cz_ds_layout *layout, size_t index, const char *name, cz_table *table,
                             cz_error *err)
{
    cz_ds_tensor *tensor = &layout->tensors[index];
    cz_entry entry = CZ_ENTRY_INIT;
    entry.name = name;
    entry.kind = tensor->kind;
    entry.shape = tensor->shape;
    entry.key = index;
    entry.origin = tensor->origin;
    entry.n_updates = tensor->n_updates;
    if (tensor->entry == NO_ENTRY)
        tensor->entry = cz_table_n_entries(table);
    else
        entry.tied_to = cz_table_entry(table, tensor->entry)->name;

    const size_t n_roles = entry.tied_to || tensor->moments == CZ_DS_NO_MOMENTS ? 1 : CZ_N_ROLES;
    for (entry.role = 0; entry.role < n_roles; entry.role++) {
        entry.dtype = tensor->dtypes[entry.role];
        CZ_TRY(cz_table_add(table, &entry, err));
    }
    return CZ_OK;
}

cz_status cz_ds_fill_table(cz_ds_layout *layout, cz_ckpt *ckpt, cz_error *err)
{
    for (size_t i = 0; i < layout->n_ordered; i++) {
        const char *name = layout->order[i];
        size_t index = 0;
        cz_name_map_get(&layout->by_name, name, &index);
        if (ckpt->options.skip_moments)
            layout->tensors[index].moments = CZ_DS_NO_MOMENTS;
        if (layout->tensors[index].home == CZ_DS_NOWHERE) {
            CZ_TRY(cz_names_add(&ckpt->missing, name, err));
            CZ_TRY(cz_names_add(&ckpt->missing_firsts, layout->tensors[index].name, err));
        } else {
            CZ_TRY(add_entries(layout, index, name, ckpt->table, err));
        }
    }
    for (size_t i = 0; i < layout->n_tensors; i++) {
        cz_ds_tensor *tensor = &layout->tensors[i];
        const cz_entry *entry = cz_table_find(ckpt->table, tensor->name, CZ_ROLE_WEIGHT);
        tensor->name = entry ? entry->name : NULL;
    }
    clear_names(layout);
    return CZ_OK;
}
