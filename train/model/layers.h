/* The layers of the one transformer, from which a family builds its block. Each call adds nodes to
 * the graph of a unit, and their tensors to the model's list. The sizes, biases and dropout come
 * from the config, and a family may change a node that is returned. */
#ifndef CZ_TRAIN_MODEL_LAYERS_H
#define CZ_TRAIN_MODEL_LAYERS_H

#include "train/model/modules.h"

typedef struct cz_graph_builder {
    const cz_model_config *config;
    cz_module_list list;
    cz_unit_graph *graph; /* Of the list's unit. */
} cz_graph_builder;

/* Of the block that is being built, from 0. */
static inline size_t cz_block_index(const cz_graph_builder *b)
{
    return b->list.unit - 1;
}

/* A block is branches, from CZ_GRAPH_INPUT to the result of its last node. Each starts with one of
 * these norms, and reads the node's `out`. Its residual is the `in` of a pre-norm, or the `stream`
 * of a post-norm. */
cz_graph_node *cz_layer_pre_norm(cz_graph_builder *b, cz_model_module module, cz_graph_value in);
cz_graph_node *cz_layer_post_norm(cz_graph_builder *b, cz_model_module module, cz_graph_value in);

/* The queries, keys and values side by side, from three linear layers or from one. */
cz_graph_value cz_layer_qkv(cz_graph_builder *b, cz_graph_value in);
cz_graph_value cz_layer_fused_qkv(cz_graph_builder *b, cz_graph_value in);
/* These work in place, on each head of the queries and keys. */
void cz_layer_head_norms(cz_graph_builder *b, cz_graph_value qkv);
cz_graph_node *cz_layer_rotary(cz_graph_builder *b, cz_graph_value qkv);
cz_graph_node *cz_layer_attention(cz_graph_builder *b, cz_graph_value qkv);

/* The MLP's hidden layer: activation(up), or activation(gate) * up from two layers or from one. */
cz_graph_value cz_layer_mlp_in(cz_graph_builder *b, cz_graph_value in);
cz_graph_value cz_layer_gated_mlp_in(cz_graph_builder *b, cz_graph_value in);
cz_graph_value cz_layer_fused_gated_mlp_in(cz_graph_builder *b, cz_graph_value in);

/* These end a branch: their `out` is the residual stream. If `residual` is CZ_GRAPH_NONE, it goes
 * to cz_layer_closing_norm() instead, which adds it to the stream and returns the sum. */
cz_graph_node *cz_layer_attention_out(cz_graph_builder *b, cz_graph_value in,
                                      cz_graph_value residual);
cz_graph_node *cz_layer_mlp_out(cz_graph_builder *b, cz_graph_value in, cz_graph_value residual);
cz_graph_value cz_layer_closing_norm(cz_graph_builder *b, cz_model_module module, cz_graph_value in,
                                     cz_graph_value residual);

/* The pieces of those layers, for the embedding and the heads. */

typedef enum cz_norm_outputs {
    CZ_NORM_TO_ACTIVATION, /* The node's `out`, for a linear layer. */
    CZ_NORM_TO_STREAM,     /* The node's `stream`, in fp32. */
    CZ_NORM_TO_BOTH,
} cz_norm_outputs;

/* `in` is fp32. */
cz_graph_node *cz_layer_norm(cz_graph_builder *b, cz_model_module module, cz_graph_value in,
                             cz_norm_outputs outputs);
/* Define `out` first, since its form gives the layer's width. */
cz_graph_node *cz_layer_linear(cz_graph_builder *b, cz_model_module module, cz_graph_value in,
                               cz_graph_value out, bool has_bias);
void cz_layer_activation(cz_graph_builder *b, cz_graph_node *linear, cz_activation activation);

/* These make a new value. */
cz_graph_value cz_graph_define(cz_graph_builder *b, cz_graph_value_form form);
cz_graph_value cz_graph_define_stream(cz_graph_builder *b);

/* A node with no tensors yet. The first is in no graph. */
cz_graph_node cz_graph_blank_node(cz_graph_node_kind kind, cz_model_module module,
                                  cz_graph_value in, cz_graph_value out);
cz_graph_node *cz_graph_add_node(cz_graph_builder *b, cz_graph_node_kind kind,
                                 cz_model_module module, cz_graph_value in, cz_graph_value out);

#endif
