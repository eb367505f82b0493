/* The AdamW update of this rank's shards, and the all-gather of the new weights. */
#ifndef CZ_ZERO_STEP_UPDATE_H
#define CZ_ZERO_STEP_UPDATE_H

#include <czero/engine.h>

/* Lists the used tensors in `engine->step.segments`, and returns how many there are. With `like`:
 * those that can be updated together with it, as far as this rank updates them. With NULL: all, as
 * far as this rank owns them. */
size_t cz_list_segments(cz_engine *engine, const cz_update_numbers *like);

/* Collective. The kernel unscales and clips the accumulated gradients as it reads them. */
cz_status cz_update_weights(cz_engine *engine, double clip_factor, cz_error *err);

#endif
