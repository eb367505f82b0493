/* What the caller tells the engine about its own work. */
#include "zero/engine/engine.h"
#include "zero/step/early_reduce.h"
#include "zero/step/failure.h"
#include "zero/step/negotiate.h"

static cz_status set_phase(cz_engine *engine, cz_phase phase, cz_error *err)
{
    if ((unsigned)phase > CZ_PHASE_OUTSIDE)
        return cz_fail(err, CZ_ERR_ARGUMENT, "there is no phase %d; give a cz_phase", (int)phase);
    CZ_TRY(cz_keep_promise(engine));
    if (cz_reduces_early(engine))
        CZ_TRY(cz_negotiate(engine, &(cz_request){.kind = CZ_REQUEST_END_EARLY}, NULL));
    engine->negotiation.phase = phase;
    return CZ_OK;
}

cz_status cz_engine_set_phase(cz_engine *engine, cz_phase phase, cz_error *err)
{
    CZ_TRY(cz_check_running(engine, err));
    return cz_settle(engine, set_phase(engine, phase, &engine->failure.error), err);
}

void cz_engine_note_collectives(cz_engine *engine, uint64_t n_launched)
{
    engine->negotiation.n_other_collectives = n_launched;
}
