#include "zero/step/step.h"

#include <math.h>

#include "core/memory.h"
#include "zero/engine/engine.h"
#include "zero/state/saving.h"
#include "zero/step/accumulation.h"
#include "zero/step/clip_grad_norm.h"
#include "zero/step/failure.h"
#include "zero/step/hyperparams.h"
#include "zero/step/negotiate.h"
#include "zero/step/overflow.h"
#include "zero/step/tied_grads.h"
#include "zero/step/unused.h"
#include "zero/step/update.h"

cz_status cz_step_state_init(cz_engine *engine, cz_error *err)
{
    const size_t n_tensors = engine->params->n_tensors;
    cz_step_state *state = &engine->step;
    state->loss_scale = cz_loss_scale_start(&engine->settings.loss_scale);
    CZ_TRY(CZ_NEW(state->used, n_tensors, err));
    CZ_TRY(CZ_NEW(state->updated, n_tensors, err));
    CZ_TRY(CZ_NEW(state->is_unreduced, engine->plan.n_flats, err));
    CZ_TRY(cz_segment_list_init(&state->list, n_tensors, err));
    return CZ_NEW(state->sums_of_squares, n_tensors, err);
}

void cz_step_state_clear(cz_step_state *state)
{
    free(state->sums_of_squares);
    cz_segment_list_clear(&state->list);
    free(state->is_unreduced);
    free(state->updated);
    free(state->used);
}

static cz_status apply_gradients(cz_engine *engine, cz_step_result *result, cz_error *err)
{
    bool skips = false;
    CZ_TRY(cz_finish_accumulation(engine, err));
    CZ_TRY(cz_all_reduce_tied_grads(engine, err));
    CZ_TRY(cz_grad_norm(engine, &result->grad_norm, err));
    CZ_TRY(cz_check_overflow(engine, result->grad_norm, &skips, err));

    result->outcome = skips ? CZ_STEP_OVERFLOW : CZ_STEP_APPLIED;
    if (!skips) {
        result->clip_factor = cz_clip_factor(result->grad_norm, engine->settings.max_grad_norm);
        CZ_TRY(cz_update_weights(engine, result->clip_factor, err));
    }
    if (isfinite(result->grad_norm))
        cz_report_unused(engine);
    cz_adapt_loss_scale(engine, skips);
    return CZ_OK;
}

static cz_status step(cz_engine *engine, cz_step_result *result, cz_error *err)
{
    bool any_used = false;
    CZ_TRY(cz_end_accumulation(engine, CZ_BARRIER_STEP, err));
    for (size_t group = 0; group < engine->params->n_groups; group++)
        engine->hyperparams.current[group] = cz_hyperparams_of(engine, group);
    CZ_TRY(cz_check_used(engine, &any_used, err));
    result->outcome = CZ_STEP_EMPTY;
    result->clip_factor = 1;
    engine->step.notice[0] = '\0';
    result->learning_rate = engine->hyperparams.current[0].learning_rate;
    if (any_used)
        CZ_TRY(apply_gradients(engine, result, err));
    engine->step.n_steps++;
    engine->step.n_skipped += result->outcome != CZ_STEP_APPLIED;
    result->notice = engine->step.notice[0] ? engine->step.notice : NULL;
    cz_reset_accumulation(engine);
    return CZ_OK;
}

cz_status cz_engine_step(cz_engine *engine, cz_step_result *result, cz_error *err)
{
    cz_step_result own = CZ_STEP_RESULT_INIT;
    CZ_TRY(cz_check_running(engine, err));
    CZ_TRY(cz_settle(engine, step(engine, &own, &engine->failure.error), err));
    CZ_TRY(cz_advance_save(engine, false, err));
    if (result)
        cz_sized_write(result, &own);
    return own.outcome == CZ_STEP_OVERFLOW ? cz_check_hopeless_overflow(engine, err) : CZ_OK;
}
