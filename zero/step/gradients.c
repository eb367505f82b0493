#include "zero/step/gradients.h"

#include "zero/engine/buffer_pool.h"
#include "zero/engine/checks.h"
#include "zero/engine/engine.h"
#include "zero/engine/shard_buffer.h"
#include "zero/offload/download.h"
#include "zero/offload/sweep.h"
#include "zero/step/early_reduce.h"
#include "zero/step/failure.h"
#include "zero/step/gaps.h"
#include "zero/step/negotiate.h"
#include "zero/step/overflow.h"

static cz_status take_gradient_buffer(cz_engine *engine, size_t flat, cz_error *err)
{
    const cz_plan *plan = &engine->plan;
    cz_buffer buffer = {engine->device, NULL, cz_whole_nbytes(plan, flat)};
    /* The offload's download that is under way may hold the buffer that fits. */
    if (!cz_pool_has_room(&engine->memory.gradient_pool, buffer.nbytes))
        CZ_TRY(cz_download_release(engine, err));
    CZ_TRY(cz_pool_take(&engine->memory.gradient_pool, buffer.nbytes, engine->streams.compute,
                        &buffer.data, err));
    engine->flats[flat].gradients = (cz_shard_buffer){
        .buffer = buffer, .dtype = plan->weight_dtype, .range = cz_plan_whole(plan, flat)};
    return CZ_OK;
}

static bool is_borrowed_next(const cz_engine *engine, size_t tensor)
{
    return engine->borrows_gradients && !engine->tensors[tensor].is_accumulated;
}

static cz_status gradient(cz_engine *engine, size_t tensor, cz_gradient *out, cz_error *err)
{
    CZ_TRY(cz_check_tensor(engine, tensor, err));
    if (engine->params->tensors[tensor].frozen)
        return CZ_OK;

    const cz_place *place = &engine->plan.places[tensor];
    cz_flat_state *flat = &engine->flats[place->flat];
    cz_tensor_state *state = &engine->tensors[tensor];
    CZ_TRY(cz_sweep_await_unit(engine, engine->params->tensors[tensor].unit, err));
    if (is_borrowed_next(engine, tensor))
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "the engine borrows gradients, and has no memory for that of \"%s\"; use "
                       "cz_engine_give_gradients(), or create it without lends_gradients",
                       cz_tensor_name(&engine->params->tensors[tensor]));
    if (engine->plan.accumulates_in_place) {
        CZ_TRY(cz_reopen_accumulated(engine, place->flat, err));
        *out = (cz_gradient){cz_accumulated_at(engine, flat, tensor, place->range.begin),
                             state->is_accumulated};
        state->is_accumulated = true;
    } else {
        if (!cz_shard_buffer_exists(&flat->gradients))
            CZ_TRY(take_gradient_buffer(engine, place->flat, err));
        *out =
            (cz_gradient){cz_shard_buffer_at(&flat->gradients, place->range.begin), state->written};
        state->written = true;
    }
    engine->step.used[tensor] = true;
    return CZ_OK;
}

cz_status cz_engine_gradient(cz_engine *engine, size_t tensor, cz_gradient *out, cz_error *err)
{
    *out = (cz_gradient){0};
    CZ_TRY(cz_check_running(engine, err));
    return cz_settle(engine, gradient(engine, tensor, out, &engine->failure.error), err);
}

static cz_status give_gradient(cz_engine *engine, size_t tensor, void **given, cz_error *err)
{
    CZ_TRY(cz_check_tensor(engine, tensor, err));
    if (!engine->params->tensors[tensor].frozen && is_borrowed_next(engine, tensor)) {
        engine->tensors[tensor].lent_gradient = *given;
        engine->tensors[tensor].is_accumulated = engine->step.used[tensor] = true;
        return CZ_OK;
    }
    const void *values = *given;
    *given = NULL;
    cz_gradient into = {0};
    CZ_TRY(gradient(engine, tensor, &into, err));
    const cz_optim_kernels *kernels = &engine->kernels;
    const cz_dtype dtype = engine->plan.weight_dtype;
    const size_t numel = cz_range_numel(engine->plan.places[tensor].range);
    if (!into.data || numel == 0)
        return CZ_OK;
    return kernels->accumulate(kernels->context, into.data, dtype, values, dtype, numel, into.add,
                               err);
}

cz_status cz_engine_give_gradients(cz_engine *engine, const size_t *tensors, void **gradients,
                                   size_t n_tensors, cz_error *err)
{
    CZ_TRY(cz_check_running(engine, err));
    cz_status status = CZ_OK;
    for (size_t i = 0; i < n_tensors && status == CZ_OK; i++)
        status = give_gradient(engine, tensors[i], &gradients[i], &engine->failure.error);
    return cz_settle(engine, status, err);
}

/* Where gradients are not sharded, a rank accumulates only its own. The step then reduces them. */
static cz_status accumulate_locally(cz_engine *engine, size_t flat, cz_error *err)
{
    const cz_optim_kernels *kernels = &engine->kernels;
    const cz_flat_param *layout = &engine->plan.flats[flat];
    const cz_shard_buffer *accumulated = &engine->flats[flat].accumulated;
    const cz_shard_buffer *gradients = &engine->flats[flat].gradients;
    CZ_TRY(cz_reopen_accumulated(engine, flat, err));
    for (size_t i = 0; i < layout->n_tensors; i++) {
        cz_tensor_state *state = &engine->tensors[layout->tensors[i]];
        const cz_range range = engine->plan.places[layout->tensors[i]].range;
        if (!state->written)
            continue;
        CZ_TRY(kernels->accumulate(kernels->context, cz_shard_buffer_at(accumulated, range.begin),
                                   accumulated->dtype, cz_shard_buffer_at(gradients, range.begin),
                                   gradients->dtype, cz_range_numel(range), state->is_accumulated,
                                   err));
        state->is_accumulated = true;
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
        const cz_request request = {.kind = CZ_REQUEST_REDUCE_SCATTER, .index = unit};
        CZ_TRY(cz_zero_gaps(engine, flat, gradients, err));
        CZ_TRY(cz_flag_overflow(engine, flat, gradients, err));
        CZ_TRY(cz_negotiate(engine, &request, NULL));
    } else {
        CZ_TRY(accumulate_locally(engine, flat, err));
        CZ_TRY(cz_pool_give(&engine->memory.gradient_pool, gradients->buffer.data,
                            engine->streams.compute, err));
    }
    const cz_flat_param *layout = &engine->plan.flats[flat];
    for (size_t i = 0; i < layout->n_tensors; i++)
        engine->tensors[layout->tensors[i]].written = false;
    *gradients = (cz_shard_buffer){0};
    return CZ_OK;
}

static cz_status reduce_for_caller(cz_engine *engine, size_t unit, cz_error *err)
{
    CZ_TRY(cz_check_unit(engine, unit, err));
    CZ_TRY(reduce(engine, unit, err));
    const size_t flat = cz_flat_index(unit, false);
    if (!cz_reduces_early(engine) || !cz_is_flat_used(engine, flat) ||
        engine->flats[flat].is_reduced)
        return CZ_OK;
    return cz_negotiate(engine, &(cz_request){.kind = CZ_REQUEST_REDUCE_EARLY, .index = unit},
                        NULL);
}

cz_status cz_engine_reduce(cz_engine *engine, size_t unit, cz_error *err)
{
    CZ_TRY(cz_check_running(engine, err));
    return cz_settle(engine, reduce_for_caller(engine, unit, &engine->failure.error), err);
}

cz_status cz_reduce_rest(cz_engine *engine, cz_error *err)
{
    for (size_t unit = 0; unit < engine->params->n_units; unit++)
        CZ_TRY(reduce(engine, unit, err));
    return CZ_OK;
}
