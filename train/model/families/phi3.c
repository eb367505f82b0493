/* Phi-3 and Phi-4: Llama's block, with one layer for the queries, keys and values, and one for the
 * MLP's two inputs. Only a part of each head may rotate. */
#include "train/model/families/llama.h"

static const char *const modules[CZ_MODULE_COUNT] = {
    CZ_LLAMA_MODULES,
    [CZ_MODULE_QKV] = "self_attn.qkv_proj",
    [CZ_MODULE_MIDDLE_NORM] = "post_attention_layernorm",
    [CZ_MODULE_MLP_IN] = "mlp.gate_up_proj",
};

static const cz_key_defaults defaults = {
    .vocab_size = 32064,
    .n_positions = 4096,
    .n_blocks = 32,
    .width = 3072,
    .n_heads = 32,
    .mlp_width = 8192,
    .padding = {.exists = true, .index = 32000},
    .norm_eps = 1e-5,
};

static cz_status read_rotary(const cJSON *root, cz_model_config *config, cz_error *err)
{
    cz_rotary_keys keys;
    CZ_TRY(cz_rotary_find_keys(root, config->head_width, config->n_positions, &keys, err));
    keys.is_like_phi = true;
    if (keys.original_length == 0)
        keys.original_length = defaults.n_positions;
    return cz_rotary_read(&keys, &config->rotaries[0], err);
}

/* transformers ignores "embd_pdrop". */
static cz_status read_config(const cJSON *root, cz_model_config *config, cz_error *err)
{
    CZ_TRY(cz_keys_read_decoder(root, &defaults, config, err));
    CZ_TRY(read_rotary(root, config, err));
    CZ_TRY(cz_keys_read_window(root, 0, config, err));
    cz_keys_slide_from(config, 0);
    return cz_member_fraction(cz_member_find(root, "resid_pdrop"), &config->residual_dropout, err);
}

static void build_block(cz_graph_builder *b)
{
    const cz_graph_node *norm = cz_layer_pre_norm(b, CZ_MODULE_EDGE_NORM, CZ_GRAPH_INPUT);
    const cz_graph_value qkv = cz_layer_fused_qkv(b, norm->out);
    cz_layer_rotary(b, qkv);
    const cz_graph_node *attention = cz_layer_attention(b, qkv);
    const cz_graph_value stream = cz_layer_attention_out(b, attention->out, norm->in)->out;

    norm = cz_layer_pre_norm(b, CZ_MODULE_MIDDLE_NORM, stream);
    cz_layer_mlp_out(b, cz_layer_fused_gated_mlp_in(b, norm->out), stream);
}

const cz_family cz_family_phi3 = {
    CZ_NAMED_LIKE_LLAMA,
    .type = "phi3",
    .ignores_auto_map = true,
    .norm = CZ_RMS_NORM,
    .classes = {"Phi3ForCausalLM", NULL, "Phi3ForSequenceClassification", "Phi3Model"},
    .modules = modules,
    .lora_targets = {"qkv_proj"}, /* PEFT has no default. */
    .read_config = read_config,
    .build_block = build_block,
};
