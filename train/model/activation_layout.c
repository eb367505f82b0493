#include "train/model/activation_layout.h"

#include "core/numbers.h"

#define ALIGNMENT_NBYTES 256

typedef struct placing {
    const cz_model *model;
    size_t n_rows;
    size_t n_tokens;
    cz_activation_layout *layout;
    /* A buffer that units share has the size of the largest value that goes there. */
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
        if (graph->nodes[i].kind == CZ_NODE_LINEAR && graph->nodes[i].saved == value)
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
        if (plan->visits[i] && graph->nodes[i].kind == CZ_NODE_LINEAR && sum.is_fp32) {
            sum.is_fp32 = false;
            want(&p->grad_nbytes[CZ_GRAD_BRANCH], nbytes_of(p, sum));
        }
    }
}

/* Places the values that the unit keeps. The others stay at CZ_NOWHERE. */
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
    const bool sends_output = p->model->n_later_units > 0;
    cz_unit_layout *units = p->layout->units;
    if (sends_output)
        want(&p->shared_nbytes[CZ_GRAPH_INPUT], cz_stream_nbytes(p->model->config, p->n_tokens));
    for (cz_graph_value value = 0; value < CZ_GRAPH_COUNT; value++) {
        const size_t offset = take(p->layout, p->shared_nbytes[value]);
        for (size_t unit = first; units && unit < end; unit++) {
            if (units[unit].offsets[value] == CZ_NOWHERE &&
                is_stored(&p->model->tensors->graphs[unit], &units[unit].backward, value))
                units[unit].offsets[value] = offset;
        }
        if (units && sends_output && value == CZ_GRAPH_INPUT)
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
            placed.backward = cz_plan_unit_backward(model, unit, input_has_grad);
        input_has_grad = placed.backward.runs;
        size_gradients(&p, graph, &placed.backward);
        place_kept(&p, graph, &placed);
        if (layout->units)
            layout->units[unit] = placed;
    }
    place_shared(&p);
}
