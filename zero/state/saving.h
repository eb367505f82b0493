/* What an engine keeps about its saves, and what its other parts must tell them. */
#ifndef CZ_ZERO_STATE_SAVING_H
#define CZ_ZERO_STATE_SAVING_H

#include <czero/engine.h>
#include <limits.h>

#include "core/device/device.h"

/* The functions of a save in flight. They are a table, so that an engine links without save.c. */
typedef struct cz_save_ops {
    /* Collective. Takes it as far as all ranks have got, or with `wait` to its end. It fails only
     * if the communicator breaks: the save's own outcome is kept for cz_engine_poll_save(). */
    cz_status (*advance)(cz_engine *engine, bool wait, cz_error *err);
    /* Returns once it no longer reads this rank's frozen weights. */
    void (*finish_reading)(cz_engine *engine);
    /* Ends it without the other ranks. */
    void (*abandon)(cz_engine *engine);
} cz_save_ops;

typedef struct cz_saving {
    const cz_save_ops *in_flight; /* NULL unless `save` is in flight. */
    struct cz_save *save;

    /* The last save, until cz_engine_poll_save() has told of its end. */
    cz_save_result result;
    char tag[NAME_MAX + 1];
    cz_error failure;
    bool is_failure_known; /* The caller has been given it. */

    /* See snapshot.h. */
    bool wants_snapshot;
    cz_buffer snapshot;
    cz_stream *stream; /* For reading frozen weights beside the training. */

    uint64_t sequence;       /* On rank 0: of this engine's last save, or 0. */
    char last_dir[PATH_MAX]; /* The tag whose frozen files the next one may link, or "". */
    uint64_t pinned_id;      /* The save that was resumed by its name, which is never pruned. */

    /* For the manifest: see cz_run_state. */
    uint64_t run_id;
    bool froze_trained;
} cz_saving;

/* Collective. Takes a save in flight as far as all ranks have got, or with `wait` to its end, and
 * does nothing without one. It fails only if the communicator breaks, which stops the engine. */
cz_status cz_advance_save(cz_engine *engine, bool wait, cz_error *err);

#endif
