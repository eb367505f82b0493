#include "zero/step/negotiate.h"

/* For failures that all ranks have met, or that no news of can reach the others. */
static cz_status stop_unless_ok(cz_engine *engine, cz_status status)
{
    engine->stopped |= status != CZ_OK;
    cz_comm_break_on(engine->comm, status);
    return status;
}

/* Ranks [begin, end) of all. */
static cz_range ranks_of(const cz_engine *engine, const cz_comm *group)
{
    const size_t begin = engine->rank - cz_comm_rank(group);
    return (cz_range){begin, begin + cz_comm_n_ranks(group)};
}

static cz_status exchange_requests(cz_engine *engine, const cz_request *mine, cz_error *err)
{
    cz_request *all = &engine->requests[ranks_of(engine, engine->group).begin];
    return stop_unless_ok(engine, cz_comm_collect(engine->group, mine, all, sizeof *mine, err));
}

cz_status cz_stand_by(cz_engine *engine)
{
    engine->stopped = engine->is_bystander = true;
    return cz_fail(&engine->failure, CZ_ERR_ARGUMENT, "another rank has failed");
}

cz_status cz_stop_together(cz_engine *engine, cz_status status)
{
    return stop_unless_ok(engine, cz_comm_agree(engine->comm, status, &engine->failure));
}

/* After a round in which a rank has asked to stop. */
static cz_status stop_group(cz_engine *engine, cz_status status)
{
    if (engine->group == engine->comm)
        return cz_stop_together(engine, status);
    return status == CZ_OK ? cz_stand_by(engine) : stop_unless_ok(engine, status);
}

cz_status cz_rejoin_stages(cz_engine *engine)
{
    const bool has_failed = engine->stopped && !engine->is_bystander;
    engine->group = engine->comm;
    return cz_stop_together(engine, has_failed ? engine->failure.status : CZ_OK);
}

cz_status cz_check_world_group(const cz_engine *engine, cz_error *err)
{
    if (engine->group == engine->comm)
        return CZ_OK;
    return cz_fail(err, CZ_ERR_ARGUMENT,
                   "a stage's forward or backward made a call that needs all ranks; make it after "
                   "cz_engine_run_pipeline()");
}

static cz_status note_arrival(cz_engine *engine, size_t unit, cz_error *err)
{
    const cz_device *device = engine->device;
    return device->record(device->context, engine->units[unit].arrived, engine->streams.comm, err);
}

/* With one rank, the weights are sharded only in that they are offloaded. */
static cz_status gather(cz_engine *engine, const cz_gathering *gathering, cz_error *err)
{
    const cz_device *device = engine->device;
    cz_stream *stream = engine->streams.comm;
    if (engine->plan.n_ranks > 1)
        return engine->collectives.all_gather(engine->collectives.context, gathering, stream, err);
    return device->copy(device->context, gathering->whole, gathering->shard,
                        gathering->shard_nbytes, CZ_HOST_TO_DEVICE, stream, err);
}

static cz_status serve_gather(cz_engine *engine, size_t unit, bool wanted, bool all_want,
                              cz_error *err)
{
    for (size_t i = cz_flat_index(unit, false); i <= cz_flat_index(unit, true); i++) {
        const cz_buffer *shard = &engine->flats[i].weights.buffer;
        const cz_gathering gathering = {
            .shard = shard->data,
            .whole = wanted ? cz_gathered_flat(engine, i) : NULL,
            .shard_nbytes = shard->nbytes,
            .shard_on_host = engine->plan.offloads_weights,
            .all_want = all_want,
        };
        if (shard->nbytes > 0)
            CZ_TRY(gather(engine, &gathering, err));
    }
    return wanted ? note_arrival(engine, unit, err) : CZ_OK;
}

/* Takes over the gradient slot of a rank that asked for it. */
static cz_status serve_reduce(cz_engine *engine, size_t unit, bool wanted, cz_error *err)
{
    const cz_streams *streams = &engine->streams;
    const size_t index = cz_flat_index(unit, false);
    const bool offloads = engine->plan.offloads_state;
    cz_flat_state *flat = &engine->flats[index];
    const void *slot = wanted ? flat->gradients.buffer.data : NULL;
    const bool add = flat->has_sum;
    flat->has_sum = true;

    CZ_TRY(cz_offload_finish(engine, err));
    if (engine->plan.n_ranks == 1) {
        const cz_download download = {index, slot, engine->plan.weight_dtype, add, true};
        return cz_offload_start(engine, &download, streams->compute, err);
    }
    const cz_reduction reduction = {
        .whole = slot,
        .whole_dtype = engine->plan.weight_dtype,
        .shard = offloads ? engine->offload.receive_buffer.data : flat->sum.buffer.data,
        .shard_dtype = flat->sum.dtype,
        .shard_numel = cz_range_numel(flat->sum.range),
        .add = add && !offloads,
    };
    if (wanted)
        CZ_TRY(cz_follow(streams, streams->comm, streams->compute, err));
    CZ_TRY(cz_reduce_scatter(engine, &reduction, err));
    if (wanted)
        CZ_TRY(cz_pool_give(&engine->gradient_pool, slot, streams->comm, err));
    const cz_download download = {index, reduction.shard, reduction.shard_dtype, add, false};
    return offloads ? cz_offload_start(engine, &download, streams->comm, err) : CZ_OK;
}

static cz_status serve_read(cz_engine *engine, const cz_request *request, size_t reader, void *dst,
                            cz_error *err)
{
    const size_t flat = request->index;
    const cz_dtype dtype = cz_exact_dtype(engine, engine->plan.flats[flat].frozen);
    const cz_range mine = cz_overlap(request->range, cz_owned_shard(engine, flat));
    cz_status status = CZ_OK;
    if (cz_range_numel(mine) > 0)
        status = cz_read_exact(engine, flat, request->role, mine, engine->chunks[0], err);
    CZ_TRY(cz_stop_together(engine, status));

    for (size_t owner = 0; owner < engine->plan.n_ranks; owner++) {
        const cz_range part = cz_overlap(request->range, cz_plan_shard(&engine->plan, flat, owner));
        if (cz_range_numel(part) == 0)
            continue;
        void *into = reader == engine->rank
                         ? cz_element(dst, dtype, part.begin - request->range.begin)
                         : NULL;
        CZ_TRY(cz_comm_move(engine->comm, engine->chunks[0],
                            cz_first_owner(&engine->plan, flat) + owner, into, reader,
                            cz_range_numel(part) * cz_dtype_nbytes(dtype), err));
    }
    return CZ_OK;
}

static bool is_same(const cz_request *a, const cz_request *b)
{
    return a->kind == b->kind && a->index == b->index;
}

/* One gather or reduction serves all who ask for it. */
static bool was_served(const cz_engine *engine, size_t rank)
{
    for (size_t earlier = ranks_of(engine, engine->dp_group).begin; earlier < rank; earlier++) {
        if (is_same(&engine->requests[earlier], &engine->requests[rank]))
            return true;
    }
    return false;
}

static bool do_all_ask(const cz_engine *engine, const cz_request *request)
{
    const cz_range dp_group = ranks_of(engine, engine->dp_group);
    for (size_t rank = dp_group.begin; rank < dp_group.end; rank++) {
        if (!is_same(&engine->requests[rank], request))
            return false;
    }
    return true;
}

static cz_status serve(cz_engine *engine, size_t rank, void *dst, cz_error *err)
{
    const cz_request *request = &engine->requests[rank];
    const bool wanted = is_same(request, &engine->requests[engine->rank]);
    if (request->kind == CZ_REQUEST_READ)
        return serve_read(engine, request, rank, dst, err);
    if (request->kind == CZ_REQUEST_WAIT || request->kind == CZ_REQUEST_NOTHING ||
        rank / engine->plan.n_ranks != engine->plan.pipeline_stage || was_served(engine, rank))
        return CZ_OK;
    if (request->kind == CZ_REQUEST_GATHER)
        return serve_gather(engine, request->index, wanted, do_all_ask(engine, request), err);
    return serve_reduce(engine, request->index, wanted, err);
}

static size_t count_requests(const cz_engine *engine, cz_request_kind kind)
{
    const cz_range group = ranks_of(engine, engine->group);
    size_t count = 0;
    for (size_t rank = group.begin; rank < group.end; rank++)
        count += engine->requests[rank].kind == kind;
    return count;
}

cz_status cz_negotiate(cz_engine *engine, const cz_request *request, void *dst)
{
    CZ_TRY(exchange_requests(engine, request, &engine->failure));
    if (count_requests(engine, CZ_REQUEST_STOP) > 0)
        return stop_group(engine, CZ_OK);
    const cz_range group = ranks_of(engine, engine->group);
    for (size_t rank = group.begin; rank < group.end; rank++)
        CZ_TRY(stop_unless_ok(engine, serve(engine, rank, dst, &engine->failure)));
    return CZ_OK;
}

cz_status cz_barrier(cz_engine *engine, cz_barrier_id meeting)
{
    static const char *const calls[] = {
        [CZ_BARRIER_END_PASS] = "cz_engine_end_pass",
        [CZ_BARRIER_STEP] = "cz_engine_step",
        [CZ_BARRIER_SAVE] = "cz_engine_save",
        [CZ_BARRIER_FREEZE] = "cz_engine_freeze",
        [CZ_BARRIER_LOAD] = "cz_engine_load",
        [CZ_BARRIER_POLL_SAVE] = "cz_engine_poll_save",
        [CZ_BARRIER_PIPELINE] = "cz_engine_run_pipeline",
        [CZ_BARRIER_DISCARD] = "cz_engine_discard",
        [CZ_BARRIER_OPEN_SUM] = "cz_engine_open_sum",
    };
    const cz_request request = {.kind = CZ_REQUEST_WAIT, .index = meeting};
    do
        CZ_TRY(cz_negotiate(engine, &request, NULL));
    while (count_requests(engine, CZ_REQUEST_WAIT) < cz_comm_n_ranks(engine->group));

    const cz_request *requests = engine->requests;
    for (size_t rank = 1; engine->group == engine->comm && rank < cz_engine_n_ranks(engine);
         rank++) {
        if (requests[rank].index == requests[0].index)
            continue;
        engine->stopped = true;
        return cz_fail(&engine->failure, CZ_ERR_ARGUMENT,
                       "rank 0 called %s() while rank %zu called %s(); make the collective calls "
                       "in the same order on all ranks",
                       calls[requests[0].index], rank, calls[requests[rank].index]);
    }
    return CZ_OK;
}

cz_status cz_check_running(const cz_engine *engine, cz_error *err)
{
    if (!engine->stopped)
        return CZ_OK;
    if (err)
        *err = engine->failure;
    return engine->failure.status;
}

cz_status cz_settle(cz_engine *engine, cz_status status, cz_error *err)
{
    if (status != CZ_OK && cz_comm_break_on(engine->comm, status))
        engine->stopped = true;
    if (status != CZ_OK && !engine->stopped) {
        const cz_request request = {.kind = CZ_REQUEST_STOP};
        /* Should the exchange fail too, the first failure is the one to keep. */
        if (exchange_requests(engine, &request, NULL) == CZ_OK)
            stop_group(engine, status);
    }
    return cz_check_running(engine, err);
}

cz_status cz_advance_save(cz_engine *engine, bool wait, cz_error *err)
{
    const cz_flight *flight = engine->saving.flight;
    if (!flight || flight->advance(engine, wait, &engine->failure) == CZ_OK)
        return CZ_OK;
    flight->abandon(engine);
    engine->saving.result.state = CZ_SAVE_NONE;
    engine->stopped = true;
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
    cz_error_set(&engine->failure, status, "%s", err && status != CZ_OK ? err->message : "aborted");
    return cz_settle(engine, status, err);
}

cz_status cz_all_gather_shards(cz_engine *engine, size_t flat, const cz_shard_buffer *whole,
                               cz_error *err)
{
    const cz_range shard = cz_engine_shard(engine, flat);
    if (cz_range_numel(shard) == 0 || engine->plan.n_ranks == 1)
        return CZ_OK;
    const cz_gathering gathering = {
        .shard = cz_shard_buffer_at(whole, shard.begin),
        .whole = whole->buffer.data,
        .shard_nbytes = cz_range_numel(shard) * cz_dtype_nbytes(whole->dtype),
        .all_want = true,
    };
    return gather(engine, &gathering, err);
}

cz_status cz_all_gather_weights(cz_engine *engine, size_t flat, cz_error *err)
{
    CZ_TRY(cz_all_gather_shards(engine, flat, &engine->flats[flat].weights, err));
    return note_arrival(engine, flat / CZ_FLATS_PER_UNIT, err);
}

cz_status cz_reduce_scatter(cz_engine *engine, const cz_reduction *reduction, cz_error *err)
{
    const cz_collectives *collectives = &engine->collectives;
    if (reduction->shard_numel == 0)
        return CZ_OK;
    return collectives->reduce_scatter(collectives->context, reduction, engine->streams.comm, err);
}
