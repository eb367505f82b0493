#include "train/model/graph_build.h"

#include <assert.h>

#include "core/memory.h"
#include "core/text.h"
#include "train/model/layers.h"

static const cz_padding no_padding = {false, 0};

static bool has(const cz_graph_builder *b, cz_model_module module)
{
    return b->config->family->modules[module] != NULL;
}

static void build_embedding(cz_graph_builder *b)
{
    const cz_model_config *config = b->config;
    cz_graph_node *node = cz_graph_add_node(b, CZ_NODE_EMBEDDING, CZ_MODULE_TOKENS, CZ_GRAPH_NONE,
                                            cz_graph_define_stream(b));
    node->scale = config->embedding_scale;
    /* An encoder's dropout follows the embedding's norm, which is in the next unit. */
    node->dropout = config->is_encoder ? 0 : config->embedding_dropout;
    node->tensors[CZ_PARAM_ROLE_WEIGHT] =
        cz_add_embedding(&b->list, CZ_MODULE_TOKENS, config->vocab_size, config->padding);
    if (cz_head_is_tied(config)) {
        cz_model_tensor *embedding = &b->list.items[CZ_TOKEN_EMBEDDING];
        embedding->unit = cz_head_unit(config) + 1;
        embedding->tied_name = cz_tied_name(config, config->family->tied_weight);
    }
    if (has(b, CZ_MODULE_POSITIONS))
        node->tensors[CZ_PARAM_ROLE_POSITIONS] = cz_add_embedding(
            &b->list, CZ_MODULE_POSITIONS, config->first_position + config->n_positions,
            config->first_position > 0 ? config->padding : no_padding);
    if (has(b, CZ_MODULE_TYPES))
        node->tensors[CZ_PARAM_ROLE_TYPES] =
            cz_add_embedding(&b->list, CZ_MODULE_TYPES, config->n_types, no_padding);
}

static void build_language_head(cz_graph_builder *b, cz_graph_node *norm)
{
    const cz_model_config *config = b->config;
    if (config->family->build_lm_transform)
        norm = config->family->build_lm_transform(b, norm);
    cz_graph_node *node =
        cz_graph_add_node(b, CZ_NODE_LM_HEAD, CZ_MODULE_LM_HEAD, norm->out, CZ_GRAPH_NONE);
    node->tensors[CZ_PARAM_ROLE_WEIGHT] =
        config->tied_head
            ? CZ_TOKEN_EMBEDDING
            : cz_add_embedding(&b->list, CZ_MODULE_LM_HEAD, config->vocab_size, no_padding);
    if (config->family->tied_bias)
        node->tensors[CZ_PARAM_ROLE_BIAS] = cz_add_head_bias(&b->list);
}

static cz_graph_value define_pooled(cz_graph_builder *b, size_t width, bool is_fp32)
{
    return cz_graph_define(b, (cz_graph_value_form){width, is_fp32, true, CZ_SHARED_SCRATCH});
}

static void build_classifier(cz_graph_builder *b, cz_graph_value in)
{
    const cz_model_config *config = b->config;
    const cz_graph_value pooled = define_pooled(b, config->width, false);
    const cz_graph_value logits = define_pooled(b, config->n_labels, true);
    cz_graph_node *last = cz_graph_add_node(b, CZ_NODE_POOL, CZ_MODULE_POOL, in, pooled);
    if (config->family->build_pooler)
        last = config->family->build_pooler(b, last);
    cz_layer_linear(b, CZ_MODULE_CLASSIFIER, last->out, logits, config->is_encoder);
    cz_graph_add_node(b, CZ_NODE_EXAMPLE_LOSS, CZ_MODULE_CLASSIFIER, logits, CZ_GRAPH_NONE);
}

static void build_similarity(cz_graph_builder *b, cz_graph_value in)
{
    const size_t width = b->config->width;
    const cz_graph_value vector = define_pooled(b, width, true);
    cz_graph_add_node(b, CZ_NODE_POOL, CZ_MODULE_POOL, in, vector);
    cz_graph_add_node(b, CZ_NODE_EXAMPLE_LOSS, CZ_MODULE_POOL, vector, CZ_GRAPH_NONE);
    if (has(b, CZ_MODULE_POOLER)) {
        /* The bare model has these tensors, though no node uses them. */
        cz_graph_node unused =
            cz_graph_blank_node(CZ_NODE_LINEAR, CZ_MODULE_POOLER, CZ_GRAPH_NONE, CZ_GRAPH_NONE);
        unused.out_width = width;
        cz_add_linears(&b->list, width, true, &unused, 1);
    }
}

static void build_head(cz_graph_builder *b)
{
    const bool of_tokens = cz_task_predicts_tokens(b->config->task);
    const cz_model_module module =
        b->config->is_encoder ? CZ_MODULE_EDGE_NORM : CZ_MODULE_OUTER_NORM;
    cz_graph_node *norm = cz_layer_norm(b, module, CZ_GRAPH_INPUT,
                                        of_tokens ? CZ_NORM_TO_ACTIVATION : CZ_NORM_TO_STREAM);
    switch (cz_tasks[b->config->task].head) {
    case CZ_HEAD_LANGUAGE:
        build_language_head(b, norm);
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
            config->is_encoder ? "is not causal" : "is causal",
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

cz_status cz_model_set_lora(cz_model_config *config, const cz_lora *lora, cz_error *err)
{
    config->lora = *lora;
    config->parts_head = cz_head_is_tied(config) && (cz_is_copied(config, CZ_MODULE_TOKENS) ||
                                                     cz_is_copied(config, CZ_MODULE_LM_HEAD));
    if (config->parts_head && cz_task_predicts_masked_tokens(config->task))
        return cz_fail(err, CZ_ERR_UNSUPPORTED,
                       "--lora_modules_to_save would part the head from the embedding, but czero's "
                       "masked-lm head is tied to it; name other modules, or train without LoRA");
    config->tied_head &= !config->parts_head;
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

    cz_graph_builder b = {.config = config, .list = {.config = config, .items = items}};
    for (size_t unit = 0; unit < n_units; unit++) {
        b.list.unit = unit;
        b.graph = &graphs[unit];
        b.graph->n_values = CZ_GRAPH_INPUT;
        if (unit == 0) {
            b.graph->n_values++; /* It has no input. */
            build_embedding(&b);
            continue;
        }
        cz_graph_define_stream(&b);
        if (unit == cz_head_unit(config))
            build_head(&b);
        else
            config->family->build_block(&b);
    }
    const cz_status status = cz_check_lora_names(&b.list, err);
    if (status == CZ_OK)
        *out = (cz_model_tensors){items, b.list.count, graphs};
    else
        free(items);
    return status;
}
