/* What a unit costs, for balancing pipeline stages. */
#include "train/model/backward_plan.h"

/* A node that multiplies no matrices counts as this many multiply-adds an element. */
#define ELEMENT_WORK 32.0
/* Attention's backward has five matmuls where its forward has two. */
#define ATTENTION_BACKWARD 2.5

typedef struct work {
    double forward;
    double backward;
} work;

static work matmul_work(const cz_model *model, const cz_graph_node *node,
                        const cz_backward_plan *plan, double multiply_adds)
{
    const bool trains = !model->tensors->items[node->tensors[CZ_PARAM_ROLE_WEIGHT]].frozen;
    return (work){multiply_adds, multiply_adds * (plan->has_grad[node->in] + trains)};
}

double cz_model_work(const cz_model *model, size_t unit, size_t row_length,
                     double predicted_fraction)
{
    const cz_model_config *config = model->config;
    const cz_unit_graph *graph = &model->tensors->graphs[unit];
    const cz_backward_plan plan = cz_plan_backward(model, unit);
    const double width = (double)config->width;
    double total = 0;
    for (size_t i = 0; i < graph->n_nodes; i++) {
        const cz_graph_node *node = &graph->nodes[i];
        const cz_graph_value_form in = graph->values[node->in];
        work w = {ELEMENT_WORK * width, ELEMENT_WORK * width * plan.visits[i]};
        if (node->kind == CZ_NODE_LINEAR && !in.is_pooled) {
            w = matmul_work(model, node, &plan, (double)(in.width * node->out_width));
        } else if (node->kind == CZ_NODE_LM_HEAD) {
            w = matmul_work(model, node, &plan,
                            predicted_fraction * width * (double)config->vocab_size);
        } else if (node->kind == CZ_NODE_ATTENTION) {
            const size_t n_keys = config->is_encoder ? row_length : row_length / 2;
            w.forward = 2 * (double)(n_keys * config->n_heads * config->head_width);
            w.backward = ATTENTION_BACKWARD * w.forward * plan.visits[i];
        }
        total += w.forward * (1 + plan.recomputes) + w.backward;
    }
    return total;
}
