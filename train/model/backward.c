#include <assert.h>

#include "train/model/graph_run.h"

bool cz_model_backward_acquires(const cz_model *model, size_t unit)
{
    return unit <= cz_head_unit(model->config) && cz_plan_backward(model, unit).needs_weights;
}

static cz_status reduce_if_trainable(const cz_model *model, size_t unit, cz_error *err)
{
    for (size_t i = 0; i < model->tensors->count; i++) {
        if (model->tensors->items[i].unit == unit && !model->tensors->items[i].frozen)
            return cz_engine_reduce(model->engine, unit, err);
    }
    return CZ_OK;
}

cz_status cz_model_backward(const cz_model *model, size_t unit, cz_slot *slot, cz_error *err)
{
    assert(slot->mode == CZ_MODEL_TRAIN && unit <= cz_head_unit(model->config));
    const cz_backward_plan *plan = &slot->layout.units[unit].backward;
    if (plan->needs_weights)
        CZ_TRY(cz_engine_acquire(model->engine, unit, err));
    if (unit > model->n_earlier_units && slot->layout.units[unit - 1].backward.needs_weights)
        CZ_TRY(cz_engine_prefetch(model->engine, unit - 1, err));
    if (plan->recomputes)
        CZ_TRY(cz_graph_forward(model, slot, unit, model->tensors->graphs[unit].n_nodes - 1, err));
    CZ_TRY(cz_graph_backward(model, slot, unit, err));
    if (plan->needs_weights)
        CZ_TRY(cz_engine_release(model->engine, unit, err));

    const size_t tied_unit = cz_head_unit(model->config) + 1;
    if (unit == model->n_earlier_units && cz_model_holds(model, tied_unit))
        CZ_TRY(reduce_if_trainable(model, tied_unit, err));
    return reduce_if_trainable(model, unit, err);
}
