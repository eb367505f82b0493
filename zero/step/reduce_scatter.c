#include "zero/step/reduce_scatter.h"

#include "zero/engine/buffer_pool.h"
#include "zero/engine/engine.h"
#include "zero/engine/streams.h"
#include "zero/offload/download.h"

static cz_status reduce_scatter(cz_engine *engine, cz_reduction reduction, cz_error *err)
{
    const cz_collectives *collectives = &engine->collectives;
    if (reduction.shard_numel == 0)
        return CZ_OK;
    reduction.route = engine->plan.route;
    reduction.scratch = engine->memory.scratch.data;
    return collectives->reduce_scatter(collectives->context, &reduction, engine->streams.comm, err);
}

/* Adds gradients that need no more summing to the accumulated gradient, wherever that lies. */
static cz_status deliver(cz_engine *engine, const cz_download *gradients, cz_stream *producer,
                         cz_error *err)
{
    const cz_streams *streams = &engine->streams;
    const cz_optim_kernels *kernels = &engine->kernels;
    const cz_shard_buffer *accumulated = &engine->flats[gradients->flat].accumulated;
    if (engine->plan.flats[gradients->flat].gradient_location == CZ_ON_HOST)
        return cz_download_start(engine, gradients, producer, err);
    CZ_TRY(cz_follow(streams, streams->compute, producer, err));
    CZ_TRY(kernels->accumulate(kernels->context, accumulated->buffer.data, accumulated->dtype,
                               gradients->src, gradients->dtype, cz_range_numel(accumulated->range),
                               gradients->add, err));
    if (gradients->owns_buffer)
        return cz_pool_give(&engine->memory.gradient_pool, gradients->src, streams->compute, err);
    return cz_follow(streams, streams->comm, streams->compute, err);
}

/* Offload rounds the ranks' sum before it adds it. So does a unit that the ratio has left on the
 * GPU, where that makes a difference. */
static bool needs_receive_buffer(const cz_engine *engine, size_t flat, bool add)
{
    const cz_plan *plan = &engine->plan;
    return plan->flats[flat].gradient_location == CZ_ON_HOST ||
           (plan->receive_nbytes > 0 && add && plan->accumulation_dtype != CZ_FP32);
}

cz_status cz_reduce_scatter_unit(cz_engine *engine, size_t unit, bool wanted, cz_error *err)
{
    const cz_streams *streams = &engine->streams;
    const size_t index = cz_flat_index(unit, false);
    cz_flat_state *flat = &engine->flats[index];
    const void *buffer = wanted ? flat->gradients.buffer.data : NULL;
    const bool add = flat->has_accumulated;
    flat->has_accumulated = true;

    CZ_TRY(cz_download_release(engine, err));
    if (engine->plan.n_ranks == 1) { /* Nothing to sum: the gradients are only offloaded. */
        const cz_download own = {index, buffer, engine->plan.weight_dtype, add, true};
        return deliver(engine, &own, streams->compute, err);
    }
    const bool is_received = needs_receive_buffer(engine, index, add);
    const cz_reduction reduction = {
        .whole = buffer,
        .whole_dtype = engine->plan.weight_dtype,
        .shard = is_received ? engine->offload.downloads.receive_buffer.data
                             : flat->accumulated.buffer.data,
        .shard_dtype = flat->accumulated.dtype,
        .shard_numel = cz_range_numel(flat->accumulated.range),
        .add = add && !is_received,
    };
    if (wanted)
        CZ_TRY(cz_follow(streams, streams->comm, streams->compute, err));
    CZ_TRY(reduce_scatter(engine, reduction, err));
    if (wanted)
        CZ_TRY(cz_pool_give(&engine->memory.gradient_pool, buffer, streams->comm, err));
    const cz_download sum = {index, reduction.shard, reduction.shard_dtype, add, false};
    return is_received ? deliver(engine, &sum, streams->comm, err) : CZ_OK;
}

cz_status cz_reduce_scatter_accumulated(cz_engine *engine, size_t flat, cz_error *err)
{
    const cz_plan *plan = &engine->plan;
    const cz_streams *streams = &engine->streams;
    const cz_shard_buffer *accumulated = &engine->flats[flat].accumulated;
    const cz_reduction reduction = {
        .whole = accumulated->buffer.data,
        .whole_dtype = accumulated->dtype,
        .shard = cz_shard_buffer_at(accumulated, cz_engine_shard(engine, flat).begin),
        .shard_dtype = accumulated->dtype,
        .shard_numel = plan->flats[flat].shard_numel,
        .shares_sum = !plan->shards_state,
    };
    CZ_TRY(cz_follow(streams, streams->comm, streams->compute, err));
    return reduce_scatter(engine, reduction, err);
}
