#include "zero/step/negotiate.h"

#include <string.h>

#include "core/memory.h"
#include "zero/engine/engine.h"
#include "zero/step/failure.h"
#include "zero/step/serve.h"

/* A unit has two collectives: its all-gather, and whichever reduction the stage has. */
#define IDS_PER_UNIT 2

cz_status cz_negotiation_init(cz_engine *engine, cz_error *err)
{
    cz_negotiation *negotiation = &engine->negotiation;
    const size_t n_ids = IDS_PER_UNIT * engine->params->n_units;
    negotiation->group = engine->comm;
    CZ_TRY(CZ_NEW(negotiation->requests, cz_engine_n_ranks(engine), err));
    CZ_TRY(CZ_NEW(negotiation->promised, n_ids, err));
    return cz_tracer_init(&negotiation->tracer, n_ids, err);
}

void cz_negotiation_clear(cz_negotiation *negotiation)
{
    cz_tracer_clear(&negotiation->tracer);
    free(negotiation->promised);
    free(negotiation->requests);
}

static cz_collective_id id_of(const cz_request *request)
{
    const bool reduces = request->kind != CZ_REQUEST_ALL_GATHER;
    return (cz_collective_id)(request->index * IDS_PER_UNIT + reduces);
}

static cz_request request_of(const cz_engine *engine, cz_collective_id id)
{
    const cz_request_kind reduction =
        engine->plan.shards_gradients ? CZ_REQUEST_REDUCE_SCATTER : CZ_REQUEST_REDUCE_EARLY;
    return (cz_request){.kind = id % IDS_PER_UNIT ? reduction : CZ_REQUEST_ALL_GATHER,
                        .index = id / IDS_PER_UNIT};
}

static bool has_promised(const cz_engine *engine)
{
    return engine->negotiation.n_replayed < engine->negotiation.n_promised;
}

/* Serves the next promised collective, and says whether that was `request`, which may be NULL. */
static cz_status replay_next(cz_engine *engine, const cz_request *request, bool *was_wanted,
                             cz_error *err)
{
    cz_negotiation *negotiation = &engine->negotiation;
    const cz_request next = request_of(engine, negotiation->promised[negotiation->n_replayed++]);
    *was_wanted = request && cz_ask_the_same(request, &next);
    negotiation->n_rounds++;
    const cz_status status = cz_serve_collective(engine, &next, *was_wanted, err);
    if (status != CZ_OK) /* The others are in this collective, and cannot be told. */
        cz_comm_break_on(engine->comm, CZ_ERR_COMM);
    return cz_stop_on_failure(engine, status);
}

static cz_status replay_rest(cz_engine *engine, cz_error *err)
{
    bool was_wanted = false;
    while (has_promised(engine))
        CZ_TRY(replay_next(engine, NULL, &was_wanted, err));
    return CZ_OK;
}

cz_status cz_keep_promise(cz_engine *engine)
{
    cz_trace_end(&engine->negotiation.tracer);
    return replay_rest(engine, &engine->failure.error);
}

static cz_status exchange_requests(cz_engine *engine, cz_request mine, cz_error *err)
{
    cz_negotiation *negotiation = &engine->negotiation;
    cz_request *all = &negotiation->requests[cz_negotiating_ranks(engine).begin];
    mine.n_other_collectives = negotiation->n_other_collectives - negotiation->n_other_at_barrier;
    negotiation->n_rounds++;
    return cz_stop_on_failure(engine,
                              cz_comm_collect(negotiation->group, &mine, all, sizeof mine, err));
}

/* After a negotiation in which a rank has asked to stop. */
static cz_status stop_group(cz_engine *engine, cz_status status)
{
    if (engine->negotiation.group == engine->comm)
        return cz_stop_together(engine, status);
    return status == CZ_OK ? cz_stop_as_bystander(engine) : cz_stop_on_failure(engine, status);
}

cz_status cz_rejoin_world(cz_engine *engine)
{
    const bool has_failed = engine->failure.stopped && !engine->failure.is_bystander;
    engine->negotiation.group = engine->comm;
    return cz_stop_together(engine, has_failed ? engine->failure.error.status : CZ_OK);
}

cz_status cz_check_world_group(const cz_engine *engine, cz_error *err)
{
    if (engine->negotiation.group == engine->comm)
        return CZ_OK;
    return cz_fail(err, CZ_ERR_ARGUMENT,
                   "a pipeline stage's forward or backward made a call that needs all ranks; "
                   "make it after cz_engine_run_pipeline()");
}

static size_t count_requests(const cz_engine *engine, cz_request_kind kind)
{
    const cz_range ranks = cz_negotiating_ranks(engine);
    size_t count = 0;
    for (size_t rank = ranks.begin; rank < ranks.end; rank++)
        count += engine->negotiation.requests[rank].kind == kind;
    return count;
}

static cz_status exchange_and_serve(cz_engine *engine, cz_request request, void *dst)
{
    const cz_device *device = engine->device;
    cz_error *err = &engine->failure.error;
    bool must_ask = true;
    while (must_ask) {
        CZ_TRY(exchange_requests(engine, request, err));
        if (count_requests(engine, CZ_REQUEST_STOP) > 0)
            return stop_group(engine, CZ_OK);
        CZ_TRY(cz_stop_on_failure(engine, cz_serve_requests(engine, dst, &must_ask, err)));
        if (must_ask)
            CZ_TRY(device->query_stream(device->context, engine->streams.comm,
                                        &request.has_idle_stream, err));
    }
    return CZ_OK;
}

/* The ranks must agree that a read from a disk has worked before they gather it. */
static bool is_traced(const cz_engine *engine, const cz_request *request)
{
    const bool is_collective = request->kind == CZ_REQUEST_ALL_GATHER ||
                               request->kind == CZ_REQUEST_REDUCE_SCATTER ||
                               request->kind == CZ_REQUEST_REDUCE_EARLY;
    return is_collective && engine->plan.n_ranks > 1 &&
           engine->negotiation.phase != CZ_PHASE_OUTSIDE &&
           engine->plan.weight_location != CZ_ON_DISK;
}

static uint64_t hash_gathered(const cz_engine *engine, uint64_t hash)
{
    for (size_t unit = 0; unit < engine->params->n_units; unit++)
        hash = engine->units[unit].gathered ? cz_mix(hash, unit) : hash;
    return hash;
}

/* A phase takes another course when units are still gathered from an earlier one. */
static uint64_t situation_of(const cz_engine *engine)
{
    const cz_phase phase = engine->negotiation.phase;
    return engine->negotiation.tracer.current.length == 0 ? hash_gathered(engine, phase) : phase;
}

/* Negotiates a collective, and proposes those that are expected to follow it. */
static cz_status propose(cz_engine *engine, cz_request request)
{
    cz_negotiation *negotiation = &engine->negotiation;
    const cz_collective_id *ids = NULL;
    const size_t n_ids = cz_trace_predict(&negotiation->tracer, &ids);
    request.digest = cz_hash_bytes(0, ids, n_ids * sizeof *ids);
    CZ_TRY(exchange_and_serve(engine, request, NULL));
    if (n_ids > 0 && cz_is_unanimous(engine)) {
        memcpy(negotiation->promised, ids, n_ids * sizeof *ids);
        negotiation->n_promised = n_ids;
        negotiation->n_replayed = 0;
    }
    return CZ_OK;
}

cz_status cz_negotiate(cz_engine *engine, const cz_request *request, void *dst)
{
    const bool traces = is_traced(engine, request);
    if (traces)
        cz_trace_note(&engine->negotiation.tracer, id_of(request), situation_of(engine));
    bool was_served = false;
    while (has_promised(engine) && !was_served)
        CZ_TRY(replay_next(engine, request, &was_served, &engine->failure.error));
    if (was_served)
        return CZ_OK;
    return traces ? propose(engine, *request) : exchange_and_serve(engine, *request, dst);
}

static cz_status check_same_barrier(cz_engine *engine)
{
    static const char *const actions[] = {
        [CZ_BARRIER_END_PASS] = "end a pass",
        [CZ_BARRIER_STEP] = "step",
        [CZ_BARRIER_SAVE] = "save",
        [CZ_BARRIER_FREEZE] = "freeze or unfreeze tensors",
        [CZ_BARRIER_LOAD] = "load",
        [CZ_BARRIER_POLL_SAVE] = "finish a save",
        [CZ_BARRIER_PIPELINE] = "run the pipeline",
        [CZ_BARRIER_DISCARD] = "discard gradients",
        [CZ_BARRIER_OPEN_SUM] = "use the gradients' values",
    };
    if (engine->negotiation.group != engine->comm)
        return CZ_OK;
    const cz_request *requests = engine->negotiation.requests;
    for (size_t rank = 1; rank < cz_engine_n_ranks(engine); rank++) {
        if (requests[rank].index == requests[0].index)
            continue;
        engine->failure.stopped = true;
        return cz_fail(&engine->failure.error, CZ_ERR_ARGUMENT,
                       "rank 0 tried to %s while rank %zu tried to %s; make the collective calls "
                       "in the same order on all ranks",
                       actions[requests[0].index], rank, actions[requests[rank].index]);
    }
    return CZ_OK;
}

static cz_status meet(cz_engine *engine, cz_barrier_id barrier, cz_request request)
{
    cz_negotiation *negotiation = &engine->negotiation;
    request.kind = CZ_REQUEST_BARRIER;
    request.index = barrier;
    request.gathered = hash_gathered(engine, 1);
    CZ_TRY(cz_keep_promise(engine));
    do
        CZ_TRY(exchange_and_serve(engine, request, NULL));
    while (count_requests(engine, CZ_REQUEST_BARRIER) < cz_comm_n_ranks(negotiation->group));

    negotiation->n_other_at_barrier = negotiation->n_other_collectives;
    if (negotiation->phase == CZ_PHASE_LAST_BACKWARD)
        negotiation->phase = CZ_PHASE_ANY;
    /* Where ranks differ, the order of their sums may depend on the traces, and a run that resumes
     * has none. */
    if (barrier == CZ_BARRIER_SAVE || barrier == CZ_BARRIER_LOAD || barrier == CZ_BARRIER_FREEZE)
        cz_traces_forget(&negotiation->tracer);
    return check_same_barrier(engine);
}

cz_status cz_barrier(cz_engine *engine, cz_barrier_id barrier)
{
    return meet(engine, barrier, (cz_request){0});
}

cz_status cz_barrier_compare(cz_engine *engine, cz_barrier_id barrier, uint64_t digest,
                             bool *are_same)
{
    CZ_TRY(meet(engine, barrier, (cz_request){.digest = digest}));
    const cz_range ranks = cz_negotiating_ranks(engine);
    *are_same = true;
    for (size_t rank = ranks.begin; rank < ranks.end; rank++)
        *are_same &= engine->negotiation.requests[rank].digest == digest;
    return CZ_OK;
}

cz_status cz_barrier_sum(cz_engine *engine, cz_barrier_id barrier, double *value)
{
    CZ_TRY(meet(engine, barrier, (cz_request){.term = *value}));
    const cz_range ranks = cz_negotiating_ranks(engine);
    *value = 0;
    for (size_t rank = ranks.begin; rank < ranks.end; rank++)
        *value += engine->negotiation.requests[rank].term;
    return CZ_OK;
}

cz_status cz_settle(cz_engine *engine, cz_status status, cz_error *err)
{
    if (status != CZ_OK && cz_comm_break_on(engine->comm, status))
        engine->failure.stopped = true;
    if (status != CZ_OK && !engine->failure.stopped) {
        const cz_request request = {.kind = CZ_REQUEST_STOP};
        /* Should these fail too, the first failure is the one to keep. */
        cz_error ignored;
        if (replay_rest(engine, &ignored) == CZ_OK &&
            exchange_requests(engine, request, &ignored) == CZ_OK)
            stop_group(engine, status);
    }
    return cz_check_running(engine, err);
}

static cz_status serve_one_round(cz_engine *engine)
{
    bool was_wanted = false;
    if (has_promised(engine))
        return replay_next(engine, NULL, &was_wanted, &engine->failure.error);
    return exchange_and_serve(engine, (cz_request){.kind = CZ_REQUEST_NOTHING}, NULL);
}

cz_status cz_engine_serve(cz_engine *engine, cz_error *err)
{
    CZ_TRY(cz_check_running(engine, err));
    return cz_settle(engine, serve_one_round(engine), err);
}

uint64_t cz_engine_n_rounds(const cz_engine *engine)
{
    return engine->negotiation.n_rounds;
}

cz_status cz_engine_abort(cz_engine *engine, cz_status status, cz_error *err)
{
    CZ_TRY(cz_check_running(engine, err));
    cz_error_set(&engine->failure.error, status, "%s",
                 err && status != CZ_OK ? err->message : "aborted");
    return cz_settle(engine, status, err);
}
