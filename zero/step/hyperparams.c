#include "zero/step/hyperparams.h"

#include <math.h>

#include "core/memory.h"
#include "zero/engine/engine.h"

cz_status cz_hyperparams_init(cz_engine *engine, cz_error *err)
{
    CZ_TRY(CZ_NEW(engine->hyperparams.overrides, engine->params->n_groups, err));
    return CZ_NEW(engine->hyperparams.current, engine->params->n_groups, err);
}

void cz_hyperparams_clear(cz_hyperparams *hyperparams)
{
    free(hyperparams->current);
    free(hyperparams->overrides);
}

cz_update_numbers cz_hyperparams_of(const cz_engine *engine, size_t group)
{
    if (engine->hyperparams.overrides[group].size > 0)
        return engine->hyperparams.overrides[group];
    cz_update_numbers hyperparams =
        cz_settings_hyperparams(&engine->settings, group, engine->step.n_updates);
    hyperparams.learning_rate *= engine->params->groups[group].rate_factor;
    hyperparams.weight_decay *= engine->params->groups[group].decay_factor;
    return hyperparams;
}

bool cz_can_update_together(const cz_update_numbers *a, const cz_update_numbers *b)
{
    return a->beta1 == b->beta1 && a->beta2 == b->beta2 && a->eps == b->eps;
}

uint64_t cz_hyperparams_hash(const cz_engine *engine)
{
    return cz_hash_bytes(0, engine->hyperparams.overrides,
                         engine->params->n_groups * sizeof *engine->hyperparams.overrides);
}

static cz_status check_group(const cz_engine *engine, size_t group, cz_error *err)
{
    if (group < engine->params->n_groups)
        return CZ_OK;
    return cz_fail(err, CZ_ERR_ARGUMENT, "there is no group %zu; the declared ones are 0 to %zu",
                   group, engine->params->n_groups - 1);
}

cz_status cz_engine_get_numbers(const cz_engine *engine, size_t group, cz_update_numbers *out,
                                cz_error *err)
{
    CZ_TRY(check_group(engine, group, err));
    const cz_update_numbers hyperparams = cz_hyperparams_of(engine, group);
    cz_sized_write(out, &hyperparams);
    return CZ_OK;
}

void cz_engine_move_schedule(cz_engine *engine, int64_t n_steps)
{
    const int64_t position = (int64_t)engine->step.n_updates + n_steps;
    engine->step.n_updates = position > 0 ? (uint64_t)position : 0;
}

static bool is_within(double value, double limit)
{
    return value >= 0 && value < limit;
}

cz_status cz_engine_set_numbers(cz_engine *engine, size_t group,
                                const cz_update_numbers *hyperparams, cz_error *err)
{
    CZ_TRY(check_group(engine, group, err));
    if (!hyperparams) {
        engine->hyperparams.overrides[group] = (cz_update_numbers){0};
        return CZ_OK;
    }
    cz_update_numbers own = cz_hyperparams_of(engine, group);
    CZ_TRY(cz_sized_read(&own, hyperparams, "cz_update_numbers", err));
    if (!is_within(own.learning_rate, INFINITY) || !is_within(own.weight_decay, INFINITY) ||
        !is_within(own.beta1, 1) || !is_within(own.beta2, 1) || !(own.eps > 0 && isfinite(own.eps)))
        return cz_fail(
            err, CZ_ERR_ARGUMENT,
            "group %zu would have the rate %g, the decay %g, the betas %g and %g, and eps "
            "%g; make the first two finite and not negative, the betas from 0 to below 1, "
            "and eps above 0",
            group, own.learning_rate, own.weight_decay, own.beta1, own.beta2, own.eps);
    engine->hyperparams.overrides[group] = own;
    return CZ_OK;
}
