#include "ckpt/hf/open.h"

#include "ckpt/ckpt.h"
#include "ckpt/formats/detect.h"
#include "ckpt/hf/model_config.h"
#include "core/memory.h"

const char *const *cz_weights_file_names(void)
{
    static const char *const names[] = {
        "model.safetensors",
        "model.safetensors" CZ_INDEX_SUFFIX,
        "pytorch_model.bin",
        "pytorch_model.bin" CZ_INDEX_SUFFIX,
        "adapter_model.safetensors",
        "adapter_model.bin",
        NULL,
    };
    return names;
}

const char *cz_weights_in_folder(const cz_fs *fs, const char *dir)
{
    const char *const *name = cz_weights_file_names();
    while (*name && !cz_holds_file(fs, dir, *name))
        name++;
    return *name;
}

cz_status cz_weights_named_in(const cJSON *config, const char *config_path, const char **out,
                              cz_error *err)
{
    const cJSON *value = cz_json_get(config, CZ_WEIGHTS_KEY);
    const char *name = *out = cJSON_GetStringValue(value);
    if (!value || cJSON_IsNull(value))
        return CZ_OK;
    if (name && cz_is_plain_name(name) &&
        (cz_ends_with(name, ".safetensors") || cz_ends_with(name, ".safetensors" CZ_INDEX_SUFFIX)))
        return CZ_OK;
    return cz_fail(err, CZ_ERR_FORMAT,
                   CZ_WEIGHTS_KEY " in %s names no safetensors file or index beside it; put the "
                                  "weights there and give their name, or remove the key",
                   config_path);
}

cz_status cz_weights_find(const cz_fs *fs, const char *dir, char **out, cz_error *err)
{
    cJSON *config = NULL;
    const char *name = NULL;
    cz_status status;

    *out = NULL;
    CZ_TRY(cz_model_json_load(fs, dir, CZ_MODEL_CONFIG_FILE, &config, err));
    CZ_TRY_CLEANUP(cz_weights_named_in(config, dir, &name, err));
    if (name && !cz_holds_file(fs, dir, name))
        CZ_TRY_CLEANUP(cz_fail(err, CZ_ERR_FORMAT,
                               "%s has no %s, which its config names as " CZ_WEIGHTS_KEY
                               "; put the file there, or remove the key",
                               dir, name));
    name = name ? name : cz_weights_in_folder(fs, dir);
    if (name)
        status = cz_join(dir, name, out, err);

cleanup:
    cJSON_Delete(config);
    return status;
}

static void release_ckpt(void *context)
{
    cz_ckpt *ckpt = context;
    ckpt->table = NULL;
    cz_ckpt_close(ckpt);
}

static cz_status open_ckpt(const cz_fs *fs, const char *dir, cz_table **out, cz_error *err)
{
    cz_ckpt *ckpt = NULL;
    cz_status status = cz_ckpt_open_on(fs, dir, NULL, &ckpt, err);
    if (status == CZ_ERR_NOT_FOUND)
        cz_error_prefix(status, err, "found neither model.safetensors nor pytorch_model.bin");
    CZ_TRY(status);
    if (ckpt->missing.count > 0) {
        cz_error_set(err, CZ_ERR_FORMAT,
                     "%s holds no values for \"%s\"; make a whole model of it first, with "
                     "`zero_to_fp32 CHECKPOINT OUTPUT --base MODEL`",
                     ckpt->dir, ckpt->missing.names[0]);
        cz_ckpt_close(ckpt);
        return CZ_ERR_FORMAT;
    }
    cz_table_adopt(ckpt->table, release_ckpt, ckpt);
    *out = ckpt->table;
    return CZ_OK;
}

static cz_status open_file_or_index(const cz_fs *fs, const char *path, cz_table **out,
                                    cz_error *err)
{
    return cz_ends_with(path, CZ_INDEX_SUFFIX) ? cz_index_open(fs, path, out, err)
                                               : cz_weights_open_file(fs, path, out, err);
}

cz_status cz_weights_open(const cz_fs *fs, const char *path, cz_table **out, cz_error *err)
{
    *out = NULL;
    if (!cz_is_folder(fs, path))
        return open_file_or_index(fs, path, out, err);
    char *inner = NULL;
    CZ_TRY(cz_weights_find(fs, path, &inner, err));
    if (!inner)
        return open_ckpt(fs, path, out, err);
    const cz_status status = open_file_or_index(fs, inner, out, err);
    free(inner);
    return status;
}

cz_status cz_table_open(const char *path, cz_table **out, cz_error *err)
{
    return cz_weights_open(cz_system_fs(), path, out, err);
}
