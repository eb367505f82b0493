/* Gradients on their way from a GPU to an accumulated gradient on the host.
 *
 * A step's first gradients of a unit land there directly, if they have its type. Others come
 * through the staging slots, and a task adds them. After the download that is likely to be a unit's
 * last in the step, that task also sums their squares, while the backward pass goes on. */
#ifndef CZ_ZERO_OFFLOAD_DOWNLOAD_H
#define CZ_ZERO_OFFLOAD_DOWNLOAD_H

#include <czero/engine.h>

#include "core/device/device.h"

/* Gradients on the GPU, of one flat parameter's shard. */
typedef struct cz_download {
    size_t flat;
    const void *src;
    cz_dtype dtype;
    bool add;
    bool owns_buffer; /* `src` is a gradient buffer of the pool, or else the receive buffer. */
} cz_download;

typedef struct cz_downloads {
    cz_buffer receive_buffer;        /* With several ranks: gets the reduce-scatter's result. */
    struct cz_unit_downloads *units; /* NULL if nothing is offloaded. */
    struct cz_unit_downloads *held;  /* The unit whose source has not been released, or NULL. */
} cz_downloads;

cz_status cz_downloads_open(cz_engine *engine, cz_error *err);
void cz_downloads_close(cz_engine *engine);

/* Starts a download, once `producer` has finished what is queued on it now. The last one's source
 * must have been released. */
cz_status cz_download_start(cz_engine *engine, const cz_download *download, cz_stream *producer,
                            cz_error *err);

/* Frees the last download's source for other use. It waits only if a task has to read it. */
cz_status cz_download_release(cz_engine *engine, cz_error *err);

/* Waits until all gradients have been accumulated. */
cz_status cz_downloads_finish(cz_engine *engine, cz_error *err);

/* To be called when an accumulated gradient changes otherwise, since its norm is then stale. */
void cz_downloads_note_change(cz_engine *engine, size_t flat);

/* Sums the squares of the used gradients on the host that have no such sum yet, and waits. */
cz_status cz_downloads_sum_squares(cz_engine *engine, cz_error *err);

void cz_downloads_end_step(cz_engine *engine);

#endif
