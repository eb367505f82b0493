#include "train/loop/trainer.h"

#include <math.h>
#include <string.h>
#include <sys/resource.h>

#include "ckpt/ckpt.h"
#include "core/comm/comm.h"
#include "core/dtype.h"
#include "core/folders.h"
#include "core/memory.h"
#include "core/numbers.h"
#include "train/loop/best.h"
#include "train/loop/evaluation.h"
#include "train/loop/freeze_schedule.h"
#include "train/loop/loop.h"
#include "train/loop/progress.h"
#include "train/output/folder.h"
#include "train/output/guard.h"
#include "train/output/summary.h"
#include "train/resume/resume_diff.h"
#include "train/resume/resumed_args.h"
#include "train/resume/saving.h"
#include "train/setup/base.h"
#include "train/setup/device.h"
#include "train/setup/scoring.h"
#include "train/setup/threads.h"
#include "zero/config/config.h"

static cz_status open_resumed(cz_run *run, cz_error *err)
{
    const char *dir = run->options->resume_from_checkpoint;
    if (!dir)
        return CZ_OK;
    const bool is_auto = strcmp(dir, "auto") == 0;
    const cz_ckpt_options reading = {.names_last_good = run->rank == 0};
    const bool trains = run->options->do_train;
    dir = is_auto ? run->options->output_dir : dir;
    const cz_status status =
        trains ? cz_ckpt_open_with(cz_system_fs(), dir, NULL, &reading, &run->resumed, err)
               : cz_open_scored_tag(dir, &reading, &run->resumed, err);
    if (is_auto && trains && status == CZ_ERR_NOT_FOUND)
        return CZ_OK;
    cz_error_prefix(status, err, "--resume_from_checkpoint");
    CZ_TRY(status);
    CZ_TRY(cz_trainer_state_from_ckpt(run->resumed, &run->state, err));
    cz_resumed_args_keep_state(run->resumed->config, run->options);
    const cz_string *resumed_args = &run->state.resumed_args;
    return resumed_args->length > 0
               ? cz_resumed_args_apply(resumed_args->data, run->options, run->log, err)
               : CZ_OK;
}

/* What needs no download. */
static cz_status check_request(cz_run *run, cz_error *err)
{
    CZ_TRY(cz_comm_set_stages(run->comm, run->options->pipeline_stages, err));
    run->n_replicas = run->n_ranks / run->options->pipeline_stages;
    CZ_TRY(open_resumed(run, err));
    CZ_TRY(cz_resolve_args(run->options, run->n_replicas, run->log, &run->resolved, err));
    const cz_string *resumed_args = &run->state.resumed_args;
    return resumed_args->length > 0 ? cz_resumed_args_check(resumed_args->data, &run->resolved, err)
                                    : CZ_OK;
}

static cz_status resolve_length(cz_run *run, cz_error *err)
{
    const cz_status status = cz_run_find_progress(run, err);
    if (status != CZ_OK && run->has_other_rows)
        cz_run_report_row_changes(run);
    CZ_TRY(status);
    cz_inputs *inputs = &run->inputs;
    cz_inputs_enter_phase(inputs, cz_phase_after(&inputs->freezing, cz_run_counted_steps(run)));
    cz_run_check_phases(run);
    return cz_run_prepare_best(run, err);
}

/* Whether the checkpoint has only checksums of its frozen weights, which the model supplies. */
static bool resumes_onto_model(const cz_run *run)
{
    return run->resumed && run->resumed->missing_checksums;
}

/* The engine never counts micro-batches, so merging them only changes its gradients' type. `*out`
 * borrows the name of the run's config, and so is not destroyed. */
static cz_status make_engine_config(const cz_run *run, cz_config *out, cz_error *err)
{
    const cz_workload workload = cz_run_workload(run);
    const cz_name dtype =
        cz_name_of("\"%s\"", cz_dtype_name(cz_workload_accumulation_dtype(&workload)));
    *out = *run->resolved.config;
    return cz_config_fill(out, cz_key_of(CZ_KEY_SUM_DTYPE)->path, dtype.text, NULL, err);
}

/* Collective. */
static cz_status start_engine(cz_run *run, cz_error *err)
{
    cz_config config;
    CZ_TRY(cz_comm_agree(run->comm, make_engine_config(run, &config, err), err));
    cz_engine_options options = CZ_ENGINE_OPTIONS_INIT;
    options.config = &config;
    options.params = run->params;
    options.comm = run->comm;
    options.gpu = run->gpu;
    options.weights = run->inputs.weights;
    options.resume = resumes_onto_model(run) ? NULL : run->resumed;
    /* The frozen tensors' exact values wait there, rather than in a /tmp that may be RAM. */
    options.spill_dir = run->options->output_dir;
    options.evaluate_only = !run->options->do_train;
    options.reserve_snapshot = run->saves.has_snapshots;
    options.max_gpu_nbytes = run->tuning.max_gpu_nbytes;
    options.max_retained_nbytes = run->tuning.max_retained_nbytes;
    const cz_workload workload = cz_run_workload(run);
    options.handover_nbytes = cz_pipeline_send_nbytes(&workload);
    CZ_TRY(cz_comm_agree(run->comm, cz_make_folders(cz_system_fs(), options.spill_dir, err), err));
    CZ_TRY(cz_engine_create(&options, &run->model.engine, err));
    if (!resumes_onto_model(run))
        return CZ_OK;
    cz_load_options load = CZ_LOAD_OPTIONS_INIT;
    load.resume = run->resumed;
    return cz_engine_load(run->model.engine, &load, err);
}

static cz_status check_weights(cz_run *run, cz_error *err)
{
    if (run->rank == 0 && !run->options->do_train)
        CZ_TRY(cz_run_check_scored(run, err));
    return cz_run_check_new_weights(run, err);
}

static cz_status open_output(cz_run *run, cz_error *err)
{
    CZ_TRY(cz_run_summarize(run, err));
    CZ_TRY(cz_run_report_changes(run, err));
    const uint64_t n_steps = cz_run_engine_info(run).n_steps;
    return cz_output_open(&run->output, run->options, &run->resolved.settings, n_steps,
                          n_steps >= run->resolved.total_steps, err);
}

/* Collective. */
static cz_status set_up(cz_run *run, cz_error *err)
{
    cz_comm *comm = run->comm;
    const bool leads = run->rank == 0;
    CZ_TRY(cz_share_cores(comm, err));
    CZ_TRY(cz_run_take_folder(run, err));
    CZ_TRY(cz_comm_agree(comm, check_request(run, err), err));

    size_t dissenter = 0;
    CZ_TRY(cz_comm_find_dissent(comm, run->resumed != NULL, &dissenter, err));
    if (dissenter != 0)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "only one of ranks 0 and %zu finds a checkpoint in %s; use a folder that "
                       "all machines share",
                       dissenter, run->options->output_dir);
    CZ_TRY(cz_comm_agree(
        comm, leads ? cz_output_check(&run->output, run->options, run->resumed, err) : CZ_OK, err));

    CZ_TRY(cz_run_choose_device(run, err));
    CZ_TRY(cz_inputs_load(&run->inputs, run->resumed, err));
    CZ_TRY(cz_comm_agree(comm, resolve_length(run, err), err));
    CZ_TRY(cz_comm_agree(comm, leads ? cz_run_guard_folder(run, err) : CZ_OK, err));
    CZ_TRY(cz_comm_agree(comm, cz_run_prepare_model(run, err), err));
    CZ_TRY(cz_comm_agree(comm, cz_run_record_choices(run, &run->state.choices, err), err));
    if (!run->resumed || run->state.is_foreign) {
        CZ_TRY(cz_inputs_open_weights(&run->inputs, run->resumed, err));
        run->state.source_dtype = run->resumed ? run->inputs.config.stored_dtype
                                               : cz_table_entry(run->inputs.weights, 0)->dtype;
    }
    if (resumes_onto_model(run))
        CZ_TRY(cz_inputs_open_weights(&run->inputs, NULL, err));
    CZ_TRY(cz_comm_agree(comm, check_weights(run, err), err));
    CZ_TRY(start_engine(run, err));
    CZ_TRY(cz_run_check_base(run, err));
    return cz_comm_agree(comm, leads ? open_output(run, err) : CZ_OK, err);
}

/* Collective. */
static cz_status write_model(cz_run *run, cz_error *err)
{
    cz_engine *engine = run->model.engine;
    const cz_dtype dtype = cz_run_output_dtype(run);
    const bool is_old = run->output.continues && run->result.n_steps == cz_ckpt_step(run->resumed);
    const uint64_t kept_step = is_old ? run->result.model_step : UINT64_MAX;
    cz_status status = CZ_OK;
    if (run->rank == 0)
        status = cz_output_model(&run->output, &run->inputs, engine, dtype, kept_step, err);
    return status == CZ_OK ? cz_engine_end_pass(engine, err) : cz_engine_abort(engine, status, err);
}

/* Collective. */
static cz_status measure_peak(cz_run *run, cz_error *err)
{
    struct rusage usage = {0};
    getrusage(RUSAGE_SELF, &usage);
    const size_t mine = (size_t)usage.ru_maxrss * CZ_KIB;
    size_t *peaks = NULL;
    cz_status status = cz_comm_agree(run->comm, CZ_NEW(peaks, run->n_ranks, err), err);
    if (status == CZ_OK)
        status = cz_comm_collect(run->comm, &mine, peaks, sizeof mine, err);
    for (size_t rank = 0; peaks && rank < run->n_ranks; rank++)
        run->result.peak_nbytes = cz_max(run->result.peak_nbytes, peaks[rank]);
    free(peaks);
    return status;
}

/* Collective. */
static cz_status write_eval_result(cz_run *run, cz_error *err)
{
    cz_status status = CZ_OK;
    if (run->rank == 0 && run->eval_line.length > 0)
        status = cz_output_result(&run->output, CZ_EVAL_RESULTS_NAME, run->eval_line.data, err);
    return cz_comm_agree(run->comm, status, err);
}

/* Collective. */
static cz_status deliver(cz_run *run, cz_error *err)
{
    CZ_TRY(cz_run_check_last_save(run, err));
    CZ_TRY(cz_run_load_best(run, err));
    cz_status status = run->options->do_train ? write_model(run, err) : CZ_OK;
    if (status == CZ_OK)
        status = write_eval_result(run, err);
    CZ_TRY(cz_run_judge_last_save(run, status, err));
    return run->options->do_predict ? cz_run_predict(run, err) : CZ_OK;
}

static cz_status carry_out(cz_run *run, cz_error *err)
{
    /* Downloading, tokenizing and writing the model take as long as they take. */
    cz_comm_set_activity(run->comm, CZ_ACTIVITY_WORKING_ALONE);
    CZ_TRY(set_up(run, err));
    cz_comm_set_activity(run->comm, CZ_ACTIVITY_IN_STEP);
    CZ_TRY(cz_run_finish_saving(run, cz_run_loop(run, err), err));
    cz_comm_set_activity(run->comm, CZ_ACTIVITY_WORKING_ALONE);
    run->result.n_steps = run->result.model_step = cz_run_moment(run).step;
    run->model_epoch = cz_run_moment(run).epoch;
    if (run->result.stopped_by == CZ_SIGNAL_NONE)
        CZ_TRY(deliver(run, err));
    CZ_TRY(measure_peak(run, err));
    cz_run_draw_picture(run);
    return cz_comm_agree(run->comm, cz_output_close(&run->output, err), err);
}

cz_status cz_train(const cz_train_options *options, cz_comm *comm, const cz_log *log,
                   cz_signals *signals, cz_train_result *result, cz_error *err)
{
    cz_train_options own_options = *options;
    cz_run run = {
        .options = &own_options,
        .comm = comm,
        .rank = cz_comm_rank(comm),
        .n_ranks = cz_comm_n_ranks(comm),
        .log = cz_comm_rank(comm) == 0 ? log : NULL,
        .signals = signals,
        .result = {.first_loss = NAN, .last_loss = NAN},
    };
    run.inputs = (cz_inputs){.options = run.options, .comm = comm, .log = run.log};
    const cz_status status = carry_out(&run, err);
    *result = run.result;

    if (status != CZ_OK)
        cz_run_draw_picture(&run);
    cz_output_close(&run.output, NULL);
    /* Releasing a GPU could wait for ranks that know of no failure. The process is about to end. */
    if (cz_comm_is_broken(comm))
        return status;
    cz_engine_destroy(run.model.engine);
    cz_run_leave_folder(&run);
    for (size_t i = 0; i < CZ_LENGTH(run.slots); i++)
        cz_slot_destroy(run.slots[i]);
    free(run.eval_line.data);
    cz_batch_clear(&run.batch);
    cz_params_destroy(run.params);
    cz_ops_destroy(&run.ops);
    cz_gpu_close(run.gpu);
    cz_trainer_state_clear(&run.state);
    cz_ckpt_close(run.resumed);
    cz_inputs_clear(&run.inputs);
    cz_resolved_args_clear(&run.resolved);
    return status;
}
