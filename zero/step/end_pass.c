#include "zero/step/end_pass.h"

#include "zero/engine/engine.h"
#include "zero/offload/sweep.h"
#include "zero/step/failure.h"
#include "zero/step/gradients.h"
#include "zero/step/negotiate.h"
#include "zero/step/weights.h"

cz_status cz_close_pass(cz_engine *engine, cz_barrier_id barrier)
{
    CZ_TRY(cz_check_world_group(engine, &engine->failure.error));
    for (size_t unit = 0; unit < engine->params->n_units; unit++) {
        if (engine->units[unit].n_acquires > 0)
            return cz_fail(&engine->failure.error, CZ_ERR_ARGUMENT,
                           "unit %zu is still acquired at the end of the pass; release it first",
                           unit);
    }
    /* These two may come between a step and the next forward pass, and touch no state. */
    if (barrier != CZ_BARRIER_PIPELINE && barrier != CZ_BARRIER_POLL_SAVE)
        CZ_TRY(cz_sweep_finish(engine, &engine->failure.error));
    CZ_TRY(cz_reduce_rest(engine, &engine->failure.error));
    CZ_TRY(cz_drop_gathered(engine, barrier, &engine->failure.error));
    return cz_keep_promise(engine);
}

cz_status cz_end_pass(cz_engine *engine, cz_barrier_id barrier)
{
    CZ_TRY(cz_close_pass(engine, barrier));
    CZ_TRY(cz_barrier(engine, barrier));
    return cz_align_gathered(engine, &engine->failure.error);
}

cz_status cz_engine_end_pass(cz_engine *engine, cz_error *err)
{
    CZ_TRY(cz_check_running(engine, err));
    return cz_settle(engine, cz_end_pass(engine, CZ_BARRIER_END_PASS), err);
}
