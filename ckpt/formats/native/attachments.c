#include "ckpt/formats/native/attachments.h"

#include <string.h>

#include "ckpt/export/export.h"
#include "core/folders.h"
#include "core/memory.h"

#define CHUNK_NBYTES (256 * CZ_KIB)

static cz_status scan(const cz_fs *fs, const char *path, cz_manifest_file *out, cz_error *err)
{
    cz_file *file = NULL;
    char *chunk = NULL;
    cz_status status;

    CZ_TRY(cz_file_open(fs, path, &file, err));
    CZ_TRY_CLEANUP(CZ_NEW(chunk, cz_min(CHUNK_NBYTES, cz_file_nbytes(file)), err));
    out->nbytes = cz_file_nbytes(file);
    out->crc = 0;
    for (size_t done = 0; done < out->nbytes; done += CHUNK_NBYTES) {
        const size_t count = cz_min(CHUNK_NBYTES, out->nbytes - done);
        CZ_TRY_CLEANUP(cz_file_read(file, done, chunk, count, err));
        out->crc = cz_crc32(out->crc, chunk, count);
    }

cleanup:
    free(chunk);
    cz_file_close(file);
    return status;
}

static cz_status attach_file(const cz_fs *fs, const char *dir, const cz_attachment *attachment,
                             cz_manifest_file *out, cz_error *err)
{
    const char *name = attachment->name;
    if (!cz_is_plain_name(name) || strcmp(name, CZ_MANIFEST_NAME) == 0 ||
        strcmp(name, CZ_BUFFERS_NAME) == 0 || strcmp(name, "latest") == 0)
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "a checkpoint cannot hold an attachment named \"%s\"; choose another name",
                       name);
    char *path = NULL;
    cz_file *file = NULL;
    cz_status status;

    *out = (cz_manifest_file){name, attachment->nbytes,
                              cz_crc32(0, attachment->data, attachment->nbytes)};
    CZ_TRY(cz_join(dir, name, &path, err));
    CZ_TRY_CLEANUP(cz_file_create(fs, path, &file, err));
    CZ_TRY_CLEANUP(cz_file_write(file, 0, attachment->data, attachment->nbytes, err));
    status = cz_file_commit(file, true, err);

cleanup:
    cz_file_close(file);
    free(path);
    return status;
}

static cz_status attach_buffers(const cz_fs *fs, const char *dir, cz_table *buffers,
                                cz_manifest_file *out, cz_error *err)
{
    cz_export_options options = CZ_EXPORT_OPTIONS_INIT;
    options.keep_dtypes = true;
    char *path = NULL;
    CZ_TRY(cz_join(dir, CZ_BUFFERS_NAME, &path, err));
    out->name = CZ_BUFFERS_NAME;
    cz_status status = cz_export(fs, buffers, path, &options, NULL, NULL, err);
    if (status == CZ_OK)
        status = scan(fs, path, out, err);
    free(path);
    return status;
}

cz_status cz_attachments_write(const cz_fs *fs, const char *dir, const cz_attachment *attachments,
                               size_t n_attachments, cz_table *buffers, cz_manifest *manifest,
                               cz_error *err)
{
    CZ_TRY(CZ_NEW(manifest->files, n_attachments + 1, err));
    for (size_t i = 0; i < n_attachments; i++)
        CZ_TRY(attach_file(fs, dir, &attachments[i], &manifest->files[manifest->n_files++], err));
    if (buffers)
        CZ_TRY(attach_buffers(fs, dir, buffers, &manifest->files[manifest->n_files++], err));
    return CZ_OK;
}

cz_status cz_attachment_verify(const cz_fs *fs, const char *dir, const cz_manifest_file *file,
                               cz_error *err)
{
    char *path = NULL;
    cz_manifest_file found = {0};
    CZ_TRY(cz_join(dir, file->name, &path, err));
    cz_status status = scan(fs, path, &found, err);
    const bool differs = found.nbytes != file->nbytes || found.crc != file->crc;
    if (status == CZ_ERR_NOT_FOUND || (status == CZ_OK && differs))
        status = cz_fail(err, CZ_ERR_FORMAT, "%s is missing or damaged" CZ_RESTORE_HINT, path);
    free(path);
    return status;
}
