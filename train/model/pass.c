#include "train/model/pass.h"

#include <assert.h>

#include "train/model/activations.h"

static cz_status forward_units(const cz_model *model, cz_slot *slot, cz_error *err)
{
    for (size_t unit = model->n_earlier_units; unit < cz_end_unit(model); unit++)
        CZ_TRY(cz_model_forward(model, unit, slot, err));
    if (model->n_later_units > 0)
        return CZ_OK;
    return cz_staging_download_loss(&slot->staging, slot->loss, err);
}

cz_status cz_forward_pass(const cz_model *model, cz_slot *slot, const cz_batch *batch,
                          cz_model_mode mode, double loss_factor, cz_error *err)
{
    slot->tokens.n_tokens = 0;
    if (batch->n_targets == 0)
        return CZ_OK;
    CZ_TRY(cz_slot_load(model, slot, batch, mode, loss_factor, err));
    return forward_units(model, slot, err);
}

cz_status cz_backward_pass(const cz_model *model, cz_slot *slot, cz_error *err)
{
    if (slot->tokens.n_tokens == 0)
        return CZ_OK;
    for (size_t unit = cz_end_unit(model); unit-- > model->n_earlier_units;)
        CZ_TRY(cz_model_backward(model, unit, slot, err));
    return CZ_OK;
}

static cz_status copy_stream(const cz_model *model, const cz_slot *slot, void *dst, const void *src,
                             cz_error *err)
{
    const cz_device *device = model->ops->device;
    return device->copy(device->context, dst, src,
                        cz_stream_nbytes(model->config, slot->tokens.n_tokens), CZ_DEVICE_TO_DEVICE,
                        device->stream, err);
}

static cz_status receive_input(const cz_model *model, const cz_slot *slot,
                               const cz_stage_call *call, void *dst, cz_error *err)
{
    assert(call->input_nbytes == cz_stream_nbytes(model->config, slot->tokens.n_tokens));
    return copy_stream(model, slot, dst, call->input, err);
}

static cz_status send_output(const cz_model *model, const cz_slot *slot, const void *src,
                             cz_stage_call *call, cz_error *err)
{
    call->output_nbytes = cz_stream_nbytes(model->config, slot->tokens.n_tokens);
    return copy_stream(model, slot, call->output, src, err);
}

cz_status cz_pipeline_forward(const cz_model *model, cz_slot *slot, const cz_batch *batch,
                              cz_model_mode mode, double loss_factor, cz_stage_call *call,
                              cz_error *err)
{
    const size_t first = model->n_earlier_units;
    const size_t end = cz_end_unit(model);
    slot->tokens.n_tokens = 0;
    if (batch->n_targets == 0)
        return CZ_OK;
    CZ_TRY(cz_slot_load(model, slot, batch, mode, loss_factor, err));
    if (first > 0)
        CZ_TRY(receive_input(model, slot, call, cz_slot_value(slot, first, CZ_GRAPH_INPUT), err));
    CZ_TRY(forward_units(model, slot, err));
    if (model->n_later_units == 0)
        return CZ_OK;
    const cz_graph_value output = cz_graph_output(&model->tensors->graphs[end - 1]);
    return send_output(model, slot, cz_slot_value(slot, end - 1, output), call, err);
}

cz_status cz_pipeline_backward(const cz_model *model, cz_slot *slot, cz_stage_call *call,
                               cz_error *err)
{
    const size_t first = model->n_earlier_units;
    if (slot->tokens.n_tokens == 0)
        return CZ_OK;
    void *gradient = cz_slot_shared(slot, CZ_SHARED_STREAM_GRAD);
    if (call->input)
        CZ_TRY(receive_input(model, slot, call, gradient, err));
    CZ_TRY(cz_backward_pass(model, slot, err));
    if (!slot->layout.units[first].backward.has_grad[CZ_GRAPH_INPUT])
        return CZ_OK;
    return send_output(model, slot, gradient, call, err);
}
