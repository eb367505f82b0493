/* Each unit as a list of nodes, which read and write the unit's values. The tensors, the layout of
 * the activations, the forward and the backward all follow from it.
 *
 * Every unit but the embedding starts with a norm of the residual stream. So an encoder's unit
 * starts with the norm that ends the block before, and only the stream crosses between units. */
#ifndef CZ_TRAIN_MODEL_GRAPH_H
#define CZ_TRAIN_MODEL_GRAPH_H

#include "train/model/tensors.h"

#define CZ_MAX_NODES 12
#define CZ_NO_TENSOR SIZE_MAX

typedef enum cz_graph_value {
    CZ_GRAPH_NONE,
    CZ_GRAPH_INPUT, /* The residual stream, before the unit. */
    CZ_GRAPH_INPUT_STATS,
    CZ_GRAPH_INPUT_NORMED,
    CZ_GRAPH_NORMED_STREAM, /* A norm's result in fp32, which no backward reads. */
    CZ_GRAPH_QKV,
    CZ_GRAPH_LSE,
    CZ_GRAPH_ATTENDED,
    CZ_GRAPH_MIDDLE, /* The input of the unit's second norm. */
    CZ_GRAPH_MIDDLE_STATS,
    CZ_GRAPH_MIDDLE_NORMED,
    CZ_GRAPH_HIDDEN_SUM, /* Before the activation function. */
    CZ_GRAPH_HIDDEN,
    CZ_GRAPH_POOLED,
    CZ_GRAPH_RESULT, /* A classifier's logits, or a sentence's vector. */
    /* The `low` of LoRA (see cz_adapter_op): add the index of the node, or of its first sibling. */
    CZ_GRAPH_LOW,
    CZ_GRAPH_OUTPUT = CZ_GRAPH_LOW + CZ_MAX_NODES, /* The next unit's input. */
    CZ_GRAPH_COUNT,
} cz_graph_value;

/* The buffers for the gradients of activations. All units use the same ones. */
typedef enum cz_grad {
    CZ_GRAD_NONE,
    CZ_GRAD_STREAM, /* Of the residual stream. */
    CZ_GRAD_BRANCH, /* Of the sum of a linear layer whose output is fp32. */
    CZ_GRAD_NARROW, /* Of a norm's or attention's output. */
    CZ_GRAD_WIDE,   /* Of the queries, keys and values, or of the MLP's first layer. */
    CZ_GRAD_GATED,  /* Of a gate's output. */
    CZ_GRAD_LOW,    /* Of adapters' `low`. */
    CZ_GRAD_RESULT,
    CZ_GRAD_COUNT,
} cz_grad;

typedef struct cz_graph_value_form {
    size_t width;   /* 0: the unit has no such value. */
    bool is_fp32;   /* Otherwise it has the ops' activation type. */
    bool is_pooled; /* There is one for each row, not for each token. */
    cz_grad grad;
} cz_graph_value_form;

typedef enum cz_graph_node_kind {
    CZ_NODE_EMBEDDING,
    CZ_NODE_NORM,
    CZ_NODE_LINEAR,
    CZ_NODE_ROTARY,
    CZ_NODE_ATTENTION,
    CZ_NODE_GATE,
    CZ_NODE_POOL,
    CZ_NODE_LM_HEAD,      /* The loss of tokens. It is its own backward. */
    CZ_NODE_EXAMPLE_LOSS, /* The loss of examples. Likewise. */
} cz_graph_node_kind;

/* What a tensor is to its node. */
typedef enum cz_param_role {
    CZ_PARAM_ROLE_WEIGHT, /* Or the token embedding. */
    CZ_PARAM_ROLE_BIAS,
    CZ_PARAM_ROLE_LORA_A,
    CZ_PARAM_ROLE_LORA_B,
    CZ_PARAM_ROLE_POSITIONS,
    CZ_PARAM_ROLE_TYPES,
    CZ_PARAM_ROLE_COUNT,
} cz_param_role;

typedef struct cz_graph_node {
    cz_graph_node_kind kind;
    cz_model_module module;
    size_t tensors[CZ_PARAM_ROLE_COUNT];
    cz_graph_value in;
    cz_graph_value out;
    cz_graph_value stream; /* A linear layer's residual, or a norm's result in fp32. */
    /* For the backward: a norm's stats, attention's lse, or a linear layer's sum. */
    cz_graph_value saved;
    cz_graph_value low; /* Of a linear layer's adapter. */
    /* A linear layer may write a part of `out` and of `low`, and its siblings the rest. */
    size_t low_begin;
    size_t out_begin;
    size_t out_width;
    bool is_transposed;
    bool adds_to_in; /* The input has a gradient already when this node's backward comes. */
    cz_activation activation;
    double dropout;
    cz_norm_kind norm;
    double scale;  /* Of attention's scores. */
    size_t window; /* Of attention. 0: none. */
} cz_graph_node;

struct cz_unit_graph {
    size_t n_nodes;
    cz_graph_node nodes[CZ_MAX_NODES];
    cz_graph_value_form values[CZ_GRAPH_COUNT];
};

#define CZ_N_GATE_LAYERS 3

/* The two layers that make a gate's input, and the one that takes its output. */
static inline const cz_graph_node *cz_gate_layer(const cz_graph_node *gate, size_t index)
{
    return index < 2 ? gate - 2 + index : gate + 1;
}

/* Adapters have sites of their own, so that they change none of the other masks. */
static inline uint64_t cz_dropout_site(size_t unit, cz_model_module module, bool of_adapter)
{
    return 2 * ((uint64_t)unit * CZ_MODULE_COUNT + module) + of_adapter;
}

#endif
