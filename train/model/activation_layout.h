/* What the backward pass does, and so where a slot keeps each activation. One that a backward will
 * read gets room of its own; the others share room with their like in the other units. */
#ifndef CZ_TRAIN_MODEL_ACTIVATION_LAYOUT_H
#define CZ_TRAIN_MODEL_ACTIVATION_LAYOUT_H

#include "train/model/graph.h"
#include "train/model/model.h"

/* The offset of what is not stored at all. */
#define CZ_NOWHERE SIZE_MAX

static inline bool cz_trains(const cz_model *model, const cz_graph_node *node, cz_param_role part)
{
    const size_t tensor = node->tensors[part];
    return tensor != CZ_NO_TENSOR && !model->tensors->items[tensor].frozen;
}

/* The backward of one unit, as the frozen tensors shape it. */
typedef struct cz_backward_plan {
    bool runs;       /* At all. */
    bool recomputes; /* All nodes but the last, whose output is not needed. */
    bool needs_weights;
    bool visits[CZ_MAX_NODES];
    bool has_grad[CZ_GRAPH_COUNT]; /* The value depends on a tensor that trains. */
    bool reads[CZ_GRAPH_COUNT];
} cz_backward_plan;

typedef struct cz_unit_layout {
    cz_backward_plan backward;
    size_t offsets[CZ_GRAPH_COUNT];
} cz_unit_layout;

typedef struct cz_activation_layout {
    size_t grad_offsets[CZ_GRAD_COUNT];
    cz_unit_layout
        *units; /* [cz_head_unit() + 1], the caller's. NULL if only the size is wanted. */
    size_t nbytes;
} cz_activation_layout;

/* Whether the node is a gate that takes the adapters of the layers round it: see cz_gate_op. */
bool cz_takes_adapters(const cz_model *model, const cz_graph_node *node);

/* In training. */
cz_backward_plan cz_plan_backward(const cz_model *model, size_t unit);

/* Fills the layout for a slot whose first `reserved_nbytes` are taken. */
void cz_lay_out(const cz_model *model, cz_model_mode mode, size_t n_rows, size_t n_tokens,
                size_t reserved_nbytes, cz_activation_layout *layout);

#endif
