#include "zero/step/clip_grad_norm.h"

#include <math.h>

#include "zero/engine/engine.h"
#include "zero/offload/download.h"
#include "zero/step/negotiate.h"
#include "zero/step/segments.h"

/* PyTorch's clip_grad_norm_ adds this to the norm, and so does DeepSpeed. */
#define CLIP_EPSILON 1e-6

bool cz_counts_in_norm(const cz_engine *engine, size_t tensor)
{
    const cz_place *place = &engine->plan.places[tensor];
    const cz_range mine = cz_overlap(place->range, cz_owned_shard(engine, place->flat));
    return engine->step.used[tensor] && cz_range_numel(mine) > 0;
}

static cz_status sum_squares_on_device(cz_engine *engine, cz_error *err)
{
    cz_segment_list *list = &engine->step.list;
    list->count = 0;
    for (size_t i = 0; i < engine->plan.n_flats; i++) {
        if (engine->plan.flats[i].gradient_location == CZ_ON_DEVICE)
            cz_list_gradients(engine, i, engine->step.used, list);
    }
    return cz_sum_squares(engine, &engine->kernels, list, err);
}

cz_status cz_grad_norm(cz_engine *engine, double *norm, cz_error *err)
{
    CZ_TRY(sum_squares_on_device(engine, err));
    CZ_TRY(cz_downloads_sum_squares(engine, err));
    double total = 0;
    for (size_t i = 0; i < engine->params->n_tensors; i++)
        total += cz_counts_in_norm(engine, i) ? engine->step.sums_of_squares[i] : 0;
    CZ_TRY(cz_barrier_sum(engine, CZ_BARRIER_STEP, &total));
    *norm = sqrt(total) / engine->step.loss_scale.scale;
    return CZ_OK;
}

double cz_clip_factor(double grad_norm, double max_grad_norm)
{
    return max_grad_norm > 0 ? fmin(1, max_grad_norm / (grad_norm + CLIP_EPSILON)) : 1;
}
