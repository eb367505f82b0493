/* Paths and folders, through the file seam. */
#ifndef CZ_CORE_FOLDERS_H
#define CZ_CORE_FOLDERS_H

#include <limits.h>

#include "core/error.h"
#include "core/fs.h"

/* Leaves "dir/name" in `*out`, to be freed by the caller. */
cz_status cz_join(const char *dir, const char *name, char **out, cz_error *err);

typedef struct cz_path {
    char text[PATH_MAX];
} cz_path;

/* "dir/name". One that is too long is empty, and so names no file. */
cz_path cz_path_in(const char *dir, const char *name);

/* Leaves the folder that holds `path` in `*out`, to be freed by the caller. */
cz_status cz_parent_folder(const char *path, char **out, cz_error *err);

/* What follows the last slash. */
const char *cz_base_name(const char *path);

/* Whether `name` is one path component that cannot lead out of its folder. Check every name that
 * comes from a file or a server with this before using it in a path. */
bool cz_is_plain_name(const char *name);

/* Whether `path` is somewhere below the folder `dir` of the system, once links are followed. */
bool cz_lies_in(const char *path, const char *dir);

/* Whether two paths of the system lead to one file or folder, by whatever links. */
bool cz_is_same_file(const char *a, const char *b);

/* Whether a path of the system is on tmpfs or ramfs, where files take RAM. */
bool cz_lies_in_ram(const char *path);

bool cz_is_file(const cz_fs *fs, const char *path);
bool cz_is_folder(const cz_fs *fs, const char *path);
bool cz_holds_file(const cz_fs *fs, const char *dir, const char *name);
/* Unlike the three above, these two do not take a failing disk for a missing path. */
cz_status cz_path_exists(const cz_fs *fs, const char *path, bool *exists, cz_error *err);
cz_status cz_name_exists(const cz_fs *fs, const char *dir, const char *name, bool *exists,
                         cz_error *err);

/* Creates a folder and its missing parents, durably. One that exists is fine. */
cz_status cz_make_folders(const cz_fs *fs, const char *path, cz_error *err);
cz_status cz_rename(const cz_fs *fs, const char *from, const char *to, cz_error *err);

/* Waits until the names in a folder, or in the folder that holds `path`, are on the disk. */
cz_status cz_sync_folder(const cz_fs *fs, const char *path, cz_error *err);
cz_status cz_sync_parent(const cz_fs *fs, const char *path, cz_error *err);

/* Start it zeroed. It owns its strings. */
typedef struct cz_names {
    char **names;
    size_t count;
    size_t capacity;
} cz_names;

cz_status cz_names_add(cz_names *names, const char *name, cz_error *err);
void cz_names_clear(cz_names *names);

/* Adds the names in a folder to an empty list, sorted. Clear it also after a failure. */
cz_status cz_list_folder(const cz_fs *fs, const char *path, cz_names *out, cz_error *err);

/* Removes a file, or a folder with all in it. Links are removed, not followed. A missing path is
 * fine. */
cz_status cz_remove_tree(const cz_fs *fs, const char *path, cz_error *err);

#endif
