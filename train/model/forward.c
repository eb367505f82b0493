#include <assert.h>

#include "train/model/graph_run.h"

cz_status cz_model_forward(const cz_model *model, size_t unit, cz_slot *slot, cz_error *err)
{
    const size_t head_unit = cz_head_unit(model->config);
    const size_t tied_unit = model->tensors->items[CZ_TOKEN_EMBEDDING].unit;
    /* The engine gives the tied unit a buffer of its own, so it stays acquired from its first use
     * to its last. */
    const bool is_tied = cz_head_is_tied(model->config);
    const bool has_embedding = model->n_earlier_units == 0;
    const size_t first_user = has_embedding ? 0 : head_unit;
    const size_t last_user = model->n_later_units == 0 ? head_unit : 0;
    assert(unit <= head_unit && cz_model_holds(model, unit));
    const bool has_next = unit + 1 < cz_end_unit(model);

    CZ_TRY(cz_engine_acquire(model->engine, unit, err));
    if (is_tied && unit == first_user)
        CZ_TRY(cz_engine_acquire(model->engine, tied_unit, err));
    if (has_next)
        CZ_TRY(cz_engine_prefetch(model->engine, unit + 1, err));
    if (has_next && is_tied && unit + 1 == first_user)
        CZ_TRY(cz_engine_prefetch(model->engine, tied_unit, err));
    CZ_TRY(cz_graph_forward(model, slot, unit, model->tensors->graphs[unit].n_nodes, err));
    if (is_tied && unit == last_user)
        CZ_TRY(cz_engine_release(model->engine, tied_unit, err));
    return cz_engine_release(model->engine, unit, err);
}
