#include "train/loop/microbatches.h"

#include "train/model/pass.h"

typedef struct passing {
    cz_run *run;
    const cz_rows_pass *pass;
} passing;

static cz_row_range rows_of(const passing *p, size_t micro_batch)
{
    const cz_row_range all = p->pass->rows;
    const size_t n_replicas = p->run->n_replicas;
    const size_t index = micro_batch * n_replicas + p->run->rank % n_replicas;
    const size_t begin = cz_min(all.begin + index * p->pass->batch_rows, all.end);
    return (cz_row_range){all.epoch, begin, cz_min(begin + p->pass->batch_rows, all.end)};
}

static cz_status forward(void *context, cz_stage_call *call, cz_error *err)
{
    const passing *p = context;
    const cz_rows_pass *pass = p->pass;
    cz_run *run = p->run;
    cz_slot *slot = run->slots[call->slot];
    const cz_row_range rows = rows_of(p, call->micro_batch);
    cz_dataset_fill(pass->data, rows, &run->batch);
    CZ_TRY(
        cz_stage_forward(&run->model, slot, &run->batch, pass->mode, pass->loss_factor, call, err));
    if (pass->note && run->model.n_later_units == 0)
        return pass->note(pass->context, slot, rows, err);
    return CZ_OK;
}

static cz_status backward(void *context, cz_stage_call *call, cz_error *err)
{
    cz_run *run = ((const passing *)context)->run;
    return cz_stage_backward(&run->model, run->slots[call->slot], call, err);
}

cz_status cz_run_pass(cz_run *run, const cz_rows_pass *pass, cz_error *err)
{
    const size_t n_rows = pass->rows.end - pass->rows.begin;
    passing p = {run, pass};
    cz_pipeline_pass calls = CZ_PIPELINE_PASS_INIT;
    calls.n_micro_batches = cz_divide_up(n_rows, pass->batch_rows * run->n_replicas);
    calls.context = &p;
    calls.forward = forward;
    calls.backward = pass->mode == CZ_MODEL_TRAIN ? backward : NULL;
    return cz_engine_run_pipeline(run->model.engine, &calls, err);
}

cz_status cz_run_add_loss(cz_run *run, double *loss, cz_error *err)
{
    for (size_t i = 0; i < CZ_MAX_STAGES && run->slots[i]; i++) {
        double part = 0;
        const cz_status status = cz_slot_take_loss(run->slots[i], &part, err);
        if (status != CZ_OK)
            return cz_engine_abort(run->model.engine, status, err);
        *loss += part;
    }
    return CZ_OK;
}
