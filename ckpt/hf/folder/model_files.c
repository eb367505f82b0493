#include "ckpt/hf/folder/model_files.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "ckpt/formats/native/attachments.h"
#include "ckpt/hf/folder/sentence_files.h"
#include "ckpt/hf/folder/tokenizer_files.h"
#include "ckpt/hf/lora/adapter.h"
#include "ckpt/hf/names.h"
#include "core/files.h"
#include "core/memory.h"

#define MAX_FILE_NBYTES (256 * CZ_MIB)

typedef struct file_collector {
    const cz_ckpt *ckpt;
    const char *base;
    cz_config_changes changes;
    bool is_adapter;
    cz_names *warnings;
    cz_model_files *out;
} file_collector;

static void release(cz_attachment *file)
{
    free((void *)file->name);
    free((void *)file->data);
}

static void truncate_files(cz_model_files *files, size_t count)
{
    while (files->count > count)
        release(&files->files[--files->count]);
}

void cz_model_files_clear(cz_model_files *files)
{
    truncate_files(files, 0);
    free(files->files);
    *files = (cz_model_files){0};
}

const cz_attachment *cz_model_files_find(const cz_model_files *files, const char *name)
{
    for (size_t i = 0; i < files->count; i++) {
        if (strcmp(files->files[i].name, name) == 0)
            return &files->files[i];
    }
    return NULL;
}

cz_status cz_model_files_put(cz_model_files *files, const char *name, cz_string *bytes,
                             cz_error *err)
{
    const cz_attachment *old = cz_model_files_find(files, name);
    const size_t index = old ? (size_t)(old - files->files) : files->count;
    char *own_name = NULL;
    cz_status status;

    CZ_TRY_CLEANUP(CZ_RESERVE(files->files, files->capacity, index + 1, err));
    CZ_TRY_CLEANUP(cz_format(&own_name, err, "%s", name));
    if (index < files->count)
        release(&files->files[index]);
    else
        files->count++;
    files->files[index] = (cz_attachment){own_name, bytes->data, bytes->length};
    bytes->data = NULL;

cleanup:
    free(bytes->data);
    *bytes = (cz_string){0};
    return status;
}

cz_status cz_model_files_edit(cz_model_files *files, const char *name, const char *text,
                              const cz_config_member *members, size_t n_members, cz_error *err)
{
    cz_string edited = {0};
    cz_status status = cz_config_set_members(text, name, members, n_members, &edited, err);
    if (status == CZ_OK)
        status = cz_model_files_put(files, name, &edited, err);
    free(edited.data);
    return status;
}

/* A link must not carry one of the user's other files into a folder that they may publish. The
 * files of a snapshot in the hub's cache are links to its blobs. */
static bool stays_inside(const char *dir, const char *path)
{
    char real_path[PATH_MAX];
    char cache[PATH_MAX];
    char up[PATH_MAX + 8];
    snprintf(up, sizeof up, "%s/../..", dir);
    if (!realpath(path, real_path) || !realpath(up, cache))
        return false;
    const size_t length = strlen(cache);
    return cz_lies_in(real_path, dir) || (strncmp(real_path, cache, length) == 0 &&
                                          cz_starts_with(real_path + length, "/blobs/"));
}

static cz_status check_file(const file_collector *g, const char *dir, const char *name,
                            const char *path, cz_error *err)
{
    if (!stays_inside(dir, path))
        return cz_fail(err, CZ_ERR_FORMAT, "%s is a link out of its folder; put a copy there",
                       path);
    if (dir != g->ckpt->files_dir || g->ckpt->format != CZ_CKPT_NATIVE)
        return CZ_OK;
    for (size_t i = 0; i < g->ckpt->n_files; i++) {
        if (strcmp(g->ckpt->files[i].name, name) == 0)
            return cz_attachment_verify(g->ckpt->fs, dir, &g->ckpt->files[i], err);
    }
    return cz_fail(err, CZ_ERR_FORMAT, "%s was not saved with the checkpoint; copy it yourself",
                   path);
}

static cz_status read_file(const file_collector *g, const char *name, const char *path,
                           cz_string *out, cz_error *err)
{
    /* PEFT reads only plain UTF-8, whatever an editor has made of the file. */
    if (strcmp(name, CZ_ADAPTER_CONFIG) == 0)
        return cz_read_text(g->ckpt->fs, path, CZ_MAX_CONFIG_NBYTES, out, err);
    if (strcmp(name, CZ_MODEL_CONFIG_FILE) != 0 || g->is_adapter)
        return cz_read_bytes(g->ckpt->fs, path, MAX_FILE_NBYTES, out, err);
    cz_string text = {0};
    CZ_TRY(cz_read_text(g->ckpt->fs, path, CZ_MAX_CONFIG_NBYTES, &text, err));
    const cz_status status = cz_model_config_edit(text.data, path, &g->changes, out, err);
    free(text.data);
    return status;
}

static bool is_expected(const file_collector *g, const char *dir, const char *name)
{
    for (size_t i = 0; dir == g->ckpt->files_dir && i < g->ckpt->n_files; i++) {
        if (strcmp(g->ckpt->files[i].name, name) == 0)
            return true;
    }
    /* In one of czero's tags, a file that the manifest does not list is no part of the tag. */
    const bool is_in_tag = dir == g->ckpt->files_dir && g->ckpt->format == CZ_CKPT_NATIVE;
    return !is_in_tag && cz_holds_file(g->ckpt->fs, dir, name);
}

const char *cz_name_in_folder(const char *name, bool is_adapter)
{
    if (is_adapter && strcmp(name, CZ_MODEL_CONFIG_FILE) == 0)
        return CZ_BASE_CONFIG;
    for (const cz_sentence_file *file = cz_sentence_files(); file->name; file++) {
        if (strcmp(name, file->name_in_tag) == 0)
            return file->name;
    }
    return name;
}

static cz_status add_file_as(file_collector *g, const char *dir, const char *name,
                             const char *new_name, cz_error *err)
{
    char *path = NULL;
    cz_string bytes = {0};
    cz_status status;

    CZ_TRY(cz_join(dir, name, &path, err));
    if (!cz_is_file(g->ckpt->fs, path))
        CZ_TRY_CLEANUP(cz_fail(err, CZ_ERR_FORMAT, "%s is missing" CZ_RESTORE_HINT, path));
    CZ_TRY_CLEANUP(check_file(g, dir, name, path, err));
    CZ_TRY_CLEANUP(read_file(g, name, path, &bytes, err));
    status = cz_model_files_put(g->out, new_name, &bytes, err);

cleanup:
    free(bytes.data);
    free(path);
    return status;
}

static cz_status add_file(file_collector *g, const char *dir, const char *name, cz_error *err)
{
    return add_file_as(g, dir, name, cz_name_in_folder(name, g->is_adapter), err);
}

static cz_status add_templates(file_collector *g, const char *dir, cz_error *err)
{
    char *folder = NULL;
    cz_names names = {0};
    CZ_TRY(cz_join(dir, CZ_TEMPLATES_FOLDER, &folder, err));
    cz_status status = CZ_OK;
    if (cz_is_folder(g->ckpt->fs, folder))
        status = cz_list_folder(g->ckpt->fs, folder, &names, err);
    for (size_t i = 0; i < names.count && status == CZ_OK; i++) {
        if (cz_ends_with(names.names[i], ".jinja"))
            status =
                add_file(g, dir, cz_name_of(CZ_TEMPLATES_FOLDER "/%s", names.names[i]).text, err);
    }
    cz_names_clear(&names);
    free(folder);
    return status;
}

/* Files that belong together come from one folder. `base` may be NULL. */
static cz_status add_group(file_collector *g, const char *const *names, const char *base,
                           cz_error *err)
{
    const size_t n_before = g->out->count;
    const char *const dirs[] = {g->ckpt->files_dir, g->ckpt->trainer_dir, base};
    for (size_t i = 0; i < CZ_LENGTH(dirs) && g->out->count == n_before; i++) {
        if (!dirs[i])
            continue;
        for (const char *const *name = names; *name; name++) {
            if (is_expected(g, dirs[i], *name))
                CZ_TRY(add_file(g, dirs[i], *name, err));
        }
        if (names == cz_tokenizer_file_names() && g->out->count > n_before)
            CZ_TRY(add_templates(g, dirs[i], err));
    }
    return CZ_OK;
}

static cz_status add_tokenizer(file_collector *g, cz_error *err)
{
    const size_t n_before = g->out->count;
    const bool is_resized = g->changes.vocab_size > 0;
    CZ_TRY(add_group(g, cz_tokenizer_file_names(), is_resized ? NULL : g->base, err));
    if (!is_resized || g->out->count > n_before)
        return CZ_OK;
    return cz_warn(
        g->warnings, err,
        "the embedding was resized to %zu tokens, so the base's tokenizer is not copied; "
        "save the training's into the output",
        g->changes.vocab_size);
}

/* Only czero's tags have these. The base's could be for another task. */
static cz_status add_own_files(file_collector *g, cz_error *err)
{
    const char *dir = g->ckpt->files_dir;
    if (g->ckpt->format != CZ_CKPT_NATIVE)
        return CZ_OK;
    if (g->is_adapter && is_expected(g, dir, CZ_MODEL_CONFIG_FILE))
        CZ_TRY(add_file(g, dir, CZ_MODEL_CONFIG_FILE, err));
    for (const cz_sentence_file *file = cz_sentence_files(); file->name; file++) {
        if (is_expected(g, dir, file->name_in_tag))
            CZ_TRY(add_file(g, dir, file->name_in_tag, err));
    }
    return CZ_OK;
}

static cz_status add_all(file_collector *g, cz_error *err)
{
    static const char *const others[] = {CZ_GENERATION_CONFIG_FILE, "preprocessor_config.json",
                                         "processor_config.json"};
    if (g->is_adapter) {
        CZ_TRY(add_file(g, g->ckpt->files_dir, CZ_ADAPTER_CONFIG, err));
        CZ_TRY(add_own_files(g, err));
        return add_tokenizer(g, err);
    }
    CZ_TRY(add_group(g, (const char *const[]){CZ_MODEL_CONFIG_FILE, NULL}, g->base, err));
    if (g->out->count == 0)
        CZ_TRY(cz_warn(g->warnings, err,
                       "there is no " CZ_MODEL_CONFIG_FILE " to go with the weights; if they are "
                       "for from_pretrained(), give the model's folder as --base"));
    for (size_t i = 0; i < CZ_LENGTH(others); i++)
        CZ_TRY(add_group(g, (const char *const[]){others[i], NULL}, g->base, err));
    CZ_TRY(add_own_files(g, err));
    return add_tokenizer(g, err);
}

cz_status cz_model_files_read(const cz_ckpt *ckpt, const char *base, cz_dtype dtype,
                              cz_assembly *assembly, cz_model_files *out, cz_error *err)
{
    file_collector g = {
        .ckpt = ckpt,
        .base = base,
        .changes = {dtype, assembly->unties_embeddings, assembly->vocab_size},
        .is_adapter = assembly->is_adapter,
        .warnings = &assembly->warnings,
        .out = out,
    };
    const cz_status status = add_all(&g, err);
    cz_error_prefix(status, err, "only a single file, such as model.safetensors, can be written");
    return status;
}

cz_status cz_model_files_copy(const cz_ckpt *ckpt, const char *dir, const char *name,
                              cz_model_files *files, cz_error *err)
{
    file_collector g = {.ckpt = ckpt, .out = files};
    const cz_name in_tag = cz_sentence_name_in_tag(name);
    const bool is_tag = dir == ckpt->files_dir && ckpt->format == CZ_CKPT_NATIVE;
    const char *stored = is_tag ? in_tag.text : name;
    return is_expected(&g, dir, stored) ? add_file_as(&g, dir, stored, name, err) : CZ_OK;
}

void cz_model_files_spare(const cz_ckpt *ckpt, cz_model_files *files)
{
    size_t n_kept = 0;
    for (size_t i = 0; i < files->count; i++) {
        if (cz_holds_file(ckpt->fs, ckpt->files_dir, files->files[i].name))
            release(&files->files[i]);
        else
            files->files[n_kept++] = files->files[i];
    }
    files->count = n_kept;
}

/* The key by which a config would load something other than the assembly, or NULL. */
static const char *find_misfit(const cJSON *config, const cz_assembly *assembly)
{
    if (cJSON_IsString(cz_json_get(config, CZ_WEIGHTS_KEY)))
        return CZ_WEIGHTS_KEY;
    if (assembly->vocab_size > 0 && cz_config_vocab_size(config) != assembly->vocab_size)
        return "vocab_size";
    return NULL;
}

cz_status cz_model_files_check_kept(const cz_fs *fs, const char *dir, cz_dtype dtype,
                                    cz_assembly *assembly, const cz_model_files *files,
                                    cz_error *err)
{
    cJSON *config = NULL;
    if (assembly->is_adapter || cz_model_files_find(files, CZ_MODEL_CONFIG_FILE))
        return CZ_OK;
    CZ_TRY(cz_model_json_load(fs, dir, CZ_MODEL_CONFIG_FILE, &config, err));
    const char *misfit = config ? find_misfit(config, assembly) : NULL;
    const char *said = cJSON_GetStringValue(cz_json_get(config, "dtype"));
    said = said ? said : cJSON_GetStringValue(cz_json_get(config, "torch_dtype"));
    const char *written = cz_model_config_dtype_name(dtype);
    cz_status status = CZ_OK;
    if (misfit)
        status = cz_fail(err, CZ_ERR_ARGUMENT,
                         "the config in %s would stay, and its %s does not fit the output; choose "
                         "another folder",
                         dir, misfit);
    else if (said && strcmp(said, written) != 0)
        status = cz_warn(&assembly->warnings, err,
                         "the config in %s stays, so it still says %s; give from_pretrained() "
                         "dtype=\"%s\", or write to another folder",
                         dir, said, written);
    cJSON_Delete(config);
    return status;
}
