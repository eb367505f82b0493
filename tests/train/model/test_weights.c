/* The list of tensors, and the tables from which training starts. */
#include <math.h>
#include <string.h>

#include "ckpt/table/table.h"
#include "core/dtype.h"
#include "core/text.h"
#include "tests/support/support.h"
#include "train/model/weights.h"

#define PREFIX "transformer."

static cz_model_config config_of(const char *type, const char *members)
{
    const char *text = scratch_format("{\"model_type\": \"%s\", %s}", type, members);
    cz_model_config config;
    assert_ok(
        cz_model_config_load(cz_system_fs(), scratch_file("config.json", text), &config, &err));
    return config;
}

static cz_model_config distilgpt2(void)
{
    return config_of("gpt2", "\"n_layer\": 6");
}

static cz_model_config tiny_config(void)
{
    return config_of("gpt2", "\"vocab_size\": 7, \"n_positions\": 5, \"n_layer\": 1, \"n_embd\": 4,"
                             "\"n_head\": 2, \"n_inner\": 6");
}

static cz_model_tensors list_tensors(cz_model_config config)
{
    cz_model_tensors tensors;
    assert_ok(cz_model_list_tensors(&config, &tensors, &err));
    cz_model_tensor *items = scratch_alloc(tensors.count, sizeof *items);
    memcpy(items, tensors.items, tensors.count * sizeof *items);
    free(tensors.items);
    return (cz_model_tensors){.items = items, .count = tensors.count};
}

static cz_model_tensors tiny_tensors(bool tied)
{
    cz_model_config config = tiny_config();
    config.tied_head = tied;
    return list_tensors(config);
}

static void the_tensors_are_those_of_transformers(void **state)
{
    (void)state;
    const cz_model_tensors tensors = list_tensors(distilgpt2());
    size_t numel = 0;
    for (size_t i = 0; i < tensors.count; i++) {
        const cz_model_tensor *tensor = &tensors.items[i];
        numel += cz_shape_numel(&tensor->shape);
        assert_int_equal(tensor->no_decay,
                         cz_ends_with(tensor->name, "bias") || strstr(tensor->name, "ln_"));
    }
    assert_int_equal(tensors.count, 76);
    assert_int_equal(numel, 81912576);
    assert_string_equal(tensors.items[0].tied_name, "lm_head.weight");
    assert_int_equal(tensors.items[0].unit, 8);
    const cz_model_tensor *projection = &tensors.items[tensors.count - 4];
    assert_string_equal(projection->name, "transformer.h.5.mlp.c_proj.weight");
    assert_string_equal(cz_shape_text(&projection->shape).text, "[3072, 768]");
    assert_int_equal(projection->unit, 6);

    const cz_model_tensors untied = tiny_tensors(false);
    assert_null(untied.items[0].tied_name);
    assert_string_equal(untied.items[untied.count - 1].name, "lm_head.weight");
}

/* The counts are those of transformers, for roberta-base, bert-base-uncased and SmolLM2-135M. */
static void each_family_and_task_has_its_parameters(void **state)
{
    (void)state;
    static const char roberta[] = "\"max_position_embeddings\": 514, \"type_vocab_size\": 1";
    static const struct {
        const char *type;
        const char *members;
        cz_train_task task;
        size_t numel;
    } cases[] = {
        {"roberta", roberta, CZ_TASK_MASKED_LM, 124697433},
        {"roberta", roberta, CZ_TASK_CLASSIFICATION, 124647170},
        {"roberta", roberta, CZ_TASK_SIMILARITY, 124645632},
        {"bert", "\"pad_token_id\": 0", CZ_TASK_MASKED_LM, 109514298},
        {"bert", "\"pad_token_id\": 0", CZ_TASK_CLASSIFICATION, 109483778},
        {"llama",
         "\"vocab_size\": 49152, \"hidden_size\": 576, \"intermediate_size\": 1536,"
         "\"num_hidden_layers\": 30, \"num_attention_heads\": 9, \"num_key_value_heads\": 3,"
         "\"tie_word_embeddings\": true",
         CZ_TASK_CAUSAL_LM, 134515008},
    };
    for (size_t i = 0; i < CZ_LENGTH(cases); i++) {
        cz_model_config config = config_of(cases[i].type, cases[i].members);
        config.task = cases[i].task;
        const cz_model_tensors tensors = list_tensors(config);
        size_t numel = 0;
        for (size_t j = 0; j < tensors.count; j++)
            numel += cz_shape_numel(&tensors.items[j].shape);
        assert_int_equal(numel, cases[i].numel);
    }
}

static void a_task_or_target_that_the_model_lacks_is_refused(void **state)
{
    (void)state;
    cz_model_tensors tensors;
    cz_model_config config = tiny_config();
    config.task = CZ_TASK_MASKED_LM;
    assert_fails(cz_model_list_tensors(&config, &tensors, &err), CZ_ERR_UNSUPPORTED, "\"gpt2\"",
                 "masked-lm", "--task causal-lm");
    config = tiny_config();
    config.lora = (cz_lora){.rank = 2, .targets = (const char *[]){"c_fc", "q_proj", NULL}};
    assert_fails(cz_model_list_tensors(&config, &tensors, &err), CZ_ERR_CONFIG, "\"q_proj\"",
                 "attn.c_attn", "all-linear");
}

static float *read_range(cz_table *table, const char *name, size_t begin, size_t numel)
{
    const cz_entry *entry = cz_table_find(table, name, CZ_ROLE_WEIGHT);
    float *values = scratch_alloc(numel, sizeof *values);
    assert_non_null(entry);
    assert_ok(cz_table_read(table, entry, begin, numel, CZ_FP32, values, &err));
    return values;
}

static void check_normal(const float *values, size_t numel, double deviation)
{
    double moments[3] = {0};
    for (size_t i = 0; i < numel; i++) {
        const double x = values[i] / deviation;
        moments[0] += x / (double)numel;
        moments[1] += x * x / (double)numel;
        moments[2] += x * x * x * x / (double)numel;
    }
    assert_near(moments[0], 0, 0.01);
    assert_near(moments[1], 1, 0.015);
    assert_near(moments[2], 3, 0.1);
}

static void random_weights_follow_the_seed(void **state)
{
    (void)state;
    enum {
        NUMEL = 200000
    };
    const char *name = PREFIX "h.0.mlp.c_fc.weight";
    const cz_model_tensors tensors = list_tensors(distilgpt2());
    cz_table *table;
    cz_table *other;
    assert_ok(cz_model_random_weights(&tensors, 1, &table, &err));
    assert_ok(cz_model_random_weights(&tensors, 2, &other, &err));

    const float *values = read_range(table, name, 0, NUMEL);
    check_normal(values, NUMEL, 0.02);
    check_normal(read_range(table, PREFIX "h.3.attn.c_proj.weight", 0, NUMEL), NUMEL,
                 0.02 / sqrt(12));
    assert_true(*read_range(table, PREFIX "ln_f.weight", 5, 1) == 1);
    assert_true(*read_range(table, PREFIX "h.0.mlp.c_fc.bias", 5, 1) == 0);
    assert_memory_equal(read_range(table, name, 1001, 7), values + 1001, 7 * sizeof *values);
    assert_true(*read_range(other, name, 0, 1) != values[0]);
    assert_true(*read_range(table, PREFIX "h.1.mlp.c_fc.weight", 0, 1) != values[0]);
    assert_true(*read_range(table, "lm_head.weight", 9, 1) ==
                *read_range(table, PREFIX "wte.weight", 9, 1));
    cz_table_close(table);
    cz_table_close(other);
}

/* A seed must give the weights that it gave in earlier releases. */
static void random_weights_keep_their_bits(void **state)
{
    (void)state;
    const size_t begin = 3;
    const size_t numel = 100000;
    const char *name = PREFIX "h.0.mlp.c_fc.weight";
    const cz_model_tensors tensors = list_tensors(distilgpt2());
    float *values = scratch_alloc(numel, sizeof *values);
    cz_table *table;
    assert_ok(cz_model_random_weights(&tensors, 1, &table, &err));
    assert_ok(cz_table_read_threaded(table, cz_table_find(table, name, CZ_ROLE_WEIGHT), begin,
                                     numel, CZ_FP32, values, &err));
    for (size_t i = 0; i < numel; i++) {
        const uint64_t bits = cz_mix(cz_hash_bytes(1, name, strlen(name)), begin + i);
        const float radius = sqrtf(-2 * logf(((float)(bits >> 32) + 1) * 0x1p-32F));
        const float angle = (float)(uint32_t)bits * (float)(2 * M_PI * 0x1p-32);
        assert_true(values[i] == (float)(0.02 * (radius * cosf(angle))));
    }
    cz_table_close(table);
}

/* In these files, element i of an entry is 1000 times its key, plus i. */
static cz_status read_counting(void *context, const cz_entry *entry, size_t begin, size_t numel,
                               void *dst, cz_error *err)
{
    (void)context, (void)err;
    for (size_t i = 0; i < numel; i++)
        ((float *)dst)[i] = (float)(1000 * entry->key + begin + i);
    return CZ_OK;
}

static void add_entry(cz_table *file, const char *name, cz_shape shape, cz_dtype dtype, size_t key)
{
    const cz_entry entry = {sizeof entry, name, .dtype = dtype, .shape = shape, .key = key};
    assert_ok(cz_table_add(file, &entry, &err));
}

/* The tiny tied model, without its token embedding. */
static cz_table *file_with_prefix(const char *prefix)
{
    const cz_model_tensors tensors = tiny_tensors(true);
    const cz_source source = {sizeof source, "m.safetensors", .read = read_counting};
    cz_table *file;
    assert_ok(cz_table_create(&source, &file, &err));
    for (size_t i = 1; i < tensors.count; i++)
        add_entry(file, scratch_format("%s%s", prefix, tensors.items[i].name + strlen(PREFIX)),
                  tensors.items[i].shape, CZ_FP32, i);
    return file;
}

static cz_table *file_with(const char *name, size_t n_entries, cz_dtype dtype)
{
    cz_table *file = file_with_prefix(PREFIX);
    add_entry(file, name, (cz_shape){2, {n_entries, 4}}, dtype, 0);
    return file;
}

static void keep_message(void *context, cz_log_level level, const char *text)
{
    assert_int_equal(level, CZ_LOG_WARNING);
    *(const char **)context = scratch_format("%s", text);
}

/* Checks the view of a file, and returns its warning or NULL. */
static const char *adapt_and_read(cz_table *file)
{
    const cz_model_tensors tensors = tiny_tensors(true);
    const char *warning = NULL;
    const cz_log log = {.context = &warning, .message = keep_message};
    cz_table *view;
    assert_ok(cz_model_adapt_weights(&tensors, file, NULL, 0, &log, &view, &err));
    assert_int_equal(cz_table_n_entries(view), tensors.count + 1);
    for (size_t i = 0; i < tensors.count; i++)
        assert_near(*read_range(view, tensors.items[i].name, 3, 1), 1000.0 * (double)i + 3, 0);
    assert_near(*read_range(view, "lm_head.weight", 3, 1), 3, 0);
    cz_table_close(view);
    return warning;
}

static void files_load_whatever_their_prefix(void **state)
{
    (void)state;
    static const char *const prefixes[] = {"", PREFIX, "module.transformer.", "_orig_mod.graph."};
    for (size_t i = 0; i < CZ_LENGTH(prefixes); i++) {
        cz_table *file = file_with_prefix(prefixes[i]);
        add_entry(file, scratch_format("%swte.weight", prefixes[i]), (cz_shape){2, {7, 4}}, CZ_FP32,
                  0);
        add_entry(file, scratch_format("%sh.0.attn.bias", prefixes[i]), (cz_shape){0}, CZ_BOOL, 0);
        add_entry(file, "h.0.attn.masked_bias", (cz_shape){0}, CZ_FP32, 0);
        assert_null(adapt_and_read(file));
    }
}

static void a_tied_tensor_loads_under_either_name_or_both(void **state)
{
    (void)state;
    assert_null(adapt_and_read(file_with("lm_head.weight", 7, CZ_FP32)));
    cz_table *file = file_with("lm_head.weight", 7, CZ_FP32);
    add_entry(file, PREFIX "wte.weight", (cz_shape){2, {7, 4}}, CZ_FP32, 0);
    assert_null(adapt_and_read(file));
}

static void other_tensors_get_one_warning(void **state)
{
    (void)state;
    cz_table *file = file_with(PREFIX "wte.weight", 7, CZ_FP32);
    for (int i = 0; i < 5; i++)
        add_entry(file, scratch_format("extra.%d", i), (cz_shape){0}, CZ_FP32, 0);
    assert_contains(
        adapt_and_read(file),
        "m.safetensors: ignoring \"extra.0\", \"extra.1\", \"extra.2\", \"extra.3\" and 1 more");
}

static void a_new_head_starts_from_the_seed_and_is_announced(void **state)
{
    (void)state;
    cz_model_config config = tiny_config();
    config.task = CZ_TASK_CLASSIFICATION;
    const cz_model_tensors tensors = list_tensors(config);
    float firsts[3];
    for (size_t i = 0; i < CZ_LENGTH(firsts); i++) {
        const char *warning = NULL;
        const cz_log log = {.context = &warning, .message = keep_message};
        cz_table *file = file_with("wte.weight", 7, CZ_FP32);
        cz_table *view;
        if (i == 1) /* A head for five labels is of no use for two. */
            add_entry(file, "score.weight", (cz_shape){2, {5, 4}}, CZ_FP32, 1);
        assert_ok(cz_model_adapt_weights(&tensors, file, NULL, i / 2, &log, &view, &err));
        assert_contains(warning, "new, from the seed");
        assert_contains(warning, "score.weight");
        firsts[i] = *read_range(view, "score.weight", 0, 1);
        cz_table_close(view);
    }
    assert_true(firsts[0] == firsts[1] && firsts[1] != firsts[2]);
}

static cz_status adapt(cz_table *file, bool tied, cz_error *err)
{
    const cz_model_tensors tensors = tiny_tensors(tied);
    cz_table *view;
    const cz_status status = cz_model_adapt_weights(&tensors, file, NULL, 0, NULL, &view, err);
    assert_null(view);
    return status;
}

static void a_file_of_another_model_is_refused(void **state)
{
    (void)state;
    assert_fails(adapt(file_with_prefix(""), true, &err), CZ_ERR_FORMAT,
                 "m.safetensors: transformer.wte.weight is missing");
    assert_fails(adapt(file_with("wte.weight", 7, CZ_FP32), false, &err), CZ_ERR_FORMAT,
                 "lm_head.weight is missing");
    assert_fails(adapt(file_with("wte.weight", 8, CZ_FP32), true, &err), CZ_ERR_FORMAT,
                 "wte.weight", "[8, 4]", "[7, 4]");
    assert_fails(adapt(file_with("wte.weight", 7, CZ_INT8), true, &err), CZ_ERR_UNSUPPORTED,
                 "wte.weight", "int8");
    assert_fails(adapt(file_with("teacher.wpe.weight", 5, CZ_FP32), true, &err), CZ_ERR_FORMAT,
                 "transformer.wpe.weight and teacher.wpe.weight");
    cz_table *file = file_with("wte.weight", 7, CZ_FP32);
    add_entry(file, "lm_head.weight", (cz_shape){2, {7, 4}}, CZ_FP32, 1);
    assert_fails(adapt(file, true, &err), CZ_ERR_FORMAT, "differ", "tie_word_embeddings");
}

static cz_status open_spare(void *context, cz_table **out, cz_error *err)
{
    (void)err;
    *out = file_with(context, 7, CZ_FP32);
    return CZ_OK;
}

static void what_a_checkpoint_lacks_comes_from_the_model(void **state)
{
    (void)state;
    const cz_model_tensors tensors = tiny_tensors(true);
    const char *warning = NULL;
    const cz_log log = {.context = &warning, .message = keep_message};
    const cz_spare_weights spare = {open_spare, "wte.weight"};
    cz_table *file = file_with_prefix("module." PREFIX);
    cz_entry moment = *cz_table_entry(file, 0);
    moment.role = CZ_ROLE_EXP_AVG;
    moment.n_updates = 5;
    assert_ok(cz_table_add(file, &moment, &err));

    cz_table *view;
    assert_ok(cz_model_adapt_weights(&tensors, file, &spare, 0, &log, &view, &err));
    assert_contains(warning, "lacks 1 of the model's tensors, such as " PREFIX "wte.weight");
    assert_near(*read_range(view, "lm_head.weight", 3, 1), 3, 0);
    assert_int_equal(cz_table_find(view, PREFIX "wpe.weight", CZ_ROLE_EXP_AVG)->n_updates, 5);
    cz_table_close(view);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_tensors_are_those_of_transformers),
        cmocka_unit_test(each_family_and_task_has_its_parameters),
        cmocka_unit_test(a_task_or_target_that_the_model_lacks_is_refused),
        cmocka_unit_test(a_new_head_starts_from_the_seed_and_is_announced),
        cmocka_unit_test(random_weights_follow_the_seed),
        cmocka_unit_test(random_weights_keep_their_bits),
        cmocka_unit_test(files_load_whatever_their_prefix),
        cmocka_unit_test(a_tied_tensor_loads_under_either_name_or_both),
        cmocka_unit_test(other_tensors_get_one_warning),
        cmocka_unit_test(a_file_of_another_model_is_refused),
        cmocka_unit_test(what_a_checkpoint_lacks_comes_from_the_model),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
