/* Readers of the keys of config.json that several families have. */
#ifndef CZ_TRAIN_MODEL_STANDARD_KEYS_H
#define CZ_TRAIN_MODEL_STANDARD_KEYS_H

#include "train/model/config.h"
#include "train/model/members.h"

/* Far above any real model, and low enough that no size derived from them overflows. */
#define CZ_MAX_EMBEDDINGS ((size_t)1 << 24) /* Tokens, or positions. */
#define CZ_MAX_WIDTH ((size_t)1 << 16)
#define CZ_MAX_MLP_WIDTH ((size_t)1 << 19)

/* What a family's config class in transformers assumes for a missing key. */
typedef struct cz_key_defaults {
    size_t vocab_size;
    size_t n_positions;
    size_t n_blocks;
    size_t width;
    size_t n_heads;
    size_t n_kv_heads; /* 0: as many as `n_heads`. */
    size_t head_width; /* 0: the width, divided among the heads. */
    size_t mlp_width;
    cz_padding padding;
    double norm_eps; /* Of a decoder. 0: 1e-6. */
} cz_key_defaults;

/* The sizes, from "vocab_size" to "intermediate_size", with "pad_token_id" and "hidden_act". */
cz_status cz_keys_read_standard(const cJSON *root, const cz_key_defaults *defaults,
                                cz_model_config *config, cz_error *err);

/* Those, and what decoders like Llama have too: "num_key_value_heads", "head_dim", "rms_norm_eps"
 * and "attention_dropout". */
cz_status cz_keys_read_decoder(const cJSON *root, const cz_key_defaults *defaults,
                               cz_model_config *config, cz_error *err);

/* For a model whose layers all rotate alike. Read the decoder's keys first. */
cz_status cz_keys_read_rotary(const cJSON *root, cz_model_config *config, cz_error *err);

cz_status cz_keys_read_attention_bias(const cJSON *root, cz_model_config *config, cz_error *err);

/* "sliding_window", which is `fallback` if it is missing, and 0 if it is null. */
cz_status cz_keys_read_window(const cJSON *root, size_t fallback, cz_model_config *config,
                              cz_error *err);

/* Lets attention slide in the blocks from `first` on. */
void cz_keys_slide_from(cz_model_config *config, size_t first);

/* "layer_types", if it is there, says anew which blocks slide. Set `window` first. */
cz_status cz_keys_read_layer_types(const cJSON *root, cz_model_config *config, cz_error *err);

/* For a family with cz_layer_head_norms(). */
cz_status cz_keys_check_normed_heads(const cz_model_config *config, cz_error *err);

/* Gives every head its own keys and values, and every linear layer a bias. */
void cz_keys_set_plain_layers(cz_model_config *config);

cz_status cz_keys_check_divides(const char *dividend_key, size_t dividend, const char *divisor_key,
                                size_t divisor, cz_error *err);

#endif
