#include "train/data/formats/bytes.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>
#include <zlib.h>

#include "core/memory.h"
#include "core/numbers.h"

/* What zlib reads at a time. It is small so that zlib stops close to where the gzip data does. */
#define INPUT_NBYTES 1024

struct cz_bytes {
    cz_file *file;
    gzFile gzip; /* zlib passes a file that is not gzip through as it is. */
    size_t n_read;
    bool has_ended;
};

static cz_status open_gzip(cz_bytes *bytes, cz_error *err)
{
    const char *path = cz_file_path(bytes->file);
    const int descriptor = fcntl(cz_file_handle(bytes->file), F_DUPFD_CLOEXEC, 0);
    if (descriptor < 0)
        return cz_errno_status(errno, "read", path, err);
    bytes->gzip = gzdopen(descriptor, "rb");
    if (!bytes->gzip) {
        close(descriptor);
        return cz_errno_status(ENOMEM, "read", path, err);
    }
    gzbuffer(bytes->gzip, INPUT_NBYTES);
    return CZ_OK;
}

cz_status cz_bytes_open(const cz_fs *fs, const char *path, cz_bytes **out, cz_error *err)
{
    cz_bytes *bytes = NULL;
    cz_status status;

    *out = NULL;
    CZ_TRY(CZ_NEW(bytes, 1, err));
    CZ_TRY_CLEANUP(cz_file_open(fs, path, &bytes->file, err));
    CZ_TRY_CLEANUP(open_gzip(bytes, err));
    *out = bytes;
    return CZ_OK;

cleanup:
    cz_bytes_close(bytes);
    return status;
}

void cz_bytes_close(cz_bytes *bytes)
{
    if (!bytes)
        return;
    if (bytes->gzip)
        gzclose(bytes->gzip);
    cz_file_close(bytes->file);
    free(bytes);
}

static cz_status check_last_read(const cz_bytes *bytes, cz_error *err)
{
    const char *path = cz_file_path(bytes->file);
    int code;
    const char *message = gzerror(bytes->gzip, &code);
    if (code == Z_OK)
        return CZ_OK;
    if (code == Z_ERRNO || code == Z_MEM_ERROR)
        return cz_errno_status(code == Z_ERRNO ? errno : ENOMEM, "read", path, err);
    if (code == Z_BUF_ERROR)
        return cz_fail(err, CZ_ERR_FORMAT,
                       "%s ends within its gzip data, so it was cut short; copy or download it "
                       "again",
                       path);
    const char *cause = message + strcspn(message, " "); /* After "<fd:3>:". */
    return cz_fail(err, CZ_ERR_FORMAT, "%s: the gzip data is damaged:%s; copy or download it again",
                   path, cause);
}

/* gzread() stops without an error at bytes that start no gzip member, which would lose the rest of
 * a file of several members. Only zeros may follow the last one. */
static cz_status check_nothing_follows(const cz_bytes *bytes, size_t unread_offset, cz_error *err)
{
    const size_t file_nbytes = cz_file_nbytes(bytes->file);
    /* A whole file ends with a zero, or with the top byte of its last member's 32-bit size. */
    unsigned char last;
    CZ_TRY(cz_file_read(bytes->file, file_nbytes - 1, &last, 1, err));
    bool is_whole = (size_t)last << 24 <= bytes->n_read;

    static const char zeros[INPUT_NBYTES];
    for (size_t offset = unread_offset; offset < file_nbytes && is_whole; offset += INPUT_NBYTES) {
        char unread[INPUT_NBYTES];
        const size_t nbytes = cz_min(INPUT_NBYTES, file_nbytes - offset);
        CZ_TRY(cz_file_read(bytes->file, offset, unread, nbytes, err));
        is_whole = memcmp(unread, zeros, nbytes) == 0;
    }
    if (is_whole)
        return CZ_OK;
    return cz_fail(err, CZ_ERR_FORMAT,
                   "%s has other bytes after its gzip data, so it is damaged or was cut short; "
                   "copy or download it again",
                   cz_file_path(bytes->file));
}

static cz_status check_gzip_end(const cz_bytes *bytes, cz_error *err)
{
    const size_t unread_offset = (size_t)gzoffset(bytes->gzip);
    /* gzread() misses a cut if an earlier call ended just there. A fresh attempt finds it. */
    char next;
    gzclearerr(bytes->gzip);
    gzread(bytes->gzip, &next, 1);
    CZ_TRY(check_last_read(bytes, err));
    return check_nothing_follows(bytes, unread_offset, err);
}

cz_status cz_bytes_read(cz_bytes *bytes, size_t nbytes, cz_string *out, cz_error *err)
{
    CZ_TRY(CZ_RESERVE(out->data, out->capacity, out->length + nbytes + 1, err));
    const int result = gzread(bytes->gzip, out->data + out->length, (unsigned)nbytes);
    const size_t n_read = result > 0 ? (size_t)result : 0;
    out->length += n_read;
    out->data[out->length] = '\0';
    CZ_TRY(check_last_read(bytes, err));
    bytes->n_read += n_read;
    bytes->has_ended = n_read < nbytes;
    return bytes->has_ended && cz_bytes_are_inflated(bytes) ? check_gzip_end(bytes, err) : CZ_OK;
}

bool cz_bytes_are_inflated(const cz_bytes *bytes)
{
    return !gzdirect(bytes->gzip);
}

double cz_bytes_fraction_read(const cz_bytes *bytes)
{
    const size_t nbytes = cz_file_nbytes(bytes->file);
    const size_t offset = (size_t)gzoffset(bytes->gzip);
    return bytes->has_ended || offset >= nbytes ? 1 : (double)offset / (double)nbytes;
}
