/* Llama: a decoder with rotary positions, RMS norms, grouped heads and a gated MLP. Qwen2 and
 * Mistral have the same block, and differ in their biases and their sliding window. */
#include "train/model/families/list.h"
#include "train/model/layers.h"
#include "train/model/standard_keys.h"

static const char *const modules[CZ_MODULE_COUNT] = {
    [CZ_MODULE_TOKENS] = "embed_tokens",
    [CZ_MODULE_OUTER_NORM] = "norm",
    [CZ_MODULE_EDGE_NORM] = "input_layernorm",
    [CZ_MODULE_QUERY] = "self_attn.q_proj",
    [CZ_MODULE_KEY] = "self_attn.k_proj",
    [CZ_MODULE_VALUE] = "self_attn.v_proj",
    [CZ_MODULE_ATTENTION_OUT] = "self_attn.o_proj",
    [CZ_MODULE_MIDDLE_NORM] = "post_attention_layernorm",
    [CZ_MODULE_MLP_GATE] = "mlp.gate_proj",
    [CZ_MODULE_MLP_IN] = "mlp.up_proj",
    [CZ_MODULE_MLP_OUT] = "mlp.down_proj",
    [CZ_MODULE_LM_HEAD] = "lm_head",
    [CZ_MODULE_CLASSIFIER] = "score",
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
static cz_status read_common_keys(const cJSON *root, const cz_key_defaults *defaults,
                                  cz_model_config *config, cz_error *err)
{
    config->activation = CZ_ACTIVATION_SILU;
    config->norm_eps = 1e-6;
    config->tied_head = false;
    CZ_TRY(cz_keys_read_standard(root, defaults, config, err));
    CZ_TRY(cz_keys_read_grouped_heads(root, config, err));
    CZ_TRY(cz_rotary_read(root, config->n_positions, &config->rotary, err));
    CZ_TRY(cz_member_fraction(cz_member_find(root, "rms_norm_eps"), &config->norm_eps, err));
    return cz_member_fraction(cz_member_find_set(root, "attention_dropout"),
                              &config->attention_dropout, err);
}

static cz_status read_window(const cJSON *root, bool slides, cz_model_config *config, cz_error *err)
{
    const cJSON *window = cz_member_find(root, "sliding_window");
    const cJSON *types = cz_member_find_set(root, "layer_types");
    if (slides && !cJSON_IsNull(window)) {
        config->window = 4096;
        CZ_TRY(cz_member_size(window, CZ_MAX_EMBEDDINGS, &config->window, err));
    }
    return types ? cz_keys_read_layer_types(types, config, err) : CZ_OK;
}

static cz_status read_llama(const cJSON *root, cz_model_config *config, cz_error *err)
{
    CZ_TRY(read_common_keys(root, &llama_defaults, config, err));
    CZ_TRY(cz_member_flag(cz_member_find(root, "attention_bias"), &config->has_qkv_bias, err));
    config->has_attention_out_bias = config->has_qkv_bias;
    return cz_member_flag(cz_member_find(root, "mlp_bias"), &config->has_mlp_bias, err);
}

static cz_status read_qwen2(const cJSON *root, cz_model_config *config, cz_error *err)
{
    const cJSON *first = cz_member_find(root, "max_window_layers");
    bool slides = false;
    config->has_qkv_bias = true;
    config->first_windowed = 28;
    CZ_TRY(read_common_keys(root, &qwen2_defaults, config, err));
    CZ_TRY(cz_member_flag(cz_member_find(root, "use_sliding_window"), &slides, err));
    if (slides && first && !cz_json_size(first, &config->first_windowed))
        return cz_member_refuse(first, CZ_ERR_CONFIG, "make it a whole number", err);
    return read_window(root, slides, config, err);
}

static cz_status read_mistral(const cJSON *root, cz_model_config *config, cz_error *err)
{
    CZ_TRY(read_common_keys(root, &mistral_defaults, config, err));
    return read_window(root, true, config, err);
}

static void build_block(cz_graph_builder *b)
{
    const cz_graph_node *norm = cz_layer_pre_norm(b, CZ_MODULE_EDGE_NORM, CZ_GRAPH_INPUT);
    const cz_graph_value qkv = cz_layer_qkv(b, norm->out);
    cz_layer_rotary(b, qkv);
    cz_graph_node *attention = cz_layer_attention(b, qkv);
    if (cz_block_index(b) >= b->config->first_windowed)
        attention->window = b->config->window;
    cz_layer_attention_out(b, attention->out, norm->in);

    norm = cz_layer_pre_norm(b, CZ_MODULE_MIDDLE_NORM, CZ_GRAPH_MIDDLE);
    const cz_graph_value hidden = cz_layer_gated_mlp_in(b, norm->out);
    cz_layer_mlp_out(b, hidden, norm->in);
}

/* clang-format off */
#define LIKE_LLAMA(stem) \
    .norm = CZ_RMS_NORM, \
    .classes = {stem "ForCausalLM", NULL, stem "ForSequenceClassification", stem "Model"}, \
    .base = "model.", \
    .blocks = "layers", \
    .modules = modules, \
    .tied_weight = CZ_PEFT_MODEL "lm_head.weight", \
    .lora_targets = {"q_proj", "v_proj"}, \
    .body_prefixes = {"embed_tokens.", "layers.", "norm."}, \
    .head_prefixes = {"lm_head.", "score.", "qa_outputs."}, \
    .build_block = build_block
/* clang-format on */

const cz_family cz_family_llama = {
    LIKE_LLAMA("Llama"),
    .type = "llama",
    .read_config = read_llama,
};

const cz_family cz_family_qwen2 = {
    LIKE_LLAMA("Qwen2"),
    .type = "qwen2",
    .read_config = read_qwen2,
};

const cz_family cz_family_mistral = {
    LIKE_LLAMA("Mistral"),
    .type = "mistral",
    .read_config = read_mistral,
};
