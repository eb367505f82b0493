/* GPT-2: a decoder with learnt positions, layer norms and a plain MLP. */
#include <math.h>

#include "train/model/families/list.h"
#include "train/model/layers.h"
#include "train/model/standard_keys.h"

static const char *const modules[CZ_MODULE_COUNT] = {
    [CZ_MODULE_TOKENS] = "wte",         [CZ_MODULE_POSITIONS] = "wpe",
    [CZ_MODULE_OUTER_NORM] = "ln_f",    [CZ_MODULE_EDGE_NORM] = "ln_1",
    [CZ_MODULE_QKV] = "attn.c_attn",    [CZ_MODULE_ATTENTION_OUT] = "attn.c_proj",
    [CZ_MODULE_MIDDLE_NORM] = "ln_2",   [CZ_MODULE_MLP_IN] = "mlp.c_fc",
    [CZ_MODULE_MLP_OUT] = "mlp.c_proj", [CZ_MODULE_LM_HEAD] = "lm_head",
    [CZ_MODULE_CLASSIFIER] = "score",
};

static cz_status read_sizes(const cJSON *root, cz_model_config *config, cz_error *err)
{
    config->vocab_size = 50257;
    config->n_positions = 1024;
    config->n_blocks = config->n_heads = 12;
    config->width = 768;
    CZ_TRY(cz_member_size(cz_member_find(root, "vocab_size"), CZ_MAX_EMBEDDINGS,
                          &config->vocab_size, err));
    CZ_TRY(cz_member_aliased_size(root, "n_positions", "max_position_embeddings", CZ_MAX_EMBEDDINGS,
                                  &config->n_positions, err));
    CZ_TRY(cz_member_aliased_size(root, "n_layer", "num_hidden_layers", CZ_MAX_BLOCKS,
                                  &config->n_blocks, err));
    CZ_TRY(
        cz_member_aliased_size(root, "n_embd", "hidden_size", CZ_MAX_WIDTH, &config->width, err));
    CZ_TRY(cz_member_aliased_size(root, "n_head", "num_attention_heads", CZ_MAX_WIDTH,
                                  &config->n_heads, err));
    CZ_TRY(cz_keys_check_divides("n_embd", config->width, "n_head", config->n_heads, err));
    config->mlp_width = 4 * config->width;
    return cz_member_size(cz_member_find_set(root, "n_inner"), CZ_MAX_MLP_WIDTH, &config->mlp_width,
                          err);
}

/* "reorder_and_upcast_attn" asks for attention's scores in fp32, which they always are. */
static cz_status read_config(const cJSON *root, cz_model_config *config, cz_error *err)
{
    config->activation = CZ_ACTIVATION_GELU_TANH;
    config->norm_eps = 1e-5;
    config->embedding_dropout = config->attention_dropout = config->residual_dropout = 0.1;
    CZ_TRY(read_sizes(root, config, err));
    cz_keys_set_plain_layers(config);
    CZ_TRY(cz_member_activation(cz_member_find(root, "activation_function"), &config->activation,
                                err));
    bool scales = true;
    CZ_TRY(cz_member_flag(cz_member_find(root, "scale_attn_weights"), &scales, err));
    if (!scales)
        config->attention_scale = 1;
    CZ_TRY(cz_member_flag(cz_member_find(root, "scale_attn_by_inverse_layer_idx"),
                          &config->scale_by_depth, err));
    CZ_TRY(cz_member_fraction(cz_member_find(root, "layer_norm_epsilon"), &config->norm_eps, err));
    CZ_TRY(cz_member_fraction(cz_member_find(root, "embd_pdrop"), &config->embedding_dropout, err));
    CZ_TRY(cz_member_fraction(cz_member_find(root, "attn_pdrop"), &config->attention_dropout, err));
    return cz_member_fraction(cz_member_find(root, "resid_pdrop"), &config->residual_dropout, err);
}

/* The layers that add to the residual stream start smaller in a deeper model. */
static void scale_initial_weight(cz_graph_builder *b, const cz_graph_node *layer)
{
    cz_model_tensor *weight = &b->list.items[layer->tensors[CZ_PARAM_ROLE_WEIGHT]];
    weight->init_deviation /= sqrt(2 * (double)b->config->n_blocks);
}

static void build_block(cz_graph_builder *b)
{
    const cz_graph_node *norm = cz_layer_pre_norm(b, CZ_MODULE_EDGE_NORM, CZ_GRAPH_INPUT);
    const cz_graph_value qkv = cz_layer_fused_qkv(b, norm->out);
    cz_graph_node *attention = cz_layer_attention(b, qkv);
    if (b->config->scale_by_depth)
        attention->scale /= (double)(cz_block_index(b) + 1);
    const cz_graph_node *out = cz_layer_attention_out(b, attention->out, norm->in);
    scale_initial_weight(b, out);

    norm = cz_layer_pre_norm(b, CZ_MODULE_MIDDLE_NORM, out->out);
    const cz_graph_value hidden = cz_layer_mlp_in(b, norm->out);
    scale_initial_weight(b, cz_layer_mlp_out(b, hidden, norm->in));
}

const cz_family cz_family_gpt2 = {
    .type = "gpt2",
    .has_conv1d = true,
    .norm = CZ_LAYER_NORM,
    .classes = {"GPT2LMHeadModel", NULL, "GPT2ForSequenceClassification", "GPT2Model"},
    .base = "transformer.",
    .blocks = "h",
    .modules = modules,
    .tied_weight = CZ_PEFT_MODEL "lm_head.weight",
    .lora_targets = {"c_attn"},
    .body_prefixes = {"wte.", "wpe.", "h.", "ln_f."},
    .head_prefixes = {"lm_head.", "score.", "classifier.", "qa_outputs."},
    .read_config = read_config,
    .build_block = build_block,
};
