#include "zero/step/update.h"

#include <string.h>

#include "zero/engine/engine.h"
#include "zero/engine/streams.h"
#include "zero/offload/sweep.h"
#include "zero/step/all_gather.h"
#include "zero/step/negotiate.h"
#include "zero/step/segments.h"

static cz_status update_on_device(cz_engine *engine, cz_error *err)
{
    cz_segment_list *list = &engine->step.list;
    list->count = 0;
    for (size_t i = 0; i < engine->plan.n_flats; i++) {
        if (!cz_is_offloaded(&engine->plan.flats[i]))
            cz_list_updates(engine, i, &engine->flats[i], cz_updated_range(engine, i), list);
    }
    return cz_run_adamw(engine, &engine->kernels, list, err);
}

cz_status cz_update_weights(cz_engine *engine, double clip_factor, cz_error *err)
{
    const cz_plan *plan = &engine->plan;
    cz_step_state *step = &engine->step;
    memcpy(step->updated, step->used, engine->params->n_tensors * sizeof *step->used);
    step->grad_factor = clip_factor / step->loss_scale.scale;
    for (size_t i = 0; i < engine->params->n_tensors; i++)
        engine->tensors[i].n_updates += step->used[i];
    step->n_updates++;

    CZ_TRY(cz_sweep_start(engine, err));
    CZ_TRY(update_on_device(engine, err));
    if (!cz_overlaps_update(engine))
        CZ_TRY(cz_sweep_finish(engine, err));
    CZ_TRY(cz_barrier(engine, CZ_BARRIER_STEP));
    CZ_TRY(cz_follow(&engine->streams, engine->streams.comm, engine->streams.compute, err));
    if (plan->shards_weights && plan->n_ranks > 1) /* For host_gather.h. */
        CZ_TRY(cz_follow(&engine->streams, engine->streams.copy, engine->streams.compute, err));
    if (!plan->shards_state || plan->shards_weights)
        return CZ_OK;
    for (size_t i = 0; i < plan->n_flats; i++) {
        if (cz_is_flat_used(engine, i))
            CZ_TRY(cz_all_gather_weights(engine, i, err));
    }
    return CZ_OK;
}
