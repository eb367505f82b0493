#include "train/model/activation_layout.h"

#include "core/numbers.h"
#include "train/model/scratch.h"

#define ALIGNMENT_NBYTES 256

typedef struct placing {
    const cz_model *model;
    cz_model_mode mode;
    size_t n_rows;
    size_t n_tokens;
    cz_activation_layout *layout;
    size_t shared_nbytes[CZ_N_SHARED_BUFFERS]; /* Of the most that a unit puts there. */
} placing;

static size_t line_nbytes(const placing *p, cz_graph_value_form form)
{
    return form.width * cz_dtype_nbytes(form.is_fp32 ? CZ_FP32 : p->model->ops->activation_dtype);
}

static size_t nbytes_of(const placing *p, cz_graph_value_form form)
{
    const size_t n_lines = form.is_pooled ? p->n_rows : p->n_tokens;
    return cz_round_up(n_lines * line_nbytes(p, form), ALIGNMENT_NBYTES);
}

static size_t take(cz_activation_layout *layout, size_t nbytes)
{
    if (nbytes == 0)
        return CZ_NOWHERE;
    layout->nbytes += nbytes;
    return layout->nbytes - nbytes;
}

static size_t share(placing *p, cz_shared_buffer buffer, size_t nbytes)
{
    p->shared_nbytes[buffer] = cz_max(p->shared_nbytes[buffer], nbytes);
    return p->layout->shared_offsets[buffer];
}

/* A recomputation stops before the last node. */
static bool is_kept(const cz_unit_graph *graph, const cz_backward_plan *plan, cz_graph_value value)
{
    const cz_graph_node *last = cz_last_node(graph);
    if (!plan->recomputes || value == last->low || value == last->saved)
        return plan->reads[value];
    return value == CZ_GRAPH_INPUT;
}

/* Some nodes store their `saved` only if it will be read. */
static bool is_optional(const cz_unit_graph *graph, cz_graph_value value)
{
    for (const cz_graph_node *node = graph->nodes; node <= cz_last_node(graph); node++) {
        if (node->saved == value)
            return node->kind == CZ_NODE_LINEAR || node->kind == CZ_NODE_HEAD_NORM;
    }
    return false;
}

/* A unit may still read its input as it writes its output. */
static size_t share_stream(placing *p, size_t unit)
{
    const cz_graph_value_form form = {.width = p->model->config->width, .is_fp32 = true};
    return share(p, unit % 2 ? CZ_SHARED_ODD_INPUT : CZ_SHARED_EVEN_INPUT, nbytes_of(p, form));
}

static cz_scratch_item item_of(const placing *p, cz_graph_value_form form, cz_lifetime lifetime)
{
    return (cz_scratch_item){lifetime, form.is_pooled ? 0 : line_nbytes(p, form),
                             nbytes_of(p, form), NULL};
}

static void place_value(placing *p, size_t unit, cz_graph_value value, const cz_lifetimes *lives,
                        cz_scratch *scratch, cz_unit_layout *out)
{
    const cz_unit_graph *graph = &p->model->tensors->graphs[unit];
    const cz_backward_plan *plan = &out->backward;
    cz_scratch_item item = item_of(p, graph->values[value], lives->of_values[value]);
    item.offset = &out->offsets[value];
    *item.offset = CZ_NOWHERE;
    if (graph->values[value].width == 0 || value == cz_graph_output(graph))
        return;
    if (is_kept(graph, plan, value))
        *item.offset = take(p->layout, item.nbytes);
    else if (value == CZ_GRAPH_INPUT)
        *item.offset = share_stream(p, unit);
    else if (plan->reads[value] || !is_optional(graph, value))
        cz_scratch_add(scratch, item);
}

static void place_grad(placing *p, size_t unit, cz_graph_value value, const cz_lifetimes *lives,
                       cz_scratch *scratch, cz_unit_layout *out)
{
    const cz_graph_value_form form = p->model->tensors->graphs[unit].values[value];
    cz_scratch_item item = item_of(p, form, lives->of_grads[value]);
    item.offset = &out->grad_offsets[value];
    *item.offset = CZ_NOWHERE;
    if (!out->backward.has_grad[value])
        return;
    if (form.grad == CZ_SHARED_SCRATCH)
        cz_scratch_add(scratch, item);
    else
        *item.offset = share(p, form.grad, item.nbytes);
}

/* All but the output, which is the next unit's input. */
static void place_unit(placing *p, size_t unit, cz_unit_layout *out)
{
    const cz_unit_graph *graph = &p->model->tensors->graphs[unit];
    const cz_lifetimes lives = cz_find_lifetimes(graph, &out->backward);
    cz_scratch scratch;
    scratch.count = 0;
    for (cz_graph_value value = 0; value < graph->n_values; value++) {
        place_value(p, unit, value, &lives, &scratch, out);
        place_grad(p, unit, value, &lives, &scratch, out);
    }
    const size_t begin = p->layout->shared_offsets[CZ_SHARED_SCRATCH];
    share(p, CZ_SHARED_SCRATCH, cz_scratch_place(&scratch, begin));

    for (size_t i = 0; i < graph->n_nodes; i++) {
        cz_graph_value_form sum = graph->values[graph->nodes[i].out];
        if (out->backward.visits[i] && graph->nodes[i].kind == CZ_NODE_LINEAR && sum.is_fp32) {
            sum.is_fp32 = false;
            share(p, CZ_SHARED_SUM_GRAD, nbytes_of(p, sum));
        }
    }
}

static void place_units(placing *p, cz_unit_layout *units)
{
    const cz_model *model = p->model;
    const size_t end = cz_end_unit(model);
    bool input_has_grad = cz_plan_backward(model, model->n_earlier_units).has_grad[CZ_GRAPH_INPUT];
    for (size_t unit = model->n_earlier_units; unit < end; unit++) {
        cz_unit_layout unused;
        cz_unit_layout *placed = units ? &units[unit] : &unused;
        placed->backward = p->mode == CZ_MODEL_TRAIN
                               ? cz_plan_unit_backward(model, unit, input_has_grad)
                               : (cz_backward_plan){0};
        input_has_grad = placed->backward.runs;
        place_unit(p, unit, placed);
    }
    const size_t sent = model->n_later_units > 0 ? share_stream(p, end) : CZ_NOWHERE;
    for (size_t unit = model->n_earlier_units; units && unit < end; unit++)
        units[unit].offsets[cz_graph_output(&model->tensors->graphs[unit])] =
            unit + 1 < end ? units[unit + 1].offsets[CZ_GRAPH_INPUT] : sent;
}

void cz_lay_out(const cz_model *model, cz_model_mode mode, size_t n_rows, size_t n_tokens,
                size_t reserved_nbytes, cz_activation_layout *layout)
{
    placing p = {model, mode, n_rows, n_tokens, layout, {0}};
    const size_t begin = cz_round_up(reserved_nbytes, ALIGNMENT_NBYTES);
    /* The first round finds the sizes of the shared buffers, which follow what the units keep. */
    *layout = (cz_activation_layout){.units = layout->units, .nbytes = begin};
    place_units(&p, NULL);
    for (cz_shared_buffer buffer = 0; buffer < CZ_N_SHARED_BUFFERS; buffer++)
        layout->shared_offsets[buffer] = take(layout, p.shared_nbytes[buffer]);
    if (!layout->units)
        return;
    const size_t end = layout->nbytes;
    layout->nbytes = begin;
    place_units(&p, layout->units);
    layout->nbytes = end;
}
