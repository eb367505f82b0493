/* cz_engine_create() on other seams than the system's. */
#ifndef CZ_ZERO_ENGINE_CREATE_H
#define CZ_ZERO_ENGINE_CREATE_H

#include "zero/engine/engine.h"

cz_status cz_engine_create_on(const cz_seams *seams, const cz_engine_options *options,
                              cz_engine **out, cz_error *err);

#endif
