/* Transfers that run beside the caller, through io_uring. Where the system forbids that, they are
 * done at once. One thread at a time may use it, and may end with transfers under way. */
#ifndef CZ_CORE_DEVICE_DISK_QUEUE_H
#define CZ_CORE_DEVICE_DISK_QUEUE_H

#include "core/device/disk_file.h"

typedef struct cz_disk_queue cz_disk_queue;

typedef struct cz_disk_request {
    size_t offset;
    void *dst;       /* Of a read, */
    const void *src; /* or of a write. */
    size_t nbytes;
    size_t tag;
} cz_disk_request;

/* `file` must outlive the queue. */
cz_status cz_disk_queue_create(cz_disk_file *file, cz_disk_queue **out, cz_error *err);
void cz_disk_queue_destroy(cz_disk_queue *queue); /* Waits for the transfers. Accepts NULL. */

/* The errno value with which io_uring was refused, or 0. */
int cz_disk_queue_refusal(const cz_disk_queue *queue);

/* A failure shows when the request's tag is finished. */
void cz_disk_queue_start(cz_disk_queue *queue, const cz_disk_request *request);
cz_status cz_disk_queue_finish(cz_disk_queue *queue, size_t tag, cz_error *err);

#endif
