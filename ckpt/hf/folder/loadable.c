#include "ckpt/hf/folder/loadable.h"

#include <stdlib.h>
#include <string.h>

#include "ckpt/hf/conversions.h"
#include "ckpt/hf/lora/adapter.h"
#include "ckpt/table/view.h"

/* What the Python package found out from the model's class: the "prefix" of its wrapper, and a
 * "misfit", which is empty if the config builds the model, and absent if it could not tell. */
#define LOADING_RECORD "loading.json"

#define REFUSAL "from_pretrained() would not load the trained model with its config: "
#define REMEDY                                                                                     \
    "; write one file, and give it to the model's load_state_dict(), or add --allow_mismatch if "  \
    "your own code loads the folder"

/* Whether every parameter has a name that starts so. A wrapper may have buffers of its own. */
static bool is_shared(const cz_table *table, const char *prefix)
{
    for (size_t i = 0; i < cz_table_n_entries(table); i++) {
        const cz_entry *entry = cz_table_entry(table, i);
        if (entry->role == CZ_ROLE_WEIGHT && entry->kind != CZ_KIND_BUFFER &&
            !cz_starts_with(cz_name_unwrapped(entry->name).text, prefix))
            return false;
    }
    return true;
}

/* What --strip_prefix has left of a prefix that all names once had. */
static cz_name shared_end(const cz_table *table, const char *prefix)
{
    while (!is_shared(table, prefix)) {
        const char *dot = strchr(prefix, '.');
        prefix = dot ? dot + 1 : "";
    }
    return cz_name_of("%s", prefix);
}

/* The longest start of a prefix, in whole parts, that all names have. */
static cz_name shared_start(const cz_table *table, const char *prefix)
{
    cz_name shared = {""};
    for (const char *dot = strchr(prefix, '.'); dot; dot = strchr(dot + 1, '.')) {
        const cz_name longer = cz_name_of("%.*s", (int)(dot + 1 - prefix), prefix);
        if (is_shared(table, longer.text))
            shared = longer;
    }
    return shared;
}

static const char *find_name(const cz_table *table, bool (*matches)(const cz_entry *entry))
{
    for (size_t i = 0; i < cz_table_n_entries(table); i++) {
        const cz_entry *entry = cz_table_entry(table, i);
        if (entry->role == CZ_ROLE_WEIGHT && matches(entry))
            return entry->name;
    }
    return NULL;
}

static bool is_wrapped(const cz_entry *entry)
{
    return strcmp(cz_name_unwrapped(entry->name).text, entry->name) != 0;
}

static bool is_of_peft(const cz_entry *entry)
{
    return strstr(entry->name, ".base_layer.") || cz_starts_with(entry->name, CZ_PEFT_PREFIX);
}

/* More of the user's own modules may follow these, which only a base shows. */
static bool is_of_launcher(const cz_entry *entry)
{
    return cz_starts_with(entry->name, "_forward_module.") ||
           cz_starts_with(entry->name, "module.");
}

/* The models of transformers normalize only the weights of convolutions so. */
static bool is_reparametrized(const cz_entry *entry)
{
    const bool is_part =
        strstr(entry->name, ".parametrizations.") || cz_name_ends(entry->name, "weight_v");
    return (is_part && entry->shape.n_dims == 2) || cz_name_ends(entry->name, "weight_orig") ||
           cz_name_ends(entry->name, "bias_orig");
}

static cz_status unwrap(cz_assembly *assembly, const char *prefix, cz_error *err)
{
    cz_table *whole = assembly->table;
    cz_view *view = NULL;
    if (!*prefix && !find_name(whole, is_wrapped))
        return CZ_OK;
    CZ_TRY(cz_assembly_begin_view(assembly, &view, err));
    for (size_t i = 0; i < cz_table_n_entries(whole); i++) {
        const cz_entry *entry = cz_table_entry(whole, i);
        if (entry->role != CZ_ROLE_WEIGHT)
            continue;
        CZ_TRY(cz_name_check(entry->name, cz_table_name(whole), err));
        const cz_name name = cz_name_unwrapped(entry->name);
        CZ_TRY(cz_view_show(view, entry, cz_name_strip(name.text, prefix), NULL, err));
    }
    return CZ_OK;
}

static cz_status refuse_peft(const cz_table *table, cz_error *err)
{
    const char *name = find_name(table, is_of_peft);
    if (!name)
        return CZ_OK;
    return cz_fail(err, CZ_ERR_ARGUMENT,
                   "\"%s\" is of a PEFT model, which from_pretrained() does not load, and the "
                   "checkpoint has no " CZ_ADAPTER_CONFIG "; write one file, and give it to the "
                   "model's load_state_dict()",
                   name);
}

/* Whether a model with a head may hold the config's bare model under that prefix. */
static bool is_usual_prefix(const cJSON *config, const char *prefix)
{
    static const char *const usual[] = {"model.", "transformer.", "bert.", "roberta."};
    for (size_t i = 0; i < CZ_LENGTH(usual); i++) {
        if (cz_starts_with(prefix, usual[i]))
            return true;
    }
    const char *type = cJSON_GetStringValue(cz_json_get(config, "model_type"));
    return !type || strncmp(type, prefix, strcspn(prefix, "._")) == 0;
}

/* `prefix` is what the names still have before the base's. */
static cz_status check_prefix(const cz_table *table, const cJSON *config, const char *prefix,
                              cz_error *err)
{
    const char *name = find_name(table, is_of_launcher);
    const bool is_foreign = *prefix && !is_usual_prefix(config, prefix);
    for (size_t i = 0; is_foreign && !name && i < cz_table_n_entries(table); i++) {
        if (cz_starts_with(cz_table_entry(table, i)->name, prefix))
            name = cz_table_entry(table, i)->name;
    }
    if (!name)
        return CZ_OK;
    return cz_fail(err, CZ_ERR_ARGUMENT,
                   "the names are like \"%s\", which from_pretrained() does not load; drop their "
                   "start with --strip_prefix, or write one file",
                   name);
}

/* 0 unless the config is that of one stack of blocks. */
static size_t configured_depth(const cJSON *config)
{
    size_t depth = 0;
    if (cJSON_IsTrue(cz_json_get(config, "is_encoder_decoder")))
        return 0;
    for (const cJSON *member = config->child; member; member = member->next) {
        if (cJSON_IsObject(member) && member->string && cz_ends_with(member->string, "_config"))
            return 0;
    }
    if (!cz_json_size(cz_json_get(config, "num_hidden_layers"), &depth))
        cz_json_size(cz_json_get(config, "n_layer"), &depth);
    return depth;
}

/* All that the names and a base can show, where the model's class was not asked. */
static cz_status check_layers(const cz_assembly *assembly, const cJSON *config, bool is_partial,
                              cz_error *err)
{
    const char *name = find_name(assembly->table, is_reparametrized);
    name = name ? name : assembly->replaced_layer;
    if (name)
        return cz_fail(err, CZ_ERR_FORMAT, REFUSAL "it has no place for \"%s\"" REMEDY, name);
    const size_t depth = cz_table_depth(assembly->table);
    const size_t expected = configured_depth(config);
    if (depth == 0 || expected == 0 || depth == expected || (is_partial && depth < expected))
        return CZ_OK;
    return cz_fail(err, CZ_ERR_FORMAT, REFUSAL "it has %zu blocks, and the weights %zu" REMEDY,
                   expected, depth);
}

static cz_status fit(const cz_ckpt *ckpt, const cz_weights_options *options, const cJSON *config,
                     const cJSON *record, cz_assembly *assembly, cz_error *err)
{
    const char *recorded = cJSON_GetStringValue(cz_json_get(record, "prefix"));
    const char *misfit = cJSON_GetStringValue(cz_json_get(record, "misfit"));
    const bool is_aligned = !recorded && assembly->prefix_over_base;
    const cz_name over_base = cz_name_unwrapped(is_aligned ? assembly->prefix_over_base : "");
    const cz_name wrapper = recorded ? shared_end(assembly->table, recorded)
                                     : shared_start(assembly->table, over_base.text);
    CZ_TRY(refuse_peft(assembly->table, err));
    CZ_TRY(unwrap(assembly, wrapper.text, err));
    if (misfit && !*misfit)
        return cz_convert_names(ckpt, CZ_NAMING_STORED, &assembly->table, &assembly->is_borrowed,
                                err);
    if (ckpt->options.allow_mismatch)
        return CZ_OK;
    if (misfit)
        return cz_fail(err, CZ_ERR_FORMAT, REFUSAL "%s" REMEDY, misfit);
    const char *rest = is_aligned ? over_base.text + strlen(wrapper.text) : "";
    CZ_TRY(check_prefix(assembly->table, config, rest, err));
    return check_layers(assembly, config, options->exclude_frozen || options->allow_missing, err);
}

/* `*out` is NULL if there is no such file. */
static cz_status parse(const cz_attachment *file, cJSON **out, cz_error *err)
{
    char *text = NULL;
    if (!file)
        return CZ_OK;
    CZ_TRY(cz_format(&text, err, "%.*s", (int)file->nbytes, (const char *)file->data));
    cz_json_mask_non_finite(text);
    const cz_status status = cz_json_parse(text, strlen(text), file->name, 1, out, err);
    free(text);
    return status;
}

cz_status cz_make_loadable(const cz_ckpt *ckpt, const cz_weights_options *options,
                           const cz_model_files *files, const char *output, cz_assembly *assembly,
                           cz_error *err)
{
    cJSON *config = NULL;
    cJSON *record = NULL;
    cz_model_files own = {0};
    cz_status status;

    if (assembly->is_adapter)
        return CZ_OK;
    CZ_TRY(parse(cz_model_files_find(files, CZ_MODEL_CONFIG_FILE), &config, err));
    if (!config)
        CZ_TRY(cz_model_json_load(ckpt->fs, output, CZ_MODEL_CONFIG_FILE, &config, err));
    if (!config)
        return CZ_OK;
    CZ_TRY_CLEANUP(cz_model_files_copy(ckpt, ckpt->files_dir, LOADING_RECORD, &own, err));
    CZ_TRY_CLEANUP(parse(cz_model_files_find(&own, LOADING_RECORD), &record, err));
    status = fit(ckpt, options, config, record, assembly, err);

cleanup:
    cJSON_Delete(record);
    cz_model_files_clear(&own);
    cJSON_Delete(config);
    return status;
}
