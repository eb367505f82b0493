/* The engine's struct, and which part of a flat parameter a rank holds. Four folders work on it:
 *
 *     engine/  create, engine                  from the options to an engine, and its end
 *              model_state, shard_buffer       a rank's weights, gradients and optimizer state
 *              allocate                        their memory
 *              working_memory, buffer_pool     the memory for the units in use
 *              streams, warm_up                the order of work on a GPU; NCCL's own memory
 *              state_io, master_io             exact values, in and out
 *              freeze                          changing the frozen set
 *              checks, ram_check               what the engine refuses
 *     step/    weights, all_gather             a unit's weights, to the caller
 *              gradients, reduce_scatter       a micro-batch's gradients, from the caller
 *              end_pass, accumulation          their sum over a step and the ranks
 *              early_reduce, gaps              the same in stages 0 and 1
 *              discard, unused                 tensors that end up without a gradient
 *              step                            the order of the optimizer's step
 *              clip_grad_norm, overflow        the norm, clipping and the overflow check
 *              hyperparams, segments, update   AdamW
 *              pipeline, tied_grads            pipeline stages
 *              negotiate, trace, phase         keeping the ranks in step
 *              serve, remote_read, host_gather what they ask of each other
 *              failure                         stopping them
 *     offload/ see offload.h                   the optimizer beside the device
 *     state/   load, loader, reload            from a table
 *              save*, saving, snapshot         to a checkpoint
 *              checksum, state_dict            a tensor's CRC; the engine as a table */
#ifndef CZ_ZERO_ENGINE_ENGINE_H
#define CZ_ZERO_ENGINE_ENGINE_H

#include <czero/engine.h>

#include "core/comm/comm.h"
#include "core/device/gpu.h"
#include "zero/engine/allocate.h"
#include "zero/engine/master_io.h"
#include "zero/engine/model_state.h"
#include "zero/engine/streams.h"
#include "zero/offload/offload.h"
#include "zero/state/saving.h"
#include "zero/step/failure.h"
#include "zero/step/hyperparams.h"
#include "zero/step/negotiate.h"
#include "zero/step/overflow.h"
#include "zero/step/pipeline.h"
#include "zero/step/step.h"

struct cz_engine {
    /* Where it runs. */
    const cz_fs *fs;
    const cz_device *host;
    const cz_gpu *gpu;       /* NULL on the CPU. */
    const cz_device *device; /* The GPU's, or else the host. */
    cz_streams streams;
    cz_optim_kernels kernels;      /* The device's. */
    cz_optim_kernels host_kernels; /* Offload's. */

    /* With which ranks. */
    cz_comm *comm;
    cz_comm *own_comm; /* Where the caller gave none. */
    size_t rank;
    cz_comm *dp_group; /* The ranks that shard the same parameters: `comm`, without a pipeline. */
    size_t dp_rank;
    cz_collectives collectives;

    /* What it trains. */
    bool evaluate_only;
    bool borrows_gradients; /* The flat parameters have no `accumulated`: see `lent_gradient`. */
    cz_settings settings;
    char *config_json;
    cz_params *params;
    cz_plan plan;

    /* The parts of engine/. */
    cz_flat_state *flats;
    cz_unit_state *units;
    cz_tensor_state *tensors;
    cz_engine_memory memory;
    cz_master_io master_io;

    /* The parts of step/. */
    cz_step_state step;
    cz_hyperparams hyperparams;
    cz_overflow overflow;
    cz_pipeline_buffers pipeline;
    cz_negotiation negotiation;
    cz_failure failure;

    /* The parts of offload/ and state/. */
    cz_offload offload;
    cz_saving saving;
};

/* What an engine takes from the system, and tests replace. */
typedef struct cz_seams {
    const cz_fs *fs;
    const cz_device *host;
    cz_status (*open_disk)(const char *dir, const cz_disk **out, cz_error *err); /* For NVMe. */
} cz_seams;

/* cz_engine_options, with the config resolved and the checkpoint opened. */
typedef struct cz_engine_setup {
    cz_seams seams;
    const cz_gpu *gpu;
    cz_comm *comm;
    const cz_settings *settings;
    const char *config_json;
    const cz_params *params;
    cz_table *weights;
    const cz_ckpt *resumed; /* If `weights` is its table, to continue from. */
    cz_allocator allocator;
    const char *spill_dir;
    size_t caller_nbytes;
    bool evaluate_only;
    bool reserve_snapshot;
    size_t handover_nbytes;
    size_t max_gpu_nbytes;
    bool lends_gradients;
    size_t max_retained_nbytes;
} cz_engine_setup;

/* Collective. `err` must not be NULL. */
cz_status cz_engine_build(const cz_engine_setup *setup, cz_engine **out, cz_error *err);

/* Where a flat parameter starts in its unit's `gathered` buffer. */
static inline void *cz_gathered_flat(const cz_engine *engine, size_t flat)
{
    const size_t unit = flat / CZ_FLATS_PER_UNIT;
    const size_t first = cz_flat_index(unit, false);
    return (char *)engine->units[unit].gathered +
           (flat == first ? 0 : cz_whole_nbytes(&engine->plan, first));
}

static inline size_t cz_engine_n_ranks(const cz_engine *engine)
{
    return cz_comm_n_ranks(engine->comm);
}

/* Whether a step leaves offload's update running. Several ranks must agree on its outcome before
 * they all-gather the weights. */
static inline bool cz_overlaps_update(const cz_engine *engine)
{
    return cz_plan_offloads(&engine->plan) && cz_engine_n_ranks(engine) == 1 &&
           !engine->settings.waits_for_update;
}

/* This rank's shard of a flat parameter. It is empty unless its pipeline stage has the unit. */
static inline cz_range cz_engine_shard(const cz_engine *engine, size_t flat)
{
    const bool is_held = engine->plan.flats[flat].is_held;
    return is_held ? cz_plan_shard(&engine->plan, flat, engine->dp_rank) : (cz_range){0, 0};
}

/* The same, but empty unless this pipeline stage is the home. So each element has one owner. */
static inline cz_range cz_owned_shard(const cz_engine *engine, size_t flat)
{
    const bool is_home = engine->plan.flats[flat].home == engine->plan.pipeline_stage;
    return is_home ? cz_engine_shard(engine, flat) : (cz_range){0, 0};
}

/* The part of a trainable flat parameter that this rank updates. */
static inline cz_range cz_updated_range(const cz_engine *engine, size_t flat)
{
    const cz_plan *plan = &engine->plan;
    const bool is_whole = plan->flats[flat].is_held && !plan->shards_state;
    return is_whole ? cz_plan_whole(plan, flat) : cz_engine_shard(engine, flat);
}

/* A tensor's accumulated gradient, from a position of its flat parameter on. `flat` is that one's
 * state, or offload's window on it. */
static inline void *cz_accumulated_at(const cz_engine *engine, const cz_flat_state *flat,
                                      size_t tensor, size_t position)
{
    if (!engine->borrows_gradients)
        return cz_shard_buffer_at(&flat->accumulated, position);
    return cz_element(engine->tensors[tensor].lent_gradient, engine->plan.accumulation_dtype,
                      position - engine->plan.places[tensor].range.begin);
}

/* Whether several pipeline stages hold it. */
static inline bool cz_is_flat_tied(const cz_engine *engine, size_t flat)
{
    const cz_stage_set stages = cz_unit_stages(engine->params, flat / CZ_FLATS_PER_UNIT);
    return (stages & (stages - 1)) != 0;
}

/* Whether this pipeline stage holds the flat parameter, and a tensor of it has a gradient in this
 * step. */
static inline bool cz_is_flat_used(const cz_engine *engine, size_t flat)
{
    const cz_flat_param *planned = &engine->plan.flats[flat];
    for (size_t i = 0; planned->is_held && i < planned->n_tensors; i++) {
        if (engine->step.used[planned->tensors[i]])
            return true;
    }
    return false;
}

#endif
