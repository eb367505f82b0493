#include "zero/offload/download.h"

#include <assert.h>

#include "core/memory.h"
#include "zero/engine/buffer_pool.h"
#include "zero/engine/engine.h"
#include "zero/engine/streams.h"

typedef struct cz_unit_downloads {
    /* The last download. Its task reads these three, so they stay until it is done. */
    cz_download download;
    cz_event *ready; /* Its gradients have landed, or else are ready to be fetched. */
    bool sums_squares;
    cz_ticket ticket;

    bool has_squares; /* Once the task is done. */
    size_t n_started; /* In this step. */
    size_t n_expected;
} cz_unit_downloads;

cz_status cz_downloads_open(cz_engine *engine, cz_error *err)
{
    const cz_device *device = engine->device;
    cz_downloads *downloads = &engine->offload.downloads;
    CZ_TRY(CZ_NEW(downloads->units, engine->params->n_units, err));
    for (size_t unit = 0; unit < engine->params->n_units; unit++) {
        downloads->units[unit].n_expected = engine->settings.accumulation_steps;
        CZ_TRY(device->create_event(device->context, &downloads->units[unit].ready, err));
    }
    if (engine->plan.receive_nbytes == 0)
        return CZ_OK;
    return cz_buffer_alloc(device, engine->plan.receive_nbytes, &downloads->receive_buffer, err);
}

void cz_downloads_close(cz_engine *engine)
{
    const cz_device *device = engine->device;
    cz_downloads *downloads = &engine->offload.downloads;
    cz_buffer_free(&downloads->receive_buffer);
    for (size_t unit = 0; downloads->units && unit < engine->params->n_units; unit++)
        device->destroy_event(device->context, downloads->units[unit].ready);
    free(downloads->units);
}

static cz_unit_downloads *downloads_of(const cz_engine *engine, size_t flat)
{
    return &engine->offload.downloads.units[flat / CZ_FLATS_PER_UNIT];
}

static bool lands_directly(const cz_engine *engine, const cz_download *download)
{
    return !download->add && download->dtype == engine->plan.accumulation_dtype;
}

/* The elements of a download's piece number `piece`. It is empty past the end. */
static cz_range piece_range(const cz_engine *engine, const cz_download *download, size_t piece)
{
    const size_t nbytes = engine->plan.window_numel * cz_dtype_nbytes(engine->plan.weight_dtype);
    const size_t numel = nbytes / cz_dtype_nbytes(download->dtype);
    return cz_overlap((cz_range){piece * numel, (piece + 1) * numel},
                      (cz_range){0, engine->plan.flats[download->flat].shard_numel});
}

static cz_status request_piece(cz_engine *engine, const cz_download *download, size_t piece,
                               cz_error *err)
{
    const cz_device *device = engine->offload.device;
    const cz_staging_slot *slot = &engine->offload.slots[piece % CZ_N_STAGING_SLOTS];
    const cz_range range = piece_range(engine, download, piece);
    if (cz_range_numel(range) == 0)
        return CZ_OK;
    CZ_TRY(device->copy(device->context, slot->memory,
                        cz_element(download->src, download->dtype, range.begin),
                        cz_range_numel(range) * cz_dtype_nbytes(download->dtype), CZ_DEVICE_TO_HOST,
                        device->stream, err));
    return device->record(device->context, slot->copied, device->stream, err);
}

static cz_status accumulate(cz_engine *engine, const cz_download *download, cz_error *err)
{
    const cz_device *device = engine->offload.device;
    const cz_optim_kernels *kernels = &engine->host_kernels;
    const cz_shard_buffer *accumulated = &engine->flats[download->flat].accumulated;
    for (size_t piece = 0; piece < CZ_N_STAGING_SLOTS; piece++)
        CZ_TRY(request_piece(engine, download, piece, err));
    for (size_t piece = 0; cz_range_numel(piece_range(engine, download, piece)) > 0; piece++) {
        const cz_range range = piece_range(engine, download, piece);
        const cz_staging_slot *slot = &engine->offload.slots[piece % CZ_N_STAGING_SLOTS];
        void *sum = cz_shard_buffer_at(accumulated, accumulated->range.begin + range.begin);
        CZ_TRY(device->finish_event(device->context, slot->copied, err));
        CZ_TRY(kernels->accumulate(kernels->context, sum, accumulated->dtype, slot->memory,
                                   download->dtype, cz_range_numel(range), download->add, err));
        CZ_TRY(request_piece(engine, download, piece + CZ_N_STAGING_SLOTS, err));
    }
    return CZ_OK;
}

/* Which tensors are used is not known yet, but the others hold zeros. */
static cz_status squares_task(void *context, size_t flat, cz_error *err)
{
    cz_engine *engine = context;
    cz_segment_list *list = &engine->offload.list;
    list->count = 0;
    cz_list_gradients(engine, flat, NULL, list);
    return cz_sum_squares(engine, &engine->host_kernels, list, err);
}

static cz_status download_task(void *context, size_t flat, cz_error *err)
{
    cz_engine *engine = context;
    const cz_device *device = engine->offload.device;
    const cz_unit_downloads *unit = downloads_of(engine, flat);
    CZ_TRY(device->finish_event(device->context, unit->ready, err));
    if (!lands_directly(engine, &unit->download))
        CZ_TRY(accumulate(engine, &unit->download, err));
    return unit->sums_squares ? squares_task(engine, flat, err) : CZ_OK;
}

/* Only the caller's thread sees a collective fail, so that thread waits for the GPU's part. */
static cz_status await_task(cz_engine *engine, const cz_unit_downloads *unit, cz_error *err)
{
    const cz_device *device = engine->device;
    if (!cz_task_queue_is_done(engine->offload.queue, unit->ticket))
        CZ_TRY(device->finish_event(device->context, unit->ready, err));
    return cz_task_queue_wait(engine->offload.queue, unit->ticket, err);
}

static cz_status land(cz_engine *engine, const cz_download *download, cz_stream *producer,
                      cz_error *err)
{
    const cz_device *device = engine->device;
    const cz_buffer *accumulated = &engine->flats[download->flat].accumulated.buffer;
    CZ_TRY(cz_follow(&engine->streams, engine->streams.copy, producer, err));
    return device->copy(device->context, accumulated->data, download->src, accumulated->nbytes,
                        CZ_DEVICE_TO_HOST, engine->streams.copy, err);
}

cz_status cz_download_start(cz_engine *engine, const cz_download *download, cz_stream *producer,
                            cz_error *err)
{
    const cz_device *device = engine->device;
    cz_unit_downloads *unit = downloads_of(engine, download->flat);
    const bool lands = lands_directly(engine, download);
    assert(!engine->offload.downloads.held);
    CZ_TRY(await_task(engine, unit, err));
    if (lands)
        CZ_TRY(land(engine, download, producer, err));
    CZ_TRY(
        device->record(device->context, unit->ready, lands ? engine->streams.copy : producer, err));

    unit->download = *download;
    unit->has_squares = unit->sums_squares = ++unit->n_started >= unit->n_expected;
    unit->ticket = cz_task_queue_add(engine->offload.queue, download_task, download->flat);
    engine->offload.downloads.held = unit;
    return CZ_OK;
}

cz_status cz_download_release(cz_engine *engine, cz_error *err)
{
    const cz_streams *streams = &engine->streams;
    const cz_unit_downloads *unit = engine->offload.downloads.held;
    if (!unit)
        return CZ_OK;
    engine->offload.downloads.held = NULL;
    if (!lands_directly(engine, &unit->download))
        CZ_TRY(await_task(engine, unit, err));
    if (unit->download.owns_buffer)
        return cz_pool_give(&engine->memory.gradient_pool, unit->download.src, streams->copy, err);
    return cz_follow(streams, streams->comm, streams->copy, err);
}

cz_status cz_downloads_finish(cz_engine *engine, cz_error *err)
{
    const cz_unit_downloads *units = engine->offload.downloads.units;
    CZ_TRY(cz_download_release(engine, err));
    for (size_t i = 0; units && i < engine->params->n_units; i++)
        CZ_TRY(await_task(engine, &units[i], err));
    return CZ_OK;
}

void cz_downloads_note_change(cz_engine *engine, size_t flat)
{
    if (engine->offload.downloads.units)
        downloads_of(engine, flat)->has_squares = false;
}

cz_status cz_downloads_sum_squares(cz_engine *engine, cz_error *err)
{
    cz_task_queue *queue = engine->offload.queue;
    if (!queue)
        return CZ_OK;
    for (size_t i = 0; i < engine->plan.n_flats; i++) {
        if (engine->plan.flats[i].gradient_location == CZ_ON_HOST && cz_is_flat_used(engine, i) &&
            !downloads_of(engine, i)->has_squares)
            cz_task_queue_add(queue, squares_task, i);
    }
    return cz_task_queue_wait(queue, cz_task_queue_last(queue), err);
}

void cz_downloads_end_step(cz_engine *engine)
{
    cz_unit_downloads *units = engine->offload.downloads.units;
    for (size_t i = 0; units && i < engine->params->n_units; i++) {
        units[i].n_expected = units[i].n_started > 0 ? units[i].n_started : units[i].n_expected;
        units[i].n_started = 0;
        units[i].has_squares = false;
    }
}
