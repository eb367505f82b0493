/* Sends one rank the master weights or moments that it asks for, from the ranks that own them. */
#ifndef CZ_ZERO_STEP_REMOTE_READ_H
#define CZ_ZERO_STEP_REMOTE_READ_H

#include "zero/step/negotiate.h"

/* Collective. `dst` is used only on the rank `reader`. */
cz_status cz_serve_read(cz_engine *engine, const cz_request *request, size_t reader, void *dst,
                        cz_error *err);

#endif
