/* What a plan costs a rank, besides the totals that it holds itself. */
#ifndef CZ_ZERO_PLAN_MEMORY_ESTIMATE_H
#define CZ_ZERO_PLAN_MEMORY_ESTIMATE_H

#include "zero/plan/plan.h"

typedef enum cz_purpose {
    CZ_FOR_WEIGHTS,
    CZ_FOR_GRADIENTS,
    CZ_FOR_STATE,
    CZ_FOR_BUFFERS,
    CZ_FOR_ACTIVATIONS, /* cz_plan_holdings() leaves these three at 0. */
    CZ_FOR_SNAPSHOT,
    CZ_FOR_PROCESS,
    CZ_N_PURPOSES,
} cz_purpose;

/* Bytes by place and purpose. Without a GPU all are on the host. */
typedef struct cz_holdings {
    size_t gpu[CZ_N_PURPOSES];
    size_t host[CZ_N_PURPOSES];
    size_t disk[CZ_N_PURPOSES];
} cz_holdings;

size_t cz_holdings_total(const size_t *parts);
size_t cz_holdings_for(const cz_holdings *held, cz_purpose purpose); /* In all places. */

cz_holdings cz_plan_holdings(const cz_plan *plan);
/* The same while the frozen set changes, when the working memory is released. */
cz_holdings cz_moving_holdings(const cz_plan *plan);
/* One unit's weights, gradients and state. */
cz_holdings cz_unit_holdings(const cz_plan *plan, size_t unit);

/* Offload's host memory for what is on its way, with room to align it for a disk. */
size_t cz_offload_staging_nbytes(const cz_plan *plan);

/* The values in all ranks' shard files of one kind. With `spills`, frozen ones are
 * in fp32. */
size_t cz_checkpoint_nbytes(const cz_plan *plan, bool frozen, bool spills);

#endif
