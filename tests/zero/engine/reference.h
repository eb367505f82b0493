/* A scenario as one plain process runs it: AdamW in double precision, with no sharding. */
#ifndef CZ_TESTS_ZERO_ENGINE_REFERENCE_H
#define CZ_TESTS_ZERO_ENGINE_REFERENCE_H

#include "tests/zero/engine/scenario.h"

typedef struct reference {
    cz_step_result results[N_STEPS];
    size_t first_not_finite[N_STEPS];          /* A tensor, in a step that overflows. */
    double *weights[N_STEPS + 1][MAX_TENSORS]; /* Once that many steps are done. */
    double *exp_avg[MAX_TENSORS];              /* At the end. */
    double *exp_avg_sq[MAX_TENSORS];
} reference;

/* The arrays are scratch memory. */
reference run_reference(const scenario *s);

#endif
