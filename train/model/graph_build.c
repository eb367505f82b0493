/* The one transformer: its nodes, and with them its tensors. */
#include "train/model/graph_build.h"

#include <assert.h>

#include "core/memory.h"
#include "core/text.h"
#include "train/model/modules.h"

typedef struct builder {
    const cz_model_config *config;
    cz_module_list list;
    cz_unit_graph *graph; /* Of the list's unit. */
} builder;

static const cz_padding no_padding = {false, 0};

static bool has(const builder *b, cz_model_module module)
{
    return b->config->family->modules[module] != NULL;
}

static cz_graph_node blank_node(cz_graph_node_kind kind, cz_model_module module, cz_graph_value in,
                                cz_graph_value out)
{
    cz_graph_node node = {.kind = kind, .module = module, .in = in, .out = out};
    for (cz_param_role part = 0; part < CZ_PARAM_ROLE_COUNT; part++)
        node.tensors[part] = CZ_NO_TENSOR;
    return node;
}

static cz_graph_node *add_node(builder *b, cz_graph_node_kind kind, cz_model_module module,
                               cz_graph_value in, cz_graph_value out)
{
    assert(b->graph->n_nodes < CZ_MAX_NODES);
    cz_graph_node *node = &b->graph->nodes[b->graph->n_nodes++];
    *node = blank_node(kind, module, in, out);
    return node;
}

static cz_graph_value define(builder *b, cz_graph_value value, cz_graph_value_form form)
{
    b->graph->values[value] = form;
    return value;
}

static cz_graph_value define_stream(builder *b, cz_graph_value value)
{
    return define(b, value, (cz_graph_value_form){b->config->width, true, false, CZ_GRAD_STREAM});
}

static cz_graph_value define_activation(builder *b, cz_graph_value value, size_t width,
                                        cz_grad grad)
{
    return define(b, value, (cz_graph_value_form){.width = width, .grad = grad});
}

/* Normalizes INPUT or MIDDLE, into the activation type, into fp32, or both. */
static cz_graph_node *add_norm(builder *b, cz_model_module module, cz_graph_value in,
                               bool to_activation, bool to_stream)
{
    const bool is_first = in == CZ_GRAPH_INPUT;
    const cz_graph_value_form stats = {.width = sizeof(cz_norm_stats) / sizeof(float),
                                       .is_fp32 = true};
    cz_graph_node *node = add_node(b, CZ_OP_NORM, module, define_stream(b, in), CZ_GRAPH_NONE);
    node->aside = define(b, is_first ? CZ_GRAPH_INPUT_STATS : CZ_GRAPH_MIDDLE_STATS, stats);
    if (to_activation)
        node->out = define_activation(b, is_first ? CZ_GRAPH_INPUT_NORMED : CZ_GRAPH_MIDDLE_NORMED,
                                      b->config->width, CZ_GRAD_NARROW);
    if (to_stream)
        node->stream = define_stream(b, CZ_GRAPH_NORMED_STREAM);
    cz_add_norm(&b->list, node);
    return node;
}

typedef struct sibling {
    cz_model_module module;
    size_t width;
} sibling;

/* Linear layers that read `in`, and write `out` side by side. Returns the first. */
static cz_graph_node *add_siblings(builder *b, const sibling *layers, size_t count,
                                   cz_graph_value in, cz_graph_value out, bool has_bias)
{
    const cz_graph_value_form from = b->graph->values[in];
    const cz_graph_value low = (cz_graph_value)(CZ_GRAPH_LOW + b->graph->n_nodes);
    cz_graph_node *nodes = &b->graph->nodes[b->graph->n_nodes];
    for (size_t i = 0, out_begin = 0; i < count; out_begin += layers[i++].width) {
        cz_graph_node *node = add_node(b, CZ_OP_LINEAR, layers[i].module, in, out);
        node->out_begin = out_begin;
        node->out_width = layers[i].width;
        node->adds_to_in = i + 1 < count;
    }
    cz_add_linears(&b->list, from.width, has_bias, nodes, count);
    for (size_t i = 0; i < count; i++) {
        if (nodes[i].tensors[CZ_PARAM_ROLE_LORA_A] == CZ_NO_TENSOR)
            continue;
        nodes[i].low_begin = b->graph->values[low].width;
        const size_t width = nodes[i].low_begin + b->config->lora.rank;
        nodes[i].low =
            define(b, low, (cz_graph_value_form){width, false, from.is_pooled, CZ_GRAD_LOW});
    }
    return nodes;
}

static cz_graph_node *add_linear(builder *b, cz_model_module module, cz_graph_value in,
                                 cz_graph_value out, bool has_bias)
{
    return add_siblings(b, &(sibling){module, b->graph->values[out].width}, 1, in, out, has_bias);
}

static void activate(builder *b, cz_graph_node *node, cz_activation activation)
{
    const cz_graph_value_form sum = {.width = node->out_width,
                                     .is_pooled = b->graph->values[node->in].is_pooled};
    node->activation = activation;
    if (activation != CZ_ACTIVATION_NONE)
        node->aside = define(b, CZ_GRAPH_HIDDEN_SUM, sum);
}

static void build_embedding(builder *b)
{
    const cz_model_config *config = b->config;
    cz_graph_node *node = add_node(b, CZ_OP_EMBED, CZ_MODULE_TOKENS, CZ_GRAPH_NONE,
                                   define_stream(b, CZ_GRAPH_OUTPUT));
    node->dropout = config->is_encoder ? 0 : config->embedding_dropout;
    node->tensors[CZ_PARAM_ROLE_WEIGHT] =
        cz_add_table(&b->list, CZ_MODULE_TOKENS, config->vocab_size, config->padding);
    if (cz_head_is_tied(config)) {
        cz_model_tensor *table = &b->list.items[CZ_TOKEN_TABLE];
        table->unit = cz_head_unit(config) + 1;
        table->tied_name = cz_tied_name(config, config->family->tied_weight);
    }
    if (has(b, CZ_MODULE_POSITIONS))
        node->tensors[CZ_PARAM_ROLE_POSITIONS] = cz_add_table(
            &b->list, CZ_MODULE_POSITIONS, config->first_position + config->n_positions,
            config->first_position > 0 ? config->padding : no_padding);
    if (has(b, CZ_MODULE_TYPES))
        node->tensors[CZ_PARAM_ROLE_TYPES] =
            cz_add_table(&b->list, CZ_MODULE_TYPES, config->n_types, no_padding);
}

/* A branch adds to the norm's result in an encoder, and to its input in a decoder. */
static cz_graph_node *open_branch(builder *b, cz_model_module norm, cz_graph_value in)
{
    cz_graph_node *node = add_norm(b, norm, in, true, b->config->is_encoder);
    node->adds_to_in = !b->config->is_encoder;
    return node;
}

static void close_branch(builder *b, const cz_graph_node *norm, cz_model_module module,
                         cz_graph_value in, cz_graph_value out, bool has_bias)
{
    cz_graph_node *node = add_linear(b, module, in, define_stream(b, out), has_bias);
    node->stream = b->config->is_encoder ? norm->stream : norm->in;
    node->dropout = b->config->residual_dropout;
}

static void build_attention(builder *b)
{
    const cz_model_config *config = b->config;
    const size_t query_width = config->n_heads * config->head_width;
    const size_t key_width = config->n_kv_heads * config->head_width;
    const bool has_bias = config->has_qkv_bias;
    const bool follows_embedding = config->is_encoder && b->list.unit == 1;
    cz_graph_node *norm = open_branch(
        b, follows_embedding ? CZ_MODULE_OUTER_NORM : CZ_MODULE_EDGE_NORM, CZ_GRAPH_INPUT);
    norm->dropout = follows_embedding ? config->embedding_dropout : 0;

    const cz_graph_value qkv =
        define_activation(b, CZ_GRAPH_QKV, query_width + 2 * key_width, CZ_GRAD_WIDE);
    if (has(b, CZ_MODULE_QKV)) {
        add_linear(b, CZ_MODULE_QKV, norm->out, qkv, has_bias);
    } else {
        const sibling layers[] = {{CZ_MODULE_QUERY, query_width},
                                  {CZ_MODULE_KEY, key_width},
                                  {CZ_MODULE_VALUE, key_width}};
        add_siblings(b, layers, CZ_LENGTH(layers), norm->out, qkv, has_bias);
    }
    if (!has(b, CZ_MODULE_POSITIONS))
        add_node(b, CZ_OP_ROTATE, CZ_MODULE_ATTENTION, qkv, qkv);

    const cz_graph_value attended =
        define_activation(b, CZ_GRAPH_ATTENDED, query_width, CZ_GRAD_NARROW);
    cz_graph_node *attend = add_node(b, CZ_OP_ATTEND, CZ_MODULE_ATTENTION, qkv, attended);
    attend->aside =
        define(b, CZ_GRAPH_LSE, (cz_graph_value_form){.width = config->n_heads, .is_fp32 = true});
    attend->dropout = config->attention_dropout;
    close_branch(b, norm, CZ_MODULE_ATTENTION_OUT, attended, CZ_GRAPH_MIDDLE,
                 config->has_attention_out_bias);
}

static void build_mlp(builder *b)
{
    const cz_model_config *config = b->config;
    const size_t width = config->mlp_width;
    const bool has_bias = config->has_mlp_bias;
    const bool is_gated = has(b, CZ_MODULE_MLP_GATE);
    const cz_graph_node *norm = open_branch(b, CZ_MODULE_MIDDLE_NORM, CZ_GRAPH_MIDDLE);
    const cz_graph_value hidden =
        define_activation(b, CZ_GRAPH_HIDDEN, width, is_gated ? CZ_GRAD_GATED : CZ_GRAD_WIDE);
    if (is_gated) {
        const cz_graph_value sums =
            define_activation(b, CZ_GRAPH_HIDDEN_SUM, 2 * width, CZ_GRAD_WIDE);
        const sibling layers[] = {{CZ_MODULE_MLP_GATE, width}, {CZ_MODULE_MLP_IN, width}};
        add_siblings(b, layers, CZ_LENGTH(layers), norm->out, sums, has_bias);
        add_node(b, CZ_OP_GATE, CZ_MODULE_MLP_GATE, sums, hidden)->activation = config->activation;
    } else {
        activate(b, add_linear(b, CZ_MODULE_MLP_IN, norm->out, hidden, has_bias),
                 config->activation);
    }
    close_branch(b, norm, CZ_MODULE_MLP_OUT, hidden, CZ_GRAPH_OUTPUT, has_bias);
}

static void build_language_head(builder *b, cz_graph_value in)
{
    const cz_model_config *config = b->config;
    if (has(b, CZ_MODULE_LM_DENSE)) {
        /* RoBERTa's head has GELU whatever its blocks have. */
        const bool is_roberta = has(b, CZ_MODULE_CLASSIFIER_DENSE);
        cz_graph_node *dense =
            add_linear(b, CZ_MODULE_LM_DENSE, in, define_stream(b, CZ_GRAPH_MIDDLE), true);
        activate(b, dense, is_roberta ? CZ_ACTIVATION_GELU : config->activation);
        in = add_norm(b, CZ_MODULE_LM_NORM, CZ_GRAPH_MIDDLE, true, false)->out;
    }
    cz_graph_node *node = add_node(b, CZ_OP_PREDICT, CZ_MODULE_LM_HEAD, in, CZ_GRAPH_NONE);
    node->tensors[CZ_PARAM_ROLE_WEIGHT] =
        config->tied_head
            ? CZ_TOKEN_TABLE
            : cz_add_table(&b->list, CZ_MODULE_LM_HEAD, config->vocab_size, no_padding);
    if (config->family->tied_bias)
        node->tensors[CZ_PARAM_ROLE_BIAS] = cz_add_head_bias(&b->list);
}

static void build_classifier(builder *b, cz_graph_value in)
{
    const cz_model_config *config = b->config;
    const cz_graph_value pooled =
        define(b, CZ_GRAPH_POOLED, (cz_graph_value_form){config->width, false, true, CZ_GRAD_WIDE});
    const cz_graph_value logits = define(
        b, CZ_GRAPH_RESULT, (cz_graph_value_form){config->n_labels, true, true, CZ_GRAD_RESULT});
    cz_graph_node *pool = add_node(b, CZ_OP_POOL, CZ_MODULE_POOL, in, pooled);
    cz_graph_value features = pooled;
    if (config->is_encoder) {
        const bool has_own_dense = has(b, CZ_MODULE_CLASSIFIER_DENSE);
        features = define(b, CZ_GRAPH_HIDDEN,
                          (cz_graph_value_form){config->width, false, true, CZ_GRAD_NARROW});
        cz_graph_node *dense =
            add_linear(b, has_own_dense ? CZ_MODULE_CLASSIFIER_DENSE : CZ_MODULE_POOLER, pooled,
                       features, true);
        activate(b, dense, CZ_ACTIVATION_TANH);
        dense->dropout = config->classifier_dropout;
        pool->dropout = has_own_dense ? config->classifier_dropout : 0;
    }
    add_linear(b, CZ_MODULE_CLASSIFIER, features, logits, config->is_encoder);
    add_node(b, CZ_OP_ANSWER, CZ_MODULE_CLASSIFIER, logits, CZ_GRAPH_NONE);
}

static void build_similarity(builder *b, cz_graph_value in)
{
    const size_t width = b->config->width;
    const cz_graph_value vector =
        define(b, CZ_GRAPH_RESULT, (cz_graph_value_form){width, true, true, CZ_GRAD_RESULT});
    add_node(b, CZ_OP_POOL, CZ_MODULE_POOL, in, vector);
    add_node(b, CZ_OP_ANSWER, CZ_MODULE_POOL, vector, CZ_GRAPH_NONE);
    if (has(b, CZ_MODULE_POOLER)) {
        /* The bare model has these tensors, though no node uses them. */
        cz_graph_node unused =
            blank_node(CZ_OP_LINEAR, CZ_MODULE_POOLER, CZ_GRAPH_NONE, CZ_GRAPH_NONE);
        unused.out_width = width;
        cz_add_linears(&b->list, width, true, &unused, 1);
    }
}

static void build_head(builder *b)
{
    const bool of_tokens = cz_task_predicts_tokens(b->config->task);
    const cz_model_module module =
        b->config->is_encoder ? CZ_MODULE_EDGE_NORM : CZ_MODULE_OUTER_NORM;
    const cz_graph_node *norm = add_norm(b, module, CZ_GRAPH_INPUT, of_tokens, !of_tokens);
    switch (cz_tasks[b->config->task].head) {
    case CZ_HEAD_LANGUAGE:
        build_language_head(b, norm->out);
        break;
    case CZ_HEAD_CLASSIFIER:
        build_classifier(b, norm->stream);
        break;
    case CZ_HEAD_SENTENCE:
        build_similarity(b, norm->stream);
        break;
    }
}

static cz_status check_task(const cz_model_config *config, cz_error *err)
{
    assert(config->task < CZ_TASK_UNDECIDED);
    if (!cz_model_class(config))
        return cz_fail(
            err, CZ_ERR_UNSUPPORTED,
            "a \"%s\" model cannot do %s, as its attention %s; use --task %s, or another model",
            config->family->type, cz_task_names[config->task],
            config->is_encoder ? "looks ahead" : "is causal",
            cz_task_names[cz_language_task(config->is_encoder)]);
    if (cz_task_predicts_masked_tokens(config->task) && !config->tied_head)
        return cz_fail(
            err, CZ_ERR_UNSUPPORTED,
            "the model's \"tie_word_embeddings\" is false, but czero's masked-lm head is "
            "tied to the embedding; choose a model in which it is");
    if (!cz_task_predicts_label(config->task))
        return CZ_OK;
    if (config->other_problem)
        return cz_fail(err, CZ_ERR_UNSUPPORTED,
                       "the model's \"problem_type\" is \"%s\", but czero gives each example one "
                       "label; to train it so, remove that key from its config.json",
                       config->other_problem);
    if (config->n_labels < 2 || config->n_labels > CZ_MAX_LABELS)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "a classifier needs 2 to %s labels, not %zu; check the column of labels",
                       cz_count_text(CZ_MAX_LABELS).text, config->n_labels);
    return CZ_OK;
}

static cz_status check_lora(const cz_lora *lora, cz_error *err)
{
    if (lora->rank > CZ_MAX_LORA_RANK)
        return cz_fail(err, CZ_ERR_CONFIG, "--lora_r is %zu; make it at most %s", lora->rank,
                       cz_count_text(CZ_MAX_LORA_RANK).text);
    if (lora->rank > 0 && !(lora->dropout >= 0 && lora->dropout < 1))
        return cz_fail(err, CZ_ERR_CONFIG, "--lora_dropout is %g; make it from 0 to below 1",
                       lora->dropout);
    return CZ_OK;
}

cz_status cz_model_list_tensors(const cz_model_config *config, cz_model_tensors *out, cz_error *err)
{
    const size_t n_units = cz_head_unit(config) + 1;
    *out = (cz_model_tensors){0};
    CZ_TRY(check_task(config, err));
    CZ_TRY(check_lora(&config->lora, err));
    cz_model_tensor *items =
        cz_calloc(n_units, CZ_MAX_UNIT_TENSORS * sizeof *items + sizeof(cz_unit_graph), err);
    if (!items)
        return CZ_ERR_MEMORY;
    cz_unit_graph *graphs = (void *)(items + n_units * CZ_MAX_UNIT_TENSORS);

    builder b = {.config = config, .list = {.config = config, .items = items}};
    for (size_t unit = 0; unit < n_units; unit++) {
        b.list.unit = unit;
        b.graph = &graphs[unit];
        if (unit == 0) {
            build_embedding(&b);
        } else if (unit == cz_head_unit(config)) {
            build_head(&b);
        } else {
            build_attention(&b);
            build_mlp(&b);
        }
    }
    const cz_status status = cz_check_lora_targets(&b.list, err);
    if (status == CZ_OK)
        *out = (cz_model_tensors){items, b.list.count, graphs};
    else
        free(items);
    return status;
}

cz_status cz_model_add_entries(cz_table *table, const cz_model_tensor *tensor, cz_dtype dtype,
                               size_t key, cz_error *err)
{
    cz_entry entry = CZ_ENTRY_INIT;
    entry.name = tensor->name;
    entry.dtype = dtype;
    entry.shape = tensor->shape;
    entry.key = key;
    CZ_TRY(cz_table_add(table, &entry, err));
    if (!tensor->tied_name)
        return CZ_OK;
    entry.name = tensor->tied_name;
    entry.tied_to = tensor->name;
    return cz_table_add(table, &entry, err);
}
