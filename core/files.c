#include "core/files.h"

#include <assert.h>
#include <errno.h>
#include <inttypes.h>
#include <string.h>

#include "core/encoding.h"
#include "core/folders.h"
#include "core/memory.h"
#include "core/numbers.h"
#include "core/system.h"

struct cz_file {
    const cz_fs *fs;
    int handle; /* Negative once closed, and while parked. */
    char *path;
    char *draft_path; /* Where the file is until it is committed; NULL if it is no draft. */
    size_t nbytes;
};

/* Opens `path`, or creates `draft_path` if that is not NULL. */
static cz_status open_file(const cz_fs *fs, const char *path, const char *draft_path, cz_file **out,
                           cz_error *err)
{
    cz_file *file = NULL;
    char *draft = NULL;
    cz_status status;

    CZ_TRY(CZ_NEW(file, 1, err));
    *file = (cz_file){.fs = fs, .handle = -1};
    CZ_TRY_CLEANUP(cz_format(&file->path, err, "%s", path));
    if (draft_path)
        CZ_TRY_CLEANUP(cz_format(&draft, err, "%s", draft_path));

    int handle = -1;
    const int code = draft ? fs->open(fs->context, draft, CZ_OPEN_CREATE, &handle)
                           : fs->open(fs->context, path, CZ_OPEN_READ, &handle);
    CZ_TRY_CLEANUP(cz_errno_status(code, draft ? "create" : "read", path, err));
    file->handle = handle;
    file->draft_path = draft;
    *out = file;
    return CZ_OK;

cleanup:
    free(draft);
    cz_file_close(file);
    return status;
}

cz_status cz_file_open(const cz_fs *fs, const char *path, cz_file **out, cz_error *err)
{
    *out = NULL;
    cz_path_info info;
    CZ_TRY(cz_errno_status(fs->stat(fs->context, path, &info), "read", path, err));
    if (info.type != CZ_PATH_FILE)
        return cz_fail(err, CZ_ERR_IO, "cannot read %s: it is %s; give the path of a regular file",
                       path, info.type == CZ_PATH_FOLDER ? "a folder" : "a pipe or a device");
    CZ_TRY(open_file(fs, path, NULL, out, err));
    (*out)->nbytes = info.nbytes;
    return CZ_OK;
}

cz_status cz_file_create(const cz_fs *fs, const char *path, cz_file **out, cz_error *err)
{
    *out = NULL;
    return open_file(fs, path, path, out, err);
}

cz_status cz_file_replace(const cz_fs *fs, const char *path, cz_file **out, cz_error *err)
{
    *out = NULL;
    cz_path_info info;
    if (fs->stat(fs->context, path, &info) == 0 && info.type != CZ_PATH_FILE)
        return cz_fail(err, CZ_ERR_IO,
                       "cannot write %s: it exists and is not a regular file; choose another name",
                       path);
    char *draft_path = NULL;
    const int folder_length = (int)(cz_base_name(path) - path);
    CZ_TRY(
        cz_format(&draft_path, err, "%.*s.draft-%016" PRIx64, folder_length, path, cz_unique_id()));
    const cz_status status = open_file(fs, path, draft_path, out, err);
    free(draft_path);
    return status;
}

cz_status cz_file_create_unnamed(const cz_fs *fs, const char *dir, cz_file **out, cz_error *err)
{
    *out = NULL;
    char *path = NULL;
    CZ_TRY(cz_format(&path, err, "%s/.scratch-%016" PRIx64, dir, cz_unique_id()));
    const cz_status status = cz_file_create(fs, path, out, err);
    free(path);
    /* Where an open file cannot be removed, it stays a draft and goes when it is closed. */
    if (status == CZ_OK && fs->remove(fs->context, (*out)->draft_path) == 0) {
        free((*out)->draft_path);
        (*out)->draft_path = NULL;
    }
    return status;
}

static bool is_temporary_name(const char *name)
{
    if (!cz_starts_with(name, ".draft-") && !cz_starts_with(name, ".scratch-"))
        return false;
    const char *id = strchr(name, '-') + 1;
    return strlen(id) == 16 && strspn(id, "0123456789abcdef") == 16;
}

void cz_remove_drafts(const cz_fs *fs, const char *dir)
{
    cz_names names = {0};
    cz_list_folder(fs, dir, &names, NULL);
    for (size_t i = 0; i < names.count; i++) {
        char *path = NULL;
        if (is_temporary_name(names.names[i]) && cz_join(dir, names.names[i], &path, NULL) == CZ_OK)
            cz_remove_tree(fs, path, NULL);
        free(path);
    }
    cz_names_clear(&names);
}

cz_status cz_file_park_draft(cz_file *file, cz_error *err)
{
    /* NFS may report a failed write only now. */
    const int code = file->handle < 0 ? 0 : file->fs->close(file->fs->context, file->handle);
    file->handle = -1;
    return cz_errno_status(code, "write", file->path, err);
}

static cz_status wake_draft(cz_file *file, cz_error *err)
{
    if (file->handle >= 0)
        return CZ_OK;
    assert(file->draft_path);
    int handle = -1;
    const int code = file->fs->open(file->fs->context, file->draft_path, CZ_OPEN_WRITE, &handle);
    CZ_TRY(cz_errno_status(code, "write", file->path, err));
    file->handle = handle;
    return CZ_OK;
}

cz_status cz_file_sync(cz_file *file, cz_error *err)
{
    const cz_fs *fs = file->fs;
    CZ_TRY(wake_draft(file, err));
    return cz_errno_status(fs->sync(fs->context, file->handle), "write", file->path, err);
}

cz_status cz_file_commit(cz_file *file, bool sync, cz_error *err)
{
    const cz_fs *fs = file->fs;
    if (sync)
        CZ_TRY(cz_file_sync(file, err));
    CZ_TRY(cz_file_park_draft(file, err));

    assert(file->draft_path);
    const bool moves = strcmp(file->draft_path, file->path) != 0;
    if (moves)
        CZ_TRY(cz_rename(fs, file->draft_path, file->path, err));
    free(file->draft_path);
    file->draft_path = NULL;
    return moves && sync ? cz_sync_parent(fs, file->path, err) : CZ_OK;
}

void cz_file_close(cz_file *file)
{
    if (!file)
        return;
    if (file->handle >= 0)
        file->fs->close(file->fs->context, file->handle);
    if (file->draft_path)
        file->fs->remove(file->fs->context, file->draft_path);
    free(file->draft_path);
    free(file->path);
    free(file);
}

void cz_file_park(cz_file *file)
{
    if (file->handle >= 0)
        file->fs->close(file->fs->context, file->handle);
    file->handle = -1;
}

static cz_status reopen(cz_file *file, cz_error *err)
{
    cz_file *again = NULL;
    CZ_TRY(cz_file_open(file->fs, file->path, &again, err));
    const bool same = again->nbytes == file->nbytes;
    if (same) {
        file->handle = again->handle;
        again->handle = -1;
    }
    cz_file_close(again);
    if (!same)
        return cz_fail(err, CZ_ERR_IO, "%s changed while it was read; wait until it is written",
                       file->path);
    return CZ_OK;
}

const char *cz_file_path(const cz_file *file)
{
    return file->path;
}

int cz_file_handle(const cz_file *file)
{
    return file->handle;
}

size_t cz_file_nbytes(const cz_file *file)
{
    return file->nbytes;
}

bool cz_file_allows_threads(const cz_file *file)
{
    return file->handle >= 0 && !file->fs->is_serial;
}

cz_status cz_file_read(cz_file *file, size_t offset, void *dst, size_t nbytes, cz_error *err)
{
    const cz_fs *fs = file->fs;
    if (file->handle < 0)
        CZ_TRY(file->draft_path ? wake_draft(file, err) : reopen(file, err));
    for (size_t done = 0, moved = 0; done < nbytes; done += moved) {
        const int code = fs->read(fs->context, file->handle, offset + done, (char *)dst + done,
                                  cz_min(nbytes - done, fs->max_io_nbytes), &moved);
        CZ_TRY(cz_errno_status(code, "read", file->path, err));
        if (moved == 0)
            return cz_fail(err, CZ_ERR_FORMAT,
                           "%s is cut short: it should have at least %zu bytes; copy or download "
                           "it again",
                           file->path, offset + nbytes);
    }
    return CZ_OK;
}

cz_status cz_file_write(cz_file *file, size_t offset, const void *src, size_t nbytes, cz_error *err)
{
    const cz_fs *fs = file->fs;
    CZ_TRY(wake_draft(file, err));
    for (size_t done = 0, moved = 0; done < nbytes; done += moved) {
        const int code =
            fs->write(fs->context, file->handle, offset + done, (const char *)src + done,
                      cz_min(nbytes - done, fs->max_io_nbytes), &moved);
        CZ_TRY(cz_errno_status(code == 0 && moved == 0 ? ENOSPC : code, "write", file->path, err));
        file->nbytes = cz_max(file->nbytes, offset + done + moved);
    }
    return CZ_OK;
}

cz_status cz_file_reserve(cz_file *file, size_t nbytes, cz_error *err)
{
    if (nbytes <= file->nbytes)
        return CZ_OK;
    CZ_TRY(wake_draft(file, err));
    const int code = file->fs->reserve(file->fs->context, file->handle, nbytes);
    CZ_TRY(cz_errno_status(code, "write", file->path, err));
    file->nbytes = nbytes;
    return CZ_OK;
}

void cz_file_start_sync(cz_file *file, size_t offset, size_t nbytes)
{
    if (file->handle >= 0)
        file->fs->start_sync(file->fs->context, file->handle, offset, nbytes);
}

cz_status cz_read_bytes(const cz_fs *fs, const char *path, size_t max_nbytes, cz_string *out,
                        cz_error *err)
{
    *out = (cz_string){0};
    cz_file *file = NULL;
    char *data = NULL;
    cz_status status;

    CZ_TRY(cz_file_open(fs, path, &file, err));
    const size_t nbytes = file->nbytes;
    if (nbytes > max_nbytes)
        CZ_TRY_CLEANUP(cz_fail(err, CZ_ERR_FORMAT,
                               "%s has %s, and the limit for such a file is %s; check that it is "
                               "the right file",
                               path, cz_bytes_text((double)nbytes).text,
                               cz_bytes_text((double)max_nbytes).text));
    CZ_TRY_CLEANUP(CZ_NEW(data, nbytes + 1, err));
    CZ_TRY_CLEANUP(cz_file_read(file, 0, data, nbytes, err));
    *out = (cz_string){data, nbytes, nbytes + 1};
    data = NULL;

cleanup:
    free(data);
    cz_file_close(file);
    return status;
}

cz_status cz_read_text(const cz_fs *fs, const char *path, size_t max_nbytes, cz_string *out,
                       cz_error *err)
{
    CZ_TRY(cz_read_bytes(fs, path, max_nbytes, out, err));
    const cz_status status = cz_decode_text(out, path, err);
    if (status != CZ_OK) {
        free(out->data);
        *out = (cz_string){0};
    }
    return status;
}

cz_status cz_write_bytes(const cz_fs *fs, const char *path, const void *src, size_t nbytes,
                         cz_error *err)
{
    cz_file *file = NULL;
    cz_status status;

    CZ_TRY(cz_file_replace(fs, path, &file, err));
    CZ_TRY_CLEANUP(cz_file_write(file, 0, src, nbytes, err));
    status = cz_file_commit(file, true, err);

cleanup:
    cz_file_close(file);
    return status;
}
