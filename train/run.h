/* The state of one run of zero_train. loop/trainer.c takes it through setup/, loop/ and output/. */
#ifndef CZ_TRAIN_RUN_H
#define CZ_TRAIN_RUN_H

#include <czero/engine.h>

#include "ckpt/ckpt.h"
#include "core/lock.h"
#include "core/numbers.h"
#include "train/args/resolved_args.h"
#include "train/loop/trainer.h"
#include "train/model/model.h"
#include "train/output/output.h"
#include "train/resume/trainer_state.h"
#include "train/setup/fit.h"
#include "train/setup/inputs.h"

typedef struct cz_run_saves {
    bool has_snapshots; /* They are wanted, and fit. */
    bool has_tag;       /* This process has committed one, of `tagged_step`. */
    uint64_t tagged_step;
    cz_label input_tag; /* On rank 0: a tag that holds an input, and is not pruned. Or empty. */
    bool is_failing;    /* A run that ended now would have failed, so saves prune nothing. */

    /* The last save that was begun. */
    uint64_t step;
    bool is_in_flight;
    bool is_awaited; /* By a caller that reports its failure. */
    double waited_seconds;
    cz_error failure;
    cz_best best_before; /* Stands again if the best step's save fails. */
    cz_best lost_best;   /* The best step whose save has failed. */
} cz_run_saves;

typedef struct cz_run {
    cz_train_options *options; /* A copy, since a checkpoint may change the defaults. */
    cz_comm *comm;
    size_t rank;
    size_t n_ranks;
    size_t n_replicas;   /* The ranks of one pipeline stage, which share out the rows. */
    const cz_log *log;   /* NULL except on rank 0. */
    cz_signals *signals; /* May be NULL. */

    cz_lock lock;
    size_t n_made_chars; /* So many at the end of the output folder's path named no folder yet. */

    cz_resolved_args resolved;
    cz_inputs inputs;
    cz_output output; /* Only rank 0's is used. */
    cz_ckpt *resumed;
    cz_trainer_state state;
    bool has_other_rows; /* Than the resumed run, or another order of them. */

    cz_gpu *gpu; /* NULL on the CPU. */
    cz_tuning tuning;
    cz_ops ops;
    cz_params *params;
    cz_model model;                         /* The run owns its engine. */
    cz_slot *slots[CZ_MAX_PIPELINE_STAGES]; /* As many as this pipeline stage needs. */
    cz_batch batch;

    cz_run_saves saves;

    bool has_eval_diverged; /* The last evaluation had targets, and no finite loss. */
    cz_string eval_line;    /* Its result, which goes into the folder with the model. */
    cz_label best_metric;
    cz_moment scored;   /* On rank 0: when the model of a run that only scores it was trained. */
    double model_epoch; /* At the result's `model_step`. */
    cz_train_result result;
} cz_run;

static inline cz_engine_info cz_run_engine_info(const cz_run *run)
{
    cz_engine_info info = CZ_ENGINE_INFO_INIT;
    cz_engine_get_info(run->model.engine, &info);
    return info;
}

static inline double cz_run_epochs_done(const cz_run *run)
{
    const size_t n_rows = run->resolved.epoch_rows;
    const double part = n_rows > 0 ? (double)run->state.n_rows_done / (double)n_rows : 0;
    return (double)run->state.epoch + part;
}

static inline cz_moment cz_run_moment(const cz_run *run)
{
    const cz_moment now = {true, cz_run_engine_info(run).n_steps, cz_run_epochs_done(run)};
    return run->scored.is_known ? run->scored : now;
}

/* PEFT keeps an adapter in fp32, whatever the type of its base. */
static inline cz_dtype cz_run_output_dtype(const cz_run *run)
{
    if (run->options->given.save_dtype)
        return run->options->save_dtype;
    if (run->inputs.config.lora.rank > 0)
        return CZ_FP32;
    const cz_model_dtype asked = run->options->dtype;
    return asked == CZ_MODEL_DTYPE_AUTO ? run->state.source_dtype : (cz_dtype)asked;
}

#endif
