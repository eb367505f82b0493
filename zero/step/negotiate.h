/* How ranks that make different calls stay in step.
 *
 * Whenever a rank needs the others, it starts a round: all ranks exchange one request each, and
 * all then serve every distinct request, in rank order. A rank that has ended its pass keeps
 * joining rounds until everyone has. A rank that failed says so in a round, which stops them all.
 * So whatever may fail on one rank alone must be followed by a round before any other collective.
 *
 * A gather or a reduction is served by the ranks of one pipeline stage. During a pipeline's pass
 * each stage has rounds of its own, and the others learn of a failure when the pass ends. */
#ifndef CZ_ZERO_STEP_NEGOTIATE_H
#define CZ_ZERO_STEP_NEGOTIATE_H

#include "zero/engine/engine.h"

typedef enum cz_request_kind {
    CZ_REQUEST_GATHER, /* Of the unit `index`, into its `gathered` slot. */
    CZ_REQUEST_REDUCE, /* Of the unit `index`, from its `gradients`, which have no gaps. */
    CZ_REQUEST_READ,   /* Of `range` of the span `index`, as cz_read_exact() reads it. */
    CZ_REQUEST_WAIT,   /* At the cz_barrier_id `index`. */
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

/* These three report into `engine->failure`. */

/* Runs one round. `dst` is for a read. */
cz_status cz_negotiate(cz_engine *engine, const cz_request *request, void *dst);
/* Serves the others until all have come to the meeting. */
cz_status cz_barrier(cz_engine *engine, cz_barrier_id meeting);
/* Collective. Stops all ranks if any has failed. */
cz_status cz_stop_together(cz_engine *engine, cz_status status);

/* Marks the engine as stopped by a rank that will give the reason in cz_rejoin_stages(). */
cz_status cz_stand_by(cz_engine *engine);
/* Collective, even if stopped: ends a stage's own rounds, and stops all ranks if any has failed. */
cz_status cz_rejoin_stages(cz_engine *engine);
/* Fails during a stage's own rounds. */
cz_status cz_check_world_group(const cz_engine *engine, cz_error *err);

/* Every public call that may stop the engine has this form:
 *
 *     CZ_TRY(cz_check_running(engine, err));
 *     return cz_settle(engine, do_it(engine, &engine->failure), err);
 */
cz_status cz_check_running(const cz_engine *engine, cz_error *err);
/* Tells the other ranks of a failure that they do not know of, and copies it to `err`. */
cz_status cz_settle(cz_engine *engine, cz_status status, cz_error *err);

/* Collective. Takes a save in flight as far as all ranks have got, or with `wait` to its end, and
 * does nothing without one. It fails only if the communicator breaks, which stops the engine. */
cz_status cz_advance_save(cz_engine *engine, bool wait, cz_error *err);

/* These three are collective, and queue their work on the stream `comm`. */

/* Completes a slab of a whole span, of which each rank has filled its share. */
cz_status cz_all_gather_shards(cz_engine *engine, size_t flat, const cz_shard_buffer *whole,
                               cz_error *err);
/* The same for weights that are not sharded. The unit's next acquire waits for it. */
cz_status cz_all_gather_weights(cz_engine *engine, size_t flat, cz_error *err);
cz_status cz_reduce_scatter(cz_engine *engine, const cz_reduction *reduction, cz_error *err);

#endif
