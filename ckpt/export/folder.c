#include "ckpt/export/folder.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "core/json.h"
#include "core/memory.h"

#define ADAPTER_CONFIG_NAME "adapter_config.json"
#define INDEX_ENDING ".index.json"
#define DIGITS "0123456789"

/* Weights are STEM.ENDING, or shards STEM-00001-of-00002.ENDING with STEM.ENDING.index.json. */
typedef struct naming {
    const char *stem;
    const char *ending;
} naming;

typedef struct path_label {
    /* Longer than PATH_MAX, so that the system refuses a path that was cut short. */
    char text[PATH_MAX + 2 * NAME_MAX + 32];
} path_label;

static path_label path_in(const char *dir, const char *name)
{
    path_label path;
    snprintf(path.text, sizeof path.text, "%s%s%s", dir, cz_ends_with(dir, "/") ? "" : "/", name);
    return path;
}

static naming naming_for(const cz_out_folder *folder, const cz_out_format *format)
{
    const bool is_safe = format == &cz_out_safetensors;
    const char *stem = is_safe ? "model" : "pytorch_model";
    return (naming){folder->extras->is_adapter ? "adapter_model" : stem,
                    is_safe ? ".safetensors" : ".bin"};
}

/* What follows the prefix, or NULL if `text` lacks it or is NULL. */
static const char *after(const char *text, const char *prefix)
{
    return text && cz_starts_with(text, prefix) ? text + strlen(prefix) : NULL;
}

static const char *after_number(const char *text)
{
    return text && strspn(text, DIGITS) >= 5 ? text + strspn(text, DIGITS) : NULL;
}

static bool is_weights_name(const char *name, naming n)
{
    const char *rest = after(name, n.stem);
    const char *whole_end = after(rest, n.ending);
    if (whole_end)
        return whole_end[0] == '\0' || strcmp(whole_end, INDEX_ENDING) == 0;
    rest = after_number(after(after_number(after(rest, "-")), "-of-"));
    return rest && strcmp(rest, n.ending) == 0;
}

static bool is_extra_name(const char *name)
{
    const char *slash = strchr(name, '/');
    if (!slash)
        return cz_is_plain_name(name);
    char dir[NAME_MAX + 2];
    snprintf(dir, sizeof dir, "%.*s", (int)strcspn(name, "/"), name);
    return cz_is_plain_name(dir) && cz_is_plain_name(slash + 1);
}

static cz_status list_names(cz_out_folder *folder, cz_error *err)
{
    for (size_t i = 0; i < folder->extras->n_files; i++) {
        const char *name = folder->extras->files[i].name;
        if (!name || !is_extra_name(name))
            return cz_fail(err, CZ_ERR_ARGUMENT,
                           "cannot put \"%s\" into %s; use a plain name, in at most one folder",
                           name ? name : "", folder->path);
        CZ_TRY(cz_names_add(&folder->names, name, err));
    }
    const naming n = naming_for(folder, folder->plan->format);
    const size_t n_files = folder->plan->n_files;
    char name[NAME_MAX];
    for (size_t i = 0; n_files > 1 && i < n_files; i++) {
        snprintf(name, sizeof name, "%s-%05zu-of-%05zu%s", n.stem, i + 1, n_files, n.ending);
        CZ_TRY(cz_names_add(&folder->names, name, err));
    }
    snprintf(name, sizeof name, "%s%s%s", n.stem, n.ending, n_files > 1 ? INDEX_ENDING : "");
    return cz_names_add(&folder->names, name, err);
}

static const char *name_of_file(const cz_out_folder *folder, size_t file_index)
{
    return folder->names.names[folder->extras->n_files + file_index];
}

static cz_status check_contents(const cz_out_folder *folder, cz_error *err)
{
    const cz_fs *fs = folder->draft->fs;
    bool writes_adapter = folder->extras->is_adapter;
    for (size_t i = 0; i < folder->names.count; i++) {
        const path_label path = path_in(folder->path, folder->names.names[i]);
        cz_path_info info;
        if (fs->stat(fs->context, path.text, &info) == 0 && info.type != CZ_PATH_FILE)
            return cz_fail(err, CZ_ERR_IO,
                           "cannot write %s: it exists and is not a regular file; move it away, "
                           "or choose another folder",
                           path.text);
        writes_adapter |= strcmp(folder->names.names[i], ADAPTER_CONFIG_NAME) == 0;
    }
    if (!writes_adapter && cz_holds_file(fs, folder->path, ADAPTER_CONFIG_NAME))
        return cz_fail(err, CZ_ERR_IO,
                       "cannot write a model into %s: it holds an " ADAPTER_CONFIG_NAME
                       ", so from_pretrained would load that adapter; choose another folder",
                       folder->path);
    return CZ_OK;
}

cz_status cz_out_folder_open(cz_out_folder *folder, cz_error *err)
{
    const cz_fs *fs = folder->draft->fs;
    CZ_TRY(list_names(folder, err));
    cz_path_info info;
    folder->exists = fs->stat(fs->context, folder->path, &info) == 0;
    if (folder->exists && info.type != CZ_PATH_FOLDER)
        return cz_fail(err, CZ_ERR_IO,
                       "cannot write the folder %s: a file has that name; choose another, or one "
                       "that ends in .safetensors, .bin, .pt, .pth or .h5 to get one file",
                       folder->path);
    if (folder->exists) {
        CZ_TRY(check_contents(folder, err));
        return cz_draft_make_dir(folder->draft, folder->path, folder->path, err);
    }
    char *parent = NULL;
    CZ_TRY(cz_parent_folder(folder->path, &parent, err));
    const cz_status status = cz_draft_make_dir(folder->draft, parent, folder->path, err);
    free(parent);
    return status;
}

cz_status cz_out_folder_create(cz_out_folder *folder, size_t file_index, cz_file **out,
                               cz_error *err)
{
    const path_label path = path_in(folder->draft->dir, name_of_file(folder, file_index));
    return cz_file_create(folder->draft->fs, path.text, out, err);
}

/* The folder under `dir` that holds the file `name`. */
static path_label holder_of(const char *dir, const char *name)
{
    path_label path = path_in(dir, name);
    path.text[cz_base_name(path.text) - path.text] = '\0';
    return path;
}

static cz_status add_file(const cz_out_folder *folder, const char *name, const void *data,
                          size_t nbytes, cz_error *err)
{
    const cz_draft *draft = folder->draft;
    const bool is_nested = strchr(name, '/') != NULL;
    const path_label holder = holder_of(draft->dir, name);
    cz_file *file = NULL;
    cz_status status;

    if (is_nested)
        CZ_TRY(cz_draft_make_folders(folder->draft, holder.text, err));
    CZ_TRY(cz_file_create(draft->fs, path_in(draft->dir, name).text, &file, err));
    CZ_TRY_CLEANUP(cz_file_write(file, 0, data, nbytes, err));
    CZ_TRY_CLEANUP(cz_file_commit(file, draft->syncs, err));
    if (is_nested && draft->syncs)
        status = cz_sync_folder(draft->fs, holder.text, err);

cleanup:
    cz_file_close(file);
    return status;
}

static cz_status format_index(const cz_out_folder *folder, cz_string *json, cz_error *err)
{
    const cz_out_plan *plan = folder->plan;
    CZ_TRY(cz_string_format(json, err,
                            "{\n  \"metadata\": {\n    \"total_size\": %zu\n  },\n"
                            "  \"weight_map\": {",
                            plan->data_nbytes));
    for (size_t i = 0; i < plan->n_tensors; i++) {
        const cz_out_tensor *tensor = &plan->tensors[i];
        CZ_TRY(cz_string_format(json, err, "%s\n    ", i > 0 ? "," : ""));
        CZ_TRY(cz_json_quote(json, tensor->entry->name, err));
        CZ_TRY(cz_string_format(json, err, ": \"%s\"", name_of_file(folder, tensor->file_index)));
    }
    return cz_string_format(json, err, "\n  }\n}\n");
}

static cz_status add_index(const cz_out_folder *folder, cz_error *err)
{
    const char *name = name_of_file(folder, folder->plan->n_files);
    cz_string json = {0};
    cz_status status = format_index(folder, &json, err);
    if (status == CZ_OK)
        status = add_file(folder, name, json.data, json.length, err);
    free(json.data);
    return status;
}

/* Renames a file to NAME.old, or else to the first that is free of NAME.2.old, NAME.3.old, ... */
static cz_status set_aside(cz_out_folder *folder, const char *name, cz_error *err)
{
    const cz_fs *fs = folder->draft->fs;
    char old[NAME_MAX + 32];
    cz_path_info info;
    snprintf(old, sizeof old, "%s.old", name);
    for (size_t i = 2; fs->stat(fs->context, path_in(folder->path, old).text, &info) == 0; i++)
        snprintf(old, sizeof old, "%s.%zu.old", name, i);
    folder->n_set_aside++;
    return cz_draft_move(folder->draft, path_in(folder->path, name).text,
                         path_in(folder->path, old).text, err);
}

/* Loaders prefer safetensors to .bin, and one file to an index. */
static cz_status clear_if_stale(cz_out_folder *folder, const char *name, cz_error *err)
{
    const path_label path = path_in(folder->path, name);
    const bool is_sharded = folder->plan->n_files > 1;
    if (is_weights_name(name, naming_for(folder, folder->plan->format))) {
        const bool is_replaced = !is_sharded && strcmp(name, name_of_file(folder, 0)) == 0;
        if (!is_replaced && cz_is_file(folder->draft->fs, path.text))
            return cz_draft_remove(folder->draft, path.text, err);
    } else if (is_weights_name(name, naming_for(folder, &cz_out_safetensors))) {
        if (cz_is_file(folder->draft->fs, path.text))
            return set_aside(folder, name, err);
    }
    return CZ_OK;
}

static cz_status clear_stale(cz_out_folder *folder, cz_error *err)
{
    cz_names present = {0};
    cz_status status = cz_list_folder(folder->draft->fs, folder->path, &present, err);
    for (size_t i = 0; i < present.count && status == CZ_OK; i++)
        status = clear_if_stale(folder, present.names[i], err);
    cz_names_clear(&present);
    return status;
}

/* All old shards go before a new one comes, and the index comes last: even a process that is killed
 * here leaves no mix of old and new weights that would load. */
static cz_status move_in(cz_out_folder *folder, cz_error *err)
{
    cz_draft *draft = folder->draft;
    CZ_TRY(clear_stale(folder, err));
    for (size_t i = 0; i < folder->names.count; i++) {
        const char *name = folder->names.names[i];
        const path_label holder = holder_of(folder->path, name);
        CZ_TRY(cz_draft_make_folders(draft, holder.text, err));
        CZ_TRY(cz_draft_replace(draft, path_in(draft->dir, name).text,
                                path_in(folder->path, name).text, err));
        if (draft->syncs && (strchr(name, '/') || i + 1 == folder->names.count))
            CZ_TRY(cz_sync_folder(draft->fs, holder.text, err));
    }
    return CZ_OK;
}

cz_status cz_out_folder_commit(cz_out_folder *folder, cz_error *err)
{
    cz_draft *draft = folder->draft;
    for (size_t i = 0; i < folder->extras->n_files; i++) {
        const cz_attachment *extra = &folder->extras->files[i];
        CZ_TRY(add_file(folder, extra->name, extra->data, extra->nbytes, err));
    }
    if (folder->plan->n_files > 1)
        CZ_TRY(add_index(folder, err));
    if (folder->exists)
        return move_in(folder, err);

    if (draft->syncs)
        CZ_TRY(cz_sync_folder(draft->fs, draft->dir, err));
    CZ_TRY(cz_draft_move(draft, draft->dir, folder->path, err));
    return draft->syncs ? cz_sync_parent(draft->fs, folder->path, err) : CZ_OK;
}
