#include "zero/state/snapshot.h"

#include "core/memory.h"
#include "zero/engine/engine.h"
#include "zero/engine/ram_check.h"
#include "zero/engine/streams.h"
#include "zero/plan/memory_estimate.h"

#define PIECE_NBYTES (4 * CZ_MIB)

static bool has_state_on_gpu(const cz_engine *engine)
{
    return engine->gpu && engine->plan.offloaded_numel < engine->plan.trainable_shard_numel;
}

static cz_status allocate(cz_engine *engine, cz_error *err)
{
    const cz_device *device = engine->device;
    const size_t nbytes = engine->plan.snapshot_nbytes;
    cz_saving *saving = &engine->saving;
    CZ_TRY(device->create_stream(device->context, &saving->stream, err));
    if (has_state_on_gpu(engine) &&
        cz_buffer_alloc(device->pinned, nbytes, &saving->snapshot, err) == CZ_OK)
        return CZ_OK;
    CZ_TRY(cz_buffer_alloc(engine->host, nbytes, &saving->snapshot, err));
    /* Page faults cost several times the copy, so they must not wait for the first save. */
    return engine->host->zero(engine->host->context, saving->snapshot.data, nbytes, NULL, err);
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

cz_flat_state cz_snapshot_of(const cz_engine *engine, size_t flat)
{
    const cz_plan *plan = &engine->plan;
    char *next = engine->saving.snapshot.data;
    next += cz_state_nbytes(plan, plan->flats[flat].saved_offset, true);
    cz_flat_state copy = {0};
    for (size_t i = 0; i < CZ_N_STATE_ARRAYS; i++) {
        const cz_shard_buffer *array = cz_state_array(&engine->flats[flat], i);
        if (!cz_shard_buffer_exists(array))
            continue;
        const size_t nbytes = cz_shard_buffer_nbytes(array, plan->flats[flat].shard_numel);
        copy.state[i] = *array;
        copy.state[i].range = cz_engine_shard(engine, flat);
        copy.state[i].buffer = (cz_buffer){engine->host, next, nbytes};
        next += nbytes;
    }
    return copy;
}

/* This rank's shard of one array of a unit's state, and its place in the snapshot. */
typedef struct shard {
    char *dst;
    const char *src;
    size_t nbytes;
    const cz_device *device; /* NULL if the CPU can read `src`. */
} shard;

static size_t count_shards(const cz_engine *engine)
{
    return engine->params->n_units * CZ_N_STATE_ARRAYS;
}

static shard shard_at(const cz_engine *engine, size_t index)
{
    const size_t flat = cz_flat_index(index / CZ_N_STATE_ARRAYS, false);
    const cz_shard_buffer *array = cz_state_array(&engine->flats[flat], index % CZ_N_STATE_ARRAYS);
    if (cz_range_numel(cz_owned_shard(engine, flat)) == 0 || !cz_shard_buffer_exists(array))
        return (shard){0};
    const cz_shard_buffer copy = cz_snapshot_of(engine, flat).state[index % CZ_N_STATE_ARRAYS];
    return (shard){copy.buffer.data, cz_shard_buffer_at(array, copy.range.begin),
                   copy.buffer.nbytes, cz_is_in_ram(engine, array) ? NULL : array->buffer.device};
}

/* On all of the optimizer's threads, which have nothing else to do meanwhile. */
static void copy_from_ram(const cz_engine *engine)
{
#pragma omp parallel if (engine->plan.snapshot_nbytes > PIECE_NBYTES)
    for (size_t i = 0; i < count_shards(engine); i++) {
        const shard s = shard_at(engine, i);
        const size_t nbytes = s.device ? 0 : s.nbytes;
#pragma omp for schedule(dynamic) nowait
        for (size_t begin = 0; begin < nbytes; begin += PIECE_NBYTES)
            cz_copy_past_caches(s.dst + begin, s.src + begin, cz_min(PIECE_NBYTES, nbytes - begin));
    }
}

cz_status cz_snapshot_take(cz_engine *engine, cz_error *err)
{
    CZ_TRY(cz_streams_finish(&engine->streams, err));
    for (size_t i = 0; i < count_shards(engine); i++) {
        const shard s = shard_at(engine, i);
        if (s.device)
            CZ_TRY(s.device->copy(s.device->context, s.dst, s.src, s.nbytes, CZ_DEVICE_TO_HOST,
                                  s.device->stream, err));
    }
    copy_from_ram(engine);
    return cz_streams_finish(&engine->streams, err);
}
