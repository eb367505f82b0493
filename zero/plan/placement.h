/* The plan's second half: where each flat parameter lies, and the bytes that follow from that. */
#ifndef CZ_ZERO_PLAN_PLACEMENT_H
#define CZ_ZERO_PLAN_PLACEMENT_H

#include "zero/plan/plan.h"

/* For a plan whose flat parameters are laid out. */
void cz_place_flats(const cz_params *params, const cz_settings *settings, cz_plan *plan);

#endif
