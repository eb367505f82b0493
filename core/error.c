#include "core/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

const char *cz_version(void)
{
    return CZ_VERSION;
}

void cz_error_set(cz_error *err, cz_status status, const char *format, ...)
{
    if (!err)
        return;
    /* The arguments may point into the old message. */
    char message[sizeof err->message];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    err->status = status;
    memcpy(err->message, message, strlen(message) + 1);
}

void cz_error_prefix(cz_status status, cz_error *err, const char *format, ...)
{
    if (status == CZ_OK || !err)
        return;
    char prefix[sizeof err->message / 2];
    va_list args;
    va_start(args, format);
    vsnprintf(prefix, sizeof prefix, format, args);
    va_end(args);
    cz_error_set(err, status, "%s: %s", prefix, err->message);
}

static const char *remedy_for(int code)
{
    switch (code) {
    case ENOENT:
    case ENOTDIR:
    case ELOOP:
    case ENAMETOOLONG:
        return "check the path";
    case EACCES:
    case EPERM:
    case EROFS:
        return "check its permissions, or choose another place";
    case ENOSPC:
    case EDQUOT:
        return "free some space, or choose another disk";
    case EFBIG:
        return "raise the limit on file size (ulimit -f), or choose another disk";
    case EMFILE:
    case ENFILE:
        return "raise the limit on open files (ulimit -n)";
    case EEXIST:
    case EISDIR:
    case ENOTEMPTY:
        return "move what is there away, or choose another name";
    default:
        return "check the disk and try again";
    }
}

cz_status cz_errno_status(int code, const char *action, const char *path, cz_error *err)
{
    if (code == 0)
        return CZ_OK;
    if (code == ENOMEM)
        return cz_fail(err, CZ_ERR_MEMORY, "cannot %s %s: out of memory; free some memory", action,
                       path);
    const cz_status status = code == ENOENT ? CZ_ERR_NOT_FOUND : CZ_ERR_IO;
    return cz_fail(err, status, "cannot %s %s: %s; %s", action, path, strerror(code),
                   remedy_for(code));
}

static size_t size_of(const void *sized)
{
    return *(const size_t *)sized;
}

static void copy_fields(void *dst, const void *src)
{
    const size_t nbytes = size_of(dst) < size_of(src) ? size_of(dst) : size_of(src);
    if (nbytes > sizeof(size_t))
        memcpy((size_t *)dst + 1, (const size_t *)src + 1, nbytes - sizeof(size_t));
}

cz_status cz_sized_read(void *dst, const void *src, const char *what, cz_error *err)
{
    if (!src || size_of(src) <= sizeof(size_t))
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "a %s is missing or has no size; start it from its CZ_..._INIT macro", what);
    if (size_of(src) > size_of(dst))
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "a %s has %zu bytes, but czero %s knows %zu; run the program with the "
                       "release it was compiled for, or a later one",
                       what, size_of(src), cz_version(), size_of(dst));
    copy_fields(dst, src);
    return CZ_OK;
}

void cz_sized_write(void *dst, const void *src)
{
    copy_fields(dst, src);
}
