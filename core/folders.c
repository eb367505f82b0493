#include "core/folders.h"

#include <errno.h>
#include <limits.h>
#include <linux/magic.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "core/memory.h"
#include "core/text.h"

cz_status cz_join(const char *dir, const char *name, char **out, cz_error *err)
{
    const bool needs_slash = dir[0] != '\0' && !cz_ends_with(dir, "/");
    return cz_format(out, err, "%s%s%s", dir, needs_slash ? "/" : "", name);
}

cz_path cz_path_in(const char *dir, const char *name)
{
    cz_path path;
    if (snprintf(path.text, sizeof path.text, "%s/%s", dir, name) >= PATH_MAX)
        path.text[0] = '\0';
    return path;
}

cz_status cz_parent_folder(const char *path, char **out, cz_error *err)
{
    size_t end = strlen(path);
    while (end > 1 && path[end - 1] == '/')
        end--;
    size_t start = end;
    while (start > 0 && path[start - 1] != '/')
        start--;
    if (end - start <= 2 && strspn(path + start, ".") == end - start)
        return cz_format(out, err, "%.*s/..", (int)end, path);
    return start == 0 ? cz_format(out, err, ".")
                      : cz_format(out, err, "%.*s", (int)(start > 1 ? start - 1 : 1), path);
}

const char *cz_base_name(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

bool cz_is_plain_name(const char *name)
{
    const size_t length = strlen(name);
    if (length == 0 || length > NAME_MAX || strcmp(name, ".") == 0 || strcmp(name, "..") == 0)
        return false;
    for (size_t i = 0; i < length; i++) {
        if (name[i] == '/' || name[i] == '\\' || (unsigned char)name[i] < ' ')
            return false;
    }
    return true;
}

static bool has_type(const cz_fs *fs, const char *path, cz_path_type type)
{
    cz_path_info info;
    return fs->stat(fs->context, path, &info) == 0 && info.type == type;
}

bool cz_lies_in(const char *path, const char *dir)
{
    char real_path[PATH_MAX];
    char real_dir[PATH_MAX];
    if (!realpath(path, real_path) || !realpath(dir, real_dir) ||
        !cz_starts_with(real_path, real_dir))
        return false;
    return real_path[strlen(real_dir)] == '/' || strcmp(real_dir, "/") == 0;
}

bool cz_lies_in_ram(const char *path)
{
    struct statfs info;
    return statfs(path, &info) == 0 && (info.f_type == TMPFS_MAGIC || info.f_type == RAMFS_MAGIC);
}

bool cz_is_same_file(const char *a, const char *b)
{
    struct stat left;
    struct stat right;
    return stat(a, &left) == 0 && stat(b, &right) == 0 && left.st_dev == right.st_dev &&
           left.st_ino == right.st_ino;
}

bool cz_is_file(const cz_fs *fs, const char *path)
{
    return has_type(fs, path, CZ_PATH_FILE);
}

bool cz_holds_file(const cz_fs *fs, const char *dir, const char *name)
{
    char path[PATH_MAX];
    return snprintf(path, sizeof path, "%s/%s", dir, name) < PATH_MAX && cz_is_file(fs, path);
}

bool cz_is_folder(const cz_fs *fs, const char *path)
{
    return has_type(fs, path, CZ_PATH_FOLDER);
}

cz_status cz_path_exists(const cz_fs *fs, const char *path, bool *exists, cz_error *err)
{
    cz_path_info info;
    const int code = fs->stat(fs->context, path, &info);
    *exists = code == 0;
    return cz_errno_status(code == ENOENT || code == ENOTDIR ? 0 : code, "read", path, err);
}

cz_status cz_name_exists(const cz_fs *fs, const char *dir, const char *name, bool *exists,
                         cz_error *err)
{
    char *path = NULL;
    CZ_TRY(cz_join(dir, name, &path, err));
    const cz_status status = cz_path_exists(fs, path, exists, err);
    free(path);
    return status;
}

static cz_status make_folder(const cz_fs *fs, const char *path, cz_error *err)
{
    const int code = fs->make_folder(fs->context, path);
    if (code == 0)
        return cz_sync_parent(fs, path, err);
    cz_path_info info;
    const int stat_code = fs->stat(fs->context, path, &info);
    if (stat_code == 0 && info.type == CZ_PATH_FOLDER)
        return CZ_OK;
    const bool is_unknown = code == EEXIST && stat_code != 0 && stat_code != ENOENT;
    return cz_errno_status(is_unknown ? stat_code : code, "create the folder", path, err);
}

cz_status cz_make_folders(const cz_fs *fs, const char *path, cz_error *err)
{
    if (path[0] == '\0')
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "a folder's path is empty; give one, such as \".\" for the current folder");
    char *prefix = NULL;
    CZ_TRY(cz_format(&prefix, err, "%s", path));
    cz_status status = CZ_OK;
    const size_t length = strlen(path);
    for (size_t end = 1; end <= length && status == CZ_OK; end++) {
        if (path[end - 1] == '/' || (end < length && path[end] != '/'))
            continue;
        prefix[end] = '\0';
        status = make_folder(fs, prefix, err);
        prefix[end] = path[end];
    }
    free(prefix);
    return status;
}

cz_status cz_rename(const cz_fs *fs, const char *from, const char *to, cz_error *err)
{
    return cz_errno_status(fs->rename(fs->context, from, to), "write", to, err);
}

cz_status cz_sync_folder(const cz_fs *fs, const char *path, cz_error *err)
{
    int handle = -1;
    int code = fs->open(fs->context, path, CZ_OPEN_READ, &handle);
    if (code == 0) {
        code = fs->sync(fs->context, handle);
        fs->close(fs->context, handle);
    }
    return cz_errno_status(code, "sync the folder", path, err);
}

cz_status cz_sync_parent(const cz_fs *fs, const char *path, cz_error *err)
{
    char *parent = NULL;
    CZ_TRY(cz_parent_folder(path, &parent, err));
    const cz_status status = cz_sync_folder(fs, parent, err);
    free(parent);
    return status;
}

cz_status cz_names_add(cz_names *names, const char *name, cz_error *err)
{
    CZ_TRY(CZ_RESERVE(names->names, names->capacity, names->count + 1, err));
    CZ_TRY(cz_format(&names->names[names->count], err, "%s", name));
    names->count++;
    return CZ_OK;
}

void cz_names_clear(cz_names *names)
{
    for (size_t i = 0; i < names->count; i++)
        free(names->names[i]);
    free(names->names);
    *names = (cz_names){0};
}

static int collect_name(void *names, const char *name)
{
    return cz_names_add(names, name, NULL) == CZ_OK ? 0 : ENOMEM;
}

static int compare_names(const void *a, const void *b)
{
    return strcmp(*(char *const *)a, *(char *const *)b);
}

cz_status cz_list_folder(const cz_fs *fs, const char *path, cz_names *out, cz_error *err)
{
    CZ_TRY(cz_errno_status(fs->list(fs->context, path, collect_name, out), "list", path, err));
    if (out->count > 1)
        qsort(out->names, out->count, sizeof *out->names, compare_names);
    return CZ_OK;
}

cz_status cz_remove_tree(const cz_fs *fs, const char *path, cz_error *err)
{
    /* Only a real folder with something in it refuses this way, so links are never entered. */
    const int code = fs->remove(fs->context, path);
    if (code != ENOTEMPTY && code != EEXIST)
        return cz_errno_status(code == ENOENT ? 0 : code, "remove", path, err);

    cz_names children = {0};
    cz_status status = cz_list_folder(fs, path, &children, err);
    for (size_t i = 0; i < children.count && status == CZ_OK; i++) {
        char *child = NULL;
        status = cz_join(path, children.names[i], &child, err);
        if (status == CZ_OK)
            status = cz_remove_tree(fs, child, err);
        free(child);
    }
    cz_names_clear(&children);
    CZ_TRY(status);
    return cz_errno_status(fs->remove(fs->context, path), "remove", path, err);
}
