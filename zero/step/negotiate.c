#include "zero/step/negotiate.h"

#include "core/memory.h"
#include "zero/engine/engine.h"
#include "zero/offload/swap_in.h"
#include "zero/step/all_gather.h"
#include "zero/step/failure.h"
#include "zero/step/reduce_scatter.h"
#include "zero/step/remote_read.h"

cz_status cz_negotiation_init(cz_engine *engine, cz_error *err)
{
    engine->negotiation.group = engine->comm;
    return CZ_NEW(engine->negotiation.requests, cz_engine_n_ranks(engine), err);
}

void cz_negotiation_clear(cz_negotiation *negotiation)
{
    free(negotiation->requests);
}

/* The group's ranks, as they are numbered in the whole world. */
static cz_range ranks_of(const cz_engine *engine, const cz_comm *group)
{
    const size_t begin = engine->rank - cz_comm_rank(group);
    return (cz_range){begin, begin + cz_comm_n_ranks(group)};
}

static cz_status exchange_requests(cz_engine *engine, const cz_request *mine, cz_error *err)
{
    cz_comm *group = engine->negotiation.group;
    cz_request *all = &engine->negotiation.requests[ranks_of(engine, group).begin];
    return cz_stop_on_failure(engine, cz_comm_collect(group, mine, all, sizeof *mine, err));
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

static bool is_same(const cz_request *a, const cz_request *b)
{
    return a->kind == b->kind && a->index == b->index;
}

/* One all-gather or reduce-scatter serves all ranks of a pipeline stage that ask for it. */
static bool was_served(const cz_engine *engine, size_t rank)
{
    for (size_t earlier = rank - rank % engine->plan.n_ranks; earlier < rank; earlier++) {
        if (is_same(&engine->negotiation.requests[earlier], &engine->negotiation.requests[rank]))
            return true;
    }
    return false;
}

/* A disk may fail on one rank alone. */
static cz_status swap_in_together(cz_engine *engine, size_t unit, bool takes_part, cz_error *err)
{
    const cz_status status = takes_part ? cz_swap_in(engine, unit, err) : CZ_OK;
    return cz_comm_agree(engine->negotiation.group, status, err);
}

static cz_status serve(cz_engine *engine, size_t rank, void *dst, cz_error *err)
{
    const cz_request *request = &engine->negotiation.requests[rank];
    const bool wanted = is_same(request, &engine->negotiation.requests[engine->rank]);
    if (request->kind == CZ_REQUEST_READ)
        return cz_serve_read(engine, request, rank, dst, err);
    if (request->kind == CZ_REQUEST_BARRIER || request->kind == CZ_REQUEST_NOTHING ||
        was_served(engine, rank))
        return CZ_OK;
    const bool takes_part = rank / engine->plan.n_ranks == engine->plan.pipeline_stage;
    if (request->kind == CZ_REQUEST_ALL_GATHER && engine->plan.weight_location == CZ_ON_DISK)
        CZ_TRY(swap_in_together(engine, request->index, takes_part, err));
    if (!takes_part)
        return CZ_OK;
    if (request->kind == CZ_REQUEST_ALL_GATHER)
        return cz_all_gather_unit(engine, request->index, wanted, err);
    return cz_reduce_scatter_unit(engine, request->index, wanted, err);
}

static size_t count_requests(const cz_engine *engine, cz_request_kind kind)
{
    const cz_range group = ranks_of(engine, engine->negotiation.group);
    size_t count = 0;
    for (size_t rank = group.begin; rank < group.end; rank++)
        count += engine->negotiation.requests[rank].kind == kind;
    return count;
}

cz_status cz_negotiate(cz_engine *engine, const cz_request *request, void *dst)
{
    CZ_TRY(exchange_requests(engine, request, &engine->failure.error));
    if (count_requests(engine, CZ_REQUEST_STOP) > 0)
        return stop_group(engine, CZ_OK);
    const cz_range group = ranks_of(engine, engine->negotiation.group);
    for (size_t rank = group.begin; rank < group.end; rank++)
        CZ_TRY(cz_stop_on_failure(engine, serve(engine, rank, dst, &engine->failure.error)));
    return CZ_OK;
}

cz_status cz_barrier(cz_engine *engine, cz_barrier_id barrier)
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
    const cz_request request = {.kind = CZ_REQUEST_BARRIER, .index = barrier};
    do
        CZ_TRY(cz_negotiate(engine, &request, NULL));
    while (count_requests(engine, CZ_REQUEST_BARRIER) < cz_comm_n_ranks(engine->negotiation.group));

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

cz_status cz_settle(cz_engine *engine, cz_status status, cz_error *err)
{
    if (status != CZ_OK && cz_comm_break_on(engine->comm, status))
        engine->failure.stopped = true;
    if (status != CZ_OK && !engine->failure.stopped) {
        const cz_request request = {.kind = CZ_REQUEST_STOP};
        /* Should the exchange fail too, the first failure is the one to keep. */
        if (exchange_requests(engine, &request, NULL) == CZ_OK)
            stop_group(engine, status);
    }
    return cz_check_running(engine, err);
}

cz_status cz_engine_serve(cz_engine *engine, cz_error *err)
{
    const cz_request request = {.kind = CZ_REQUEST_NOTHING};
    CZ_TRY(cz_check_running(engine, err));
    return cz_settle(engine, cz_negotiate(engine, &request, NULL), err);
}

cz_status cz_engine_abort(cz_engine *engine, cz_status status, cz_error *err)
{
    CZ_TRY(cz_check_running(engine, err));
    cz_error_set(&engine->failure.error, status, "%s",
                 err && status != CZ_OK ? err->message : "aborted");
    return cz_settle(engine, status, err);
}
