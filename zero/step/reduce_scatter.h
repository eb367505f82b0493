/* ZeRO's reduce-scatter: sums gradients over the ranks, and leaves each rank its shard of the sum.
 * The calls are collective over the data-parallel group, and queue their work on the stream `comm`.
 * core/comm/collectives.h has the operation itself, for the CPU and for NCCL. */
#ifndef CZ_ZERO_STEP_REDUCE_SCATTER_H
#define CZ_ZERO_STEP_REDUCE_SCATTER_H

#include <czero/engine.h>

/* Stages 2 and 3, and offload, once a micro-batch: adds a unit's gradients to each rank's shard of
 * the accumulated gradient. A rank where it is `wanted` contributes its gradient buffer, which then
 * returns to the pool. The other ranks contribute zeros. */
cz_status cz_reduce_scatter_unit(cz_engine *engine, size_t unit, bool wanted, cz_error *err);

/* Stages 0 and 1, once a step: reduces, in place, a flat parameter's gradients that each rank has
 * accumulated by itself. In stage 0 an all-gather follows, which makes it an all-reduce. */
cz_status cz_reduce_scatter_accumulated(cz_engine *engine, size_t flat, cz_error *err);

#endif
