#include "ckpt/ckpt.h"

#include <string.h>

#include "ckpt/find.h"
#include "ckpt/formats/deepspeed/reader.h"
#include "ckpt/formats/native/attachments.h"
#include "ckpt/formats/native/reader.h"
#include "ckpt/formats/native/tags.h"
#include "core/memory.h"
#include "core/text.h"

static cz_status find_trainer_dir(cz_ckpt *ckpt, cz_error *err)
{
    char *parent = NULL;
    CZ_TRY(cz_parent_folder(ckpt->dir, &parent, err));
    if (cz_holds_file(ckpt->fs, parent, CZ_TRAINER_STATE))
        ckpt->trainer_dir = parent;
    else
        free(parent);
    return CZ_OK;
}

static cz_status read_tag(cz_ckpt *ckpt, cz_error *err)
{
    bool has_manifest = false;
    CZ_TRY(find_trainer_dir(ckpt, err));
    CZ_TRY(cz_name_exists(ckpt->fs, ckpt->dir, CZ_MANIFEST_NAME, &has_manifest, err));
    if (has_manifest) {
        ckpt->format = CZ_CKPT_NATIVE;
        CZ_TRY(cz_format(&ckpt->files_dir, err, "%s", ckpt->dir));
        return cz_native_read(ckpt, err);
    }
    ckpt->format = CZ_CKPT_DEEPSPEED;
    CZ_TRY(cz_parent_folder(ckpt->dir, &ckpt->files_dir, err));
    return cz_deepspeed_read(ckpt, err);
}

/* Reads all of it, since a frozen file may be shared with a tag that is damaged. */
static bool is_whole(const cz_fs *fs, const char *dir, const char *tag)
{
    cz_ckpt *ckpt = NULL;
    cz_audit audit = {0};
    const bool whole = cz_ckpt_open_on(fs, dir, tag, &ckpt, NULL) == CZ_OK &&
                       cz_table_verify(ckpt->table, &audit, NULL) == CZ_OK &&
                       audit.faults.count == 0;
    cz_names_clear(&audit.faults);
    cz_ckpt_close(ckpt);
    return whole;
}

/* `run_id` is 0 if any run will do. */
static void name_last_good(const cz_fs *fs, const char *dir, uint64_t run_id, cz_error *err)
{
    cz_tags tags;
    cz_tags_list(fs, dir, &tags, NULL);
    for (size_t i = 0; i < tags.count; i++) {
        const cz_tag *tag = &tags.tags[i];
        if ((run_id == 0 || tag->run_id == run_id) && is_whole(fs, dir, tag->name)) {
            cz_error_set(err, err->status, "%s; the last good tag is %s%s%s", err->message, dir,
                         cz_ends_with(dir, "/") ? "" : "/", tag->name);
            break;
        }
    }
    cz_tags_clear(&tags);
}

void cz_ckpt_name_last_good(const cz_ckpt *ckpt, cz_status status, cz_error *err)
{
    char *dir = NULL;
    if (!err || (status != CZ_ERR_FORMAT && status != CZ_ERR_IO) ||
        ckpt->format != CZ_CKPT_NATIVE || cz_parent_folder(ckpt->dir, &dir, NULL) != CZ_OK)
        return;
    /* Without its manifest, only `latest` shows that a tag's neighbours are of its run. */
    if (ckpt->run.run_id != 0 || cz_holds_file(ckpt->fs, dir, CZ_LATEST_NAME))
        name_last_good(ckpt->fs, dir, ckpt->run.run_id, err);
    free(dir);
}

cz_status cz_ckpt_open_with(const cz_fs *fs, const char *dir, const char *tag,
                            const cz_ckpt_options *options, cz_ckpt **out, cz_error *err)
{
    cz_error unwanted;
    err = err ? err : &unwanted;
    *out = NULL;
    cz_ckpt *ckpt = NULL;
    CZ_TRY(CZ_NEW(ckpt, 1, err));
    ckpt->fs = fs;
    ckpt->options = *options;
    ckpt->name_last_good = cz_ckpt_name_last_good;
    ckpt->is_named = tag || cz_native_is_tag(fs, dir);
    cz_status status = cz_find_tag(fs, dir, tag, &ckpt->dir, err);
    if (status == CZ_OK) {
        status = read_tag(ckpt, err);
        /* There is a checkpoint, so a lost file must not pass for a run that has none. */
        if (status == CZ_ERR_NOT_FOUND)
            status = err->status = CZ_ERR_FORMAT;
        if (options->names_last_good)
            cz_ckpt_name_last_good(ckpt, status, err);
    } else if (options->names_last_good && status == CZ_ERR_FORMAT) {
        name_last_good(fs, dir, 0, err);
    }
    if (status == CZ_OK)
        *out = ckpt;
    else
        cz_ckpt_close(ckpt);
    return status;
}

cz_status cz_ckpt_open_on(const cz_fs *fs, const char *dir, const char *tag, cz_ckpt **out,
                          cz_error *err)
{
    return cz_ckpt_open_with(fs, dir, tag, &(cz_ckpt_options){0}, out, err);
}

cz_status cz_ckpt_open(const char *dir, const char *tag, cz_ckpt **out, cz_error *err)
{
    const cz_ckpt_options options = {.names_last_good = err != NULL};
    return cz_ckpt_open_with(cz_system_fs(), dir, tag, &options, out, err);
}

void cz_ckpt_close(cz_ckpt *ckpt)
{
    if (!ckpt)
        return;
    cz_names_clear(&ckpt->missing);
    cz_names_clear(&ckpt->missing_firsts);
    free(ckpt->missing_checksums);
    cz_table_close(ckpt->table);
    free(ckpt->attachment.data);
    free(ckpt->trainer_dir);
    free(ckpt->files_dir);
    free(ckpt->dir);
    free(ckpt);
}

cz_table *cz_ckpt_table(cz_ckpt *ckpt)
{
    return ckpt->table;
}

const char *cz_ckpt_dir(const cz_ckpt *ckpt)
{
    return ckpt->dir;
}

const char *cz_ckpt_user_state(const cz_ckpt *ckpt)
{
    return ckpt->user_state ? ckpt->user_state : "";
}

uint64_t cz_ckpt_step(const cz_ckpt *ckpt)
{
    return ckpt->run.n_steps;
}

cz_status cz_ckpt_attachment(cz_ckpt *ckpt, const char *name, cz_attachment *out, cz_error *err)
{
    size_t index = 0;
    while (index < ckpt->n_files && strcmp(ckpt->files[index].name, name) != 0)
        index++;
    if (index == ckpt->n_files)
        return cz_fail(err, CZ_ERR_NOT_FOUND, "%s was saved without an attachment \"%s\"",
                       ckpt->dir, name);
    const cz_manifest_file *file = &ckpt->files[index];
    char *path = NULL;
    cz_status status = cz_attachment_verify(ckpt->fs, ckpt->dir, file, err);
    if (ckpt->options.names_last_good)
        cz_ckpt_name_last_good(ckpt, status, err);
    CZ_TRY(status);
    CZ_TRY(cz_join(ckpt->dir, name, &path, err));
    free(ckpt->attachment.data);
    status = cz_read_bytes(ckpt->fs, path, file->nbytes, &ckpt->attachment, err);
    *out = (cz_attachment){file->name, ckpt->attachment.data, ckpt->attachment.length};
    free(path);
    return status;
}
