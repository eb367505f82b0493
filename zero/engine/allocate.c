#include "zero/engine/allocate.h"

#include "zero/engine/buffer_pool.h"
#include "zero/engine/engine.h"
#include "zero/engine/shard_buffer.h"
#include "zero/engine/streams.h"

#define BLOCK_ALIGNMENT_NBYTES 64

cz_status cz_alloc_pinned(cz_engine *engine, size_t nbytes, cz_buffer *out, cz_error *err)
{
    if (!engine->memory.pinning_refused) {
        const cz_status status = cz_buffer_alloc(engine->device->pinned, nbytes, out, err);
        if (status != CZ_ERR_MEMORY)
            return status;
        engine->memory.pinning_refused = true;
    }
    return cz_buffer_alloc(engine->host, nbytes, out, err);
}

static cz_status borrow(const cz_engine *engine, size_t unit, size_t nbytes, bool lasting,
                        void **out, cz_error *err)
{
    const cz_allocator *allocator = &engine->memory.allocator;
    void *block = NULL;
    CZ_TRY(allocator->take(allocator->context, unit, cz_max(nbytes, 1), lasting, &block, err));
    if (block && (uintptr_t)block % BLOCK_ALIGNMENT_NBYTES == 0) {
        *out = block;
        return CZ_OK;
    }
    if (block)
        allocator->give(allocator->context, unit, block);
    return cz_fail(err, CZ_ERR_ARGUMENT, "the allocator gave the address %p; align it to %d bytes",
                   block, BLOCK_ALIGNMENT_NBYTES);
}

static bool borrows_flats(const cz_engine *engine)
{
    return engine->memory.allocator.take && !engine->plan.shards_weights;
}

static cz_status allocate_weights(cz_engine *engine, size_t index, cz_error *err)
{
    const cz_plan *plan = &engine->plan;
    const cz_range shard = cz_engine_shard(engine, index);
    cz_shard_buffer *weights = &engine->flats[index].weights;
    *weights = (cz_shard_buffer){.dtype = plan->weight_dtype};
    weights->range = plan->shards_weights ? shard : cz_plan_whole(plan, index);

    const size_t nbytes = cz_range_numel(weights->range) * cz_dtype_nbytes(weights->dtype);
    if (borrows_flats(engine)) {
        weights->buffer = (cz_buffer){engine->device, NULL, nbytes};
        CZ_TRY(borrow(engine, index / CZ_FLATS_PER_UNIT, nbytes, true, &weights->buffer.data, err));
    } else if (plan->weight_location) {
        CZ_TRY(cz_alloc_pinned(engine, nbytes, &weights->buffer, err));
    } else {
        CZ_TRY(cz_buffer_alloc(engine->device, nbytes, &weights->buffer, err));
    }
    return cz_shard_buffer_zero(weights, shard, err);
}

static cz_status allocate_optimizer(cz_engine *engine, size_t index, cz_error *err)
{
    const cz_plan *plan = &engine->plan;
    const cz_device *device = plan->state_location ? engine->host : engine->device;
    const cz_range shard = cz_engine_shard(engine, index);
    const cz_range whole = cz_plan_whole(plan, index);
    const cz_range kept = cz_updated_range(engine, index);
    cz_flat_state *flat = &engine->flats[index];

    CZ_TRY(cz_shard_buffer_alloc(device, engine->settings.accumulation_dtype,
                                 plan->shards_gradients ? shard : whole, &flat->accumulated, err));
    const cz_role first_role =
        cz_has_masters(plan, &plan->flats[index]) ? CZ_ROLE_WEIGHT : CZ_ROLE_EXP_AVG;
    for (cz_role role = first_role; role < CZ_N_ROLES; role++) {
        CZ_TRY(cz_shard_buffer_alloc(device, CZ_FP32, kept, &flat->state[role], err));
        CZ_TRY(cz_shard_buffer_zero(&flat->state[role], kept, err));
    }
    return CZ_OK;
}

cz_status cz_flat_alloc(cz_engine *engine, size_t index, cz_error *err)
{
    const cz_flat_param *flat = &engine->plan.flats[index];
    if (flat->n_tensors == 0 || !flat->is_held)
        return CZ_OK;
    CZ_TRY(allocate_weights(engine, index, err));
    return flat->frozen ? CZ_OK : allocate_optimizer(engine, index, err);
}

void cz_flat_free(const cz_engine *engine, size_t index, cz_flat_state *flat)
{
    const cz_allocator *allocator = &engine->memory.allocator;
    for (cz_role role = 0; role < CZ_N_ROLES; role++)
        cz_shard_buffer_free(&flat->state[role]);
    cz_shard_buffer_free(&flat->accumulated);
    if (borrows_flats(engine) && cz_shard_buffer_exists(&flat->weights)) {
        allocator->give(allocator->context, index / CZ_FLATS_PER_UNIT, flat->weights.buffer.data);
        flat->weights.buffer = (cz_buffer){0};
    }
    cz_shard_buffer_free(&flat->weights);
}

/* The caller's allocator uses its blocks on the compute stream, so the stream `comm` must wait for
 * that one after a take, and be waited for before a give. */
cz_status cz_gathered_take(cz_engine *engine, size_t unit, cz_error *err)
{
    const cz_streams *streams = &engine->streams;
    const size_t nbytes = cz_unit_nbytes(&engine->plan, unit);
    void **out = &engine->units[unit].gathered;
    if (!engine->memory.allocator.take)
        return cz_pool_take(&engine->memory.gather_pool, nbytes, streams->comm, out, err);
    CZ_TRY(borrow(engine, unit, nbytes, false, out, err));
    return cz_follow(streams, streams->comm, streams->compute, err);
}

cz_status cz_gathered_give(cz_engine *engine, size_t unit, cz_stream *last_user, cz_error *err)
{
    const cz_device *device = engine->device;
    cz_unit_state *state = &engine->units[unit];
    void *block = state->gathered;
    state->gathered = NULL;
    if (!block)
        return CZ_OK;
    if (!engine->memory.allocator.take)
        return cz_pool_give(&engine->memory.gather_pool, block, last_user, err);
    const cz_status status =
        device->wait(device->context, engine->streams.compute, state->arrived, err);
    engine->memory.allocator.give(engine->memory.allocator.context, unit, block);
    return status;
}
