/* The names that many decoders have taken over from Llama, and what their files include. */
#ifndef CZ_TRAIN_MODEL_FAMILIES_LLAMA_H
#define CZ_TRAIN_MODEL_FAMILIES_LLAMA_H

#include "train/model/families/list.h"
#include "train/model/layers.h"
#include "train/model/standard_keys.h"

/* clang-format off */
#define CZ_LLAMA_MODULES \
    [CZ_MODULE_TOKENS] = "embed_tokens", \
    [CZ_MODULE_OUTER_NORM] = "norm", \
    [CZ_MODULE_EDGE_NORM] = "input_layernorm", \
    [CZ_MODULE_ATTENTION_OUT] = "self_attn.o_proj", \
    [CZ_MODULE_MLP_OUT] = "mlp.down_proj", \
    [CZ_MODULE_LM_HEAD] = "lm_head", \
    [CZ_MODULE_CLASSIFIER] = "score"

#define CZ_LLAMA_SPLIT_LAYERS \
    [CZ_MODULE_QUERY] = "self_attn.q_proj", \
    [CZ_MODULE_KEY] = "self_attn.k_proj", \
    [CZ_MODULE_VALUE] = "self_attn.v_proj", \
    [CZ_MODULE_MLP_GATE] = "mlp.gate_proj", \
    [CZ_MODULE_MLP_IN] = "mlp.up_proj"

/* Of a cz_family. */
#define CZ_NAMED_LIKE_LLAMA \
    .base = "model.", \
    .blocks = "layers", \
    .tied_weight = CZ_PEFT_MODEL "lm_head.weight", \
    .body_prefixes = {"embed_tokens.", "layers.", "norm."}, \
    .head_prefixes = {"lm_head.", "score.", "qa_outputs."}
/* clang-format on */

#endif
