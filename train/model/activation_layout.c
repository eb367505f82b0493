#include "train/model/activation_layout.h"

#include "core/numbers.h"

#define ALIGNMENT_NBYTES 256

static bool node_trains(const cz_model *model, const cz_graph_node *node)
{
    for (cz_param_role part = 0; part < CZ_PARAM_ROLE_COUNT; part++) {
        if (cz_trains(model, node, part))
            return true;
    }
    return false;
}

bool cz_takes_adapters(const cz_model *model, const cz_graph_node *node)
{
    const cz_ops *ops = model->ops;
    if (node->kind != CZ_OP_GATE || !ops || !ops->gate_adapts)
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
    const bool goes_on = plan->has_grad[node->in];
    const bool trains_a = cz_trains(model, node, CZ_PARAM_ROLE_LORA_A);
    plan->reads[node->aside] = true;
    switch (node->kind) {
    case CZ_OP_NORM:
        plan->reads[node->in] = true;
        plan->has_grad[node->stream] = true;
        plan->needs_weights |= goes_on;
        break;
    case CZ_OP_LINEAR:
        plan->reads[node->in] |= cz_trains(model, node, CZ_PARAM_ROLE_WEIGHT) ||
                                 (trains_a && !cz_takes_adapters(model, node - 1));
        plan->has_grad[node->low] = true;
        plan->reads[node->low] |= cz_trains(model, node, CZ_PARAM_ROLE_LORA_B);
        plan->needs_weights |= goes_on || trains_a;
        break;
    case CZ_OP_ATTEND:
        plan->reads[node->in] = plan->reads[node->out] = true;
        break;
    case CZ_OP_GATE:
        plan->reads[node->in] = true;
        break;
    default:
        break;
    }
    plan->has_grad[node->out] = true;
    plan->has_grad[CZ_GRAPH_NONE] = plan->reads[CZ_GRAPH_NONE] = false;
}

static cz_backward_plan plan_unit(const cz_model *model, size_t unit, bool input_has_grad)
{
    const cz_unit_graph *graph = &model->tensors->graphs[unit];
    cz_backward_plan plan = {.has_grad[CZ_GRAPH_INPUT] = input_has_grad};
    for (size_t i = 0; i < graph->n_nodes; i++) {
        const cz_graph_node *node = &graph->nodes[i];
        if (node->kind == CZ_OP_PREDICT || node->kind == CZ_OP_ANSWER)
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
        input_has_grad = plan_unit(model, below, false).runs;
    return plan_unit(model, unit, input_has_grad);
}

typedef struct placing {
    const cz_model *model;
    size_t n_rows;
    size_t n_tokens;
    cz_activation_layout *layout;
    /* The rooms that units share are as large as the largest that any of them wants. */
    size_t shared_nbytes[CZ_GRAPH_COUNT];
    size_t grad_nbytes[CZ_GRAD_COUNT];
} placing;

static size_t nbytes_of(const placing *p, cz_graph_value_form form)
{
    const cz_dtype dtype = form.is_fp32 ? CZ_FP32 : p->model->ops->activation_dtype;
    return (form.is_pooled ? p->n_rows : p->n_tokens) * form.width * cz_dtype_nbytes(dtype);
}

static size_t take(cz_activation_layout *layout, size_t nbytes)
{
    if (nbytes == 0)
        return CZ_NOWHERE;
    const size_t offset = cz_round_up(layout->nbytes, ALIGNMENT_NBYTES);
    layout->nbytes = offset + nbytes;
    return offset;
}

static bool is_kept(const cz_unit_graph *graph, const cz_backward_plan *plan, cz_graph_value value)
{
    if (!plan->recomputes)
        return plan->reads[value];
    return value == CZ_GRAPH_INPUT ||
           (value == graph->nodes[graph->n_nodes - 1].low && plan->reads[value]);
}

/* A linear layer stores its sum only for a backward. */
static bool is_stored(const cz_unit_graph *graph, const cz_backward_plan *plan,
                      cz_graph_value value)
{
    for (size_t i = 0; i < graph->n_nodes; i++) {
        if (graph->nodes[i].kind == CZ_OP_LINEAR && graph->nodes[i].aside == value)
            return plan->reads[value];
    }
    return graph->values[value].width > 0 && value != CZ_GRAPH_OUTPUT;
}

static void want(size_t *room_nbytes, size_t nbytes)
{
    *room_nbytes = cz_max(*room_nbytes, nbytes);
}

static void size_gradients(placing *p, const cz_unit_graph *graph, const cz_backward_plan *plan)
{
    for (cz_graph_value value = 0; value < CZ_GRAPH_COUNT; value++) {
        const cz_graph_value_form form = graph->values[value];
        if (plan->has_grad[value] && form.grad != CZ_GRAD_NONE)
            want(&p->grad_nbytes[form.grad], nbytes_of(p, form));
    }
    for (size_t i = 0; i < graph->n_nodes; i++) {
        cz_graph_value_form sum = graph->values[graph->nodes[i].out];
        if (plan->visits[i] && graph->nodes[i].kind == CZ_OP_LINEAR && sum.is_fp32) {
            sum.is_fp32 = false;
            want(&p->grad_nbytes[CZ_GRAD_BRANCH], nbytes_of(p, sum));
        }
    }
}

/* Gives room to what the unit keeps, and leaves the rest nowhere. */
static void place_kept(placing *p, const cz_unit_graph *graph, cz_unit_layout *unit)
{
    for (cz_graph_value value = 0; value < CZ_GRAPH_COUNT; value++) {
        const size_t nbytes = nbytes_of(p, graph->values[value]);
        unit->offsets[value] = CZ_NOWHERE;
        if (is_kept(graph, &unit->backward, value))
            unit->offsets[value] = take(p->layout, nbytes);
        else if (is_stored(graph, &unit->backward, value))
            want(&p->shared_nbytes[value], nbytes);
    }
}

static void place_shared(placing *p)
{
    const size_t first = p->model->n_earlier_units;
    const size_t end = cz_end_unit(p->model);
    const bool hands_over = p->model->n_later_units > 0;
    cz_unit_layout *units = p->layout->units;
    if (hands_over)
        want(&p->shared_nbytes[CZ_GRAPH_INPUT], cz_stream_nbytes(p->model->config, p->n_tokens));
    for (cz_graph_value value = 0; value < CZ_GRAPH_COUNT; value++) {
        const size_t offset = take(p->layout, p->shared_nbytes[value]);
        for (size_t unit = first; units && unit < end; unit++) {
            if (units[unit].offsets[value] == CZ_NOWHERE &&
                is_stored(&p->model->tensors->graphs[unit], &units[unit].backward, value))
                units[unit].offsets[value] = offset;
        }
        if (units && hands_over && value == CZ_GRAPH_INPUT)
            units[end - 1].offsets[CZ_GRAPH_OUTPUT] = offset;
    }
    for (size_t unit = first; units && unit + 1 < end; unit++)
        units[unit].offsets[CZ_GRAPH_OUTPUT] = units[unit + 1].offsets[CZ_GRAPH_INPUT];
    for (cz_grad grad = 0; grad < CZ_GRAD_COUNT; grad++)
        p->layout->grad_offsets[grad] = take(p->layout, p->grad_nbytes[grad]);
}

void cz_lay_out(const cz_model *model, cz_model_mode mode, size_t n_rows, size_t n_tokens,
                size_t reserved_nbytes, cz_activation_layout *layout)
{
    placing p = {.model = model, .n_rows = n_rows, .n_tokens = n_tokens, .layout = layout};
    bool input_has_grad = cz_plan_backward(model, model->n_earlier_units).has_grad[CZ_GRAPH_INPUT];
    layout->nbytes = reserved_nbytes;
    for (size_t unit = model->n_earlier_units; unit < cz_end_unit(model); unit++) {
        const cz_unit_graph *graph = &model->tensors->graphs[unit];
        cz_unit_layout placed = {0};
        if (mode == CZ_MODEL_TRAIN)
            placed.backward = plan_unit(model, unit, input_has_grad);
        input_has_grad = placed.backward.runs;
        size_gradients(&p, graph, &placed.backward);
        place_kept(&p, graph, &placed);
        if (layout->units)
            layout->units[unit] = placed;
    }
    place_shared(&p);
}
