#include "zero/step/serve.h"

#include "zero/engine/engine.h"
#include "zero/offload/swap_in.h"
#include "zero/step/all_gather.h"
#include "zero/step/early_reduce.h"
#include "zero/step/host_gather.h"
#include "zero/step/reduce_scatter.h"
#include "zero/step/remote_read.h"

cz_range cz_negotiating_ranks(const cz_engine *engine)
{
    const cz_comm *group = engine->negotiation.group;
    const size_t begin = engine->rank - cz_comm_rank(group);
    return (cz_range){begin, begin + cz_comm_n_ranks(group)};
}

bool cz_is_unanimous(const cz_engine *engine)
{
    const cz_request *mine = &engine->negotiation.requests[engine->rank];
    const cz_range ranks = cz_negotiating_ranks(engine);
    for (size_t rank = ranks.begin; rank < ranks.end; rank++) {
        const cz_request *theirs = &engine->negotiation.requests[rank];
        if (!cz_ask_the_same(mine, theirs) || mine->digest != theirs->digest ||
            mine->n_other_collectives != theirs->n_other_collectives)
            return false;
    }
    return true;
}

cz_status cz_serve_collective(cz_engine *engine, const cz_request *request, bool wanted,
                              cz_error *err)
{
    if (request->kind == CZ_REQUEST_ALL_GATHER)
        return cz_all_gather_unit(engine, request->index, wanted, err);
    if (request->kind == CZ_REQUEST_REDUCE_SCATTER)
        return cz_reduce_scatter_unit(engine, request->index, wanted, err);
    return cz_reduce_accumulated(engine, cz_flat_index(request->index, false), err);
}

/* One negotiation's requests, taken together. */
typedef struct survey {
    /* The fewest other collectives that a rank has launched which asks for one of the engine's. A
     * rank with more may have its GPU waiting for that rank, so it must let that one catch up. */
    uint64_t fewest_others;
    bool are_in_step; /* All ranks have launched as many. */
    /* A rank that gathers through the host waits for its own GPU, and serves nobody meanwhile. That
     * GPU may be waiting for a rank which needs serving first, so all ask until it is idle. */
    bool must_wait;
    bool ask_the_same;
    bool has_early_request;
} survey;

static bool needs_device(const cz_request *request)
{
    return request->kind == CZ_REQUEST_ALL_GATHER || request->kind == CZ_REQUEST_REDUCE_SCATTER;
}

static survey take_survey(const cz_engine *engine)
{
    const cz_request *mine = &engine->negotiation.requests[engine->rank];
    const cz_range ranks = cz_negotiating_ranks(engine);
    survey all = {.fewest_others = UINT64_MAX, .are_in_step = true, .ask_the_same = true};
    for (size_t rank = ranks.begin; rank < ranks.end; rank++) {
        const cz_request *request = &engine->negotiation.requests[rank];
        if (needs_device(request) && request->n_other_collectives < all.fewest_others)
            all.fewest_others = request->n_other_collectives;
        all.are_in_step &= request->n_other_collectives == mine->n_other_collectives;
        all.ask_the_same &= cz_ask_the_same(request, mine);
        all.has_early_request |=
            request->kind == CZ_REQUEST_REDUCE_EARLY || request->kind == CZ_REQUEST_END_EARLY;
    }
    for (size_t rank = ranks.begin; rank < ranks.end && !all.are_in_step; rank++) {
        const cz_request *request = &engine->negotiation.requests[rank];
        all.must_wait |= request->kind == CZ_REQUEST_ALL_GATHER && !request->has_idle_stream &&
                         request->n_other_collectives == all.fewest_others;
    }
    return all;
}

static bool has_its_turn(const survey *all, const cz_request *request)
{
    return needs_device(request) && request->n_other_collectives == all->fewest_others &&
           !all->must_wait;
}

/* One all-gather or reduce-scatter serves all ranks of a pipeline stage that ask for it. */
static bool was_served(const cz_engine *engine, const survey *all, size_t rank)
{
    const cz_request *requests = engine->negotiation.requests;
    for (size_t earlier = rank - rank % engine->plan.n_ranks; earlier < rank; earlier++) {
        if (cz_ask_the_same(&requests[earlier], &requests[rank]) &&
            has_its_turn(all, &requests[earlier]))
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

static cz_status serve_on_device(cz_engine *engine, const survey *all, size_t rank, cz_error *err)
{
    const cz_request *request = &engine->negotiation.requests[rank];
    const cz_request *mine = &engine->negotiation.requests[engine->rank];
    const bool is_gather = request->kind == CZ_REQUEST_ALL_GATHER;
    const bool uses_host = is_gather && !all->are_in_step;
    if (!uses_host && was_served(engine, all, rank))
        return CZ_OK;
    const bool takes_part = rank / engine->plan.n_ranks == engine->plan.pipeline_stage;
    if (is_gather && engine->plan.weight_location == CZ_ON_DISK)
        CZ_TRY(swap_in_together(engine, request->index, takes_part, err));
    if (!takes_part)
        return CZ_OK;
    if (uses_host)
        return cz_gather_through_host(engine, request->index, rank, err);
    const bool wanted = cz_ask_the_same(request, mine) && has_its_turn(all, mine);
    return cz_serve_collective(engine, request, wanted, err);
}

cz_status cz_serve_requests(cz_engine *engine, void *dst, bool *must_ask_again, cz_error *err)
{
    const cz_request *mine = &engine->negotiation.requests[engine->rank];
    const survey all = take_survey(engine);
    *must_ask_again = needs_device(mine) && !has_its_turn(&all, mine);
    if (mine->kind == CZ_REQUEST_REDUCE_EARLY && all.ask_the_same)
        return cz_serve_collective(engine, mine, true, err);
    engine->step.has_ended_early_reduce |= all.has_early_request;

    const cz_range ranks = cz_negotiating_ranks(engine);
    for (size_t rank = ranks.begin; rank < ranks.end; rank++) {
        const cz_request *request = &engine->negotiation.requests[rank];
        if (request->kind == CZ_REQUEST_READ)
            CZ_TRY(cz_serve_read(engine, request, rank, dst, err));
        else if (has_its_turn(&all, request))
            CZ_TRY(serve_on_device(engine, &all, rank, err));
    }
    return CZ_OK;
}
