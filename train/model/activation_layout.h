/* Where a slot keeps each activation. A value that a backward will read gets memory of its own. Any
 * other value shares its memory with the same value of the other units. */
#ifndef CZ_TRAIN_MODEL_ACTIVATION_LAYOUT_H
#define CZ_TRAIN_MODEL_ACTIVATION_LAYOUT_H

#include "train/model/backward_plan.h"

/* The offset of what is not stored at all. */
#define CZ_NOWHERE SIZE_MAX

typedef struct cz_unit_layout {
    cz_backward_plan backward;
    size_t offsets[CZ_GRAPH_COUNT];
} cz_unit_layout;

typedef struct cz_activation_layout {
    size_t grad_offsets[CZ_GRAD_COUNT];
    /* [cz_head_unit() + 1], the caller's. NULL if only the size is wanted. */
    cz_unit_layout *units;
    size_t nbytes;
} cz_activation_layout;

/* Fills the layout for a slot whose first `reserved_nbytes` are taken. */
void cz_lay_out(const cz_model *model, cz_model_mode mode, size_t n_rows, size_t n_tokens,
                size_t reserved_nbytes, cz_activation_layout *layout);

#endif
