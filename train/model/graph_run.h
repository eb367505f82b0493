/* The graph's nodes as ops on a slot. A forward and its backward share one description. */
#ifndef CZ_TRAIN_MODEL_GRAPH_RUN_H
#define CZ_TRAIN_MODEL_GRAPH_RUN_H

#include "train/model/activations.h"

/* Runs the first `n_nodes` of a unit, which is acquired. */
cz_status cz_graph_forward(const cz_model *model, cz_slot *slot, size_t unit, size_t n_nodes,
                           cz_error *err);

/* Takes the gradient down through the nodes that the unit's plan visits. */
cz_status cz_graph_backward(const cz_model *model, cz_slot *slot, size_t unit, cz_error *err);

#endif
