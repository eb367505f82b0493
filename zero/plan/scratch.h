/* How gradients travel, and the device memory that collectives work in. */
#ifndef CZ_ZERO_PLAN_SCRATCH_H
#define CZ_ZERO_PLAN_SCRATCH_H

#include "zero/plan/plan.h"

/* Sets `route` and `scratch_nbytes`, once the flat parameters are laid out. */
void cz_plan_scratch(const cz_params *params, const cz_settings *settings, cz_plan *plan);

/* The type of the gradients that a rank brings to a reduction. */
static inline cz_dtype cz_terms_dtype(const cz_plan *plan)
{
    return plan->shards_gradients ? plan->weight_dtype : plan->accumulation_dtype;
}

/* How many of a tied flat parameter's gradients the pipeline stages sum at a time. */
size_t cz_tied_piece_numel(const cz_plan *plan, size_t flat);

#endif
