#include "train/model/layers.h"

#include <assert.h>
#include <math.h>

cz_graph_node cz_graph_blank_node(cz_graph_node_kind kind, cz_model_module module,
                                  cz_graph_value in, cz_graph_value out)
{
    cz_graph_node node = {.kind = kind, .module = module, .in = in, .out = out};
    for (cz_param_role role = 0; role < CZ_PARAM_ROLE_COUNT; role++)
        node.tensors[role] = CZ_NO_TENSOR;
    return node;
}

cz_graph_node *cz_graph_add_node(cz_graph_builder *b, cz_graph_node_kind kind,
                                 cz_model_module module, cz_graph_value in, cz_graph_value out)
{
    assert(b->graph->n_nodes < CZ_MAX_NODES);
    cz_graph_node *node = &b->graph->nodes[b->graph->n_nodes++];
    *node = cz_graph_blank_node(kind, module, in, out);
    return node;
}

cz_graph_value cz_graph_define(cz_graph_builder *b, cz_graph_value value, cz_graph_value_form form)
{
    b->graph->values[value] = form;
    return value;
}

cz_graph_value cz_graph_define_stream(cz_graph_builder *b, cz_graph_value value)
{
    return cz_graph_define(b, value,
                           (cz_graph_value_form){b->config->width, true, false, CZ_GRAD_STREAM});
}

static cz_graph_value define_activation(cz_graph_builder *b, cz_graph_value value, size_t width,
                                        cz_grad grad)
{
    return cz_graph_define(b, value, (cz_graph_value_form){.width = width, .grad = grad});
}

cz_graph_node *cz_layer_norm(cz_graph_builder *b, cz_model_module module, cz_graph_value in,
                             cz_norm_outputs outputs)
{
    const bool is_first = in == CZ_GRAPH_INPUT;
    const cz_graph_value_form stats = {.width = sizeof(cz_norm_stats) / sizeof(float),
                                       .is_fp32 = true};
    cz_graph_node *node =
        cz_graph_add_node(b, CZ_NODE_NORM, module, cz_graph_define_stream(b, in), CZ_GRAPH_NONE);
    node->saved =
        cz_graph_define(b, is_first ? CZ_GRAPH_INPUT_STATS : CZ_GRAPH_MIDDLE_STATS, stats);
    if (outputs != CZ_NORM_TO_STREAM)
        node->out = define_activation(b, is_first ? CZ_GRAPH_INPUT_NORMED : CZ_GRAPH_MIDDLE_NORMED,
                                      b->config->width, CZ_GRAD_NARROW);
    if (outputs != CZ_NORM_TO_ACTIVATION)
        node->stream = cz_graph_define_stream(b, CZ_GRAPH_NORMED_STREAM);
    node->norm = b->config->family->norm;
    cz_add_norm(&b->list, node);
    return node;
}

cz_graph_node *cz_layer_pre_norm(cz_graph_builder *b, cz_model_module module, cz_graph_value in)
{
    cz_graph_node *node = cz_layer_norm(b, module, in, CZ_NORM_TO_ACTIVATION);
    node->adds_to_in = true;
    return node;
}

cz_graph_node *cz_layer_post_norm(cz_graph_builder *b, cz_model_module module, cz_graph_value in)
{
    return cz_layer_norm(b, module, in, CZ_NORM_TO_BOTH);
}

typedef struct sibling {
    cz_model_module module;
    size_t width;
} sibling;

/* Linear layers that read `in`, and write `out` side by side. Returns the first. */
static cz_graph_node *add_siblings(cz_graph_builder *b, const sibling *layers, size_t count,
                                   cz_graph_value in, cz_graph_value out, bool has_bias)
{
    const cz_graph_value_form from = b->graph->values[in];
    const cz_graph_value low = (cz_graph_value)(CZ_GRAPH_LOW + b->graph->n_nodes);
    cz_graph_node *nodes = &b->graph->nodes[b->graph->n_nodes];
    for (size_t i = 0, out_begin = 0; i < count; out_begin += layers[i++].width) {
        cz_graph_node *node = cz_graph_add_node(b, CZ_NODE_LINEAR, layers[i].module, in, out);
        node->out_begin = out_begin;
        node->out_width = layers[i].width;
        node->adds_to_in = i + 1 < count;
    }
    cz_add_linears(&b->list, from.width, has_bias, nodes, count);
    for (size_t i = 0; i < count; i++) {
        if (nodes[i].tensors[CZ_PARAM_ROLE_LORA_A] == CZ_NO_TENSOR)
            continue;
        nodes[i].low_begin = b->graph->values[low].width;
        const size_t width = nodes[i].low_begin + b->config->lora.rank;
        nodes[i].low = cz_graph_define(
            b, low, (cz_graph_value_form){width, false, from.is_pooled, CZ_GRAD_LOW});
    }
    return nodes;
}

cz_graph_node *cz_layer_linear(cz_graph_builder *b, cz_model_module module, cz_graph_value in,
                               cz_graph_value out, bool has_bias)
{
    return add_siblings(b, &(sibling){module, b->graph->values[out].width}, 1, in, out, has_bias);
}

void cz_layer_activation(cz_graph_builder *b, cz_graph_node *linear, cz_activation activation)
{
    const cz_graph_value_form sum = {.width = linear->out_width,
                                     .is_pooled = b->graph->values[linear->in].is_pooled};
    linear->activation = activation;
    if (activation != CZ_ACTIVATION_NONE)
        linear->saved = cz_graph_define(b, CZ_GRAPH_HIDDEN_SUM, sum);
}

/* The linear layer that ends a branch. */
static cz_graph_node *add_to_residual(cz_graph_builder *b, cz_model_module module,
                                      cz_graph_value in, cz_graph_value residual,
                                      cz_graph_value out, bool has_bias)
{
    cz_graph_node *node = cz_layer_linear(b, module, in, cz_graph_define_stream(b, out), has_bias);
    node->stream = residual;
    node->dropout = b->config->residual_dropout;
    return node;
}

static cz_graph_value define_qkv(cz_graph_builder *b)
{
    const cz_model_config *config = b->config;
    const size_t width = (config->n_heads + 2 * config->n_kv_heads) * config->head_width;
    return define_activation(b, CZ_GRAPH_QKV, width, CZ_GRAD_WIDE);
}

cz_graph_value cz_layer_qkv(cz_graph_builder *b, cz_graph_value in)
{
    const cz_model_config *config = b->config;
    const sibling layers[] = {
        {CZ_MODULE_QUERY, config->n_heads * config->head_width},
        {CZ_MODULE_KEY, config->n_kv_heads * config->head_width},
        {CZ_MODULE_VALUE, config->n_kv_heads * config->head_width},
    };
    return add_siblings(b, layers, CZ_LENGTH(layers), in, define_qkv(b), config->has_qkv_bias)->out;
}

cz_graph_value cz_layer_fused_qkv(cz_graph_builder *b, cz_graph_value in)
{
    return cz_layer_linear(b, CZ_MODULE_QKV, in, define_qkv(b), b->config->has_qkv_bias)->out;
}

void cz_layer_rotary(cz_graph_builder *b, cz_graph_value qkv)
{
    cz_graph_add_node(b, CZ_NODE_ROTARY, CZ_MODULE_ATTENTION, qkv, qkv);
}

cz_graph_node *cz_layer_attention(cz_graph_builder *b, cz_graph_value qkv)
{
    const cz_model_config *config = b->config;
    const cz_graph_value_form lse = {.width = config->n_heads, .is_fp32 = true};
    const cz_graph_value out = define_activation(
        b, CZ_GRAPH_ATTENDED, config->n_heads * config->head_width, CZ_GRAD_NARROW);
    cz_graph_node *node = cz_graph_add_node(b, CZ_NODE_ATTENTION, CZ_MODULE_ATTENTION, qkv, out);
    node->saved = cz_graph_define(b, CZ_GRAPH_LSE, lse);
    node->scale = 1 / sqrt((double)config->head_width);
    node->dropout = config->attention_dropout;
    return node;
}

cz_graph_node *cz_layer_attention_out(cz_graph_builder *b, cz_graph_value in,
                                      cz_graph_value residual)
{
    return add_to_residual(b, CZ_MODULE_ATTENTION_OUT, in, residual, CZ_GRAPH_MIDDLE,
                           b->config->has_attention_out_bias);
}

cz_graph_value cz_layer_mlp_in(cz_graph_builder *b, cz_graph_value in)
{
    const cz_model_config *config = b->config;
    const cz_graph_value hidden =
        define_activation(b, CZ_GRAPH_HIDDEN, config->mlp_width, CZ_GRAD_WIDE);
    cz_graph_node *up = cz_layer_linear(b, CZ_MODULE_MLP_IN, in, hidden, config->has_mlp_bias);
    cz_layer_activation(b, up, config->activation);
    return hidden;
}

cz_graph_value cz_layer_gated_mlp_in(cz_graph_builder *b, cz_graph_value in)
{
    const cz_model_config *config = b->config;
    const size_t width = config->mlp_width;
    const cz_graph_value sums = define_activation(b, CZ_GRAPH_HIDDEN_SUM, 2 * width, CZ_GRAD_WIDE);
    const cz_graph_value hidden = define_activation(b, CZ_GRAPH_HIDDEN, width, CZ_GRAD_GATED);
    const sibling layers[] = {{CZ_MODULE_MLP_GATE, width}, {CZ_MODULE_MLP_IN, width}};
    add_siblings(b, layers, CZ_LENGTH(layers), in, sums, config->has_mlp_bias);
    cz_graph_node *gate = cz_graph_add_node(b, CZ_NODE_GATE, CZ_MODULE_MLP_GATE, sums, hidden);
    gate->activation = config->activation;
    return hidden;
}

cz_graph_node *cz_layer_mlp_out(cz_graph_builder *b, cz_graph_value in, cz_graph_value residual)
{
    return add_to_residual(b, CZ_MODULE_MLP_OUT, in, residual, CZ_GRAPH_OUTPUT,
                           b->config->has_mlp_bias);
}
