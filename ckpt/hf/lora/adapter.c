#include "ckpt/hf/lora/adapter.h"

#include <stdlib.h>
#include <string.h>

#include "ckpt/formats/detect.h"
#include "ckpt/hf/lora/parameters.h"
#include "ckpt/hf/model_config.h"
#include "ckpt/hf/open.h"
#include "ckpt/hf/record.h"
#include "ckpt/table/view.h"
#include "core/numbers.h"

/* PEFT saves the adapter of this name at the top of a folder, and any other in a folder below. */
#define ADAPTER_NAME "default"

/* The Python package saves the config of a base from the hub under this name. */
#define PRETRAINED_CONFIG "pretrained_config.json"

#define USE_PEFT "load the adapter with PEFT, and call merge_and_unload()"

bool cz_has_adapter(const cz_ckpt *ckpt)
{
    return cz_holds_file(ckpt->fs, ckpt->files_dir, CZ_ADAPTER_CONFIG);
}

void cz_adapter_close(cz_adapter *adapter)
{
    cz_name_map_clear(&adapter->copies);
    cz_table_close(adapter->table);
    cJSON_Delete(adapter->parameters);
    cJSON_Delete(adapter->config);
    free(adapter->config_path);
}

static const char *first_set(const cJSON *config, const char *const *keys)
{
    for (; *keys; keys++) {
        const cJSON *value = cz_json_get(config, *keys);
        if (value && (cJSON_IsTrue(value) || value->child))
            return *keys;
    }
    return NULL;
}

static const char *find_unknown(const cJSON *config)
{
    static const char *const variants[] = {
        "arrow_config", "kasa_config", "monteclora_config", "velora_config", "use_bdlora", NULL,
    };
    const char *type = cJSON_GetStringValue(cz_json_get(config, "peft_type"));
    if (!type || strcmp(type, "LORA") != 0)
        return type ? type : "no peft_type";
    return first_set(config, variants);
}

static cz_status check_kind(const cz_adapter *adapter, cz_error *err)
{
    const char *unknown = find_unknown(adapter->config);
    if (!unknown)
        return CZ_OK;
    return cz_fail(
        err, CZ_ERR_UNSUPPORTED,
        "%s has %s, but czero knows only plain LoRA adapters; move that file away to get "
        "the tensors under the names that they trained with",
        adapter->config_path, unknown);
}

static const char *start_of(const cJSON *config)
{
    return cJSON_GetStringValue(cz_json_get(config, "init_lora_weights"));
}

static bool changes_base(const cJSON *config)
{
    const char *start = start_of(config);
    return start && strcmp(start, "gaussian") != 0 && strcmp(start, "eva") != 0 &&
           strcmp(start, "orthogonal") != 0;
}

bool cz_adapter_changes_base(const cz_adapter *adapter)
{
    return changes_base(adapter->config);
}

static const char *const unmergeable[] = {
    "use_dora",
    "use_qalora",
    "alora_invocation_tokens",
    "megatron_config",
    "layer_replication",
    "trainable_token_indices",
    NULL,
};

const char *cz_adapter_variant(const cJSON *config)
{
    static const char *const others[] = {
        "target_parameters", "rank_pattern",        "alpha_pattern",
        "lora_bias",         "ensure_weight_tying", NULL,
    };
    const char *bias = cJSON_GetStringValue(cz_json_get(config, "bias"));
    const char *const found[] = {
        find_unknown(config),
        first_set(config, unmergeable),
        first_set(config, others),
        changes_base(config) ? start_of(config) : NULL,
        bias && strcmp(bias, "none") != 0 ? "biases that train" : NULL,
    };
    for (size_t i = 0; i < CZ_LENGTH(found); i++) {
        if (found[i])
            return found[i];
    }
    return NULL;
}

static cz_status check_mergeable(const cz_adapter *adapter, cz_error *err)
{
    const char *variant = first_set(adapter->config, unmergeable);
    if (variant)
        return cz_fail(err, CZ_ERR_UNSUPPORTED,
                       "%s has %s, which czero does not merge; leave out --merge_lora, " USE_PEFT,
                       adapter->config_path, variant);
    static const char *const recorded[] = {"target_parameters", NULL};
    if (first_set(adapter->config, recorded) && !adapter->parameters)
        return cz_fail(err, CZ_ERR_UNSUPPORTED,
                       "%s has target_parameters, but the checkpoint has no " CZ_LORA_PARAMETERS
                       " to tell their layout; leave out --merge_lora, " USE_PEFT,
                       adapter->config_path);
    if (cz_adapter_changes_base(adapter))
        return cz_fail(err, CZ_ERR_UNSUPPORTED,
                       "%s has init_lora_weights \"%s\", which czero does not merge; leave out "
                       "--merge_lora, " USE_PEFT,
                       adapter->config_path, start_of(adapter->config));
    return CZ_OK;
}

/* The modules that hold a tensor or module for each adapter, under the adapter's name. */
static const char *const holders[] = {
    ".lora_A.",
    ".lora_B.",
    ".lora_embedding_A.",
    ".lora_embedding_B.",
    ".lora_magnitude_vector.",
    ".modules_to_save.",
    ".trainable_tokens_delta.",
};

cz_adapter_part cz_adapter_classify(const char *trained_name, cz_name *saved_name)
{
    /* What wraps the PEFT model, as Lightning does, is no part of the adapter. A model that
     * got its adapter from add_adapter() lacks the prefix, but PEFT's file has it. */
    const cz_name bare = cz_name_unwrapped(trained_name);
    const char *start = strstr(bare.text, CZ_PEFT_PREFIX);
    const cz_name whole =
        cz_name_of(CZ_PEFT_PREFIX "%s",
                   start ? start + strlen(CZ_PEFT_PREFIX) : cz_name_strip_sentence(bare.text));
    const char *name = whole.text;
    *saved_name = whole;
    for (size_t i = 0; i < CZ_LENGTH(holders); i++) {
        const char *holder = strstr(name, holders[i]);
        if (!holder)
            continue;
        const char *after = holder + strlen(holders[i]);
        if (strcmp(after, "weight") == 0 || strcmp(after, "bias") == 0)
            return CZ_PART_OF_ADAPTER;
        if (strcspn(after, ".") != strlen(ADAPTER_NAME) || !cz_starts_with(after, ADAPTER_NAME))
            return CZ_PART_OF_ANOTHER_ADAPTER;
        const bool is_copy = cz_starts_with(holder, ".modules_to_save.");
        const char *rest =
            cz_starts_with(holder, ".lora_magnitude_vector.") ? "" : after + strlen(ADAPTER_NAME);
        *saved_name =
            cz_name_of("%.*s%s", (int)((is_copy ? holder : after - 1) - name), name, rest);
        return is_copy ? CZ_PART_COPY : CZ_PART_OF_ADAPTER;
    }
    const bool is_embedding =
        cz_name_ends(name, "lora_embedding_A") || cz_name_ends(name, "lora_embedding_B");
    return is_embedding ? CZ_PART_OF_ADAPTER : CZ_PART_OF_MODEL;
}

cz_name cz_adapter_unwrap(const char *name)
{
    cz_name saved;
    cz_adapter_classify(name, &saved);
    static const char *const wrappers[] = {".base_layer.", ".original_module."};
    cz_name bare = cz_name_of("%s", cz_name_strip(saved.text, CZ_PEFT_PREFIX));
    for (size_t i = 0; i < CZ_LENGTH(wrappers); i++) {
        /* PEFT wraps a module once for each of its parameters that it adapts. */
        for (const char *wrapper; (wrapper = strstr(bare.text, wrappers[i]));)
            bare = cz_name_of("%.*s.%s", (int)(wrapper - bare.text), bare.text,
                              wrapper + strlen(wrappers[i]));
    }
    return bare;
}

cz_name cz_adapter_layer_of(const char *name)
{
    static const char ending[] = ".lora_A.weight";
    cz_name layer = cz_adapter_unwrap(name);
    layer.text[cz_ends_with(layer.text, ending) ? strlen(layer.text) - strlen(ending) : 0] = '\0';
    return layer;
}

bool cz_adapter_always_saves(const char *module)
{
    const cz_name outermost = cz_name_of("%.*s", (int)strcspn(module, "."), module);
    return strcmp(outermost.text, "classifier") == 0 || strcmp(outermost.text, "score") == 0;
}

/* The vocabulary of the model that the adapter will be loaded onto, or 0 if it is not at hand. */
static size_t find_base_vocabulary(const cz_ckpt *ckpt, const cz_weights_options *options,
                                   const cz_adapter *adapter)
{
    const cJSON *named = cz_json_get(adapter->config, "base_model_name_or_path");
    const char *dir = options->base ? options->base : cJSON_GetStringValue(named);
    cJSON *config = NULL;
    if (dir && *dir)
        cz_model_json_load(ckpt->fs, dir, CZ_MODEL_CONFIG_FILE, &config, NULL);
    if (!config)
        cz_model_json_load(ckpt->fs, ckpt->files_dir, PRETRAINED_CONFIG, &config, NULL);
    const size_t size = cz_config_vocab_size(config);
    cJSON_Delete(config);
    return size;
}

/* Whether the entry is an embedding or a head that was resized. PEFT saves such tensors too. */
static bool is_resized(const cz_entry *entry, size_t base_vocabulary)
{
    return base_vocabulary > 0 && entry->shape.dims[0] != base_vocabulary &&
           !strstr(entry->name, ".original_module.") &&
           cz_name_tie(cz_adapter_unwrap(entry->name).text) != CZ_TIE_NONE;
}

/* Besides its own tensors, an adapter takes whatever else trained, such as biases. */
static cz_status show_trained(cz_ckpt *ckpt, const cz_weights_options *options, cz_view *view,
                              cz_adapter *adapter, cz_assembly *notes, cz_error *err)
{
    cz_listing others = {0};
    size_t n_own = 0;
    bool own_trains = false;
    bool other_trains = false;
    const size_t vocabulary =
        options->merge_lora ? 0 : find_base_vocabulary(ckpt, options, adapter);
    CZ_TRY(cz_view_attach(view, ckpt->table, false, err));
    for (size_t i = 0; i < cz_table_n_entries(ckpt->table); i++) {
        const cz_entry *entry = cz_table_entry(ckpt->table, i);
        if (entry->role != CZ_ROLE_WEIGHT || cz_name_is_outside_model(entry->name))
            continue;
        CZ_TRY(cz_name_check(entry->name, ckpt->dir, err));
        cz_name name;
        const cz_adapter_part kind =
            cz_adapter_classify(cz_name_strip(entry->name, options->strip_prefix), &name);
        const bool has_trained =
            entry->kind == CZ_KIND_TRAINABLE && !strstr(name.text, ".original_module.");
        /* Such as running statistics, which move though the base is frozen. */
        const bool is_merged_buffer = options->merge_lora && entry->kind == CZ_KIND_BUFFER &&
                                      !cz_is_stale_buffer(entry) &&
                                      !strstr(name.text, ".original_module.");
        if (kind == CZ_PART_OF_ANOTHER_ADAPTER)
            cz_listing_add(&others, entry->name);
        else if (kind != CZ_PART_OF_MODEL || has_trained || is_merged_buffer ||
                 is_resized(entry, vocabulary))
            CZ_TRY(cz_view_show(view, entry, name.text, NULL, err));
        if (kind == CZ_PART_COPY) {
            const cz_entry *shown = cz_table_find(adapter->table, name.text, CZ_ROLE_WEIGHT);
            CZ_TRY(cz_name_map_put(&adapter->copies, shown->name, 0, err));
        }
        n_own += kind == CZ_PART_OF_ADAPTER;
        own_trains |= has_trained && kind == CZ_PART_OF_ADAPTER;
        other_trains |= has_trained && kind == CZ_PART_OF_ANOTHER_ADAPTER;
    }
    if (n_own == 0)
        return cz_fail(err, CZ_ERR_FORMAT,
                       "%s holds no tensor of a LoRA adapter named \"" ADAPTER_NAME "\", yet there "
                       "is %s; move that file away to get the tensors as they are",
                       ckpt->dir, adapter->config_path);
    if (other_trains && !own_trains)
        return cz_fail(err, CZ_ERR_UNSUPPORTED,
                       "what trained in %s is not the adapter named \"" ADAPTER_NAME "\", but %s; "
                       "move %s away to get the tensors as they are",
                       ckpt->dir, cz_listing_text(&others).text, adapter->config_path);
    if (others.count == 0)
        return CZ_OK;
    return cz_warn(&notes->warnings, err, "left out, as they belong to other adapters: %s",
                   cz_listing_text(&others).text);
}

/* The checkpoint leaves out frozen weights, but PEFT saves an embedding that was resized or has an
 * adapter. It is then only in the file that PEFT wrote beside the checkpoint. */
static cz_status show_saved_embeddings(const cz_ckpt *ckpt, cz_view *view, cz_adapter *adapter,
                                       cz_assembly *notes, cz_error *err)
{
    const char *dir = ckpt->trainer_dir ? ckpt->trainer_dir : ckpt->files_dir;
    const char *file = CZ_ADAPTER_WEIGHTS;
    if (!cz_holds_file(ckpt->fs, dir, file))
        file = "adapter_model.bin";
    if (!cz_holds_file(ckpt->fs, dir, file))
        return CZ_OK;
    char *path = NULL;
    cz_table *saved = NULL;
    cz_error fault;
    CZ_TRY(cz_join(dir, file, &path, err));
    const cz_status status = cz_weights_open_file(ckpt->fs, path, &saved, &fault);
    free(path);
    if (status != CZ_OK)
        return cz_fail(err, status,
                       "cannot tell whether PEFT saved frozen embeddings: %s; if none was resized, "
                       "move that file away",
                       fault.message);
    CZ_TRY(cz_view_attach(view, saved, true, err));
    for (size_t i = 0; i < cz_table_n_entries(saved); i++) {
        const cz_entry *entry = cz_table_entry(saved, i);
        /* Under stage 3 the Trainer may have saved placeholders. */
        if (cz_table_find(adapter->table, entry->name, CZ_ROLE_WEIGHT) ||
            strstr(entry->name, ".lora_") || strstr(entry->name, ".modules_to_save.") ||
            strstr(entry->name, ".original_module.") || entry->shape.dims[0] == 0)
            continue;
        CZ_TRY(cz_name_check(entry->name, cz_table_name(saved), err));
        CZ_TRY(cz_view_show(view, entry, entry->name, "PEFT's file", err));
        if (!notes->adapter_path)
            CZ_TRY(cz_format(&notes->adapter_path, err, "%s", cz_table_name(saved)));
    }
    return CZ_OK;
}

static cz_status check_missing(const cz_ckpt *ckpt, const cz_weights_options *options,
                               cz_assembly *notes, cz_error *err)
{
    cz_listing missing = {0};
    for (size_t i = 0; i < ckpt->missing.count; i++) {
        cz_name name;
        const cz_adapter_part kind = cz_adapter_classify(ckpt->missing.names[i], &name);
        if (kind == CZ_PART_OF_ADAPTER || kind == CZ_PART_COPY)
            cz_listing_add(&missing, ckpt->missing.names[i]);
    }
    if (missing.count == 0)
        return CZ_OK;
    if (options->allow_missing)
        return cz_warn(&notes->warnings, err, "left out, for lack of values: %s",
                       cz_listing_text(&missing).text);
    return cz_fail(err, CZ_ERR_FORMAT,
                   "%s holds no values for the adapter's %s; write the rest with --allow_missing",
                   ckpt->dir, cz_listing_text(&missing).text);
}

/* Whether a wrapper's module has a matrix, or a stack of them, by any name. */
static bool holds_matrix_under(const cz_table *table, const char *prefix)
{
    for (size_t i = 0; i < cz_table_n_entries(table); i++) {
        const cz_entry *entry = cz_table_entry(table, i);
        if (cz_starts_with(entry->name, prefix) && !strstr(entry->name, ".lora_") &&
            entry->shape.n_dims >= 2)
            return true;
    }
    return false;
}

/* DeepSpeed leaves a frozen tensor out only under its first name, so a tied head may remain of a
 * base that is gone. */
bool cz_holds_base(const cz_ckpt *ckpt)
{
    if (ckpt->missing.count > 0 || ckpt->doubt)
        return false;
    bool holds = ckpt->names_all;
    for (size_t i = 0; i < cz_table_n_entries(ckpt->table); i++) {
        const char *name = cz_table_entry(ckpt->table, i)->name;
        const char *factor = strstr(name, ".lora_");
        if (!factor)
            continue;
        const int length = (int)(factor - name);
        const cz_name bare = cz_name_of("%.*s.weight", length, name);
        const cz_name wrapped = cz_name_of("%.*s.base_layer.weight", length, name);
        if (!cz_table_find(ckpt->table, wrapped.text, CZ_ROLE_WEIGHT) &&
            !cz_table_find(ckpt->table, bare.text, CZ_ROLE_WEIGHT) &&
            !holds_matrix_under(ckpt->table, cz_name_of("%.*s.base_layer.", length, name).text))
            return false;
        holds |= !cz_name_is_head(bare.text);
    }
    return holds;
}

cz_status cz_adapter_open(cz_ckpt *ckpt, const cz_weights_options *options, cz_adapter *adapter,
                          cz_assembly *notes, cz_error *err)
{
    cz_view *view = NULL;
    adapter->strip_prefix = options->strip_prefix;
    CZ_TRY(cz_join(ckpt->files_dir, CZ_ADAPTER_CONFIG, &adapter->config_path, err));
    CZ_TRY(
        cz_json_load(ckpt->fs, adapter->config_path, CZ_MAX_CONFIG_NBYTES, &adapter->config, err));
    CZ_TRY(check_kind(adapter, err));
    if (options->merge_lora) {
        CZ_TRY(cz_record_load(ckpt, CZ_LORA_PARAMETERS, &adapter->parameters, err));
        CZ_TRY(check_mergeable(adapter, err));
    }
    CZ_TRY(check_missing(ckpt, options, notes, err));
    CZ_TRY(cz_view_create(ckpt->dir, &view, &adapter->table, err));
    CZ_TRY(show_trained(ckpt, options, view, adapter, notes, err));
    if (options->merge_lora && cz_holds_base(ckpt))
        return CZ_OK;
    return show_saved_embeddings(ckpt, view, adapter, notes, err);
}
