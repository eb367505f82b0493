/* A save has three phases, and the ranks agree on the outcome of each:
 *
 *     begin     on the caller's thread: checks, captures, makes the draft, takes the snapshot
 *     write     every rank's shard files
 *     conclude  rank 0 commits and prunes, or removes the draft
 *
 * In the background the last two are jobs of a worker. A direct save does the same jobs at once. */
#include "zero/state/save.h"

#include <stdio.h>

#include "ckpt/formats/native/tags.h"
#include "core/memory.h"
#include "core/system.h"
#include "zero/engine/checks.h"
#include "zero/engine/engine.h"
#include "zero/engine/streams.h"
#include "zero/state/saving.h"
#include "zero/state/snapshot.h"
#include "zero/step/end_pass.h"
#include "zero/step/failure.h"
#include "zero/step/negotiate.h"

static void write_job(void *state)
{
    cz_save *s = state;
    s->status = cz_save_shards(s, &s->failure);
}

static void conclude_job(void *state)
{
    cz_save *s = state;
    if (s->engine->rank == 0 && s->status == CZ_OK)
        s->status = cz_save_commit(s, &s->failure);
    if (s->engine->rank == 0 && !s->is_committed)
        cz_remove_tree(s->engine->fs, s->draft_dir, NULL);
    cz_lock_release(&s->lock);
    s->end_seconds = cz_seconds();
}

/* A lone rank has no one to agree with, so its commit waits for no step. */
static void lone_job(void *state)
{
    cz_save *s = state;
    write_job(s);
    s->shards[0] = s->mine;
    conclude_job(s);
}

static void run(cz_save *s, void (*job)(void *state))
{
    if (s->in_background)
        cz_worker_start(&s->worker, job, s);
    else
        job(s);
}

static void forget(cz_saving *saving)
{
    cz_save_destroy(saving->save);
    saving->save = NULL;
    saving->in_flight = NULL;
}

/* Collective. Makes the last job's outcome that of all ranks, unless the communicator breaks. */
static cz_status agree(cz_save *s, cz_error *err)
{
    s->status = cz_comm_agree(s->engine->comm, s->status, &s->failure);
    if (cz_comm_is_broken(s->engine->comm))
        return cz_fail(err, s->status, "%s", s->failure.message);
    return CZ_OK;
}

/* Collective. */
static cz_status hand_to_rank_0(cz_save *s, cz_error *err)
{
    CZ_TRY(agree(s, err));
    s->is_rank_0s = true;
    CZ_TRY(cz_comm_collect(s->engine->comm, &s->mine, s->shards, sizeof s->mine, err));
    CZ_TRY(cz_comm_xor(s->engine->comm, s->checksums, s->manifest.n_left_out * sizeof *s->checksums,
                       err));
    run(s, conclude_job);
    return CZ_OK;
}

/* Collective. */
static cz_status finish(cz_save *s, cz_error *err)
{
    cz_saving *saving = &s->engine->saving;
    CZ_TRY(agree(s, err));
    CZ_TRY(cz_comm_any(s->engine->comm, &s->is_committed, 1, err));
    if (s->is_committed && s->mine.layouts[CZ_SHARD_FROZEN].numel > 0)
        snprintf(saving->last_dir, sizeof saving->last_dir, "%s/%s", s->options.dir,
                 s->options.tag);
    else if (s->status == CZ_ERR_UNSUPPORTED) /* As when only some ranks linked older layouts. */
        saving->last_dir[0] = '\0';
    saving->result.state = s->is_committed ? CZ_SAVE_COMMITTED : CZ_SAVE_FAILED;
    saving->result.seconds = s->end_seconds - s->start_seconds;
    saving->failure = s->failure;
    saving->failure.status = s->status;
    saving->is_failure_known = false;
    forget(saving);
    return CZ_OK;
}

static cz_status advance(cz_engine *engine, bool wait, cz_error *err)
{
    while (engine->saving.in_flight) {
        cz_save *s = engine->saving.save;
        bool is_early = !wait && cz_worker_is_busy(&s->worker);
        CZ_TRY(cz_comm_any(engine->comm, &is_early, 1, err));
        if (is_early)
            break;
        cz_worker_join(&s->worker);
        CZ_TRY(s->is_rank_0s ? finish(s, err) : hand_to_rank_0(s, err));
    }
    return CZ_OK;
}

static void finish_reading(cz_engine *engine)
{
    cz_worker_join(&engine->saving.save->worker);
}

/* Until the draft is rank 0's, every rank removes it, so that the last to stop leaves nothing. */
static void abandon(cz_engine *engine)
{
    cz_save *s = engine->saving.save;
    atomic_store(&s->is_cancelled, !s->is_rank_0s);
    cz_worker_join(&s->worker);
    if (!s->is_committed && (!s->is_rank_0s || engine->rank == 0))
        cz_remove_tree(engine->fs, s->draft_dir, NULL);
    forget(&engine->saving);
}

static cz_status check_saveable(const cz_engine *engine, const cz_save_options *options,
                                cz_error *err)
{
    const cz_table *buffers = options->buffers;
    if (engine->evaluate_only)
        return cz_fail(err, CZ_ERR_ARGUMENT, "an engine that is evaluate_only cannot save");
    if (!options->dir)
        return cz_fail(err, CZ_ERR_ARGUMENT, "a save needs a folder; set cz_save_options.dir");
    for (size_t i = 0; buffers && i < cz_table_n_entries(buffers); i++) {
        const char *name = cz_table_entry(buffers, i)->name;
        if (cz_name_map_get(&engine->params->by_name, name, NULL))
            return cz_fail(err, CZ_ERR_ARGUMENT,
                           "\"%s\" names both a parameter and a buffer; rename one", name);
    }
    return CZ_OK;
}

/* Collective. */
static cz_status read_options(cz_engine *engine, const cz_save_options *given, cz_save_options *out,
                              cz_error *err)
{
    cz_status status = cz_sized_read(out, given, "cz_save_options", err);
    if (status == CZ_OK)
        status = check_saveable(engine, out, err);
    CZ_TRY(cz_comm_agree(engine->comm, status, err));
    return cz_require_same(engine, cz_mix(out->background, out->exclude_frozen),
                           "choice of a save in the background or without frozen weights", err);
}

static cz_status prepare(cz_engine *engine, const cz_save_options *options, bool is_direct,
                         bool *has_draft, cz_error *err)
{
    CZ_TRY(CZ_NEW(engine->saving.save, 1, err));
    cz_save *s = engine->saving.save;
    s->engine = engine;
    s->in_background = !is_direct;
    CZ_TRY(cz_save_capture(s, options, err));
    if (engine->rank == 0) {
        CZ_TRY(cz_lock_folder(engine->fs, s->options.dir, &s->lock, err));
        *has_draft = true;
        CZ_TRY(cz_tag_begin(engine->fs, s->options.dir, s->options.tag, err));
    }
    return is_direct ? cz_streams_finish(&engine->streams, err) : cz_snapshot_take(engine, err);
}

/* Collective. On CZ_OK the save is ready for its first job. */
static cz_status begin(cz_engine *engine, const cz_save_options *options, cz_error *err)
{
    cz_saving *saving = &engine->saving;
    bool is_direct = !options->background || engine->fs->is_serial;
    CZ_TRY(cz_comm_any(engine->comm, &is_direct, 1, err));
    if (!is_direct) {
        saving->wants_snapshot = true;
        CZ_TRY(cz_snapshot_reserve(engine, err));
        is_direct = !saving->snapshot.data;
    }

    bool has_draft = false;
    cz_status status = prepare(engine, options, is_direct, &has_draft, err);
    status = cz_comm_agree(engine->comm, status, err);
    if (status == CZ_OK)
        status = cz_comm_broadcast(engine->comm, &saving->save->manifest.save_id, sizeof(uint64_t),
                                   0, err);
    if (status != CZ_OK && has_draft)
        cz_remove_tree(engine->fs, saving->save->draft_dir, NULL);
    if (status != CZ_OK)
        forget(saving);
    return status;
}

static void launch(cz_engine *engine, double start_seconds)
{
    static const cz_save_ops ops = {advance, finish_reading, abandon};
    cz_saving *saving = &engine->saving;
    cz_save *s = saving->save;
    snprintf(saving->tag, sizeof saving->tag, "%s", s->options.tag);
    saving->in_flight = &ops;
    saving->result.state = CZ_SAVE_IN_FLIGHT;
    saving->result.tag = saving->tag;
    saving->result.n_steps = engine->step.n_steps;
    saving->result.in_background = s->in_background;
    s->start_seconds = start_seconds;
    s->is_rank_0s = cz_engine_n_ranks(engine) == 1;
    run(s, s->is_rank_0s ? lone_job : write_job);
}

static cz_status tell_failure(cz_saving *saving, cz_error *err)
{
    saving->is_failure_known = true;
    if (saving->failure.status != CZ_OK && err)
        *err = saving->failure;
    return saving->failure.status;
}

static void clear_result(cz_saving *saving)
{
    saving->result = (cz_save_result)CZ_SAVE_RESULT_INIT;
    saving->failure.status = CZ_OK;
}

cz_status cz_engine_save(cz_engine *engine, const cz_save_options *options, cz_error *err)
{
    cz_error unwanted;
    err = err ? err : &unwanted;
    cz_saving *saving = &engine->saving;
    CZ_TRY(cz_check_running(engine, err));
    CZ_TRY(cz_settle(engine, cz_end_pass(engine, CZ_BARRIER_SAVE), err));

    const double start_seconds = cz_seconds();
    CZ_TRY(cz_advance_save(engine, true, err));
    const cz_status earlier = saving->is_failure_known ? CZ_OK : tell_failure(saving, err);
    cz_error_prefix(earlier, err, "this save was not begun, to report on that of %s", saving->tag);
    clear_result(saving);
    CZ_TRY(earlier);

    cz_save_options own = CZ_SAVE_OPTIONS_INIT;
    CZ_TRY(read_options(engine, options, &own, err));
    CZ_TRY(begin(engine, &own, err));
    launch(engine, start_seconds);
    if (!saving->result.in_background)
        CZ_TRY(cz_advance_save(engine, true, err));
    saving->result.pause_seconds = cz_seconds() - start_seconds;
    return saving->in_flight ? CZ_OK : tell_failure(saving, err);
}

/* Collective. A save from a snapshot may still be committed after the engine has stopped. But a
 * rank that only learns of the failure here must return it, as the other ranks already have. */
static cz_status barrier_to_poll(cz_engine *engine, cz_error *err)
{
    if (!engine->failure.stopped)
        return cz_settle(engine, cz_end_pass(engine, CZ_BARRIER_POLL_SAVE), err);
    return cz_comm_is_broken(engine->comm) ? cz_check_running(engine, err) : CZ_OK;
}

cz_status cz_engine_poll_save(cz_engine *engine, bool wait, cz_save_result *result, cz_error *err)
{
    cz_saving *saving = &engine->saving;
    cz_status status = saving->in_flight ? barrier_to_poll(engine, err) : CZ_OK;
    if (status == CZ_OK)
        status = cz_advance_save(engine, wait, err);
    if (saving->result.state == CZ_SAVE_NONE)
        clear_result(saving);
    cz_sized_write(result, &saving->result);
    if (status != CZ_OK || saving->in_flight)
        return status;
    status = tell_failure(saving, err);
    clear_result(saving);
    return status;
}
