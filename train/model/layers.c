#include "train/model/layers.h"

#include <assert.h>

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
    assert(b->graph->n_nodes + 1 < CZ_MAX_NODES);
    cz_graph_node *node = &b->graph->nodes[b->graph->n_nodes++];
    *node = cz_graph_blank_node(kind, module, in, out);
    return node;
}

cz_graph_value cz_graph_define(cz_graph_builder *b, cz_graph_value_form form)
{
    assert(b->graph->n_values < CZ_MAX_VALUES);
    b->graph->values[b->graph->n_values] = form;
    return (cz_graph_value)b->graph->n_values++;
}

cz_graph_value cz_graph_define_stream(cz_graph_builder *b)
{
    return cz_graph_define(
        b, (cz_graph_value_form){b->config->width, true, false, CZ_SHARED_STREAM_GRAD});
}

static cz_graph_value define_activation(cz_graph_builder *b, size_t width)
{
    return cz_graph_define(b, (cz_graph_value_form){.width = width});
}

static cz_graph_value define_floats(cz_graph_builder *b, size_t width)
{
    return cz_graph_define(b, (cz_graph_value_form){.width = width, .is_fp32 = true});
}

cz_graph_node *cz_layer_norm(cz_graph_builder *b, cz_model_module module, cz_graph_value in,
                             cz_norm_outputs outputs)
{
    cz_graph_node *node = cz_graph_add_node(b, CZ_NODE_NORM, module, in, CZ_GRAPH_NONE);
    node->saved = define_floats(b, sizeof(cz_norm_stats) / sizeof(float));
    if (outputs != CZ_NORM_TO_STREAM)
        node->out = define_activation(b, b->config->width);
    if (outputs != CZ_NORM_TO_ACTIVATION)
        node->stream = cz_graph_define_stream(b);
    node->norm = b->config->family->norm;
    cz_add_norm(&b->list, b->config->width, node);
    return node;
}

cz_graph_value cz_layer_closing_norm(cz_graph_builder *b, cz_model_module module, cz_graph_value in,
                                     cz_graph_value residual)
{
    cz_graph_node *node = cz_layer_norm(b, module, in, CZ_NORM_TO_STREAM);
    node->residual = residual;
    return node->stream;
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
    cz_graph_value low = CZ_GRAPH_NONE;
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
        if (low == CZ_GRAPH_NONE)
            low = cz_graph_define(
                b, (cz_graph_value_form){0, false, from.is_pooled, CZ_SHARED_LOW_GRAD});
        nodes[i].low = low;
        nodes[i].low_begin = b->graph->values[low].width;
        b->graph->values[low].width += b->config->lora.rank;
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
        linear->saved = cz_graph_define(b, sum);
}

static cz_graph_node *end_branch(cz_graph_builder *b, cz_model_module module, cz_graph_value in,
                                 cz_graph_value residual, bool has_bias)
{
    const cz_graph_value out =
        residual == CZ_GRAPH_NONE ? define_floats(b, b->config->width) : cz_graph_define_stream(b);
    cz_graph_node *node = cz_layer_linear(b, module, in, out, has_bias);
    node->residual = residual;
    node->dropout = b->config->residual_dropout;
    return node;
}

static cz_graph_value define_qkv(cz_graph_builder *b)
{
    const cz_model_config *config = b->config;
    const size_t width = (config->n_heads + 2 * config->n_kv_heads) * config->head_width;
    return define_activation(b, width);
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

static void add_head_norm(cz_graph_builder *b, cz_model_module module, cz_graph_value qkv,
                          size_t first_head, size_t n_heads)
{
    cz_graph_node *node = cz_graph_add_node(b, CZ_NODE_HEAD_NORM, module, qkv, qkv);
    node->first_head = first_head;
    node->saved = define_activation(b, n_heads * b->config->head_width);
    node->norm = b->config->family->norm;
    assert(node->norm != CZ_LAYER_NORM);
    cz_add_norm(&b->list, b->config->head_width, node);
}

void cz_layer_head_norms(cz_graph_builder *b, cz_graph_value qkv)
{
    add_head_norm(b, CZ_MODULE_QUERY_NORM, qkv, 0, b->config->n_heads);
    add_head_norm(b, CZ_MODULE_KEY_NORM, qkv, b->config->n_heads, b->config->n_kv_heads);
}

cz_graph_node *cz_layer_rotary(cz_graph_builder *b, cz_graph_value qkv)
{
    return cz_graph_add_node(b, CZ_NODE_ROTARY, CZ_MODULE_ATTENTION, qkv, qkv);
}

cz_graph_node *cz_layer_attention(cz_graph_builder *b, cz_graph_value qkv)
{
    const cz_model_config *config = b->config;
    const cz_graph_value out = define_activation(b, config->n_heads * config->head_width);
    cz_graph_node *node = cz_graph_add_node(b, CZ_NODE_ATTENTION, CZ_MODULE_ATTENTION, qkv, out);
    node->saved = define_floats(b, config->n_heads);
    node->scale = config->attention_scale;
    node->window = config->slides[cz_block_index(b)] ? config->window : 0;
    node->dropout = config->attention_dropout;
    return node;
}

cz_graph_node *cz_layer_attention_out(cz_graph_builder *b, cz_graph_value in,
                                      cz_graph_value residual)
{
    return end_branch(b, CZ_MODULE_ATTENTION_OUT, in, residual, b->config->has_attention_out_bias);
}

cz_graph_value cz_layer_mlp_in(cz_graph_builder *b, cz_graph_value in)
{
    const cz_model_config *config = b->config;
    const cz_graph_value hidden = define_activation(b, config->mlp_width);
    cz_graph_node *up = cz_layer_linear(b, CZ_MODULE_MLP_IN, in, hidden, config->has_mlp_bias);
    cz_layer_activation(b, up, config->activation);
    return hidden;
}

static cz_graph_value add_gate(cz_graph_builder *b, const sibling *layers, size_t count,
                               cz_graph_value in)
{
    const cz_model_config *config = b->config;
    const cz_graph_value sums = define_activation(b, 2 * config->mlp_width);
    const cz_graph_value hidden = define_activation(b, config->mlp_width);
    add_siblings(b, layers, count, in, sums, config->has_mlp_bias);
    cz_graph_node *gate = cz_graph_add_node(b, CZ_NODE_GATE, CZ_MODULE_MLP_GATE, sums, hidden);
    gate->activation = config->activation;
    return hidden;
}

cz_graph_value cz_layer_gated_mlp_in(cz_graph_builder *b, cz_graph_value in)
{
    const size_t width = b->config->mlp_width;
    const sibling layers[] = {{CZ_MODULE_MLP_GATE, width}, {CZ_MODULE_MLP_IN, width}};
    return add_gate(b, layers, CZ_LENGTH(layers), in);
}

cz_graph_value cz_layer_fused_gated_mlp_in(cz_graph_builder *b, cz_graph_value in)
{
    return add_gate(b, &(sibling){CZ_MODULE_MLP_IN, 2 * b->config->mlp_width}, 1, in);
}

cz_graph_node *cz_layer_mlp_out(cz_graph_builder *b, cz_graph_value in, cz_graph_value residual)
{
    return end_branch(b, CZ_MODULE_MLP_OUT, in, residual, b->config->has_mlp_bias);
}
