/* One writer to a folder at a time. The lock is the system's, on a hidden file that says who holds
 * it, so it ends with its process however that ends. */
#ifndef CZ_CORE_LOCK_H
#define CZ_CORE_LOCK_H

#include "core/error.h"
#include "core/fs.h"

#define CZ_LOCK_NAME ".czero-lock"

/* Start it zeroed. */
typedef struct cz_lock {
    const cz_fs *fs;
    char *path; /* NULL unless there is something to release. */
    int handle;
    bool is_unsupported; /* The file system has no locks, so nobody is kept out. */
} cz_lock;

/* Locks the folder `dir`, and makes it if it is missing. A holder may be about to end, so it gets
 * a few seconds before this fails and names it. If this process is the holder, this succeeds with
 * nothing to release. */
cz_status cz_lock_folder(const cz_fs *fs, const char *dir, cz_lock *lock, cz_error *err);

/* One attempt at a lock of the same kind on the file `path`, whose folder must exist. `*is_busy`
 * says whether another holds it. */
cz_status cz_lock_try(const cz_fs *fs, const char *path, cz_lock *lock, bool *is_busy,
                      cz_error *err);

void cz_lock_release(cz_lock *lock);

#endif
