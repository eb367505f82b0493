#include "zero/state/loader.h"

#include "zero/engine/engine.h"

/* A thread's part of a chunk is long enough to dwarf the wait for the others. */
#define THREAD_NUMEL ((size_t)1 << 17)
#define MAX_THREADS 16

static size_t choose_chunk_numel(const cz_engine *engine)
{
    size_t numel = 1;
    for (size_t i = 0; i < engine->params->n_tensors; i++)
        numel = cz_max(numel, cz_range_numel(cz_stored_range(engine, i)));
    const size_t limit = cz_min(cz_thread_count(), MAX_THREADS) * THREAD_NUMEL;
    return cz_min(cz_round_up(numel, CZ_BLOCK_NUMEL), limit);
}

cz_status cz_loader_open(cz_engine *engine, bool is_new, cz_loader *out, cz_error *err)
{
    const size_t numel = choose_chunk_numel(engine);
    const size_t values_nbytes = numel * sizeof(float);
    const size_t weights_nbytes = numel * cz_dtype_nbytes(engine->plan.weight_dtype);
    const size_t n_blocks = engine->plan.has_8bit_state ? numel / CZ_BLOCK_NUMEL : 0;
    const size_t nbytes = values_nbytes + weights_nbytes + n_blocks * sizeof(cz_state_block);
    *out = (cz_loader){.engine = engine, .is_new = is_new, .chunk_numel = numel};

    const cz_device *pinned = engine->device->pinned;
    if (!pinned || cz_buffer_alloc(pinned, nbytes, &out->memory, NULL) != CZ_OK)
        CZ_TRY(cz_buffer_alloc(cz_cpu_device(), nbytes, &out->memory, err));
    out->values = out->memory.data;
    out->staging.weights = out->values + numel;
    out->staging.blocks = cz_element(out->staging.weights, engine->plan.weight_dtype, numel);
    return CZ_OK;
}

void cz_loader_close(cz_loader *loader)
{
    cz_buffer_free(&loader->memory);
}

/* The array in RAM that holds a role's values as they are read, or NULL. */
static const cz_shard_buffer *find_home(const cz_engine *engine, size_t flat, cz_role role,
                                        cz_dtype dtype)
{
    const cz_shard_buffer *array = cz_state_array(&engine->flats[flat], role);
    const bool holds = cz_shard_buffer_exists(array) && array->dtype == dtype;
    return holds && cz_is_in_ram(engine, array) ? array : NULL;
}

cz_status cz_load_entry(const cz_loader *loader, size_t tensor, cz_table *table,
                        const cz_entry *entry, cz_error *err)
{
    cz_engine *engine = loader->engine;
    const cz_place *place = &engine->plan.places[tensor];
    const cz_range wanted = cz_stored_range(engine, tensor);
    if (cz_range_numel(wanted) == 0)
        return CZ_OK;
    const cz_dtype dtype = cz_exact_dtype(engine, engine->params->tensors[tensor].frozen);
    const cz_shard_buffer *home = find_home(engine, place->flat, entry->role, dtype);
    if (home)
        CZ_TRY(cz_table_read_threaded(table, entry, wanted.begin - place->range.begin,
                                      cz_range_numel(wanted), dtype,
                                      cz_shard_buffer_at(home, wanted.begin), err));

    cz_state_staging staging = loader->staging;
    staging.blocks_are_zero = loader->is_new && entry->role == CZ_ROLE_WEIGHT;
    for (size_t begin = wanted.begin; begin < wanted.end; begin += loader->chunk_numel) {
        const cz_range chunk = {begin, cz_min(begin + loader->chunk_numel, wanted.end)};
        void *values = home ? cz_shard_buffer_at(home, begin) : loader->values;
        if (!home)
            CZ_TRY(cz_table_read_threaded(table, entry, begin - place->range.begin,
                                          cz_range_numel(chunk), dtype, values, err));
        CZ_TRY(cz_store_values(engine, place->flat, entry->role, chunk, values, &staging, err));
    }
    return CZ_OK;
}
