/* Host memory for a copy of this rank's masters and moments, in their own format.
 * Either all ranks have it or none does. Frozen weights need no copy, since they do not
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

/* The copy of this rank's shard of a trainable flat parameter. It has only `state`. */
cz_flat_state cz_snapshot_of(const cz_engine *engine, size_t flat);

#endif
