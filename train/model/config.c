#include "train/model/config.h"

#include <assert.h>
#include <string.h>

#include "core/numbers.h"
#include "train/model/members.h"

#define MAX_FILE_NBYTES (16 * CZ_MIB)

/* Far above any real model, and low enough that no size derived from them overflows. */
#define MAX_TABLE_ENTRIES ((size_t)1 << 24)
#define MAX_BLOCKS ((size_t)1 << 10)
#define MAX_WIDTH ((size_t)1 << 16)
#define MAX_MLP_WIDTH ((size_t)1 << 19)

/* The sizes that transformers assumes for a missing key, besides GPT-2's. */
static const struct {
    const char *type;
    size_t vocab_size;
    size_t n_positions;
    size_t n_blocks;
    size_t width;
    size_t n_heads;
    size_t n_kv_heads; /* 0: as many as `n_heads`. */
    size_t mlp_width;
    cz_padding padding;
} defaults[] = {
    {"llama", 32000, 2048, 32, 4096, 32, 0, 11008, {false, 0}},
    {"qwen2", 151936, 32768, 32, 4096, 32, 32, 22016, {false, 0}},
    {"mistral", 32000, 131072, 32, 4096, 32, 8, 14336, {false, 0}},
    {"roberta", 50265, 512, 12, 768, 12, 0, 3072, {true, 1}},
    {"bert", 30522, 512, 12, 768, 12, 0, 3072, {true, 0}},
};

static bool is_type(const cz_model_config *config, const char *type)
{
    return strcmp(config->family->type, type) == 0;
}

static cz_status read_family(const cJSON *root, cz_model_config *config, cz_error *err)
{
    const cJSON *type = cz_member_find(root, "model_type");
    if (!type)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "\"model_type\" is missing; if this describes a GPT-2 model, "
                       "add \"model_type\": \"gpt2\"");
    config->family = cJSON_IsString(type) ? cz_family_find(type->valuestring) : NULL;
    if (!config->family)
        return cz_member_refuse(type, CZ_ERR_UNSUPPORTED,
                                "choose a model of a type that czero has: \"gpt2\", \"llama\", "
                                "\"qwen2\", \"mistral\", \"roberta\" or \"bert\"",
                                err);
    config->is_encoder = config->family->architecture == CZ_ARCHITECTURE_BERT;
    return CZ_OK;
}

static cz_status refuse_other_variants(const cJSON *root, cz_error *err)
{
    static const struct {
        const char *key;
        const char *remedy;
    } variants[] = {
        {"add_cross_attention",
         "czero has no cross-attention, so choose a plain decoder or encoder"},
        {"pruned_heads", "czero has no pruned heads, so choose the unpruned model"},
        {"quantization_config", "czero trains no quantized weights, so choose the original model"},
        {"auto_map", "czero cannot run a model's own code; remove the key if the model needs none"},
    };
    for (size_t i = 0; i < CZ_LENGTH(variants); i++) {
        const cJSON *member = cz_member_find(root, variants[i].key);
        if (member && !cz_member_is_off(member))
            return cz_member_refuse(member, CZ_ERR_UNSUPPORTED, variants[i].remedy, err);
    }
    return CZ_OK;
}

static cz_status check_direction(const cJSON *root, const cz_model_config *config, cz_error *err)
{
    const cJSON *causal = cz_member_find_set(root, "is_causal");
    const cJSON *decoder = cz_member_find(root, "is_decoder");
    const char *remedy = config->is_encoder ? "czero's encoders look both ways, so remove the key"
                                            : "czero's decoders are causal, so remove the key";
    if (causal && (cJSON_IsTrue(causal) != 0) == config->is_encoder)
        return cz_member_refuse(causal, CZ_ERR_UNSUPPORTED, remedy, err);
    if (config->is_encoder && decoder && !cz_member_is_off(decoder))
        return cz_member_refuse(decoder, CZ_ERR_UNSUPPORTED, remedy, err);
    return CZ_OK;
}

static cz_status check_divides(const char *whole_key, size_t whole, const char *part_key,
                               size_t part, cz_error *err)
{
    if (whole % part == 0)
        return CZ_OK;
    return cz_fail(err, CZ_ERR_CONFIG,
                   "\"%s\" is %zu, which \"%s\", %zu, does not divide; make it a multiple of that",
                   whole_key, whole, part_key, part);
}

/* Every head has its own keys and values, and every linear layer a bias. */
static void set_plain_layers(cz_model_config *config)
{
    config->n_kv_heads = config->n_heads;
    config->head_width = config->width / config->n_heads;
    config->has_qkv_bias = config->has_attention_out_bias = config->has_mlp_bias = true;
}

static cz_status read_gpt2_sizes(const cJSON *root, cz_model_config *config, cz_error *err)
{
    config->vocab_size = 50257;
    config->n_positions = 1024;
    config->n_blocks = config->n_heads = 12;
    config->width = 768;
    CZ_TRY(cz_member_size(cz_member_find(root, "vocab_size"), MAX_TABLE_ENTRIES,
                          &config->vocab_size, err));
    CZ_TRY(cz_member_aliased_size(root, "n_positions", "max_position_embeddings", MAX_TABLE_ENTRIES,
                                  &config->n_positions, err));
    CZ_TRY(cz_member_aliased_size(root, "n_layer", "num_hidden_layers", MAX_BLOCKS,
                                  &config->n_blocks, err));
    CZ_TRY(cz_member_aliased_size(root, "n_embd", "hidden_size", MAX_WIDTH, &config->width, err));
    CZ_TRY(cz_member_aliased_size(root, "n_head", "num_attention_heads", MAX_WIDTH,
                                  &config->n_heads, err));
    CZ_TRY(check_divides("n_embd", config->width, "n_head", config->n_heads, err));
    config->mlp_width = 4 * config->width;
    return cz_member_size(cz_member_find_set(root, "n_inner"), MAX_MLP_WIDTH, &config->mlp_width,
                          err);
}

/* "reorder_and_upcast_attn" asks for attention in fp32, which it always is. */
static cz_status read_gpt2(const cJSON *root, cz_model_config *config, cz_error *err)
{
    config->activation = CZ_ACTIVATION_GELU_TANH;
    config->norm_eps = 1e-5;
    config->embedding_dropout = config->attention_dropout = config->residual_dropout = 0.1;
    CZ_TRY(read_gpt2_sizes(root, config, err));
    set_plain_layers(config);
    CZ_TRY(cz_member_activation(cz_member_find(root, "activation_function"), &config->activation,
                                err));
    CZ_TRY(cz_member_flag(cz_member_find(root, "scale_attn_weights"), &config->scale_by_head_width,
                          err));
    CZ_TRY(cz_member_flag(cz_member_find(root, "scale_attn_by_inverse_layer_idx"),
                          &config->scale_by_depth, err));
    CZ_TRY(cz_member_fraction(cz_member_find(root, "layer_norm_epsilon"), &config->norm_eps, err));
    CZ_TRY(cz_member_fraction(cz_member_find(root, "embd_pdrop"), &config->embedding_dropout, err));
    CZ_TRY(cz_member_fraction(cz_member_find(root, "attn_pdrop"), &config->attention_dropout, err));
    return cz_member_fraction(cz_member_find(root, "resid_pdrop"), &config->residual_dropout, err);
}

/* As in torch.nn.Embedding, a negative index counts from the end. */
static cz_status read_padding(const cJSON *member, cz_model_config *config, cz_error *err)
{
    if (cJSON_IsNull(member))
        config->padding.exists = false;
    if (!member || cJSON_IsNull(member))
        return CZ_OK;
    const double size = (double)config->vocab_size;
    const double index = member->valuedouble;
    const double lowest = config->is_encoder ? 0 : -size;
    if (!cJSON_IsNumber(member) || index < lowest || index >= size || index != (int32_t)index)
        return cz_member_refuse(member, CZ_ERR_CONFIG, "make it null or an id below \"vocab_size\"",
                                err);
    config->padding = (cz_padding){true, (int32_t)(index < 0 ? index + size : index)};
    return CZ_OK;
}

/* The keys that all families but GPT-2 share. */
static cz_status read_standard_keys(const cJSON *root, cz_model_config *config, cz_error *err)
{
    size_t i = 0;
    while (i + 1 < CZ_LENGTH(defaults) && !is_type(config, defaults[i].type))
        i++;
    const struct {
        const char *key;
        size_t fallback;
        size_t limit;
        size_t *out;
    } sizes[] = {
        {"vocab_size", defaults[i].vocab_size, MAX_TABLE_ENTRIES, &config->vocab_size},
        {"max_position_embeddings", defaults[i].n_positions, MAX_TABLE_ENTRIES,
         &config->n_positions},
        {"num_hidden_layers", defaults[i].n_blocks, MAX_BLOCKS, &config->n_blocks},
        {"hidden_size", defaults[i].width, MAX_WIDTH, &config->width},
        {"num_attention_heads", defaults[i].n_heads, MAX_WIDTH, &config->n_heads},
        {"intermediate_size", defaults[i].mlp_width, MAX_MLP_WIDTH, &config->mlp_width},
    };
    for (size_t j = 0; j < CZ_LENGTH(sizes); j++) {
        *sizes[j].out = sizes[j].fallback;
        CZ_TRY(
            cz_member_size(cz_member_find(root, sizes[j].key), sizes[j].limit, sizes[j].out, err));
    }
    config->n_kv_heads = defaults[i].n_kv_heads;
    config->padding = defaults[i].padding;
    CZ_TRY(read_padding(cz_member_find(root, "pad_token_id"), config, err));
    return cz_member_activation(cz_member_find(root, "hidden_act"), &config->activation, err);
}

static cz_status read_grouped_heads(const cJSON *root, cz_model_config *config, cz_error *err)
{
    const cJSON *groups = cz_member_find(root, "num_key_value_heads");
    const cJSON *head_width = cz_member_find_set(root, "head_dim");
    if (config->n_kv_heads == 0 || cJSON_IsNull(groups))
        config->n_kv_heads = config->n_heads;
    if (!cJSON_IsNull(groups))
        CZ_TRY(cz_member_size(groups, MAX_WIDTH, &config->n_kv_heads, err));
    CZ_TRY(check_divides("num_attention_heads", config->n_heads, "num_key_value_heads",
                         config->n_kv_heads, err));
    if (!head_width)
        CZ_TRY(check_divides("hidden_size", config->width, "num_attention_heads", config->n_heads,
                             err));
    config->head_width = config->width / config->n_heads;
    CZ_TRY(cz_member_size(head_width, MAX_WIDTH / config->n_heads, &config->head_width, err));
    if (config->head_width % 2 != 0)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "\"head_dim\" is %zu, but rotary positions turn pairs; make it even",
                       config->head_width);
    return CZ_OK;
}

static cz_status read_layer_types(const cJSON *types, cz_model_config *config, cz_error *err)
{
    size_t n_full = 0;
    size_t n_sliding = 0;
    const cJSON *type = cJSON_IsArray(types) ? types->child : NULL;
    for (; type && cz_member_is(type, "full_attention"); type = type->next)
        n_full++;
    for (; type && config->window > 0 && cz_member_is(type, "sliding_attention"); type = type->next)
        n_sliding++;
    if (type || n_full + n_sliding != config->n_blocks)
        return cz_member_refuse(
            types, CZ_ERR_UNSUPPORTED,
            "czero needs one for each layer: \"full_attention\", and then, with a "
            "window, \"sliding_attention\"",
            err);
    config->first_windowed = n_full;
    return CZ_OK;
}

static cz_status read_window(const cJSON *root, cz_model_config *config, cz_error *err)
{
    const cJSON *window = cz_member_find(root, "sliding_window");
    const cJSON *first = cz_member_find(root, "max_window_layers");
    const cJSON *types = cz_member_find_set(root, "layer_types");
    bool slides = is_type(config, "mistral");
    if (!slides) {
        CZ_TRY(cz_member_flag(cz_member_find(root, "use_sliding_window"), &slides, err));
        config->first_windowed = 28;
        if (slides && first && !cz_json_size(first, &config->first_windowed))
            return cz_member_refuse(first, CZ_ERR_CONFIG, "make it a whole number", err);
    }
    if (slides && !cJSON_IsNull(window)) {
        config->window = 4096;
        CZ_TRY(cz_member_size(window, MAX_TABLE_ENTRIES, &config->window, err));
    }
    return types ? read_layer_types(types, config, err) : CZ_OK;
}

/* "pretraining_tp" only orders sums, and transformers ignores it too. */
static cz_status read_llama(const cJSON *root, cz_model_config *config, cz_error *err)
{
    config->activation = CZ_ACTIVATION_SILU;
    config->norm_eps = 1e-6;
    config->tied_head = false;
    CZ_TRY(read_standard_keys(root, config, err));
    CZ_TRY(read_grouped_heads(root, config, err));
    CZ_TRY(cz_rotary_read(root, config->n_positions, &config->rotary, err));
    CZ_TRY(cz_member_fraction(cz_member_find(root, "rms_norm_eps"), &config->norm_eps, err));
    CZ_TRY(cz_member_fraction(cz_member_find_set(root, "attention_dropout"),
                              &config->attention_dropout, err));
    if (!is_type(config, "llama")) {
        config->has_qkv_bias = is_type(config, "qwen2");
        return read_window(root, config, err);
    }
    CZ_TRY(cz_member_flag(cz_member_find(root, "attention_bias"), &config->has_qkv_bias, err));
    config->has_attention_out_bias = config->has_qkv_bias;
    return cz_member_flag(cz_member_find(root, "mlp_bias"), &config->has_mlp_bias, err);
}

static cz_status read_encoder_positions(const cJSON *root, cz_model_config *config, cz_error *err)
{
    const cJSON *kind = cz_member_find_set(root, "position_embedding_type");
    if (kind && !cz_member_is(kind, "absolute"))
        return cz_member_refuse(
            kind, CZ_ERR_UNSUPPORTED,
            "choose a model with \"absolute\" positions, the kind that czero has", err);
    if (!is_type(config, "roberta"))
        return CZ_OK;
    config->first_position = (size_t)config->padding.index + 1;
    if (!config->padding.exists || config->first_position >= config->n_positions)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "RoBERTa's positions start after \"pad_token_id\", which leaves none of the "
                       "%zu; set it to the tokenizer's, which is usually 1",
                       config->n_positions);
    config->n_positions -= config->first_position;
    return CZ_OK;
}

static cz_status read_bert(const cJSON *root, cz_model_config *config, cz_error *err)
{
    config->activation = CZ_ACTIVATION_GELU;
    config->norm_eps = 1e-12;
    config->attention_dropout = config->residual_dropout = 0.1;
    config->n_types = 2;
    CZ_TRY(read_standard_keys(root, config, err));
    CZ_TRY(
        check_divides("hidden_size", config->width, "num_attention_heads", config->n_heads, err));
    set_plain_layers(config);
    CZ_TRY(read_encoder_positions(root, config, err));
    CZ_TRY(
        cz_member_size(cz_member_find(root, "type_vocab_size"), MAX_WIDTH, &config->n_types, err));
    CZ_TRY(cz_member_fraction(cz_member_find(root, "layer_norm_eps"), &config->norm_eps, err));
    CZ_TRY(cz_member_fraction(cz_member_find(root, "attention_probs_dropout_prob"),
                              &config->attention_dropout, err));
    CZ_TRY(cz_member_fraction(cz_member_find(root, "hidden_dropout_prob"),
                              &config->residual_dropout, err));
    config->embedding_dropout = config->classifier_dropout = config->residual_dropout;
    return cz_member_fraction(cz_member_find_set(root, "classifier_dropout"),
                              &config->classifier_dropout, err);
}

static cz_dtype read_stored_dtype(const cJSON *root)
{
    const char *name = cJSON_GetStringValue(cz_member_find(root, "dtype"));
    if (!name)
        name = cJSON_GetStringValue(cz_member_find(root, "torch_dtype"));
    if (name && strcmp(name, "bfloat16") == 0)
        return CZ_BF16;
    return name && strcmp(name, "float16") == 0 ? CZ_FP16 : CZ_FP32;
}

static cz_train_task read_stored_task(const cJSON *root, const cz_model_config *config)
{
    const cJSON *classes = cz_member_find(root, "architectures");
    const char *name = cJSON_IsArray(classes) ? cJSON_GetStringValue(classes->child) : NULL;
    for (cz_train_task task = 0; name && task < CZ_TASK_UNDECIDED; task++) {
        if (cz_task_embeds_sentences(task))
            continue; /* The bare model's class tells no task. */
        if (config->family->classes[task] && strcmp(name, config->family->classes[task]) == 0)
            return task;
    }
    return name && strcmp(name, "BertForPreTraining") == 0 ? CZ_TASK_MASKED_LM : CZ_TASK_UNDECIDED;
}

static cz_status read_labels(const cJSON *root, cz_model_config *config, cz_error *err)
{
    static const char *const other_problems[] = {"regression", "multi_label_classification"};
    for (size_t i = 0; i < CZ_LENGTH(other_problems); i++) {
        if (cz_member_is(cz_member_find(root, "problem_type"), other_problems[i]))
            config->other_problem = other_problems[i];
    }
    const cJSON *names = cz_member_find(root, "id2label");
    if (cJSON_IsObject(names) && names->child) {
        config->n_labels = (size_t)cJSON_GetArraySize(names);
        return CZ_OK;
    }
    config->n_labels = 2;
    return cz_member_size(cz_member_find_set(root, "num_labels"), CZ_MAX_LABELS, &config->n_labels,
                          err);
}

static cz_status read_config(const cJSON *root, cz_model_config *config, cz_error *err)
{
    *config = (cz_model_config){
        .scale_by_head_width = true,
        .tied_head = true,
        .init_deviation = 0.02,
        .stored_dtype = read_stored_dtype(root),
    };
    CZ_TRY(read_family(root, config, err));
    assert(config->family);
    CZ_TRY(refuse_other_variants(root, err));
    CZ_TRY(check_direction(root, config, err));
    if (config->is_encoder)
        CZ_TRY(read_bert(root, config, err));
    else if (config->family->architecture == CZ_ARCHITECTURE_LLAMA)
        CZ_TRY(read_llama(root, config, err));
    else
        CZ_TRY(read_gpt2(root, config, err));
    config->stored_task = read_stored_task(root, config);
    config->task = cz_language_task(config->is_encoder);
    CZ_TRY(cz_member_flag(cz_member_find(root, "tie_word_embeddings"), &config->tied_head, err));
    CZ_TRY(cz_member_number(cz_member_find(root, "initializer_range"), 0, 1000,
                            &config->init_deviation, err));
    return read_labels(root, config, err);
}

cz_status cz_model_config_load(const cz_fs *fs, const char *path, cz_model_config *out,
                               cz_error *err)
{
    cJSON *root = NULL;
    CZ_TRY(cz_json_load(fs, path, MAX_FILE_NBYTES, &root, err));
    const cz_status status = read_config(root, out, err);
    cz_error_prefix(status, err, "%s", path);
    cJSON_Delete(root);
    return status;
}

const char *cz_model_class(const cz_model_config *config)
{
    return config->task < CZ_TASK_UNDECIDED ? config->family->classes[config->task] : NULL;
}
