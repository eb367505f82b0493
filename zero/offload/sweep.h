/* The update of the offloaded flat parameters: a task for each, in the order of the forward pass,
 * which may start as soon as its first unit has arrived.
 *
 * A task goes window by window. It fetches what lies on the disk into a staging slot, runs AdamW
 * there and on what lies in RAM, and commits the slot: back to the disk, and the weights to a GPU.
 * Fetches run ahead of AdamW, also into the next unit, and commits behind it. */
#ifndef CZ_ZERO_OFFLOAD_SWEEP_H
#define CZ_ZERO_OFFLOAD_SWEEP_H

#include <czero/engine.h>

#include "core/task_queue.h"
#include "zero/engine/model_state.h"

typedef struct cz_window {
    size_t flat;
    cz_range range;
    cz_flat_state state; /* The flat parameter's, but with the slot in place of what it stages. */
} cz_window;

typedef struct cz_sweep {
    struct cz_swept_unit *units; /* NULL if nothing is offloaded. */
    size_t *forward_order;       /* The units, as they were first acquired since the last update. */
    size_t n_acquired;
    cz_ticket ticket; /* Of the whole update. */

    /* The tasks' own, while there are any. */
    size_t *flats; /* To update, in order. */
    size_t n_flats;
    size_t next_flat; /* In `flats`, and in it the next position to fetch. */
    size_t next_position;
    size_t n_fetched; /* Windows. */
    size_t n_committed;
    cz_window windows[CZ_N_STAGING_SLOTS];
} cz_sweep;

cz_status cz_sweep_open(cz_engine *engine, cz_error *err);
void cz_sweep_close(cz_engine *engine); /* Once no task runs. */

void cz_sweep_note_acquire(cz_engine *engine, size_t unit);

/* Starts to update the offloaded tensors that the step has marked as `updated`. */
cz_status cz_sweep_start(cz_engine *engine, cz_error *err);

/* Waits until the update has read a unit's gradients, and written its weights. On a GPU those are
 * there once the unit's event `arrived` is. */
cz_status cz_sweep_await_unit(cz_engine *engine, size_t unit, cz_error *err);
bool cz_sweep_has_passed(cz_engine *engine, size_t unit); /* Whether that would not wait. */

/* Waits until all state and weights are in their places. */
cz_status cz_sweep_finish(cz_engine *engine, cz_error *err);

#endif
