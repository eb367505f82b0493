/* What a slot holds, for the model's own files. */
#ifndef CZ_TRAIN_MODEL_ACTIVATIONS_H
#define CZ_TRAIN_MODEL_ACTIVATIONS_H

#include "train/model/activation_layout.h"
#include "train/model/staging.h"

struct cz_slot {
    cz_model_mode mode;
    double loss_factor;
    cz_tokens tokens;
    cz_tokens pooled; /* A token for each row. */
    /* On the device. */
    const float *frequencies; /* `head_width` of them for each of the config's rotaries. */
    const double *answers;    /* Each example's label or score. */
    float *cosines;
    double *loss;

    cz_activation_layout layout;
    cz_buffer memory; /* The arrays of the fields above, and then the layout. */
    cz_staging staging;
    float *outputs; /* On the host, for cz_slot_read_outputs(). */
    size_t outputs_capacity;
};

static inline void *cz_slot_at(const cz_slot *slot, size_t offset)
{
    return offset == CZ_NOWHERE ? NULL : (char *)slot->memory.data + offset;
}

static inline void *cz_slot_value(const cz_slot *slot, size_t unit, cz_graph_value value)
{
    return cz_slot_at(slot, slot->layout.units[unit].offsets[value]);
}

/* NULL unless the value depends on a tensor that trains. */
static inline void *cz_slot_grad(const cz_slot *slot, size_t unit, cz_graph_value value)
{
    return cz_slot_at(slot, slot->layout.units[unit].grad_offsets[value]);
}

static inline void *cz_slot_shared(const cz_slot *slot, cz_shared_buffer buffer)
{
    return cz_slot_at(slot, slot->layout.shared_offsets[buffer]);
}

#endif
