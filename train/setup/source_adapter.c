#include "train/setup/source_adapter.h"

#include <math.h>
#include <string.h>

#include "ckpt/hf/lora/adapter.h"
#include "ckpt/hf/model_config.h"
#include "ckpt/hf/open.h"

static const char *text_in(const cz_source_adapter *adapter, const char *key)
{
    const char *text = cJSON_GetStringValue(cz_json_get(adapter->config, key));
    return text && *text ? text : NULL;
}

/* A value that is not a number reads as NaN. */
static double number_in(const cz_source_adapter *adapter, const char *key, double usual)
{
    const cJSON *value = cz_json_get(adapter->config, key);
    return value ? cJSON_GetNumberValue(value) : usual;
}

static cz_train_task task_of(const cz_source_adapter *adapter)
{
    const char *type = text_in(adapter, "task_type");
    for (cz_train_task task = 0; type && task < CZ_TASK_UNDECIDED; task++) {
        if (cz_tasks[task].peft_type && strcmp(type, cz_tasks[task].peft_type) == 0)
            return task;
    }
    return CZ_TASK_UNDECIDED;
}

/* What is left out has LoraConfig's default. */
static cz_status read_config(cz_source_adapter *adapter, const char *path, cz_error *err)
{
    CZ_TRY(cz_json_load(cz_system_fs(), path, CZ_MAX_CONFIG_NBYTES, &adapter->config, err));
    const char *variant = cz_adapter_variant(adapter->config);
    if (variant)
        return cz_fail(err, CZ_ERR_UNSUPPORTED,
                       "%s has %.100s, but zero_train knows only plain LoRA and rsLoRA; merge it "
                       "with PEFT's merge_and_unload(), or train it with czero under PyTorch",
                       path, variant);
    const double rank = number_in(adapter, "r", 8);
    const double alpha = number_in(adapter, "lora_alpha", 8);
    const double dropout = number_in(adapter, "lora_dropout", 0);
    const bool has_rank = rank >= 1 && rank <= CZ_MAX_LORA_RANK && rank == floor(rank);
    if (!has_rank || !(alpha > 0 && isfinite(alpha)) || !(dropout >= 0 && dropout < 1))
        return cz_fail(err, CZ_ERR_FORMAT,
                       "%s has r %g, lora_alpha %g and lora_dropout %g; they must be a whole "
                       "number from 1 to %zu, above 0, and from 0 to below 1",
                       path, rank, alpha, dropout, CZ_MAX_LORA_RANK);
    adapter->lora = (cz_lora){
        .rank = (size_t)rank,
        .alpha = alpha,
        .dropout = dropout,
        .is_rank_stabilized = cJSON_IsTrue(cz_json_get(adapter->config, "use_rslora")),
    };
    adapter->task = task_of(adapter);
    adapter->base = text_in(adapter, "base_model_name_or_path");
    adapter->base_revision = text_in(adapter, "revision");
    if (adapter->base)
        return CZ_OK;
    return cz_fail(err, CZ_ERR_FORMAT,
                   "%s names no base; set its base_model_name_or_path to a folder or a hub id",
                   path);
}

cz_status cz_source_adapter_take(cz_repo **repo, cz_source_adapter *out, cz_error *err)
{
    const char *config_path = NULL;
    const char *path = NULL;
    CZ_TRY(cz_repo_find(*repo, CZ_ADAPTER_CONFIG, &config_path, err));
    for (const char *const *name = cz_weights_file_names(); config_path && *name && !path; name++)
        CZ_TRY(cz_repo_find(*repo, *name, &path, err));
    if (!path || !cz_starts_with(cz_base_name(path), CZ_ADAPTER_WEIGHTS_STEM))
        return CZ_OK;
    *out = (cz_source_adapter){.repo = *repo, .weights_path = path};
    *repo = NULL;
    return read_config(out, config_path, err);
}

void cz_source_adapter_clear(cz_source_adapter *adapter)
{
    cJSON_Delete(adapter->config);
    cz_repo_close(adapter->repo);
    *adapter = (cz_source_adapter){0};
}

static bool has_tensor_in(const cz_table *file, const char *module)
{
    const cz_name part = cz_name_of(".%.*s.", CZ_MAX_NAME_LENGTH, module);
    for (size_t i = 0; i < cz_table_n_entries(file); i++) {
        if (strstr(cz_table_entry(file, i)->name, part.text))
            return true;
    }
    return false;
}

/* The tensors tell the targets, however the config spells them: by a regular expression, by
 * layers_to_transform or exclude_modules, or with names that the model lacks. */
static cz_status list_modules(const cz_source_adapter *adapter, const cz_table *file,
                              cz_names *targets, cz_names *copies, cz_error *err)
{
    for (size_t i = 0; i < cz_table_n_entries(file); i++) {
        const char *name = cz_table_entry(file, i)->name;
        CZ_TRY(cz_name_check(name, adapter->weights_path, err));
        const cz_name layer = cz_adapter_layer_of(name);
        if (layer.text[0])
            CZ_TRY(cz_names_add(targets, layer.text, err));
    }
    if (targets->count == 0)
        return cz_fail(err, CZ_ERR_FORMAT,
                       "%s has no lora_A of a linear layer; give an adapter that has some",
                       adapter->weights_path);
    const cJSON *listed = cz_json_get(adapter->config, "modules_to_save");
    for (const cJSON *item = listed ? listed->child : NULL; item; item = item->next) {
        const char *module = cJSON_GetStringValue(item);
        if (module && !cz_adapter_always_saves(module) && has_tensor_in(file, module))
            CZ_TRY(cz_names_add(copies, module, err));
    }
    return CZ_OK;
}

cz_status cz_source_adapter_list(const cz_source_adapter *adapter, cz_names *targets,
                                 cz_names *copies, cz_error *err)
{
    cz_table *file = NULL;
    CZ_TRY(cz_table_open(adapter->weights_path, &file, err));
    const cz_status status = list_modules(adapter, file, targets, copies, err);
    cz_table_close(file);
    return status;
}
