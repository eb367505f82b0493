/* The trained model or adapter in the output folder. */
#include <stdlib.h>
#include <string.h>

#include "ckpt/export/export.h"
#include "ckpt/hf/lora/adapter.h"
#include "core/files.h"
#include "train/output/lora.h"
#include "train/output/output.h"
#include "train/tokenizer/chat.h"

typedef struct final_model {
    const cz_output *output;
    const cz_model_files *files;
    bool is_adapter;
    cz_dtype dtype;
} final_model;

static const char *weights_name(const final_model *m)
{
    return m->is_adapter ? CZ_ADAPTER_WEIGHTS : CZ_MODEL_WEIGHTS_NAME;
}

static cz_status write_weights(const final_model *m, cz_engine *engine, cz_error *err)
{
    cz_export_options options = CZ_EXPORT_OPTIONS_INIT;
    options.dtype = m->dtype;
    options.skip_ties = true; /* As save_pretrained() does: the config says what is tied. */
    const cz_export_extras extras = {.refuses_overflow = true};
    cz_table *table = NULL;
    char *path = NULL;
    cz_status status;

    CZ_TRY(cz_engine_open_table(engine, &table, err));
    if (m->is_adapter)
        CZ_TRY_CLEANUP(cz_lora_open_adapter(table, &table, err));
    CZ_TRY_CLEANUP(cz_join(m->output->dir, weights_name(m), &path, err));
    status = cz_export(cz_system_fs(), table, path, &options, &extras, NULL, err);
    if (status == CZ_ERR_ARGUMENT)
        cz_error_prefix(status, err, "--save_dtype");

cleanup:
    free(path);
    cz_table_close(table);
    return status;
}

static cz_status write_file(const final_model *m, const cz_attachment *file, cz_error *err)
{
    const cz_fs *fs = cz_system_fs();
    const char *name = cz_name_in_folder(file->name, m->is_adapter);
    char *path = NULL;
    char *folder = NULL;
    cz_status status;

    CZ_TRY(cz_join(m->output->dir, name, &path, err));
    CZ_TRY_CLEANUP(cz_parent_folder(path, &folder, err));
    CZ_TRY_CLEANUP(cz_make_folders(fs, folder, err));
    status = strcmp(name, CZ_MODEL_CONFIG_FILE) == 0
                 ? cz_model_config_write(fs, file->data, path, m->dtype, err)
                 : cz_write_bytes(fs, path, file->data, file->nbytes, err);

cleanup:
    free(folder);
    free(path);
    return status;
}

static cz_status remove_unless_own(const final_model *m, const char *name, cz_error *err)
{
    bool is_own = strcmp(name, weights_name(m)) == 0;
    for (size_t i = 0; i < m->files->count; i++)
        is_own |= strcmp(cz_name_in_folder(m->files->files[i].name, m->is_adapter), name) == 0;
    if (is_own)
        return CZ_OK;
    char *path = NULL;
    CZ_TRY(cz_join(m->output->dir, name, &path, err));
    const cz_status status = cz_remove_tree(cz_system_fs(), path, err);
    free(path);
    return status;
}

static void remove_if_empty(const final_model *m, const char *name)
{
    const cz_fs *fs = cz_system_fs();
    char *path = NULL;
    if (cz_join(m->output->dir, name, &path, NULL) == CZ_OK && cz_is_folder(fs, path))
        fs->remove(fs->context, path);
    free(path);
}

cz_status cz_output_model_names(cz_names *out, cz_error *err)
{
    static const char *const names[] = {
        CZ_MODEL_WEIGHTS_NAME, CZ_ADAPTER_WEIGHTS,   CZ_ADAPTER_CONFIG,
        CZ_BASE_CONFIG,        CZ_MODEL_CONFIG_FILE, CZ_GENERATION_CONFIG_FILE,
    };
    for (size_t i = 0; i < CZ_LENGTH(names); i++)
        CZ_TRY(cz_names_add(out, names[i], err));
    for (const cz_sentence_file *file = cz_sentence_files(); file->name; file++)
        CZ_TRY(cz_names_add(out, file->name, err));
    for (const char *const *name = cz_tokenizer_file_names(); *name; name++)
        CZ_TRY(cz_names_add(out, *name, err));
    return CZ_OK;
}

/* What an earlier run wrote, and could be loaded with this model or in its place. */
static cz_status remove_other_model(const final_model *m, cz_error *err)
{
    cz_names names = {0};
    cz_status status = cz_output_model_names(&names, err);
    for (size_t i = 0; i < names.count && status == CZ_OK; i++)
        status = remove_unless_own(m, names.names[i], err);
    cz_names_clear(&names);
    remove_if_empty(m, CZ_POOLING_FOLDER);
    remove_if_empty(m, CZ_NORMALIZE_FOLDER);
    return status;
}

cz_status cz_output_model(cz_output *output, const cz_inputs *inputs, cz_engine *engine,
                          cz_dtype dtype, uint64_t kept_step, cz_error *err)
{
    const final_model m = {output, &inputs->files, inputs->config.lora.rank > 0, dtype};
    CZ_TRY(write_weights(&m, engine, err));
    CZ_TRY(cz_output_drop_results(output, kept_step, err));
    for (size_t i = 0; i < m.files->count; i++)
        CZ_TRY(write_file(&m, &m.files->files[i], err));
    if (output->overwrites || output->has_overwritten)
        CZ_TRY(remove_other_model(&m, err));
    if (output->has_old_template)
        CZ_TRY(remove_unless_own(&m, CZ_CHAT_TEMPLATE_FILE, err));
    return cz_output_claim(output, NULL, err);
}
