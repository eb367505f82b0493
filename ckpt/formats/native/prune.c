#include "ckpt/formats/native/prune.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ckpt/formats/native/belongings.h"
#include "core/files.h"

/* Where `dir`/`name` leads, without links. */
static bool resolve(const char *dir, const char *name, char *out)
{
    char path[PATH_MAX];
    return snprintf(path, sizeof path, "%s/%s", dir, name) < PATH_MAX && realpath(path, out);
}

/* Whether another of the tags is this very folder, as after `ln -s global_step40 best`. */
static bool has_alias(const char *dir, const cz_tags *tags, const cz_tag *tag)
{
    char own[PATH_MAX];
    char other[PATH_MAX];
    for (const cz_tag *twin = tags->tags; twin < tags->tags + tags->count; twin++) {
        if (twin != tag && twin->save_id == tag->save_id && resolve(dir, tag->name, own) &&
            resolve(dir, twin->name, other) && strcmp(own, other) == 0)
            return true;
    }
    return false;
}

static cz_status remove_file(const cz_fs *fs, const char *dir, const char *name, cz_error *err)
{
    char *path = NULL;
    CZ_TRY(cz_join(dir, name, &path, err));
    const cz_status status = cz_errno_status(fs->remove(fs->context, path), "remove", path, err);
    free(path);
    return status;
}

static cz_status mark_vacated(const cz_fs *fs, const char *folder, cz_error *err)
{
    char *path = NULL;
    CZ_TRY(cz_join(folder, CZ_VACATED_NAME, &path, err));
    const cz_status status = cz_write_bytes(fs, path, "", 0, err);
    free(path);
    return status;
}

/* `path` is the folder of `tag`. */
static cz_status remove_own_files(const cz_fs *fs, const char *dir, const char *tag,
                                  const char *path, const cz_manifest *manifest, bool vacates,
                                  cz_error *err)
{
    cz_names names = {0};
    cz_status status;
    CZ_TRY(cz_tag_settle(fs, dir, tag, err));
    CZ_TRY_CLEANUP(cz_list_folder(fs, path, &names, err));
    size_t n_own = 0;
    for (size_t i = 0; i < names.count; i++)
        n_own += cz_manifest_owns(manifest, names.names[i]);
    if (n_own == names.count) {
        status = cz_tag_remove(fs, dir, tag, err);
        goto cleanup;
    }
    if (vacates)
        CZ_TRY_CLEANUP(mark_vacated(fs, path, err));
    for (size_t i = 0; i < names.count; i++) {
        const char *name = names.names[i];
        if (cz_manifest_owns(manifest, name) && strcmp(name, CZ_MANIFEST_NAME) != 0)
            CZ_TRY_CLEANUP(remove_file(fs, path, name, err));
    }
    /* Last, so that the next pruning finishes one that was cut short. */
    status = remove_file(fs, path, CZ_MANIFEST_NAME, err);

cleanup:
    cz_names_clear(&names);
    return status;
}

/* Whether the folder is where a save put it. One that the user has moved, and linked to, is not. */
static bool is_in_place(const char *dir, const char *name, const cz_manifest *manifest)
{
    char real_dir[PATH_MAX];
    char real_tag[PATH_MAX];
    const cz_label usual = cz_step_tag(manifest->run.n_steps); /* If the manifest names no tag. */
    if (strcmp(manifest->tag ? manifest->tag : usual.text, name) != 0)
        return false;
    if (!realpath(dir, real_dir) || !resolve(dir, name, real_tag))
        return true;
    const size_t length = strcmp(real_dir, "/") == 0 ? 0 : strlen(real_dir);
    return strncmp(real_tag, real_dir, length) == 0 && real_tag[length] == '/' &&
           strcmp(real_tag + length + 1, name) == 0;
}

bool cz_tag_is_kept(const char *dir, const cz_tags *tags, const cz_tag *tag,
                    const cz_manifest *manifest)
{
    return !is_in_place(dir, tag->name, manifest) || has_alias(dir, tags, tag);
}

/* One of a folder's tags, as it is considered for removal. Start it zeroed. */
typedef struct candidate {
    char *path;
    cz_manifest manifest;
    bool may_go;
} candidate;

static cz_status examine(const cz_fs *fs, const char *dir, const cz_tags *tags, const cz_tag *tag,
                         candidate *out, cz_error *err)
{
    CZ_TRY(cz_join(dir, tag->name, &out->path, err));
    CZ_TRY(cz_manifest_read(fs, out->path, &out->manifest, err));
    out->may_go = !cz_tag_is_kept(dir, tags, tag, &out->manifest);
    return CZ_OK;
}

static void clear_candidate(candidate *c)
{
    cz_manifest_clear(&c->manifest);
    free(c->path);
}

/* `*room` is how many more tags may stay. */
static cz_status prune_tag(const cz_fs *fs, const char *dir, const cz_tags *tags, const cz_tag *tag,
                           size_t *room, cz_error *err)
{
    candidate c = {0};
    cz_status status = examine(fs, dir, tags, tag, &c, err);
    if (c.may_go && *room > 0)
        (*room)--;
    else if (c.may_go)
        status = remove_own_files(fs, dir, tag->name, c.path, &c.manifest, false, err);
    clear_candidate(&c);
    return status;
}

cz_status cz_tag_vacate(const cz_fs *fs, const char *dir, const cz_tags *tags, const cz_tag *tag,
                        cz_error *err)
{
    candidate c = {0};
    cz_status status = examine(fs, dir, tags, tag, &c, err);
    if (c.may_go)
        status = remove_own_files(fs, dir, tag->name, c.path, &c.manifest, true, err);
    clear_candidate(&c);
    return status;
}

cz_status cz_tags_prune(const cz_fs *fs, const char *dir, const cz_pruning *pruning, cz_error *err)
{
    cz_tags tags;
    cz_status status = cz_tags_list(fs, dir, &tags, err);
    size_t room = pruning->keep - 1;
    for (size_t i = 0; i < tags.count && status == CZ_OK; i++) {
        const cz_tag *tag = &tags.tags[i];
        const bool is_pinned = tag->save_id == pruning->pinned_id ||
                               (pruning->pinned_tag && strcmp(tag->name, pruning->pinned_tag) == 0);
        if (tag->run_id == pruning->run_id && !is_pinned &&
            strcmp(tag->name, pruning->latest_tag) != 0)
            status = prune_tag(fs, dir, &tags, tag, &room, err);
    }
    cz_tags_clear(&tags);
    return status;
}
