/* A family of models, such as Llama: all that sets it apart within the one transformer.
 * train/model/families/ has a file for each, and its list.h says how to add one. */
#ifndef CZ_TRAIN_MODEL_FAMILY_H
#define CZ_TRAIN_MODEL_FAMILY_H

#include "core/error.h"
#include "train/task.h"

struct cJSON;
struct cz_graph_builder;
struct cz_graph_node;
struct cz_model_config;

/* The places in a transformer that a family may name. Dropout masks depend on these numbers. */
typedef enum cz_model_module {
    /* Of the bare model. */
    CZ_MODULE_TOKENS,
    CZ_MODULE_POSITIONS, /* Learnt positions. Rotary ones have no tensor. */
    CZ_MODULE_TYPES,
    CZ_MODULE_OUTER_NORM, /* After a decoder's last block, or before an encoder's first. */
    CZ_MODULE_POOLER,
    /* Of each block. */
    CZ_MODULE_EDGE_NORM, /* At the start of a decoder's block, or at the end of an encoder's. */
    CZ_MODULE_QKV,       /* In place of the next three. */
    CZ_MODULE_QUERY,
    CZ_MODULE_KEY,
    CZ_MODULE_VALUE,
    CZ_MODULE_ATTENTION,
    CZ_MODULE_ATTENTION_OUT,
    CZ_MODULE_MIDDLE_NORM, /* Between the attention and the MLP. */
    CZ_MODULE_MLP_GATE,
    CZ_MODULE_MLP_IN, /* Or both of these in one. */
    CZ_MODULE_MLP_OUT,
    /* Of the heads. */
    CZ_MODULE_LM_DENSE,
    CZ_MODULE_LM_NORM,
    CZ_MODULE_LM_HEAD,
    CZ_MODULE_POOL,
    CZ_MODULE_CLASSIFIER_DENSE,
    CZ_MODULE_CLASSIFIER,
    CZ_N_DROPOUT_MODULES,
    /* Of each block, and without dropout. */
    CZ_MODULE_QUERY_NORM = CZ_N_DROPOUT_MODULES,
    CZ_MODULE_KEY_NORM,
    CZ_MODULE_ATTENTION_OUT_NORM,
    CZ_MODULE_MLP_OUT_NORM,
    CZ_MODULE_COUNT,
} cz_model_module;

static inline bool cz_is_in_head(cz_model_module module)
{
    return module >= CZ_MODULE_LM_DENSE && module <= CZ_MODULE_CLASSIFIER;
}

typedef enum cz_norm_kind {
    CZ_LAYER_NORM,
    CZ_RMS_NORM,               /* It has no bias. */
    CZ_ZERO_CENTERED_RMS_NORM, /* It multiplies by 1 + weight. */
} cz_norm_kind;

static inline float cz_weight_offset(cz_norm_kind kind)
{
    return kind == CZ_ZERO_CENTERED_RMS_NORM ? 1.0F : 0.0F;
}

#define CZ_PEFT_MODEL "base_model.model."

/* Adds nodes after `last`, and returns the last that it added. */
typedef struct cz_graph_node *cz_head_builder(struct cz_graph_builder *b,
                                              struct cz_graph_node *last);

typedef struct cz_family {
    const char *type; /* The "model_type" of config.json. */
    bool is_encoder;  /* Its attention is not causal, and a norm follows each branch. */
    bool has_conv1d;  /* Its blocks' weights are [in, out], as in transformers' Conv1D. */
    /* Its models still name code of their own in "auto_map", which transformers has taken in. */
    bool ignores_auto_map;
    cz_norm_kind norm; /* What a norm's node starts with. */

    /* Its classes in transformers. */
    const char *classes[CZ_TASK_UNDECIDED]; /* NULL for a task that it cannot do. */
    const char *pretraining_class;          /* NULL, or another class with the masked-lm head. */

    /* Its tensors' names. */
    const char *base;   /* The bare model's name within a model that has a head. */
    const char *blocks; /* The name of the list of blocks. */
    /* By cz_model_module: the name within the bare model, a block or the whole model. NULL for a
     * module that the family lacks, or that has no tensors. */
    const char *const *modules;
    /* The second names of tied tensors, as PEFT has them: CZ_PEFT_MODEL comes first. */
    const char *tied_weight;
    const char *tied_bias;
    const char *lora_targets[3]; /* PEFT's default, and then NULL. */
    /* How a name in a file of weights starts, once the modules that wrap the model are cut off. The
     * heads include those that czero lacks. Each list ends with NULL. */
    const char *body_prefixes[5];
    const char *head_prefixes[5];

    /* Sets the family's defaults, and reads its keys. train/model/config.c reads the keys that all
     * families have. */
    cz_status (*read_config)(const struct cJSON *root, struct cz_model_config *config,
                             cz_error *err);

    /* Adds the nodes of one block, with the calls of train/model/layers.h. */
    void (*build_block)(struct cz_graph_builder *b);
    /* Optional: each adds the layers between the last norm, or the pooling, and the head's last
     * linear layer. Without one, the head is that linear layer alone. */
    cz_head_builder *build_lm_transform;
    cz_head_builder *build_pooler;
} cz_family;

#endif
