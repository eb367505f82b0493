/* BERT: an encoder with learnt positions, token types, and a layer norm after each branch. RoBERTa
 * has the same block, and differs in its first position and its heads. */
#include "train/model/families/list.h"
#include "train/model/layers.h"
#include "train/model/standard_keys.h"

/* clang-format off */
#define ENCODER_MODULES \
    [CZ_MODULE_TOKENS] = "embeddings.word_embeddings", \
    [CZ_MODULE_POSITIONS] = "embeddings.position_embeddings", \
    [CZ_MODULE_TYPES] = "embeddings.token_type_embeddings", \
    [CZ_MODULE_OUTER_NORM] = "embeddings.LayerNorm", \
    [CZ_MODULE_POOLER] = "pooler.dense", \
    [CZ_MODULE_EDGE_NORM] = "output.LayerNorm", \
    [CZ_MODULE_QUERY] = "attention.self.query", \
    [CZ_MODULE_KEY] = "attention.self.key", \
    [CZ_MODULE_VALUE] = "attention.self.value", \
    [CZ_MODULE_ATTENTION_OUT] = "attention.output.dense", \
    [CZ_MODULE_MIDDLE_NORM] = "attention.output.LayerNorm", \
    [CZ_MODULE_MLP_IN] = "intermediate.dense", \
    [CZ_MODULE_MLP_OUT] = "output.dense"
/* clang-format on */

static const char *const roberta_modules[CZ_MODULE_COUNT] = {
    ENCODER_MODULES,
    [CZ_MODULE_LM_DENSE] = "lm_head.dense",
    [CZ_MODULE_LM_NORM] = "lm_head.layer_norm",
    [CZ_MODULE_LM_HEAD] = "lm_head",
    [CZ_MODULE_CLASSIFIER_DENSE] = "classifier.dense",
    [CZ_MODULE_CLASSIFIER] = "classifier.out_proj",
};

static const char *const bert_modules[CZ_MODULE_COUNT] = {
    ENCODER_MODULES,
    [CZ_MODULE_LM_DENSE] = "cls.predictions.transform.dense",
    [CZ_MODULE_LM_NORM] = "cls.predictions.transform.LayerNorm",
    [CZ_MODULE_LM_HEAD] = "cls.predictions",
    [CZ_MODULE_CLASSIFIER] = "classifier",
};

static const cz_key_defaults bert_defaults = {
    .vocab_size = 30522,
    .n_positions = 512,
    .n_blocks = 12,
    .width = 768,
    .n_heads = 12,
    .mlp_width = 3072,
    .padding = {.exists = true, .index = 0},
};

static const cz_key_defaults roberta_defaults = {
    .vocab_size = 50265,
    .n_positions = 512,
    .n_blocks = 12,
    .width = 768,
    .n_heads = 12,
    .mlp_width = 3072,
    .padding = {.exists = true, .index = 1},
};

static cz_status read_sizes(const cJSON *root, const cz_key_defaults *defaults,
                            cz_model_config *config, cz_error *err)
{
    config->activation = CZ_ACTIVATION_GELU;
    CZ_TRY(cz_keys_read_standard(root, defaults, config, err));
    CZ_TRY(cz_keys_check_divides("hidden_size", config->width, "num_attention_heads",
                                 config->n_heads, err));
    cz_keys_set_plain_layers(config);
    const cJSON *kind = cz_member_find_set(root, "position_embedding_type");
    if (kind && !cz_member_is(kind, "absolute"))
        return cz_member_refuse(
            kind, CZ_ERR_UNSUPPORTED,
            "choose a model with \"absolute\" positions, the kind that czero has", err);
    return CZ_OK;
}

static cz_status read_options(const cJSON *root, cz_model_config *config, cz_error *err)
{
    config->norm_eps = 1e-12;
    config->attention_dropout = config->residual_dropout = 0.1;
    config->n_types = 2;
    CZ_TRY(cz_member_size(cz_member_find(root, "type_vocab_size"), CZ_MAX_WIDTH, &config->n_types,
                          err));
    CZ_TRY(cz_member_fraction(cz_member_find(root, "layer_norm_eps"), &config->norm_eps, err));
    CZ_TRY(cz_member_fraction(cz_member_find(root, "attention_probs_dropout_prob"),
                              &config->attention_dropout, err));
    CZ_TRY(cz_member_fraction(cz_member_find(root, "hidden_dropout_prob"),
                              &config->residual_dropout, err));
    config->embedding_dropout = config->classifier_dropout = config->residual_dropout;
    return cz_member_fraction(cz_member_find_set(root, "classifier_dropout"),
                              &config->classifier_dropout, err);
}

static cz_status read_bert(const cJSON *root, cz_model_config *config, cz_error *err)
{
    CZ_TRY(read_sizes(root, &bert_defaults, config, err));
    return read_options(root, config, err);
}

static cz_status read_roberta(const cJSON *root, cz_model_config *config, cz_error *err)
{
    CZ_TRY(read_sizes(root, &roberta_defaults, config, err));
    config->first_position = (size_t)config->padding.index + 1;
    if (!config->padding.exists || config->first_position >= config->n_positions)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "RoBERTa's positions start after \"pad_token_id\", which leaves none of the "
                       "%zu; set it to the tokenizer's, which is usually 1",
                       config->n_positions);
    config->n_positions -= config->first_position;
    return read_options(root, config, err);
}

/* A unit starts with a norm, so this one starts with the norm that ends the block before, or the
 * embedding. The head's unit has the norm that ends the last block. */
static void build_block(cz_graph_builder *b)
{
    const bool is_first = cz_block_index(b) == 0;
    cz_graph_node *norm = cz_layer_post_norm(
        b, is_first ? CZ_MODULE_OUTER_NORM : CZ_MODULE_EDGE_NORM, CZ_GRAPH_INPUT);
    if (is_first)
        norm->dropout = b->config->embedding_dropout;
    const cz_graph_value qkv = cz_layer_qkv(b, norm->out);
    const cz_graph_node *attention = cz_layer_attention(b, qkv);
    const cz_graph_value stream = cz_layer_attention_out(b, attention->out, norm->stream)->out;

    norm = cz_layer_post_norm(b, CZ_MODULE_MIDDLE_NORM, stream);
    const cz_graph_value hidden = cz_layer_mlp_in(b, norm->out);
    cz_layer_mlp_out(b, hidden, norm->stream);
}

static cz_graph_node *add_lm_transform(cz_graph_builder *b, cz_graph_value in,
                                       cz_activation activation)
{
    const cz_graph_value out = cz_graph_define_stream(b);
    cz_layer_activation(b, cz_layer_linear(b, CZ_MODULE_LM_DENSE, in, out, true), activation);
    return cz_layer_norm(b, CZ_MODULE_LM_NORM, out, CZ_NORM_TO_ACTIVATION);
}

static cz_graph_node *build_bert_lm_transform(cz_graph_builder *b, cz_graph_node *norm)
{
    return add_lm_transform(b, norm->out, b->config->activation);
}

/* RoBERTa's head has GELU whatever its blocks have. */
static cz_graph_node *build_roberta_lm_transform(cz_graph_builder *b, cz_graph_node *norm)
{
    return add_lm_transform(b, norm->out, CZ_ACTIVATION_GELU);
}

static cz_graph_node *add_pooler(cz_graph_builder *b, cz_model_module module, cz_graph_value in)
{
    const cz_graph_value_form form = {.width = b->config->width, .is_pooled = true};
    const cz_graph_value out = cz_graph_define(b, form);
    cz_graph_node *dense = cz_layer_linear(b, module, in, out, true);
    cz_layer_activation(b, dense, CZ_ACTIVATION_TANH);
    dense->dropout = b->config->classifier_dropout;
    return dense;
}

static cz_graph_node *build_bert_pooler(cz_graph_builder *b, cz_graph_node *pool)
{
    return add_pooler(b, CZ_MODULE_POOLER, pool->out);
}

/* RoBERTa's classifier has a dense layer of its own, with dropout before it too. */
static cz_graph_node *build_roberta_pooler(cz_graph_builder *b, cz_graph_node *pool)
{
    pool->dropout = b->config->classifier_dropout;
    return add_pooler(b, CZ_MODULE_CLASSIFIER_DENSE, pool->out);
}

const cz_family cz_family_bert = {
    .type = "bert",
    .is_encoder = true,
    .norm = CZ_LAYER_NORM,
    .classes = {NULL, "BertForMaskedLM", "BertForSequenceClassification", "BertModel"},
    .pretraining_class = "BertForPreTraining",
    .base = "bert.",
    .blocks = "encoder.layer",
    .modules = bert_modules,
    .tied_weight = CZ_PEFT_MODEL "cls.predictions.decoder.weight",
    .tied_bias = CZ_PEFT_MODEL "cls.predictions.decoder.bias",
    .lora_targets = {"query", "value"},
    .body_prefixes = {"embeddings.", "encoder.layer."},
    .head_prefixes = {"cls.", "pooler.", "classifier.", "qa_outputs."},
    .read_config = read_bert,
    .build_block = build_block,
    .build_lm_transform = build_bert_lm_transform,
    .build_pooler = build_bert_pooler,
};

const cz_family cz_family_roberta = {
    .type = "roberta",
    .is_encoder = true,
    .norm = CZ_LAYER_NORM,
    .classes = {NULL, "RobertaForMaskedLM", "RobertaForSequenceClassification", "RobertaModel"},
    .pretraining_class = "BertForPreTraining",
    .base = "roberta.",
    .blocks = "encoder.layer",
    .modules = roberta_modules,
    .tied_weight = CZ_PEFT_MODEL "lm_head.decoder.weight",
    .tied_bias = CZ_PEFT_MODEL "lm_head.decoder.bias",
    .lora_targets = {"query", "value"},
    .body_prefixes = {"embeddings.", "encoder.layer."},
    .head_prefixes = {"lm_head.", "pooler.", "classifier.", "qa_outputs."},
    .read_config = read_roberta,
    .build_block = build_block,
    .build_lm_transform = build_roberta_lm_transform,
    .build_pooler = build_roberta_pooler,
};
