/* What a run takes, known before anything is allocated. It needs no GPU, data or weights. */
#ifndef CZ_TRAIN_SETUP_FOOTPRINT_H
#define CZ_TRAIN_SETUP_FOOTPRINT_H

#include "train/model/model.h"
#include "train/setup/inputs.h"
#include "zero/plan/memory_estimate.h"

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

typedef struct cz_workload {
    const cz_inputs *inputs; /* Its options, model and phases, from the current one on. */
    const cz_params *params;
    cz_settings settings;
    uint64_t n_steps; /* Phases that begin later do not count. */
    size_t pipeline_stage;
    size_t n_ranks; /* Of that pipeline stage. */
    size_t n_threads;
    bool on_gpu;
    bool checkpointing;
    bool snapshots; /* It saves in the background. */
    cz_batch_size train;
    cz_batch_size eval;
    size_t max_head_chunk; /* cz_model's. */
} cz_workload;

static inline size_t cz_workload_n_slots(const cz_workload *workload)
{
    const size_t n_micro_batches =
        workload->train.n_rows > 0 ? workload->settings.accumulation_steps : 0;
    return cz_split_n_slots(&workload->inputs->split, workload->pipeline_stage, n_micro_batches);
}

/* On a GPU, the host queues a whole step. */
static inline size_t cz_workload_n_queued(const cz_workload *workload)
{
    return workload->on_gpu ? workload->settings.accumulation_steps : 1;
}

/* The most that a pipeline stage hands to another. */
size_t cz_pipeline_send_nbytes(const cz_workload *workload);

/* Each figure is the most that it gets in any phase, and all but the checkpoint are a rank's. */
typedef struct cz_footprint {
    /* Without the data, and what CUDA, cuBLAS and NCCL keep for themselves. */
    cz_holdings parts;
    size_t gpu_nbytes;
    size_t host_nbytes;

    size_t trainable_numel;
    size_t sent_nbytes;     /* To the other ranks, in a step. */
    size_t spill_nbytes;    /* On disk: exact values that the frozen weights round. */
    size_t snapshot_nbytes; /* If it has one. */
    size_t checkpoint_nbytes;
    size_t checkpoint_state_nbytes; /* Without the frozen weights, which tags share. */
} cz_footprint;

static inline bool cz_wants_snapshots(const cz_train_options *options)
{
    return options->do_train && options->save_strategy != CZ_STRATEGY_NO &&
           options->background_save;
}

cz_status cz_footprint_of(const cz_workload *workload, cz_footprint *out, cz_error *err);

#endif
