/* Moves exact values between the engine and host memory, a chunk at a time: master weights,
 * moments, and frozen weights at the precision that they were loaded in. */
#ifndef CZ_ZERO_ENGINE_MASTER_IO_H
#define CZ_ZERO_ENGINE_MASTER_IO_H

#include <czero/engine.h>

#include "core/files.h"
#include "zero/engine/state_io.h"

typedef struct cz_master_io {
    /* This rank's shards of the frozen tensors in fp32, if the weights' type would round them. */
    cz_file *spill;
    char *spill_dir;
    float *chunks[2];          /* [CZ_CHUNK_NUMEL] each, for the training thread. */
    cz_state_scratch *scratch; /* Likewise. */
} cz_master_io;

/* `spill_dir` may be NULL, as in cz_engine_options. Clear it also after a failure. */
cz_status cz_master_io_init(cz_master_io *io, const char *spill_dir, cz_error *err);
void cz_master_io_clear(cz_master_io *io);

/* The type that holds a flat parameter's values exactly. */
cz_dtype cz_exact_dtype(const cz_engine *engine, bool frozen);

/* Reads at most a chunk of one tensor, within this rank's shard, into host memory in the exact
 * type. It overwrites `chunks[1]`. */
cz_status cz_read_exact(cz_engine *engine, size_t flat, cz_role role, cz_range range, void *dst,
                        cz_error *err);

/* The same for a frozen flat parameter, on any thread, while the engine has a snapshot. It
 * overwrites `scratch`, which is as large as `dst`. */
cz_status cz_read_frozen_aside(const cz_engine *engine, size_t flat, cz_range range, void *dst,
                               void *scratch, cz_error *err);

/* The reverse, of as much as `staging` holds: puts the values wherever this rank keeps them, or
 * their rounding. They may be in one of those places already. */
cz_status cz_store_values(cz_engine *engine, size_t index, cz_role role, cz_range range,
                          const void *exact, const cz_state_staging *staging, cz_error *err);

/* The same from `chunks[0]`, through `scratch`. */
cz_status cz_store_exact(cz_engine *engine, size_t index, cz_role role, cz_range range,
                         cz_error *err);

/* Stores what differs in a tensor's whole `weights`, on the device. It overwrites both chunks. */
cz_status cz_take_over_weights(cz_engine *engine, size_t tensor, const void *weights,
                               cz_error *err);

/* The part of a tensor that this rank must be given. An all-gather brings
 * the rest. */
cz_range cz_stored_range(const cz_engine *engine, size_t tensor);

#endif
