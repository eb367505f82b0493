/* How ranks that make different calls stay in step.
 *
 * Whenever a rank needs the others, it starts a negotiation: all ranks exchange one request each,
 * and all then serve every distinct request, in rank order. A rank that has ended its pass waits at
 * a barrier, where it keeps negotiating until every rank has arrived. A rank that failed says so in
 * a negotiation, which stops them all. So whatever may fail on one rank alone must be followed by a
 * negotiation before any other collective.
 *
 * A request also says which collectives the rank expects to ask for next (trace.h). If all ranks
 * say the same, they have promised each other those, and replay them without negotiating. A rank
 * that then takes another way, or fails, keeps its promise all the same: it serves the promised
 * collectives before its next negotiation. So a forward or backward pass that repeats negotiates
 * once, and a wrong prediction only wastes the rest of one pass's collectives.
 *
 * An all-gather or a reduce-scatter is served by one data-parallel group. During a pipeline's pass
 * each group negotiates by itself, and the other groups learn of a failure when the pass ends. */
#ifndef CZ_ZERO_STEP_NEGOTIATE_H
#define CZ_ZERO_STEP_NEGOTIATE_H

#include <czero/engine.h>
#include <stdatomic.h>

#include "zero/step/request.h"
#include "zero/step/trace.h"

/* The collective calls, of which all ranks must be in the same one. */
typedef enum cz_barrier_id {
    CZ_BARRIER_END_PASS,
    CZ_BARRIER_STEP,
    CZ_BARRIER_SAVE,
    CZ_BARRIER_POLL_SAVE,
    CZ_BARRIER_FREEZE,
    CZ_BARRIER_LOAD,
    CZ_BARRIER_PIPELINE,
    CZ_BARRIER_DISCARD,
    CZ_BARRIER_OPEN_SUM,
} cz_barrier_id;

typedef struct cz_negotiation {
    cz_comm *group; /* Who takes part: `dp_group` during a pipeline's pass, and else `comm`. */
    cz_request *requests; /* By rank. */
    cz_phase phase;
    cz_tracer tracer;
    cz_collective_id *promised;
    size_t n_promised;
    size_t n_replayed; /* Of those. */
    _Atomic uint64_t n_rounds;
    uint64_t n_other_collectives;
    uint64_t n_other_at_barrier;
} cz_negotiation;

cz_status cz_negotiation_init(cz_engine *engine, cz_error *err);
void cz_negotiation_clear(cz_negotiation *negotiation);

/* These report into `engine->failure.error`. */

/* Serves the ranks' requests until this one has had its turn. `dst` is for a read. */
cz_status cz_negotiate(cz_engine *engine, const cz_request *request, void *dst);
/* Serves what is left of the promised collectives, and ends the trace. */
cz_status cz_keep_promise(cz_engine *engine);
/* Serves the other ranks until all have reached the barrier. */
cz_status cz_barrier(cz_engine *engine, cz_barrier_id barrier);
/* The same, and in the same exchange tells whether all ranks have this digest. */
cz_status cz_barrier_compare(cz_engine *engine, cz_barrier_id barrier, uint64_t digest,
                             bool *are_same);
/* The same, and replaces `value` with its sum over the ranks, in their order. */
cz_status cz_barrier_sum(cz_engine *engine, cz_barrier_id barrier, double *value);
/* Collective, even if stopped: after a pipeline's pass, all ranks negotiate together again. It
 * stops all of them if any has failed. */
cz_status cz_rejoin_world(cz_engine *engine);

/* Fails during a pipeline's pass, when only one data-parallel group negotiates. */
cz_status cz_check_world_group(const cz_engine *engine, cz_error *err);

/* Ends a public call: tells the other ranks of a failure that they do not know of, and copies the
 * error to `err`. */
cz_status cz_settle(cz_engine *engine, cz_status status, cz_error *err);

#endif
