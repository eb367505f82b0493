/* Which nodes the backward pass visits, and which values it reads. Frozen tensors shorten it. */
#ifndef CZ_TRAIN_MODEL_BACKWARD_PLAN_H
#define CZ_TRAIN_MODEL_BACKWARD_PLAN_H

#include "train/model/graph.h"
#include "train/model/model.h"

static inline bool cz_trains(const cz_model *model, const cz_graph_node *node, cz_param_role role)
{
    const size_t tensor = node->tensors[role];
    return tensor != CZ_NO_TENSOR && !model->tensors->items[tensor].frozen;
}

/* The backward of one unit, as the frozen tensors shape it. */
typedef struct cz_backward_plan {
    bool runs;       /* At all. */
    bool recomputes; /* All nodes but the last, whose output is not needed. */
    bool needs_weights;
    bool visits[CZ_MAX_NODES];
    bool has_grad[CZ_MAX_VALUES]; /* The value depends on a tensor that trains. */
    bool reads[CZ_MAX_VALUES];
} cz_backward_plan;

/* Whether the node is a gate that takes the adapters of the layers around it: see cz_gate_op. */
bool cz_takes_adapters(const cz_model *model, const cz_graph_node *node);

cz_backward_plan cz_plan_backward(const cz_model *model, size_t unit);
/* The same, for a caller that knows whether any unit below has a backward. */
cz_backward_plan cz_plan_unit_backward(const cz_model *model, size_t unit, bool input_has_grad);

#endif
