/* The one transformer, as a forward and a backward call for each unit. train/model/pass.h runs
 * a micro-batch through the units, and train/model/families/ defines each family's block. */
#ifndef CZ_TRAIN_MODEL_MODEL_H
#define CZ_TRAIN_MODEL_MODEL_H

#include "train/batch.h"
#include "train/model/graph_build.h"

/* The caller fills this in, and owns all that it points to. */
typedef struct cz_model {
    const cz_model_config *config;
    const cz_model_tensors *tensors;
    const cz_ops *ops; /* For the engine's dtype. */
    cz_engine *engine; /* Not needed for cz_model_memory_for(). */
    /* Keep only the input of each block, and compute the rest again in its backward. */
    bool checkpointing;
    /* The units that other pipeline stages compute. */
    size_t n_earlier_units;
    size_t n_later_units;
    size_t max_head_chunk;   /* cz_op_sizes' `max_chunk`. */
    size_t n_queued_batches; /* A slot loads so many before the host must wait. */
} cz_model;

/* One past the last unit that this pipeline stage computes. */
static inline size_t cz_end_unit(const cz_model *model)
{
    return cz_head_unit(model->config) + 1 - model->n_later_units;
}

/* Whether this pipeline stage needs the unit's weights. */
static inline bool cz_model_holds(const cz_model *model, size_t unit)
{
    if (unit > cz_head_unit(model->config))
        return model->n_earlier_units == 0 || model->n_later_units == 0;
    return unit >= model->n_earlier_units && unit < cz_end_unit(model);
}

/* Of the residual stream, or its gradient, which is all that crosses between units. */
static inline size_t cz_stream_nbytes(const cz_model_config *config, size_t n_tokens)
{
    return n_tokens * config->width * sizeof(float);
}

typedef enum cz_model_mode {
    CZ_MODEL_TRAIN,
    CZ_MODEL_EVALUATE, /* No dropout, and nothing is kept for a backward. */
} cz_model_mode;

typedef struct cz_model_memory {
    size_t activation_nbytes; /* For each slot. */
    size_t workspace_nbytes;  /* For the ops. */
    size_t staging_nbytes;    /* For each slot, on the host. */
} cz_model_memory;

/* Refuses a batch of more than 2^24 tokens. */
cz_status cz_model_check_batch_size(size_t n_rows, size_t row_length, cz_error *err);

/* What a batch of at most this size needs. Allocates nothing. Past that limit it gives more than
 * any machine has. */
cz_model_memory cz_model_memory_for(const cz_model *model, cz_model_mode mode, size_t n_rows,
                                    size_t row_length);

/* Whether a micro-batch acquires a unit that it holds once more, for the backward. It needs no
 * engine. */
bool cz_model_backward_acquires(const cz_model *model, size_t unit);

/* About the multiply-adds of a unit's forward and backward, for each token of rows of this length.
 * `predicted_fraction` of the tokens have a target. It needs no engine and no ops. */
double cz_model_work(const cz_model *model, size_t unit, size_t row_length,
                     double predicted_fraction);

/* Holds one micro-batch and its activations. Its memory grows to fit the largest so far. */
typedef struct cz_slot cz_slot;

/* The slot starts with room to train on a batch of this size, which may be 0. */
cz_status cz_slot_create(const cz_model *model, size_t n_rows, size_t row_length, cz_slot **out,
                         cz_error *err);
void cz_slot_destroy(cz_slot *slot); /* Accepts NULL. */

/* Makes room for batches of this size too, so that they allocate nothing later. */
cz_status cz_slot_reserve(const cz_model *model, cz_slot *slot, cz_model_mode mode, size_t n_rows,
                          size_t row_length, cz_error *err);

/* Queues the upload of a batch that has a target. Gradients will be those of its loss times
 * `loss_factor`. */
cz_status cz_slot_load(const cz_model *model, cz_slot *slot, const cz_batch *batch,
                       cz_model_mode mode, double loss_factor, cz_error *err);

/* Waits for the forwards since the last call, and gives their loss, summed over the targets. */
cz_status cz_slot_take_loss(cz_slot *slot, double *out, cz_error *err);

/* Waits for the head's forward in an evaluation, and gives each example's `n_labels` logits, or its
 * cosine. They last until the next batch. */
cz_status cz_slot_read_outputs(const cz_model *model, cz_slot *slot, const float **out,
                               cz_error *err);

/* Call it for the pipeline stage's units. It acquires and releases the weights that it needs. */
cz_status cz_model_forward(const cz_model *model, size_t unit, cz_slot *slot, cz_error *err);

/* Call it for the same units in reverse. It also reduces the gradients that are then complete, and
 * does nothing below the lowest tensor that trains. */
cz_status cz_model_backward(const cz_model *model, size_t unit, cz_slot *slot, cz_error *err);

#endif
