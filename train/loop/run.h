/* The state of a run, which the files of this folder share:
 *
 *     trainer.c  sets it up, in order             loop.c      steps, and what follows each
 *     inputs.c   the model's files and the data   position.c  where in the data it stands
 *     device.c   the CPU or a GPU                 summary.c   what it says at the start
 *     output.c   the output folder                phases.c    changes of the frozen set
 *     saving.c   its checkpoints                  changes.c   how it differs from a resumed run
 *     folder.c   its lock, and who shares it      best.c      the best model
 *     evaluation.c  metrics and predictions       passes.c    micro-batches through the model
 *     guard.c    what it must not replace         progress.c  the rows and the schedule
 *     base.c     the model that it begins with    scoring.c   the model that it only evaluates */
#ifndef CZ_TRAIN_LOOP_RUN_H
#define CZ_TRAIN_LOOP_RUN_H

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
    bool is_ailing;     /* A run that ended now would have failed, so saves prune nothing. */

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
    size_t n_replicas;    /* The ranks of one pipeline stage, which share out the rows. */
    const cz_log *log;    /* NULL except on rank 0. */
    cz_signals *requests; /* May be NULL. */

    cz_lock lock;
    size_t n_made_chars; /* So many at the end of the output folder's path named no folder yet. */

    cz_resolved_args resolved;
    cz_inputs inputs;
    cz_output output; /* Only rank 0's is used. */
    cz_ckpt *resumed;
    cz_trainer_state state;
    bool has_other_rows; /* Than the resumed run, or another order of them. */

    cz_gpu *gpu; /* NULL on the CPU. */
    cz_ops ops;
    cz_params *params;
    cz_model model;                /* The run owns its engine. */
    cz_slot *slots[CZ_MAX_STAGES]; /* As many as this stage needs. */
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
    return run->options->lora_r > 0 ? CZ_FP32 : run->state.source_dtype;
}

/* folder.c. Collective: makes and locks the output folder, and checks that all ranks share it. */
cz_status cz_run_take_folder(cz_run *run, cz_error *err);
/* folder.c. Unlocks it. Folders that the run made and left empty are removed. */
void cz_run_leave_folder(cz_run *run);

/* guard.c. On rank 0, once the inputs and the recipe are known: fails if the run would replace or
 * remove an input, or a file that czero did not write. */
cz_status cz_run_guard_folder(cz_run *run, cz_error *err);

/* device.c. Collective: opens a GPU if one is wanted and there, and makes the ops. */
cz_status cz_run_choose_device(cz_run *run, cz_error *err);
/* device.c. Collective: checks that the run fits, and sets aside all but the engine's memory. */
cz_status cz_run_prepare_model(cz_run *run, cz_error *err);
/* device.c. Makes room for the largest batches, with the tensors that are frozen now. */
cz_status cz_run_reserve_slots(cz_run *run, cz_error *err);
cz_workload cz_run_workload(const cz_run *run);

/* Rows to take through the model, in micro-batches at which a stage's ranks take turns. */
typedef struct cz_rows_pass {
    const cz_dataset *data;
    cz_row_range rows;
    size_t batch_rows;
    cz_model_mode mode;
    double loss_factor;
    /* Optional: called on the last stage after each forward, with the rows in the run's batch. */
    cz_status (*note)(void *context, cz_slot *slot, cz_row_range rows, cz_error *err);
    void *context;
} cz_rows_pass;

/* passes.c. Collective. A failure has stopped the engine. */
cz_status cz_run_pass(cz_run *run, const cz_rows_pass *pass, cz_error *err);
/* passes.c. Waits for the passes since the last call, and adds this rank's loss to `*loss`. A
 * failure has stopped the engine. */
cz_status cz_run_add_loss(cz_run *run, double *loss, cz_error *err);

/* progress.c. Finishes the recipe, and finds where a resumed run stands in it. */
cz_status cz_run_find_progress(cz_run *run, cz_error *err);
/* progress.c. The steps done, as the run's length, schedule and --freeze_at count them. */
size_t cz_run_counted_steps(const cz_run *run);
/* progress.c. The rows of the next step. An epoch's last step takes those that are left. */
cz_row_range cz_run_next_rows(const cz_run *run);
/* progress.c. Moves past the rows of a step, in the data and in the schedule. */
void cz_run_advance(cz_run *run, cz_row_range rows, bool has_updated);

/* base.c. Collective, once the weights are open: notes the model that a new run begins with, and
 * refuses to resume with another. */
cz_status cz_run_check_base(cz_run *run, cz_error *err);
/* base.c. Fails if random weights would be used, and never trained. */
cz_status cz_run_check_new_weights(const cz_run *run, cz_error *err);

/* scoring.c. Opens a checkpoint for a run that does not train. A run's folder stands for the step
 * of its model, which may be the best one. */
cz_status cz_open_scored_tag(const char *dir, const cz_ckpt_options *options, cz_ckpt **out,
                             cz_error *err);
/* scoring.c. On rank 0 of such a run, once the weights are open: fails if the output folder holds
 * another model. */
cz_status cz_run_check_scored(cz_run *run, cz_error *err);

/* phases.c. Collective: changes the frozen set if the next step is due another. */
cz_status cz_run_follow_freezing(cz_run *run, cz_error *err);
/* phases.c. Warns of a change that the run will not reach. */
void cz_run_check_phases(const cz_run *run);

/* saving.c. Logs how the run saves, and warns if the disk cannot hold its tags. */
cz_status cz_run_describe_saving(const cz_run *run, cz_error *err);
/* saving.c. Collective: begins a tag, after which `keep` of the run's tags stay, or with 0 all. A
 * save that fails is logged, and is no failure of this call or the next. */
cz_status cz_run_save(cz_run *run, size_t keep, cz_error *err);
/* saving.c. Collective, between passes: moves a save in flight on, or with `wait` to its end. */
cz_status cz_run_follow_save(cz_run *run, bool wait, cz_error *err);
/* saving.c. Collective: returns once a tag of the current step is committed, or with the reason why
 * none can be. A step that is saved already, or being saved, is not saved again. */
cz_status cz_run_save_and_wait(cz_run *run, cz_error *err);
/* saving.c. Collective: waits for a save in flight, also if the loop has failed with `status`. */
cz_status cz_run_finish_saving(cz_run *run, cz_status status, cz_error *err);
/* saving.c. Collective: whether a tag of the present step would replace one, or another run. */
cz_status cz_run_save_would_replace(cz_run *run, bool *replaces, cz_error *err);
/* saving.c. Collective: fails if the last step's save has, and the model would replace anything. */
cz_status cz_run_check_last_save(const cz_run *run, cz_error *err);
/* saving.c. `status`, which is that of writing the model, or else that of the last step's save. */
cz_status cz_run_judge_last_save(const cz_run *run, cz_status status, cz_error *err);

/* loop.c. Collective: takes the steps that are left, or only evaluates. It answers requests,
 * and leaves one that stops it in the result. */
cz_status cz_run_loop(cz_run *run, cz_error *err);

/* best.c. Checks the metric against the task, and what a resumed run has kept. */
cz_status cz_run_prepare_best(cz_run *run, cz_error *err);
/* best.c. Collective, after an evaluation. If it is the best so far, its step needs a tag. */
cz_status cz_run_weigh_best(cz_run *run, bool *is_best, cz_error *err);
/* best.c. After the save of the best step has failed. */
void cz_run_lose_best(cz_run *run);
/* best.c. Collective, once all is saved: brings the best weights back, and evaluates them. */
cz_status cz_run_load_best(cz_run *run, cz_error *err);

/* changes.c. Appends what a checkpoint keeps of the flags, beside the config, as a JSON object. */
cz_status cz_run_record_choices(const cz_run *run, cz_string *json, cz_error *err);
/* changes.c. Whether a resumed run has another length or precision, and so is not just a retry. */
bool cz_run_asks_anew(const cz_run *run);
/* changes.c. Logs how a resumed run differs from the saved one. Another model is refused, and so
 * is a change for which no step is left. */
cz_status cz_run_report_changes(const cz_run *run, cz_error *err);

/* summary.c. Logs what trains, what is frozen, the bytes a rank, and the threads and kernels. */
cz_status cz_run_summarize(const cz_run *run, cz_error *err);

#endif
