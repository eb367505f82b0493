/* The gradient norm, and gradient clipping by it. The update's kernel applies the factor. */
#ifndef CZ_ZERO_STEP_CLIP_GRAD_NORM_H
#define CZ_ZERO_STEP_CLIP_GRAD_NORM_H

#include <czero/engine.h>

/* Collective. The L2 norm of the accumulated gradients over all tensors and ranks, unscaled. It
 * leaves this rank's terms in `engine->step.sums_of_squares`. */
cz_status cz_grad_norm(cz_engine *engine, double *norm, cz_error *err);

/* Whether a tensor has such a term. */
bool cz_counts_in_norm(const cz_engine *engine, size_t tensor);

/* What to multiply the gradients by. A `max_grad_norm` of 0 turns clipping off. */
double cz_clip_factor(double grad_norm, double max_grad_norm);

#endif
