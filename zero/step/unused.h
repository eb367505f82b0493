/* Trainable tensors that got no gradient on any rank, which a step leaves untouched. */
#ifndef CZ_ZERO_STEP_UNUSED_H
#define CZ_ZERO_STEP_UNUSED_H

#include <czero/engine.h>

/* Once the ranks agree on `engine->step.used`. Fails if some tensor is unused and the config
 * forbids that. */
cz_status cz_check_used(const cz_engine *engine, bool *any_used, cz_error *err);

/* After an update: the step's notice names the tensors that have never been used, once each. */
void cz_report_unused(cz_engine *engine);

#endif
