#include "train/loop/microbatches.h"

#include "core/comm/comm.h"
#include "train/model/pass.h"

static size_t count_micro_batches(const cz_run *run, const cz_rows_pass *pass)
{
    return cz_divide_up(pass->rows.end - pass->rows.begin, pass->batch_rows * run->n_replicas);
}

/* Fills the run's batch with this rank's rows of a micro-batch, and returns which they are. */
static cz_row_range fill_batch(cz_run *run, const cz_rows_pass *pass, size_t micro_batch)
{
    const cz_row_range all = pass->rows;
    const size_t index = micro_batch * run->n_replicas + run->rank % run->n_replicas;
    const size_t begin = cz_min(all.begin + index * pass->batch_rows, all.end);
    const cz_row_range rows = {all.epoch, begin, cz_min(begin + pass->batch_rows, all.end)};
    cz_dataset_fill(pass->data, rows, &run->batch);
    return rows;
}

static cz_status begin_backward(const cz_run *run, const cz_rows_pass *pass, size_t micro_batch,
                                cz_error *err)
{
    const bool is_last = micro_batch + 1 == count_micro_batches(run, pass);
    return cz_engine_set_phase(run->model.engine,
                               is_last ? CZ_PHASE_LAST_BACKWARD : CZ_PHASE_BACKWARD, err);
}

static cz_status run_micro_batch(cz_run *run, const cz_rows_pass *pass, size_t micro_batch,
                                 cz_error *err)
{
    cz_slot *slot = run->slots[0];
    const cz_row_range rows = fill_batch(run, pass, micro_batch);
    CZ_TRY(cz_engine_set_phase(run->model.engine, CZ_PHASE_FORWARD, err));
    CZ_TRY(cz_forward_pass(&run->model, slot, &run->batch, pass->mode, pass->loss_factor, err));
    if (pass->note)
        CZ_TRY(pass->note(pass->context, slot, rows, err));
    if (pass->mode != CZ_MODEL_TRAIN)
        return CZ_OK;
    CZ_TRY(begin_backward(run, pass, micro_batch, err));
    return cz_backward_pass(&run->model, slot, err);
}

/* In a pipeline the engine orders the forwards and backwards, and calls back for each. */
typedef struct pipeline_context {
    cz_run *run;
    const cz_rows_pass *pass;
} pipeline_context;

static cz_status pipeline_forward(void *context, cz_stage_call *call, cz_error *err)
{
    const pipeline_context *pipeline = context;
    const cz_rows_pass *pass = pipeline->pass;
    cz_run *run = pipeline->run;
    cz_slot *slot = run->slots[call->slot];
    const cz_row_range rows = fill_batch(run, pass, call->micro_batch);
    CZ_TRY(cz_engine_set_phase(run->model.engine, CZ_PHASE_FORWARD, err));
    CZ_TRY(cz_pipeline_forward(&run->model, slot, &run->batch, pass->mode, pass->loss_factor, call,
                               err));
    if (pass->note && run->model.n_later_units == 0)
        return pass->note(pass->context, slot, rows, err);
    return CZ_OK;
}

static cz_status pipeline_backward(void *context, cz_stage_call *call, cz_error *err)
{
    const pipeline_context *pipeline = context;
    cz_run *run = pipeline->run;
    CZ_TRY(begin_backward(run, pipeline->pass, call->micro_batch, err));
    return cz_pipeline_backward(&run->model, run->slots[call->slot], call, err);
}

static cz_status run_pipeline(cz_run *run, const cz_rows_pass *pass, cz_error *err)
{
    pipeline_context context = {run, pass};
    cz_pipeline_pass calls = CZ_PIPELINE_PASS_INIT;
    calls.n_micro_batches = count_micro_batches(run, pass);
    calls.context = &context;
    calls.forward = pipeline_forward;
    calls.backward = pass->mode == CZ_MODEL_TRAIN ? pipeline_backward : NULL;
    return cz_engine_run_pipeline(run->model.engine, &calls, err);
}

cz_status cz_run_pass(cz_run *run, const cz_rows_pass *pass, cz_error *err)
{
    if (cz_comm_n_pipeline_stages(run->comm) > 1)
        return run_pipeline(run, pass, err);
    for (size_t i = 0; i < count_micro_batches(run, pass); i++) {
        const cz_status status = run_micro_batch(run, pass, i, err);
        if (status != CZ_OK)
            return cz_engine_abort(run->model.engine, status, err);
    }
    return CZ_OK;
}

cz_status cz_run_add_loss(cz_run *run, double *loss, cz_error *err)
{
    for (size_t i = 0; i < CZ_MAX_PIPELINE_STAGES && run->slots[i]; i++) {
        double part = 0;
        const cz_status status = cz_slot_take_loss(run->slots[i], &part, err);
        if (status != CZ_OK)
            return cz_engine_abort(run->model.engine, status, err);
        *loss += part;
    }
    return CZ_OK;
}
