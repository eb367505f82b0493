/* What a run takes, known before anything is allocated. It needs no GPU, data or weights. */
#ifndef CZ_TRAIN_SETUP_FOOTPRINT_H
#define CZ_TRAIN_SETUP_FOOTPRINT_H

#include "train/model/model.h"
#include "train/setup/inputs.h"
#include "zero/plan/memory_estimate.h"
#include "zero/plan/traffic.h"

/* The largest micro-batch. It may have no rows. */
typedef struct cz_batch_size {
    size_t n_rows;
    size_t row_length;
} cz_batch_size;

static inline cz_batch_size cz_batch_size_of(cz_train_task task, size_t n_examples,
                                             size_t row_length)
{
    return (cz_batch_size){n_examples * cz_task_rows_an_example(task), row_length};
}

/* What depends on the GPU's free memory: see tuning.h. All zeros change nothing. */
typedef struct cz_tuning {
    size_t max_head_chunk; /* cz_model's. */
    size_t n_merged;       /* The micro-batches that go through the model together, as one pass. */
    size_t max_gpu_nbytes; /* cz_engine_options', as is the next. */
    size_t max_retained_nbytes;
} cz_tuning;

typedef struct cz_workload {
    const cz_inputs *inputs; /* Its options, model and phases, from the current one on. */
    const cz_params *params;
    cz_settings settings;
    bool names_accumulation_dtype; /* Its config does. */
    bool names_state_format;       /* Its config's file does, so no flag can change that. */
    uint64_t n_steps;              /* Phases that begin later do not count. */
    size_t pipeline_stage;
    size_t n_ranks; /* Of that pipeline stage. */
    size_t n_threads;
    bool on_gpu;
    bool gpu_has_bf16;
    bool checkpointing;
    bool snapshots; /* It saves in the background. */
    cz_batch_size train;
    cz_batch_size eval;
    size_t max_train_rows; /* Those of the data, or 0 if that is not known. */
    /* Whether each nvme_path is on a file system in RAM. The checks of fit.h find that out. */
    bool state_dir_is_ram;
    bool weights_dir_is_ram;
    /* The tuning's `n_merged` as a flag sets it, and as the resumed run had it. Either may be 0. */
    size_t asked_n_merged;
    size_t resumed_n_merged;
    cz_tuning tuning;
} cz_workload;

static inline bool cz_offloads(const cz_settings *settings)
{
    return settings->offload_optimizer || settings->offload_param;
}

/* The passes of a step, and the largest of them. */
static inline size_t cz_workload_n_passes(const cz_workload *workload)
{
    return cz_divide_up(workload->settings.accumulation_steps,
                        cz_max(workload->tuning.n_merged, 1));
}

cz_batch_size cz_workload_pass(const cz_workload *workload);

/* A single pass has nothing to add its gradients to, so they keep the weights' type. */
cz_dtype cz_workload_accumulation_dtype(const cz_workload *workload);

static inline size_t cz_workload_n_slots(const cz_workload *workload)
{
    const size_t n_micro_batches =
        workload->train.n_rows > 0 ? workload->settings.accumulation_steps : 0;
    return cz_split_n_slots(&workload->inputs->split, workload->pipeline_stage, n_micro_batches);
}

/* On a GPU, the host queues a whole step. */
static inline size_t cz_workload_n_queued(const cz_workload *workload)
{
    return workload->on_gpu ? cz_workload_n_passes(workload) : 1;
}

/* The most that a pipeline stage hands to another. */
size_t cz_pipeline_send_nbytes(const cz_workload *workload);

/* Each figure is the most that it gets in any phase, and all but the checkpoint are a rank's. */
typedef struct cz_footprint {
    /* Without the data, and what CUDA, cuBLAS and NCCL keep for themselves. */
    cz_holdings parts;
    size_t gpu_nbytes;
    size_t host_nbytes;
    size_t disk_nbytes;     /* Of NVMe offload. */
    size_t retained_nbytes; /* The part of the buffers that holds the retained units. */
    double offloaded_share; /* Of the trainable parameters, whose state is not on the device. */

    size_t trainable_numel;
    cz_traffic traffic;     /* Of a step, in the phase that sends the most. */
    size_t spill_nbytes;    /* On disk: exact values that the frozen weights round. */
    size_t snapshot_nbytes; /* If it has one. */
    size_t checkpoint_nbytes;
    size_t checkpoint_state_nbytes; /* Without the frozen weights, which tags share. */
} cz_footprint;

/* The part of `disk_nbytes` that takes RAM after all. */
static inline size_t cz_ram_disk_nbytes(const cz_workload *workload, const cz_footprint *footprint)
{
    return (workload->state_dir_is_ram ? footprint->parts.disk[CZ_FOR_STATE] : 0) +
           (workload->weights_dir_is_ram ? footprint->parts.disk[CZ_FOR_WEIGHTS] : 0);
}

static inline size_t cz_ram_nbytes(const cz_workload *workload, const cz_footprint *footprint)
{
    return footprint->host_nbytes + cz_ram_disk_nbytes(workload, footprint);
}

static inline bool cz_wants_snapshots(const cz_train_options *options)
{
    return options->do_train && options->save_strategy != CZ_STRATEGY_NO &&
           options->background_save;
}

cz_status cz_footprint_of(const cz_workload *workload, cz_footprint *out, cz_error *err);

#endif
