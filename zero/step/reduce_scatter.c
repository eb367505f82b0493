#include "zero/step/reduce_scatter.h"

#include "zero/engine/buffer_pool.h"
#include "zero/engine/engine.h"
#include "zero/engine/streams.h"
#include "zero/step/all_gather.h"
#include "zero/step/offload.h"

static cz_status reduce_scatter(cz_engine *engine, const cz_reduction *reduction, cz_error *err)
{
    const cz_collectives *collectives = &engine->collectives;
    if (reduction->shard_numel == 0)
        return CZ_OK;
    return collectives->reduce_scatter(collectives->context, reduction, engine->streams.comm, err);
}

cz_status cz_reduce_scatter_unit(cz_engine *engine, size_t unit, bool wanted, cz_error *err)
{
    const cz_streams *streams = &engine->streams;
    const size_t index = cz_flat_index(unit, false);
    const bool offloads = engine->plan.state_location;
    cz_flat_state *flat = &engine->flats[index];
    const void *buffer = wanted ? flat->gradients.buffer.data : NULL;
    const bool add = flat->has_accumulated;
    flat->has_accumulated = true;

    CZ_TRY(cz_offload_finish(engine, err));
    if (engine->plan.n_ranks == 1) { /* Nothing to sum: the gradients are only offloaded. */
        const cz_download download = {index, buffer, engine->plan.weight_dtype, add, true};
        return cz_offload_start(engine, &download, streams->compute, err);
    }
    const cz_reduction reduction = {
        .whole = buffer,
        .whole_dtype = engine->plan.weight_dtype,
        .shard = offloads ? engine->offload.receive_buffer.data : flat->accumulated.buffer.data,
        .shard_dtype = flat->accumulated.dtype,
        .shard_numel = cz_range_numel(flat->accumulated.range),
        .add = add && !offloads,
    };
    if (wanted)
        CZ_TRY(cz_follow(streams, streams->comm, streams->compute, err));
    CZ_TRY(reduce_scatter(engine, &reduction, err));
    if (wanted)
        CZ_TRY(cz_pool_give(&engine->memory.gradient_pool, buffer, streams->comm, err));
    const cz_download download = {index, reduction.shard, reduction.shard_dtype, add, false};
    return offloads ? cz_offload_start(engine, &download, streams->comm, err) : CZ_OK;
}

cz_status cz_reduce_scatter_accumulated(cz_engine *engine, cz_error *err)
{
    const cz_plan *plan = &engine->plan;
    const cz_streams *streams = &engine->streams;
    CZ_TRY(cz_follow(streams, streams->comm, streams->compute, err));
    for (size_t i = 0; i < plan->n_flats; i++) {
        if (!cz_is_flat_used(engine, i))
            continue;
        const cz_shard_buffer *accumulated = &engine->flats[i].accumulated;
        const cz_reduction reduction = {
            .whole = accumulated->buffer.data,
            .whole_dtype = accumulated->dtype,
            .shard = cz_shard_buffer_at(accumulated, cz_engine_shard(engine, i).begin),
            .shard_dtype = accumulated->dtype,
            .shard_numel = plan->flats[i].shard_numel,
        };
        CZ_TRY(reduce_scatter(engine, &reduction, err));
        if (!plan->shards_state)
            CZ_TRY(cz_all_gather_shards(engine, i, accumulated, err));
    }
    return CZ_OK;
}
