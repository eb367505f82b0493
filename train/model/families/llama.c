/* Llama: a decoder with rotary positions, RMS norms, grouped heads and a gated MLP. Qwen2 and
 * Mistral differ in their biases and their sliding window, and Qwen3 also has norms of heads. */
#include "train/model/families/llama.h"

static const char *const modules[CZ_MODULE_COUNT] = {
    CZ_LLAMA_MODULES,
    CZ_LLAMA_SPLIT_LAYERS,
    [CZ_MODULE_MIDDLE_NORM] = "post_attention_layernorm",
};

static const char *const qwen3_modules[CZ_MODULE_COUNT] = {
    CZ_LLAMA_MODULES,
    CZ_LLAMA_SPLIT_LAYERS,
    [CZ_MODULE_QUERY_NORM] = "self_attn.q_norm",
    [CZ_MODULE_KEY_NORM] = "self_attn.k_norm",
    [CZ_MODULE_MIDDLE_NORM] = "post_attention_layernorm",
};

static const cz_key_defaults llama_defaults = {
    .vocab_size = 32000,
    .n_positions = 2048,
    .n_blocks = 32,
    .width = 4096,
    .n_heads = 32,
    .mlp_width = 11008,
};

static const cz_key_defaults qwen2_defaults = {
    .vocab_size = 151936,
    .n_positions = 32768,
    .n_blocks = 32,
    .width = 4096,
    .n_heads = 32,
    .n_kv_heads = 32,
    .mlp_width = 22016,
};

static const cz_key_defaults mistral_defaults = {
    .vocab_size = 32000,
    .n_positions = 131072,
    .n_blocks = 32,
    .width = 4096,
    .n_heads = 32,
    .n_kv_heads = 8,
    .mlp_width = 14336,
};

/* "pretraining_tp" only orders sums, and transformers ignores it too. */
static cz_status read_llama(const cJSON *root, cz_model_config *config, cz_error *err)
{
    CZ_TRY(cz_keys_read_decoder(root, &llama_defaults, config, err));
    CZ_TRY(cz_keys_read_rotary(root, config, err));
    CZ_TRY(cz_keys_read_attention_bias(root, config, err));
    return cz_member_flag(cz_member_find(root, "mlp_bias"), &config->has_mlp_bias, err);
}

static cz_status read_qwen(const cJSON *root, const cz_key_defaults *defaults,
                           cz_model_config *config, cz_error *err)
{
    const cJSON *member = cz_member_find(root, "max_window_layers");
    size_t n_full_blocks = 28;
    bool slides = false;
    CZ_TRY(cz_keys_read_decoder(root, defaults, config, err));
    CZ_TRY(cz_keys_read_rotary(root, config, err));
    CZ_TRY(cz_member_flag(cz_member_find(root, "use_sliding_window"), &slides, err));
    if (slides && member && !cz_json_size(member, &n_full_blocks))
        return cz_member_refuse(member, CZ_ERR_CONFIG, "make it a whole number", err);
    if (slides)
        CZ_TRY(cz_keys_read_window(root, 4096, config, err));
    cz_keys_slide_from(config, n_full_blocks);
    return cz_keys_read_layer_types(root, config, err);
}

static cz_status read_qwen2(const cJSON *root, cz_model_config *config, cz_error *err)
{
    config->has_qkv_bias = true;
    return read_qwen(root, &qwen2_defaults, config, err);
}

static cz_status read_qwen3(const cJSON *root, cz_model_config *config, cz_error *err)
{
    cz_key_defaults defaults = qwen2_defaults;
    defaults.head_width = 128;
    CZ_TRY(read_qwen(root, &defaults, config, err));
    CZ_TRY(cz_keys_check_normed_heads(config, err));
    return cz_keys_read_attention_bias(root, config, err);
}

static cz_status read_mistral(const cJSON *root, cz_model_config *config, cz_error *err)
{
    CZ_TRY(cz_keys_read_decoder(root, &mistral_defaults, config, err));
    CZ_TRY(cz_keys_read_rotary(root, config, err));
    CZ_TRY(cz_keys_read_window(root, 4096, config, err));
    cz_keys_slide_from(config, 0);
    return cz_keys_read_layer_types(root, config, err);
}

static void build_block(cz_graph_builder *b)
{
    const cz_graph_node *norm = cz_layer_pre_norm(b, CZ_MODULE_EDGE_NORM, CZ_GRAPH_INPUT);
    const cz_graph_value qkv = cz_layer_qkv(b, norm->out);
    if (b->config->family->modules[CZ_MODULE_QUERY_NORM])
        cz_layer_head_norms(b, qkv);
    cz_layer_rotary(b, qkv);
    const cz_graph_node *attention = cz_layer_attention(b, qkv);
    const cz_graph_value stream = cz_layer_attention_out(b, attention->out, norm->in)->out;

    norm = cz_layer_pre_norm(b, CZ_MODULE_MIDDLE_NORM, stream);
    const cz_graph_value hidden = cz_layer_gated_mlp_in(b, norm->out);
    cz_layer_mlp_out(b, hidden, stream);
}

/* clang-format off */
#define LIKE_LLAMA(stem) \
    CZ_NAMED_LIKE_LLAMA, \
    .norm = CZ_RMS_NORM, \
    .classes = {stem "ForCausalLM", NULL, stem "ForSequenceClassification", stem "Model"}, \
    .lora_targets = {"q_proj", "v_proj"}, \
    .build_block = build_block
/* clang-format on */

const cz_family cz_family_llama = {
    LIKE_LLAMA("Llama"),
    .type = "llama",
    .modules = modules,
    .read_config = read_llama,
};

const cz_family cz_family_qwen2 = {
    LIKE_LLAMA("Qwen2"),
    .type = "qwen2",
    .modules = modules,
    .read_config = read_qwen2,
};

const cz_family cz_family_qwen3 = {
    LIKE_LLAMA("Qwen3"),
    .type = "qwen3",
    .modules = qwen3_modules,
    .read_config = read_qwen3,
};

const cz_family cz_family_mistral = {
    LIKE_LLAMA("Mistral"),
    .type = "mistral",
    .modules = modules,
    .read_config = read_mistral,
};
