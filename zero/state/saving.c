#include "zero/state/saving.h"

#include "zero/engine/engine.h"
#include "zero/step/failure.h"

cz_status cz_advance_save(cz_engine *engine, bool wait, cz_error *err)
{
    const cz_save_ops *ops = engine->saving.in_flight;
    if (!ops || ops->advance(engine, wait, &engine->failure.error) == CZ_OK)
        return CZ_OK;
    ops->abandon(engine);
    engine->saving.result.state = CZ_SAVE_NONE;
    engine->failure.stopped = true;
    return cz_check_running(engine, err);
}
