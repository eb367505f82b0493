#include "zero/step/unused.h"

#include <stdio.h>
#include <string.h>

#include "zero/engine/engine.h"

#define MAX_NAMES_SHOWN 3

cz_status cz_check_used(const cz_engine *engine, bool *any_used, cz_error *err)
{
    const cz_params *params = engine->params;
    const cz_tensor *unused = NULL;
    *any_used = false;
    for (size_t i = 0; i < params->n_tensors; i++) {
        *any_used |= engine->step.used[i];
        if (!unused && !engine->step.used[i] && !params->tensors[i].frozen)
            unused = &params->tensors[i];
    }
    if (*any_used && unused && !engine->settings.allow_unused)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "\"%s\" got no gradient, and zero_optimization.ignore_unused_parameters is "
                       "false; freeze the tensor, or remove that key",
                       cz_tensor_name(unused));
    return CZ_OK;
}

void cz_report_unused(cz_engine *engine)
{
    char names[MAX_NAMES_SHOWN * (CZ_NOTICE_NAME_NBYTES + 4) + 32] = "";
    size_t count = 0;
    for (size_t i = 0; i < engine->params->n_tensors; i++) {
        cz_tensor_state *state = &engine->tensors[i];
        if (engine->params->tensors[i].frozen || state->n_updates > 0 || state->named)
            continue;
        state->named = true;
        const size_t length = strlen(names);
        if (count++ < MAX_NAMES_SHOWN)
            snprintf(names + length, sizeof names - length, "%s\"%.*s\"", length > 0 ? ", " : "",
                     CZ_NOTICE_NAME_NBYTES, cz_tensor_name(&engine->params->tensors[i]));
    }
    const size_t length = strlen(names);
    if (count > MAX_NAMES_SHOWN)
        snprintf(names + length, sizeof names - length, " and %zu more", count - MAX_NAMES_SHOWN);
    if (count > 0)
        snprintf(engine->step.notice, sizeof engine->step.notice,
                 "%s got no gradient on any rank; what is never used stays as it is, and freezing "
                 "it saves its optimizer state",
                 names);
}
