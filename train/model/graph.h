/* Each unit as a list of nodes, which read and write the unit's values. The tensors, the layout of
 * the activations, the forward and the backward all follow from it.
 *
 * Every unit but the embedding starts with a norm of the residual stream. So an encoder's unit
 * starts with the norm that ends the block before, and only the stream crosses between units. */
#ifndef CZ_TRAIN_MODEL_GRAPH_H
#define CZ_TRAIN_MODEL_GRAPH_H

#include "train/model/tensors.h"

#define CZ_MAX_NODES 32
#define CZ_MAX_VALUES 64
#define CZ_NO_TENSOR SIZE_MAX

/* A unit's values are numbered as they are made, after these two. */
typedef unsigned cz_graph_value;
#define CZ_GRAPH_NONE 0U
#define CZ_GRAPH_INPUT 1U /* The residual stream, before the unit. */

/* The buffers that all units use in turn. */
typedef enum cz_shared_buffer {
    CZ_SHARED_SCRATCH,     /* For what lives within one unit: see train/model/scratch.h. */
    CZ_SHARED_STREAM_GRAD, /* The gradient of the residual stream. */
    CZ_SHARED_SUM_GRAD,    /* That of the sum of a linear layer whose output is fp32. */
    CZ_SHARED_LOW_GRAD,    /* That of adapters' `low`. */
    CZ_SHARED_EVEN_INPUT,  /* A unit's input, if no backward reads it. */
    CZ_SHARED_ODD_INPUT,
    CZ_N_SHARED_BUFFERS,
} cz_shared_buffer;

typedef struct cz_graph_value_form {
    size_t width;
    bool is_fp32;          /* Otherwise it has the ops' activation type. So has its gradient. */
    bool is_pooled;        /* There is one for each row, not for each token. */
    cz_shared_buffer grad; /* Where its gradient goes. */
} cz_graph_value_form;

typedef enum cz_graph_node_kind {
    CZ_NODE_EMBEDDING,
    CZ_NODE_NORM,
    CZ_NODE_LINEAR,
    CZ_NODE_HEAD_NORM,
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
    cz_graph_value residual; /* To which a linear layer or a norm adds its result. */
    cz_graph_value stream;   /* A norm's result in fp32. */
    /* For the backward: a norm's stats, attention's lse, a linear layer's sum, or the input that a
     * norm of heads overwrites. */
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
    size_t first_head; /* Of those that a norm of heads takes. */
    size_t rotary;     /* Which of the config's. */
    double scale;      /* Of attention's scores, or of the token embedding. */
    size_t window;     /* Of attention. 0: none. */
} cz_graph_node;

struct cz_unit_graph {
    size_t n_nodes;
    size_t n_values;
    cz_graph_node nodes[CZ_MAX_NODES]; /* A zeroed one follows the last. */
    cz_graph_value_form values[CZ_MAX_VALUES];
};

static inline const cz_graph_node *cz_last_node(const cz_unit_graph *graph)
{
    return &graph->nodes[graph->n_nodes - 1];
}

/* The next unit's input. The head has none. */
static inline cz_graph_value cz_graph_output(const cz_unit_graph *graph)
{
    const cz_graph_node *last = cz_last_node(graph);
    return last->kind == CZ_NODE_NORM ? last->stream : last->out;
}

static inline bool cz_is_loss(const cz_graph_node *node)
{
    return node->kind == CZ_NODE_LM_HEAD || node->kind == CZ_NODE_EXAMPLE_LOSS;
}

#define CZ_N_GATE_LAYERS 3

/* The two layers that make a gate's input, and the one that takes its output. Where one layer makes
 * all of the input, the first is the norm before it. */
static inline const cz_graph_node *cz_gate_layer(const cz_graph_node *gate, size_t index)
{
    return index < 2 ? gate - 2 + index : gate + 1;
}

/* Adapters have sites of their own, so that they change none of the other masks. */
static inline uint64_t cz_dropout_site(size_t unit, cz_model_module module, bool of_adapter)
{
    return 2 * ((uint64_t)unit * CZ_N_DROPOUT_MODULES + module) + of_adapter;
}

#endif
