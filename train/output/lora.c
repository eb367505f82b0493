#include "train/output/lora.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "ckpt/hf/lora/adapter.h"
#include "ckpt/table/view.h"

#define FACTOR_ENDING ".lora_A.weight"

cz_status cz_lora_refuse_as_model(cz_repo *repo, cz_error *err)
{
    const char *path = NULL;
    cJSON *config = NULL;
    CZ_TRY(cz_repo_find(repo, CZ_ADAPTER_CONFIG, &path, err));
    if (!path)
        return CZ_OK;
    cz_json_load(cz_system_fs(), path, CZ_MAX_CONFIG_NBYTES, &config, NULL);
    const char *base = cJSON_GetStringValue(cz_json_get(config, "base_model_name_or_path"));
    cz_error_set(err, CZ_ERR_CONFIG,
                 "%s is a LoRA adapter of %.300s, not a whole model; merge it first, with "
                 "`zero_to_fp32 CHECKPOINT merged --merge_lora --base FOLDER` or PEFT's "
                 "merge_and_unload(). To train or evaluate an adapter, give the folder that has "
                 "its " CZ_ADAPTER_WEIGHTS " as --model_name_or_path",
                 cz_repo_name(repo), base ? base : "another model");
    cJSON_Delete(config);
    return CZ_ERR_CONFIG;
}

cz_status cz_lora_check_base(const cz_inputs *inputs, cz_error *err)
{
    const cz_train_options *options = inputs->options;
    char model[PATH_MAX];
    char output[PATH_MAX];
    if (inputs->config.lora.rank == 0 || !options->do_train)
        return CZ_OK;
    if (options->config_name)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "an adapter is of no use without its base, and no file holds the random "
                       "weights of --config_name; give --model_name_or_path, or drop --lora_r");
    if (realpath(cz_repo_name(inputs->model_repo), model) &&
        realpath(options->output_dir, output) && strcmp(model, output) == 0)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "--output_dir %s is the model's own folder, where the adapter would replace "
                       "its base; choose another",
                       options->output_dir);
    return CZ_OK;
}

static cz_status add_once(cz_names *names, const char *name, cz_error *err)
{
    for (size_t i = 0; i < names->count; i++) {
        if (strcmp(names->names[i], name) == 0)
            return CZ_OK;
    }
    return cz_names_add(names, name, err);
}

/* Whether PEFT, given `ending` as a target, would adapt just the modules that the run does. */
static bool adapts_all(const cz_model_tensors *tensors, const char *ending)
{
    const cz_name weight = cz_name_of("%s.weight", ending);
    const cz_name factor = cz_name_of("%s" FACTOR_ENDING, ending);
    size_t n_weights = 0;
    size_t n_factors = 0;
    for (size_t i = 0; i < tensors->count; i++) {
        const cz_name name = cz_adapter_unwrap(tensors->items[i].name);
        n_weights += cz_name_ends(name.text, weight.text);
        n_factors += cz_name_ends(name.text, factor.text);
    }
    return n_weights == n_factors;
}

static bool is_covered(const cz_names *targets, const char *module)
{
    for (size_t i = 0; i < targets->count; i++) {
        if (cz_name_ends(module, targets->names[i]))
            return true;
    }
    return false;
}

/* Adds the shortest ending of the module's name that takes no other module along. */
static cz_status add_target(const cz_model_tensors *tensors, const char *module, cz_names *targets,
                            cz_error *err)
{
    if (is_covered(targets, module))
        return CZ_OK;
    const char *ending = module + strlen(module);
    while (--ending > module) {
        if (ending[-1] == '.' && adapts_all(tensors, ending))
            break;
    }
    return cz_names_add(targets, ending, err);
}

static cz_status list_modules(const cz_inputs *inputs, cz_names *targets, cz_names *copies,
                              cz_error *err)
{
    const cz_model_tensors *tensors = &inputs->tensors;
    for (size_t i = 0; i < inputs->lora_copies.count; i++)
        CZ_TRY(add_once(copies, inputs->lora_copies.names[i], err));
    for (size_t i = 0; i < tensors->count; i++) {
        const char *name = cz_name_strip(tensors->items[i].name, CZ_PEFT_PREFIX);
        const cz_name layer = cz_adapter_layer_of(tensors->items[i].name);
        if (cz_adapter_always_saves(name))
            CZ_TRY(add_once(copies, cz_name_of("%.*s", (int)strcspn(name, "."), name).text, err));
        else if (layer.text[0])
            CZ_TRY(add_target(tensors, layer.text, targets, err));
    }
    return CZ_OK;
}

static cz_status put_text(cz_string *json, const char *key, const char *text, cz_error *err)
{
    CZ_TRY(cz_string_format(json, err, ",\n  \"%s\": ", key));
    return text ? cz_json_quote(json, text, err) : cz_string_format(json, err, "null");
}

static cz_status put_list(cz_string *json, const char *key, const cz_names *list, cz_error *err)
{
    if (list->count == 0)
        return put_text(json, key, NULL, err);
    CZ_TRY(cz_string_format(json, err, ",\n  \"%s\": ", key));
    for (size_t i = 0; i < list->count; i++) {
        CZ_TRY(cz_string_format(json, err, "%s", i == 0 ? "[" : ", "));
        CZ_TRY(cz_json_quote(json, list->names[i], err));
    }
    return cz_string_format(json, err, "]");
}

/* A folder goes by its whole path, so that the adapter finds its base from anywhere. */
static cz_status put_base(const cz_inputs *inputs, cz_string *json, cz_error *err)
{
    char folder[PATH_MAX];
    const char *name = cz_repo_name(inputs->model_repo);
    const bool is_folder = !cz_repo_commit(inputs->model_repo) && realpath(name, folder);
    CZ_TRY(put_text(json, "base_model_name_or_path", is_folder ? folder : name, err));
    const char *revision =
        inputs->adapter.repo ? inputs->adapter.base_revision : inputs->options->model_revision;
    CZ_TRY(put_text(json, "revision", is_folder ? NULL : revision, err));
    CZ_TRY(put_text(json, "task_type", cz_tasks[inputs->config.task].peft_type, err));
    if (cz_tasks[inputs->config.task].peft_type)
        return CZ_OK;
    return cz_string_format(json, err,
                            ",\n  \"auto_mapping\": {\"base_model_class\": \"%s\", "
                            "\"parent_library\": \"transformers\"}",
                            cz_model_class(&inputs->config));
}

cz_status cz_lora_describe(const cz_inputs *inputs, cz_string *json, cz_error *err)
{
    const cz_lora *lora = &inputs->config.lora;
    const bool is_transposed = inputs->config.family->has_conv1d;
    cz_names targets = {0};
    cz_names copies = {0};
    cz_status status;

    CZ_TRY_CLEANUP(list_modules(inputs, &targets, &copies, err));
    CZ_TRY_CLEANUP(cz_string_format(
        json, err,
        "{\n  \"peft_type\": \"LORA\",\n  \"r\": %zu,\n  \"lora_alpha\": %s,\n"
        "  \"lora_dropout\": %s,\n  \"bias\": \"none\",\n  \"fan_in_fan_out\": %s,\n"
        "  \"use_rslora\": %s,\n  \"inference_mode\": true",
        lora->rank, cz_double_text(lora->alpha).text, cz_double_text(lora->dropout).text,
        is_transposed ? "true" : "false", lora->is_rank_stabilized ? "true" : "false"));
    CZ_TRY_CLEANUP(put_list(json, "target_modules", &targets, err));
    CZ_TRY_CLEANUP(put_list(json, "modules_to_save", &copies, err));
    CZ_TRY_CLEANUP(put_base(inputs, json, err));
    status = cz_string_format(json, err, "\n}\n");

cleanup:
    cz_names_clear(&copies);
    cz_names_clear(&targets);
    return status;
}

static bool are_equal(const cJSON *saved, const cJSON *now)
{
    return cJSON_Compare(saved, now, true);
}

static bool are_both_on_or_off(const cJSON *saved, const cJSON *now)
{
    return cJSON_IsTrue(saved) == cJSON_IsTrue(now);
}

static bool lists(const cJSON *list, const cJSON *name)
{
    for (const cJSON *item = list ? list->child : NULL; item; item = item->next) {
        if (are_equal(item, name))
            return true;
    }
    return false;
}

static bool saves_all_of(const cJSON *list, const cJSON *other)
{
    for (const cJSON *item = other ? other->child : NULL; item; item = item->next) {
        if (cJSON_IsString(item) && !cz_adapter_always_saves(item->valuestring) &&
            !lists(list, item))
            return false;
    }
    return true;
}

static bool save_the_same(const cJSON *saved, const cJSON *now)
{
    return saves_all_of(saved, now) && saves_all_of(now, saved);
}

static cz_status compare_adapters(const cz_ckpt *resumed, const cJSON *saved, const cJSON *now,
                                  cz_error *err)
{
    static const struct {
        const char *key;
        const char *flag;
        bool (*agree)(const cJSON *saved, const cJSON *now);
    } settings[] = {
        {"r", "--lora_r", are_equal},
        {"lora_alpha", "--lora_alpha", are_equal},
        {"use_rslora", "--use_rslora", are_both_on_or_off},
        {"modules_to_save", "--lora_modules_to_save", save_the_same},
        {"target_modules", "--lora_target_modules", are_equal},
    };
    /* PEFT has other ways to name the same targets. The tensors' names will tell. */
    const size_t count = CZ_LENGTH(settings) - (resumed->format != CZ_CKPT_NATIVE);
    for (size_t i = 0; i < count; i++) {
        const cJSON *value = cz_json_get(saved, settings[i].key);
        if (settings[i].agree(value, cz_json_get(now, settings[i].key)))
            continue;
        char *text = cJSON_IsNull(value) ? NULL : cJSON_PrintUnformatted(value);
        cz_error_set(err, CZ_ERR_CONFIG, "%s was trained with %s %.300s; give the same",
                     resumed->dir, settings[i].flag, text ? text : "unset");
        cJSON_free(text);
        return CZ_ERR_CONFIG;
    }
    return CZ_OK;
}

cz_status cz_lora_check_resumed(const cz_ckpt *resumed, const char *json, cz_error *err)
{
    if (!cz_has_adapter(resumed) && json)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "%s was trained without LoRA; drop --lora_r, or write its model with "
                       "zero_to_fp32 and start a new run from that",
                       resumed->dir);
    if (!cz_has_adapter(resumed))
        return CZ_OK;
    char *path = NULL;
    cJSON *saved = NULL;
    cJSON *now = NULL;
    cz_status status;

    CZ_TRY(cz_join(resumed->files_dir, CZ_ADAPTER_CONFIG, &path, err));
    CZ_TRY_CLEANUP(cz_json_load(resumed->fs, path, CZ_MAX_CONFIG_NBYTES, &saved, err));
    if (json)
        CZ_TRY_CLEANUP(cz_json_parse(json, strlen(json), CZ_ADAPTER_CONFIG, 1, &now, err));
    status = compare_adapters(resumed, saved, now, err);

cleanup:
    cJSON_Delete(now);
    cJSON_Delete(saved);
    free(path);
    return status;
}

cz_status cz_lora_open_adapter(cz_table *model, cz_table **out, cz_error *err)
{
    cz_view *view = NULL;
    const cz_status status = cz_view_create(cz_table_name(model), &view, out, err);
    if (status != CZ_OK)
        cz_table_close(model);
    CZ_TRY(status);
    CZ_TRY(cz_view_attach(view, model, true, err));
    for (size_t i = 0; i < cz_table_n_entries(model); i++) {
        const cz_entry *entry = cz_table_entry(model, i);
        cz_name name;
        if (entry->role == CZ_ROLE_WEIGHT &&
            cz_adapter_classify(entry->name, &name) != CZ_PART_OF_MODEL)
            CZ_TRY(cz_view_show(view, entry, name.text, NULL, err));
    }
    return CZ_OK;
}
