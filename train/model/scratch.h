/* Assigns a unit's short-lived values and gradients to buffers, by when they live. */
#ifndef CZ_TRAIN_MODEL_SCRATCH_H
#define CZ_TRAIN_MODEL_SCRATCH_H

#include "train/model/backward_plan.h"

/* A bit for each moment: the nodes' forwards, and then their backwards. */
typedef uint64_t cz_lifetime;

typedef struct cz_lifetimes {
    cz_lifetime of_values[CZ_MAX_VALUES];
    cz_lifetime of_grads[CZ_MAX_VALUES];
} cz_lifetimes;

cz_lifetimes cz_find_lifetimes(const cz_unit_graph *graph, const cz_backward_plan *plan);

typedef struct cz_scratch_item {
    cz_lifetime lifetime;
    size_t priority; /* The highest chooses first. It must not depend on the batch. */
    size_t nbytes;
    size_t *offset; /* Gets the item's place. */
} cz_scratch_item;

typedef struct cz_scratch {
    cz_scratch_item items[2 * CZ_MAX_VALUES];
    size_t count;
} cz_scratch;

void cz_scratch_add(cz_scratch *scratch, cz_scratch_item item);

/* Places the items from the offset `begin` on, and returns their bytes. */
size_t cz_scratch_place(const cz_scratch *scratch, size_t begin);

#endif
