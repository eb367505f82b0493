#include "tools/zero_to_fp32/overwrite.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "ckpt/export/export.h"
#include "ckpt/find.h"
#include "ckpt/formats/deepspeed/reader.h"
#include "ckpt/formats/native/manifest.h"
#include "ckpt/formats/native/reader.h"
#include "ckpt/hf/open.h"
#include "core/memory.h"

typedef struct target {
    char *path;
    struct stat info;
} target;

/* The files that writing the output would replace or remove. */
typedef struct targets {
    target *items;
    size_t count;
    size_t capacity;
} targets;

static bool is_same(const struct stat *a, const struct stat *b)
{
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

static cz_status add_target(targets *t, const char *path, cz_error *err)
{
    target added = {0};
    if (stat(path, &added.info) != 0)
        return CZ_OK;
    CZ_TRY(CZ_RESERVE(t->items, t->capacity, t->count + 1, err));
    CZ_TRY(cz_format(&added.path, err, "%s", path));
    t->items[t->count++] = added;
    return CZ_OK;
}

static cz_status check_input(targets *t, const char *path, cz_error *err)
{
    struct stat info;
    if (t->count == 0 || stat(path, &info) != 0)
        return CZ_OK;
    for (size_t i = 0; i < t->count; i++) {
        if (is_same(&t->items[i].info, &info))
            return cz_fail(err, CZ_ERR_ARGUMENT,
                           "the output would replace %s, which is the input %s; choose another "
                           "OUTPUT",
                           t->items[i].path, path);
    }
    return CZ_OK;
}

typedef cz_status (*path_action)(targets *t, const char *path, cz_error *err);

static cz_status for_files(targets *t, const char *dir, bool (*is_chosen)(const char *name),
                           path_action act, cz_error *err)
{
    cz_names names = {0};
    cz_status status = cz_list_folder(cz_system_fs(), dir, &names, err);
    for (size_t i = 0; i < names.count && status == CZ_OK; i++) {
        if (!is_chosen(names.names[i]))
            continue;
        char *path = NULL;
        status = cz_join(dir, names.names[i], &path, err);
        if (status == CZ_OK)
            status = act(t, path, err);
        free(path);
    }
    cz_names_clear(&names);
    return status;
}

static bool is_model_file(const char *name)
{
    return (cz_starts_with(name, "model") || cz_starts_with(name, "pytorch_model")) &&
           (strstr(name, ".safetensors") || strstr(name, ".bin"));
}

static bool is_adapter_file(const char *name)
{
    return cz_starts_with(name, "adapter_model.");
}

static bool is_tag_file(const char *name)
{
    const bool is_shard = cz_starts_with(name, "state-") || cz_starts_with(name, "frozen-");
    return (is_shard && cz_ends_with(name, ".h5")) || strcmp(name, CZ_BUFFERS_NAME) == 0 ||
           strcmp(name, CZ_MANIFEST_NAME) == 0 || cz_ends_with(name, "_states.pt");
}

/* What the Trainer needs beside the tag to resume, under names that an output can have. */
static bool is_trainers_file(const char *name)
{
    return strcmp(name, "training_args.bin") == 0 || strcmp(name, "scheduler.pt") == 0 ||
           cz_starts_with(name, "rng_state");
}

static cz_status check_weights(targets *t, const char *path, cz_error *err)
{
    CZ_TRY(check_input(t, path, err));
    cz_names shards = {0};
    cz_status status = cz_weights_shard_paths(cz_system_fs(), path, &shards, err);
    for (size_t i = 0; i < shards.count && status == CZ_OK; i++)
        status = check_input(t, shards.names[i], err);
    cz_names_clear(&shards);
    return status;
}

static cz_status check_base(targets *t, const char *base, cz_error *err)
{
    const cz_fs *fs = cz_system_fs();
    if (!cz_is_folder(fs, base))
        return check_weights(t, base, err);
    char *path = NULL;
    cz_error absent;
    cz_status status = CZ_OK;
    CZ_TRY(cz_weights_find(fs, base, &path, err));
    if (path) {
        status = check_weights(t, path, err);
    } else if (cz_find_tag(fs, base, NULL, &path, &absent) == CZ_OK) {
        status = for_files(t, path, is_tag_file, check_input, err);
    }
    free(path);
    return status;
}

/* Refuses to replace a file of any tag, or to add a file that would pass for one. */
static cz_status check_not_in_tag(const char *output, cz_error *err)
{
    char real[PATH_MAX];
    const char *path = realpath(output, real) ? real : output;
    char *dir = NULL;
    CZ_TRY(cz_parent_folder(path, &dir, err));
    const bool is_in_tag =
        cz_native_is_tag(cz_system_fs(), dir) || cz_deepspeed_is_tag(cz_system_fs(), dir);
    free(dir);
    if (!is_in_tag || !is_tag_file(cz_base_name(path)))
        return CZ_OK;
    return cz_fail(err, CZ_ERR_ARGUMENT, "%s is a file of a checkpoint; choose another OUTPUT",
                   output);
}

cz_status cz_check_overwrite(const char *output, const cz_ckpt *ckpt, const char *base,
                             const cz_assembly *assembly, cz_error *err)
{
    targets t = {0};
    cz_status status = CZ_OK;

    if (base && cz_is_same_file(output, base))
        return cz_fail(err, CZ_ERR_ARGUMENT, "%s is the base, an input; choose another OUTPUT",
                       output);
    CZ_TRY(check_not_in_tag(output, err));
    if (cz_export_is_file(output))
        CZ_TRY_CLEANUP(add_target(&t, output, err));
    else if (cz_is_folder(ckpt->fs, output))
        CZ_TRY_CLEANUP(for_files(&t, output, assembly->is_adapter ? is_adapter_file : is_model_file,
                                 add_target, err));
    if (t.count == 0)
        goto cleanup;
    CZ_TRY_CLEANUP(for_files(&t, ckpt->dir, is_tag_file, check_input, err));
    if (cz_holds_file(ckpt->fs, ckpt->files_dir, CZ_TRAINER_STATE))
        CZ_TRY_CLEANUP(for_files(&t, ckpt->files_dir, is_trainers_file, check_input, err));
    if (assembly->adapter_path)
        CZ_TRY_CLEANUP(check_input(&t, assembly->adapter_path, err));
    if (base)
        status = check_base(&t, base, err);

cleanup:
    for (size_t i = 0; i < t.count; i++)
        free(t.items[i].path);
    free(t.items);
    return status;
}
