#include "zero/offload/sweep.h"

#include <string.h>

#include "core/memory.h"
#include "zero/engine/engine.h"

/* The other slots are being committed. */
#define N_FETCHED_AHEAD (CZ_N_STAGING_SLOTS - 1)

_Static_assert(CZ_N_STAGING_SLOTS <= CZ_DISK_N_TAGS, "a slot's number tags its transfers");

typedef struct cz_swept_unit {
    bool was_acquired;
    cz_ticket ticket;
} cz_swept_unit;

cz_status cz_sweep_open(cz_engine *engine, cz_error *err)
{
    cz_sweep *sweep = &engine->offload.sweep;
    CZ_TRY(CZ_NEW(sweep->forward_order, engine->params->n_units, err));
    CZ_TRY(CZ_NEW(sweep->flats, engine->params->n_units, err));
    return CZ_NEW(sweep->units, engine->params->n_units, err);
}

static cz_status await_disks(const cz_engine *engine, size_t slot, cz_error *err)
{
    cz_status status = CZ_OK;
    for (size_t i = 0; i < CZ_N_DISKS; i++) {
        const cz_disk *disk = engine->memory.disks[i];
        const bool is_first = status == CZ_OK;
        const cz_status own =
            disk ? disk->finish(disk->device.context, slot, is_first ? err : NULL) : CZ_OK;
        status = is_first ? own : status;
    }
    return status;
}

void cz_sweep_close(cz_engine *engine)
{
    cz_sweep *sweep = &engine->offload.sweep;
    for (size_t slot = 0; slot < CZ_N_STAGING_SLOTS; slot++)
        await_disks(engine, slot, NULL);
    free(sweep->units);
    free(sweep->flats);
    free(sweep->forward_order);
}

/* Does nothing unless `array` is on a disk. `staged` is its window in a slot. */
static cz_status start_transfer(const cz_engine *engine, const cz_shard_buffer *array,
                                const cz_shard_buffer *staged, size_t slot, cz_copy_kind kind,
                                cz_error *err)
{
    const cz_disk *disk = cz_disk_of(engine, array);
    if (!disk)
        return CZ_OK;
    void *on_disk = cz_shard_buffer_at(array, staged->range.begin);
    const bool reads = kind == CZ_DEVICE_TO_HOST;
    const cz_transfer transfer = {
        .dst = reads ? staged->buffer.data : on_disk,
        .src = reads ? on_disk : staged->buffer.data,
        .nbytes = cz_round_up(staged->buffer.nbytes, CZ_DISK_ALIGNMENT_NBYTES),
        .kind = kind,
    };
    return disk->start(disk->device.context, &transfer, slot, err);
}

static cz_status start_transfers(const cz_engine *engine, size_t slot, cz_copy_kind kind,
                                 cz_error *err)
{
    const cz_window *window = &engine->offload.sweep.windows[slot];
    const cz_flat_state *flat = &engine->flats[window->flat];
    for (size_t i = 0; i < CZ_N_STATE_ARRAYS; i++)
        CZ_TRY(start_transfer(engine, &flat->state[i], &window->state.state[i], slot, kind, err));
    return start_transfer(engine, &flat->weights, &window->state.weights, slot, kind, err);
}

/* An array as a window sees it: itself if the CPU can reach it, or else the slot from `*next`. */
static cz_shard_buffer view_array(const cz_engine *engine, const cz_shard_buffer *array,
                                  cz_range range, char **next)
{
    cz_shard_buffer view = *array;
    if (!cz_is_in_ram(engine, array)) {
        view.range = range;
        view.buffer =
            (cz_buffer){engine->host, *next, cz_shard_buffer_nbytes(array, cz_range_numel(range))};
        *next += cz_shard_buffer_nbytes(array, engine->plan.window_numel);
    }
    return view;
}

static cz_status fetch(cz_engine *engine, size_t flat, cz_range range, cz_error *err)
{
    const cz_device *device = engine->offload.device;
    const cz_flat_state *state = &engine->flats[flat];
    cz_sweep *sweep = &engine->offload.sweep;
    const size_t slot = sweep->n_fetched++ % CZ_N_STAGING_SLOTS;
    CZ_TRY(device->finish_event(device->context, engine->offload.slots[slot].copied, err));
    CZ_TRY(await_disks(engine, slot, err));

    char *next = engine->offload.slots[slot].memory;
    cz_window *window = &sweep->windows[slot];
    *window = (cz_window){.flat = flat, .range = range, .state.accumulated = state->accumulated};
    window->state.weights = view_array(engine, &state->weights, range, &next);
    for (size_t i = 0; i < CZ_N_STATE_ARRAYS; i++)
        window->state.state[i] = view_array(engine, &state->state[i], range, &next);
    return start_transfers(engine, slot, CZ_DEVICE_TO_HOST, err);
}

static bool updates_any(const cz_engine *engine, size_t flat, cz_range range)
{
    const cz_flat_param *layout = &engine->plan.flats[flat];
    for (size_t i = 0; i < layout->n_tensors; i++) {
        if (cz_range_numel(cz_updated_part(engine, layout->tensors[i], range)) > 0)
            return true;
    }
    return false;
}

static cz_status fetch_ahead(cz_engine *engine, cz_error *err)
{
    cz_sweep *sweep = &engine->offload.sweep;
    while (sweep->next_flat < sweep->n_flats &&
           sweep->n_fetched < sweep->n_committed + N_FETCHED_AHEAD) {
        const size_t flat = sweep->flats[sweep->next_flat];
        const cz_range shard = cz_updated_range(engine, flat);
        const size_t begin = shard.begin + sweep->next_position;
        const cz_range range = {begin, cz_min(begin + engine->plan.window_numel, shard.end)};
        sweep->next_flat += range.end == shard.end;
        sweep->next_position = range.end == shard.end ? 0 : range.end - shard.begin;
        if (updates_any(engine, flat, range))
            CZ_TRY(fetch(engine, flat, range, err));
    }
    return CZ_OK;
}

static bool are_weights_on_gpu(const cz_engine *engine, size_t flat)
{
    return engine->gpu && engine->plan.flats[flat].weight_location == CZ_ON_DEVICE;
}

/* Sends the weights of the listed tensors. */
static cz_status upload(cz_engine *engine, size_t slot, cz_error *err)
{
    const cz_offload *offload = &engine->offload;
    const cz_device *device = offload->device;
    const cz_window *window = &offload->sweep.windows[slot];
    const cz_shard_buffer *weights = &engine->flats[window->flat].weights;
    for (size_t i = 0; i < offload->list.count; i++) {
        const cz_range part = cz_updated_part(engine, offload->list.tensors[i], window->range);
        CZ_TRY(device->copy(device->context, cz_shard_buffer_at(weights, part.begin),
                            cz_shard_buffer_at(cz_updated_weights(&window->state), part.begin),
                            cz_shard_buffer_nbytes(weights, cz_range_numel(part)),
                            CZ_HOST_TO_DEVICE, device->stream, err));
    }
    return device->record(device->context, offload->slots[slot].copied, device->stream, err);
}

static cz_status update_and_commit(cz_engine *engine, cz_error *err)
{
    cz_offload *offload = &engine->offload;
    const size_t slot = offload->sweep.n_committed++ % CZ_N_STAGING_SLOTS;
    const cz_window *window = &offload->sweep.windows[slot];
    CZ_TRY(await_disks(engine, slot, err));
    offload->list.count = 0;
    cz_list_updates(engine, window->flat, &window->state, window->range, &offload->list);
    CZ_TRY(cz_run_adamw(engine, &engine->host_kernels, &offload->list, err));
    if (are_weights_on_gpu(engine, window->flat))
        CZ_TRY(upload(engine, slot, err));
    return start_transfers(engine, slot, CZ_HOST_TO_DEVICE, err);
}

static bool is_next(const cz_sweep *sweep, size_t flat)
{
    return sweep->n_committed < sweep->n_fetched &&
           sweep->windows[sweep->n_committed % CZ_N_STAGING_SLOTS].flat == flat;
}

static cz_status update_task(void *context, size_t flat, cz_error *err)
{
    cz_engine *engine = context;
    const cz_device *device = engine->offload.device;
    const cz_sweep *sweep = &engine->offload.sweep;
    CZ_TRY(fetch_ahead(engine, err));
    while (is_next(sweep, flat)) {
        CZ_TRY(update_and_commit(engine, err));
        CZ_TRY(fetch_ahead(engine, err));
    }
    if (are_weights_on_gpu(engine, flat))
        return device->record(device->context, engine->units[flat / CZ_FLATS_PER_UNIT].arrived,
                              device->stream, err);
    if (engine->plan.flats[flat].weight_location != CZ_ON_DISK)
        return CZ_OK;
    for (size_t slot = 0; slot < CZ_N_STAGING_SLOTS; slot++) {
        if (sweep->windows[slot].flat == flat)
            CZ_TRY(await_disks(engine, slot, err));
    }
    return CZ_OK;
}

static cz_status last_task(void *context, size_t index, cz_error *err)
{
    (void)index;
    const cz_engine *engine = context;
    const cz_device *device = engine->offload.device;
    for (size_t slot = 0; slot < CZ_N_STAGING_SLOTS; slot++)
        CZ_TRY(await_disks(engine, slot, err));
    return device->finish_stream(device->context, device->stream, err);
}

void cz_sweep_note_acquire(cz_engine *engine, size_t unit)
{
    cz_sweep *sweep = &engine->offload.sweep;
    if (!sweep->units || sweep->units[unit].was_acquired)
        return;
    sweep->units[unit].was_acquired = true;
    sweep->forward_order[sweep->n_acquired++] = unit;
}

/* Units that were not acquired come last. */
static void list_flats(cz_engine *engine)
{
    cz_sweep *sweep = &engine->offload.sweep;
    for (size_t unit = 0; unit < engine->params->n_units; unit++)
        cz_sweep_note_acquire(engine, unit);
    sweep->n_flats = sweep->next_flat = 0;
    for (size_t i = 0; i < sweep->n_acquired; i++) {
        const size_t flat = cz_flat_index(sweep->forward_order[i], false);
        sweep->units[sweep->forward_order[i]].was_acquired = false;
        if (cz_is_offloaded(&engine->plan.flats[flat]) && cz_is_flat_used(engine, flat))
            sweep->flats[sweep->n_flats++] = flat;
    }
    sweep->n_acquired = 0;
}

cz_status cz_sweep_start(cz_engine *engine, cz_error *err)
{
    cz_task_queue *queue = engine->offload.queue;
    cz_sweep *sweep = &engine->offload.sweep;
    if (!queue)
        return CZ_OK;
    /* Kernels and all-gathers may still read the weights that are about to change. */
    CZ_TRY(cz_streams_finish(&engine->streams, err));
    list_flats(engine);
    for (size_t i = 0; i < sweep->n_flats; i++)
        sweep->units[sweep->flats[i] / CZ_FLATS_PER_UNIT].ticket =
            cz_task_queue_add(queue, update_task, sweep->flats[i]);
    sweep->ticket = cz_task_queue_add(queue, last_task, 0);
    return CZ_OK;
}

cz_status cz_sweep_await_unit(cz_engine *engine, size_t unit, cz_error *err)
{
    const cz_offload *offload = &engine->offload;
    return offload->queue
               ? cz_task_queue_wait(offload->queue, offload->sweep.units[unit].ticket, err)
               : CZ_OK;
}

bool cz_sweep_has_passed(cz_engine *engine, size_t unit)
{
    const cz_offload *offload = &engine->offload;
    return !offload->queue ||
           cz_task_queue_is_done(offload->queue, offload->sweep.units[unit].ticket);
}

cz_status cz_sweep_finish(cz_engine *engine, cz_error *err)
{
    const cz_offload *offload = &engine->offload;
    return offload->queue ? cz_task_queue_wait(offload->queue, offload->sweep.ticket, err) : CZ_OK;
}
