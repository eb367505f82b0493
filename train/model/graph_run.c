#include "train/model/graph_run.h"

#include <math.h>

#include "core/dtype.h"

/* One node of a unit, or several linear ones that are siblings, in one direction. */
typedef struct call {
    const cz_model *model;
    const cz_model_config *config;
    const cz_ops *ops;
    cz_slot *slot;
    size_t unit;
    const cz_graph_value_form *forms;
    const cz_graph_node *node;
    size_t n_nodes;
    bool is_backward;
    /* Of the tensors that train, where they are wanted. */
    cz_gradient gradients[CZ_PARAM_ROLE_COUNT];
} call;

static void *value(const call *c, cz_graph_value which)
{
    return cz_slot_value(c->slot, c->unit, which);
}

static void *grad(const call *c, cz_graph_value which)
{
    return cz_slot_grad(c->slot, c->unit, which);
}

/* NULL unless the tensor's unit is acquired. */
static const void *weight(const call *c, cz_param_role role)
{
    const size_t tensor = c->node->tensors[role];
    return tensor == CZ_NO_TENSOR ? NULL : cz_engine_weight(c->model->engine, tensor);
}

static cz_dropout dropout(const call *c, bool of_adapter)
{
    const double rate = of_adapter ? c->config->lora.dropout : c->node->dropout;
    return (cz_dropout){c->slot->mode == CZ_MODEL_TRAIN ? rate : 0,
                        cz_dropout_site(c->unit, c->node->module, of_adapter)};
}

/* Whether a gate node does the matmuls with this LoRA factor, in place of its linear layer. */
static bool leaves_to_gate(const call *c, cz_param_role role)
{
    const cz_unit_graph *graph = &c->model->tensors->graphs[c->unit];
    for (const cz_graph_node *gate = graph->nodes; gate < graph->nodes + graph->n_nodes; gate++) {
        if ((role == CZ_PARAM_ROLE_LORA_A && gate->out == c->node->in) ||
            (role == CZ_PARAM_ROLE_LORA_B && gate->in == c->node->out))
            return cz_takes_adapters(c->model, gate);
    }
    return false;
}

static cz_status find_gradients(call *c, cz_error *err)
{
    for (cz_param_role role = 0; role < CZ_PARAM_ROLE_COUNT && c->slot->mode == CZ_MODEL_TRAIN;
         role++) {
        c->gradients[role] = (cz_gradient){0};
        if (cz_trains(c->model, c->node, role) && !leaves_to_gate(c, role))
            CZ_TRY(cz_engine_gradient(c->model->engine, c->node->tensors[role], &c->gradients[role],
                                      err));
    }
    return CZ_OK;
}

/* NULL at the start of this pipeline stage. */
static const cz_graph_node *node_before(const call *c)
{
    const cz_unit_graph *graph = &c->model->tensors->graphs[c->unit];
    if (c->node > graph->nodes)
        return c->node - 1;
    return c->unit > c->model->n_earlier_units ? cz_last_node(graph - 1) : NULL;
}

/* The gradient of such a layer's sum is that of the next norm's input. The norm's backward writes
 * it in the activation type. */
static bool only_feeds_norm(const cz_graph_node *node)
{
    return node && node->kind == CZ_NODE_LINEAR && node->activation == CZ_ACTIVATION_NONE &&
           node->dropout == 0 && (node->residual != CZ_GRAPH_NONE || node[1].kind == CZ_NODE_NORM);
}

/* The backward of such a layer's activation is done by the next layer, in the epilogue of its
 * matmul. */
static bool defers_activation(const cz_graph_node *node)
{
    return node && node->kind == CZ_NODE_LINEAR && node->activation != CZ_ACTIVATION_NONE &&
           node->dropout == 0 && node[1].kind == CZ_NODE_LINEAR;
}

/* transformers scales an embedding in the weights' type, and so was Gemma pretrained. */
static float rounded(double number, cz_dtype dtype)
{
    float stored = 0;
    float result = 0;
    cz_convert(&stored, dtype, &number, CZ_FP64, 1);
    cz_convert(&result, CZ_FP32, &stored, dtype, 1);
    return result;
}

static cz_status run_embedding(const call *c, cz_error *err)
{
    const size_t positions = c->node->tensors[CZ_PARAM_ROLE_POSITIONS];
    cz_embedding_op op = {
        .width = c->config->width,
        .vocab_size = c->config->vocab_size,
        .n_types = c->config->n_types,
        .token_embeddings = weight(c, CZ_PARAM_ROLE_WEIGHT),
        .position_embeddings = weight(c, CZ_PARAM_ROLE_POSITIONS),
        .type_embeddings = weight(c, CZ_PARAM_ROLE_TYPES),
        .token_scale = rounded(c->node->scale, c->ops->weight_dtype),
        .token_padding = c->config->padding,
        .dropout = dropout(c, false),
        .out = value(c, c->node->out),
    };
    if (positions != CZ_NO_TENSOR) {
        op.n_positions = c->model->tensors->items[positions].shape.dims[0];
        op.position_padding = c->model->tensors->items[positions].padding;
    }
    if (!c->is_backward)
        return c->ops->embedding(c->ops->context, &c->slot->tokens, &op, err);
    const cz_embedding_grads grads = {
        .out = grad(c, c->node->out),
        .token_embeddings = c->gradients[CZ_PARAM_ROLE_WEIGHT],
        .position_embeddings = c->gradients[CZ_PARAM_ROLE_POSITIONS],
        .type_embeddings = c->gradients[CZ_PARAM_ROLE_TYPES],
    };
    return c->ops->embedding_backward(c->ops->context, &c->slot->tokens, &op, &grads, err);
}

static cz_status run_norm(const call *c, cz_error *err)
{
    const cz_graph_node *node = c->node;
    const cz_norm_op op = {
        .width = c->config->width,
        .eps = (float)c->config->norm_eps,
        .is_rms = node->norm != CZ_LAYER_NORM,
        .weight_offset = cz_weight_offset(node->norm),
        .in = value(c, node->in),
        .weight = weight(c, CZ_PARAM_ROLE_WEIGHT),
        .bias = weight(c, CZ_PARAM_ROLE_BIAS),
        .dropout = dropout(c, false),
        .residual = value(c, node->residual),
        .stats = value(c, node->saved),
        .out = value(c, node->out),
        .stream_out = value(c, node->stream),
    };
    if (!c->is_backward)
        return c->ops->norm(c->ops->context, &c->slot->tokens, &op, err);
    const cz_norm_grads grads = {
        .out = grad(c, node->out),
        .stream_out = grad(c, node->stream),
        .in = grad(c, node->in),
        .add_in = node->adds_to_in,
        .rounded_in =
            only_feeds_norm(node_before(c)) ? cz_slot_shared(c->slot, CZ_SHARED_SUM_GRAD) : NULL,
        .weight = c->gradients[CZ_PARAM_ROLE_WEIGHT],
        .bias = c->gradients[CZ_PARAM_ROLE_BIAS],
    };
    return c->ops->norm_backward(c->ops->context, &c->slot->tokens, &op, &grads, err);
}

static cz_adapter_op adapter(const call *c)
{
    const cz_lora *lora = &c->config->lora;
    const double rank = (double)lora->rank;
    if (c->node->low == CZ_GRAPH_NONE)
        return (cz_adapter_op){0};
    return (cz_adapter_op){
        .rank = lora->rank,
        .scale = (float)(lora->alpha / (lora->is_rank_stabilized ? sqrt(rank) : rank)),
        .dropout = dropout(c, true),
        .a = weight(c, CZ_PARAM_ROLE_LORA_A),
        .b = weight(c, CZ_PARAM_ROLE_LORA_B),
        .low = cz_element(value(c, c->node->low), c->ops->activation_dtype, c->node->low_begin),
        .low_stride = c->forms[c->node->low].width,
        .skips_a = leaves_to_gate(c, CZ_PARAM_ROLE_LORA_A),
        .skips_b = leaves_to_gate(c, CZ_PARAM_ROLE_LORA_B),
    };
}

static cz_linear_op linear_op(const call *c)
{
    const cz_graph_node *node = c->node;
    const cz_graph_value_form out = c->forms[node->out];
    const bool skips_activation = c->is_backward && defers_activation(node);
    return (cz_linear_op){
        .in_width = c->forms[node->in].width,
        .out_width = node->out_width,
        .in = value(c, node->in),
        .weight = weight(c, CZ_PARAM_ROLE_WEIGHT),
        .is_transposed = node->is_transposed,
        .bias = weight(c, CZ_PARAM_ROLE_BIAS),
        .adapter = adapter(c),
        .activation = skips_activation ? CZ_ACTIVATION_NONE : node->activation,
        .dropout = dropout(c, false),
        .residual = value(c, node->residual),
        .has_fp32_out = out.is_fp32,
        .sum = value(c, node->saved),
        .out = cz_element(value(c, node->out), c->ops->activation_dtype, node->out_begin),
        .out_stride = node->out_width < out.width ? out.width : 0,
    };
}

static cz_linear_grads linear_grads(const call *c)
{
    const cz_graph_node *node = c->node;
    const cz_graph_node *before = node_before(c);
    const bool ends_pipeline_stage = c->unit + 1 == cz_end_unit(c->model) &&
                                     node == cz_last_node(&c->model->tensors->graphs[c->unit]);
    void *grad_out = cz_element(grad(c, node->out), c->ops->activation_dtype, node->out_begin);
    return (cz_linear_grads){
        .out = grad_out,
        .sum = c->forms[node->out].is_fp32 ? cz_slot_shared(c->slot, CZ_SHARED_SUM_GRAD) : grad_out,
        .has_sum = only_feeds_norm(node) && !ends_pipeline_stage,
        .in = grad(c, node->in),
        .add_in = node->adds_to_in,
        .in_activation = defers_activation(before) ? before->activation : CZ_ACTIVATION_NONE,
        .in_sum = defers_activation(before) ? value(c, before->saved) : NULL,
        .weight = c->gradients[CZ_PARAM_ROLE_WEIGHT],
        .bias = c->gradients[CZ_PARAM_ROLE_BIAS],
        .low = node->low == CZ_GRAPH_NONE
                   ? NULL
                   : cz_element(grad(c, node->low), c->ops->activation_dtype, node->low_begin),
        .a = c->gradients[CZ_PARAM_ROLE_LORA_A],
        .b = c->gradients[CZ_PARAM_ROLE_LORA_B],
    };
}

static cz_status run_linear(const call *c, cz_error *err)
{
    const cz_tokens *tokens =
        c->forms[c->node->out].is_pooled ? &c->slot->pooled : &c->slot->tokens;
    cz_linear_op ops[CZ_MAX_SIBLINGS];
    cz_linear_grads grads[CZ_MAX_SIBLINGS];
    for (size_t i = 0; i < c->n_nodes; i++) {
        call layer = *c;
        layer.node += i;
        ops[i] = linear_op(&layer);
        if (!c->is_backward)
            continue;
        if (i > 0)
            CZ_TRY(find_gradients(&layer, err));
        grads[i] = linear_grads(&layer);
    }
    if (!c->is_backward)
        return c->ops->linear(c->ops->context, tokens, ops, c->n_nodes, err);
    return c->ops->linear_backward(c->ops->context, tokens, ops, grads, c->n_nodes, err);
}

static cz_status run_head_norm(const call *c, cz_error *err)
{
    const cz_graph_node *node = c->node;
    const size_t head_width = c->config->head_width;
    void *heads = c->is_backward ? grad(c, node->in) : value(c, node->in);
    const cz_head_norm_op op = {
        .n_heads = c->forms[node->saved].width / head_width,
        .head_width = head_width,
        .stride = c->forms[node->in].width,
        .eps = (float)c->config->norm_eps,
        .weight_offset = cz_weight_offset(node->norm),
        .weight = weight(c, CZ_PARAM_ROLE_WEIGHT),
        .saved = value(c, node->saved),
        .values = cz_element(heads, c->ops->activation_dtype, node->first_head * head_width),
    };
    if (!c->is_backward)
        return c->ops->head_norm(c->ops->context, &c->slot->tokens, &op, err);
    return c->ops->head_norm_backward(c->ops->context, &c->slot->tokens, &op,
                                      c->gradients[CZ_PARAM_ROLE_WEIGHT], err);
}

static cz_status run_rotary(const call *c, cz_error *err)
{
    const cz_rotary *rotary = &c->config->rotaries[c->node->rotary];
    const cz_rotary_op op = {
        .n_heads = c->config->n_heads + c->config->n_kv_heads,
        .head_width = c->config->head_width,
        .stride = c->forms[c->node->in].width,
        .n_pairs = rotary->n_pairs,
        .frequencies = c->slot->frequencies + c->node->rotary * c->config->head_width,
        .longest_short_row = rotary->longest_short_row,
        .scale = (float)rotary->scale,
        .is_inverse = c->is_backward,
        .values = c->is_backward ? grad(c, c->node->in) : value(c, c->node->in),
    };
    return c->ops->rotary(c->ops->context, &c->slot->tokens, &op, err);
}

static cz_status run_attention(const call *c, cz_error *err)
{
    const cz_model_config *config = c->config;
    const cz_attention_op op = {
        .n_heads = config->n_heads,
        .n_kv_heads = config->n_kv_heads,
        .head_width = config->head_width,
        .scale = (float)c->node->scale,
        .is_bidirectional = config->is_encoder,
        .window = c->node->window,
        .dropout = dropout(c, false),
        .qkv = value(c, c->node->in),
        .lse = value(c, c->node->saved),
        .out = value(c, c->node->out),
    };
    if (!c->is_backward)
        return c->ops->attention(c->ops->context, &c->slot->tokens, &op, err);
    const cz_attention_grads grads = {grad(c, c->node->out), grad(c, c->node->in)};
    return c->ops->attention_backward(c->ops->context, &c->slot->tokens, &op, &grads, err);
}

static cz_status take_adapters(const call *c, cz_gate_op *op, cz_gate_grads *grads, cz_error *err)
{
    for (size_t i = 0; i < CZ_N_GATE_LAYERS; i++) {
        call layer = *c;
        layer.node = cz_gate_layer(c->node, i);
        op->adapters[i] = adapter(&layer);
        const cz_param_role role =
            op->adapters[i].skips_a ? CZ_PARAM_ROLE_LORA_A : CZ_PARAM_ROLE_LORA_B;
        if (c->is_backward)
            CZ_TRY(cz_engine_gradient(c->model->engine, layer.node->tensors[role],
                                      &grads->factors[i], err));
    }
    grads->low = cz_slot_shared(c->slot, CZ_SHARED_LOW_GRAD);
    return CZ_OK;
}

static cz_status run_gate(const call *c, cz_error *err)
{
    cz_gate_op op = {
        .width = c->config->mlp_width,
        .activation = c->node->activation,
        .in = value(c, c->node->in),
        .out = value(c, c->node->out),
    };
    cz_gate_grads grads = {grad(c, c->node->out), .in = grad(c, c->node->in)};
    if (cz_takes_adapters(c->model, c->node))
        CZ_TRY(take_adapters(c, &op, &grads, err));
    if (!c->is_backward)
        return c->ops->gate(c->ops->context, &c->slot->tokens, &op, err);
    return c->ops->gate_backward(c->ops->context, &c->slot->tokens, &op, &grads, err);
}

static cz_status run_pool(const call *c, cz_error *err)
{
    const cz_pooling for_label = c->config->is_encoder ? CZ_POOL_FIRST : CZ_POOL_LAST;
    const cz_pool_op op = {
        .width = c->config->width,
        .pooling = cz_task_embeds_sentences(c->config->task) ? c->config->pooling : for_label,
        .dropout = dropout(c, false),
        .in = value(c, c->node->in),
        .has_fp32_out = c->forms[c->node->out].is_fp32,
        .out = value(c, c->node->out),
    };
    if (!c->is_backward)
        return c->ops->pool(c->ops->context, &c->slot->tokens, &op, err);
    const cz_pool_grads grads = {grad(c, c->node->out), grad(c, c->node->in)};
    return c->ops->pool_backward(c->ops->context, &c->slot->tokens, &op, &grads, err);
}

/* In training this also takes the loss back to its input, while the logits exist. */
static cz_status run_lm_head(const call *c, cz_error *err)
{
    const cz_head_op op = {
        .width = c->config->width,
        .vocab_size = c->config->vocab_size,
        .in = value(c, c->node->in),
        .weight = weight(c, CZ_PARAM_ROLE_WEIGHT),
        .bias = weight(c, CZ_PARAM_ROLE_BIAS),
        .max_chunk = c->model->max_head_chunk,
        .loss = c->slot->loss,
        .loss_factor = (float)c->slot->loss_factor,
        .grad_in = grad(c, c->node->in),
        .grad_weight = c->gradients[CZ_PARAM_ROLE_WEIGHT],
        .grad_bias = c->gradients[CZ_PARAM_ROLE_BIAS],
    };
    return c->ops->head(c->ops->context, &c->slot->tokens, &op, err);
}

static cz_status run_example_loss(const call *c, cz_error *err)
{
    const cz_example_loss_op op = {
        .width = c->forms[c->node->in].width,
        .compares = cz_task_predicts_score(c->config->task),
        .in = value(c, c->node->in),
        .answers = c->slot->answers,
        .cosines = c->slot->cosines,
        .loss = c->slot->loss,
        .loss_factor = c->slot->loss_factor,
        .grad_in = grad(c, c->node->in),
    };
    return c->ops->example_loss(c->ops->context, &c->slot->tokens, &op, err);
}

static cz_status run_node(const cz_model *model, cz_slot *slot, size_t unit, size_t index,
                          size_t n_nodes, bool is_backward, cz_error *err)
{
    static cz_status (*const by_kind[])(const call *, cz_error *) = {
        [CZ_NODE_EMBEDDING] = run_embedding, [CZ_NODE_NORM] = run_norm,
        [CZ_NODE_LINEAR] = run_linear,       [CZ_NODE_HEAD_NORM] = run_head_norm,
        [CZ_NODE_ROTARY] = run_rotary,       [CZ_NODE_ATTENTION] = run_attention,
        [CZ_NODE_GATE] = run_gate,           [CZ_NODE_POOL] = run_pool,
        [CZ_NODE_LM_HEAD] = run_lm_head,     [CZ_NODE_EXAMPLE_LOSS] = run_example_loss,
    };
    const cz_unit_graph *graph = &model->tensors->graphs[unit];
    call c = {
        .model = model,
        .config = model->config,
        .ops = model->ops,
        .slot = slot,
        .unit = unit,
        .forms = graph->values,
        .node = &graph->nodes[index],
        .n_nodes = n_nodes,
        .is_backward = is_backward,
    };
    if (is_backward || c.node->kind == CZ_NODE_LM_HEAD)
        CZ_TRY(find_gradients(&c, err));
    return by_kind[c.node->kind](&c, err);
}

/* Whether siblings may go to the ops in one call. */
static bool can_share_a_call(const cz_model *model, const cz_graph_node *nodes, size_t count)
{
    for (cz_param_role role = 0; role < CZ_PARAM_ROLE_COUNT; role++) {
        size_t n_present = 0;
        size_t n_training = 0;
        for (size_t i = 0; i < count; i++) {
            n_present += nodes[i].tensors[role] != CZ_NO_TENSOR;
            n_training += cz_trains(model, &nodes[i], role);
        }
        if (n_training > 0 && n_training < n_present)
            return false;
    }
    return true;
}

/* The nodes of the call that holds node `index`, of which it is the first or the last. */
static size_t count_nodes(const cz_model *model, const cz_unit_graph *graph, size_t index)
{
    size_t first = index;
    size_t end = index + 1;
    while (graph->nodes[first].out_begin > 0)
        first--;
    while (end < graph->n_nodes && graph->nodes[end].out_begin > 0)
        end++;
    return can_share_a_call(model, &graph->nodes[first], end - first) ? end - first : 1;
}

cz_status cz_graph_forward(const cz_model *model, cz_slot *slot, size_t unit, size_t n_nodes,
                           cz_error *err)
{
    for (size_t first = 0, count; first < n_nodes; first += count) {
        count = count_nodes(model, &model->tensors->graphs[unit], first);
        CZ_TRY(run_node(model, slot, unit, first, count, false, err));
    }
    return CZ_OK;
}

cz_status cz_graph_backward(const cz_model *model, cz_slot *slot, size_t unit, cz_error *err)
{
    const cz_unit_graph *graph = &model->tensors->graphs[unit];
    const bool *visits = slot->layout.units[unit].backward.visits;
    for (size_t end = graph->n_nodes, count; end > 0; end -= count) {
        count = count_nodes(model, graph, end - 1);
        if (memchr(&visits[end - count], true, count))
            CZ_TRY(run_node(model, slot, unit, end - count, count, true, err));
    }
    return CZ_OK;
}
