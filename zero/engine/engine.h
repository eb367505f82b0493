/* The engine's state, which the files of this folder share:
 *
 *     engine.c    builds and destroys it           rounds.c   keeps the ranks in step
 *     allocate.c  its memory                       pass.c     weights out, gradients in
 *     load.c      fills it from a table            step.c     the update
 *     exact.c     its full-precision values        notice.c   overflow and unused tensors
 *     live.c      shows it as a table              offload.c  the optimizer beside a GPU
 *     save.c      writes a checkpoint              freeze.c   moves it to another frozen set
 *     create.c    reads the public options         numbers.c  each group's rate and the like
 *     snapshot.c  a copy of the state for a save   reload.c   loads over the values that it has
 *     checksum.c  of a tensor, over the ranks      pipeline.c micro-batches through the stages
 *     shared.c    units on several stages          discard.c  takes gradients back */
#ifndef CZ_ZERO_ENGINE_ENGINE_H
#define CZ_ZERO_ENGINE_ENGINE_H

#include <czero/engine.h>
#include <stdlib.h>

#include "ckpt/formats/native/manifest.h"
#include "core/comm/comm.h"
#include "core/device/gpu.h"
#include "zero/engine/buffer_pool.h"
#include "zero/engine/streams.h"
#include "zero/state/saving.h"
#include "zero/step/offload.h"
#include "zero/step/pipeline.h"

/* Tensors move between files and the device in chunks of this many elements. */
#define CZ_CHUNK_NUMEL (CZ_MIB / sizeof(float))

typedef struct cz_flat_state {
    cz_shard_buffer weights;

    /* The rest is for trainable spans. */
    /* A slot, with what the caller has given since the last reduce, unless that goes to `sum`. */
    cz_shard_buffer gradients;
    cz_shard_buffer sum;
    bool has_sum; /* A sharded `sum` holds something. Otherwise see each tensor's `summed`. */
    cz_shard_buffer state[CZ_N_ROLES]; /* The moments, and the master if the plan has masters. */
} cz_flat_state;

typedef struct cz_unit_state {
    size_t n_acquires;
    /* Where weights are sharded: a slot with both spans, while it is acquired or prefetched. */
    void *gathered;
    cz_event *arrived; /* The last gather into its weights. */
} cz_unit_state;

typedef struct cz_tensor_state {
    bool written; /* Its part of `gradients` holds something. */
    bool summed;  /* Its part of a `sum` that is not sharded holds something. */
    bool named;   /* A notice has called it unused. */
    uint64_t n_updates;
} cz_tensor_state;

struct cz_engine {
    const cz_fs *fs;
    const cz_device *host;
    const cz_gpu *gpu;       /* NULL on the CPU. */
    const cz_device *device; /* The GPU's, or else the host. */
    cz_allocator allocator;  /* The caller's, unless it has no `take`. */
    cz_streams streams;
    cz_optim_kernels kernels; /* For where the state lives. */
    cz_collectives collectives;
    cz_comm *comm;
    cz_comm *own_comm; /* Where the caller gave none. */
    size_t rank;
    cz_comm *dp_group; /* The ranks of its pipeline stage, over which the spans are cut. */
    size_t replica;    /* Its rank among them. */
    cz_comm *group; /* Who joins a round: `dp_group` during a pipeline's pass, and else `comm`. */
    cz_handover handover;

    bool evaluate_only;
    cz_settings settings;
    char *config_json;
    cz_params *params;
    cz_plan plan;

    cz_flat_state *flats;
    cz_tensor_state *tensors;
    cz_unit_state *units;
    bool *used; /* By tensor: a gradient was asked for in this step. */
    cz_buffer_pool gather_pool;
    cz_buffer_pool gradient_pool;
    cz_offload offload;
    bool pinning_refused;
    /* With several ranks, a bool a tensor, on the device: this rank gave a non-finite gradient. */
    cz_buffer overflowed;

    uint64_t n_steps;
    uint64_t n_skipped;
    uint64_t n_updates;
    cz_loss_scale loss_scale;
    cz_update_numbers *set_hyperparams; /* By group: the caller's, unless their `size` is 0. */
    size_t n_hopeless_steps; /* Overflows in a row that no lower loss scale could mend. */
    char notice[1024];

    /* The frozen tensors' exact values, as fp32 shares, if the weights' type would round them. */
    cz_file *spill;
    char *spill_dir;
    uint64_t run_id;
    bool froze_trained; /* See cz_run_state. */
    cz_saving saving;

    /* Set aside at the start, so that a step or a round cannot run out of host memory. */
    struct cz_request *requests;         /* By rank. */
    cz_segment *segments;                /* By tensor. */
    double *sums_of_squares;             /* By tensor. */
    cz_update_numbers *step_hyperparams; /* By group. */
    bool *flags;                         /* By tensor. */
    struct cz_culprit *culprits;         /* By rank. */
    float *chunks[2];                    /* [CZ_CHUNK_NUMEL] each. */

    bool stopped;
    bool is_bystander; /* Another rank's failure stopped it, and is told when the pass ends. */
    cz_error failure;  /* Why, once stopped. Calls that may stop the engine report into this. */
};

/* What an engine takes from the system, and tests replace. */
typedef struct cz_seams {
    const cz_fs *fs;
    const cz_device *host;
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
} cz_engine_setup;

/* Collective. `err` must not be NULL. */
cz_status cz_engine_build(const cz_engine_setup *setup, cz_engine **out, cz_error *err);

/* Collective. Fails, naming `what`, unless all ranks have the same hash of it. */
cz_status cz_require_same(cz_engine *engine, uint64_t hash, const char *what, cz_error *err);

/* Where a span starts in its unit's `gathered` slot. */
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

/* Empty unless this stage holds the span. */
static inline cz_range cz_engine_shard(const cz_engine *engine, size_t flat)
{
    const bool is_held = engine->plan.flats[flat].is_held;
    return is_held ? cz_plan_shard(&engine->plan, flat, engine->replica) : (cz_range){0, 0};
}

/* Empty unless it is also the span's home. Each element is then owned by one rank of all. */
static inline cz_range cz_owned_shard(const cz_engine *engine, size_t flat)
{
    const bool is_home = engine->plan.flats[flat].home == engine->plan.pipeline_stage;
    return is_home ? cz_engine_shard(engine, flat) : (cz_range){0, 0};
}

/* The part of a trainable span that this rank updates. */
static inline cz_range cz_updated_range(const cz_engine *engine, size_t flat)
{
    const cz_plan *plan = &engine->plan;
    const bool is_whole = plan->flats[flat].is_held && !plan->shards_state;
    return is_whole ? cz_plan_whole(plan, flat) : cz_engine_shard(engine, flat);
}

static inline bool cz_is_flat_shared(const cz_engine *engine, size_t flat)
{
    const cz_stage_set stages = cz_unit_stages(engine->params, flat / CZ_FLATS_PER_UNIT);
    return (stages & (stages - 1)) != 0;
}

/* Whether this stage holds the span, and a tensor of it has a gradient in this step. */
static inline bool cz_is_flat_used(const cz_engine *engine, size_t flat)
{
    const cz_flat_param *planned = &engine->plan.flats[flat];
    for (size_t i = 0; planned->is_held && i < planned->n_tensors; i++) {
        if (engine->used[planned->tensors[i]])
            return true;
    }
    return false;
}

/* Where a trainable span keeps a role in fp32. */
static inline const cz_shard_buffer *cz_state_buffer(const cz_flat_state *flat, cz_role role)
{
    return cz_shard_buffer_exists(&flat->state[role]) ? &flat->state[role] : &flat->weights;
}

/* allocate.c. Free these also after a failure. */

/* Host memory that a GPU copies from or to. It is pinned unless the system refuses that. */
cz_status cz_alloc_pinned(cz_engine *engine, size_t nbytes, cz_buffer *out, cz_error *err);

/* A span's weights and state, with zeros where this rank is to fill them. */
cz_status cz_flat_alloc(cz_engine *engine, size_t index, cz_error *err);
void cz_flat_free(const cz_engine *engine, size_t index, cz_flat_state *flat);

/* A unit's `gathered` memory, for the stream `comm` to fill. Giving it back accepts none. */
cz_status cz_gathered_take(cz_engine *engine, size_t unit, cz_error *err);
cz_status cz_gathered_give(cz_engine *engine, size_t unit, cz_stream *last_user, cz_error *err);

/* The plan's slots, and the offload's staging. */
cz_status cz_working_memory_alloc(cz_engine *engine, cz_error *err);
void cz_working_memory_free(cz_engine *engine);

/* shared.c */

/* Collective, once each stage has summed its own gradients: adds up those of shared units. */
cz_status cz_sum_shared(cz_engine *engine, cz_error *err);

/* load.c */

/* Collective. Fills a new engine, whose memory is allocated, from the setup's table. */
cz_status cz_engine_fill(cz_engine *engine, const cz_engine_setup *setup, cz_error *err);

/* exact.c */

/* The type that holds a span's values exactly. */
cz_dtype cz_exact_dtype(const cz_engine *engine, bool frozen);

/* Reads at most a chunk of one tensor, within this rank's share, into host memory in the exact
 * type. It overwrites `chunks[1]`. */
cz_status cz_read_exact(cz_engine *engine, size_t flat, cz_role role, cz_range range, void *dst,
                        cz_error *err);

/* The same for a frozen span, on any thread, while the engine has a snapshot. It overwrites
 * `scratch`, which is as large as `dst`. */
cz_status cz_read_frozen_aside(const cz_engine *engine, size_t flat, cz_range range, void *dst,
                               void *scratch, cz_error *err);

/* The reverse, from `chunks[0]`: puts the values wherever this rank keeps them, or their rounding.
 * It overwrites `chunks[1]`. */
cz_status cz_store_exact(cz_engine *engine, size_t index, cz_role role, cz_range range,
                         cz_error *err);

/* Stores what differs in a tensor's whole `weights`, on the device. It overwrites both chunks. */
cz_status cz_take_over_weights(cz_engine *engine, size_t tensor, const void *weights,
                               cz_error *err);

/* The part of a tensor that this rank must be given. The rest of its weights is spread later. */
cz_range cz_stored_range(const cz_engine *engine, size_t tensor);

#endif
