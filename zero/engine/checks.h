/* Checks that several of the engine's calls make. None changes the engine. */
#ifndef CZ_ZERO_ENGINE_CHECKS_H
#define CZ_ZERO_ENGINE_CHECKS_H

#include <czero/engine.h>

/* These fail unless it is declared, and this pipeline stage holds it. */
cz_status cz_check_unit(const cz_engine *engine, size_t unit, cz_error *err);
cz_status cz_check_tensor(const cz_engine *engine, size_t tensor, cz_error *err);

/* Fails if this rank has given a gradient since the last step. `action` is a verb, such
 * as "load". */
cz_status cz_check_between_steps(const cz_engine *engine, const char *action, cz_error *err);

/* Collective. Fails, naming `what`, unless all ranks have the same hash of it. */
cz_status cz_require_same(cz_engine *engine, uint64_t hash, const char *what, cz_error *err);

#endif
