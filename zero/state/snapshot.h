/* Host memory for a copy of this rank's masters and moments, laid out as the datasets of its shard
 * file. Either all ranks have it or none does. Frozen weights need no copy, since they do not
 * change. */
#ifndef CZ_ZERO_STATE_SNAPSHOT_H
#define CZ_ZERO_STATE_SNAPSHOT_H

#include "zero/engine/engine.h"

/* Collective. Allocates it and touches every page. Being refused the memory is no failure. */
cz_status cz_snapshot_alloc(cz_engine *engine, cz_error *err);

/* Collective: the same for a running engine, if it has none yet and RAM has room. */
cz_status cz_snapshot_reserve(cz_engine *engine, cz_error *err);

void cz_snapshot_free(cz_engine *engine);

/* Copies the state, and waits for all of the engine's streams. */
cz_status cz_snapshot_take(cz_engine *engine, cz_error *err);

static inline float *cz_snapshot_dataset(const cz_engine *engine, cz_role role)
{
    return (float *)engine->saving.snapshot.data + role * engine->plan.saved_numel[false];
}

#endif
