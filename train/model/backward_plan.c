#include "train/model/backward_plan.h"

static bool node_trains(const cz_model *model, const cz_graph_node *node)
{
    for (cz_param_role role = 0; role < CZ_PARAM_ROLE_COUNT; role++) {
        if (cz_trains(model, node, role))
            return true;
    }
    return false;
}

bool cz_takes_adapters(const cz_model *model, const cz_graph_node *node)
{
    const cz_ops *ops = model->ops;
    if (node->kind != CZ_NODE_GATE || !ops || !ops->gate_adapts)
        return false;
    for (size_t i = 0; i < CZ_N_GATE_LAYERS; i++) {
        const cz_graph_node *layer = cz_gate_layer(node, i);
        if (!cz_trains(model, layer, CZ_PARAM_ROLE_LORA_A) ||
            !cz_trains(model, layer, CZ_PARAM_ROLE_LORA_B))
            return false;
    }
    return ops->gate_adapts(ops->weight_dtype, model->config->mlp_width, model->config->lora.rank);
}

/* Notes what the backward of a node needs, by the contracts in train/ops/ops.h. */
static void plan_node(const cz_model *model, const cz_graph_node *node, cz_backward_plan *plan)
{
    const bool input_has_grad = plan->has_grad[node->in];
    const bool trains_a = cz_trains(model, node, CZ_PARAM_ROLE_LORA_A);
    plan->reads[node->saved] = true;
    switch (node->kind) {
    case CZ_NODE_NORM:
        plan->reads[node->in] = true;
        plan->has_grad[node->stream] = true;
        plan->needs_weights |= input_has_grad;
        break;
    case CZ_NODE_LINEAR:
        plan->reads[node->in] |= cz_trains(model, node, CZ_PARAM_ROLE_WEIGHT) ||
                                 (trains_a && !cz_takes_adapters(model, node - 1));
        plan->has_grad[node->low] = true;
        plan->reads[node->low] |= cz_trains(model, node, CZ_PARAM_ROLE_LORA_B);
        plan->needs_weights |= input_has_grad || trains_a;
        break;
    case CZ_NODE_HEAD_NORM:
        plan->needs_weights = true;
        break;
    case CZ_NODE_ATTENTION:
        plan->reads[node->in] = plan->reads[node->out] = true;
        break;
    case CZ_NODE_GATE:
        plan->reads[node->in] = true;
        break;
    default:
        break;
    }
    plan->has_grad[node->out] = true;
    plan->has_grad[CZ_GRAPH_NONE] = plan->reads[CZ_GRAPH_NONE] = false;
}

cz_backward_plan cz_plan_unit_backward(const cz_model *model, size_t unit, bool input_has_grad)
{
    const cz_unit_graph *graph = &model->tensors->graphs[unit];
    cz_backward_plan plan = {.has_grad[CZ_GRAPH_INPUT] = input_has_grad};
    for (size_t i = 0; i < graph->n_nodes; i++) {
        const cz_graph_node *node = &graph->nodes[i];
        if (cz_is_loss(node))
            continue;
        plan.visits[i] = plan.has_grad[node->in] || node_trains(model, node);
        if (plan.visits[i])
            plan_node(model, node, &plan);
        plan.runs |= plan.visits[i];
    }
    plan.recomputes =
        plan.runs && model->checkpointing && unit > 0 && unit <= model->config->n_blocks;
    plan.needs_weights |= plan.recomputes;
    return plan;
}

cz_backward_plan cz_plan_backward(const cz_model *model, size_t unit)
{
    bool input_has_grad = false;
    for (size_t below = 0; below < unit && !input_has_grad; below++)
        input_has_grad = cz_plan_unit_backward(model, below, false).runs;
    return cz_plan_unit_backward(model, unit, input_has_grad);
}
