#include "zero/step/gather_reduce.h"

#include "zero/step/overflow.h"

static cz_status check_unit(const cz_engine *engine, size_t unit, cz_error *err)
{
    if (unit >= engine->params->n_units)
        return cz_fail(err, CZ_ERR_ARGUMENT, "there is no unit %zu; the declared ones are 0 to %zu",
                       unit, engine->params->n_units - 1);
    if (!engine->plan.flats[cz_flat_index(unit, false)].is_held)
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "unit %zu is not on stage %zu; put it there with cz_params_place()", unit,
                       engine->plan.pipeline_stage);
    return CZ_OK;
}

static cz_status drop_prefetched(cz_engine *engine, cz_error *err)
{
    for (size_t unit = 0; unit < engine->params->n_units; unit++) {
        if (engine->units[unit].n_acquires == 0)
            CZ_TRY(cz_gathered_give(engine, unit, engine->streams.comm, err));
    }
    return CZ_OK;
}

static bool lacks_weights(const cz_engine *engine, size_t unit)
{
    return engine->plan.shards_weights && !engine->units[unit].gathered;
}

static bool has_room_for(const cz_engine *engine, size_t unit)
{
    return engine->allocator.take ||
           cz_pool_has_room(&engine->gather_pool, cz_unit_nbytes(&engine->plan, unit));
}

static cz_status start_gather(cz_engine *engine, size_t unit, cz_error *err)
{
    CZ_TRY(cz_gathered_take(engine, unit, err));
    return cz_negotiate(engine, &(cz_request){.kind = CZ_REQUEST_GATHER, .index = unit}, NULL);
}

static cz_status prefetch(cz_engine *engine, size_t unit, cz_error *err)
{
    CZ_TRY(check_unit(engine, unit, err));
    const bool helps = engine->gpu && lacks_weights(engine, unit) && has_room_for(engine, unit);
    /* No number of slots limits the caller's blocks, so only the last hint counts. */
    if (helps && engine->allocator.take)
        CZ_TRY(drop_prefetched(engine, err));
    return helps ? start_gather(engine, unit, err) : CZ_OK;
}

cz_status cz_engine_prefetch(cz_engine *engine, size_t unit, cz_error *err)
{
    CZ_TRY(cz_check_running(engine, err));
    return cz_settle(engine, prefetch(engine, unit, &engine->failure), err);
}

static cz_status acquire(cz_engine *engine, size_t unit, cz_error *err)
{
    const cz_device *device = engine->device;
    CZ_TRY(check_unit(engine, unit, err));
    if (lacks_weights(engine, unit)) {
        if (!has_room_for(engine, unit))
            CZ_TRY(drop_prefetched(engine, err));
        CZ_TRY(start_gather(engine, unit, err));
    }
    engine->units[unit].n_acquires++;
    return device->wait(device->context, engine->streams.compute, engine->units[unit].arrived, err);
}

cz_status cz_engine_acquire(cz_engine *engine, size_t unit, cz_error *err)
{
    CZ_TRY(cz_check_running(engine, err));
    return cz_settle(engine, acquire(engine, unit, &engine->failure), err);
}

static cz_status release(cz_engine *engine, size_t unit, cz_error *err)
{
    CZ_TRY(check_unit(engine, unit, err));
    if (engine->units[unit].n_acquires == 0)
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "unit %zu is not acquired; release it once for each acquire", unit);
    if (--engine->units[unit].n_acquires > 0)
        return CZ_OK;
    return cz_gathered_give(engine, unit, engine->streams.compute, err);
}

cz_status cz_engine_release(cz_engine *engine, size_t unit, cz_error *err)
{
    CZ_TRY(cz_check_running(engine, err));
    return cz_settle(engine, release(engine, unit, &engine->failure), err);
}

const void *cz_engine_weight(const cz_engine *engine, size_t tensor)
{
    if (engine->stopped || tensor >= engine->params->n_tensors ||
        engine->units[engine->params->tensors[tensor].unit].n_acquires == 0)
        return NULL;
    const cz_place *place = &engine->plan.places[tensor];
    if (!engine->plan.shards_weights)
        return cz_shard_buffer_at(&engine->flats[place->flat].weights, place->range.begin);
    return cz_element(cz_gathered_flat(engine, place->flat), engine->plan.weight_dtype,
                      place->range.begin);
}

static cz_status check_tensor(const cz_engine *engine, size_t tensor, cz_error *err)
{
    if (tensor < engine->params->n_tensors)
        return check_unit(engine, engine->params->tensors[tensor].unit, err);
    return cz_fail(err, CZ_ERR_ARGUMENT, "there is no tensor %zu; the declared ones are 0 to %zu",
                   tensor, engine->params->n_tensors - 1);
}

static cz_status keep_weight(cz_engine *engine, size_t tensor, cz_error *err)
{
    CZ_TRY(check_tensor(engine, tensor, err));
    const void *weights = cz_engine_weight(engine, tensor);
    if (!weights)
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "\"%s\" is not acquired; acquire its unit to change it",
                       cz_tensor_name(&engine->params->tensors[tensor]));
    if (engine->saving.flight && engine->params->tensors[tensor].frozen)
        engine->saving.flight->finish_reading(engine);
    CZ_TRY(cz_streams_finish(&engine->streams, err));
    return cz_take_over_weights(engine, tensor, weights, err);
}

cz_status cz_engine_keep_weight(cz_engine *engine, size_t tensor, cz_error *err)
{
    CZ_TRY(cz_check_running(engine, err));
    return cz_settle(engine, keep_weight(engine, tensor, &engine->failure), err);
}

static cz_status take_gradient_slot(cz_engine *engine, size_t flat, cz_error *err)
{
    const cz_plan *plan = &engine->plan;
    cz_buffer slot = {engine->device, NULL, cz_whole_nbytes(plan, flat)};
    /* The download that is under way may hold the one that fits. */
    if (!cz_pool_has_room(&engine->gradient_pool, slot.nbytes))
        CZ_TRY(cz_offload_finish(engine, err));
    CZ_TRY(cz_pool_take(&engine->gradient_pool, slot.nbytes, engine->streams.compute, &slot.data,
                        err));
    engine->flats[flat].gradients =
        (cz_shard_buffer){slot, plan->weight_dtype, cz_plan_whole(plan, flat)};
    return CZ_OK;
}

static cz_status gradient(cz_engine *engine, size_t tensor, cz_gradient *out, cz_error *err)
{
    CZ_TRY(check_tensor(engine, tensor, err));
    if (engine->params->tensors[tensor].frozen)
        return CZ_OK;

    const cz_place *place = &engine->plan.places[tensor];
    cz_flat_state *flat = &engine->flats[place->flat];
    cz_tensor_state *state = &engine->tensors[tensor];
    if (engine->plan.accumulates_in_place) {
        *out = (cz_gradient){cz_shard_buffer_at(&flat->sum, place->range.begin), state->summed};
        state->summed = true;
    } else {
        if (!cz_shard_buffer_exists(&flat->gradients))
            CZ_TRY(take_gradient_slot(engine, place->flat, err));
        *out =
            (cz_gradient){cz_shard_buffer_at(&flat->gradients, place->range.begin), state->written};
        state->written = true;
    }
    engine->used[tensor] = true;
    return CZ_OK;
}

cz_status cz_engine_gradient(cz_engine *engine, size_t tensor, cz_gradient *out, cz_error *err)
{
    *out = (cz_gradient){0};
    CZ_TRY(cz_check_running(engine, err));
    return cz_settle(engine, gradient(engine, tensor, out, &engine->failure), err);
}

cz_status cz_zero_gaps(cz_engine *engine, size_t flat, const cz_shard_buffer *slab)
{
    const cz_flat_param *layout = &engine->plan.flats[flat];
    const bool is_sum = slab == &engine->flats[flat].sum;
    size_t gap_begin = 0;
    for (size_t i = 0; i < layout->n_tensors; i++) {
        const cz_tensor_state *state = &engine->tensors[layout->tensors[i]];
        const cz_range range = engine->plan.places[layout->tensors[i]].range;
        if (is_sum ? state->summed : state->written) {
            CZ_TRY(
                cz_shard_buffer_zero(slab, (cz_range){gap_begin, range.begin}, &engine->failure));
            gap_begin = range.end;
        }
    }
    return cz_shard_buffer_zero(slab, (cz_range){gap_begin, slab->range.end}, &engine->failure);
}

/* A whole sum takes this rank's gradients alone. The ranks add theirs up once, at the step. */
static cz_status add_locally(cz_engine *engine, size_t flat, cz_error *err)
{
    const cz_optim_kernels *kernels = &engine->kernels;
    const cz_flat_param *layout = &engine->plan.flats[flat];
    const cz_shard_buffer *sum = &engine->flats[flat].sum;
    const cz_shard_buffer *gradients = &engine->flats[flat].gradients;
    for (size_t i = 0; i < layout->n_tensors; i++) {
        cz_tensor_state *state = &engine->tensors[layout->tensors[i]];
        const cz_range range = engine->plan.places[layout->tensors[i]].range;
        if (!state->written)
            continue;
        CZ_TRY(kernels->accumulate(kernels->context, cz_shard_buffer_at(sum, range.begin),
                                   sum->dtype, cz_shard_buffer_at(gradients, range.begin),
                                   gradients->dtype, cz_range_numel(range), state->summed, err));
        state->summed = true;
    }
    return CZ_OK;
}

static cz_status reduce(cz_engine *engine, size_t unit, cz_error *err)
{
    const size_t flat = cz_flat_index(unit, false);
    cz_shard_buffer *gradients = &engine->flats[flat].gradients;
    if (!cz_shard_buffer_exists(gradients))
        return CZ_OK;

    if (engine->plan.shards_gradients) {
        const cz_request request = {.kind = CZ_REQUEST_REDUCE, .index = unit};
        CZ_TRY(cz_zero_gaps(engine, flat, gradients));
        CZ_TRY(cz_watch(engine, flat, gradients, err));
        CZ_TRY(cz_negotiate(engine, &request, NULL));
    } else {
        CZ_TRY(add_locally(engine, flat, err));
        CZ_TRY(cz_pool_give(&engine->gradient_pool, gradients->buffer.data, engine->streams.compute,
                            err));
    }
    const cz_flat_param *layout = &engine->plan.flats[flat];
    for (size_t i = 0; i < layout->n_tensors; i++)
        engine->tensors[layout->tensors[i]].written = false;
    *gradients = (cz_shard_buffer){0};
    return CZ_OK;
}

cz_status cz_engine_reduce(cz_engine *engine, size_t unit, cz_error *err)
{
    CZ_TRY(cz_check_running(engine, err));
    cz_status status = check_unit(engine, unit, &engine->failure);
    if (status == CZ_OK)
        status = reduce(engine, unit, &engine->failure);
    return cz_settle(engine, status, err);
}

cz_status cz_reduce_rest(cz_engine *engine, cz_error *err)
{
    for (size_t unit = 0; unit < engine->params->n_units; unit++)
        CZ_TRY(reduce(engine, unit, err));
    return CZ_OK;
}

cz_status cz_end_pass(cz_engine *engine, cz_barrier_id meeting)
{
    CZ_TRY(cz_check_world_group(engine, &engine->failure));
    for (size_t unit = 0; unit < engine->params->n_units; unit++) {
        if (engine->units[unit].n_acquires > 0)
            return cz_fail(&engine->failure, CZ_ERR_ARGUMENT,
                           "unit %zu is still acquired at the end of the pass; release it first",
                           unit);
    }
    CZ_TRY(cz_reduce_rest(engine, &engine->failure));
    CZ_TRY(drop_prefetched(engine, &engine->failure));
    return cz_barrier(engine, meeting);
}

cz_status cz_engine_end_pass(cz_engine *engine, cz_error *err)
{
    CZ_TRY(cz_check_running(engine, err));
    return cz_settle(engine, cz_end_pass(engine, CZ_BARRIER_END_PASS), err);
}

cz_status cz_check_between_steps(const cz_engine *engine, const char *action, cz_error *err)
{
    for (size_t i = 0; i < engine->params->n_tensors; i++) {
        if (engine->used[i])
            return cz_fail(err, CZ_ERR_ARGUMENT,
                           "\"%s\" has a gradient, which would be lost; %s after the step",
                           cz_tensor_name(&engine->params->tensors[i]), action);
    }
    return CZ_OK;
}
