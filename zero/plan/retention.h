/* Retained units. Where weights are sharded, these stay gathered from their first acquire until
 * their weights change. */
#ifndef CZ_ZERO_PLAN_RETENTION_H
#define CZ_ZERO_PLAN_RETENTION_H

#include "zero/plan/plan.h"

/* What CZ_AS_CONFIGURED stands for. */
size_t cz_configured_retained_nbytes(const cz_settings *settings, bool on_gpu);

static inline bool cz_config_limits_retention(const cz_settings *settings)
{
    return settings->max_live_numel != SIZE_MAX || settings->max_reuse_numel != SIZE_MAX;
}

/* For a plan whose flat parameters are laid out. */
void cz_choose_retained(cz_plan *plan, size_t max_nbytes);

#endif
