#include "zero/step/clip_grad_norm.h"

#include <math.h>

#include "zero/engine/engine.h"
#include "zero/step/negotiate.h"
#include "zero/step/update.h"

/* PyTorch's clip_grad_norm_ adds this to the norm, and so does DeepSpeed. */
#define CLIP_EPSILON 1e-6

cz_status cz_grad_norm(cz_engine *engine, double *norm, cz_error *err)
{
    const cz_optim_kernels *kernels = &engine->kernels;
    const size_t n_segments = cz_list_segments(engine, NULL);
    CZ_TRY(kernels->sum_squares(kernels->context, engine->settings.accumulation_dtype,
                                engine->step.segments, n_segments, engine->step.sums_of_squares,
                                err));
    double total = 0;
    for (size_t i = 0; i < n_segments; i++)
        total += engine->step.sums_of_squares[i];
    CZ_TRY(cz_barrier(engine, CZ_BARRIER_STEP));
    CZ_TRY(cz_comm_sum(engine->comm, &total, 1, err));
    *norm = sqrt(total) / engine->step.loss_scale.scale;
    return CZ_OK;
}

double cz_clip_factor(double grad_norm, double max_grad_norm)
{
    return max_grad_norm > 0 ? fmin(1, max_grad_norm / (grad_norm + CLIP_EPSILON)) : 1;
}
