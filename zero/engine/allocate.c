#include "zero/engine/allocate.h"

#include "zero/engine/buffer_pool.h"
#include "zero/engine/engine.h"
#include "zero/engine/shard_buffer.h"
#include "zero/engine/streams.h"

#define BLOCK_ALIGNMENT_NBYTES 64

cz_status cz_alloc_pinned(cz_engine *engine, size_t nbytes, cz_buffer *out, cz_error *err)
{
    if (engine->gpu && !engine->memory.pinning_refused) {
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

const cz_disk *cz_disk_of(const cz_engine *engine, const cz_shard_buffer *shard)
{
    for (size_t i = 0; i < CZ_N_DISKS; i++) {
        const cz_disk *disk = engine->memory.disks[i];
        if (disk && shard->buffer.device == &disk->device)
            return disk;
    }
    return NULL;
}

bool cz_is_in_ram(const cz_engine *engine, const cz_shard_buffer *shard)
{
    return !(engine->gpu && shard->buffer.device == engine->device) && !cz_disk_of(engine, shard);
}

/* Where an array goes. */
typedef struct site {
    cz_location location;
    size_t disk;
    bool is_pinned; /* On the host: a GPU copies straight from or to it. */
} site;

/* For a buffer that has its type and range. */
static cz_status allocate_at(cz_engine *engine, site where, cz_shard_buffer *shard, cz_error *err)
{
    const size_t nbytes = cz_shard_buffer_nbytes(shard, cz_range_numel(shard->range));
    if (where.location == CZ_ON_HOST && where.is_pinned)
        return cz_alloc_pinned(engine, nbytes, &shard->buffer, err);
    const cz_device *device = where.location == CZ_ON_DEVICE ? engine->device : engine->host;
    if (where.location == CZ_ON_DISK)
        device = &engine->memory.disks[where.disk]->device;
    return cz_buffer_alloc(device, nbytes, &shard->buffer, err);
}

/* A disk gives zeros by itself. */
static cz_status clear(const cz_engine *engine, const cz_shard_buffer *shard, cz_range range,
                       cz_error *err)
{
    return cz_disk_of(engine, shard) ? CZ_OK : cz_shard_buffer_zero(shard, range, err);
}

static cz_status allocate_weights(cz_engine *engine, size_t index, cz_shard_buffer *weights,
                                  cz_error *err)
{
    const cz_plan *plan = &engine->plan;
    const cz_range shard = cz_engine_shard(engine, index);
    *weights = (cz_shard_buffer){.dtype = plan->weight_dtype};
    weights->range = plan->shards_weights ? shard : cz_plan_whole(plan, index);

    if (borrows_flats(engine)) {
        const size_t nbytes = cz_whole_nbytes(plan, index);
        weights->buffer = (cz_buffer){engine->device, NULL, nbytes};
        CZ_TRY(borrow(engine, index / CZ_FLATS_PER_UNIT, nbytes, true, &weights->buffer.data, err));
    } else {
        const site where = {plan->flats[index].weight_location, CZ_WEIGHT_DISK, true};
        CZ_TRY(allocate_at(engine, where, weights, err));
    }
    return clear(engine, weights, shard, err);
}

static bool has_array(const cz_plan *plan, const cz_flat_param *flat, size_t array)
{
    if (array == CZ_ROLE_WEIGHT)
        return cz_has_masters(plan, flat);
    return (array == CZ_STATE_BLOCKS) == plan->has_8bit_state;
}

static cz_status allocate_optimizer(cz_engine *engine, size_t index, cz_flat_state *flat,
                                    cz_error *err)
{
    const cz_plan *plan = &engine->plan;
    const cz_flat_param *layout = &plan->flats[index];
    const cz_range kept = cz_updated_range(engine, index);
    flat->accumulated = (cz_shard_buffer){
        .dtype = plan->accumulation_dtype,
        .range =
            plan->shards_gradients ? cz_engine_shard(engine, index) : cz_plan_whole(plan, index),
    };
    const bool may_land = plan->n_ranks > 1 || plan->accumulation_dtype == plan->weight_dtype;
    const site gradient_site = {.location = layout->gradient_location, .is_pinned = may_land};
    if (!engine->borrows_gradients)
        CZ_TRY(allocate_at(engine, gradient_site, &flat->accumulated, err));

    for (size_t i = 0; i < CZ_N_STATE_ARRAYS; i++) {
        if (!has_array(plan, layout, i))
            continue;
        cz_shard_buffer *array = &flat->state[i];
        *array = (cz_shard_buffer){.dtype = i == CZ_ROLE_WEIGHT ? cz_master_dtype(plan) : CZ_FP32,
                                   .range = kept,
                                   .has_blocks = i == CZ_STATE_BLOCKS};
        const bool is_uploaded = i == CZ_ROLE_WEIGHT && array->dtype == plan->weight_dtype;
        CZ_TRY(allocate_at(engine, (site){layout->state_location, CZ_STATE_DISK, is_uploaded},
                           array, err));
        CZ_TRY(clear(engine, array, kept, err));
    }
    return CZ_OK;
}

cz_status cz_flat_alloc(cz_engine *engine, size_t index, cz_error *err)
{
    const cz_flat_param *layout = &engine->plan.flats[index];
    cz_flat_state *flat = &engine->flats[index];
    if (layout->n_tensors == 0 || !layout->is_held)
        return CZ_OK;
    CZ_TRY(allocate_weights(engine, index, &flat->weights, err));
    return layout->frozen ? CZ_OK : allocate_optimizer(engine, index, flat, err);
}

static cz_status copy_array(cz_engine *engine, const cz_shard_buffer *dst,
                            const cz_shard_buffer *src, cz_error *err)
{
    void *chunk = engine->master_io.chunks[0];
    if (!cz_shard_buffer_exists(dst))
        return CZ_OK;
    for (size_t begin = dst->range.begin; begin < dst->range.end; begin += CZ_CHUNK_NUMEL) {
        const cz_range range = {begin, cz_min(begin + CZ_CHUNK_NUMEL, dst->range.end)};
        CZ_TRY(cz_shard_buffer_download(src, range, chunk, err));
        CZ_TRY(cz_shard_buffer_upload(dst, range, chunk, err));
    }
    return CZ_OK;
}

cz_status cz_flat_relocate(cz_engine *engine, size_t index, const cz_flat_param *before,
                           cz_flat_state *flat, cz_error *err)
{
    cz_flat_state moved = {0};
    cz_status status;
    if (before->weight_location != engine->plan.flats[index].weight_location)
        CZ_TRY_CLEANUP(allocate_weights(engine, index, &moved.weights, err));
    CZ_TRY_CLEANUP(allocate_optimizer(engine, index, &moved, err));
    CZ_TRY_CLEANUP(copy_array(engine, &moved.weights, &flat->weights, err));
    for (size_t i = 0; i < CZ_N_STATE_ARRAYS; i++)
        CZ_TRY_CLEANUP(copy_array(engine, &moved.state[i], cz_state_array(flat, i), err));

    cz_flat_state old = *flat;
    if (!cz_shard_buffer_exists(&moved.weights)) {
        moved.weights = old.weights;
        old.weights = (cz_shard_buffer){0};
    }
    *flat = moved;
    moved = old;

cleanup:
    cz_flat_free(engine, index, &moved);
    return status;
}

void cz_flat_free(const cz_engine *engine, size_t index, cz_flat_state *flat)
{
    const cz_allocator *allocator = &engine->memory.allocator;
    for (size_t i = 0; i < CZ_N_STATE_ARRAYS; i++)
        cz_shard_buffer_free(&flat->state[i]);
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
    if (engine->memory.allocator.take) {
        CZ_TRY(borrow(engine, unit, nbytes, false, out, err));
        return cz_follow(streams, streams->comm, streams->compute, err);
    }
    if (!cz_is_retained(&engine->plan, unit))
        return cz_pool_take(&engine->memory.gather_pool, nbytes, streams->comm, out, err);
    *out = (char *)engine->memory.retained.data + engine->plan.retained_offsets[unit];
    return CZ_OK;
}

cz_status cz_gathered_give(cz_engine *engine, size_t unit, cz_stream *last_user, cz_error *err)
{
    const cz_device *device = engine->device;
    cz_unit_state *state = &engine->units[unit];
    void *block = state->gathered;
    state->gathered = NULL;
    if (!block)
        return CZ_OK;
    if (!engine->memory.allocator.take && cz_is_retained(&engine->plan, unit))
        return cz_follow(&engine->streams, engine->streams.comm, last_user, err);
    if (!engine->memory.allocator.take)
        return cz_pool_give(&engine->memory.gather_pool, block, last_user, err);
    const cz_status status =
        device->wait(device->context, engine->streams.compute, state->arrived, err);
    engine->memory.allocator.give(engine->memory.allocator.context, unit, block);
    return status;
}
