#include "zero/plan/params.h"

#include <math.h>
#include <string.h>

#include "core/comm/comm.h"
#include "core/dtype.h"
#include "core/memory.h"
#include "core/numbers.h"
#include "core/text.h"

cz_status cz_params_create(cz_params **out, cz_error *err)
{
    return CZ_NEW(*out, 1, err);
}

void cz_params_destroy(cz_params *params)
{
    if (!params)
        return;
    cz_name_map_clear(&params->by_name);
    for (size_t i = 0; i < params->n_tensors; i++)
        cz_names_clear(&params->tensors[i].names);
    free(params->placements);
    free(params->groups);
    free(params->tensors);
    free(params);
}

static bool is_factor(double value)
{
    return isfinite(value) && value >= 0;
}

cz_status cz_params_add_group(cz_params *params, const cz_group *group, cz_error *err)
{
    cz_group own = CZ_GROUP_INIT;
    CZ_TRY(cz_sized_read(&own, group, "cz_group", err));
    if (!is_factor(own.rate_factor) || !is_factor(own.decay_factor))
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "group %zu has the rate factor %g and the decay factor %g; make both "
                       "finite and not negative",
                       params->n_groups, own.rate_factor, own.decay_factor);
    CZ_TRY(CZ_RESERVE(params->groups, params->group_capacity, params->n_groups + 1, err));
    params->groups[params->n_groups++] = own;
    return CZ_OK;
}

/* A failure leaves the tensor without the name. */
static cz_status add_name(cz_params *params, size_t index, const char *name, cz_error *err)
{
    if (!name || name[0] == '\0' || strcmp(name, "__metadata__") == 0)
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "tensor %zu needs a name other than \"\" and \"__metadata__\"", index);
    if (cz_name_map_get(&params->by_name, name, NULL))
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "\"%s\" is declared twice; declare a shared tensor once, and give it its "
                       "other names with cz_params_tie()",
                       name);
    cz_names *names = &params->tensors[index].names;
    CZ_TRY(cz_names_add(names, name, err));
    const cz_status status =
        cz_name_map_put(&params->by_name, names->names[names->count - 1], index, err);
    if (status != CZ_OK)
        free(names->names[--names->count]);
    return status;
}

static cz_status check_param(const cz_params *params, const cz_param *param, cz_error *err)
{
    const char *name = param->name ? param->name : "";
    if (!cz_shape_is_valid(&param->shape) ||
        cz_shape_numel(&param->shape) > CZ_MAX_NUMEL - params->numel)
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "\"%s\" has more than %d dimensions, or takes the model past 2^48 elements; "
                       "check its shape",
                       name, CZ_MAX_DIMS);
    if (param->group >= params->n_groups)
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "\"%s\" is in group %zu, but there are %zu groups; add its group first",
                       name, param->group, params->n_groups);
    if (param->unit >= CZ_MAX_UNITS)
        return cz_fail(err, CZ_ERR_ARGUMENT, "\"%s\" is in unit %zu; number units from 0 to %zu",
                       name, param->unit, CZ_MAX_UNITS - 1);
    return CZ_OK;
}

cz_status cz_params_add(cz_params *params, const cz_param *param, cz_error *err)
{
    cz_param own = CZ_PARAM_INIT;
    CZ_TRY(cz_sized_read(&own, param, "cz_param", err));
    CZ_TRY(check_param(params, &own, err));
    CZ_TRY(CZ_RESERVE(params->tensors, params->tensor_capacity, params->n_tensors + 1, err));

    cz_tensor *tensor = &params->tensors[params->n_tensors];
    *tensor = (cz_tensor){
        .shape = own.shape,
        .numel = cz_shape_numel(&own.shape),
        .group = own.group,
        .unit = own.unit,
        .frozen = own.frozen,
    };
    const cz_status status = add_name(params, params->n_tensors, own.name, err);
    if (status != CZ_OK) {
        cz_names_clear(&tensor->names);
        return status;
    }
    params->n_tensors++;
    params->n_units = cz_max(params->n_units, own.unit + 1);
    params->numel += tensor->numel;
    return CZ_OK;
}

cz_status cz_params_tie(cz_params *params, size_t tensor, const char *name, cz_error *err)
{
    if (tensor >= params->n_tensors)
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "cannot tie a name to tensor %zu, since there are %zu; add the tensor first",
                       tensor, params->n_tensors);
    return add_name(params, tensor, name, err);
}

static cz_status add_stages(cz_params *params, size_t unit, cz_stage_set stages, cz_error *err)
{
    CZ_TRY(CZ_RESERVE(params->placements, params->placement_capacity, unit + 1, err));
    while (params->n_placements <= unit)
        params->placements[params->n_placements++] = 0;
    params->placements[unit] |= stages;
    return CZ_OK;
}

cz_status cz_params_place(cz_params *params, size_t unit, size_t stage, cz_error *err)
{
    if (unit >= params->n_units || stage >= CZ_MAX_PIPELINE_STAGES)
        return cz_fail(
            err, CZ_ERR_ARGUMENT,
            "cannot put unit %zu on pipeline stage %zu; there are %zu units so far, and at most "
            "%zu stages",
            unit, stage, params->n_units, CZ_MAX_PIPELINE_STAGES);
    return add_stages(params, unit, (cz_stage_set)1 << stage, err);
}

bool cz_params_are_staged(const cz_params *params)
{
    for (size_t unit = 0; unit < params->n_placements; unit++) {
        if (params->placements[unit] > 1)
            return true;
    }
    return false;
}

cz_status cz_params_freeze(cz_params *params, const char *name, bool frozen, cz_error *err)
{
    size_t index = 0;
    if (name && cz_name_map_get(&params->by_name, name, &index)) {
        params->tensors[index].frozen = frozen;
        return CZ_OK;
    }
    cz_nearest nearest = {.word = name ? name : ""};
    for (size_t i = 0; i < params->n_tensors; i++)
        cz_nearest_offer(&nearest, cz_tensor_name(&params->tensors[i]));
    if (nearest.best)
        return cz_fail(err, CZ_ERR_ARGUMENT, "there is no tensor \"%s\"; did you mean \"%s\"?",
                       nearest.word, nearest.best);
    return cz_fail(err, CZ_ERR_ARGUMENT, "there is no tensor \"%s\"; give a declared name",
                   nearest.word);
}

bool cz_params_get(const cz_params *params, size_t tensor, cz_param *out)
{
    if (tensor >= params->n_tensors)
        return false;
    const cz_tensor *t = &params->tensors[tensor];
    const cz_param own = {sizeof own, cz_tensor_name(t), t->shape, t->group, t->unit, t->frozen};
    cz_sized_write(out, &own);
    return true;
}

static cz_status add_all(cz_params *copy, const cz_params *params, cz_error *err)
{
    for (size_t i = 0; i < params->n_groups; i++)
        CZ_TRY(cz_params_add_group(copy, &params->groups[i], err));
    for (size_t i = 0; i < params->n_tensors; i++) {
        const cz_tensor *tensor = &params->tensors[i];
        cz_param param = CZ_PARAM_INIT;
        cz_params_get(params, i, &param);
        CZ_TRY(cz_params_add(copy, &param, err));
        for (size_t tie = 1; tie < tensor->names.count; tie++)
            CZ_TRY(cz_params_tie(copy, i, tensor->names.names[tie], err));
    }
    for (size_t unit = 0; unit < params->n_placements; unit++)
        CZ_TRY(add_stages(copy, unit, params->placements[unit], err));
    return CZ_OK;
}

cz_status cz_params_copy(const cz_params *params, cz_params **out, cz_error *err)
{
    CZ_TRY(cz_params_create(out, err));
    const cz_status status = add_all(*out, params, err);
    if (status != CZ_OK) {
        cz_params_destroy(*out);
        *out = NULL;
    }
    return status;
}

uint64_t cz_params_hash(const cz_params *params)
{
    uint64_t hash = 0;
    for (size_t i = 0; i < params->n_groups; i++) {
        hash = cz_hash_bytes(hash, &params->groups[i].rate_factor, sizeof(double));
        hash = cz_hash_bytes(hash, &params->groups[i].decay_factor, sizeof(double));
    }
    for (size_t i = 0; i < params->n_tensors; i++) {
        const cz_tensor *tensor = &params->tensors[i];
        hash = cz_mix(cz_mix(cz_mix(hash, tensor->group), tensor->unit), tensor->frozen);
        hash = cz_mix(hash, cz_unit_stages(params, tensor->unit));
        hash = cz_hash_bytes(hash, tensor->shape.dims, tensor->shape.n_dims * sizeof(size_t));
        for (size_t name = 0; name < tensor->names.count; name++)
            hash =
                cz_hash_bytes(hash, tensor->names.names[name], strlen(tensor->names.names[name]));
    }
    return hash;
}
