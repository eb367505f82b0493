#include "zero/offload/swap_in.h"

#include "zero/engine/engine.h"

void *cz_swapped_shard(const cz_engine *engine, size_t flat)
{
    const size_t first = cz_flat_index(flat / CZ_FLATS_PER_UNIT, false);
    const bool is_second = flat != first && engine->plan.flats[first].weight_location == CZ_ON_DISK;
    const size_t nbytes = is_second ? engine->flats[first].weights.buffer.nbytes : 0;
    return engine->offload.swap + cz_round_up(nbytes, CZ_DISK_ALIGNMENT_NBYTES);
}

cz_status cz_swap_in(cz_engine *engine, size_t unit, cz_error *err)
{
    const cz_device *device = engine->device;
    CZ_TRY(device->finish_event(device->context, engine->offload.swapped, err));
    for (size_t i = cz_flat_index(unit, false); i <= cz_flat_index(unit, true); i++) {
        if (engine->plan.flats[i].weight_location != CZ_ON_DISK)
            continue;
        const cz_buffer *shard = &engine->flats[i].weights.buffer;
        CZ_TRY(cz_copy_now(shard->device, cz_swapped_shard(engine, i), shard->data,
                           cz_round_up(shard->nbytes, CZ_DISK_ALIGNMENT_NBYTES), CZ_DEVICE_TO_HOST,
                           err));
    }
    return CZ_OK;
}
