/* Where a slot keeps each activation and each gradient. A value that a backward will read gets
 * memory of its own. The others, and the gradients, lie in scratch that all units use in turn.
 * Within a unit, those that never live at the same time share a buffer there. */
#ifndef CZ_TRAIN_MODEL_ACTIVATION_LAYOUT_H
#define CZ_TRAIN_MODEL_ACTIVATION_LAYOUT_H

#include "train/model/backward_plan.h"

/* The offset of what is not stored at all. */
#define CZ_NOWHERE SIZE_MAX

typedef struct cz_unit_layout {
    cz_backward_plan backward;
    size_t offsets[CZ_MAX_VALUES];
    size_t grad_offsets[CZ_MAX_VALUES];
} cz_unit_layout;

typedef struct cz_activation_layout {
    size_t shared_offsets[CZ_N_SHARED_BUFFERS];
    /* [cz_head_unit() + 1], the caller's. NULL if only the size is wanted. */
    cz_unit_layout *units;
    size_t nbytes;
} cz_activation_layout;

/* Fills the layout for a slot whose first `reserved_nbytes` are taken. A smaller batch never needs
 * more bytes. */
void cz_lay_out(const cz_model *model, cz_model_mode mode, size_t n_rows, size_t n_tokens,
                size_t reserved_nbytes, cz_activation_layout *layout);

#endif
