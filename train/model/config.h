/* The options of the one transformer, and reading them from a Hugging Face config.json. */
#ifndef CZ_TRAIN_MODEL_CONFIG_H
#define CZ_TRAIN_MODEL_CONFIG_H

#include "core/fs.h"
#include "train/model/family.h"
#include "train/model/rotary.h"
#include "train/ops/ops.h"

#define CZ_MAX_BLOCKS ((size_t)1 << 10)
#define CZ_MAX_ROTARIES 2
#define CZ_MAX_LABELS ((size_t)1 << 20)
#define CZ_MAX_LORA_RANK ((size_t)1 << 12)

/* LoRA, with PEFT's meaning of each setting. */
typedef struct cz_lora {
    size_t rank; /* 0: no adapters. */
    double alpha;
    double dropout;
    bool is_rank_stabilized; /* The scale is alpha over the root of the rank. */
    /* Endings of module names, or "all-linear", and then NULL. NULL: PEFT's for the family. */
    const char *const *targets;
    /* modules_to_save: endings of the modules that train whole, and then NULL. Or NULL. */
    const char *const *copies;
} cz_lora;

typedef struct cz_model_config {
    const cz_family *family;
    size_t vocab_size;
    size_t n_positions;    /* The longest row. */
    size_t first_position; /* Not 0 only in RoBERTa, whose positions start after the padding's. */
    cz_padding padding;    /* In the token embedding. */
    size_t n_blocks;
    size_t width;
    size_t n_heads;
    size_t n_kv_heads;
    size_t head_width;
    size_t mlp_width;
    size_t window; /* Of attention, in the blocks where it slides. 0: none. */
    bool slides[CZ_MAX_BLOCKS];
    cz_rotary rotaries[CZ_MAX_ROTARIES];
    bool has_qkv_bias;
    bool has_attention_out_bias;
    bool has_mlp_bias;
    cz_activation activation;
    double attention_scale; /* Of the scores. */
    bool scale_by_depth;    /* Also divide them by the block's number, counted from 1. */
    double embedding_scale; /* Of the tokens' embeddings. */
    bool tied_head;         /* The head's weight is the token embedding. */
    bool parts_head;        /* It is in the file, but LoRA trains a copy of one of the two. */
    double norm_eps;
    double embedding_dropout;
    double attention_dropout;
    double residual_dropout;
    double classifier_dropout;
    double init_deviation; /* Of random initial weights. */
    cz_dtype stored_dtype; /* In which the file says that the weights are; fp32 if it does not. */
    bool is_encoder;       /* The family's: its attention is not causal. */
    size_t n_types;        /* Of tokens, as in BERT's pairs; 0 if it knows none. */
    /* What the file's "architectures" was made for, or CZ_TASK_UNDECIDED if it has no head. */
    cz_train_task stored_task;
    const char *other_problem; /* NULL, or a "problem_type" that is not one label an example. */

    /* The run's choices. The caller sets them before it lists the tensors. */
    cz_train_task task; /* It starts as causal-lm, or masked-lm for an encoder. */
    size_t n_labels;    /* For classification. It starts as the file's. */
    cz_pooling pooling; /* For similarity. */
    cz_lora lora;       /* Through cz_model_set_lora(). */
} cz_model_config;

/* An option that would change the numbers is honoured, or refused by name. */
cz_status cz_model_config_load(const cz_fs *fs, const char *path, cz_model_config *out,
                               cz_error *err);

/* The class of transformers that the model is for its task, such as "RobertaForMaskedLM".
 * NULL if its family cannot do the task. */
const char *cz_model_class(const cz_model_config *config);

#endif
