/* The memory of the weights and the optimizer state. Free it also after a failure. */
#ifndef CZ_ZERO_ENGINE_ALLOCATE_H
#define CZ_ZERO_ENGINE_ALLOCATE_H

#include <czero/engine.h>

#include "core/device/disk.h"
#include "zero/engine/buffer_pool.h"
#include "zero/engine/model_state.h"

enum {
    CZ_STATE_DISK,
    CZ_WEIGHT_DISK,
    CZ_N_DISKS,
};

typedef struct cz_engine_memory {
    cz_allocator allocator; /* The caller's, unless it has no `take`. */
    cz_buffer retained;     /* The retained units, unless the allocator holds them. */
    cz_buffer_pool gather_pool;
    cz_buffer_pool gradient_pool;
    cz_buffer scratch; /* For collectives. It is free for the next work on the stream `comm`. */
    const cz_disk *disks[CZ_N_DISKS]; /* NULL where the plan has none. */
    bool pinning_refused;
} cz_engine_memory;

/* Host memory that the device copies from or to. For a GPU it is pinned, unless that is refused. */
cz_status cz_alloc_pinned(cz_engine *engine, size_t nbytes, cz_buffer *out, cz_error *err);

/* NULL unless it lies on one. */
const cz_disk *cz_disk_of(const cz_engine *engine, const cz_shard_buffer *shard);
/* Whether the CPU may read and write it. */
bool cz_is_in_ram(const cz_engine *engine, const cz_shard_buffer *shard);

/* A flat parameter's weights and state, with zeros where this rank is to fill them. */
cz_status cz_flat_alloc(cz_engine *engine, size_t index, cz_error *err);
void cz_flat_free(const cz_engine *engine, size_t index, cz_flat_state *flat);

/* Moves a trainable flat parameter, between steps, to the locations that the plan now has for it.
 * Weights that stay on the device keep their address. It overwrites the engine's `chunks[0]`. */
cz_status cz_flat_relocate(cz_engine *engine, size_t index, const cz_flat_param *before,
                           cz_flat_state *flat, cz_error *err);

/* A unit's `gathered` memory, for the stream `comm` to fill. Giving it back does nothing if the
 * unit has none. */
cz_status cz_gathered_take(cz_engine *engine, size_t unit, cz_error *err);
cz_status cz_gathered_give(cz_engine *engine, size_t unit, cz_stream *last_user, cz_error *err);

#endif
