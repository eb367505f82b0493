#include "train/loop/best.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ckpt/ckpt.h"
#include "ckpt/formats/native/tags.h"
#include "train/loop/evaluation.h"
#include "train/resume/saving.h"

static bool is_wanted(const cz_run *run)
{
    return cz_best_flag(run->options) && run->options->do_train;
}

static const char *metric_name(const cz_run *run)
{
    return run->options->metric_for_best_model ? run->options->metric_for_best_model : "loss";
}

static bool is_greater_better(const cz_run *run)
{
    const char *name = metric_name(run);
    if (run->options->given.greater_is_better)
        return run->options->greater_is_better;
    return !cz_ends_with(name, "loss") && !cz_ends_with(name, "perplexity");
}

static uint64_t data_fingerprint(const cz_run *run)
{
    return cz_dataset_describe(run->inputs.eval_data)->fingerprint;
}

static cz_status open_best_in(const cz_run *run, const char *dir, cz_ckpt **out, cz_error *err)
{
    return cz_ckpt_open(dir, cz_step_tag(run->state.best.step).text, out, err);
}

/* A tag that this process has not saved is where check_inherited() has found it. */
static cz_status open_best(const cz_run *run, cz_ckpt **out, cz_error *err)
{
    const cz_trainer_state *state = &run->state;
    const bool is_earlier = run->resumed && state->best.step <= cz_ckpt_step(run->resumed);
    const bool is_elsewhere = is_earlier && state->best_dir.length > 0;
    return open_best_in(run, is_elsewhere ? state->best_dir.data : run->options->output_dir, out,
                        err);
}

static bool holds_best(const cz_run *run, const char *dir)
{
    cz_ckpt *ckpt = NULL;
    const bool holds = dir && open_best_in(run, dir, &ckpt, NULL) == CZ_OK &&
                       ckpt->run.run_id == run->resumed->run.run_id;
    cz_ckpt_close(ckpt);
    return holds;
}

/* It is beside the resumed tag, or where an earlier resume has found it. */
static cz_status locate_best(cz_run *run, cz_error *err)
{
    cz_string *best_dir = &run->state.best_dir;
    char beside[PATH_MAX];
    if (realpath(cz_path_in(run->resumed->dir, "..").text, beside) && holds_best(run, beside)) {
        best_dir->length = 0;
        return cz_is_same_file(beside, run->options->output_dir)
                   ? CZ_OK
                   : cz_string_format(best_dir, err, "%s", beside);
    }
    if (holds_best(run, best_dir->data))
        return CZ_OK;
    return cz_fail(err, CZ_ERR_NOT_FOUND,
                   "the best model so far, of step %" PRIu64 ", is not beside the checkpoint; put "
                   "its tag there, or drop %s",
                   run->state.best.step, cz_best_flag(run->options));
}

/* The steps before a resume count too, so their best must be by the same measure, and be there. */
static cz_status check_inherited(cz_run *run, cz_error *err)
{
    const cz_best *best = &run->state.best;
    if (run->state.has_foreign_best)
        return cz_fail(err, CZ_ERR_UNSUPPORTED,
                       "the Trainer's run has a best model, which czero cannot weigh against its "
                       "own; drop %s, or start a new run from that model",
                       cz_best_flag(run->options));
    if (best->step == 0)
        return CZ_OK;
    if (strcmp(best->metric.text, run->best_metric.text) != 0)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "the saved run chose its best model by %s, not by %s; keep its "
                       "--metric_for_best_model and --greater_is_better, or start a new run",
                       best->metric.text, run->best_metric.text);
    if (best->data != 0 && best->data != data_fingerprint(run))
        return cz_fail(err, CZ_ERR_CONFIG,
                       "the saved run chose its best model on other rows than %s gives; keep its "
                       "--validation_file, or start a new run",
                       run->options->validation_file);
    return locate_best(run, err);
}

cz_status cz_run_prepare_best(cz_run *run, cz_error *err)
{
    if (!is_wanted(run))
        return CZ_OK;
    const cz_train_task task = run->inputs.config.task;
    const cz_metrics metrics = cz_metrics_of_task(task);
    const cz_metric *metric = cz_metrics_find(&metrics, metric_name(run));
    if (!metric) {
        cz_listing names = {0};
        for (size_t i = 0; i < metrics.count; i++)
            cz_listing_add(&names, metrics.items[i].name);
        return cz_fail(err, CZ_ERR_CONFIG,
                       "--metric_for_best_model is %.200s, which %s does not have; give one of %s",
                       metric_name(run), cz_task_names[task], cz_listing_text(&names).text);
    }
    snprintf(run->best_metric.text, sizeof run->best_metric.text, "the %s %s",
             is_greater_better(run) ? "highest" : "lowest", metric->name);
    return check_inherited(run, err);
}

cz_status cz_run_update_best(cz_run *run, bool *is_best, cz_error *err)
{
    const uint64_t step = cz_run_engine_info(run).n_steps;
    cz_best *best = &run->state.best;
    *is_best = false;
    if (!is_wanted(run) || step == 0)
        return CZ_OK;
    /* A save that is in flight may fail, and take the best with it. */
    CZ_TRY(cz_run_poll_save(run, true, err));
    const double value = cz_metrics_find(&run->result.eval, metric_name(run))->value;
    const cz_best now = {step,
                         cz_run_epochs_done(run),
                         value,
                         run->best_metric,
                         data_fingerprint(run),
                         is_greater_better(run)};
    *is_best = !isnan(value) && cz_beats(&now, best);
    if (*is_best) {
        run->saves.best_before = *best;
        *best = now;
    }
    return CZ_OK;
}

static cz_status check_kept(const cz_run *run, cz_error *err)
{
    const cz_best *best = &run->state.best;
    const cz_best *lost = &run->saves.lost_best;
    if (lost->step > 0 && cz_beats(lost, best))
        return cz_fail(err, CZ_ERR_IO,
                       "step %" PRIu64 " had %s, but was not saved, so no model is written; "
                       "resuming writes the best of the saved steps",
                       lost->step, lost->metric.text);
    if (best->step > 0)
        return CZ_OK;
    return cz_fail(err, CZ_ERR_NUMERIC,
                   "no evaluation gave a value for %s, so there is no best model; to write the "
                   "last one, resume without --load_best_model_at_end",
                   metric_name(run));
}

cz_status cz_run_load_best(cz_run *run, cz_error *err)
{
    const cz_best *best = &run->state.best;
    if (!is_wanted(run) || !run->options->load_best_model_at_end)
        return CZ_OK;
    /* If the last save has failed, so has the run, and any model is better than none. */
    if (run->saves.failure.status == CZ_OK)
        CZ_TRY(check_kept(run, err));
    if (best->step == 0)
        return CZ_OK;
    cz_log_message(run->log, CZ_LOG_INFO, "step %" PRIu64 " had %s, %.4f", best->step,
                   best->metric.text, best->value);
    if (best->step == run->result.model_step)
        return CZ_OK;

    cz_ckpt *ckpt = NULL;
    cz_status status = cz_comm_agree(run->comm, open_best(run, &ckpt, err), err);
    if (status == CZ_OK && ckpt) {
        cz_load_options options = CZ_LOAD_OPTIONS_INIT;
        options.weights = ckpt->table;
        options.partial = ckpt->missing.count > 0;
        status = cz_engine_load(run->model.engine, &options, err);
    }
    cz_ckpt_close(ckpt);
    cz_error_prefix(status, err, "--load_best_model_at_end");
    CZ_TRY(status);
    run->result.model_step = best->step;
    run->model_epoch = best->epoch;
    return cz_run_evaluate_again(run, err);
}
