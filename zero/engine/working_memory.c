#include "zero/engine/working_memory.h"

#include "zero/engine/buffer_pool.h"
#include "zero/engine/engine.h"
#include "zero/offload/offload.h"

static cz_status fill_pool(cz_engine *engine, const size_t *sizes, cz_buffer_pool *pool,
                           cz_error *err)
{
    pool->device = engine->device;
    for (size_t i = 0; i < CZ_N_PLANNED_BUFFERS; i++) {
        if (sizes[i] > 0)
            CZ_TRY(cz_pool_add(pool, sizes[i], err));
    }
    return CZ_OK;
}

cz_status cz_working_memory_alloc(cz_engine *engine, cz_error *err)
{
    const cz_plan *plan = &engine->plan;
    if (!engine->memory.allocator.take && plan->retained_nbytes > 0)
        CZ_TRY(
            cz_buffer_alloc(engine->device, plan->retained_nbytes, &engine->memory.retained, err));
    if (!engine->memory.allocator.take)
        CZ_TRY(fill_pool(engine, plan->gather_buffer_nbytes, &engine->memory.gather_pool, err));
    CZ_TRY(fill_pool(engine, plan->gradient_buffer_nbytes, &engine->memory.gradient_pool, err));
    if (plan->scratch_nbytes > 0)
        CZ_TRY(cz_buffer_alloc(engine->device, plan->scratch_nbytes, &engine->memory.scratch, err));
    return cz_offload_open(engine, err);
}

void cz_working_memory_free(cz_engine *engine)
{
    cz_offload_close(engine);
    cz_buffer_free(&engine->memory.scratch);
    cz_pool_clear(&engine->memory.gradient_pool);
    cz_pool_clear(&engine->memory.gather_pool);
    cz_buffer_free(&engine->memory.retained);
}
