#include "zero/step/failure.h"

#include "zero/engine/engine.h"

cz_status cz_check_running(const cz_engine *engine, cz_error *err)
{
    if (cz_offload_is_foreign(&engine->offload))
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "an engine with offload does not work in a forked process; use it in the "
                       "one that made it");
    if (!engine->failure.stopped)
        return CZ_OK;
    if (err)
        *err = engine->failure.error;
    return engine->failure.error.status;
}

cz_status cz_stop_on_failure(cz_engine *engine, cz_status status)
{
    engine->failure.stopped |= status != CZ_OK;
    cz_comm_break_on(engine->comm, status);
    return status;
}

cz_status cz_stop_together(cz_engine *engine, cz_status status)
{
    return cz_stop_on_failure(engine, cz_comm_agree(engine->comm, status, &engine->failure.error));
}

cz_status cz_stop_as_bystander(cz_engine *engine)
{
    engine->failure.stopped = engine->failure.is_bystander = true;
    return cz_fail(&engine->failure.error, CZ_ERR_ARGUMENT, "another rank has failed");
}
