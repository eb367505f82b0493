/* The device seam: the memory in which weights, gradients and activations live. Code above it
 * never reads or writes that memory itself; it copies through this table or calls a kernel.
 *
 * Work is queued on a stream, and runs in order there. Events order it between streams. On the CPU
 * all work is done at once, and streams and events are NULL.
 *
 * Lack of memory is CZ_ERR_MEMORY, and harms nothing. After CZ_ERR_DEVICE the device is lost: no
 * call waits for it any more, and only releasing things is left. */
#ifndef CZ_CORE_DEVICE_DEVICE_H
#define CZ_CORE_DEVICE_DEVICE_H

#include "core/error.h"

typedef struct cz_stream cz_stream;
typedef struct cz_event cz_event;

typedef enum cz_copy_kind {
    CZ_HOST_TO_DEVICE,
    CZ_DEVICE_TO_HOST,
    CZ_DEVICE_TO_DEVICE,
} cz_copy_kind;

typedef struct cz_device {
    const char *name;
    void *context;
    cz_stream *stream; /* The compute stream, on which the tables of kernels and ops work. */
    /* A host device whose memory is pinned, so that copies overlap other work. Its `alloc` fails
     * with CZ_ERR_MEMORY where pinning is refused. NULL on the CPU. */
    const struct cz_device *pinned;

    /* Uninitialized, and aligned to at least 64 bytes. Freeing waits for all queued work. */
    cz_status (*alloc)(void *context, size_t nbytes, void **out, cz_error *err);
    void (*free)(void *context, void *memory, size_t nbytes);

    /* A source in host memory that is not pinned may be reused on return. All other host memory is
     * the device's until the stream has got past the copy. */
    cz_status (*copy)(void *context, void *dst, const void *src, size_t nbytes, cz_copy_kind kind,
                      cz_stream *stream, cz_error *err);
    /* A second thread may call this: it copies to the host on a stream that is that
     * thread's alone, and waits. A failure is CZ_ERR_IO, and does not mark the device as lost. */
    cz_status (*read_aside)(void *context, void *dst, const void *src, size_t nbytes,
                            cz_stream *stream, cz_error *err);
    cz_status (*zero)(void *context, void *dst, size_t nbytes, cz_stream *stream, cz_error *err);
    /* Sets `*flag`, in device memory, unless cz_is_finite() holds. It never clears it. */
    cz_status (*flag_non_finite)(void *context, const void *src, cz_dtype dtype, size_t numel,
                                 bool *flag, cz_stream *stream, cz_error *err);

    /* Destroying accepts NULL. A stream's work is finished first. */
    cz_status (*create_stream)(void *context, cz_stream **out, cz_error *err);
    void (*destroy_stream)(void *context, cz_stream *stream);
    cz_status (*create_event)(void *context, cz_event **out, cz_error *err);
    void (*destroy_event)(void *context, cz_event *event);

    /* An event stands for all that its stream held when it was last recorded, or for nothing. */
    cz_status (*record)(void *context, cz_event *event, cz_stream *stream, cz_error *err);
    /* What is queued on the stream from now on waits for that. */
    cz_status (*wait)(void *context, cz_stream *stream, cz_event *event, cz_error *err);
    /* The host waits. */
    cz_status (*finish_event)(void *context, cz_event *event, cz_error *err);
    cz_status (*finish_stream)(void *context, cz_stream *stream, cz_error *err);
    /* Whether the stream has finished all its work. The host does not wait. */
    cz_status (*query_stream)(void *context, cz_stream *stream, bool *is_idle, cz_error *err);

    /* A second thread calls this for a table of its own, with its own `stream`. Memory and events
     * work with both tables. It is lost when this one is. Any thread may close it. */
    cz_status (*open_aside)(void *context, const struct cz_device **out, cz_error *err);
    void (*close_aside)(const struct cz_device *aside);
} cz_device;

const cz_device *cz_cpu_device(void);

/* Copies on the compute stream, and waits until that is done. */
cz_status cz_copy_now(const cz_device *device, void *dst, const void *src, size_t nbytes,
                      cz_copy_kind kind, cz_error *err);

/* Device memory that knows its owner and size. Start it zeroed. */
typedef struct cz_buffer {
    const cz_device *device;
    void *data;
    size_t nbytes;
} cz_buffer;

/* Its `data` is not NULL, even for no bytes. */
cz_status cz_buffer_alloc(const cz_device *device, size_t nbytes, cz_buffer *out, cz_error *err);
void cz_buffer_free(cz_buffer *buffer); /* Leaves it zeroed, and accepts it so. */

#endif
