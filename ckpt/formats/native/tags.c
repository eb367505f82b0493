#include "ckpt/formats/native/tags.h"

#include <ctype.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "ckpt/formats/native/belongings.h"
#include "core/folders.h"
#include "core/memory.h"

#define MAX_TAG_NBYTES 200

/* A tag's hidden names are a dot, its own name, and one of these. */
#define DRAFT_SUFFIX ".saving"
#define REPLACED_SUFFIX ".replaced"
#define REMOVED_SUFFIX ".removed"

/* All the places that one tag can be in. */
typedef struct tag_paths {
    char committed[PATH_MAX];
    char draft[PATH_MAX];
    char replaced[PATH_MAX]; /* The old tag, for the moment in which a new one takes its name. */
    char removed[PATH_MAX];
    char latest[PATH_MAX];
    char latest_draft[PATH_MAX];
} tag_paths;

static cz_status make_paths(const char *dir, const char *tag, tag_paths *out, cz_error *err)
{
    if (!cz_is_plain_name(tag) || tag[0] == '.' || strlen(tag) > MAX_TAG_NBYTES ||
        strcmp(tag, CZ_LATEST_NAME) == 0 || isspace((unsigned char)tag[0]) ||
        cz_ends_with(tag, " "))
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "\"%.*s\" cannot be a tag; use a plain folder name of up to %d bytes that "
                       "does not start with a dot and is not \"" CZ_LATEST_NAME "\"",
                       MAX_TAG_NBYTES, tag, MAX_TAG_NBYTES);
    if (dir[0] == '\0' || strlen(dir) + 2 * NAME_MAX > PATH_MAX)
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "the path of the checkpoint folder is empty or too long; choose another");
    const char *slash = cz_ends_with(dir, "/") ? "" : "/";
    snprintf(out->committed, PATH_MAX, "%s%s%s", dir, slash, tag);
    snprintf(out->draft, PATH_MAX, "%s%s.%s" DRAFT_SUFFIX, dir, slash, tag);
    snprintf(out->replaced, PATH_MAX, "%s%s.%s" REPLACED_SUFFIX, dir, slash, tag);
    snprintf(out->removed, PATH_MAX, "%s%s.%s" REMOVED_SUFFIX, dir, slash, tag);
    snprintf(out->latest, PATH_MAX, "%s%s" CZ_LATEST_NAME, dir, slash);
    snprintf(out->latest_draft, PATH_MAX, "%s%s." CZ_LATEST_NAME DRAFT_SUFFIX, dir, slash);
    return CZ_OK;
}

/* Whether `name` is a hidden name with this suffix. If so, `tag` gets the tag's own. */
static bool is_hidden_name(const char *name, const char *suffix, char tag[NAME_MAX + 1])
{
    if (name[0] != '.' || !cz_ends_with(name + 1, suffix))
        return false;
    snprintf(tag, NAME_MAX + 1, "%.*s", (int)(strlen(name + 1) - strlen(suffix)), name + 1);
    return true;
}

/* Points `*place` at the one of the paths that holds the tag, or would. */
static cz_status locate(const cz_fs *fs, const tag_paths *paths, const char **place, cz_error *err)
{
    bool is_in_place = false;
    bool is_aside = false;
    CZ_TRY(cz_path_exists(fs, paths->committed, &is_in_place, err));
    if (!is_in_place)
        CZ_TRY(cz_path_exists(fs, paths->replaced, &is_aside, err));
    *place = is_aside ? paths->replaced : paths->committed;
    return CZ_OK;
}

cz_label cz_step_tag(uint64_t step)
{
    cz_label tag;
    snprintf(tag.text, sizeof tag.text, "global_step%" PRIu64, step);
    return tag;
}

cz_status cz_tag_path(const cz_fs *fs, const char *dir, const char *tag, char **out, cz_error *err)
{
    tag_paths paths;
    const char *place = NULL;
    CZ_TRY(make_paths(dir, tag, &paths, err));
    CZ_TRY(locate(fs, &paths, &place, err));
    return cz_format(out, err, "%s", place);
}

cz_status cz_tag_draft_path(const char *dir, const char *tag, char **out, cz_error *err)
{
    tag_paths paths;
    CZ_TRY(make_paths(dir, tag, &paths, err));
    return cz_format(out, err, "%s", paths.draft);
}

static bool is_empty_folder(const cz_fs *fs, const char *path)
{
    cz_names names = {0};
    const bool is_empty = cz_list_folder(fs, path, &names, NULL) == CZ_OK && names.count == 0;
    cz_names_clear(&names);
    return is_empty;
}

cz_status cz_tag_check_free(const cz_fs *fs, const char *dir, const char *tag, cz_error *err)
{
    tag_paths paths;
    bool exists = false;
    CZ_TRY(make_paths(dir, tag, &paths, err));
    CZ_TRY(cz_path_exists(fs, paths.committed, &exists, err));
    if (!exists)
        return CZ_OK;
    CZ_TRY(cz_name_exists(fs, paths.committed, CZ_MANIFEST_NAME, &exists, err));
    if (!exists)
        CZ_TRY(cz_name_exists(fs, paths.committed, CZ_VACATED_NAME, &exists, err));
    if (!exists && !is_empty_folder(fs, paths.committed))
        return cz_fail(err, CZ_ERR_IO,
                       "%s exists and is not a czero checkpoint, so it is not replaced; move it "
                       "away, or save to another folder",
                       paths.committed);
    return CZ_OK;
}

/* Removes one of a tag's folders. It loses its name on the disk before it loses any file, so no
 * crash leaves a part of it where a whole tag is looked for. The user's files in a tag that was
 * replaced pass to the new one. */
static cz_status discard(const cz_fs *fs, const char *dir, const tag_paths *paths,
                         const char *folder, cz_error *err)
{
    bool exists = false;
    CZ_TRY(cz_path_exists(fs, folder, &exists, err));
    if (!exists)
        return CZ_OK;
    if (folder == paths->replaced)
        CZ_TRY(cz_belongings_move(fs, folder, paths->committed, err));
    if (folder != paths->removed) {
        CZ_TRY(cz_remove_tree(fs, paths->removed, err));
        CZ_TRY(cz_rename(fs, folder, paths->removed, err));
    }
    CZ_TRY(cz_sync_folder(fs, dir, err));
    return cz_remove_tree(fs, paths->removed, err);
}

/* Deals with `name` if it is what a dead save left. An old tag that nothing replaced comes back. */
static cz_status sweep_name(const cz_fs *fs, const char *dir, const char *name, cz_error *err)
{
    char tag[NAME_MAX + 1];
    tag_paths paths;
    const char *leftover = NULL;
    if (is_hidden_name(name, DRAFT_SUFFIX, tag))
        leftover = paths.draft;
    else if (is_hidden_name(name, REPLACED_SUFFIX, tag))
        leftover = paths.replaced;
    else if (is_hidden_name(name, REMOVED_SUFFIX, tag))
        leftover = paths.removed;
    if (!leftover || make_paths(dir, tag, &paths, NULL) != CZ_OK || !cz_is_folder(fs, leftover))
        return CZ_OK;

    const char *place = NULL;
    CZ_TRY(locate(fs, &paths, &place, err));
    if (place == leftover)
        return cz_rename(fs, leftover, paths.committed, err);
    CZ_TRY(cz_sync_folder(fs, dir, err)); /* The dead save may not have synced its renames. */
    return discard(fs, dir, &paths, leftover, err);
}

/* What cannot be removed only takes room, and is no reason to lose a save. */
void cz_tags_sweep(const cz_fs *fs, const char *dir)
{
    cz_names names = {0};
    tag_paths paths;
    cz_list_folder(fs, dir, &names, NULL);
    for (size_t i = 0; i < names.count; i++)
        sweep_name(fs, dir, names.names[i], NULL);
    cz_names_clear(&names);
    if (make_paths(dir, "any", &paths, NULL) == CZ_OK)
        fs->remove(fs->context, paths.latest_draft);
}

cz_status cz_tag_begin(const cz_fs *fs, const char *dir, const char *tag, cz_error *err)
{
    tag_paths paths;
    CZ_TRY(make_paths(dir, tag, &paths, err));
    CZ_TRY(cz_tag_check_free(fs, dir, tag, err));
    CZ_TRY(cz_make_folders(fs, dir, err));
    cz_tags_sweep(fs, dir);
    CZ_TRY(cz_remove_tree(fs, paths.draft, err));
    /* Not synced, since training waits for this, and only the name that the commit gives counts. */
    return cz_errno_status(fs->make_folder(fs->context, paths.draft), "create the folder",
                           paths.draft, err);
}

static cz_status draft_latest(const cz_fs *fs, const tag_paths *paths, const char *tag,
                              cz_error *err)
{
    cz_file *file = NULL;
    CZ_TRY(cz_remove_tree(fs, paths->latest_draft, err));
    CZ_TRY(cz_file_create(fs, paths->latest_draft, &file, err));
    cz_status status = cz_file_write(file, 0, tag, strlen(tag), err);
    if (status == CZ_OK)
        status = cz_file_commit(file, true, err);
    cz_file_close(file);
    return status;
}

/* Renames the drafts of the tag and of `latest` into place. A failure undoes the renames before it,
 * as far as the disk allows. */
static cz_status move_drafts(const cz_fs *fs, const char *dir, const tag_paths *paths,
                             cz_error *err)
{
    bool replaces = false;
    CZ_TRY(cz_path_exists(fs, paths->committed, &replaces, err));
    if (replaces) {
        CZ_TRY(cz_belongings_check(fs, paths->committed, paths->draft, err));
        CZ_TRY(discard(fs, dir, paths, paths->replaced, err));
        CZ_TRY(cz_rename(fs, paths->committed, paths->replaced, err));
    }
    cz_status status = cz_rename(fs, paths->draft, paths->committed, err);
    const bool has_moved = status == CZ_OK;
    if (status == CZ_OK)
        status = cz_sync_folder(fs, dir, err);
    if (status == CZ_OK)
        status = cz_rename(fs, paths->latest_draft, paths->latest, err);
    if (status == CZ_OK)
        return CZ_OK;

    const bool is_free = !has_moved || cz_rename(fs, paths->committed, paths->draft, NULL) == CZ_OK;
    if (replaces && is_free)
        cz_rename(fs, paths->replaced, paths->committed, NULL);
    cz_sync_folder(fs, dir, NULL);
    return status;
}

cz_status cz_tag_commit(const cz_fs *fs, const char *dir, const char *tag, cz_error *err)
{
    tag_paths paths;
    CZ_TRY(make_paths(dir, tag, &paths, err));
    CZ_TRY(draft_latest(fs, &paths, tag, err));
    const cz_status status = move_drafts(fs, dir, &paths, err);
    if (status != CZ_OK) {
        fs->remove(fs->context, paths.latest_draft);
        return status;
    }

    /* The tag is on the disk and `latest` names it, so the commit stands whatever fails now. After
     * a failed sync only a new write can be trusted. If that fails too, a power loss may bring the
     * old `latest` back, whose tag is still there: cz_tag_remove() needs a sync that works. */
    if (cz_sync_folder(fs, dir, NULL) != CZ_OK && draft_latest(fs, &paths, tag, NULL) == CZ_OK &&
        cz_rename(fs, paths.latest_draft, paths.latest, NULL) == CZ_OK)
        cz_sync_folder(fs, dir, NULL);
    discard(fs, dir, &paths, paths.replaced, NULL);
    return CZ_OK;
}

static int compare_newest_first(const void *a, const void *b)
{
    const uint64_t left = ((const cz_tag *)a)->sequence;
    const uint64_t right = ((const cz_tag *)b)->sequence;
    return (left < right) - (left > right);
}

/* Adds the folder `name` to the list if it holds a tag. */
static cz_status consider(const cz_fs *fs, const char *dir, const char *name, cz_tags *tags,
                          cz_error *err)
{
    char own_name[NAME_MAX + 1];
    const bool is_aside = is_hidden_name(name, REPLACED_SUFFIX, own_name);
    tag_paths paths;
    if (make_paths(dir, is_aside ? own_name : name, &paths, NULL) != CZ_OK ||
        (is_aside && cz_is_folder(fs, paths.committed)))
        return CZ_OK;

    cz_manifest manifest = {0};
    const cz_status status =
        cz_manifest_read(fs, is_aside ? paths.replaced : paths.committed, &manifest, err);
    cz_tag tag = {NULL, manifest.run.run_id, manifest.save_id, manifest.sequence};
    cz_manifest_clear(&manifest);
    if (status != CZ_OK)
        return status == CZ_ERR_MEMORY ? status : CZ_OK;
    CZ_TRY(cz_format(&tag.name, err, "%s", is_aside ? own_name : name));
    tags->tags[tags->count++] = tag;
    return CZ_OK;
}

cz_status cz_tags_list(const cz_fs *fs, const char *dir, cz_tags *out, cz_error *err)
{
    *out = (cz_tags){0};
    cz_names names = {0};
    cz_status status;

    CZ_TRY_CLEANUP(cz_list_folder(fs, dir, &names, err));
    CZ_TRY_CLEANUP(CZ_NEW(out->tags, names.count, err));
    for (size_t i = 0; i < names.count; i++)
        CZ_TRY_CLEANUP(consider(fs, dir, names.names[i], out, err));
    qsort(out->tags, out->count, sizeof *out->tags, compare_newest_first);

cleanup:
    cz_names_clear(&names);
    return status;
}

void cz_tags_clear(cz_tags *tags)
{
    for (size_t i = 0; i < tags->count; i++)
        free(tags->tags[i].name);
    free(tags->tags);
    *tags = (cz_tags){0};
}

cz_status cz_tag_settle(const cz_fs *fs, const char *dir, const char *tag, cz_error *err)
{
    tag_paths paths;
    CZ_TRY(make_paths(dir, tag, &paths, err));
    CZ_TRY(cz_sync_folder(fs, dir, err)); /* The `latest` on the disk must not name it. */
    return discard(fs, dir, &paths, paths.replaced, err);
}

cz_status cz_tag_remove(const cz_fs *fs, const char *dir, const char *tag, cz_error *err)
{
    tag_paths paths;
    CZ_TRY(make_paths(dir, tag, &paths, err));
    return discard(fs, dir, &paths, paths.committed, err);
}
