#include "tests/train/model/rig.h"

#include "core/dtype.h"
#include "tests/train/ops/twins.h"
#include "train/model/weights.h"
#include "train/ops/cpu.h"

static cz_model_config config_of(const char *members)
{
    const char *text = scratch_format("{\"vocab_size\": 23, \"num_hidden_layers\": 2,"
                                      "\"hidden_size\": 12, \"num_attention_heads\": 3,"
                                      "\"head_dim\": 4, \"max_position_embeddings\": 12, %s}",
                                      members);
    cz_model_config config;
    assert_ok(
        cz_model_config_load(cz_system_fs(), scratch_file("config.json", text), &config, &err));
    config.mlp_width = 20;
    config.embedding_dropout = 0.1;
    config.attention_dropout = 0.2;
    config.residual_dropout = 0.15;
    return config;
}

cz_model_config small_config(void)
{
    return config_of("\"model_type\": \"gpt2\"");
}

cz_model_config small_variant(size_t index)
{
    static const char *const families[] = {
        "\"model_type\": \"gpt2\"",
        "\"model_type\": \"llama\", \"head_dim\": 6, \"attention_bias\": true, \"mlp_bias\": true",
        "\"model_type\": \"qwen2\", \"num_key_value_heads\": 1, \"tie_word_embeddings\": true",
        "\"model_type\": \"mistral\", \"num_key_value_heads\": 3, \"sliding_window\": 4",
        "\"model_type\": \"roberta\", \"type_vocab_size\": 1",
        "\"model_type\": \"bert\"",
        "\"model_type\": \"qwen3\", \"num_key_value_heads\": 1, \"head_dim\": 6",
        "\"model_type\": \"gemma3_text\", \"num_key_value_heads\": 1, \"pad_token_id\": null",
        "\"model_type\": \"phi3\", \"resid_pdrop\": 0.1, \"partial_rotary_factor\": 0.5",
    };
    static const char *const all_linear[] = {"all-linear", NULL};
    cz_model_config config = config_of(families[index / 6]);
    const cz_train_task tasks[] = {config.task, CZ_TASK_CLASSIFICATION, CZ_TASK_SIMILARITY};
    config.task = tasks[index / 2 % 3];
    config.n_labels = 3;
    if (index % 2 == 1)
        config.lora = (cz_lora){.rank = 2, .alpha = 3, .dropout = 0.1, .targets = all_linear};
    return config;
}

rig *rig_create(cz_model_config config)
{
    rig *r = scratch_alloc(1, sizeof *r);
    r->config = config;
    r->stage = 3; /* In which the weights of a unit that was not acquired are not there. */
    r->model = (cz_model){.config = &r->config, .tensors = &r->tensors, .ops = &r->ops};
    assert_ok(cz_model_list_tensors(&config, &r->tensors, &err));
    for (size_t i = 0; i < r->tensors.count; i++)
        r->tensors.items[i].init_deviation = 0.3;
    return r;
}

size_t rig_numel(const rig *r, size_t tensor)
{
    return cz_shape_numel(&r->tensors.items[tensor].shape);
}

static cz_params *declare(const cz_model_tensors *tensors)
{
    cz_params *params;
    assert_ok(cz_params_create(&params, &err));
    assert_ok(cz_params_add_group(params, &(cz_group)CZ_GROUP_INIT, &err));
    for (size_t i = 0; i < tensors->count; i++) {
        const cz_model_tensor *tensor = &tensors->items[i];
        const cz_param param = {sizeof param, tensor->name,  tensor->shape, 0,
                                tensor->unit, tensor->frozen};
        assert_ok(cz_params_add(params, &param, &err));
    }
    return params;
}

/* With a first beta of 0, the first moment is the gradient. */
static cz_config *configure(const rig *r)
{
    cz_config *config;
    assert_ok(cz_config_parse(
        scratch_format("{\"zero_optimization\": {\"stage\": %d}, \"gradient_clipping\": 0,"
                       "\"train_micro_batch_size_per_gpu\": 1, \"gradient_accumulation_steps\": 2,"
                       "\"bf16\": {\"enabled\": %s},"
                       "\"fp16\": {\"enabled\": %s, \"loss_scale\": 1},"
                       "\"optimizer\": {\"type\": \"AdamW\","
                       "\"params\": {\"lr\": 0, \"betas\": [0, 0.9]}}}",
                       r->stage, r->weight_dtype == CZ_BF16 ? "true" : "false",
                       r->weight_dtype == CZ_FP16 ? "true" : "false"),
        &config, &err));
    return config;
}

static double **read_all(const rig *r, cz_table *table, cz_role role)
{
    double **arrays = scratch_alloc(r->tensors.count, sizeof *arrays);
    for (size_t i = 0; i < r->tensors.count; i++) {
        const cz_entry *entry = cz_table_find(table, r->tensors.items[i].name, role);
        if (!entry)
            continue;
        arrays[i] = scratch_alloc(rig_numel(r, i), sizeof(double));
        assert_ok(cz_table_read(table, entry, 0, rig_numel(r, i), CZ_FP64, arrays[i], &err));
    }
    return arrays;
}

void rig_start(rig *r)
{
    cz_cpu_setup setup = {CZ_ISA_SCALAR, 2, r->weight_dtype, r->activation_dtype};
    assert_ok(cz_isa_select(&setup.isa, &err));
    assert_ok(cz_cpu_ops_create_with(&setup, &r->ops, &err));

    cz_config *config = configure(r);
    cz_params *params = declare(&r->tensors);
    cz_engine_options options = {.size = sizeof options, .config = config, .params = params};
    assert_ok(cz_model_random_weights(&r->tensors, 1, &options.weights, &err));
    assert_ok(cz_engine_create(&options, &r->model.engine, &err));
    assert_ok(cz_slot_create(&r->model, 0, 0, &r->slot, &err));

    r->weights = read_all(r, options.weights, CZ_ROLE_WEIGHT);
    for (size_t i = 0; i < r->tensors.count; i++)
        round_values(r->weights[i], rig_numel(r, i), r->weight_dtype);
    cz_table_close(options.weights);
    cz_params_destroy(params);
    cz_config_destroy(config);
}

void rig_destroy(rig *r)
{
    cz_slot_destroy(r->slot);
    cz_engine_destroy(r->model.engine);
    cz_ops_destroy(&r->ops);
    free(r->tensors.items);
}

cz_status rig_pass(rig *r, const cz_batch *batch, cz_model_mode mode, double loss_factor,
                   cz_error *err)
{
    CZ_TRY(cz_forward_pass(&r->model, r->slot, batch, mode, loss_factor, err));
    return mode == CZ_MODEL_TRAIN ? cz_backward_pass(&r->model, r->slot, err) : CZ_OK;
}

double **rig_gradients(rig *r)
{
    cz_step_result result = CZ_STEP_RESULT_INIT;
    cz_table *table;
    assert_ok(cz_engine_step(r->model.engine, &result, &err));
    assert_int_equal(result.outcome, CZ_STEP_APPLIED);
    assert_ok(cz_engine_open_table(r->model.engine, &table, &err));
    double **gradients = read_all(r, table, CZ_ROLE_EXP_AVG);
    cz_table_close(table);
    return gradients;
}

cz_batch random_batch(const cz_model_config *config, uint64_t seed, size_t n_examples)
{
    const size_t n_rows = n_examples * cz_task_rows_an_example(config->task);
    test_rng rng = {seed, 0};
    cz_batch batch = {
        .n_rows = n_rows,
        .row_starts = scratch_alloc(n_rows + 1, sizeof(size_t)),
        .row_seeds = scratch_alloc(n_rows, sizeof(uint64_t)),
        .tokens = scratch_alloc(n_rows * config->n_positions, sizeof(int32_t)),
        .targets = scratch_alloc(n_rows * config->n_positions, sizeof(int32_t)),
        .types = scratch_alloc(n_rows * config->n_positions, sizeof(int32_t)),
        .answers = scratch_alloc(n_examples, sizeof(double)),
    };
    for (size_t row = 0; row < n_rows; row++) {
        batch.row_seeds[row] = rng_bits(&rng);
        batch.row_starts[row + 1] = batch.n_tokens += 1 + rng_below(&rng, config->n_positions);
    }
    for (size_t t = 0; t < batch.n_tokens; t++) {
        const bool has_target = t == 0 || rng_chance(&rng, 0.8);
        batch.tokens[t] = (int32_t)rng_below(&rng, config->vocab_size);
        batch.targets[t] = has_target ? (int32_t)rng_below(&rng, config->vocab_size) : CZ_NO_TARGET;
        batch.n_targets += has_target;
        if (config->n_types > 1)
            batch.types[t] = (int32_t)rng_below(&rng, config->n_types);
    }
    if (cz_task_predicts_tokens(config->task))
        return batch;
    batch.n_targets = n_examples;
    for (size_t i = 0; i < n_examples; i++)
        batch.answers[i] = config->task == CZ_TASK_SIMILARITY
                               ? rng_between(&rng, -1, 1)
                               : (double)rng_below(&rng, config->n_labels);
    return batch;
}
