#include "core/device/disk_file.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/device/disk.h"
#include "core/files.h"
#include "core/folders.h"
#include "core/memory.h"
#include "core/numbers.h"
#include "core/quantities.h"

#define BLOCK_NBYTES CZ_DISK_ALIGNMENT_NBYTES
#define BOUNCE_NBYTES (CZ_DISK_HOST_NBYTES / 2)

/* Aligned memory through which unaligned copies pass. */
typedef struct bounce_buffer {
    pthread_mutex_t lock;
    char *data;
} bounce_buffer;

struct cz_disk_file {
    char *dir;
    int handle;
    bool is_direct;
    bool keeps_released_data; /* The file system has failed to punch a hole. */
    size_t claimed_nbytes;
    bounce_buffer reads;
    bounce_buffer writes; /* Its lock also keeps apart two writers of parts of one block. */
};

static cz_status fail(const cz_disk_file *file, const char *action, const char *cause,
                      cz_error *err)
{
    return cz_fail(err, CZ_ERR_IO,
                   "cannot %s the offload file in %s: %s; check that disk, or set nvme_path to a "
                   "folder on another",
                   action, file->dir, cause);
}

static int errno_of(long result)
{
    return result < 0 ? errno : 0;
}

static cz_status open_unnamed(cz_disk_file *file, cz_error *err)
{
    CZ_TRY(cz_make_folders(cz_system_fs(), file->dir, err));
    file->handle = open(file->dir, O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600);
    if (file->handle >= 0)
        return CZ_OK;
    if (errno != EOPNOTSUPP && errno != EISDIR && errno != EINVAL)
        return cz_errno_status(errno, "create a file in", file->dir, err);

    /* Without O_TMPFILE, the file has a name for a moment, while it is empty. */
    cz_file *unlinked = NULL;
    CZ_TRY(cz_file_create_unnamed(cz_system_fs(), file->dir, &unlinked, err));
    file->handle = fcntl(cz_file_handle(unlinked), F_DUPFD_CLOEXEC, 0);
    const int code = errno_of(file->handle);
    cz_file_close(unlinked);
    return cz_errno_status(code, "create a file in", file->dir, err);
}

static bool bypass_page_cache(int handle)
{
#ifdef STATX_DIOALIGN
    struct statx info;
    if (statx(handle, "", AT_EMPTY_PATH, STATX_DIOALIGN, &info) == 0 &&
        (info.stx_mask & STATX_DIOALIGN) &&
        cz_max(info.stx_dio_mem_align, info.stx_dio_offset_align) > BLOCK_NBYTES)
        return false;
#endif
    return fcntl(handle, F_SETFL, O_DIRECT) == 0;
}

cz_status cz_disk_file_create(const char *dir, cz_disk_file **out, cz_error *err)
{
    cz_disk_file *file = NULL;
    void *pages = NULL;
    cz_status status;

    *out = NULL;
    CZ_TRY(CZ_NEW(file, 1, err));
    *file = (cz_disk_file){
        .handle = -1,
        .reads.lock = PTHREAD_MUTEX_INITIALIZER,
        .writes.lock = PTHREAD_MUTEX_INITIALIZER,
    };
    CZ_TRY_CLEANUP(cz_format(&file->dir, err, "%s", dir));
    CZ_TRY_CLEANUP(cz_pages_alloc(2 * BOUNCE_NBYTES, &pages, err));
    file->reads.data = pages;
    file->writes.data = file->reads.data + BOUNCE_NBYTES;

    status = open_unnamed(file, err);
    cz_error_prefix(status, err, "nvme_path");
    CZ_TRY_CLEANUP(status);
    file->is_direct = bypass_page_cache(file->handle);
    *out = file;
    return CZ_OK;

cleanup:
    cz_disk_file_close(file);
    return status;
}

void cz_disk_file_close(cz_disk_file *file)
{
    if (!file)
        return;
    if (file->handle >= 0)
        close(file->handle);
    cz_pages_free(file->reads.data, 2 * BOUNCE_NBYTES);
    free(file->dir);
    free(file);
}

int cz_disk_file_handle(const cz_disk_file *file)
{
    return file->handle;
}

bool cz_disk_file_is_direct(const cz_disk_file *file)
{
    return file->is_direct;
}

/* ---- Reading and writing ---- */

/* The kernel cuts one large call into requests that the disk serves side by side. */
static cz_status read_all(const cz_disk_file *file, size_t offset, char *dst, size_t nbytes,
                          cz_error *err)
{
    for (size_t done = 0; done < nbytes;) {
        const ssize_t moved =
            pread(file->handle, dst + done, nbytes - done, (off_t)(offset + done));
        if (moved > 0)
            done += (size_t)moved;
        else if (moved == 0)
            return fail(file, "read", "it has been cut short", err);
        else if (errno != EINTR && errno != EAGAIN)
            return fail(file, "read", strerror(errno), err);
    }
    return CZ_OK;
}

static cz_status write_all(const cz_disk_file *file, size_t offset, const char *src, size_t nbytes,
                           cz_error *err)
{
    for (size_t done = 0; done < nbytes;) {
        const ssize_t moved =
            pwrite(file->handle, src + done, nbytes - done, (off_t)(offset + done));
        if (moved > 0)
            done += (size_t)moved;
        else if (moved == 0)
            return fail(file, "write", strerror(ENOSPC), err);
        else if (errno != EINTR && errno != EAGAIN)
            return fail(file, "write", strerror(errno), err);
    }
    return CZ_OK;
}

/* How much of the start of a copy needs no bounce buffer. */
static size_t plain_nbytes(size_t offset, const void *host, size_t nbytes)
{
    const bool is_aligned = offset % BLOCK_NBYTES == 0 && (uintptr_t)host % BLOCK_NBYTES == 0;
    return is_aligned ? nbytes - nbytes % BLOCK_NBYTES : 0;
}

/* How much of the start of a copy fits into one. */
static size_t bounced_nbytes(size_t offset, size_t nbytes)
{
    return cz_min(nbytes, BOUNCE_NBYTES - offset % BLOCK_NBYTES);
}

static cz_status read_bounced(cz_disk_file *file, size_t offset, char *dst, size_t nbytes,
                              cz_error *err)
{
    const size_t lead = offset % BLOCK_NBYTES;
    pthread_mutex_lock(&file->reads.lock);
    const cz_status status = read_all(file, offset - lead, file->reads.data,
                                      cz_round_up(lead + nbytes, BLOCK_NBYTES), err);
    if (status == CZ_OK)
        memcpy(dst, file->reads.data + lead, nbytes);
    pthread_mutex_unlock(&file->reads.lock);
    return status;
}

/* Writes whole blocks, so it first reads those at the ends that it changes only in part. */
static cz_status write_bounced(cz_disk_file *file, size_t offset, const char *src, size_t nbytes,
                               cz_error *err)
{
    const size_t lead = offset % BLOCK_NBYTES;
    const size_t first = offset - lead;
    const size_t whole_nbytes = cz_round_up(lead + nbytes, BLOCK_NBYTES);
    const size_t last = whole_nbytes - BLOCK_NBYTES;
    char *blocks = file->writes.data;
    cz_status status;

    pthread_mutex_lock(&file->writes.lock);
    if (lead > 0)
        CZ_TRY_CLEANUP(read_all(file, first, blocks, BLOCK_NBYTES, err));
    if (lead + nbytes < whole_nbytes && (last > 0 || lead == 0))
        CZ_TRY_CLEANUP(read_all(file, first + last, blocks + last, BLOCK_NBYTES, err));
    if (src)
        memcpy(blocks + lead, src, nbytes);
    else
        memset(blocks + lead, 0, nbytes);
    status = write_all(file, first, blocks, whole_nbytes, err);

cleanup:
    pthread_mutex_unlock(&file->writes.lock);
    return status;
}

cz_status cz_disk_file_read(cz_disk_file *file, size_t offset, void *dst, size_t nbytes,
                            cz_error *err)
{
    size_t done = plain_nbytes(offset, dst, nbytes);
    CZ_TRY(read_all(file, offset, dst, done, err));
    while (done < nbytes) {
        const size_t part = bounced_nbytes(offset + done, nbytes - done);
        CZ_TRY(read_bounced(file, offset + done, (char *)dst + done, part, err));
        done += part;
    }
    return CZ_OK;
}

cz_status cz_disk_file_write(cz_disk_file *file, size_t offset, const void *src, size_t nbytes,
                             cz_error *err)
{
    size_t done = src ? plain_nbytes(offset, src, nbytes) : 0;
    CZ_TRY(write_all(file, offset, src, done, err));
    while (done < nbytes) {
        const size_t part = bounced_nbytes(offset + done, nbytes - done);
        const char *from = src ? (const char *)src + done : NULL;
        CZ_TRY(write_bounced(file, offset + done, from, part, err));
        done += part;
    }
    return CZ_OK;
}

/* ---- Room ---- */

static bool punch_hole(const cz_disk_file *file, size_t offset, size_t nbytes)
{
    const int mode = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE;
    return TEMP_FAILURE_RETRY(fallocate(file->handle, mode, (off_t)offset, (off_t)nbytes)) == 0;
}

static cz_status no_room(const cz_disk_file *file, size_t nbytes, cz_error *err)
{
    const size_t free_nbytes = cz_system_fs()->free_nbytes(NULL, file->dir);
    const double claimed = (double)file->claimed_nbytes;
    const double room = free_nbytes == SIZE_MAX ? claimed : claimed + (double)free_nbytes;
    return cz_fail(err, CZ_ERR_IO,
                   "the disk of %s is full: offloading needs at least %s there, and %s is free for "
                   "it; free some space, or set nvme_path to a folder on a larger disk",
                   file->dir, cz_bytes_text(claimed + (double)nbytes).text,
                   cz_bytes_text(room).text);
}

/* Trying would raise SIGXFSZ, or fill the disk for a moment under the feet of other programs. */
static cz_status check_room(const cz_disk_file *file, size_t offset, size_t nbytes, cz_error *err)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && offset + nbytes > limit.rlim_cur)
        return cz_fail(err, CZ_ERR_IO,
                       "offloading needs a file of at least %s in %s (nvme_path), and files are "
                       "limited to %s; raise that limit (ulimit -f)",
                       cz_bytes_text((double)(offset + nbytes)).text, file->dir,
                       cz_bytes_text((double)limit.rlim_cur).text);
    if (nbytes > cz_system_fs()->free_nbytes(NULL, file->dir))
        return no_room(file, nbytes, err);
    return CZ_OK;
}

static cz_status take_room(cz_disk_file *file, size_t offset, size_t nbytes, cz_error *err)
{
    const int code =
        errno_of(TEMP_FAILURE_RETRY(fallocate(file->handle, 0, (off_t)offset, (off_t)nbytes)));
    if (code == EOPNOTSUPP || code == ENOSYS || (code == 0 && file->keeps_released_data))
        return cz_disk_file_write(file, offset, NULL, nbytes, err);
    return code == 0 ? CZ_OK : fail(file, "grow", strerror(code), err);
}

cz_status cz_disk_file_claim(cz_disk_file *file, size_t offset, size_t nbytes, cz_error *err)
{
    CZ_TRY(check_room(file, offset, nbytes, err));
    const cz_status status = take_room(file, offset, nbytes, err);
    file->claimed_nbytes += nbytes;
    if (status == CZ_OK)
        return CZ_OK;
    cz_disk_file_release(file, offset, nbytes);
    /* Another rank may have taken the room since the check. */
    CZ_TRY(check_room(file, offset, nbytes, err));
    return status;
}

void cz_disk_file_release(cz_disk_file *file, size_t offset, size_t nbytes)
{
    file->claimed_nbytes -= nbytes;
    if (!punch_hole(file, offset, nbytes))
        file->keeps_released_data = true;
}
