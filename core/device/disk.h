/* A disk as a device. Its memory is room in one unnamed file, which goes away with the process,
 * and its addresses must never be read or written through.
 *
 * Of `device`, these work: `alloc`, whose room is claimed on the disk, holds zeros and is aligned
 * and padded to CZ_DISK_ALIGNMENT_NBYTES; `free`; and `zero`, `copy` and `read_aside`, which take
 * any alignment and are done on return. Any thread may copy. Failures are CZ_ERR_IO. */
#ifndef CZ_CORE_DEVICE_DISK_H
#define CZ_CORE_DEVICE_DISK_H

#include "core/device/device.h"

#define CZ_DISK_ALIGNMENT_NBYTES ((size_t)4096)
#define CZ_DISK_N_TAGS 8
#define CZ_DISK_HOST_NBYTES ((size_t)4 << 20) /* The RAM that it takes, for unaligned copies. */

/* A copy between the host and the disk. Both addresses and the size are aligned. */
typedef struct cz_transfer {
    void *dst;
    const void *src;
    size_t nbytes;
    cz_copy_kind kind;
} cz_transfer;

typedef struct cz_disk {
    cz_device device;
    const char *warning; /* NULL, or why it is slower than it could be, or saves no RAM. */

    /* These two are for one thread, and take the device's context. Transfers run in any order and
     * beside the caller. `finish` waits for all that were started with the tag, also if it fails.
     */
    cz_status (*start)(void *context, const cz_transfer *transfer, size_t tag, cz_error *err);
    cz_status (*finish)(void *context, size_t tag, cz_error *err);

    void (*close)(void *context); /* Waits for the transfers. All memory must have been freed. */
} cz_disk;

/* Creates `dir` if it is missing. */
cz_status cz_disk_open(const char *dir, const cz_disk **out, cz_error *err);

#endif
