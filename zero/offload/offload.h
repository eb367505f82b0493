/* Offload: the optimizer for what does not lie on the device. Its arithmetic runs as tasks on a
 * thread of its own, so the caller's thread goes on launching kernels.
 *
 *     offload.c   that thread and its staging memory
 *     download.c  gradients, from a GPU to where AdamW reads them, and their norm
 *     sweep.c     the update, window by window, and the new weights' way up
 *     swap_in.c   weights on the disk, on their way to an all-gather */
#ifndef CZ_ZERO_OFFLOAD_OFFLOAD_H
#define CZ_ZERO_OFFLOAD_OFFLOAD_H

#include <czero/engine.h>
#include <unistd.h>

#include "core/task_queue.h"
#include "zero/offload/download.h"
#include "zero/offload/sweep.h"
#include "zero/step/segments.h"

/* Pinned memory for a window, or for a piece of a gradient. The slots take turns. */
typedef struct cz_staging_slot {
    char *memory;
    cz_event *copied; /* The last copy between it and the GPU. */
} cz_staging_slot;

typedef struct cz_offload {
    cz_task_queue *queue; /* NULL if nothing is offloaded. */
    pid_t process;
    cz_buffer staging;
    cz_downloads downloads;
    cz_sweep sweep;
    char *swap;        /* In `staging`: see swap_in.h. */
    cz_event *swapped; /* The last all-gather from there. */

    /* The tasks' own. */
    const cz_device *device; /* The engine's device, as their thread may use it. */
    cz_staging_slot slots[CZ_N_STAGING_SLOTS];
    cz_segment_list list;
} cz_offload;

/* Whether this is a forked child. It lacks offload's thread and shares the parent's disks, so it
 * must leave the engine alone. */
static inline bool cz_offload_is_foreign(const cz_offload *offload)
{
    return offload->queue && offload->process != getpid();
}

/* Both do nothing where the plan has no offload. Close it also after a failure. */
cz_status cz_offload_open(cz_engine *engine, cz_error *err);
void cz_offload_close(cz_engine *engine);

#endif
