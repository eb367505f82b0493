/* A scenario on the CPU, from its config file, or a checkpoint, to a checkpoint. */
#ifndef CZ_TESTS_ZERO_ENGINE_WHOLE_RUN_H
#define CZ_TESTS_ZERO_ENGINE_WHOLE_RUN_H

#include "tests/zero/engine/player.h"

/* A rank_body whose context is a play. */
cz_status play_scenario(cz_comm *comm, void *context, cz_error *err);

#endif
