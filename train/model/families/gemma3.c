/* Gemma 3, for text: a decoder with a norm at both ends of each branch, and norms of heads. Most of
 * its blocks have a sliding window, and rotary positions of their own. */
#include <math.h>

#include "train/model/families/llama.h"

enum {
    FULL_ROTARY,
    SLIDING_ROTARY
};

static const char *const modules[CZ_MODULE_COUNT] = {
    CZ_LLAMA_MODULES,
    CZ_LLAMA_SPLIT_LAYERS,
    [CZ_MODULE_QUERY_NORM] = "self_attn.q_norm",
    [CZ_MODULE_KEY_NORM] = "self_attn.k_norm",
    [CZ_MODULE_ATTENTION_OUT_NORM] = "post_attention_layernorm",
    [CZ_MODULE_MIDDLE_NORM] = "pre_feedforward_layernorm",
    [CZ_MODULE_MLP_OUT_NORM] = "post_feedforward_layernorm",
};

static const cz_key_defaults defaults = {
    .vocab_size = 262208,
    .n_positions = 131072,
    .n_blocks = 26,
    .width = 2304,
    .n_heads = 8,
    .n_kv_heads = 4,
    .head_width = 256,
    .mlp_width = 9216,
    .padding = {.exists = true, .index = 0},
};

static cz_status read_rotaries(const cJSON *root, cz_model_config *config, cz_error *err)
{
    const cJSON *by_type = cz_member_find_set(root, "rope_parameters");
    if (by_type && !cJSON_IsObject(by_type))
        return cz_member_refuse(by_type, CZ_ERR_CONFIG, "give an object for each layer type", err);
    cz_rotary_keys keys = {
        .root = root,
        .objects = {cz_member_find_set(root, "rope_scaling"),
                    cz_member_find_set(by_type, "full_attention")},
        .theta_key = "rope_theta",
        .theta = 1e6,
        .head_width = config->head_width,
        .n_positions = config->n_positions,
    };
    CZ_TRY(cz_rotary_read(&keys, &config->rotaries[FULL_ROTARY], err));
    keys.objects[0] = NULL;
    keys.objects[1] = cz_member_find_set(by_type, "sliding_attention");
    keys.theta_key = "rope_local_base_freq";
    keys.theta = 1e4;
    return cz_rotary_read(&keys, &config->rotaries[SLIDING_ROTARY], err);
}

static cz_status read_attention(const cJSON *root, cz_model_config *config, cz_error *err)
{
    size_t period = 6;
    double divisor = 256;
    CZ_TRY(cz_member_size(cz_member_find(root, "sliding_window_pattern"), CZ_MAX_BLOCKS, &period,
                          err));
    for (size_t block = 0; block < config->n_blocks; block++)
        config->slides[block] = (block + 1) % period != 0;
    CZ_TRY(cz_keys_read_window(root, 4096, config, err));
    CZ_TRY(cz_keys_read_layer_types(root, config, err));
    CZ_TRY(cz_member_number(cz_member_find(root, "query_pre_attn_scalar"), 1, CZ_MAX_WIDTH,
                            &divisor, err));
    config->attention_scale = 1 / sqrt(divisor);
    return cz_keys_read_attention_bias(root, config, err);
}

static cz_status read_config(const cJSON *root, cz_model_config *config, cz_error *err)
{
    static const char *const unbuilt[] = {"final_logit_softcapping", "attn_logit_softcapping",
                                          "use_bidirectional_attention"};
    for (size_t i = 0; i < CZ_LENGTH(unbuilt); i++) {
        const cJSON *member = cz_member_find(root, unbuilt[i]);
        if (member && !cz_member_is_off(member))
            return cz_member_refuse(member, CZ_ERR_UNSUPPORTED, "choose a model without it", err);
    }
    CZ_TRY(cz_keys_read_decoder(root, &defaults, config, err));
    CZ_TRY(cz_keys_check_normed_heads(config, err));
    CZ_TRY(read_rotaries(root, config, err));
    CZ_TRY(read_attention(root, config, err));
    config->tied_head = true;
    config->embedding_scale = sqrt((double)config->width);
    config->activation = CZ_ACTIVATION_GELU_TANH;
    return cz_member_activation(cz_member_find(root, "hidden_activation"), &config->activation,
                                err);
}

static void build_block(cz_graph_builder *b)
{
    const bool slides = b->config->slides[cz_block_index(b)];
    const cz_graph_node *norm = cz_layer_pre_norm(b, CZ_MODULE_EDGE_NORM, CZ_GRAPH_INPUT);
    const cz_graph_value qkv = cz_layer_qkv(b, norm->out);
    cz_layer_head_norms(b, qkv);
    cz_layer_rotary(b, qkv)->rotary = slides ? SLIDING_ROTARY : FULL_ROTARY;
    const cz_graph_node *attention = cz_layer_attention(b, qkv);
    cz_graph_value branch = cz_layer_attention_out(b, attention->out, CZ_GRAPH_NONE)->out;
    const cz_graph_value stream =
        cz_layer_closing_norm(b, CZ_MODULE_ATTENTION_OUT_NORM, branch, norm->in);

    norm = cz_layer_pre_norm(b, CZ_MODULE_MIDDLE_NORM, stream);
    branch = cz_layer_mlp_out(b, cz_layer_gated_mlp_in(b, norm->out), CZ_GRAPH_NONE)->out;
    cz_layer_closing_norm(b, CZ_MODULE_MLP_OUT_NORM, branch, stream);
}

const cz_family cz_family_gemma3 = {
    CZ_NAMED_LIKE_LLAMA,
    .type = "gemma3_text",
    .norm = CZ_ZERO_CENTERED_RMS_NORM,
    .classes = {"Gemma3ForCausalLM", NULL, "Gemma3TextForSequenceClassification",
                "Gemma3TextModel"},
    .modules = modules,
    .lora_targets = {"q_proj", "v_proj"},
    .read_config = read_config,
    .build_block = build_block,
};
