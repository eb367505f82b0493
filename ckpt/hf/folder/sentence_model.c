#include "ckpt/hf/folder/sentence_model.h"

#include <stdlib.h>
#include <string.h>

#include "ckpt/hf/folder/sentence_files.h"
#include "ckpt/hf/lora/adapter.h"
#include "ckpt/table/view.h"
#include "core/files.h"

#define MODULE_WEIGHTS "model.safetensors"
#define MAX_MODULE_NBYTES (1024 * CZ_MIB)

typedef struct unpacking {
    const cz_ckpt *ckpt;
    cz_dtype dtype;
    cz_assembly *assembly;
    cz_model_files *files;
    const char *dir; /* Where the modules' configs are. */
    size_t n_placed; /* The weights that have gone to other modules than the transformer. */
} unpacking;

static bool is_of_transformer(const char *name)
{
    return cz_name_strip_sentence(name) != name;
}

/* A plain nn.Sequential may have such names too, but hardly for a token embedding. */
static bool has_transformer(const cz_table *table, bool needs_embedding)
{
    for (size_t i = 0; i < cz_table_n_entries(table); i++) {
        const char *name = cz_table_entry(table, i)->name;
        if (is_of_transformer(name) && (!needs_embedding || cz_name_tie(name) == CZ_TIE_EMBEDDING))
            return true;
    }
    return false;
}

/* The exporter writes only to files. */
static cz_status export_to_memory(const unpacking *u, cz_table *table, cz_string *out,
                                  cz_error *err)
{
    const char *parent = getenv("TMPDIR");
    cz_name dir = cz_name_of("%s/czero-XXXXXX", parent && *parent ? parent : "/tmp");
    if (!mkdtemp(dir.text))
        return cz_fail(err, CZ_ERR_IO, "cannot create %s; set TMPDIR to a folder to write in",
                       dir.text);
    const cz_name path = cz_name_of("%s/" MODULE_WEIGHTS, dir.text);
    cz_export_options options = CZ_EXPORT_OPTIONS_INIT;
    options.dtype = u->dtype;
    options.no_sync = true;
    cz_status status = cz_table_export(table, path.text, &options, err);
    if (status == CZ_OK)
        status = cz_read_bytes(cz_system_fs(), path.text, MAX_MODULE_NBYTES, out, err);
    cz_remove_tree(cz_system_fs(), dir.text, NULL);
    return status;
}

static cz_status add_weights(const unpacking *u, cz_table *whole, const char *module,
                             const char *folder, size_t *n_added, cz_error *err)
{
    cz_view *view = NULL;
    cz_table *own = NULL;
    cz_string bytes = {0};
    cz_status status;

    CZ_TRY(cz_view_create(u->ckpt->dir, &view, &own, err));
    CZ_TRY_CLEANUP(cz_view_attach(view, whole, false, err));
    for (size_t i = 0; i < cz_table_n_entries(whole); i++) {
        const cz_entry *entry = cz_table_entry(whole, i);
        const char *bare = cz_name_strip(entry->name, CZ_PEFT_PREFIX);
        const char *name = cz_name_strip(bare, module);
        if (entry->role == CZ_ROLE_WEIGHT && name != bare)
            CZ_TRY_CLEANUP(cz_view_show(view, entry, name, NULL, err));
    }
    if (cz_table_n_entries(own) == 0)
        goto cleanup;
    *n_added += cz_table_n_entries(own);
    CZ_TRY_CLEANUP(export_to_memory(u, own, &bytes, err));
    status =
        cz_model_files_put(u->files, cz_name_of("%s/" MODULE_WEIGHTS, folder).text, &bytes, err);

cleanup:
    free(bytes.data);
    cz_table_close(own);
    return status;
}

static cz_status add_module(unpacking *u, const cJSON *module, cz_error *err)
{
    const char *name = cJSON_GetStringValue(cz_json_get(module, "name"));
    const char *folder = cJSON_GetStringValue(cz_json_get(module, "path"));
    const bool is_first = name && strcmp(name, "0") == 0;
    if (!name || !folder || (is_first ? *folder != '\0' : !cz_is_plain_name(folder)))
        return cz_fail(err, CZ_ERR_UNSUPPORTED,
                       "the modules in %s are not a transformer at the top and others in folders; "
                       "write one file, and give it to the model's load_state_dict()",
                       u->dir);
    if (is_first)
        return CZ_OK;
    const cz_name config = cz_name_of("%s/" CZ_MODEL_CONFIG_FILE, folder);
    CZ_TRY(cz_model_files_copy(u->ckpt, u->dir, config.text, u->files, err));
    CZ_TRY(add_weights(u, u->assembly->table, name, folder, &u->n_placed, err));
    /* An adapter has only what trained. */
    size_t n_frozen = 0;
    if (cz_model_files_find(u->files, cz_name_of("%s/" MODULE_WEIGHTS, folder).text))
        return CZ_OK;
    return add_weights(u, u->ckpt->table, name, folder, &n_frozen, err);
}

static cz_status add_modules(unpacking *u, const cz_attachment *list, cz_error *err)
{
    cJSON *modules = NULL;
    CZ_TRY(cz_json_parse(list->data, list->nbytes, list->name, 1, &modules, err));
    cz_status status = CZ_OK;
    for (const cJSON *module = modules->child; module && status == CZ_OK; module = module->next)
        status = add_module(u, module, err);
    cJSON_Delete(modules);
    for (int role = CZ_SENTENCE_SETTINGS; role <= CZ_SENTENCE_TRANSFORMER && status == CZ_OK;
         role++)
        status =
            cz_model_files_copy(u->ckpt, u->dir, cz_sentence_files()[role].name, u->files, err);
    return status;
}

/* An adapter's names, and those of a merged model, have lost the transformer's prefix already. */
static cz_status keep_transformer(const unpacking *u, cz_error *err)
{
    cz_table *whole = u->assembly->table;
    cz_view *view = NULL;
    CZ_TRY(cz_assembly_begin_view(u->assembly, &view, err));
    cz_listing others = {0};
    for (size_t i = 0; i < cz_table_n_entries(whole); i++) {
        const cz_entry *entry = cz_table_entry(whole, i);
        const char *bare = cz_name_strip(entry->name, CZ_PEFT_PREFIX);
        const bool is_of_other = !is_of_transformer(bare) && *bare >= '0' && *bare <= '9';
        if (entry->role == CZ_ROLE_WEIGHT && is_of_other)
            cz_listing_add(&others, bare);
        else if (entry->role == CZ_ROLE_WEIGHT)
            CZ_TRY(cz_view_show(view, entry, cz_name_strip_sentence(entry->name), NULL, err));
    }
    if (others.count == u->n_placed)
        return CZ_OK;
    return cz_fail(err, CZ_ERR_FORMAT,
                   "the modules in %s have no place for some of %s; write one file, and give it to "
                   "the model's load_state_dict()",
                   u->dir, cz_listing_text(&others).text);
}

cz_status cz_sentence_unpack(const cz_ckpt *ckpt, const char *base, cz_dtype dtype,
                             cz_assembly *assembly, cz_model_files *files, cz_error *err)
{
    unpacking u = {.ckpt = ckpt, .dtype = dtype, .assembly = assembly, .files = files};
    const char *list_name = cz_sentence_files()[CZ_SENTENCE_MODULES].name;
    if (!has_transformer(ckpt->table, false))
        return CZ_OK;
    const char *const dirs[] = {ckpt->files_dir, ckpt->trainer_dir, base};
    const cz_attachment *list = NULL;
    for (size_t i = 0; i < CZ_LENGTH(dirs) && !list; i++) {
        u.dir = dirs[i];
        if (u.dir)
            CZ_TRY(cz_model_files_copy(ckpt, u.dir, list_name, files, err));
        list = cz_model_files_find(files, list_name);
    }
    if (list) {
        CZ_TRY(add_modules(&u, list, err));
        return keep_transformer(&u, err);
    }
    if (!has_transformer(assembly->table, true))
        return CZ_OK;
    return cz_fail(err, CZ_ERR_FORMAT,
                   "%s is a SentenceTransformer's, but has no %s; give that model's folder as "
                   "--base, or write the transformer alone with --strip_prefix",
                   ckpt->dir, list_name);
}
