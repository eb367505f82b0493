/* Each unit as a list of steps, which read and write the unit's values. The tensors, the layout of
 * the activations, the forward and the backward all follow from it.
 *
 * Every unit but the embedding starts with a norm of the residual stream. So an encoder's unit
 * starts with the norm that ends the block before, and only the stream crosses between units. */
#ifndef CZ_TRAIN_MODEL_GRAPH_H
#define CZ_TRAIN_MODEL_GRAPH_H

#include "train/model/graph_build.h"

#define CZ_MAX_STEPS 12
#define CZ_NO_TENSOR SIZE_MAX

typedef enum cz_value {
    CZ_VALUE_NONE,
    CZ_VALUE_INPUT, /* The residual stream, before the unit. */
    CZ_VALUE_INPUT_STATS,
    CZ_VALUE_INPUT_NORMED,
    CZ_VALUE_NORMED_STREAM, /* A norm's result in fp32, which no backward reads. */
    CZ_VALUE_QKV,
    CZ_VALUE_LOG_SUMS,
    CZ_VALUE_ATTENDED,
    CZ_VALUE_MIDDLE, /* The input of the unit's second norm. */
    CZ_VALUE_MIDDLE_STATS,
    CZ_VALUE_MIDDLE_NORMED,
    CZ_VALUE_HIDDEN_SUM, /* Before the activation function. */
    CZ_VALUE_HIDDEN,
    CZ_VALUE_POOLED,
    CZ_VALUE_RESULT, /* A classifier's logits, or a sentence's vector. */
    /* Of the adapters of the first step and its siblings; those of the other steps follow. */
    CZ_VALUE_LOW,
    CZ_VALUE_OUTPUT = CZ_VALUE_LOW + CZ_MAX_STEPS, /* The next unit's input. */
    CZ_VALUE_COUNT,
} cz_value;

/* The rooms for the gradients on their way down, which all units share. */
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

typedef struct cz_value_form {
    size_t width;   /* 0: the unit has no such value. */
    bool is_fp32;   /* Otherwise it has the ops' activation type. */
    bool is_pooled; /* There is one for each row, not for each token. */
    cz_grad grad;
} cz_value_form;

typedef enum cz_step_kind {
    CZ_STEP_EMBED,
    CZ_STEP_NORM,
    CZ_STEP_LINEAR,
    CZ_STEP_ROTATE,
    CZ_STEP_ATTEND,
    CZ_STEP_GATE,
    CZ_STEP_POOL,
    CZ_STEP_PREDICT, /* The loss of tokens. It is its own backward. */
    CZ_STEP_ANSWER,  /* The loss of examples. Likewise. */
} cz_step_kind;

/* What a tensor is to its step. */
typedef enum cz_part {
    CZ_PART_WEIGHT, /* Or the token table. */
    CZ_PART_BIAS,
    CZ_PART_LORA_A,
    CZ_PART_LORA_B,
    CZ_PART_POSITIONS,
    CZ_PART_TYPES,
    CZ_PART_COUNT,
} cz_part;

typedef struct cz_step {
    cz_step_kind kind;
    cz_model_module module;
    size_t tensors[CZ_PART_COUNT];
    cz_value in;
    cz_value out;
    cz_value stream; /* A linear layer's residual, or a norm's result in fp32. */
    /* For the backward: a norm's stats, attention's log sums, or a linear layer's sum. */
    cz_value aside;
    cz_value low;
    /* A linear layer may write a part of `out` and of `low`, and its siblings the rest. */
    size_t low_begin;
    size_t out_begin;
    size_t out_width;
    bool is_transposed;
    bool adds_to_in; /* The input has a gradient already when this step's backward comes. */
    cz_activation activation;
    double dropout;
} cz_step;

struct cz_unit_graph {
    size_t n_steps;
    cz_step steps[CZ_MAX_STEPS];
    cz_value_form values[CZ_VALUE_COUNT];
};

#define CZ_N_GATE_LAYERS 3

/* The two layers that make a gate's input, and the one that takes its output. */
static inline const cz_step *cz_gate_layer(const cz_step *gate, size_t index)
{
    return index < 2 ? gate - 2 + index : gate + 1;
}

/* Adapters have sites of their own, so that they change none of the other masks. */
static inline uint64_t cz_dropout_site(size_t unit, cz_model_module module, bool of_adapter)
{
    return 2 * ((uint64_t)unit * CZ_MODULE_COUNT + module) + of_adapter;
}

#endif
