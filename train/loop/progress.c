#include "train/loop/progress.h"

#include <math.h>

#include "ckpt/ckpt.h"

static cz_status find_place_in_data(cz_run *run, cz_error *err)
{
    const cz_train_options *options = run->options;
    const cz_dataset_info *data = cz_dataset_describe(run->inputs.train_data);
    const uint64_t order = cz_mix(data->fingerprint, options->shuffle ? options->seed + 1 : 0);
    cz_trainer_state *state = &run->state;
    if (state->is_foreign) {
        cz_trainer_state_settle(state, cz_ckpt_step(run->resumed), data->n_rows,
                                run->resolved.step_rows);
        state->data_order = order;
        if (options->shuffle)
            cz_log_message(run->log, CZ_LOG_INFO,
                           "DeepSpeed's run shuffled in its own way, so the rest of this epoch may "
                           "repeat rows of its start");
    }
    const bool fits = state->data_order == order && state->n_rows_done < data->n_rows;
    run->has_other_rows = run->resumed && !fits;
    if (run->has_other_rows && !options->ignore_data_skip)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "%s was trained on other rows than %s gives, or in another order; use the "
                       "same file and the same data flags, such as --max_seq_length, --packing and "
                       "--seed, or start at the first row with --ignore_data_skip",
                       cz_ckpt_dir(run->resumed), options->train_file);
    if (options->ignore_data_skip)
        state->n_rows_done = 0;
    state->data_order = order;
    return CZ_OK;
}

static size_t rescale(size_t count, size_t before, size_t now)
{
    if (before == now || before == 0)
        return count;
    return (size_t)ceil((double)count * (double)now / (double)before);
}

/* Epochs of other data have another length, of which the run has done the same fraction. */
static void resume_counts(cz_run *run)
{
    cz_trainer_state *state = &run->state;
    cz_resolved_args *resolved = &run->resolved;
    cz_run_state *saved = &run->resumed->run;
    const size_t before = state->is_nominal ? state->n_nominal_steps : saved->n_steps;
    if (!run->options->inherits_max_steps)
        state->n_nominal_steps = rescale(state->n_nominal_steps, state->nominal_epoch_steps,
                                         resolved->nominal_epoch_steps);
    const size_t now = resolved->is_nominal ? state->n_nominal_steps : saved->n_steps;
    saved->n_updates = rescale(saved->n_updates, before, now);

    /* With --dataloader_drop_last and another batch, it may stand among the dropped rows. */
    if (state->n_rows_done >= resolved->epoch_rows) {
        state->epoch++;
        state->n_rows_done = 0;
    }
    const cz_resume_point from = {saved->n_steps, state->n_nominal_steps, state->n_rows_done};
    cz_resolve_resume(resolved, from);
}

cz_status cz_run_find_progress(cz_run *run, cz_error *err)
{
    cz_trainer_state *state = &run->state;
    cz_resolved_args *resolved = &run->resolved;
    const cz_dataset *data = run->inputs.train_data;
    if (state->nominal_rows > 0)
        resolved->nominal_rows = state->nominal_rows;
    CZ_TRY(
        cz_resolve_length(resolved, data ? cz_dataset_describe(data)->n_rows : 0, run->log, err));
    if (!data)
        return CZ_OK;
    CZ_TRY(find_place_in_data(run, err));
    if (run->resumed)
        resume_counts(run);
    state->nominal_rows = resolved->nominal_rows;
    state->nominal_epoch_steps = resolved->nominal_epoch_steps;
    state->is_nominal = resolved->is_nominal;
    return CZ_OK;
}

size_t cz_run_counted_steps(const cz_run *run)
{
    if (run->resolved.is_nominal)
        return run->state.n_nominal_steps;
    if (run->model.engine)
        return cz_run_engine_info(run).n_steps;
    return run->resumed ? cz_ckpt_step(run->resumed) : 0;
}

cz_row_range cz_run_next_rows(const cz_run *run)
{
    const cz_trainer_state *state = &run->state;
    return (cz_row_range){
        .epoch = {run->options->seed, state->epoch, run->options->shuffle},
        .begin = state->n_rows_done,
        .end = cz_min(state->n_rows_done + run->resolved.step_rows, run->resolved.epoch_rows),
    };
}

void cz_run_advance(cz_run *run, cz_row_range rows, bool has_updated)
{
    const cz_resolved_args *resolved = &run->resolved;
    cz_trainer_state *state = &run->state;
    const size_t before = cz_nominal_step(resolved, state->epoch, state->n_rows_done);
    state->epoch += rows.end == resolved->epoch_rows;
    state->n_rows_done = rows.end % resolved->epoch_rows;
    const size_t n_nominal_steps =
        cz_nominal_step(resolved, state->epoch, state->n_rows_done) - before;
    state->n_nominal_steps += n_nominal_steps;
    /* The engine has moved its schedule by one. */
    if (has_updated && resolved->is_nominal)
        cz_engine_move_schedule(run->model.engine, (int64_t)n_nominal_steps - 1);
}
