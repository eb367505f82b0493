/* Another frozen set is another plan. The tensors of each unit that changes move to their new
 * places and owners, a chunk at a time; the other units keep their memory. */
#include <assert.h>
#include <string.h>

#include "core/memory.h"
#include "zero/engine/allocate.h"
#include "zero/engine/checks.h"
#include "zero/engine/engine.h"
#include "zero/engine/master_io.h"
#include "zero/engine/ram_check.h"
#include "zero/engine/streams.h"
#include "zero/engine/working_memory.h"
#include "zero/plan/memory_estimate.h"
#include "zero/state/saving.h"
#include "zero/state/snapshot.h"
#include "zero/step/all_gather.h"
#include "zero/step/end_pass.h"
#include "zero/step/failure.h"
#include "zero/step/negotiate.h"

typedef struct move {
    cz_engine *engine;
    /* The engine as it was, to read from. It owns only its plan, its flat parameters and its spill
     * file. */
    cz_engine old;
    /* This rank's first failure. It goes on passing chunks, so that no other rank waits for it. */
    cz_status status;
} move;

static bool was_frozen(const move *m, size_t tensor)
{
    return m->old.plan.flats[m->old.plan.places[tensor].flat].frozen;
}

static bool is_frozen(const move *m, size_t tensor)
{
    return m->engine->plan.flats[m->engine->plan.places[tensor].flat].frozen;
}

static bool has_changed(const cz_plan *old, const cz_plan *plan, size_t unit)
{
    const cz_flat_param *before = &old->flats[cz_flat_index(unit, true)];
    const cz_flat_param *now = &plan->flats[cz_flat_index(unit, true)];
    return before->n_tensors != now->n_tensors ||
           memcmp(before->tensors, now->tensors, now->n_tensors * sizeof *now->tensors) != 0;
}

/* Stores the chunk that has arrived, in a type that may be narrower than the new place's. */
static cz_status store_chunk(cz_engine *engine, size_t flat, cz_role role, cz_range range,
                             cz_dtype dtype, cz_error *err)
{
    const size_t numel = cz_range_numel(range);
    if (dtype != cz_exact_dtype(engine, engine->plan.flats[flat].frozen)) {
        memcpy(engine->master_io.chunks[1], engine->master_io.chunks[0],
               numel * cz_dtype_nbytes(dtype));
        cz_convert(engine->master_io.chunks[0], CZ_FP32, engine->master_io.chunks[1], dtype, numel);
    }
    return cz_store_exact(engine, flat, role, range, err);
}

/* Moves the elements from `*done` on, as far as they have one old and one new owner. */
static cz_status move_chunk(move *m, size_t tensor, cz_role role, size_t *done, cz_error *err)
{
    cz_engine *engine = m->engine;
    const cz_place *from = &m->old.plan.places[tensor];
    const cz_place *to = &engine->plan.places[tensor];
    const size_t src = from->range.begin + *done;
    const size_t dst = to->range.begin + *done;
    const size_t src_shard_numel = m->old.plan.flats[from->flat].shard_numel;
    const size_t dst_shard_numel = engine->plan.flats[to->flat].shard_numel;
    const size_t numel = cz_min(
        cz_min(CZ_CHUNK_NUMEL, to->range.end - dst),
        cz_min(src_shard_numel - src % src_shard_numel, dst_shard_numel - dst % dst_shard_numel));
    const size_t giver = src / src_shard_numel;
    const size_t taker = dst / dst_shard_numel;
    const bool all_take = !is_frozen(m, tensor) && !engine->plan.shards_state;
    const cz_dtype dtype = cz_exact_dtype(&m->old, was_frozen(m, tensor));
    const size_t nbytes = numel * cz_dtype_nbytes(dtype);
    void *chunk = engine->master_io.chunks[0];
    *done += numel;

    if (giver == engine->dp_rank && m->status == CZ_OK)
        m->status =
            cz_read_exact(&m->old, from->flat, role, (cz_range){src, src + numel}, chunk, err);
    if (all_take)
        CZ_TRY(cz_comm_broadcast(engine->dp_group, chunk, nbytes, giver, err));
    else if (giver != taker)
        CZ_TRY(cz_comm_move(engine->dp_group, chunk, giver, chunk, taker, nbytes, err));
    if ((all_take || taker == engine->dp_rank) && m->status == CZ_OK)
        m->status = store_chunk(engine, to->flat, role, (cz_range){dst, dst + numel}, dtype, err);
    return CZ_OK;
}

static cz_status move_flat(move *m, size_t index, cz_error *err)
{
    cz_engine *engine = m->engine;
    const cz_flat_param *flat = &engine->plan.flats[index];
    for (size_t i = 0; i < flat->n_tensors; i++) {
        const size_t tensor = flat->tensors[i];
        const bool keeps_state = !flat->frozen && !was_frozen(m, tensor);
        if (!keeps_state)
            engine->tensors[tensor] = (cz_tensor_state){0};
        for (cz_role role = 0; flat->is_held && role < (keeps_state ? CZ_N_ROLES : 1); role++) {
            for (size_t done = 0; done < engine->params->tensors[tensor].numel;)
                CZ_TRY(move_chunk(m, tensor, role, &done, err));
        }
    }
    return CZ_OK;
}

/* Collective. */
static cz_status rebuild_unit(move *m, size_t unit, cz_error *err)
{
    cz_engine *engine = m->engine;
    const size_t first = cz_flat_index(unit, false);
    for (size_t i = first; i < first + CZ_FLATS_PER_UNIT && m->status == CZ_OK; i++)
        m->status = cz_flat_alloc(engine, i, err);
    CZ_TRY(cz_stop_together(engine, m->status));
    for (size_t i = first; i < first + CZ_FLATS_PER_UNIT; i++)
        CZ_TRY(move_flat(m, i, err));
    for (size_t i = first; i < first + CZ_FLATS_PER_UNIT; i++)
        cz_flat_free(engine, i, &m->old.flats[i]);
    CZ_TRY(cz_stop_together(engine, m->status));

    CZ_TRY(cz_follow(&engine->streams, engine->streams.comm, engine->streams.compute, err));
    for (size_t i = first; i < first + CZ_FLATS_PER_UNIT && !engine->plan.shards_weights; i++)
        CZ_TRY(cz_all_gather_weights(engine, i, err));
    return CZ_OK;
}

/* Its frozen values go into the new spill file, from each rank's own shard. */
static cz_status keep_unit(move *m, size_t unit, cz_error *err)
{
    const size_t first = cz_flat_index(unit, false);
    memcpy(&m->engine->flats[first], &m->old.flats[first],
           CZ_FLATS_PER_UNIT * sizeof *m->old.flats);
    const cz_status status =
        m->engine->master_io.spill ? move_flat(m, cz_flat_index(unit, true), err) : CZ_OK;
    memset(&m->old.flats[first], 0, CZ_FLATS_PER_UNIT * sizeof *m->old.flats);
    return status;
}

/* The offload ratio may now give other locations to units whose tensors stay as they are. This
 * moves those that leave the device, which are still in the old engine, or else those that come. */
static void relocate_units(move *m, bool leaving, cz_error *err)
{
    cz_engine *engine = m->engine;
    for (size_t unit = 0; unit < engine->params->n_units && m->status == CZ_OK; unit++) {
        const size_t flat = cz_flat_index(unit, false);
        const cz_flat_param *before = &m->old.plan.flats[flat];
        if (!has_changed(&m->old.plan, &engine->plan, unit) && cz_is_offloaded(before) != leaving &&
            cz_is_offloaded(&engine->plan.flats[flat]) == leaving)
            m->status = cz_flat_relocate(engine, flat, before,
                                         leaving ? &m->old.flats[flat] : &engine->flats[flat], err);
    }
}

/* Collective. */
static cz_status move_units(move *m, cz_error *err)
{
    cz_engine *engine = m->engine;
    const cz_plan *old = &m->old.plan;
    const cz_plan *plan = &engine->plan;
    m->status = cz_streams_finish(&engine->streams, err);
    cz_working_memory_free(engine);
    /* Shrinking first keeps the peak near the larger of the two plans. */
    relocate_units(m, true, err);
    for (int grows = 0; grows <= 1; grows++) {
        for (size_t unit = 0; unit < engine->params->n_units; unit++) {
            const size_t flat = cz_flat_index(unit, false);
            if ((plan->flats[flat].shard_numel > old->flats[flat].shard_numel) != grows)
                continue;
            CZ_TRY(has_changed(old, plan, unit) ? rebuild_unit(m, unit, err)
                                                : keep_unit(m, unit, err));
        }
    }
    relocate_units(m, false, err);
    if (m->status == CZ_OK)
        m->status = cz_working_memory_alloc(engine, err);
    return cz_stop_together(engine, m->status);
}

/* What the engine is to have next. Making it changes nothing. */
typedef struct proposal {
    cz_params *params;
    cz_plan plan;
    cz_flat_state *flats;
    cz_file *spill;
} proposal;

static void clear_proposal(const cz_engine *engine, proposal *p)
{
    for (size_t i = 0; p->flats && i < p->plan.n_flats; i++)
        cz_flat_free(engine, i, &p->flats[i]);
    free(p->flats);
    cz_file_close(p->spill);
    cz_plan_clear(&p->plan);
    cz_params_destroy(p->params);
}

/* Whether some frozen value will be finer than the weights' type. */
static bool needs_spill(const cz_engine *engine, const cz_params *next)
{
    for (size_t i = 0; i < next->n_tensors && engine->settings.weight_dtype != CZ_FP32; i++) {
        const bool is_fine = engine->master_io.spill || !engine->params->tensors[i].frozen;
        if (next->tensors[i].frozen && next->tensors[i].numel > 0 && is_fine)
            return true;
    }
    return false;
}

static cz_status propose(const cz_engine *engine, const cz_freeze_change *changes, size_t n_changes,
                         proposal *p, cz_error *err)
{
    if (engine->evaluate_only)
        return cz_fail(err, CZ_ERR_ARGUMENT, "an engine that is evaluate_only keeps all frozen");
    CZ_TRY(cz_check_between_steps(engine, "freeze or unfreeze", err));
    CZ_TRY(cz_params_copy(engine->params, &p->params, err));
    for (size_t i = 0; i < n_changes; i++)
        CZ_TRY(cz_params_freeze(p->params, changes[i].name, changes[i].frozen, err));
    CZ_TRY(cz_plan_make(p->params, &engine->settings, engine->plan.pipeline_stage,
                        engine->plan.n_ranks, engine->gpu != NULL, &p->plan, err));
    if (p->plan.trainable_numel == 0)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "nothing would be left to train; leave at least one parameter trainable");
    CZ_TRY(CZ_NEW(p->flats, p->plan.n_flats, err));
    if (!needs_spill(engine, p->params))
        return CZ_OK;
    return cz_file_create_unnamed(engine->fs, engine->master_io.spill_dir, &p->spill, err);
}

/* What the plan adds, and the largest unit that is held twice on the way. */
static size_t more_host_nbytes(const cz_engine *engine, const cz_plan *plan)
{
    size_t twice_nbytes = 0;
    for (size_t unit = 0; unit < engine->params->n_units; unit++) {
        const cz_holdings before = cz_unit_holdings(&engine->plan, unit);
        const cz_holdings after = cz_unit_holdings(plan, unit);
        const size_t nbytes = cz_min(cz_holdings_total(before.host), cz_holdings_total(after.host));
        if (has_changed(&engine->plan, plan, unit))
            twice_nbytes = cz_max(twice_nbytes, nbytes);
    }
    const size_t added_nbytes =
        plan->host_nbytes - cz_min(plan->host_nbytes, engine->plan.host_nbytes);
    return added_nbytes + twice_nbytes;
}

/* Collective. The proposal is left with what the engine had before. */
static cz_status adopt(cz_engine *engine, proposal *p)
{
    move m = {.engine = engine, .old = *engine};
    for (size_t i = 0; i < engine->params->n_tensors; i++) {
        engine->params->tensors[i].frozen = p->params->tensors[i].frozen;
        engine->saving.froze_trained |=
            p->params->tensors[i].frozen && engine->tensors[i].n_updates > 0;
    }
    engine->plan = p->plan;
    engine->flats = p->flats;
    engine->master_io.spill = p->spill;
    *p = (proposal){p->params, m.old.plan, m.old.flats, m.old.master_io.spill};
    return move_units(&m, &engine->failure.error);
}

cz_status cz_engine_freeze(cz_engine *engine, const cz_freeze_change *changes, size_t n_changes,
                           cz_error *err)
{
    cz_error unwanted;
    err = err ? err : &unwanted;
    CZ_TRY(cz_check_running(engine, err));
    CZ_TRY(cz_settle(engine, cz_end_pass(engine, CZ_BARRIER_FREEZE), err));

    proposal p = {0};
    cz_status status;
    CZ_TRY_CLEANUP(cz_comm_agree(engine->comm, propose(engine, changes, n_changes, &p, err), err));
    assert(p.params && p.flats);
    const uint64_t hash = cz_params_hash(p.params);
    CZ_TRY_CLEANUP(cz_require_same(engine, hash, "frozen tensors", err));
    if (hash == cz_params_hash(engine->params))
        goto cleanup;
    CZ_TRY_CLEANUP(cz_advance_save(engine, true, err));
    cz_snapshot_free(engine); /* It has the old plan's size, and the move may need its room. */
    CZ_TRY_CLEANUP(cz_check_ram(engine, more_host_nbytes(engine, &p.plan), err));
    CZ_TRY_CLEANUP(cz_settle(engine, adopt(engine, &p), err));
    if (engine->saving.wants_snapshot)
        status = cz_settle(engine, cz_snapshot_reserve(engine, &engine->failure.error), err);

cleanup:
    clear_proposal(engine, &p);
    return status;
}
