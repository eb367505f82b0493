#include "zero/state/snapshot.h"

#include <string.h>

#include "core/memory.h"
#include "zero/engine/engine.h"
#include "zero/engine/ram_check.h"
#include "zero/engine/streams.h"
#include "zero/plan/memory_estimate.h"

#define PIECE_NBYTES (4 * CZ_MIB)

static bool is_state_on_gpu(const cz_engine *engine)
{
    return engine->gpu && !engine->plan.state_location;
}

static cz_status allocate(cz_engine *engine, cz_error *err)
{
    const cz_device *device = engine->device;
    const size_t nbytes = engine->plan.snapshot_nbytes;
    cz_saving *saving = &engine->saving;
    CZ_TRY(device->create_stream(device->context, &saving->stream, err));
    if (is_state_on_gpu(engine) &&
        cz_buffer_alloc(device->pinned, nbytes, &saving->snapshot, err) == CZ_OK)
        return CZ_OK;
    CZ_TRY(cz_buffer_alloc(engine->host, nbytes, &saving->snapshot, err));
    /* Page faults cost several times the copy, so they must not wait for the first save. */
    memset(saving->snapshot.data, 0, nbytes);
    return CZ_OK;
}

cz_status cz_snapshot_alloc(cz_engine *engine, cz_error *err)
{
    const cz_status status = cz_comm_agree(engine->comm, allocate(engine, err), err);
    if (status != CZ_OK && !cz_comm_is_broken(engine->comm))
        cz_snapshot_free(engine);
    return status == CZ_ERR_MEMORY ? CZ_OK : status;
}

cz_status cz_snapshot_reserve(cz_engine *engine, cz_error *err)
{
    if (engine->saving.snapshot.data)
        return CZ_OK;
    /* Before a plan's first step, nothing has touched its gradients and working memory. */
    const cz_holdings held = cz_plan_holdings(&engine->plan);
    const size_t other_nbytes = held.host[CZ_FOR_GRADIENTS] + held.host[CZ_FOR_BUFFERS];
    bool fits = false;
    CZ_TRY(cz_ram_holds(engine->comm, engine->plan.snapshot_nbytes + other_nbytes, &fits, err));
    return fits ? cz_snapshot_alloc(engine, err) : CZ_OK;
}

void cz_snapshot_free(cz_engine *engine)
{
    cz_buffer_free(&engine->saving.snapshot);
    engine->device->destroy_stream(engine->device->context, engine->saving.stream);
    engine->saving.stream = NULL;
}

/* This rank's shard of one role of a unit, and its place in the snapshot. */
typedef struct shard {
    char *dst;
    const char *src;
    size_t nbytes;
} shard;

static size_t count_shards(const cz_engine *engine)
{
    return engine->params->n_units * CZ_N_ROLES;
}

static shard shard_at(const cz_engine *engine, size_t index)
{
    const size_t flat = cz_flat_index(index / CZ_N_ROLES, false);
    const cz_role role = (cz_role)(index % CZ_N_ROLES);
    const cz_flat_param *layout = &engine->plan.flats[flat];
    if (cz_range_numel(cz_owned_shard(engine, flat)) == 0)
        return (shard){0};
    const cz_shard_buffer *buffer = cz_state_buffer(&engine->flats[flat], role);
    return (shard){(char *)(cz_snapshot_dataset(engine, role) + layout->saved_offset),
                   cz_shard_buffer_at(buffer, cz_engine_shard(engine, flat).begin),
                   layout->shard_numel * sizeof(float)};
}

/* On all of the optimizer's threads, which have nothing else to do meanwhile. */
static void copy_from_host(const cz_engine *engine)
{
#pragma omp parallel if (engine->plan.snapshot_nbytes > PIECE_NBYTES)
    for (size_t i = 0; i < count_shards(engine); i++) {
        const shard s = shard_at(engine, i);
#pragma omp for schedule(dynamic) nowait
        for (size_t begin = 0; begin < s.nbytes; begin += PIECE_NBYTES)
            cz_copy_past_caches(s.dst + begin, s.src + begin,
                                cz_min(PIECE_NBYTES, s.nbytes - begin));
    }
}

static cz_status copy_from_gpu(const cz_engine *engine, cz_error *err)
{
    const cz_device *device = engine->device;
    for (size_t i = 0; i < count_shards(engine); i++) {
        const shard s = shard_at(engine, i);
        CZ_TRY(device->copy(device->context, s.dst, s.src, s.nbytes, CZ_DEVICE_TO_HOST,
                            device->stream, err));
    }
    return device->finish_stream(device->context, device->stream, err);
}

cz_status cz_snapshot_take(cz_engine *engine, cz_error *err)
{
    CZ_TRY(cz_streams_finish(&engine->streams, err));
    if (is_state_on_gpu(engine))
        return copy_from_gpu(engine, err);
    copy_from_host(engine);
    return CZ_OK;
}
