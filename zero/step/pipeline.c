/* The 1F1B schedule: one forward, one backward. A pipeline stage first takes as many micro-batches
 * forward as there are pipeline stages after it, then alternates, and ends with the backwards that
 * are left. In this file, "stage" always means a pipeline stage.
 *
 * Neighbours send and receive in the same order, so neither blocking calls nor a GPU's stream can
 * deadlock. The hosts swap a header with the size first. After a failure, a stage still sends and
 * receives, so that no neighbour waits for ever. It then sends no bytes, and a flag that stops its
 * neighbours too. */
#include "zero/step/pipeline.h"

#include "zero/engine/checks.h"
#include "zero/engine/engine.h"
#include "zero/step/end_pass.h"
#include "zero/step/failure.h"
#include "zero/step/negotiate.h"

typedef struct header {
    uint64_t nbytes;
    uint64_t has_stopped;
} header;

typedef struct schedule {
    cz_engine *engine;
    cz_pipeline_pass pass;
    size_t stage;
    size_t n_later_stages;
    bool runs_backward;   /* Something trains on this stage or an earlier one. */
    bool sends_gradients; /* Something trains on an earlier stage. */
    size_t in_nbytes;     /* For the next call. */
    size_t out_nbytes;    /* From the last. */
} schedule;

cz_status cz_pipeline_buffers_open(cz_engine *engine, cz_error *err)
{
    cz_pipeline_buffers *buffers = &engine->pipeline;
    if (engine->dp_group == engine->comm)
        return CZ_OK;
    CZ_TRY(cz_buffer_alloc(engine->device, buffers->nbytes, &buffers->in, err));
    return cz_buffer_alloc(engine->device, buffers->nbytes, &buffers->out, err);
}

void cz_pipeline_buffers_close(cz_pipeline_buffers *buffers)
{
    cz_buffer_free(&buffers->out);
    cz_buffer_free(&buffers->in);
}

/* One stream for all of NCCL's work gives its two communicators one order on the GPU. */
cz_status cz_swap_between_stages(cz_engine *engine, const cz_swap *swap, cz_error *err)
{
    const cz_streams *streams = &engine->streams;
    const cz_collectives *collectives = &engine->collectives;
    if (swap->send_nbytes == 0 && swap->receive_nbytes == 0)
        return CZ_OK;
    CZ_TRY(cz_follow(streams, streams->comm, streams->compute, err));
    CZ_TRY(collectives->swap(collectives->context, swap, streams->comm, err));
    return cz_follow(streams, streams->compute, streams->comm, err);
}

/* Sends the last call's output to a rank, receives the next call's input from it, or both. */
static cz_status send_receive(schedule *s, size_t rank, bool sends, bool receives, cz_error *err)
{
    cz_engine *engine = s->engine;
    const cz_pipeline_buffers *buffers = &engine->pipeline;
    const header mine = {sends && !engine->failure.stopped ? s->out_nbytes : 0,
                         engine->failure.stopped};
    header theirs = {0};
    const cz_swap headers = {&mine,   sends * sizeof mine,      rank,
                             &theirs, receives * sizeof theirs, rank};
    CZ_TRY(cz_comm_swap(engine->comm, &headers, err));

    const cz_swap contents = {buffers->out.data, mine.nbytes,   rank,
                              buffers->in.data,  theirs.nbytes, rank};
    CZ_TRY(cz_swap_between_stages(engine, &contents, err));
    s->in_nbytes = theirs.nbytes;
    if (theirs.has_stopped && !engine->failure.stopped)
        cz_stop_as_bystander(engine);
    return CZ_OK;
}

static cz_status send_receive_earlier(schedule *s, bool sends, bool receives, cz_error *err)
{
    s->in_nbytes = 0;
    if (s->stage == 0)
        return CZ_OK;
    const size_t rank = s->engine->rank - s->engine->plan.n_ranks;
    return send_receive(s, rank, sends && s->sends_gradients, receives, err);
}

static cz_status send_receive_later(schedule *s, bool sends, bool receives, cz_error *err)
{
    s->in_nbytes = 0;
    if (s->n_later_stages == 0)
        return CZ_OK;
    return send_receive(s, s->engine->rank + s->engine->plan.n_ranks, sends, receives, err);
}

static cz_status call_stage(schedule *s, size_t micro_batch, bool is_backward, cz_error *err)
{
    const cz_pipeline_buffers *buffers = &s->engine->pipeline;
    const bool sends = is_backward ? s->sends_gradients : s->n_later_stages > 0;
    cz_stage_call call = {
        .micro_batch = micro_batch,
        .slot = s->runs_backward ? micro_batch % (s->n_later_stages + 1) : 0,
        .input = s->in_nbytes > 0 ? buffers->in.data : NULL,
        .input_nbytes = s->in_nbytes,
        .output = sends ? buffers->out.data : NULL,
    };
    CZ_TRY((is_backward ? s->pass.backward : s->pass.forward)(s->pass.context, &call, err));
    s->out_nbytes = sends ? call.output_nbytes : 0;
    if (s->out_nbytes > buffers->nbytes)
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "pipeline stage %zu sends %zu bytes, but has room for %zu; raise "
                       "cz_engine_options.handover_nbytes",
                       s->stage, s->out_nbytes, buffers->nbytes);
    return CZ_OK;
}

/* Calls the forward or the backward. It fails only if sending and receiving cannot go on. */
static cz_status compute(schedule *s, size_t micro_batch, bool is_backward, cz_error *err)
{
    cz_engine *engine = s->engine;
    const bool is_pipeline = engine->negotiation.group != engine->comm;
    cz_error failure = {0};
    const cz_status status =
        engine->failure.stopped ? CZ_OK : call_stage(s, micro_batch, is_backward, &failure);
    if (status != CZ_OK)
        cz_engine_abort(engine, status, &failure);
    /* A rank that waits to send or receive serves no one, so its group must have finished too. */
    if (is_pipeline && !engine->failure.stopped)
        cz_barrier(engine, CZ_BARRIER_PIPELINE);
    return is_pipeline && !cz_comm_is_broken(engine->comm) ? CZ_OK : cz_check_running(engine, err);
}

static cz_status run_schedule(schedule *s, cz_error *err)
{
    const size_t count = s->pass.n_micro_batches;
    const size_t n_ahead = s->runs_backward ? cz_min(s->n_later_stages, count) : count;
    for (size_t i = 0; i < n_ahead; i++) {
        CZ_TRY(send_receive_earlier(s, false, true, err));
        CZ_TRY(compute(s, i, false, err));
        CZ_TRY(send_receive_later(s, true, false, err));
    }
    CZ_TRY(send_receive_earlier(s, false, n_ahead < count, err));
    for (size_t i = 0; s->runs_backward && i < count; i++) {
        const bool has_forward = i + n_ahead < count;
        if (has_forward)
            CZ_TRY(compute(s, i + n_ahead, false, err));
        CZ_TRY(send_receive_later(s, has_forward, true, err));
        CZ_TRY(compute(s, i, true, err));
        CZ_TRY(send_receive_earlier(s, true, i + n_ahead + 1 < count, err));
    }
    return CZ_OK;
}

static cz_status begin(schedule *s, const cz_pipeline_pass *given, cz_error *err)
{
    cz_engine *engine = s->engine;
    CZ_TRY(cz_sized_read(&s->pass, given, "cz_pipeline_pass", err));
    if (!s->pass.forward)
        return cz_fail(err, CZ_ERR_ARGUMENT, "a cz_pipeline_pass needs its forward; set it");
    const size_t first = s->pass.backward ? engine->plan.first_trainable_pipeline_stage : SIZE_MAX;
    s->stage = engine->plan.pipeline_stage;
    s->n_later_stages = cz_comm_n_pipeline_stages(engine->comm) - 1 - s->stage;
    s->runs_backward = first <= s->stage;
    s->sends_gradients = first < s->stage;
    if (engine->dp_group == engine->comm)
        return CZ_OK;
    CZ_TRY(cz_end_pass(engine, CZ_BARRIER_PIPELINE));
    return cz_require_same(engine, cz_mix(s->pass.n_micro_batches, first),
                           "numbers of micro-batches, or in having a backward", err);
}

cz_status cz_engine_run_pipeline(cz_engine *engine, const cz_pipeline_pass *pass, cz_error *err)
{
    schedule s = {.engine = engine, .pass = CZ_PIPELINE_PASS_INIT};
    CZ_TRY(cz_check_running(engine, err));
    CZ_TRY(cz_settle(engine, begin(&s, pass, &engine->failure.error), err));
    if (engine->dp_group == engine->comm)
        return run_schedule(&s, err);

    cz_error failure;
    engine->negotiation.group = engine->dp_group;
    if (run_schedule(&s, &failure) != CZ_OK) {
        engine->failure.error = failure;
        engine->failure.stopped = true;
        engine->failure.is_bystander = false;
        cz_comm_break_on(engine->comm, CZ_ERR_COMM); /* A neighbour waits for this rank. */
    }
    cz_rejoin_world(engine);
    return cz_check_running(engine, err);
}
