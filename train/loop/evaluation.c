#include "train/loop/evaluation.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "core/json.h"
#include "core/memory.h"
#include "core/system.h"
#include "train/loop/microbatches.h"
#include "train/resume/saving.h"

/* The callback is collective, and needs an empty pipeline, so it runs only after this many rounds
 * of micro-batches for each pipeline stage. */
#define ROUNDS_PER_STAGE 4
#define PREDICTIONS_CHUNK_NBYTES CZ_MIB

typedef struct evaluation {
    cz_run *run;
    const cz_dataset *data;
    const char *prefix; /* Of its keys: "eval" or "predict". */
    cz_eval_callback callback;

    /* This rank's, until they are summed. */
    double loss;
    double n_targets;
    cz_outcome *outcomes; /* By row, unless the targets are tokens. */

    cz_metrics metrics;
    double seconds;
} evaluation;

static bool has_stopped(const evaluation *e)
{
    return e->run->result.stopped_by != CZ_SIGNAL_NONE;
}

static size_t n_rows_of(const evaluation *e)
{
    return cz_dataset_describe(e->data)->n_rows;
}

static void note_outcomes(evaluation *e, const float *outputs, size_t first_row)
{
    const cz_model_config *config = e->run->model.config;
    const cz_batch *batch = &e->run->batch;
    for (size_t i = 0; i < batch->n_targets; i++) {
        const double answer = batch->answers[i];
        e->n_targets += !isnan(answer);
        e->outcomes[first_row + i] =
            cz_task_predicts_score(config->task)
                ? (cz_outcome){.answer = answer, .prediction = outputs[i]}
                : cz_classify(outputs + i * config->n_labels, config->n_labels, answer);
    }
}

static cz_status note_batch(void *context, cz_slot *slot, cz_row_range rows, cz_error *err)
{
    evaluation *e = context;
    const size_t n_targets = e->run->batch.n_targets;
    if (!e->outcomes || n_targets == 0) {
        e->n_targets += (double)n_targets;
        return CZ_OK;
    }
    const float *outputs = NULL;
    CZ_TRY(cz_slot_read_outputs(&e->run->model, slot, &outputs, err));
    note_outcomes(e, outputs, rows.begin);
    return CZ_OK;
}

/* Collective. */
static cz_status take_all_rows(evaluation *e, cz_error *err)
{
    cz_run *run = e->run;
    const size_t n_rows = n_rows_of(e);
    cz_rows_pass pass = {
        .data = e->data,
        .batch_rows = cz_min(run->options->per_device_eval_batch_size, n_rows),
        .mode = CZ_MODEL_EVALUATE,
        .note = note_batch,
        .context = e,
    };
    const size_t round_rows = pass.batch_rows * run->n_replicas;
    const size_t pass_rows = ROUNDS_PER_STAGE * run->options->pipeline_stages * round_rows;
    cz_progress progress = {e->data == run->inputs.test_data ? "predicting" : "evaluating",
                            "batches", .total = (double)cz_divide_up(n_rows, round_rows)};
    cz_log_progress(run->log, &progress);
    for (size_t begin = 0; begin < n_rows; begin += pass_rows) {
        if (e->callback.call && begin > 0)
            CZ_TRY(e->callback.call(e->callback.context, err));
        if (has_stopped(e))
            return CZ_OK;
        pass.rows = (cz_row_range){.begin = begin, .end = cz_min(begin + pass_rows, n_rows)};
        CZ_TRY(cz_run_pass(run, &pass, err));
        CZ_TRY(cz_run_add_loss(run, &e->loss, err));
        CZ_TRY(cz_engine_end_pass(run->model.engine, err));
        CZ_TRY(cz_run_poll_save(run, false, err));
        progress.done = (double)cz_divide_up(pass.rows.end, round_rows);
        cz_log_progress(run->log, &progress);
    }
    return CZ_OK;
}

/* Collective. The caller frees the outcomes, also after a failure. */
static cz_status measure(evaluation *e, cz_error *err)
{
    cz_comm *comm = e->run->comm;
    const cz_model_config *config = e->run->model.config;
    const size_t n_outcomes = cz_task_predicts_tokens(config->task) ? 0 : n_rows_of(e);
    const double start = cz_seconds();
    if (n_outcomes > 0)
        CZ_TRY(cz_comm_agree(comm, CZ_NEW(e->outcomes, n_outcomes, err), err));
    CZ_TRY(take_all_rows(e, err));
    if (has_stopped(e))
        return CZ_OK;

    CZ_TRY(cz_comm_sum(comm, &e->loss, 1, err));
    CZ_TRY(cz_comm_sum(comm, &e->n_targets, 1, err));
    const size_t n_values = n_outcomes * (sizeof(cz_outcome) / sizeof(double));
    CZ_TRY(cz_comm_sum(comm, (double *)e->outcomes, n_values, err));
    e->seconds = cz_seconds() - start;
    const double loss = e->n_targets > 0 ? e->loss / e->n_targets : NAN;
    const cz_status status = cz_metrics_compute(config->task, loss, e->outcomes, n_outcomes,
                                                config->n_labels, &e->metrics, err);
    return cz_comm_agree(comm, status, err);
}

/* The scripts of transformers give the perplexity no prefix. */
static cz_status append_metrics(const evaluation *e, cz_string *json, cz_string *words,
                                cz_error *err)
{
    for (size_t i = 0; i < e->metrics.count && e->n_targets > 0; i++) {
        const cz_metric *metric = &e->metrics.items[i];
        const bool is_bare = strcmp(metric->name, "perplexity") == 0;
        const char *prefix = is_bare ? "" : e->prefix;
        const char *joint = is_bare ? "" : "_";
        CZ_TRY(cz_string_format(json, err, "\"%s%s%s\": %s, ", prefix, joint, metric->name,
                                cz_metrics_log_number(metric->value).text));
        CZ_TRY(cz_string_format(words, err, "%s%s%s%s %.*f", i > 0 ? ", " : "", prefix, joint,
                                metric->name, is_bare ? 2 : 4, metric->value));
    }
    return cz_string_format(json, err, "\"%s_samples\": %zu, \"%s_runtime\": %.3f}\n", e->prefix,
                            n_rows_of(e), e->prefix, e->seconds);
}

/* Logs the metrics, and leaves them as a line of JSON. */
static cz_status describe(const evaluation *e, uint64_t step, double epoch, cz_string *line,
                          cz_error *err)
{
    cz_string words = {0};
    cz_status status =
        cz_string_format(line, err, "{\"step\": %" PRIu64 ", \"epoch\": %.6g, ", step, epoch);
    if (status == CZ_OK)
        status = append_metrics(e, line, &words, err);
    if (status == CZ_OK && words.length > 0)
        cz_log_message(e->run->log, CZ_LOG_INFO, "step %" PRIu64 ": %s", step, words.data);
    free(words.data);
    return status;
}

/* Collective. */
static cz_status evaluate(evaluation *e, uint64_t step, double epoch, bool is_new, cz_error *err)
{
    cz_run *run = e->run;
    cz_status status = measure(e, err);
    free(e->outcomes);
    if (status != CZ_OK || has_stopped(e))
        return status;
    run->result.eval = e->metrics;
    run->has_eval_diverged = e->n_targets > 0 && !isfinite(e->loss);

    run->eval_line.length = 0;
    status = describe(e, step, epoch, &run->eval_line, err);
    if (status == CZ_OK && run->rank == 0 && is_new)
        status = cz_output_evaluation(&run->output, run->eval_line.data, err);
    return cz_comm_agree(run->comm, status, err);
}

cz_status cz_run_evaluate(cz_run *run, cz_eval_callback callback, cz_error *err)
{
    evaluation e = {run, run->inputs.eval_data, "eval", .callback = callback};
    const cz_moment now = cz_run_moment(run);
    return evaluate(&e, now.step, now.epoch, true, err);
}

cz_status cz_run_evaluate_again(cz_run *run, cz_error *err)
{
    evaluation e = {run, run->inputs.eval_data, .prefix = "eval"};
    return evaluate(&e, run->result.model_step, run->model_epoch, false, err);
}

static cz_status append_prediction(const evaluation *e, size_t row, cz_string *text, cz_error *err)
{
    const cz_outcome *outcome = &e->outcomes[row];
    const double score_max = e->run->options->score_max;
    CZ_TRY(cz_string_format(text, err, "{\"index\": %zu, ", row));
    if (cz_task_predicts_score(e->run->model.config->task)) {
        const double score = outcome->prediction * (score_max > 0 ? score_max : 1);
        return cz_string_format(text, err, "\"score\": %s}\n", cz_metrics_log_number(score).text);
    }
    const cz_names *labels = &cz_dataset_describe(e->data)->labels;
    CZ_TRY(cz_string_format(text, err, "\"label\": "));
    CZ_TRY(cz_json_quote(text, labels->names[(size_t)outcome->prediction], err));
    return cz_string_format(text, err, ", \"score\": %s}\n",
                            cz_metrics_log_number(outcome->confidence).text);
}

static cz_status write_predictions(const evaluation *e, cz_error *err)
{
    char *path = NULL;
    cz_file *file = NULL;
    cz_string text = {0};
    cz_status status;

    CZ_TRY(cz_join(e->run->output.dir, CZ_PREDICTIONS_NAME, &path, err));
    CZ_TRY_CLEANUP(cz_file_replace(cz_system_fs(), path, &file, err));
    for (size_t row = 0; row < n_rows_of(e); row++) {
        CZ_TRY_CLEANUP(append_prediction(e, row, &text, err));
        if (text.length < PREDICTIONS_CHUNK_NBYTES && row + 1 < n_rows_of(e))
            continue;
        CZ_TRY_CLEANUP(cz_file_write(file, cz_file_nbytes(file), text.data, text.length, err));
        text.length = 0;
    }
    status = cz_file_commit(file, true, err);

cleanup:
    free(text.data);
    cz_file_close(file);
    free(path);
    return status;
}

static cz_status report_predictions(const evaluation *e, cz_error *err)
{
    cz_run *run = e->run;
    if (e->outcomes)
        CZ_TRY(write_predictions(e, err));
    cz_string line = {0};
    cz_status status = describe(e, run->result.model_step, run->model_epoch, &line, err);
    if (status == CZ_OK)
        status = cz_output_result(&run->output, CZ_PREDICT_RESULTS_NAME, line.data, err);
    free(line.data);
    return status;
}

cz_status cz_run_predict(cz_run *run, cz_error *err)
{
    evaluation e = {run, run->inputs.test_data, .prefix = "predict"};
    cz_status status = measure(&e, err);
    if (status == CZ_OK)
        status =
            cz_comm_agree(run->comm, run->rank == 0 ? report_predictions(&e, err) : CZ_OK, err);
    run->result.has_predictions = e.outcomes != NULL;
    if (e.n_targets > 0)
        run->result.test = e.metrics;
    free(e.outcomes);
    return status;
}
