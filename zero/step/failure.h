/* How an engine stops. Once it has, every call returns the same error.
 *
 * Every public call that may stop the engine has this form, with cz_settle() from negotiate.h:
 *
 *     CZ_TRY(cz_check_running(engine, err));
 *     return cz_settle(engine, do_it(engine, &engine->failure.error), err); */
#ifndef CZ_ZERO_STEP_FAILURE_H
#define CZ_ZERO_STEP_FAILURE_H

#include <czero/engine.h>

typedef struct cz_failure {
    bool stopped;
    /* Another rank failed, and gives the reason when the pipeline's pass ends. */
    bool is_bystander;
    cz_error error; /* Why it stopped. Calls that may stop the engine report into this. */
} cz_failure;

/* Returns the error that stopped the engine, if one has. */
cz_status cz_check_running(const cz_engine *engine, cz_error *err);

/* Stops this rank alone unless `status` is CZ_OK, and returns `status`. It is for failures that all
 * ranks have met, or that the others cannot be told of. */
cz_status cz_stop_on_failure(cz_engine *engine, cz_status status);

/* Collective. Stops all ranks if any has failed. */
cz_status cz_stop_together(cz_engine *engine, cz_status status);

/* Stops this rank because of another, which gives the reason in cz_rejoin_world(). */
cz_status cz_stop_as_bystander(cz_engine *engine);

#endif
