/* The model's parameters. Declare them to the engine in this order, so that the indices agree.
 *
 *   unit 0                the embedding
 *   units 1 to n_blocks   the blocks
 *   unit n_blocks + 1     the last norm and the head
 *   unit n_blocks + 2     the token embedding, if the head is tied to it; no calls of its own */
#ifndef CZ_TRAIN_MODEL_TENSORS_H
#define CZ_TRAIN_MODEL_TENSORS_H

#include "train/model/config.h"

#define CZ_MAX_TENSOR_NAME 160

/* When a tensor starts from the seed though the model has a file of weights. */
typedef enum cz_novelty {
    CZ_NEW_NEVER,
    CZ_NEW_BUT_FOR_LORA, /* As CZ_NEW_NEVER, since an adapter's file would lack it. */
    CZ_NEW_IF_MISSING,
    CZ_NEW_IF_MISFIT, /* Also if the file's has another shape. */
    CZ_NEW_ADAPTER,   /* If it is missing, which is too usual to announce. */
} cz_novelty;

typedef struct cz_model_tensor {
    char name[CZ_MAX_TENSOR_NAME]; /* As in transformers' state_dict(), or with LoRA in PEFT's. */
    const char *tied_name;         /* NULL, or its second name there. It is static. */
    cz_shape shape;
    size_t unit;
    bool no_decay; /* The Trainer exempts it from weight decay. */
    /* It starts false, but with LoRA true for all except the adapters and the copies. Set
     * it as the engine is told. */
    bool frozen;
    cz_novelty novelty;
    bool is_parted; /* The embedding and the head, if a model's file may hold one for both. */
    /* A new one is normal with this mean and deviation, or uniform within the bound if that is not
     * 0. A row for padding is 0. */
    double init_mean;
    double init_deviation;
    double init_bound;
    cz_padding padding;
} cz_model_tensor;

typedef struct cz_unit_graph cz_unit_graph;

/* In the order of first use in the forward pass, where sibling layers count as one. */
typedef struct cz_model_tensors {
    cz_model_tensor *items; /* Release it with free(). */
    size_t count;
    /* The graphs of units 0 to cz_head_unit(). They are freed with the original `items`, and hold
     * only indices, so a copy of `items` may use them too. */
    const cz_unit_graph *graphs;
} cz_model_tensors;

enum {
    CZ_TOKEN_EMBEDDING /* The first tensor. */
};

static inline size_t cz_head_unit(const cz_model_config *config)
{
    return config->n_blocks + 1;
}

static inline bool cz_head_is_tied(const cz_model_config *config)
{
    return config->tied_head && cz_task_predicts_tokens(config->task);
}

#endif
