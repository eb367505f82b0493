#include "zero/engine/checks.h"

#include "zero/engine/engine.h"

cz_status cz_check_unit(const cz_engine *engine, size_t unit, cz_error *err)
{
    if (unit >= engine->params->n_units)
        return cz_fail(err, CZ_ERR_ARGUMENT, "there is no unit %zu; the declared ones are 0 to %zu",
                       unit, engine->params->n_units - 1);
    if (!engine->plan.flats[cz_flat_index(unit, false)].is_held)
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "unit %zu is not on pipeline stage %zu; put it there with cz_params_place()",
                       unit, engine->plan.pipeline_stage);
    return CZ_OK;
}

cz_status cz_check_tensor(const cz_engine *engine, size_t tensor, cz_error *err)
{
    if (tensor < engine->params->n_tensors)
        return cz_check_unit(engine, engine->params->tensors[tensor].unit, err);
    return cz_fail(err, CZ_ERR_ARGUMENT, "there is no tensor %zu; the declared ones are 0 to %zu",
                   tensor, engine->params->n_tensors - 1);
}

cz_status cz_check_between_steps(const cz_engine *engine, const char *action, cz_error *err)
{
    for (size_t i = 0; i < engine->params->n_tensors; i++) {
        if (engine->step.used[i])
            return cz_fail(err, CZ_ERR_ARGUMENT,
                           "\"%s\" has a gradient, which would be lost; %s after the step",
                           cz_tensor_name(&engine->params->tensors[i]), action);
    }
    return CZ_OK;
}

cz_status cz_require_same(cz_engine *engine, uint64_t hash, const char *what, cz_error *err)
{
    size_t rank = 0;
    CZ_TRY(cz_comm_find_dissent(engine->comm, hash, &rank, err));
    if (rank != 0)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "rank %zu and rank 0 differ in their %s; give all ranks the same", rank,
                       what);
    return CZ_OK;
}
