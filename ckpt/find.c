#include "ckpt/find.h"

#include <ctype.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "ckpt/formats/deepspeed/reader.h"
#include "ckpt/formats/native/manifest.h"
#include "ckpt/formats/native/reader.h"
#include "ckpt/formats/native/tags.h"
#include "core/files.h"

#define DEEPSPEED_PREFIX "global_step"

static bool is_tag(const cz_fs *fs, const char *dir)
{
    return cz_native_is_tag(fs, dir) || cz_deepspeed_is_tag(fs, dir);
}

/* The digits of a name such as "checkpoint-500", or NULL. */
static const char *step_of(const char *name, const char *prefix)
{
    if (!cz_starts_with(name, prefix))
        return NULL;
    const char *step = name + strlen(prefix);
    return step[0] && step[strspn(step, "0123456789")] == '\0' ? step : NULL;
}

static int compare_versions(const void *a, const void *b)
{
    return strverscmp(*(char *const *)a, *(char *const *)b);
}

cz_status cz_list_tags(const cz_fs *fs, const char *dir, cz_names *out, cz_error *err)
{
    cz_names names = {0};
    cz_status status = cz_list_folder(fs, dir, &names, err);
    for (size_t i = 0; i < names.count && status == CZ_OK; i++) {
        const char *name = names.names[i];
        char *path = NULL;
        CZ_TRY_CLEANUP(cz_join(dir, name, &path, err));
        const bool counts = name[0] != '.' && cz_is_folder(fs, path) &&
                            (step_of(name, CZ_TRAINER_PREFIX) || is_tag(fs, path));
        free(path);
        if (counts)
            status = cz_names_add(out, name, err);
    }
    if (out->count > 0)
        qsort(out->names, out->count, sizeof *out->names, compare_versions);

cleanup:
    cz_names_clear(&names);
    return status;
}

/* Ends a message about a folder in which no tag was chosen. */
static cz_status offer_tags(const cz_fs *fs, const char *dir, cz_error *err)
{
    const cz_error cause = *err;
    cz_names tags = {0};
    cz_list_tags(fs, dir, &tags, NULL);
    if (tags.count == 0)
        cz_error_set(err, cause.status, "%s; give the folder of a run, or of one of its tags",
                     cause.message);
    else if (tags.count == 1)
        cz_error_set(err, cause.status, "%s; name its one tag, %s", cause.message, tags.names[0]);
    else
        cz_error_set(err, cause.status, "%s; name one of its %zu tags, from %s to %s",
                     cause.message, tags.count, tags.names[0], tags.names[tags.count - 1]);
    cz_names_clear(&tags);
    return cause.status;
}

/* Explains why `path`, where the tag of that name would be, is none. */
static cz_status refuse(const cz_fs *fs, const char *dir, const char *tag, const char *path,
                        cz_error *err)
{
    if (!cz_is_folder(fs, path)) {
        cz_error_set(err, CZ_ERR_NOT_FOUND, "%s has no tag \"%s\"", dir, tag);
        return offer_tags(fs, dir, err);
    }
    return cz_fail(err, CZ_ERR_FORMAT,
                   "%s has no " CZ_MANIFEST_NAME
                   " and none of DeepSpeed's *_states.pt files, so it "
                   "is not a whole checkpoint; copy all of the tag's folder, or choose another tag",
                   path);
}

static cz_status follow_latest(const cz_fs *fs, const char *dir, char **out, cz_error *err)
{
    char *path = NULL;
    cz_string text = {0};
    cz_status status;

    CZ_TRY(cz_join(dir, CZ_LATEST_NAME, &path, err));
    CZ_TRY_CLEANUP(cz_read_text(fs, path, PATH_MAX, &text, err));
    while (text.length > 0 && isspace((unsigned char)text.data[text.length - 1]))
        text.data[--text.length] = '\0';
    const char *tag = text.data + strspn(text.data, " \t\r\n");
    status = cz_tag_path(fs, dir, tag, out, err);
    bool has_manifest = false;
    if (status == CZ_OK)
        status = cz_name_exists(fs, *out, CZ_MANIFEST_NAME, &has_manifest, err);
    if (status == CZ_OK && !has_manifest && !cz_deepspeed_is_tag(fs, *out))
        status = refuse(fs, dir, tag, *out, err);
    cz_error_prefix(status, err, "following %s", path);
    /* The run had a checkpoint, so this must not pass for a run that has yet to save one. */
    if (status == CZ_ERR_NOT_FOUND || status == CZ_ERR_ARGUMENT)
        status = err->status = CZ_ERR_FORMAT;

cleanup:
    free(text.data);
    free(path);
    return status;
}

/* `tag` names a tag in `dir`, or one of the Trainer's folders, which holds a tag. */
static cz_status follow_name(const cz_fs *fs, const char *dir, const char *tag, char **out,
                             cz_error *err)
{
    char *path = NULL;
    cz_status status;

    CZ_TRY(cz_tag_path(fs, dir, tag, &path, err));
    const char *step = step_of(tag, DEEPSPEED_PREFIX);
    if (step && !cz_is_folder(fs, path)) {
        free(path);
        CZ_TRY(cz_format(&path, err, "%s/" CZ_TRAINER_PREFIX "%s/%s", dir, step, tag));
    }
    if (is_tag(fs, path))
        status = cz_format(out, err, "%s", path);
    else if (cz_holds_file(fs, path, CZ_LATEST_NAME))
        status = follow_latest(fs, path, out, err);
    else
        status = refuse(fs, dir, tag, path, err);
    free(path);
    return status;
}

/* A run that dies in its first commit leaves a tag and no `latest`. Leaves `*out` NULL unless all
 * `n_listed` checkpoints in the folder are sound tags of one run. */
static cz_status follow_commits(const cz_fs *fs, const char *dir, size_t n_listed, char **out,
                                cz_error *err)
{
    cz_tags tags;
    cz_status status = cz_tags_list(fs, dir, &tags, err);
    bool is_one_run = tags.count > 0 && tags.count >= n_listed;
    for (size_t i = 1; i < tags.count; i++)
        is_one_run &= tags.tags[i].run_id == tags.tags[0].run_id;
    if (status == CZ_OK && is_one_run)
        status = cz_tag_path(fs, dir, tags.tags[0].name, out, err);
    cz_tags_clear(&tags);
    return status;
}

static cz_status follow_listing(const cz_fs *fs, const char *dir, char **out, cz_error *err)
{
    cz_names tags = {0};
    const char *highest = NULL;
    cz_status status = cz_list_tags(fs, dir, &tags, err);
    for (size_t i = 0; i < tags.count; i++) {
        if (step_of(tags.names[i], CZ_TRAINER_PREFIX))
            highest = tags.names[i];
    }
    if (status == CZ_OK)
        status = highest ? follow_name(fs, dir, highest, out, err)
                         : follow_commits(fs, dir, tags.count, out, err);
    if (status == CZ_OK && !*out) {
        cz_error_set(err, CZ_ERR_NOT_FOUND,
                     "%s holds no checkpoint of its own, and no file \"" CZ_LATEST_NAME
                     "\" that names one",
                     dir);
        status = offer_tags(fs, dir, err);
    }
    cz_names_clear(&tags);
    return status;
}

/* A failing disk must not pass for a run that has yet to save. */
static cz_status find(const cz_fs *fs, const char *dir, const char *tag, char **out, cz_error *err)
{
    bool is_folder = false;
    bool has_latest = false;
    if (dir[0] != '\0')
        CZ_TRY(cz_name_exists(fs, dir, ".", &is_folder, err));
    if (!is_folder)
        return cz_fail(err, CZ_ERR_NOT_FOUND,
                       "%s is not a folder; give the folder of a run, or of one of its tags", dir);
    if (tag)
        return follow_name(fs, dir, tag, out, err);
    CZ_TRY(cz_name_exists(fs, dir, CZ_LATEST_NAME, &has_latest, err));
    if (has_latest)
        return follow_latest(fs, dir, out, err);
    if (is_tag(fs, dir))
        return cz_format(out, err, "%s", dir);
    return follow_listing(fs, dir, out, err);
}

cz_status cz_find_tag(const cz_fs *fs, const char *dir, const char *tag, char **out, cz_error *err)
{
    *out = NULL;
    const cz_status status = find(fs, dir, tag, out, err);
    if (status != CZ_OK) {
        free(*out);
        *out = NULL;
    }
    return status;
}
