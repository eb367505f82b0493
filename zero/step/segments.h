/* From the engine's tensors to the segments that the optimizer's kernels take. Offload's thread
 * calls these too, with a list of its own. */
#ifndef CZ_ZERO_STEP_SEGMENTS_H
#define CZ_ZERO_STEP_SEGMENTS_H

#include <czero/engine.h>

#include "optim/kernels.h"
#include "zero/engine/model_state.h"

/* It has room for every tensor once, so that a step cannot run out of host memory. */
typedef struct cz_segment_list {
    cz_segment *segments;
    size_t *tensors; /* Whose they are. */
    double *sums;
    size_t count;
} cz_segment_list;

/* Clear it also after a failure. */
cz_status cz_segment_list_init(cz_segment_list *list, size_t n_tensors, cz_error *err);
void cz_segment_list_clear(cz_segment_list *list);

/* Adds the accumulated gradients of a flat parameter, as far as this rank owns them. `only` is
 * NULL, or says by tensor which. */
void cz_list_gradients(const cz_engine *engine, size_t flat, const bool *only,
                       cz_segment_list *list);

/* Sets the step's `sums_of_squares` of the listed tensors. */
cz_status cz_sum_squares(cz_engine *engine, const cz_optim_kernels *kernels,
                         const cz_segment_list *list, cz_error *err);

/* The part of a tensor in `range` of its flat parameter that the last step updates. */
cz_range cz_updated_part(const cz_engine *engine, size_t tensor, cz_range range);

/* Adds those parts of a flat parameter. `state` is its own, or a copy that holds the range. */
void cz_list_updates(const cz_engine *engine, size_t flat, const cz_flat_state *state,
                     cz_range range, cz_segment_list *list);

cz_status cz_run_adamw(const cz_engine *engine, const cz_optim_kernels *kernels,
                       const cz_segment_list *list, cz_error *err);

#endif
