#include "zero/offload/offload.h"

#include "zero/engine/allocate.h"
#include "zero/engine/engine.h"
#include "zero/plan/memory_estimate.h"

static cz_status open_staging(cz_engine *engine, cz_error *err)
{
    const cz_device *device = engine->device;
    const cz_plan *plan = &engine->plan;
    cz_offload *offload = &engine->offload;
    CZ_TRY(cz_alloc_pinned(engine, cz_offload_staging_nbytes(plan), &offload->staging, err));
    char *next = offload->staging.data;
    if (cz_plan_has_disk(plan))
        next += cz_round_up((uintptr_t)next, CZ_DISK_ALIGNMENT_NBYTES) - (uintptr_t)next;
    for (size_t i = 0; i < CZ_N_STAGING_SLOTS; i++, next += plan->slot_nbytes) {
        offload->slots[i].memory = next;
        CZ_TRY(device->create_event(device->context, &offload->slots[i].copied, err));
    }
    offload->swap = next;
    return device->create_event(device->context, &offload->swapped, err);
}

static cz_status open_device_task(void *context, size_t index, cz_error *err)
{
    (void)index;
    cz_engine *engine = context;
    return engine->device->open_aside(engine->device->context, &engine->offload.device, err);
}

cz_status cz_offload_open(cz_engine *engine, cz_error *err)
{
    cz_offload *offload = &engine->offload;
    if (!cz_plan_offloads(&engine->plan))
        return CZ_OK;
    offload->process = getpid();
    CZ_TRY(open_staging(engine, err));
    CZ_TRY(cz_segment_list_init(&offload->list, engine->params->n_tensors, err));
    CZ_TRY(cz_downloads_open(engine, err));
    CZ_TRY(cz_sweep_open(engine, err));

    /* A unit has at most an update and a download queued, and the update has a last task. */
    CZ_TRY(cz_task_queue_create(2 * engine->params->n_units + 1, engine, &offload->queue, err));
    const cz_ticket opened = cz_task_queue_add(offload->queue, open_device_task, 0);
    return cz_task_queue_wait(offload->queue, opened, err);
}

void cz_offload_close(cz_engine *engine)
{
    const cz_device *device = engine->device;
    cz_offload *offload = &engine->offload;
    cz_task_queue_destroy(offload->queue);
    cz_sweep_close(engine);
    if (offload->device)
        device->close_aside(offload->device);
    cz_downloads_close(engine);
    cz_segment_list_clear(&offload->list);
    device->destroy_event(device->context, offload->swapped);
    for (size_t i = 0; i < CZ_N_STAGING_SLOTS; i++)
        device->destroy_event(device->context, offload->slots[i].copied);
    cz_buffer_free(&offload->staging);
    *offload = (cz_offload){0};
}
