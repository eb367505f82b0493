#include "ckpt/hf/lora/parameters.h"

#include <stdlib.h>
#include <string.h>

#include "ckpt/formats/native/attachments.h"

static cz_status damaged(const cz_ckpt *ckpt, cz_error *err)
{
    return cz_fail(err, CZ_ERR_FORMAT,
                   "%s/" CZ_LORA_PARAMETERS " does not describe this adapter" CZ_RESTORE_HINT,
                   ckpt->files_dir);
}

static cz_status aim_module(const cz_ckpt *ckpt, const cJSON *item, cz_lora_module *module,
                            cz_error *err)
{
    const char *parameter = cJSON_GetStringValue(cz_json_get(item, "parameter"));
    const cJSON *transposed = cz_json_get(item, "transposed");
    size_t n_experts = 0;
    if (!parameter || !cJSON_IsBool(transposed) ||
        !cz_json_size(cz_json_get(item, "experts"), &n_experts))
        return damaged(ckpt, err);
    if (module->is_embedding || module->is_of_parameter || module->a->shape.n_dims != 2 ||
        (n_experts > 0 && module->a->shape.dims[0] % n_experts != 0))
        return damaged(ckpt, err);
    module->is_of_parameter = true;
    module->is_transposed = cJSON_IsTrue(transposed);
    module->n_experts = n_experts;
    const cz_name name = cz_adapter_unwrap(cz_name_of("%s.%s", module->name, parameter).text);
    free(module->name);
    module->name = NULL;
    return cz_format(&module->name, err, "%s", name.text);
}

cz_status cz_lora_aim_at_parameters(const cz_ckpt *ckpt, const cz_adapter *adapter,
                                    cz_lora_module *modules, size_t n_modules, cz_error *err)
{
    if (!adapter->parameters)
        return CZ_OK;
    if (!cJSON_IsObject(adapter->parameters))
        return damaged(ckpt, err);
    for (const cJSON *item = adapter->parameters->child; item; item = item->next) {
        cz_name saved;
        cz_adapter_classify(cz_name_strip(item->string, adapter->strip_prefix), &saved);
        size_t i = 0;
        while (i < n_modules && strcmp(modules[i].a->name, saved.text) != 0)
            i++;
        if (i == n_modules)
            return damaged(ckpt, err);
        CZ_TRY(aim_module(ckpt, item, &modules[i], err));
    }
    return CZ_OK;
}
