/* What the declarations hold. */
#ifndef CZ_ZERO_PLAN_PARAMS_H
#define CZ_ZERO_PLAN_PARAMS_H

#include <czero/params.h>

#include "core/folders.h"
#include "core/name_map.h"

#define CZ_MAX_UNITS ((size_t)1 << 20)

typedef uint64_t cz_stage_set; /* A bit for each pipeline stage. */

static inline bool cz_stages_have(cz_stage_set stages, size_t stage)
{
    return stages >> stage & 1;
}

static inline size_t cz_lowest_stage(cz_stage_set stages)
{
    return (size_t)__builtin_ctzll(stages);
}

typedef struct cz_tensor {
    cz_names names; /* The declared one, then its ties. */
    cz_shape shape;
    size_t numel;
    size_t group;
    size_t unit;
    bool frozen;
} cz_tensor;

struct cz_params {
    cz_tensor *tensors;
    size_t n_tensors;
    size_t tensor_capacity;
    cz_group *groups;
    size_t n_groups;
    size_t group_capacity;
    size_t n_units; /* One more than the highest declared. */
    size_t numel;
    cz_stage_set *placements; /* By unit, as far as any was placed. */
    size_t n_placements;
    size_t placement_capacity;
    cz_name_map by_name; /* Tensors, by any of their names. */
};

static inline const char *cz_tensor_name(const cz_tensor *tensor)
{
    return tensor->names.names[0];
}

/* Whether some unit is on a pipeline stage after the first. */
bool cz_params_are_staged(const cz_params *params);

/* Never empty. */
static inline cz_stage_set cz_unit_stages(const cz_params *params, size_t unit)
{
    return unit < params->n_placements && params->placements[unit] ? params->placements[unit] : 1;
}

cz_status cz_params_copy(const cz_params *params, cz_params **out, cz_error *err);

/* Equal for equal declarations. */
uint64_t cz_params_hash(const cz_params *params);

#endif
