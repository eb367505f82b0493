/* NCCL connects to a peer, and allocates an algorithm's buffers, in the first call that needs them,
 * and it chooses the algorithm by the size. So calls of all sizes must have been made before anyone
 * counts on a GPU's free memory. */
#ifndef CZ_ZERO_ENGINE_WARM_UP_H
#define CZ_ZERO_ENGINE_WARM_UP_H

#include <czero/gpu.h>

#include "zero/plan/plan.h"

/* Collective. Makes the plan's kinds of call, from small sizes up to that of its largest. It does
 * nothing without a GPU, or where so much memory is not free. */
cz_status cz_warm_up_collectives(const cz_gpu *gpu, cz_comm *comm, const cz_plan *plan,
                                 cz_error *err);

#endif
