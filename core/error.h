/* Raising and forwarding errors. A message gives the cause, with its values, then the remedy. */
#ifndef CZ_CORE_ERROR_H
#define CZ_CORE_ERROR_H

#include <czero/core.h>

/* Fills `err` and evaluates to `status`: `return cz_fail(err, CZ_ERR_IO, "...", ...);`. */
#define cz_fail(err, status, ...) (cz_error_set((err), (status), __VA_ARGS__), (cz_status)(status))

/* Returns from the calling function if `call` fails. */
#define CZ_TRY(call)                                                                               \
    do {                                                                                           \
        const cz_status try_status = (call);                                                       \
        if (try_status != CZ_OK)                                                                   \
            return try_status;                                                                     \
    } while (0)

/* Assigns the caller's `status`, and goes to its `cleanup` label if `call` fails. */
#define CZ_TRY_CLEANUP(call)                                                                       \
    do {                                                                                           \
        status = (call);                                                                           \
        if (status != CZ_OK)                                                                       \
            goto cleanup;                                                                          \
    } while (0)

/* Puts text and ": " before the message of a failure. Does nothing for CZ_OK. */
void cz_error_prefix(cz_status status, cz_error *err, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Turns an errno value into "cannot ACTION PATH: cause; remedy". CZ_OK for 0. */
cz_status cz_errno_status(int code, const char *action, const char *path, cz_error *err);

/* Copies a caller's sized struct over `dst`, which holds the defaults and its own size. `what`
 * names the struct's type in the error. */
cz_status cz_sized_read(void *dst, const void *src, const char *what, cz_error *err);

/* Copies as much of the sized struct `src` as the caller's `dst` has room for. */
void cz_sized_write(void *dst, const void *src);

#endif
