/* What a rank communicates in a step, once all ranks repeat the same calls. */
#ifndef CZ_ZERO_PLAN_TRAFFIC_H
#define CZ_ZERO_PLAN_TRAFFIC_H

#include "zero/plan/plan.h"

typedef enum cz_traffic_kind {
    CZ_ALL_GATHERS,
    CZ_REDUCE_SCATTERS,
    CZ_BETWEEN_STAGES, /* Activations, their gradients, and the gradients of tied units. */
    CZ_N_TRAFFIC_KINDS,
} cz_traffic_kind;

/* On a GPU, each is one call of NCCL, or one group. */
typedef struct cz_calls {
    size_t n_calls;
    size_t sent_nbytes;
} cz_calls;

typedef struct cz_traffic {
    cz_calls kinds[CZ_N_TRAFFIC_KINDS];
    size_t n_exchanges; /* Between hosts, as cz_comm_n_exchanges() counts them. */
} cz_traffic;

/* A caller that sets the phases. Its forward pass acquires each unit once, and its backward pass
 * reduces each unit that trains. */
typedef struct cz_step_outline {
    size_t n_passes;
    size_t handover_nbytes; /* Of a pass, from one pipeline stage to another. */
    size_t n_pipeline_stages;
    size_t n_own_exchanges; /* Those that the caller makes itself. */
    const void *context;
    bool (*backward_acquires)(const void *context, size_t unit);
} cz_step_outline;

cz_traffic cz_step_traffic(const cz_params *params, const cz_plan *plan,
                           const cz_step_outline *step);

cz_calls cz_traffic_total(const cz_traffic *traffic);

#endif
