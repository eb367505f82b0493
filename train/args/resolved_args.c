#include "train/args/resolved_args.h"

#include <math.h>
#include <string.h>
#include <strings.h>

#include "core/numbers.h"
#include "core/text.h"
#include "train/args/auto_config.h"
#include "zero/config/fill_auto.h"
#include "zero/config/rules.h"

#define MAX_STEP_ROWS 1e9
#define MAX_STEPS 1e15

static void warn_if(const cz_log *log, bool condition, const char *text)
{
    if (condition)
        cz_log_message(log, CZ_LOG_WARNING, "%s", text);
}

static void warn_of_config(const cz_config *config, const cz_log *log)
{
    for (const char *line = cz_config_warnings(config); *line;) {
        const size_t length = strcspn(line, "\n");
        cz_log_message(log, CZ_LOG_WARNING, "%.*s", (int)length, line);
        line += length + (line[length] == '\n');
    }
}

static void warn_if_overruled(const cz_resolved_args *resolved, const cz_log *log, bool condition,
                              const char *flag)
{
    if (condition)
        cz_log_message(log, CZ_LOG_WARNING,
                       "%s has no effect, since %s; to use the flag, remove the scheduler block",
                       flag, cz_config_describe(resolved->config, CZ_KEY_SCHEDULER_TYPE).text);
}

static void warn_of_overruled_flags(const cz_resolved_args *resolved, const cz_log *log)
{
    const cz_train_options *options = resolved->options;
    const cz_given_options *given = &options->given;
    const cz_schedule *schedule = &resolved->settings.schedule;
    if (!cz_schedule_is_deepspeed(schedule->type))
        return;
    warn_if_overruled(resolved, log, given->lr_scheduler_type, "--lr_scheduler_type");
    warn_if_overruled(resolved, log, options->lr_scheduler_kwargs != NULL, "--lr_scheduler_kwargs");
    if (cz_schedule_takes(schedule->type, CZ_KEY_WARMUP_STEPS))
        return;
    warn_if_overruled(resolved, log, given->warmup_steps, "--warmup_steps");
    warn_if_overruled(resolved, log, given->warmup_ratio, "--warmup_ratio");
    warn_if_overruled(resolved, log, given->adam_beta1 && schedule->cycle.moves_betas,
                      "--adam_beta1");
    warn_if_overruled(resolved, log, given->adam_beta2 && schedule->cycle.moves_betas,
                      "--adam_beta2");
}

static void warn_of_unused_flags(const cz_resolved_args *resolved, const cz_log *log)
{
    const cz_train_options *options = resolved->options;
    const cz_given_options *given = &options->given;
    const cz_schedule_type schedule = resolved->settings.schedule.type;
    warn_if(log,
            schedule == CZ_SCHEDULE_CONSTANT &&
                (options->warmup_steps > 0 || options->warmup_ratio > 0),
            "the constant schedule ignores the warmup; use constant_with_warmup");
    warn_if(log, options->warmup_steps > 0 && options->warmup_ratio > 0,
            "--warmup_ratio has no effect beside --warmup_steps; drop one of them");
    warn_if(log, options->max_steps > 0 && given->num_train_epochs,
            "--num_train_epochs has no effect beside --max_steps; drop one of them");
    warn_if(log, given->save_steps && options->save_strategy != CZ_STRATEGY_STEPS,
            "--save_steps has no effect without --save_strategy steps");
    warn_if(log, given->eval_steps && options->eval_strategy != CZ_STRATEGY_STEPS,
            "--eval_steps has no effect without --validation_file and --eval_strategy steps");
    warn_if(log, given->logging_steps && options->logging_strategy != CZ_STRATEGY_STEPS,
            "--logging_steps does not change the logging without --logging_strategy steps");
    const bool reads_train_file =
        options->do_train || (options->splits_train_file && options->do_eval);
    warn_if(log, options->train_file && !reads_train_file && !given->do_train,
            "--train_file is not used; add --do_train");
    warn_if(log, options->validation_file && !options->do_eval && !given->do_eval,
            options->splits_train_file ? "the rows that are held out are not used; add --do_eval"
                                       : "--validation_file is not used; add --do_eval");
    warn_if(log, options->validation_split_percentage > 0 && !options->splits_train_file,
            "--validation_split_percentage has no effect beside --validation_file");
    warn_if(log, options->test_file && !options->do_predict && !given->do_predict,
            "--test_file is not used; add --do_predict");
    warn_if(log, options->metric_for_best_model && !cz_best_flag(options),
            "--metric_for_best_model has no effect without --load_best_model_at_end or "
            "--save_strategy best");
    for (const char *const *name = options->report_to; name && *name; name++) {
        if (strcmp(*name, "tensorboard") != 0 && strcmp(*name, "all") != 0 &&
            strcasecmp(*name, "none") != 0)
            cz_log_message(log, CZ_LOG_INFO,
                           "--report_to %s has no effect; the metrics are in metrics.jsonl", *name);
    }
}

static cz_status check_full_eval(const cz_resolved_args *resolved, bool is_asked, cz_dtype dtype,
                                 cz_error *err)
{
    const bool evaluates = resolved->options->do_eval || resolved->options->do_predict;
    if (!is_asked || !evaluates || resolved->settings.weight_dtype == dtype)
        return CZ_OK;
    const char *name = cz_dtype_name(dtype);
    return cz_fail(err, CZ_ERR_CONFIG,
                   "--%s_full_eval asks for another type than the run's, which evaluates in %s; "
                   "drop it, or run with --%s",
                   name, cz_dtype_name(resolved->settings.weight_dtype), name);
}

/* OneCycle and LRRangeTest have rates of their own, which the flag does not fill. */
static cz_status check_rate(const cz_resolved_args *resolved, cz_error *err)
{
    const cz_train_options *options = resolved->options;
    const cz_schedule *schedule = &resolved->settings.schedule;
    const bool is_cycle = schedule->type == CZ_SCHEDULE_ONE_CYCLE;
    const double rate = is_cycle ? schedule->high.values[0] : schedule->low.values[0];
    if ((!is_cycle && schedule->type != CZ_SCHEDULE_RANGE_TEST) || !options->do_train ||
        !options->given.learning_rate || options->learning_rate == rate)
        return CZ_OK;
    return cz_fail(err, CZ_ERR_CONFIG,
                   "--learning_rate is %s, but %s, which has the rate %s; drop the flag, or remove "
                   "the scheduler block",
                   cz_double_text(options->learning_rate).text,
                   cz_config_describe(resolved->config, CZ_KEY_SCHEDULER_TYPE).text,
                   cz_double_text(rate).text);
}

/* Flags that are accepted only where they ask for what the run does anyway. */
static cz_status check_fixed_flags(const cz_resolved_args *resolved, cz_error *err)
{
    const cz_train_options *options = resolved->options;
    if (!options->average_tokens_across_devices && options->do_train && resolved->n_ranks > 1)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "--average_tokens_across_devices is false, but a step's loss is always the "
                       "mean over the targets of all %zu ranks; drop the flag",
                       resolved->n_ranks);
    CZ_TRY(check_rate(resolved, err));
    CZ_TRY(check_full_eval(resolved, options->bf16_full_eval, CZ_BF16, err));
    return check_full_eval(resolved, options->fp16_full_eval, CZ_FP16, err);
}

static cz_status resolve_config(cz_resolved_args *resolved, cz_error *err)
{
    const cz_train_options *options = resolved->options;
    CZ_TRY(cz_config_of_options(options, &resolved->config, err));
    resolved->decay_all = cz_config_decays_all(resolved->config);
    const size_t n_steps = options->max_steps > 0 ? (size_t)options->max_steps : CZ_UNKNOWN_LENGTH;
    CZ_TRY(cz_fill_from_options(resolved->config, options, resolved->n_ranks, n_steps, err));
    if (options->resumes_8bit_state && !cz_config_is_set(resolved->config, CZ_KEY_8BIT_STATE))
        CZ_TRY(cz_config_fill(resolved->config, cz_key_of(CZ_KEY_8BIT_STATE)->path, "\"8bit\"",
                              "the checkpoint", err));

    cz_config trial = *resolved->config; /* Borrows the name, and so is not destroyed. */
    cz_config_fill_placeholders(&trial);
    CZ_TRY(cz_config_resolve(&trial, resolved->n_ranks, &resolved->settings, err));
    CZ_TRY(check_fixed_flags(resolved, err));

    const size_t micro = resolved->settings.micro_batch_rows;
    const size_t accumulation = resolved->settings.accumulation_steps;
    if ((double)micro * (double)accumulation * (double)resolved->n_ranks > MAX_STEP_ROWS)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "a step would take %zu x %zu x %zu rows, and the limit is 1e9; lower the "
                       "batch size or the accumulation",
                       micro, accumulation, resolved->n_ranks);
    resolved->step_rows = resolved->nominal_rows = micro * accumulation * resolved->n_ranks;
    return CZ_OK;
}

cz_status cz_resolve_args(const cz_train_options *options, size_t n_ranks, const cz_log *log,
                          cz_resolved_args *out, cz_error *err)
{
    *out = (cz_resolved_args){.options = options, .n_ranks = n_ranks};
    const cz_status status = resolve_config(out, err);
    if (status != CZ_OK) {
        cz_resolved_args_clear(out);
        return status;
    }
    warn_of_config(out->config, log);
    warn_of_overruled_flags(out, log);
    warn_of_unused_flags(out, log);
    return CZ_OK;
}

static size_t interval_of(const cz_resolved_args *resolved, cz_strategy strategy, double steps)
{
    if (strategy == CZ_STRATEGY_STEPS)
        return cz_steps_of(steps, resolved->total_steps);
    return strategy == CZ_STRATEGY_EPOCH ? resolved->steps_per_epoch : 0;
}

static void set_total_steps(cz_resolved_args *resolved, size_t total_steps)
{
    const cz_train_options *options = resolved->options;
    resolved->total_steps = total_steps;
    resolved->log_interval =
        interval_of(resolved, options->logging_strategy, options->logging_steps);
    resolved->save_interval = interval_of(resolved, options->save_strategy, options->save_steps);
    resolved->eval_interval = interval_of(resolved, options->eval_strategy, options->eval_steps);
}

static cz_status count_epoch_rows(cz_resolved_args *resolved, size_t n_rows, const cz_log *log,
                                  cz_error *err)
{
    const size_t rows_at_a_time = resolved->settings.micro_batch_rows * resolved->n_ranks;
    const bool drops = cz_config_is_on(resolved->config, CZ_KEY_DROP_LAST);
    const size_t n_dropped = drops ? n_rows % rows_at_a_time : 0;
    resolved->epoch_rows = n_rows - n_dropped;
    if (n_dropped > 0 && n_dropped == n_rows)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "dataloader_drop_last would drop all %zu rows, since the ranks take %zu at "
                       "a time; turn it off, or use a smaller batch",
                       n_rows, rows_at_a_time);
    if (n_dropped > 0)
        cz_log_message(log, CZ_LOG_INFO,
                       "--dataloader_drop_last leaves out %zu of %s rows an epoch", n_dropped,
                       cz_count_text(n_rows).text);
    return CZ_OK;
}

static cz_status count_steps(cz_resolved_args *resolved, size_t n_rows, cz_error *err)
{
    const cz_train_options *options = resolved->options;
    if (n_rows == 0)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "%s gives no row to train on; add data, or lower --max_seq_length",
                       options->train_file);
    resolved->steps_per_epoch = cz_divide_up(n_rows, resolved->step_rows);
    resolved->nominal_epoch_steps = cz_divide_up(n_rows, resolved->nominal_rows);
    resolved->is_nominal = options->max_steps <= 0 || options->inherits_max_steps;
    const double total =
        options->max_steps > 0
            ? (double)options->max_steps
            : ceil(options->num_train_epochs * (double)resolved->nominal_epoch_steps);
    if (total > MAX_STEPS)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "the run would take %s steps, and the limit is 1e15; lower "
                       "--num_train_epochs",
                       cz_double_text(total).text);
    resolved->length = (size_t)total;
    set_total_steps(resolved, resolved->length);
    return CZ_OK;
}

static void warn_of_schedule(const cz_resolved_args *resolved, const cz_log *log)
{
    const cz_schedule *schedule = &resolved->settings.schedule;
    if (cz_schedule_needs_total(schedule->type) && schedule->total_steps != resolved->total_steps)
        cz_log_message(log, CZ_LOG_WARNING,
                       "%s, but the run has %zu steps; make it \"auto\", or set --max_steps",
                       cz_config_describe(resolved->config, CZ_KEY_TOTAL_STEPS).text,
                       resolved->total_steps);
    if (schedule->warmup_steps > resolved->total_steps)
        cz_log_message(log, CZ_LOG_WARNING,
                       "the warmup of %s steps outlasts the run's %s, so the learning rate never "
                       "reaches its peak; shorten the warmup",
                       cz_count_text(schedule->warmup_steps).text,
                       cz_count_text(resolved->total_steps).text);
}

cz_status cz_resolve_length(cz_resolved_args *resolved, size_t n_train_rows, const cz_log *log,
                            cz_error *err)
{
    if (!resolved->options->do_train) {
        cz_config_fill_placeholders(resolved->config);
        return CZ_OK;
    }
    CZ_TRY(count_epoch_rows(resolved, n_train_rows, log, err));
    CZ_TRY(count_steps(resolved, resolved->epoch_rows, err));
    CZ_TRY(cz_fill_from_options(resolved->config, resolved->options, resolved->n_ranks,
                                resolved->total_steps, err));
    CZ_TRY(cz_config_resolve(resolved->config, resolved->n_ranks, &resolved->settings, err));
    const cz_schedule *schedule = &resolved->settings.schedule;
    if (cz_schedule_needs_total(schedule->type) && schedule->total_steps < resolved->length)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "%s, but the run has %zu steps, and would go on past its schedule; make it "
                       "\"auto\", or set --max_steps",
                       cz_config_describe(resolved->config, CZ_KEY_TOTAL_STEPS).text,
                       resolved->length);
    warn_of_schedule(resolved, log);
    return CZ_OK;
}

size_t cz_nominal_step(const cz_resolved_args *resolved, size_t epoch, size_t n_rows_done)
{
    return epoch * resolved->nominal_epoch_steps + n_rows_done / resolved->nominal_rows;
}

/* The steps between two rows of one epoch, at the present batch size. */
static size_t steps_between(const cz_resolved_args *resolved, size_t begin, size_t end)
{
    return end > begin ? cz_divide_up(end - begin, resolved->step_rows) : 0;
}

static size_t count_steps_left(const cz_resolved_args *resolved, cz_resume_point from)
{
    if (from.n_nominal_steps >= resolved->length)
        return 0;
    const size_t end =
        cz_nominal_step(resolved, 0, from.n_rows_done) + resolved->length - from.n_nominal_steps;
    const size_t n_epoch_ends = end / resolved->nominal_epoch_steps;
    const size_t end_row = end % resolved->nominal_epoch_steps * resolved->nominal_rows;
    if (n_epoch_ends == 0)
        return steps_between(resolved, from.n_rows_done, end_row);
    return steps_between(resolved, from.n_rows_done, resolved->epoch_rows) +
           (n_epoch_ends - 1) * resolved->steps_per_epoch + steps_between(resolved, 0, end_row);
}

void cz_resolve_resume(cz_resolved_args *resolved, cz_resume_point from)
{
    const size_t epoch_end =
        from.n_steps + steps_between(resolved, from.n_rows_done, resolved->epoch_rows);
    resolved->epoch_phase = epoch_end % resolved->steps_per_epoch;
    if (resolved->is_nominal)
        set_total_steps(resolved, from.n_steps + count_steps_left(resolved, from));
}

void cz_resolved_args_clear(cz_resolved_args *resolved)
{
    cz_config_destroy(resolved->config);
    *resolved = (cz_resolved_args){0};
}

static bool is_due(const cz_resolved_args *resolved, cz_strategy strategy, size_t interval,
                   size_t step)
{
    const size_t phase = strategy == CZ_STRATEGY_EPOCH ? resolved->epoch_phase : 0;
    return step == resolved->total_steps || (interval > 0 && step % interval == phase);
}

bool cz_logs_at(const cz_resolved_args *resolved, size_t step)
{
    return is_due(resolved, resolved->options->logging_strategy, resolved->log_interval, step) ||
           (step == 1 && resolved->options->logging_first_step);
}

bool cz_saves_at(const cz_resolved_args *resolved, size_t step)
{
    const cz_strategy strategy = resolved->options->save_strategy;
    return strategy != CZ_STRATEGY_NO && is_due(resolved, strategy, resolved->save_interval, step);
}

bool cz_evaluates_at(const cz_resolved_args *resolved, size_t step)
{
    return resolved->options->do_eval &&
           is_due(resolved, resolved->options->eval_strategy, resolved->eval_interval, step);
}
