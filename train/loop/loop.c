#include "train/loop/loop.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/comm/comm.h"
#include "core/numbers.h"
#include "core/system.h"
#include "train/loop/best.h"
#include "train/loop/evaluation.h"
#include "train/loop/freeze_schedule.h"
#include "train/loop/microbatches.h"
#include "train/loop/progress.h"
#include "train/resume/resume_diff.h"
#include "train/resume/saving.h"

#define LINE_NBYTES 512

/* What the loop remembers from one step to the next, and a checkpoint need not. */
typedef struct loop {
    cz_run *run;
    cz_step_result step;
    double loss_scale;  /* That the last step used. */
    size_t saved_step;  /* The last that was saved, or 0. */
    size_t probed_step; /* The last whose weights are known to give a finite loss or not. */
    cz_row_range rows;  /* Of the last step. */
    bool is_best;       /* The last evaluation was. */
    bool is_listening;  /* For signals. */
    cz_signal signal;   /* Heard by all ranks, and not yet answered. */
    /* What was not finite in the last step that had anything to predict, or NULL. */
    const char *non_finite;
    /* The steps, and those of them skipped, before what this run must show for itself. */
    uint64_t n_earlier_steps;
    uint64_t n_earlier_skipped;
    /* Since the last logged step. */
    size_t n_tokens;
    double seconds;
    char note[64]; /* Beside the progress bar. */
} loop;

static bool has_stopped(const loop *l)
{
    return l->run->result.stopped_by != CZ_SIGNAL_NONE;
}

/* Collective. Sums `*value` over the ranks, and with it what each has been asked. */
static cz_status sum_with_signals(loop *l, double *value, cz_error *err)
{
    double sums[CZ_N_SIGNALS] = {[CZ_SIGNAL_NONE] = *value};
    for (cz_signal r = CZ_SIGNAL_SAVE; r < CZ_N_SIGNALS && l->is_listening; r++)
        sums[r] = atomic_exchange(&l->run->signals->asked[r], false);
    CZ_TRY(cz_comm_sum(l->run->comm, sums, CZ_N_SIGNALS, err));
    *value = sums[CZ_SIGNAL_NONE];
    for (cz_signal r = CZ_SIGNAL_SAVE; r < CZ_N_SIGNALS; r++)
        l->signal = sums[r] > 0 ? r : l->signal;
    return CZ_OK;
}

/* Fails if the run has no model to show for its steps so far. */
static cz_status check_health(const loop *l, cz_error *err)
{
    const cz_engine_info info = cz_run_engine_info(l->run);
    if (l->non_finite)
        return cz_fail(err, CZ_ERR_NUMERIC,
                       "the run has diverged: at step %" PRIu64 " its %s is not finite, so no "
                       "model is written; lower the learning rate, or look for the cause in the "
                       "data",
                       info.n_steps, l->non_finite);
    const uint64_t n_steps = info.n_steps - l->n_earlier_steps;
    if (n_steps == 0 || info.n_skipped - l->n_earlier_skipped < n_steps)
        return CZ_OK;
    return cz_fail(err, CZ_ERR_NUMERIC,
                   "nothing was learnt, since every step up to step %" PRIu64 " was skipped; %s",
                   info.n_steps,
                   l->run->resolved.settings.loss_scale.dynamic && !isnan(l->run->result.first_loss)
                       ? "lower fp16.initial_scale_power, take more steps, or train in bf16"
                       : "give rows that have tokens to predict");
}

/* Collective. A step's loss is from before its update, so some of its rows are scored again. */
static cz_status probe_update(loop *l, cz_error *err)
{
    cz_run *run = l->run;
    const size_t step = cz_run_engine_info(run).n_steps;
    if (l->probed_step == step || l->non_finite || l->rows.end == 0)
        return CZ_OK;
    l->probed_step = step;
    cz_rows_pass pass = {.data = run->inputs.train_data,
                         .rows = l->rows,
                         .batch_rows = 1,
                         .mode = CZ_MODEL_EVALUATE};
    pass.rows.end = cz_min(pass.rows.end, pass.rows.begin + run->n_replicas);
    double loss = 0;
    CZ_TRY(cz_run_pass(run, &pass, err));
    CZ_TRY(cz_run_add_loss(run, &loss, err));
    CZ_TRY(cz_engine_end_pass(run->model.engine, err));
    CZ_TRY(cz_comm_sum(run->comm, &loss, 1, err));
    l->non_finite = isfinite(loss) ? NULL : "loss after the update";
    return CZ_OK;
}

/* Collective. A failing run saves at no cost to earlier tags, or to a run that it overwrites. Nor
 * does it save its last step, which would pass for that of a finished run. */
static cz_status may_save(loop *l, bool *may, cz_error *err)
{
    cz_run *run = l->run;
    bool replaces = false;
    CZ_TRY(probe_update(l, err));
    run->saves.is_failing = check_health(l, NULL) != CZ_OK;
    if (run->saves.is_failing)
        CZ_TRY(cz_run_save_would_replace(run, &replaces, err));
    const bool is_last = cz_run_engine_info(run).n_steps >= run->resolved.total_steps;
    *may = !run->saves.is_failing || !(replaces || is_last);
    return CZ_OK;
}

/* Collective. Saves the present step, unless that has been done. */
static cz_status save_step(loop *l, cz_error *err)
{
    const size_t step = cz_run_engine_info(l->run).n_steps;
    bool may = false;
    if (l->saved_step == step)
        return CZ_OK;
    l->saved_step = step;
    CZ_TRY(may_save(l, &may, err));
    if (may)
        return cz_run_save(l->run, l->run->options->save_total_limit, err);
    cz_log_message(l->run->log, CZ_LOG_INFO,
                   "step %zu is not saved, since the run has diverged or made no update", step);
    return CZ_OK;
}

/* Collective. */
static cz_status answer_signal(loop *l, cz_error *err)
{
    const cz_signal signal = l->signal;
    l->signal = CZ_SIGNAL_NONE;
    if (signal == CZ_SIGNAL_NONE)
        return CZ_OK;
    if (signal == CZ_SIGNAL_SAVE) {
        l->saved_step = 0; /* A save of this step may have failed. */
        return save_step(l, err);
    }
    bool may = false;
    CZ_TRY(may_save(l, &may, err));
    if (!may)
        return check_health(l, err);
    l->run->result.stopped_by = signal;
    return cz_run_save_and_wait(l->run, err);
}

/* Collective. */
static cz_status poll_signals(void *context, cz_error *err)
{
    double nothing = 0;
    CZ_TRY(sum_with_signals(context, &nothing, err));
    return answer_signal(context, err);
}

/* Collective. */
static cz_status evaluate(loop *l, cz_error *err)
{
    CZ_TRY(cz_run_evaluate(l->run, (cz_eval_callback){poll_signals, l}, err));
    if (has_stopped(l))
        return CZ_OK;
    if (l->run->has_eval_diverged && !l->non_finite)
        l->non_finite = "evaluation loss";
    /* A failing step may get no tag, which the best one needs. */
    return check_health(l, NULL) == CZ_OK ? cz_run_update_best(l->run, &l->is_best, err) : CZ_OK;
}

static void report_outcome(const loop *l)
{
    const uint64_t step = cz_run_engine_info(l->run).n_steps;
    const cz_log *log = l->run->log;
    const char *notice = l->step.notice;
    if (l->step.outcome == CZ_STEP_EMPTY)
        cz_log_message(log, CZ_LOG_WARNING,
                       "step %" PRIu64 " changed nothing: its rows have no token to predict", step);
    else if (l->step.outcome == CZ_STEP_OVERFLOW && l->run->resolved.settings.loss_scale.dynamic)
        cz_log_message(log, CZ_LOG_INFO, "step %" PRIu64 ": skipped, since %s at the loss scale %g",
                       step, notice, l->loss_scale);
    else if (l->step.outcome == CZ_STEP_OVERFLOW)
        cz_log_message(log, CZ_LOG_WARNING, "step %" PRIu64 " was skipped, since %s", step, notice);
    else if (notice)
        cz_log_message(log, CZ_LOG_WARNING, "step %" PRIu64 ": %s", step, notice);
}

/* An overflow does not count while a lower loss scale may mend it. */
static const char *find_non_finite(const loop *l, double loss)
{
    const cz_settings *settings = &l->run->resolved.settings;
    const bool may_mend = l->step.outcome == CZ_STEP_OVERFLOW && settings->loss_scale.dynamic &&
                          l->loss_scale > settings->loss_scale.minimum;
    if (!isfinite(loss))
        return "loss";
    return isfinite(l->step.grad_norm) || may_mend ? NULL : "gradient";
}

static cz_status take_step(loop *l, cz_error *err)
{
    cz_run *run = l->run;
    const double start = cz_seconds();
    const cz_row_range rows = l->rows = cz_run_next_rows(run);
    const cz_row_totals totals = cz_dataset_count(run->inputs.train_data, rows);
    const double n_targets = (double)cz_max(totals.n_targets, 1);
    const size_t pass_rows =
        run->resolved.settings.micro_batch_rows * cz_max(run->tuning.n_merged, 1);
    double loss = 0;

    l->loss_scale = cz_run_engine_info(run).loss_scale;
    const cz_rows_pass pass = {
        .data = run->inputs.train_data,
        .rows = rows,
        .batch_rows = cz_min(pass_rows, rows.end - rows.begin),
        .mode = CZ_MODEL_TRAIN,
        .loss_factor = l->loss_scale / n_targets,
    };
    CZ_TRY(cz_run_pass(run, &pass, err));
    CZ_TRY(cz_engine_step(run->model.engine, &l->step, err));
    cz_run_advance(run, rows, l->step.outcome == CZ_STEP_APPLIED);
    /* The step has waited for the norm, and its update may still run: this does not wait again. */
    CZ_TRY(cz_run_add_loss(run, &loss, err));
    CZ_TRY(sum_with_signals(l, &loss, err));

    if (totals.n_targets > 0) {
        run->state.loss_sum += loss / n_targets;
        run->state.n_losses++;
        l->non_finite = find_non_finite(l, loss);
        run->result.last_loss = loss / n_targets;
        if (isnan(run->result.first_loss))
            run->result.first_loss = run->result.last_loss;
        snprintf(l->note, sizeof l->note, "loss %.4f", run->result.last_loss);
    }
    l->n_tokens += totals.n_tokens;
    l->seconds += cz_seconds() - start;
    report_outcome(l);
    return CZ_OK;
}

static cz_status log_metrics(loop *l, cz_error *err)
{
    cz_run *run = l->run;
    cz_trainer_state *state = &run->state;
    const cz_engine_info info = cz_run_engine_info(run);
    const double loss = state->n_losses ? state->loss_sum / (double)state->n_losses : NAN;
    const double token_rate = (double)l->n_tokens / l->seconds;
    state->loss_sum = l->seconds = 0;
    state->n_losses = l->n_tokens = 0;

    char line[LINE_NBYTES];
    snprintf(line, sizeof line,
             "{\"step\": %" PRIu64 ", \"epoch\": %.6g, \"loss\": %s, \"grad_norm\": %s, "
             "\"learning_rate\": %s, \"loss_scale\": %s, \"skipped_steps\": %" PRIu64 ", "
             "\"tokens_per_second\": %.6g}\n",
             info.n_steps, cz_run_epochs_done(run), cz_metrics_log_number(loss).text,
             cz_metrics_log_number(l->step.grad_norm).text,
             cz_metrics_log_number(l->step.learning_rate).text,
             cz_metrics_log_number(l->loss_scale).text, info.n_skipped, token_rate);
    cz_log_message(run->log, CZ_LOG_INFO,
                   "step %" PRIu64 ": loss %.4f, grad_norm %.3g, learning_rate %.3g, %.0f tokens/s",
                   info.n_steps, loss, l->step.grad_norm, l->step.learning_rate, token_rate);
    return cz_comm_agree(run->comm,
                         run->rank == 0 ? cz_output_metrics(&run->output, line, err) : CZ_OK, err);
}

/* Saves a run that has diverged, if it has learnt anything. */
static cz_status end_diverged(loop *l, cz_error *err)
{
    cz_run *run = l->run;
    const cz_engine_info info = cz_run_engine_info(run);
    cz_run_finish_saving(run, err->status, err);
    const bool saves =
        info.n_steps > info.n_skipped && run->options->save_strategy != CZ_STRATEGY_NO;
    cz_error fault;
    l->non_finite = "gradient";
    if (saves && save_step(l, &fault) != CZ_OK)
        cz_log_message(run->log, CZ_LOG_WARNING, "%s", fault.message);
    return err->status;
}

static void show_progress(const loop *l, size_t step)
{
    const cz_progress progress = {"training", "steps", (double)step,
                                  (double)l->run->resolved.total_steps, l->note};
    cz_log_progress(l->run->log, &progress);
}

/* Collective. The run that is resumed may have stopped before or in its step's evaluation, and a
 * new one may be asked for one at its start. */
static cz_status make_up_evaluation(loop *l, size_t step, cz_error *err)
{
    const cz_run *run = l->run;
    if (step == 0)
        return run->options->eval_on_start && run->options->do_eval ? evaluate(l, err) : CZ_OK;
    if (!cz_evaluates_at(&run->resolved, step))
        return CZ_OK;
    bool is_missing = run->output.continues && run->output.eval_metrics.kept_step < step;
    CZ_TRY(cz_comm_any(run->comm, &is_missing, 1, err));
    return is_missing ? evaluate(l, err) : CZ_OK;
}

/* Collective. An offloaded update goes on into the next step, and counts in that one's time. Where
 * something else comes next, that would wait for it, and so hide it from the tokens a second. */
static cz_status time_update(loop *l, size_t step, cz_error *err)
{
    const cz_run *run = l->run;
    const cz_resolved_args *resolved = &run->resolved;
    const bool pauses =
        step == resolved->total_steps || l->signal != CZ_SIGNAL_NONE ||
        cz_evaluates_at(resolved, step) || cz_saves_at(resolved, step) ||
        cz_phase_after(&run->inputs.freezing, cz_run_counted_steps(run)) != run->inputs.phase;
    if (!pauses || !cz_offloads(&resolved->settings))
        return CZ_OK;
    const double start = cz_seconds();
    CZ_TRY(cz_engine_end_pass(run->model.engine, err));
    l->seconds += cz_seconds() - start;
    return CZ_OK;
}

/* Collective. What follows a step. A signal comes first, since time may be short. */
static cz_status follow_step(loop *l, size_t step, cz_error *err)
{
    const cz_resolved_args *resolved = &l->run->resolved;
    CZ_TRY(time_update(l, step, err));
    if (cz_logs_at(resolved, step))
        CZ_TRY(log_metrics(l, err));
    CZ_TRY(cz_run_poll_save(l->run, false, err));
    show_progress(l, step);
    CZ_TRY(answer_signal(l, err));
    l->is_best = false;
    if (!has_stopped(l) && cz_evaluates_at(resolved, step))
        CZ_TRY(evaluate(l, err));
    if (l->is_best)
        l->saved_step = 0; /* A tag from before the evaluation does not know that it is the best. */
    const bool saves = l->is_best || cz_saves_at(resolved, step);
    return saves && !has_stopped(l) ? save_step(l, err) : CZ_OK;
}

cz_status cz_run_loop(cz_run *run, cz_error *err)
{
    const cz_resolved_args *resolved = &run->resolved;
    loop l = {.run = run, .step = CZ_STEP_RESULT_INIT};
    size_t step = cz_run_engine_info(run).n_steps;
    if (step >= resolved->total_steps) {
        if (run->options->do_eval)
            CZ_TRY(evaluate(&l, err));
        if (run->options->do_train || !l.non_finite)
            return check_health(&l, err);
        return cz_fail(err, CZ_ERR_NUMERIC,
                       "the evaluation loss is not finite; the model has diverged, or overflows in "
                       "this precision");
    }
    if (run->resumed && cz_run_asks_anew(run)) {
        l.n_earlier_steps = step;
        l.n_earlier_skipped = cz_run_engine_info(run).n_skipped;
    }

    CZ_TRY(make_up_evaluation(&l, step, err));
    l.is_listening = run->signals != NULL;
    if (l.is_listening)
        run->signals->is_training = true;
    show_progress(&l, step);
    while (!has_stopped(&l) && step++ < resolved->total_steps) {
        CZ_TRY(cz_run_follow_freezing(run, err));
        const cz_status status = take_step(&l, err);
        if (status != CZ_OK)
            return status == CZ_ERR_NUMERIC ? end_diverged(&l, err) : status;
        CZ_TRY(follow_step(&l, step, err));
    }
    if (has_stopped(&l))
        return CZ_OK;
    CZ_TRY(probe_update(&l, err));
    return check_health(&l, err);
}
