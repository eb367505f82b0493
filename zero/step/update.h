/* The AdamW update of this rank's shards, and the all-gather of the new weights. */
#ifndef CZ_ZERO_STEP_UPDATE_H
#define CZ_ZERO_STEP_UPDATE_H

#include <czero/engine.h>

/* Collective. The kernel unscales and clips the accumulated gradients as it reads them.
 * Offload's part may go on after the return: see cz_overlaps_update(). */
cz_status cz_update_weights(cz_engine *engine, double clip_factor, cz_error *err);

#endif
