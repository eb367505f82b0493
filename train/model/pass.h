/* The forward and the backward pass of one micro-batch. A batch without targets does nothing. */
#ifndef CZ_TRAIN_MODEL_PASS_H
#define CZ_TRAIN_MODEL_PASS_H

#include <czero/pipeline.h>

#include "train/model/model.h"

/* Through the whole model. The loss counts for cz_slot_take_loss(). */
cz_status cz_forward_pass(const cz_model *model, cz_slot *slot, const cz_batch *batch,
                          cz_model_mode mode, double loss_factor, cz_error *err);

/* Gives the engine the gradients of `loss_factor` times the loss, and reduces them. */
cz_status cz_backward_pass(const cz_model *model, cz_slot *slot, cz_error *err);

/* The same through the units of one pipeline stage: the two calls of a cz_pipeline_pass. */
cz_status cz_pipeline_forward(const cz_model *model, cz_slot *slot, const cz_batch *batch,
                              cz_model_mode mode, double loss_factor, cz_stage_call *call,
                              cz_error *err);
cz_status cz_pipeline_backward(const cz_model *model, cz_slot *slot, cz_stage_call *call,
                               cz_error *err);

#endif
