#include "ckpt/formats/deepspeed/pickled.h"

#include <string.h>

#include "core/dtype.h"
#include "core/memory.h"

#define MAX_COUNT 0x1p53

const cz_value *cz_ds_get(const cz_value *value, const char *const *keys)
{
    for (; *keys; keys++)
        value = cz_value_get(value, *keys);
    return value;
}

size_t cz_ds_size_or(const cz_value *value, size_t fallback)
{
    size_t size = 0;
    if (cz_value_type_of(value) == CZ_VALUE_OBJECT)
        value = cz_value_item(cz_value_arguments(value), 0);
    return cz_value_size(value, &size) ? size : fallback;
}

bool cz_ds_has_key(const cz_value *dict, const char *key)
{
    for (size_t i = 0; i < cz_value_count(dict); i++) {
        const char *text = cz_value_text(cz_value_key(dict, i));
        if (text && strcmp(text, key) == 0)
            return true;
    }
    return false;
}

const cz_value *cz_ds_zero_setting(const cz_value *root, const char *key)
{
    return CZ_DS_GET(root, "ds_config", "zero_optimization", key);
}

const cz_value *cz_ds_masters(const cz_value *wrapper)
{
    const cz_value *masters = cz_value_get(wrapper, "single_partition_of_fp32_groups");
    return masters ? masters : cz_value_get(wrapper, "fp32_flat_groups");
}

size_t cz_ds_partition_count(const cz_value *wrapper)
{
    const cz_value *count = cz_value_get(wrapper, "partition_count");
    if (cz_value_type_of(count) == CZ_VALUE_LIST)
        count = cz_value_item(count, 0);
    return cz_ds_size_or(count, 0);
}

const cz_value *cz_ds_loss_scaler(const cz_value *wrapper)
{
    const cz_value *scaler = cz_value_get(wrapper, "loss_scaler");
    return scaler ? scaler : wrapper;
}

void cz_ds_read_loss_scale(const cz_value *wrapper, cz_run_state *run)
{
    const cz_value *scaler = cz_ds_loss_scaler(wrapper);
    double scale = 0;
    double now = 0;
    double last_overflow = 0;
    cz_value_number(cz_value_get(scaler, "cur_scale"), &scale);
    run->loss_scale = scale > 0 ? scale : 1;
    run->hysteresis = cz_ds_size_or(cz_value_get(scaler, "cur_hysteresis"), 1);
    if (cz_value_number(cz_value_get(scaler, "cur_iter"), &now) &&
        cz_value_number(cz_value_get(scaler, "last_overflow_iter"), &last_overflow)) {
        const double n_clean = now - last_overflow - 1;
        run->n_clean_steps = n_clean > 0 && n_clean < MAX_COUNT ? (uint64_t)n_clean : 0;
    }
}

/* With elastic_checkpoint, and always before release 0.5, there is just a state for each group. */
static cz_status list_elastic(const cz_value *wrapper, const cz_value *states, cz_ds_slot **out,
                              size_t *count, cz_error *err)
{
    CZ_TRY(CZ_NEW(*out, cz_value_count(states), err));
    *count = cz_value_count(states);
    const cz_value *step = cz_value_get(wrapper, "base_optimizer_state_step");
    for (size_t i = 0; i < *count; i++)
        (*out)[i] =
            (cz_ds_slot){.state = cz_value_item(states, i), .group_index = i, .outer_step = step};
    return CZ_OK;
}

typedef struct keyed_state {
    size_t key;
    const cz_value *state;
} keyed_state;

static int compare_keys(const void *a, const void *b)
{
    const size_t left = ((const keyed_state *)a)->key;
    const size_t right = ((const keyed_state *)b)->key;
    return (left > right) - (left < right);
}

static void fill_slots(const cz_value *groups, const keyed_state *states, size_t n_states,
                       cz_ds_slot *slots)
{
    for (size_t i = 0; i < cz_value_count(groups); i++) {
        const cz_value *group = cz_value_item(groups, i);
        const cz_value *params = cz_value_get(group, "params");
        cz_ds_slot slot = {
            .group = group,
            .group_index = i,
            .outer_step = cz_value_get(group, "step"),
            .awaits_first_step =
                n_states == 0 && cz_value_get(group, "betas") && cz_value_get(group, "eps"),
        };
        for (size_t j = 0; j < cz_value_count(params); j++) {
            const keyed_state wanted = {cz_ds_size_or(cz_value_item(params, j), SIZE_MAX), NULL};
            const keyed_state *found =
                bsearch(&wanted, states, n_states, sizeof *states, compare_keys);
            slot.state = found ? found->state : NULL;
            *slots++ = slot;
        }
    }
}

static cz_status list_regular(const cz_value *optimizer, cz_ds_slot **out, size_t *count,
                              cz_error *err)
{
    const cz_value *groups = cz_value_get(optimizer, "param_groups");
    size_t n_slots = 0;
    for (size_t i = 0; i < cz_value_count(groups); i++)
        n_slots += cz_value_count(cz_value_get(cz_value_item(groups, i), "params"));
    if (n_slots > CZ_DS_MAX_TENSORS)
        return CZ_OK;

    const cz_value *dict = cz_value_get(optimizer, "state");
    const size_t n_states = cz_value_count(dict);
    keyed_state *states = NULL;
    CZ_TRY(CZ_NEW(states, n_states, err));
    for (size_t i = 0; i < n_states; i++)
        states[i] =
            (keyed_state){cz_ds_size_or(cz_value_key(dict, i), SIZE_MAX), cz_value_item(dict, i)};
    qsort(states, n_states, sizeof *states, compare_keys);

    const cz_status status = CZ_NEW(*out, n_slots, err);
    if (status == CZ_OK) {
        fill_slots(groups, states, n_states, *out);
        *count = n_slots;
    }
    free(states);
    return status;
}

cz_status cz_ds_list_slots(const cz_value *wrapper, cz_ds_slot **out, size_t *count, cz_error *err)
{
    *out = NULL;
    *count = 0;
    const cz_value *inner = cz_value_get(wrapper, "base_optimizer_state");
    if (cz_value_type_of(inner) == CZ_VALUE_LIST)
        return list_elastic(wrapper, inner, out, count, err);
    if (!inner)
        inner = cz_value_get(wrapper, "optimizer_state_dict");
    return list_regular(inner ? inner : wrapper, out, count, err);
}

const cz_value *cz_ds_moment(const cz_ds_slot *slot, cz_role role)
{
    const cz_value *first = cz_value_get(slot->state, "exp_avg");
    const cz_value *second = cz_value_get(slot->state, "exp_avg_sq");
    if (cz_value_type_of(first) != CZ_VALUE_TENSOR || cz_value_type_of(second) != CZ_VALUE_TENSOR)
        return NULL;
    return role == CZ_ROLE_EXP_AVG ? first : second;
}

/* Leaves `out` as it is unless the tensor is one number of a type that counts are kept in. */
static cz_status read_scalar(cz_torch_file *file, const cz_value *value, double *out, cz_error *err)
{
    cz_torch_tensor tensor;
    if (cz_torch_describe(file, value, "step", &tensor, NULL) != CZ_OK ||
        cz_shape_numel(&tensor.shape) != 1)
        return CZ_OK;
    union {
        int32_t int32;
        int64_t int64;
    } stored;
    CZ_TRY(cz_torch_read(file, &tensor, 0, 1, &stored, err));
    if (cz_dtype_is_float(tensor.dtype))
        cz_convert(out, CZ_FP64, &stored, tensor.dtype, 1);
    else if (tensor.dtype == CZ_INT32)
        *out = stored.int32;
    else if (tensor.dtype == CZ_INT64)
        *out = (double)stored.int64;
    return CZ_OK;
}

cz_status cz_ds_count_updates(cz_torch_file *file, const cz_ds_slot *slot, uint64_t *out,
                              cz_error *err)
{
    const cz_value *step = cz_value_get(slot->state, "step");
    if (!step)
        step = slot->outer_step;
    double count = slot->awaits_first_step ? 0 : -1;
    if (cz_value_type_of(step) == CZ_VALUE_TENSOR)
        CZ_TRY(read_scalar(file, step, &count, err));
    else if (step)
        cz_value_number(step, &count);
    *out = count >= 0 && count < MAX_COUNT ? (uint64_t)count : CZ_DS_UNKNOWN;
    return CZ_OK;
}
