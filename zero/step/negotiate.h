/* How ranks that make different calls stay in step.
 *
 * Whenever a rank needs the others, it starts a negotiation: all ranks exchange one request each,
 * and all then serve every distinct request, in rank order. A rank that has ended its pass waits at
 * a barrier, where it keeps negotiating until every rank has arrived. A rank that failed says so in
 * a negotiation, which stops them all. So whatever may fail on one rank alone must be followed by a
 * negotiation before any other collective.
 *
 * An all-gather or a reduce-scatter is served by one data-parallel group. During a pipeline's pass
 * each group negotiates by itself, and the other groups learn of a failure when the pass ends. */
#ifndef CZ_ZERO_STEP_NEGOTIATE_H
#define CZ_ZERO_STEP_NEGOTIATE_H

#include <czero/engine.h>

#include "zero/plan/plan.h"

typedef enum cz_request_kind {
    CZ_REQUEST_ALL_GATHER,     /* Of the unit `index`, into its `gathered` buffer. */
    CZ_REQUEST_REDUCE_SCATTER, /* Of the unit `index`, whose `gradients` have no gaps. */
    CZ_REQUEST_READ,           /* Of `range` of the flat parameter `index`. */
    CZ_REQUEST_BARRIER,        /* At the cz_barrier_id `index`. */
    CZ_REQUEST_STOP,
    CZ_REQUEST_NOTHING,
} cz_request_kind;

typedef struct cz_request {
    cz_request_kind kind;
    cz_role role;
    size_t index;
    cz_range range;
} cz_request;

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
} cz_negotiation;

cz_status cz_negotiation_init(cz_engine *engine, cz_error *err);
void cz_negotiation_clear(cz_negotiation *negotiation);

/* These three report into `engine->failure.error`. */

/* Exchanges requests once, and serves them. `dst` is for a read. */
cz_status cz_negotiate(cz_engine *engine, const cz_request *request, void *dst);
/* Serves the other ranks until all have reached the barrier. */
cz_status cz_barrier(cz_engine *engine, cz_barrier_id barrier);
/* Collective, even if stopped: after a pipeline's pass, all ranks negotiate together again. It
 * stops all of them if any has failed. */
cz_status cz_rejoin_world(cz_engine *engine);

/* Fails during a pipeline's pass, when only one data-parallel group negotiates. */
cz_status cz_check_world_group(const cz_engine *engine, cz_error *err);

/* Ends a public call: tells the other ranks of a failure that they do not know of, and copies the
 * error to `err`. */
cz_status cz_settle(cz_engine *engine, cz_status status, cz_error *err);

#endif
