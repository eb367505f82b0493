/* Carries out the requests that the ranks have exchanged. */
#ifndef CZ_ZERO_STEP_SERVE_H
#define CZ_ZERO_STEP_SERVE_H

#include <czero/engine.h>

#include "zero/step/request.h"

/* The ranks that negotiate, as they are numbered in the whole world. */
cz_range cz_negotiating_ranks(const cz_engine *engine);

/* Whether they all ask for the same, and expect the same next. */
bool cz_is_unanimous(const cz_engine *engine);

/* Serves each distinct request, in rank order. `dst` is for this rank's read. With `must_ask_again`
 * this rank's all-gather or reduce-scatter was put off: see cz_engine_note_collectives(). */
cz_status cz_serve_requests(cz_engine *engine, void *dst, bool *must_ask_again, cz_error *err);

/* Takes part in an all-gather or reduce-scatter, which this rank may not have `wanted`. */
cz_status cz_serve_collective(cz_engine *engine, const cz_request *request, bool wanted,
                              cz_error *err);

#endif
