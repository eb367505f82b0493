/* Runs a scenario on the engine, and checks all that it shows against the reference. */
#ifndef CZ_TESTS_ZERO_ENGINE_PLAYER_H
#define CZ_TESTS_ZERO_ENGINE_PLAYER_H

#include "tests/zero/engine/reference.h"

/* For a watch on the engine's offload. */
#define PLAYER_NAP_NANOSECONDS 50000

typedef struct play {
    const scenario *scenario;
    const reference *reference;
    layout layout;
    const char *resume_dir; /* NULL: start from the scenario's weights. */
    size_t last_step;       /* Stop, and save, once this many steps are done. */
    const char *save_dir;
} play;

/* Takes the steps that are left, on any device, and checks the engine's table. The pass is then
 * still open. A mismatch stops the engine. */
cz_status play_steps(const play *p, cz_engine *engine, cz_error *err);

/* Checks the weights, ties and kinds in a table, once `step` steps are done; after the last step,
 * the moments too. Tensors that have never trained must have their first bits. */
cz_status check_table(const play *p, size_t step, cz_table *table, cz_error *err);

#endif
