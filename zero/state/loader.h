/* Moves tensors from a table into an engine, on all threads. What lies in RAM is read in place, and
 * the rest passes through a few MiB of staging, which is pinned for a GPU. */
#ifndef CZ_ZERO_STATE_LOADER_H
#define CZ_ZERO_STATE_LOADER_H

#include "zero/engine/state_io.h"

typedef struct cz_loader {
    cz_engine *engine;
    bool is_new; /* The engine's state is all zeros, and each tensor's weights are loaded first. */
    size_t chunk_numel;
    cz_buffer memory;
    float *values; /* A chunk, in `memory` like `staging`. */
    cz_state_staging staging;
} cz_loader;

/* Close it also after a failure. */
cz_status cz_loader_open(cz_engine *engine, bool is_new, cz_loader *out, cz_error *err);
void cz_loader_close(cz_loader *loader);

/* Fills this rank's part of a tensor, in the entry's role. No queued work may use it. */
cz_status cz_load_entry(const cz_loader *loader, size_t tensor, cz_table *table,
                        const cz_entry *entry, cz_error *err);

#endif
