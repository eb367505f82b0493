#include "core/lock.h"

#include <errno.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "core/files.h"
#include "core/folders.h"
#include "core/numbers.h"
#include "core/system.h"

/* Ranks outlive a killed mpirun by a second, and a large process takes long to free its memory. */
#define LIVE_HOLDER_SECONDS 3
#define REMOTE_HOLDER_SECONDS 15
#define DYING_HOLDER_SECONDS 60
#define RETRY_NANOSECONDS 20000000
#define RECORD_NBYTES 128

/* The lock's file holds "ID PID HOST" and a newline. */
typedef struct holder {
    uint64_t id; /* 0 if unknown. */
    long pid;
    cz_host_name host;
} holder;

/* Two containers may have the same host name and pid. A forked child is another process. */
static uint64_t process_id(void)
{
    static _Atomic uint64_t drawn;
    uint64_t none = 0;
    atomic_compare_exchange_strong(&drawn, &none, cz_unique_id());
    return cz_mix(drawn, (uint64_t)getpid()) | 1;
}

static int write_holder(const cz_fs *fs, int handle)
{
    char record[RECORD_NBYTES];
    const size_t nbytes = (size_t)snprintf(record, sizeof record, "%" PRIx64 " %ld %s\n",
                                           process_id(), (long)getpid(), cz_this_host().text);
    for (size_t done = 0, moved = 0; done < nbytes; done += moved) {
        const int code = fs->write(fs->context, handle, done, record + done,
                                   cz_min(nbytes - done, fs->max_io_nbytes), &moved);
        if (code != 0 || moved == 0)
            return code != 0 ? code : ENOSPC;
    }
    /* Other hosts cannot read the record while it is only in this host's cache. */
    fs->start_sync(fs->context, handle, 0, nbytes);
    return 0;
}

static int read_holder(const cz_fs *fs, int handle, holder *out)
{
    char record[RECORD_NBYTES] = "";
    for (size_t done = 0, moved = 1; moved > 0 && done < sizeof record - 1; done += moved) {
        const int code = fs->read(fs->context, handle, done, record + done,
                                  cz_min(sizeof record - 1 - done, fs->max_io_nbytes), &moved);
        if (code != 0)
            return code;
    }
    char *rest = record;
    const uint64_t id = strtoull(rest, &rest, 16);
    const long pid = strtol(rest, &rest, 10);
    if (rest[0] == ' ' && strchr(rest, '\n')) {
        *out = (holder){.id = id, .pid = pid};
        snprintf(out->host.text, sizeof out->host.text, "%.*s", (int)strcspn(rest + 1, "\n"),
                 rest + 1);
    }
    return 0;
}

/* One attempt. EWOULDBLOCK and ESTALE call for another. */
static int try_lock(const cz_fs *fs, const char *path, int *handle, holder *other)
{
    int code = fs->open(fs->context, path, CZ_OPEN_CREATE, handle);
    const bool is_new = code == 0;
    if (code == EEXIST)
        code = fs->open(fs->context, path, CZ_OPEN_WRITE, handle);
    if (code != 0)
        return code == ENOENT ? ESTALE : code;

    code = fs->lock(fs->context, *handle, path);
    const bool is_ours = code == 0;
    if (is_ours)
        code = write_holder(fs, *handle);
    if (code == 0)
        return 0;
    if (code == EWOULDBLOCK) {
        const int read_code = read_holder(fs, *handle, other);
        code = read_code != 0 ? read_code : code;
    } else if (is_ours || (is_new && code != ESTALE)) {
        fs->remove(fs->context, path);
    }
    fs->close(fs->context, *handle);
    return code;
}

static double patience_seconds(const holder *other)
{
    if (other->id == 0 || strcmp(other->host.text, cz_this_host().text) != 0)
        return REMOTE_HOLDER_SECONDS;
    /* A process loses this link before it frees its memory, and its locks after. */
    char link[48];
    char first;
    snprintf(link, sizeof link, "/proc/%ld/exe", other->pid);
    const bool is_dying = readlink(link, &first, 1) < 0 && errno == ENOENT;
    return is_dying ? DYING_HOLDER_SECONDS : LIVE_HOLDER_SECONDS;
}

static cz_status refuse(const char *dir, const holder *other, cz_error *err)
{
    char who[RECORD_NBYTES] = "";
    if (other->id != 0)
        snprintf(who, sizeof who, ", process %ld on %s,", other->pid, other->host.text);
    return cz_fail(err, CZ_ERR_IO,
                   "another run%s is writing to %s; wait for it, end it, or choose another folder",
                   who, dir);
}

cz_status cz_lock_folder(const cz_fs *fs, const char *dir, cz_lock *lock, cz_error *err)
{
    const double start = cz_seconds();
    char *path = NULL;
    cz_status status;

    *lock = (cz_lock){.fs = fs};
    CZ_TRY(cz_join(dir, CZ_LOCK_NAME, &path, err));
    for (;;) {
        /* In each round, since a holder that fails may take its empty folder along. */
        CZ_TRY_CLEANUP(cz_make_folders(fs, dir, err));
        holder other = {0};
        const int code = try_lock(fs, path, &lock->handle, &other);
        if (code == 0) {
            lock->path = path;
            return CZ_OK;
        }
        lock->is_unsupported = code == ENOLCK;
        if (lock->is_unsupported || other.id == process_id())
            break;
        const bool may_pass = code == EWOULDBLOCK || code == ESTALE;
        if (!may_pass || cz_seconds() - start > patience_seconds(&other)) {
            status = code == EWOULDBLOCK ? refuse(dir, &other, err)
                                         : cz_errno_status(code, "write", path, err);
            break;
        }
        nanosleep(&(struct timespec){.tv_nsec = RETRY_NANOSECONDS}, NULL);
    }

cleanup:
    free(path);
    return status;
}

cz_status cz_lock_try(const cz_fs *fs, const char *path, cz_lock *lock, bool *is_busy,
                      cz_error *err)
{
    *lock = (cz_lock){.fs = fs};
    CZ_TRY(cz_format(&lock->path, err, "%s", path));
    const int code = try_lock(fs, path, &lock->handle, &(holder){0});
    *is_busy = code == EWOULDBLOCK || code == ESTALE;
    if (code == 0)
        return CZ_OK;
    free(lock->path);
    *lock = (cz_lock){.fs = fs, .is_unsupported = code == ENOLCK};
    return *is_busy || lock->is_unsupported ? CZ_OK : cz_errno_status(code, "write", path, err);
}

void cz_lock_release(cz_lock *lock)
{
    if (lock->path) {
        /* In this order: whoever locks the file next then finds that it has lost its name. */
        lock->fs->remove(lock->fs->context, lock->path);
        lock->fs->close(lock->fs->context, lock->handle);
    }
    free(lock->path);
    *lock = (cz_lock){0};
}
