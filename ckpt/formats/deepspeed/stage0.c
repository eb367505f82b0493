/* Tensors and the optimizer's slots are paired by a key: a shape, and where there are masters the
 * values that they round to. Within a group, equal keys are taken to be in the model's order. */
#include "ckpt/formats/deepspeed/stage0.h"

#include "core/dtype.h"
#include "core/memory.h"
#include "core/numbers.h"

#define NO_SLOT SIZE_MAX

typedef enum style {
    NO_MASTERS,   /* PyTorch's optimizer as it is. */
    EACH_MASTER,  /* FP16_UnfusedOptimizer. */
    FLAT_MASTERS, /* FP16_Optimizer: a slot is a group, whose weights share one storage. */
} style;

typedef struct keyed_item {
    uint64_t key;
    bool is_slot;
    size_t index;
} keyed_item;

typedef struct matching {
    cz_ds_layout *layout;
    cz_torch_file *file;
    style style;
    cz_ds_slot *slots;
    const cz_value **masters; /* For each slot. */
    size_t n_slots;
    cz_ds_flat *storages; /* What the parameters cover of each. */
    size_t *storage_slots;
    size_t n_storages;
    keyed_item *candidates;
    size_t n_candidates;
    bool is_complete; /* Every slot has found its tensors. */
} matching;

static bool is_parameter(const cz_ds_tensor *tensor)
{
    return tensor->home == CZ_DS_IN_MODEL && tensor->kind != CZ_KIND_BUFFER &&
           cz_dtype_is_float(tensor->dtypes[CZ_ROLE_WEIGHT]);
}

static bool describe(const matching *m, const cz_value *value, cz_torch_tensor *out)
{
    return cz_value_type_of(value) == CZ_VALUE_TENSOR &&
           cz_torch_describe(m->file, value, "", out, NULL) == CZ_OK &&
           cz_dtype_is_float(out->dtype);
}

static cz_status list_masters(matching *m, const cz_value *wrapper, cz_error *err)
{
    const cz_value *flats = cz_value_get(wrapper, "fp32_groups_flat");
    const cz_value *groups = cz_value_get(wrapper, "fp32_groups");
    m->style = flats ? FLAT_MASTERS : groups ? EACH_MASTER : NO_MASTERS;
    CZ_TRY(CZ_NEW(m->masters, m->n_slots, err));
    for (size_t i = 0, in_group = 0; i < m->n_slots; i++, in_group++) {
        const size_t group = m->slots[i].group_index;
        if (i > 0 && group != m->slots[i - 1].group_index)
            in_group = 0;
        m->masters[i] = flats ? cz_value_item(flats, group)
                              : cz_value_item(cz_value_item(groups, group), in_group);
    }
    return CZ_OK;
}

static cz_status survey_storages(matching *m, cz_error *err)
{
    cz_ds_layout *layout = m->layout;
    for (size_t i = 0; i < layout->n_tensors; i++) {
        if (is_parameter(&layout->tensors[i]))
            m->n_storages = cz_max(m->n_storages, layout->tensors[i].views[0]->storage + 1);
    }
    CZ_TRY(CZ_NEW(m->storages, m->n_storages, err));
    CZ_TRY(CZ_NEW(m->storage_slots, m->n_storages, err));
    for (size_t i = 0; i < m->n_storages; i++)
        m->storage_slots[i] = NO_SLOT;
    for (size_t i = 0; i < layout->n_tensors; i++) {
        cz_ds_flat flat;
        if (!is_parameter(&layout->tensors[i]) ||
            !cz_ds_flatten(layout->tensors[i].views[0], &flat))
            continue;
        if (cz_dtype_nbytes(flat.dtype) < cz_dtype_nbytes(layout->weight_dtype))
            layout->weight_dtype = flat.dtype;
        cz_ds_flat *storage = &m->storages[flat.storage];
        if (flat.numel > 0 && flat.offset + flat.numel > storage->numel)
            *storage = (cz_ds_flat){flat.dtype, flat.storage, 0, flat.offset + flat.numel};
    }
    return CZ_OK;
}

static cz_status add_candidate(matching *m, const cz_torch_tensor *view, bool is_slot, size_t index,
                               cz_error *err)
{
    uint64_t key = 0;
    if (cz_shape_numel(&view->shape) == 0)
        return CZ_OK;
    if (m->style != NO_MASTERS)
        CZ_TRY(cz_ds_hash_sample(m->file, view, m->layout->weight_dtype, &key, err));
    key = cz_hash_bytes(key, view->shape.dims, view->shape.n_dims * sizeof *view->shape.dims);
    m->candidates[m->n_candidates++] = (keyed_item){key, is_slot, index};
    return CZ_OK;
}

static cz_status list_candidates(matching *m, cz_error *err)
{
    const cz_ds_layout *layout = m->layout;
    CZ_TRY(CZ_NEW(m->candidates, layout->n_tensors + m->n_slots, err));
    for (size_t i = 0; m->style == FLAT_MASTERS && i < m->n_storages; i++) {
        const cz_torch_tensor view = cz_ds_slice(&m->storages[i], 0, m->storages[i].numel);
        CZ_TRY(add_candidate(m, &view, false, i, err));
    }
    for (size_t i = 0; m->style != FLAT_MASTERS && i < layout->n_tensors; i++) {
        if (is_parameter(&layout->tensors[i]))
            CZ_TRY(add_candidate(m, layout->tensors[i].views[0], false, i, err));
    }
    for (size_t i = 0; i < m->n_slots; i++) {
        const cz_value *value =
            m->style == NO_MASTERS ? cz_ds_moment(&m->slots[i], CZ_ROLE_EXP_AVG) : m->masters[i];
        cz_torch_tensor view;
        if (describe(m, value, &view))
            CZ_TRY(add_candidate(m, &view, true, i, err));
        else
            m->is_complete = false;
    }
    return CZ_OK;
}

/* The part of one of a slot's tensors that belongs to the weight `own`. */
static bool describe_part(const matching *m, const cz_value *value, const cz_torch_tensor *own,
                          cz_torch_tensor *out)
{
    const size_t numel = cz_shape_numel(&own->shape);
    cz_ds_flat flat;
    if (!describe(m, value, out))
        return false;
    if (m->style != FLAT_MASTERS)
        return cz_shape_equal(&out->shape, &own->shape);
    if (!cz_ds_flatten(out, &flat) || own->offset + numel > flat.numel)
        return false;
    *out = cz_ds_slice(&flat, own->offset, numel);
    return true;
}

static cz_status assign(matching *m, cz_ds_tensor *tensor, size_t index, cz_error *err)
{
    const cz_ds_slot *slot = &m->slots[index];
    const cz_torch_tensor own = *tensor->views[CZ_ROLE_WEIGHT];
    cz_torch_tensor views[CZ_N_ROLES];
    tensor->kind = CZ_KIND_TRAINABLE;
    if (describe_part(m, m->masters[index], &own, &views[CZ_ROLE_WEIGHT])) {
        CZ_TRY(cz_ds_set_view(tensor, CZ_ROLE_WEIGHT, &views[CZ_ROLE_WEIGHT], err));
        tensor->origin = cz_ds_master_origin(tensor->dtypes[CZ_ROLE_WEIGHT]);
    }

    uint64_t n_updates = 0;
    CZ_TRY(cz_ds_count_updates(m->file, slot, &n_updates, err));
    if (slot->awaits_first_step)
        tensor->moments = CZ_DS_ZERO_MOMENTS;
    for (cz_role role = CZ_ROLE_EXP_AVG; role < CZ_N_ROLES; role++) {
        if (n_updates == CZ_DS_UNKNOWN ||
            !describe_part(m, cz_ds_moment(slot, role), &own, &views[role]))
            return CZ_OK;
        CZ_TRY(cz_ds_set_view(tensor, role, &views[role], err));
    }
    tensor->moments = CZ_DS_STORED_MOMENTS;
    tensor->n_updates = n_updates;
    return CZ_OK;
}

static int compare_candidates(const void *a, const void *b)
{
    const keyed_item *left = a;
    const keyed_item *right = b;
    if (left->key != right->key)
        return left->key < right->key ? -1 : 1;
    if (left->is_slot != right->is_slot)
        return left->is_slot ? 1 : -1;
    return (left->index > right->index) - (left->index < right->index);
}

/* Takes all the candidates of one key: the tensors first, and then the slots. */
static cz_status pair_up(matching *m, const keyed_item *run, size_t count, cz_error *err)
{
    size_t n_tensors = 0;
    while (n_tensors < count && !run[n_tensors].is_slot)
        n_tensors++;
    if (n_tensors == count)
        return CZ_OK;
    const keyed_item *slots = run + n_tensors;
    if (2 * n_tensors != count ||
        m->slots[slots[0].index].group_index != m->slots[run[count - 1].index].group_index) {
        m->is_complete = false;
        return CZ_OK;
    }
    for (size_t i = 0; i < n_tensors; i++) {
        if (m->style == FLAT_MASTERS)
            m->storage_slots[run[i].index] = slots[i].index;
        else
            CZ_TRY(assign(m, &m->layout->tensors[run[i].index], slots[i].index, err));
    }
    return CZ_OK;
}

static cz_status match_by_keys(matching *m, cz_error *err)
{
    CZ_TRY(list_candidates(m, err));
    qsort(m->candidates, m->n_candidates, sizeof *m->candidates, compare_candidates);
    for (size_t first = 0, end = 0; first < m->n_candidates; first = end) {
        while (end < m->n_candidates && m->candidates[end].key == m->candidates[first].key)
            end++;
        CZ_TRY(pair_up(m, m->candidates + first, end - first, err));
    }
    for (size_t i = 0; m->style == FLAT_MASTERS && i < m->layout->n_tensors; i++) {
        cz_ds_tensor *tensor = &m->layout->tensors[i];
        cz_ds_flat flat;
        if (is_parameter(tensor) && cz_ds_flatten(tensor->views[0], &flat) &&
            m->storage_slots[flat.storage] != NO_SLOT)
            CZ_TRY(assign(m, tensor, m->storage_slots[flat.storage], err));
    }
    return CZ_OK;
}

/* Whether the optimizer was given model.parameters(), in which case frozen ones have a slot too,
 * with no state to take a key from. */
static bool has_a_slot_for_each(const matching *m)
{
    size_t count = 0;
    for (size_t i = 0; i < m->layout->n_tensors; i++) {
        const cz_ds_tensor *tensor = &m->layout->tensors[i];
        if (!is_parameter(tensor))
            continue;
        if (count == m->n_slots || m->slots[count].group_index != 0)
            return false;
        const cz_value *moment = cz_ds_moment(&m->slots[count++], CZ_ROLE_EXP_AVG);
        cz_torch_tensor view;
        if (moment && !describe_part(m, moment, tensor->views[0], &view))
            return false;
    }
    return count == m->n_slots;
}

static cz_status match_in_order(matching *m, cz_error *err)
{
    bool has_state = false;
    for (size_t i = 0; i < m->n_slots; i++)
        has_state |= m->slots[i].state != NULL;
    for (size_t i = 0, slot = 0; i < m->layout->n_tensors; i++) {
        if (!is_parameter(&m->layout->tensors[i]))
            continue;
        if (m->slots[slot].state || !has_state)
            CZ_TRY(assign(m, &m->layout->tensors[i], slot, err));
        slot++;
    }
    return CZ_OK;
}

static cz_status match(matching *m, const cz_value *wrapper, cz_error *err)
{
    CZ_TRY(cz_ds_list_slots(wrapper, &m->slots, &m->n_slots, err));
    CZ_TRY(list_masters(m, wrapper, err));
    CZ_TRY(survey_storages(m, err));
    m->is_complete = m->n_slots > 0;
    if (m->style == NO_MASTERS && has_a_slot_for_each(m))
        CZ_TRY(match_in_order(m, err));
    else
        CZ_TRY(match_by_keys(m, err));

    /* Damage to a master must not pass for doubt about whose it is. */
    if (!m->is_complete && m->style != NO_MASTERS)
        return cz_torch_verify(m->file, &(cz_audit){0}, err);
    for (size_t i = 0; m->is_complete && i < m->layout->n_tensors; i++) {
        if (m->layout->tensors[i].kind == CZ_KIND_UNKNOWN)
            m->layout->tensors[i].kind = CZ_KIND_FROZEN;
    }
    return CZ_OK;
}

cz_status cz_ds_match_optimizer(cz_ds_layout *layout, cz_torch_file *model, cz_error *err)
{
    matching m = {.layout = layout, .file = model};
    const cz_status status = match(&m, cz_value_get(cz_torch_root(model), "optimizer"), err);
    free(m.candidates);
    free(m.storage_slots);
    free(m.storages);
    free(m.masters);
    free(m.slots);
    return status;
}
