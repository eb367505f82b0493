/* Where every tensor lies and what every rank keeps: a pure function of the declarations, the
 * settings, the pipeline stage, the number of its ranks and the kind of device.
 *
 * A unit's trainable tensors lie end to end in one flat parameter ("flat" in names), and its frozen
 * ones in another. A flat parameter is padded, and cut into one equal shard for each rank.
 * Positions count elements from the start of a flat parameter.
 *
 * The plan lays out the flat parameters of all pipeline stages. The first pipeline stage that holds
 * one is its home, where it counts in the norm and is saved. */
#ifndef CZ_ZERO_PLAN_PLAN_H
#define CZ_ZERO_PLAN_PLAN_H

#include "core/comm/collectives.h"
#include "core/numbers.h"
#include "optim/blocks.h"
#include "zero/config/settings.h"
#include "zero/plan/params.h"

#define CZ_FLATS_PER_UNIT 2
#define CZ_N_PLANNED_BUFFERS 3
#define CZ_N_STAGING_SLOTS 4

/* Positions [begin, end). */
typedef struct cz_range {
    size_t begin;
    size_t end;
} cz_range;

static inline size_t cz_range_numel(cz_range range)
{
    return range.end - range.begin;
}

static inline cz_range cz_overlap(cz_range a, cz_range b)
{
    const size_t begin = cz_max(a.begin, b.begin);
    return (cz_range){begin, cz_max(begin, cz_min(a.end, b.end))};
}

typedef enum cz_location {
    CZ_ON_DEVICE = 0, /* Where the model runs, be that a GPU or the CPU. */
    CZ_ON_HOST,       /* In RAM, beside a GPU. */
    CZ_ON_DISK,
} cz_location;

typedef struct cz_flat_param {
    bool frozen;
    size_t *tensors; /* In the order in which they lie. */
    size_t n_tensors;
    size_t shard_numel;
    bool is_held; /* By this pipeline stage. */
    size_t home;
    /* Where its shard starts among the shards of its kind, trainable or frozen: among all that this
     * pipeline stage holds, and among all with the same home. */
    size_t held_offset;
    size_t saved_offset;

    cz_location weight_location;
    cz_location state_location;
    cz_location gradient_location; /* Of the accumulated gradient, which is never on the disk. */
} cz_flat_param;

typedef struct cz_place {
    size_t flat;
    cz_range range;
} cz_place;

typedef struct cz_plan {
    size_t pipeline_stage;
    size_t n_ranks;
    bool on_gpu;
    cz_dtype weight_dtype;
    cz_dtype accumulation_dtype;
    bool has_8bit_state;
    /* What a rank keeps only a shard of. With one rank these are true only for what is offloaded,
     * which moves as shards do. */
    bool shards_state;
    bool shards_gradients;
    bool shards_weights;
    /* Where offload takes them. Those of the flat parameters that the ratio spares stay on the
     * device. */
    cz_location state_location;
    cz_location weight_location;
    /* The caller writes straight into the accumulated gradient, which is whole and of the same
     * type. */
    bool accumulates_in_place;
    cz_route route; /* Of the gradients, in a reduction. */

    cz_flat_param *flats; /* Unit by unit, the trainable one first. Any may be empty. */
    size_t n_flats;
    cz_place *places; /* By tensor. */
    size_t *order;    /* The `tensors` of all flat parameters. */

    size_t first_trainable_pipeline_stage; /* Or SIZE_MAX. */
    size_t trainable_numel;                /* Of the whole model. */
    size_t trainable_shard_numel;          /* Of all that is held, padding included. */
    size_t frozen_shard_numel;
    size_t saved_numel[CZ_FLATS_PER_UNIT]; /* Those two, of what has its home here. */

    /* By unit: where it lies among the retained ones (retention.h), or SIZE_MAX. */
    size_t *retained_offsets;
    size_t retained_nbytes;

    /* Sizes of the buffers for the other units in use; 0 for none. One is for the largest tied
     * unit, which a model holds beside others. The rest take turns: one on the CPU, and two on a
     * GPU. */
    size_t gather_buffer_nbytes[CZ_N_PLANNED_BUFFERS];
    size_t gradient_buffer_nbytes[CZ_N_PLANNED_BUFFERS];
    size_t window_numel;   /* The most that offload updates at once; 0 if it updates nothing. */
    size_t slot_nbytes;    /* Of each of its staging slots, which holds a window. */
    size_t swap_nbytes;    /* Staging for a unit's weights, on their way from the disk. */
    size_t receive_nbytes; /* See cz_downloads. */
    size_t scratch_nbytes; /* For collectives. */
    size_t flags_nbytes;   /* For telling on which rank a gradient overflowed. */

    /* What each rank holds for the whole run, by purpose. */
    size_t weight_nbytes;
    size_t gradient_nbytes;
    size_t state_nbytes;
    size_t working_nbytes; /* Buffers, staging, and a GPU's scratch. */
    /* The same, by place. */
    size_t gpu_nbytes;
    size_t host_nbytes;
    size_t disk_nbytes;
    size_t offloaded_numel; /* The part of `trainable_shard_numel` that offload updates. */
    size_t snapshot_nbytes; /* More on the host, if it saves in the background. */
} cz_plan;

/* Clear the plan also after a failure. */
cz_status cz_plan_make(const cz_params *params, const cz_settings *settings, size_t pipeline_stage,
                       size_t n_ranks, bool on_gpu, cz_plan *out, cz_error *err);
void cz_plan_clear(cz_plan *plan);

/* What a trainable element costs where nothing is sharded or offloaded: its weight, accumulated
 * gradient and state. */
double cz_trainable_element_nbytes(const cz_settings *settings);

/* With 8-bit state, the array of masters holds what the blocks add their 8 bits to. */
static inline cz_dtype cz_master_dtype(const cz_plan *plan)
{
    return plan->has_8bit_state ? plan->weight_dtype : CZ_FP32;
}

/* False where the weights serve as the array of masters. */
static inline bool cz_has_masters(const cz_plan *plan, const cz_flat_param *flat)
{
    const bool is_apart = plan->on_gpu && flat->weight_location == CZ_ON_DEVICE &&
                          flat->state_location != CZ_ON_DEVICE;
    return is_apart || cz_master_dtype(plan) != plan->weight_dtype;
}

static inline bool cz_plan_offloads(const cz_plan *plan)
{
    return plan->state_location != CZ_ON_DEVICE || plan->weight_location != CZ_ON_DEVICE;
}

static inline bool cz_plan_has_disk(const cz_plan *plan)
{
    return plan->state_location == CZ_ON_DISK || plan->weight_location == CZ_ON_DISK;
}

/* Whether offload updates a trainable flat parameter, rather than the device. */
static inline bool cz_is_offloaded(const cz_flat_param *flat)
{
    return !flat->frozen &&
           (flat->state_location != CZ_ON_DEVICE || flat->weight_location != CZ_ON_DEVICE);
}

/* The state of a whole number of blocks. */
size_t cz_state_nbytes(const cz_plan *plan, size_t numel, bool with_masters);

static inline size_t cz_flat_index(size_t unit, bool frozen)
{
    return unit * CZ_FLATS_PER_UNIT + frozen;
}

static inline bool cz_unit_trains(const cz_plan *plan, size_t unit)
{
    return plan->flats[cz_flat_index(unit, false)].shard_numel > 0;
}

static inline bool cz_is_retained(const cz_plan *plan, size_t unit)
{
    return plan->retained_offsets[unit] != SIZE_MAX;
}

static inline cz_range cz_plan_shard(const cz_plan *plan, size_t flat, size_t rank)
{
    const size_t numel = plan->flats[flat].shard_numel;
    return (cz_range){rank * numel, (rank + 1) * numel};
}

static inline cz_range cz_plan_whole(const cz_plan *plan, size_t flat)
{
    return (cz_range){0, plan->n_ranks * plan->flats[flat].shard_numel};
}

/* The rank, in the whole world, that saves the first shard of a flat parameter. */
static inline size_t cz_first_owner(const cz_plan *plan, size_t flat)
{
    return plan->flats[flat].home * plan->n_ranks;
}

/* Of a whole flat parameter, or of both of a unit's, in the weights' type. */
size_t cz_whole_nbytes(const cz_plan *plan, size_t flat);
size_t cz_unit_nbytes(const cz_plan *plan, size_t unit);

#endif
