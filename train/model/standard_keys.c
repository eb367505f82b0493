#include "train/model/standard_keys.h"

#include <math.h>

#include "core/numbers.h"

cz_status cz_keys_check_divides(const char *dividend_key, size_t dividend, const char *divisor_key,
                                size_t divisor, cz_error *err)
{
    if (dividend % divisor == 0)
        return CZ_OK;
    return cz_fail(err, CZ_ERR_CONFIG,
                   "\"%s\" is %zu, which \"%s\", %zu, does not divide; make it a multiple of that",
                   dividend_key, dividend, divisor_key, divisor);
}

void cz_keys_set_plain_layers(cz_model_config *config)
{
    config->n_kv_heads = config->n_heads;
    config->head_width = config->width / config->n_heads;
    config->attention_scale = 1 / sqrt((double)config->head_width);
    config->has_qkv_bias = config->has_attention_out_bias = config->has_mlp_bias = true;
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

cz_status cz_keys_read_standard(const cJSON *root, const cz_key_defaults *defaults,
                                cz_model_config *config, cz_error *err)
{
    const struct {
        const char *key;
        size_t fallback;
        size_t limit;
        size_t *out;
    } sizes[] = {
        {"vocab_size", defaults->vocab_size, CZ_MAX_EMBEDDINGS, &config->vocab_size},
        {"max_position_embeddings", defaults->n_positions, CZ_MAX_EMBEDDINGS, &config->n_positions},
        {"num_hidden_layers", defaults->n_blocks, CZ_MAX_BLOCKS, &config->n_blocks},
        {"hidden_size", defaults->width, CZ_MAX_WIDTH, &config->width},
        {"num_attention_heads", defaults->n_heads, CZ_MAX_WIDTH, &config->n_heads},
        {"intermediate_size", defaults->mlp_width, CZ_MAX_MLP_WIDTH, &config->mlp_width},
    };
    for (size_t i = 0; i < CZ_LENGTH(sizes); i++) {
        *sizes[i].out = sizes[i].fallback;
        CZ_TRY(
            cz_member_size(cz_member_find(root, sizes[i].key), sizes[i].limit, sizes[i].out, err));
    }
    config->n_kv_heads = defaults->n_kv_heads;
    config->head_width = defaults->head_width;
    config->padding = defaults->padding;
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
        CZ_TRY(cz_member_size(groups, CZ_MAX_WIDTH, &config->n_kv_heads, err));
    CZ_TRY(cz_keys_check_divides("num_attention_heads", config->n_heads, "num_key_value_heads",
                                 config->n_kv_heads, err));
    if (!head_width && config->head_width == 0) {
        CZ_TRY(cz_keys_check_divides("hidden_size", config->width, "num_attention_heads",
                                     config->n_heads, err));
        config->head_width = config->width / config->n_heads;
    }
    CZ_TRY(cz_member_size(head_width, CZ_MAX_WIDTH / config->n_heads, &config->head_width, err));
    config->attention_scale = 1 / sqrt((double)config->head_width);
    return CZ_OK;
}

cz_status cz_keys_read_decoder(const cJSON *root, const cz_key_defaults *defaults,
                               cz_model_config *config, cz_error *err)
{
    config->activation = CZ_ACTIVATION_SILU;
    config->norm_eps = defaults->norm_eps > 0 ? defaults->norm_eps : 1e-6;
    config->tied_head = false;
    CZ_TRY(cz_keys_read_standard(root, defaults, config, err));
    CZ_TRY(read_grouped_heads(root, config, err));
    CZ_TRY(cz_member_fraction(cz_member_find(root, "rms_norm_eps"), &config->norm_eps, err));
    return cz_member_fraction(cz_member_find_set(root, "attention_dropout"),
                              &config->attention_dropout, err);
}

cz_status cz_keys_read_rotary(const cJSON *root, cz_model_config *config, cz_error *err)
{
    cz_rotary_keys keys;
    CZ_TRY(cz_rotary_find_keys(root, config->head_width, config->n_positions, &keys, err));
    return cz_rotary_read(&keys, &config->rotaries[0], err);
}

cz_status cz_keys_read_attention_bias(const cJSON *root, cz_model_config *config, cz_error *err)
{
    CZ_TRY(cz_member_flag(cz_member_find(root, "attention_bias"), &config->has_qkv_bias, err));
    config->has_attention_out_bias = config->has_qkv_bias;
    return CZ_OK;
}

cz_status cz_keys_read_window(const cJSON *root, size_t fallback, cz_model_config *config,
                              cz_error *err)
{
    const cJSON *window = cz_member_find(root, "sliding_window");
    if (cJSON_IsNull(window))
        return CZ_OK;
    config->window = fallback;
    return cz_member_size(window, CZ_MAX_EMBEDDINGS, &config->window, err);
}

void cz_keys_slide_from(cz_model_config *config, size_t first)
{
    for (size_t block = first; block < config->n_blocks; block++)
        config->slides[block] = true;
}

cz_status cz_keys_read_layer_types(const cJSON *root, cz_model_config *config, cz_error *err)
{
    const cJSON *types = cz_member_find_set(root, "layer_types");
    const cJSON *type = cJSON_IsArray(types) ? types->child : NULL;
    size_t count = 0;
    for (; type && count < config->n_blocks; type = type->next, count++) {
        config->slides[count] = config->window > 0 && cz_member_is(type, "sliding_attention");
        if (!config->slides[count] && !cz_member_is(type, "full_attention"))
            break;
    }
    if (!types || (!type && count == config->n_blocks))
        return CZ_OK;
    return cz_member_refuse(types, CZ_ERR_UNSUPPORTED,
                            "czero needs one for each layer: \"full_attention\" or, with a window, "
                            "\"sliding_attention\"",
                            err);
}

cz_status cz_keys_check_normed_heads(const cz_model_config *config, cz_error *err)
{
    if (config->head_width <= CZ_MAX_NORMED_HEAD_WIDTH)
        return CZ_OK;
    return cz_fail(err, CZ_ERR_UNSUPPORTED,
                   "\"head_dim\" is %zu, but czero normalizes heads of at most %zu; choose a model "
                   "with narrower ones",
                   config->head_width, CZ_MAX_NORMED_HEAD_WIDTH);
}
