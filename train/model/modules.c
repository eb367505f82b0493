#include "train/model/modules.h"

#include <assert.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "core/text.h"

#define ALL_LINEAR "all-linear"
#define COPY ".modules_to_save.default"
#define LORA_A ".lora_A.default.weight"

/* A module's name in transformers' model. */
typedef struct path {
    char text[64];
} path;

static path path_of(const cz_module_list *list, cz_model_module module)
{
    const cz_model_config *config = list->config;
    const cz_family *family = config->family;
    const char *base = cz_task_embeds_sentences(config->task) ? "" : family->base;
    const char *name = family->modules[module];
    path result;
    if (cz_is_in_head(module)) {
        snprintf(result.text, sizeof result.text, "%s", name);
    } else if (module >= CZ_MODULE_EDGE_NORM) {
        const bool of_block_before = config->is_encoder && module == CZ_MODULE_EDGE_NORM;
        snprintf(result.text, sizeof result.text, "%s%s.%zu.%s", base, family->blocks,
                 list->unit - 1 - of_block_before, name);
    } else {
        snprintf(result.text, sizeof result.text, "%s%s", base, name);
    }
    return result;
}

static bool is_classifier(cz_model_module module)
{
    return module == CZ_MODULE_CLASSIFIER_DENSE || module == CZ_MODULE_CLASSIFIER;
}

/* PEFT's rule: the whole name, or an ending that follows a dot. */
static bool has_ending(const char *name, size_t length, const char *ending)
{
    const size_t n = strlen(ending);
    return n <= length && memcmp(name + length - n, ending, n) == 0 &&
           (n == length || name[length - n - 1] == '.');
}

/* The length of the name of the outermost module that holds this one, or is it, and of which LoRA
 * trains a copy. 0 if there is none. PEFT always copies a classifier's head. */
static size_t copied_length(const cz_module_list *list, cz_model_module module)
{
    const cz_lora *lora = &list->config->lora;
    const path name = path_of(list, module);
    if (lora->rank > 0 && is_classifier(module))
        return strcspn(name.text, ".");
    for (size_t length = 1; lora->copies && length <= strlen(name.text); length++) {
        if (name.text[length] != '.' && name.text[length] != '\0')
            continue;
        for (const char *const *copy = lora->copies; *copy; copy++) {
            if (has_ending(name.text, length, *copy))
                return length;
        }
    }
    return 0;
}

bool cz_is_copied(const cz_model_config *config, cz_model_module module)
{
    return copied_length(&(cz_module_list){.config = config}, module) > 0;
}

static cz_novelty novelty_of(const cz_model_config *config, cz_model_module module, bool is_copy)
{
    if (module == CZ_MODULE_CLASSIFIER)
        return CZ_NEW_IF_MISFIT;
    if (is_classifier(module) ||
        (module == CZ_MODULE_POOLER && cz_task_embeds_sentences(config->task)))
        return CZ_NEW_IF_MISSING;
    const bool is_head = module == CZ_MODULE_POOLER || cz_is_in_head(module);
    if (!is_head || !config->is_encoder)
        return CZ_NEW_NEVER;
    return config->lora.rank > 0 && !is_copy ? CZ_NEW_BUT_FOR_LORA : CZ_NEW_IF_MISSING;
}

/* The tensor starts at 0. */
static size_t add(cz_module_list *list, cz_model_module module, const char *holder,
                  const char *leaf, cz_shape shape)
{
    const bool has_lora = list->config->lora.rank > 0;
    const size_t split = copied_length(list, module);
    const bool is_copy = split > 0;
    assert(list->count < (list->unit + 1) * CZ_MAX_UNIT_TENSORS);
    cz_model_tensor *tensor = &list->items[list->count];
    *tensor = (cz_model_tensor){
        .shape = shape,
        .unit = list->unit,
        .no_decay = shape.n_dims == 1, /* Biases and norms. */
        .frozen = has_lora && !is_copy,
        .novelty = novelty_of(list->config, module, is_copy),
    };
    const path name = path_of(list, module);
    snprintf(tensor->name, sizeof tensor->name, "%s%.*s%s%s%s%s", has_lora ? CZ_PEFT_MODEL : "",
             (int)split, name.text, is_copy ? COPY : "", name.text + split, holder, leaf);
    return list->count++;
}

const char *cz_tied_name(const cz_model_config *config, const char *peft_name)
{
    return config->lora.rank > 0 ? peft_name : peft_name + strlen(CZ_PEFT_MODEL);
}

size_t cz_add_embedding(cz_module_list *list, cz_model_module module, size_t n_entries,
                        cz_padding padding)
{
    const size_t index =
        add(list, module, "", ".weight", (cz_shape){2, {n_entries, list->config->width}});
    list->items[index].init_deviation = list->config->init_deviation;
    list->items[index].padding = padding;
    list->items[index].is_parted =
        list->config->parts_head && (module == CZ_MODULE_TOKENS || module == CZ_MODULE_LM_HEAD);
    return index;
}

size_t cz_add_head_bias(cz_module_list *list)
{
    const cz_model_config *config = list->config;
    const size_t index =
        add(list, CZ_MODULE_LM_HEAD, "", ".bias", (cz_shape){1, {config->vocab_size}});
    list->items[index].tied_name = cz_tied_name(config, config->family->tied_bias);
    return index;
}

void cz_add_norm(cz_module_list *list, size_t width, cz_graph_node *node)
{
    const cz_shape shape = {1, {width}};
    node->tensors[CZ_PARAM_ROLE_WEIGHT] = add(list, node->module, "", ".weight", shape);
    list->items[node->tensors[CZ_PARAM_ROLE_WEIGHT]].init_mean = 1 - cz_weight_offset(node->norm);
    if (node->norm == CZ_LAYER_NORM)
        node->tensors[CZ_PARAM_ROLE_BIAS] = add(list, node->module, "", ".bias", shape);
}

static const char *const *lora_targets(const cz_model_config *config)
{
    const char *const *targets = config->lora.targets;
    return targets && *targets ? targets : config->family->lora_targets;
}

static bool is_target(const char *name, size_t length, const char *target)
{
    return strcasecmp(target, ALL_LINEAR) == 0 || has_ending(name, length, target);
}

static bool gets_adapter(const cz_module_list *list, cz_model_module module)
{
    /* A sentence encoder never uses its pooler, so its base need not have one to merge into. */
    const bool is_unused =
        module == CZ_MODULE_POOLER && cz_task_embeds_sentences(list->config->task);
    if (list->config->lora.rank == 0 || copied_length(list, module) > 0 || is_unused)
        return false;
    const path name = path_of(list, module);
    for (const char *const *target = lora_targets(list->config); *target; target++) {
        if (is_target(name.text, strlen(name.text), *target))
            return true;
    }
    return false;
}

static void add_lora_a(cz_module_list *list, size_t in_width, cz_graph_node *node)
{
    const cz_shape shape = {2, {list->config->lora.rank, in_width}};
    node->tensors[CZ_PARAM_ROLE_LORA_A] = add(list, node->module, "", LORA_A, shape);
    cz_model_tensor *a = &list->items[node->tensors[CZ_PARAM_ROLE_LORA_A]];
    a->init_bound = 1 / sqrt((double)in_width);
    a->frozen = false;
    a->novelty = CZ_NEW_ADAPTER;
}

static void add_lora_b(cz_module_list *list, cz_graph_node *node)
{
    const cz_shape shape = {2, {node->out_width, list->config->lora.rank}};
    node->tensors[CZ_PARAM_ROLE_LORA_B] =
        add(list, node->module, "", ".lora_B.default.weight", shape);
    cz_model_tensor *b = &list->items[node->tensors[CZ_PARAM_ROLE_LORA_B]];
    b->frozen = false;
    b->novelty = CZ_NEW_ADAPTER;
}

static const char *holder_of(const cz_module_list *list, const cz_graph_node *node)
{
    return gets_adapter(list, node->module) ? ".base_layer" : "";
}

static void add_weight(cz_module_list *list, size_t in_width, cz_graph_node *node)
{
    const cz_model_config *config = list->config;
    const cz_model_module module = node->module;
    const bool is_conv1d = config->family->has_conv1d && !is_classifier(module);
    const cz_shape shape = is_conv1d ? (cz_shape){2, {in_width, node->out_width}}
                                     : (cz_shape){2, {node->out_width, in_width}};
    node->is_transposed = !is_conv1d;
    node->tensors[CZ_PARAM_ROLE_WEIGHT] =
        add(list, module, holder_of(list, node), ".weight", shape);
    list->items[node->tensors[CZ_PARAM_ROLE_WEIGHT]].init_deviation = config->init_deviation;
}

void cz_add_linears(cz_module_list *list, size_t in_width, bool has_bias, cz_graph_node *nodes,
                    size_t n_nodes)
{
    cz_graph_node *const end = nodes + n_nodes;
    for (cz_graph_node *node = nodes; node < end; node++)
        add_weight(list, in_width, node);
    for (cz_graph_node *node = nodes; node < end && has_bias; node++)
        node->tensors[CZ_PARAM_ROLE_BIAS] = add(list, node->module, holder_of(list, node), ".bias",
                                                (cz_shape){1, {node->out_width}});
    for (cz_graph_node *node = nodes; node < end; node++) {
        if (gets_adapter(list, node->module))
            add_lora_a(list, in_width, node);
    }
    for (cz_graph_node *node = nodes; node < end; node++) {
        if (gets_adapter(list, node->module))
            add_lora_b(list, node);
    }
}

static bool has_matched(const cz_module_list *list, const char *target)
{
    for (size_t i = 0; i < list->count; i++) {
        const char *name = list->items[i].name + strlen(CZ_PEFT_MODEL);
        if (cz_ends_with(name, LORA_A) && is_target(name, strlen(name) - strlen(LORA_A), target))
            return true;
    }
    return false;
}

static cz_status refuse_target(const cz_family *family, const char *target, cz_error *err)
{
    char names[256] = "";
    for (cz_model_module module = CZ_MODULE_QKV; module <= CZ_MODULE_MLP_OUT; module++) {
        const size_t length = strlen(names);
        if (family->modules[module] && module != CZ_MODULE_MIDDLE_NORM)
            snprintf(names + length, sizeof names - length, "%s, ", family->modules[module]);
    }
    return cz_fail(err, CZ_ERR_CONFIG,
                   "the LoRA target \"%.100s\" matches no layer that can have an adapter, which "
                   "embeddings, a head's output and modules to save cannot; give "
                   "--lora_target_modules endings of "
                   "%sor " ALL_LINEAR,
                   target, names);
}

static cz_status check_copy(const cz_module_list *list, const char *copy, cz_error *err)
{
    for (size_t i = 0; i < list->count; i++) {
        const char *name = list->items[i].name + strlen(CZ_PEFT_MODEL);
        const char *end = strstr(name, COPY);
        if (end && has_ending(name, (size_t)(end - name), copy))
            return CZ_OK;
    }
    const char *const *modules = list->config->family->modules;
    return cz_fail(
        err, CZ_ERR_CONFIG,
        "the module to save \"%.100s\" matches none with weights in this model and task, "
        "or lies within another; give --lora_modules_to_save endings such as %s or %s",
        copy, modules[CZ_MODULE_TOKENS], modules[CZ_MODULE_OUTER_NORM]);
}

cz_status cz_check_lora_names(const cz_module_list *list, cz_error *err)
{
    if (list->config->lora.rank == 0)
        return CZ_OK;
    for (const char *const *target = lora_targets(list->config); *target; target++) {
        if (!has_matched(list, *target))
            return refuse_target(list->config->family, *target, err);
    }
    for (const char *const *copy = list->config->lora.copies; copy && *copy; copy++)
        CZ_TRY(check_copy(list, *copy, err));
    return CZ_OK;
}
