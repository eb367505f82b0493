/* The optimizer on the CPU, beside a GPU. Gradients come down and weights go up through a ring of a
 * few pinned chunks, so that copies overlap the CPU's work.
 *
 * A unit's gradients start on their way when it is reduced, and the CPU accumulates them when the
 * next unit is. By then that unit's backward pass is queued, so the GPU stays busy, and it holds
 * the gradients of two units. */
#ifndef CZ_ZERO_STEP_OFFLOAD_H
#define CZ_ZERO_STEP_OFFLOAD_H

#include <czero/engine.h>

#include "optim/kernels.h"
#include "zero/engine/shard_buffer.h"

/* Gradients on the GPU, of one flat parameter's shard. */
typedef struct cz_download {
    size_t flat;
    const void *src; /* NULL if there is no download. */
    cz_dtype dtype;
    bool add;
    bool owns_buffer; /* `src` is a gradient buffer, which is given back at the end. */
} cz_download;

typedef struct cz_offload {
    cz_buffer chunks[CZ_N_STAGING_SLOTS];
    cz_event *copied[CZ_N_STAGING_SLOTS]; /* The last copy into or out of each. */
    cz_buffer receive_buffer; /* With several ranks: gets the reduce-scatter's result. */
    cz_download download;
} cz_offload;

cz_status cz_offload_open(cz_engine *engine, cz_error *err);
void cz_offload_close(cz_engine *engine); /* Accepts an offload that was never opened. */

/* Starts a download, once `producer` has finished what is queued on it now. No other download may
 * be under way. */
cz_status cz_offload_start(cz_engine *engine, const cz_download *download, cz_stream *producer,
                           cz_error *err);
/* Waits for the download, if there is one, and adds it to the accumulated gradient. */
cz_status cz_offload_finish(cz_engine *engine, cz_error *err);

/* Updates the step's `segments` on the CPU, wherever their weights are. */
cz_status cz_offload_update(cz_engine *engine, const cz_adamw *adamw, size_t n_segments,
                            cz_error *err);

#endif
