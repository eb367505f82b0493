#include "tests/support/support.h"
#include "train/model/config.h"

static cz_status load_text(const char *text, cz_model_config *out, cz_error *err)
{
    return cz_model_config_load(cz_system_fs(), scratch_file("config.json", text), out, err);
}

static cz_status load_gpt2(const char *members, cz_model_config *out, cz_error *err)
{
    return load_text(scratch_format("{\"model_type\": \"gpt2\", %s}", members), out, err);
}

static void missing_keys_get_the_defaults_of_transformers(void **state)
{
    (void)state;
    cz_model_config config;
    assert_ok(load_gpt2("\"n_ctx\": 7, \"n_inner\": null, \"pruned_heads\": {},"
                        "\"add_cross_attention\": false, \"reorder_and_upcast_attn\": true",
                        &config, &err));
    assert_int_equal(config.vocab_size, 50257);
    assert_int_equal(config.n_positions, 1024);
    assert_int_equal(config.n_blocks, 12);
    assert_int_equal(config.width, 768);
    assert_int_equal(config.n_heads, 12);
    assert_int_equal(config.mlp_width, 3072);
    assert_int_equal(config.activation, CZ_ACTIVATION_GELU_TANH);
    assert_true(config.attention_scale == 0.125 && !config.scale_by_depth && config.tied_head);
    assert_true(config.norm_eps == 1e-5 && config.init_deviation == 0.02);
    assert_true(config.embedding_dropout == 0.1 && config.attention_dropout == 0.1 &&
                config.residual_dropout == 0.1);
}

static void every_option_is_read(void **state)
{
    (void)state;
    cz_model_config config;
    assert_ok(load_gpt2(
        "\"vocab_size\": 9, \"n_positions\": 8, \"n_layer\": 1, \"n_layer\": 7, \"n_embd\": 6,"
        "\"n_head\": 3, \"n_inner\": 5, \"activation_function\": \"relu\","
        "\"scale_attn_weights\": false, \"scale_attn_by_inverse_layer_idx\": true,"
        "\"tie_word_embeddings\": false, \"layer_norm_epsilon\": 0.5, \"initializer_range\": 1,"
        "\"embd_pdrop\": 0, \"attn_pdrop\": 0.2, \"resid_pdrop\": 0.3",
        &config, &err));
    assert_true(config.vocab_size == 9 && config.n_positions == 8 && config.n_blocks == 7);
    assert_true(config.width == 6 && config.n_heads == 3 && config.mlp_width == 5);
    assert_int_equal(config.activation, CZ_ACTIVATION_RELU);
    assert_true(config.attention_scale == 1 && config.scale_by_depth && !config.tied_head);
    assert_true(config.norm_eps == 0.5 && config.init_deviation == 1);
    assert_true(config.embedding_dropout == 0 && config.attention_dropout == 0.2 &&
                config.residual_dropout == 0.3);

    assert_ok(load_gpt2("\"max_position_embeddings\": 8, \"num_hidden_layers\": 7,"
                        "\"hidden_size\": 6, \"n_embd\": 6, \"num_attention_heads\": 3",
                        &config, &err));
    assert_true(config.n_positions == 8 && config.n_blocks == 7 && config.width == 6);
    assert_true(config.n_heads == 3 && config.mlp_width == 24);
}

static void what_cannot_be_honoured_is_refused_by_name(void **state)
{
    (void)state;
    static const struct {
        const char *key;
        const char *value;
        cz_status status;
        const char *remedy;
    } cases[] = {
        {"model_type", "\"t5\"", CZ_ERR_UNSUPPORTED, "\"gpt2\""},
        {"add_cross_attention", "true", CZ_ERR_UNSUPPORTED, "decoder"},
        {"pruned_heads", "{\"0\":[1]}", CZ_ERR_UNSUPPORTED, "unpruned"},
        {"quantization_config", "{\"bits\":4}", CZ_ERR_UNSUPPORTED, "original"},
        {"auto_map", "{\"AutoModel\":\"a.B\"}", CZ_ERR_UNSUPPORTED, "own code"},
        {"is_causal", "false", CZ_ERR_UNSUPPORTED, "remove"},
        {"activation_function", "\"mish\"", CZ_ERR_UNSUPPORTED, "gelu_new"},
        {"activation_function", "null", CZ_ERR_UNSUPPORTED, "gelu_new"},
        {"n_layer", "0", CZ_ERR_CONFIG, "1 to 1,024"},
        {"n_layer", "100000", CZ_ERR_CONFIG, "1 to 1,024"},
        {"n_embd", "\"768\"", CZ_ERR_CONFIG, "whole number"},
        {"n_embd", "770", CZ_ERR_CONFIG, "\"n_head\", 12"},
        {"n_head", "1.5", CZ_ERR_CONFIG, "whole number"},
        {"n_inner", "-1", CZ_ERR_CONFIG, "whole number"},
        {"vocab_size", "1e+30", CZ_ERR_CONFIG, "16,777,216"},
        {"attn_pdrop", "1", CZ_ERR_CONFIG, "below 1"},
        {"layer_norm_epsilon", "-1", CZ_ERR_CONFIG, "from 0"},
        {"initializer_range", "[]", CZ_ERR_CONFIG, "from 0"},
        {"tie_word_embeddings", "\"false\"", CZ_ERR_CONFIG, "true or false"},
    };
    cz_model_config config;
    for (size_t i = 0; i < CZ_LENGTH(cases); i++) {
        const char *member = scratch_format("\"%s\": %s", cases[i].key, cases[i].value);
        assert_fails(load_gpt2(member, &config, &err), cases[i].status,
                     scratch_format("config.json: \"%s\" is %s", cases[i].key, cases[i].value),
                     cases[i].remedy);
    }
    assert_fails(load_gpt2("\"n_embd\": 24, \"hidden_size\": 48", &config, &err), CZ_ERR_CONFIG,
                 "\"n_embd\" is 24", "\"hidden_size\"", "48");
    assert_fails(load_text("{}", &config, &err), CZ_ERR_CONFIG, "\"model_type\" is missing");
    assert_fails(load_text("[1]", &config, &err), CZ_ERR_FORMAT, "config.json");
}

static void other_families_refuse_what_is_not_built(void **state)
{
    (void)state;
    static const struct {
        const char *type;
        const char *members;
        cz_status status;
        const char *named;
    } cases[] = {
        {"gemma3", "\"text_config\": {}", CZ_ERR_UNSUPPORTED, "czero run"},
        {"gemma3_text", "\"final_logit_softcapping\": 30", CZ_ERR_UNSUPPORTED, "softcapping"},
        {"qwen3", "\"head_dim\": 512", CZ_ERR_UNSUPPORTED, "at most 256"},
        {"phi3", "\"rope_scaling\": {\"type\": \"su\", \"long_factor\": [1]}", CZ_ERR_CONFIG,
         "the 48 pairs"},
        {"llama", "\"rope_scaling\": {\"type\": \"dynamic\"}", CZ_ERR_UNSUPPORTED, "\"dynamic\""},
        {"llama", "\"rope_scaling\": 2", CZ_ERR_UNSUPPORTED, "rope_scaling"},
        {"llama", "\"rope_parameters\": {\"rope_type\": \"llama3\"}", CZ_ERR_CONFIG, "\"factor\""},
        {"llama", "\"partial_rotary_factor\": 0.5", CZ_ERR_UNSUPPORTED, "partial_rotary_factor"},
        {"llama", "\"num_key_value_heads\": 5", CZ_ERR_CONFIG, "num_key_value_heads"},
        {"llama", "\"head_dim\": 7", CZ_ERR_CONFIG, "head_dim"},
        {"llama", "\"pad_token_id\": 32000", CZ_ERR_CONFIG, "pad_token_id"},
        {"qwen2", "\"layer_types\": [\"linear_attention\"]", CZ_ERR_UNSUPPORTED, "layer_types"},
        {"bert", "\"is_decoder\": true", CZ_ERR_UNSUPPORTED, "is_decoder"},
        {"bert", "\"position_embedding_type\": \"relative_key\"", CZ_ERR_UNSUPPORTED, "relative"},
        {"roberta", "\"pad_token_id\": null", CZ_ERR_CONFIG, "pad_token_id"},
    };
    for (size_t i = 0; i < CZ_LENGTH(cases); i++) {
        const char *text =
            scratch_format("{\"model_type\": \"%s\", %s}", cases[i].type, cases[i].members);
        cz_model_config config;
        assert_fails(load_text(text, &config, &err), cases[i].status, cases[i].named);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(missing_keys_get_the_defaults_of_transformers),
        cmocka_unit_test(every_option_is_read),
        cmocka_unit_test(what_cannot_be_honoured_is_refused_by_name),
        cmocka_unit_test(other_families_refuse_what_is_not_built),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
