#include "train/resume/saving.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "ckpt/ckpt.h"
#include "ckpt/formats/native/tags.h"
#include "ckpt/hf/lora/adapter.h"
#include "core/dtype.h"
#include "core/system.h"
#include "train/model/weights.h"
#include "train/output/folder.h"
#include "train/setup/device.h"

/* Collective. */
static cz_status note_commit(cz_run *run, const cz_save_result *result, cz_error *err)
{
    const char *dir = run->options->output_dir;
    run->saves.has_tag = true;
    run->saves.tagged_step = result->n_steps;
    if (result->in_background)
        cz_log_message(run->log, CZ_LOG_INFO,
                       "saved %s/%s in %.1f s, of which training stood still for %.2f s", dir,
                       result->tag, fmax(result->seconds, run->saves.waited_seconds),
                       run->saves.waited_seconds);
    else
        cz_log_message(run->log, CZ_LOG_INFO, "saved %s/%s in %.1f s", dir, result->tag,
                       result->seconds);
    const cz_status status =
        run->rank == 0 ? cz_output_claim(&run->output, result->tag, err) : CZ_OK;
    if (status == CZ_OK)
        cz_run_draw_picture(run);
    return cz_comm_agree(run->comm, status, err);
}

/* Collective. Takes note of how the save of `saves.step` ended. `fault` is read if `status` is a
 * failure. The run's own end is told by an error instead of a warning. */
static cz_status note_end(cz_run *run, const cz_save_result *result, cz_status status,
                          const cz_error *fault, cz_error *err)
{
    cz_run_saves *saves = &run->saves;
    saves->is_in_flight = false;
    saves->failure.status = CZ_OK;
    if (status != CZ_OK && cz_comm_is_broken(run->comm))
        return cz_fail(err, status, "%s", fault->message);
    if (result->state == CZ_SAVE_COMMITTED) {
        if (status != CZ_OK)
            cz_log_message(run->log, CZ_LOG_WARNING, "%s", fault->message);
        return note_commit(run, result, err);
    }
    cz_best *best = &run->state.best;
    if (saves->step > 0 && best->step == saves->step) {
        if (cz_beats(best, &saves->lost_best))
            saves->lost_best = *best;
        *best = saves->best_before;
    }
    cz_error_set(&saves->failure, status, "step %" PRIu64 " was not saved: %s", saves->step,
                 fault->message);
    if (!saves->is_awaited && saves->step < run->resolved.total_steps)
        cz_log_message(run->log, CZ_LOG_WARNING, "%s", saves->failure.message);
    return CZ_OK;
}

cz_status cz_run_poll_save(cz_run *run, bool wait, cz_error *err)
{
    if (!run->saves.is_in_flight)
        return CZ_OK;
    const double start = cz_seconds();
    cz_save_result result = CZ_SAVE_RESULT_INIT;
    cz_error fault;
    const cz_status status = cz_engine_poll_save(run->model.engine, wait, &result, &fault);
    run->saves.waited_seconds += wait ? cz_seconds() - start : 0;
    if (result.state != CZ_SAVE_IN_FLIGHT)
        return note_end(run, &result, status, &fault, err);
    return status == CZ_OK ? CZ_OK : cz_fail(err, status, "%s", fault.message);
}

/* A tensor that starts frozen and that the model's file does not have, or NULL. */
static const char *find_frozen_novelty(const cz_inputs *inputs)
{
    for (size_t i = 0; inputs->weights && i < inputs->tensors.count; i++) {
        const cz_model_tensor *tensor = &inputs->tensors.items[i];
        if (cz_frozen_in(&inputs->freezing, 0)[i] && cz_model_is_from_seed(inputs->weights, tensor))
            return tensor->name;
    }
    return NULL;
}

/* A checkpoint that holds its frozen weights may be their only copy, and nothing has shown that the
 * model has the same. Pruning would remove it in favor of tags without them. */
static bool leaves_frozen_out(const cz_run *run)
{
    return run->options->exclude_frozen_parameters && !find_frozen_novelty(&run->inputs) &&
           (!run->resumed || run->resumed->missing_checksums);
}

/* Collective. */
static cz_status begin(cz_run *run, size_t keep, cz_error *err)
{
    char *state = NULL;
    CZ_TRY(cz_comm_agree(run->comm, cz_output_sync(&run->output, err), err));
    cz_status status =
        cz_comm_agree(run->comm, cz_trainer_state_to_json(&run->state, &state, err), err);

    const cz_label best_tag = cz_step_tag(run->state.best.step);
    cz_save_options options = CZ_SAVE_OPTIONS_INIT;
    options.dir = run->options->output_dir;
    options.user_state = state;
    options.attachments = run->inputs.files.files;
    options.n_attachments = run->inputs.files.count;
    options.keep = run->saves.is_failing ? 0 : keep;
    options.spared_tag = run->saves.input_tag.text[0] ? run->saves.input_tag.text : best_tag.text;
    /* A run that is asked to stop must be able to go on. */
    options.exclude_moments = run->options->save_only_model && !run->saves.is_awaited;
    options.exclude_frozen = leaves_frozen_out(run);
    options.background = run->saves.has_snapshots;
    if (status == CZ_OK)
        status = cz_engine_save(run->model.engine, &options, err);
    free(state);
    return status;
}

cz_status cz_run_save(cz_run *run, size_t keep, cz_error *err)
{
    CZ_TRY(cz_run_poll_save(run, true, err));
    run->saves.step = cz_run_engine_info(run).n_steps;
    run->saves.is_in_flight = true;
    cz_error fault;
    const double start = cz_seconds();
    const cz_status status = begin(run, keep, &fault);
    run->saves.waited_seconds = cz_seconds() - start;
    if (status == CZ_OK)
        return cz_run_poll_save(run, false, err);

    cz_save_result result = CZ_SAVE_RESULT_INIT;
    cz_engine_poll_save(run->model.engine, false, &result, NULL);
    return note_end(run, &result, status, &fault, err);
}

static cz_status last_failure(const cz_run *run, cz_error *err)
{
    const cz_error *failure = &run->saves.failure;
    return failure->status == CZ_OK ? CZ_OK : cz_fail(err, failure->status, "%s", failure->message);
}

cz_status cz_run_save_and_wait(cz_run *run, cz_error *err)
{
    CZ_TRY(cz_run_poll_save(run, true, err));
    if (run->saves.has_tag && run->saves.tagged_step == cz_run_engine_info(run).n_steps &&
        !run->options->save_only_model)
        return CZ_OK;
    run->saves.is_awaited = true;
    cz_status status = cz_run_save(run, run->options->save_total_limit, err);
    if (status == CZ_OK)
        status = cz_run_poll_save(run, true, err);
    run->saves.is_awaited = false;
    return status == CZ_OK ? last_failure(run, err) : status;
}

cz_status cz_run_finish_saving(cz_run *run, cz_status status, cz_error *err)
{
    if (status == CZ_OK)
        return cz_run_poll_save(run, true, err);
    cz_error fault;
    if (!cz_comm_is_broken(run->comm) && cz_run_poll_save(run, true, &fault) != CZ_OK)
        cz_log_message(run->log, CZ_LOG_WARNING, "%s", fault.message);
    return status;
}

cz_status cz_run_save_would_replace(cz_run *run, bool *replaces, cz_error *err)
{
    const cz_label tag = cz_step_tag(cz_run_engine_info(run).n_steps);
    CZ_TRY(cz_run_poll_save(run, true, err));
    *replaces = run->output.overwrites && !run->output.is_claimed;
    cz_status status = CZ_OK;
    if (run->rank == 0 && !*replaces)
        status = cz_name_exists(cz_system_fs(), run->output.dir, tag.text, replaces, err);
    CZ_TRY(cz_comm_agree(run->comm, status, err));
    return cz_comm_any(run->comm, replaces, 1, err);
}

static bool has_last_save_failed(const cz_run *run)
{
    return run->saves.failure.status != CZ_OK && run->saves.step >= run->resolved.total_steps;
}

cz_status cz_run_check_last_save(const cz_run *run, cz_error *err)
{
    const cz_fs *fs = cz_system_fs();
    const char *dir = run->options->output_dir;
    if (!has_last_save_failed(run))
        return CZ_OK;
    bool replaces = run->output.overwrites || run->output.has_overwritten ||
                    cz_holds_file(fs, dir, CZ_MODEL_WEIGHTS_NAME) ||
                    cz_holds_file(fs, dir, CZ_ADAPTER_WEIGHTS);
    CZ_TRY(cz_comm_any(run->comm, &replaces, 1, err));
    if (!replaces)
        return CZ_OK;
    cz_log_message(run->log, CZ_LOG_INFO, "no model is written, since %s holds an earlier one",
                   dir);
    return last_failure(run, err);
}

cz_status cz_run_judge_last_save(const cz_run *run, cz_status status, cz_error *err)
{
    if (!has_last_save_failed(run))
        return status;
    if (status != CZ_OK) {
        cz_log_message(run->log, CZ_LOG_WARNING, "%s", run->saves.failure.message);
        return status;
    }
    cz_log_message(run->log, CZ_LOG_INFO, "the trained model is in %s", run->options->output_dir);
    return last_failure(run, err);
}

/* The most tags that the run will add to those in its folder, at one time. */
static size_t count_new_tags(const cz_run *run)
{
    const cz_resolved_args *resolved = &run->resolved;
    const size_t n_done = cz_run_engine_info(run).n_steps;
    const size_t interval = resolved->save_interval;
    const size_t limit = run->options->save_total_limit;
    if (run->options->save_strategy == CZ_STRATEGY_NO || n_done >= resolved->total_steps)
        return 0;
    const size_t n_saves =
        1 + (interval > 0 ? (resolved->total_steps - 1) / interval - n_done / interval : 0);
    if (limit == 0 || limit >= n_saves)
        return n_saves;

    /* A tag is pruned only once a newer one is whole, and then gives its room to the next. */
    cz_tags tags = {0};
    size_t n_old = 0;
    if (run->output.continues)
        cz_tags_list(cz_system_fs(), run->options->output_dir, &tags, NULL);
    for (size_t i = 0; i < tags.count; i++)
        n_old += tags.tags[i].run_id == run->resumed->run.run_id;
    cz_tags_clear(&tags);
    return limit + 1 - cz_min(n_old, limit);
}

static void check_disk(const cz_run *run, const cz_footprint *footprint)
{
    const cz_train_options *options = run->options;
    const size_t n_tags = count_new_tags(run);
    const cz_engine_info info = cz_run_engine_info(run);
    const size_t numel = run->inputs.config.lora.rank > 0 ? info.trainable_numel : info.numel;
    const double model_nbytes = (double)(numel * cz_dtype_nbytes(cz_run_output_dtype(run)));
    const size_t state_nbytes = footprint->checkpoint_state_nbytes;
    const size_t frozen_nbytes =
        run->output.continues ? 0 : footprint->checkpoint_nbytes - state_nbytes;
    const double nbytes =
        (double)n_tags * (double)state_nbytes + (double)frozen_nbytes + model_nbytes;
    const cz_fs *fs = cz_system_fs();
    const double free_nbytes = (double)fs->free_nbytes(fs->context, options->output_dir);
    if (n_tags > 0 && nbytes > free_nbytes)
        cz_log_message(run->log, CZ_LOG_WARNING,
                       "the disk of %s has %s free, but %zu checkpoint%s and the model take %s; "
                       "free some space, or keep fewer with --save_total_limit",
                       options->output_dir, cz_bytes_text(free_nbytes).text, n_tags,
                       n_tags == 1 ? "" : "s", cz_bytes_text(nbytes).text);
}

cz_status cz_run_describe_saving(const cz_run *run, cz_error *err)
{
    const cz_train_options *options = run->options;
    if (!options->do_train || options->save_strategy == CZ_STRATEGY_NO)
        return CZ_OK;
    const cz_workload workload = cz_run_workload(run);
    cz_footprint footprint;
    CZ_TRY(cz_footprint_of(&workload, &footprint, err));
    const char *novelty = find_frozen_novelty(&run->inputs);
    if (leaves_frozen_out(run))
        footprint.checkpoint_nbytes = footprint.checkpoint_state_nbytes;
    else if (options->exclude_frozen_parameters && novelty)
        cz_log_message(run->log, CZ_LOG_WARNING,
                       "--exclude_frozen_parameters has no effect, since %s is frozen, and new: "
                       "the model's file does not have it",
                       novelty);
    else if (options->exclude_frozen_parameters)
        cz_log_message(run->log, CZ_LOG_WARNING,
                       "--exclude_frozen_parameters has no effect, since %s did not leave frozen "
                       "weights out, and may hold their only copy",
                       cz_ckpt_dir(run->resumed));
    const cz_label tag_size = cz_bytes_text((double)footprint.checkpoint_nbytes);
    const cz_label snapshot_size = cz_bytes_text((double)footprint.snapshot_nbytes);
    if (cz_run_engine_info(run).snapshot_nbytes > 0)
        cz_log_message(run->log, CZ_LOG_INFO,
                       "saves:   %s each, in the background, from a snapshot of %s a rank",
                       tag_size.text, snapshot_size.text);
    else if (options->background_save)
        cz_log_message(run->log, CZ_LOG_INFO,
                       "saves:   %s each, directly, since RAM has no room for a snapshot of %s a "
                       "rank",
                       tag_size.text, snapshot_size.text);
    else
        cz_log_message(run->log, CZ_LOG_INFO, "saves:   %s each, directly", tag_size.text);
    check_disk(run, &footprint);
    return CZ_OK;
}
