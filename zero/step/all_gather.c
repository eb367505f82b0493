#include "zero/step/all_gather.h"

#include "zero/engine/engine.h"
#include "zero/offload/swap_in.h"

static cz_status note_arrival(cz_engine *engine, size_t unit, cz_error *err)
{
    const cz_device *device = engine->device;
    return device->record(device->context, engine->units[unit].arrived, engine->streams.comm, err);
}

/* With one rank, the weights are sharded only in that they are offloaded. */
static cz_status all_gather(cz_engine *engine, const cz_gathering *gathering, cz_error *err)
{
    const cz_device *device = engine->device;
    cz_stream *stream = engine->streams.comm;
    if (engine->plan.n_ranks > 1)
        return engine->collectives.all_gather(engine->collectives.context, gathering, stream, err);
    for (; gathering; gathering = gathering->next) {
        const cz_copy_kind kind =
            gathering->shard_on_host ? CZ_HOST_TO_DEVICE : CZ_DEVICE_TO_DEVICE;
        CZ_TRY(device->copy(device->context, gathering->whole, gathering->shard,
                            gathering->shard_nbytes, kind, stream, err));
    }
    return CZ_OK;
}

cz_status cz_all_gather_unit(cz_engine *engine, size_t unit, bool wanted, cz_error *err)
{
    cz_gathering gatherings[CZ_FLATS_PER_UNIT];
    size_t count = 0;
    char *scratch = engine->memory.scratch.data;
    for (size_t i = cz_flat_index(unit, false); i <= cz_flat_index(unit, true); i++) {
        const cz_buffer *shard = &engine->flats[i].weights.buffer;
        const cz_location location = engine->plan.flats[i].weight_location;
        if (shard->nbytes == 0)
            continue;
        if (count > 0)
            gatherings[count - 1].next = &gatherings[count];
        gatherings[count++] = (cz_gathering){
            .shard = location == CZ_ON_DISK ? cz_swapped_shard(engine, i) : shard->data,
            .whole = wanted ? cz_gathered_flat(engine, i) : NULL,
            .shard_nbytes = shard->nbytes,
            .shard_on_host = location != CZ_ON_DEVICE,
            .scratch = scratch,
        };
        if (engine->gpu && !wanted)
            scratch += cz_whole_nbytes(&engine->plan, i);
    }
    if (count > 0)
        CZ_TRY(all_gather(engine, gatherings, err));
    if (engine->plan.weight_location == CZ_ON_DISK)
        CZ_TRY(engine->device->record(engine->device->context, engine->offload.swapped,
                                      engine->streams.comm, err));
    return wanted ? note_arrival(engine, unit, err) : CZ_OK;
}

cz_status cz_all_gather_weights(cz_engine *engine, size_t flat, cz_error *err)
{
    const cz_shard_buffer *weights = &engine->flats[flat].weights;
    const cz_range shard = cz_engine_shard(engine, flat);
    if (cz_range_numel(shard) > 0 && engine->plan.n_ranks > 1) {
        const cz_gathering gathering = {
            .shard = cz_shard_buffer_at(weights, shard.begin),
            .whole = weights->buffer.data,
            .shard_nbytes = cz_shard_buffer_nbytes(weights, cz_range_numel(shard)),
        };
        CZ_TRY(all_gather(engine, &gathering, err));
    }
    return note_arrival(engine, flat / CZ_FLATS_PER_UNIT, err);
}
