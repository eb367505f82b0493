#include "zero/step/offload.h"

#include <assert.h>

#include "zero/engine/allocate.h"
#include "zero/engine/buffer_pool.h"
#include "zero/engine/engine.h"
#include "zero/engine/streams.h"

cz_status cz_offload_open(cz_engine *engine, cz_error *err)
{
    const cz_device *device = engine->device;
    const cz_plan *plan = &engine->plan;
    cz_offload *offload = &engine->offload;
    for (size_t i = 0; i < CZ_N_STAGING_SLOTS; i++) {
        CZ_TRY(cz_alloc_pinned(engine, plan->slot_nbytes, &offload->chunks[i], err));
        CZ_TRY(device->create_event(device->context, &offload->copied[i], err));
    }
    if (plan->receive_nbytes == 0)
        return CZ_OK;
    return cz_buffer_alloc(device, plan->receive_nbytes, &offload->receive_buffer, err);
}

void cz_offload_close(cz_engine *engine)
{
    cz_offload *offload = &engine->offload;
    cz_buffer_free(&offload->receive_buffer);
    for (size_t i = 0; i < CZ_N_STAGING_SLOTS; i++) {
        cz_buffer_free(&offload->chunks[i]);
        if (offload->copied[i])
            engine->device->destroy_event(engine->device->context, offload->copied[i]);
    }
    *offload = (cz_offload){0};
}

/* Queues a copy into or out of a chunk of the ring. */
static cz_status queue_copy(cz_engine *engine, size_t chunk, void *dst, const void *src,
                            size_t nbytes, cz_copy_kind kind, cz_error *err)
{
    const cz_device *device = engine->device;
    cz_stream *stream = engine->streams.copy;
    CZ_TRY(device->copy(device->context, dst, src, nbytes, kind, stream, err));
    return device->record(device->context, engine->offload.copied[chunk], stream, err);
}

static cz_status await_chunk(cz_engine *engine, size_t chunk, cz_error *err)
{
    const cz_device *device = engine->device;
    return device->finish_event(device->context, engine->offload.copied[chunk], err);
}

/* The elements of the download's piece number `piece`. It is empty past the end. */
static cz_range piece_range(const cz_engine *engine, size_t piece)
{
    const cz_download *download = &engine->offload.download;
    const size_t numel = engine->plan.slot_nbytes / cz_dtype_nbytes(download->dtype);
    return cz_overlap((cz_range){piece * numel, (piece + 1) * numel},
                      (cz_range){0, engine->plan.flats[download->flat].shard_numel});
}

static cz_status request_piece(cz_engine *engine, size_t piece, cz_error *err)
{
    const cz_download *download = &engine->offload.download;
    const cz_range range = piece_range(engine, piece);
    const size_t chunk = piece % CZ_N_STAGING_SLOTS;
    if (cz_range_numel(range) == 0)
        return CZ_OK;
    return queue_copy(engine, chunk, engine->offload.chunks[chunk].data,
                      cz_element(download->src, download->dtype, range.begin),
                      cz_range_numel(range) * cz_dtype_nbytes(download->dtype), CZ_DEVICE_TO_HOST,
                      err);
}

cz_status cz_offload_start(cz_engine *engine, const cz_download *download, cz_stream *producer,
                           cz_error *err)
{
    assert(!engine->offload.download.src);
    engine->offload.download = *download;
    CZ_TRY(cz_follow(&engine->streams, engine->streams.copy, producer, err));
    for (size_t piece = 0; piece < CZ_N_STAGING_SLOTS; piece++)
        CZ_TRY(request_piece(engine, piece, err));
    return CZ_OK;
}

cz_status cz_offload_finish(cz_engine *engine, cz_error *err)
{
    const cz_optim_kernels *kernels = &engine->kernels;
    cz_download *download = &engine->offload.download;
    if (!download->src)
        return CZ_OK;

    const cz_shard_buffer *accumulated = &engine->flats[download->flat].accumulated;
    for (size_t piece = 0; cz_range_numel(piece_range(engine, piece)) > 0; piece++) {
        const cz_range range = piece_range(engine, piece);
        const size_t chunk = piece % CZ_N_STAGING_SLOTS;
        CZ_TRY(await_chunk(engine, chunk, err));
        CZ_TRY(kernels->accumulate(
            kernels->context,
            cz_shard_buffer_at(accumulated, accumulated->range.begin + range.begin),
            accumulated->dtype, engine->offload.chunks[chunk].data, download->dtype,
            cz_range_numel(range), download->add, err));
        CZ_TRY(request_piece(engine, piece + CZ_N_STAGING_SLOTS, err));
    }
    if (download->owns_buffer)
        CZ_TRY(
            cz_pool_give(&engine->memory.gradient_pool, download->src, engine->streams.copy, err));
    download->src = NULL;
    return CZ_OK;
}

/* Updates elements [begin, begin + numel) of a segment, and sends their weights up. */
static cz_status update_piece(cz_engine *engine, const cz_adamw *adamw, const cz_segment *segment,
                              size_t begin, size_t numel, size_t chunk, cz_error *err)
{
    const cz_optim_kernels *kernels = &engine->kernels;
    const cz_dtype dtype = adamw->weight_dtype;
    void *staged = engine->offload.chunks[chunk].data;
    cz_segment piece = *segment;
    piece.numel = numel;
    piece.grad = cz_element(segment->grad, adamw->grad_dtype, begin);
    piece.master += begin;
    piece.exp_avg += begin;
    piece.exp_avg_sq += begin;
    piece.weight = dtype == CZ_FP32 ? NULL : staged;

    CZ_TRY(await_chunk(engine, chunk, err));
    CZ_TRY(kernels->adamw(kernels->context, adamw, &piece, 1, err));
    if (dtype == CZ_FP32)
        CZ_TRY(kernels->accumulate(kernels->context, staged, dtype, piece.master, dtype, numel,
                                   false, err));
    return queue_copy(engine, chunk, cz_element(segment->weight, dtype, begin), staged,
                      numel * cz_dtype_nbytes(dtype), CZ_HOST_TO_DEVICE, err);
}

cz_status cz_offload_update(cz_engine *engine, const cz_adamw *adamw, size_t n_segments,
                            cz_error *err)
{
    const cz_device *device = engine->device;
    const cz_streams *streams = &engine->streams;
    if (engine->plan.weight_location) {
        /* Gathers read the weights that are about to change. */
        CZ_TRY(device->finish_stream(device->context, streams->comm, err));
        return engine->kernels.adamw(engine->kernels.context, adamw, engine->step.segments,
                                     n_segments, err);
    }

    const size_t piece_numel = engine->plan.slot_nbytes / cz_dtype_nbytes(adamw->weight_dtype);
    size_t n_pieces = 0;
    CZ_TRY(cz_follow(streams, streams->copy, streams->compute, err));
    for (size_t i = 0; i < n_segments; i++) {
        const cz_segment *segment = &engine->step.segments[i];
        for (size_t begin = 0; begin < segment->numel; begin += piece_numel)
            CZ_TRY(update_piece(engine, adamw, segment, begin,
                                cz_min(piece_numel, segment->numel - begin),
                                n_pieces++ % CZ_N_STAGING_SLOTS, err));
    }
    return cz_follow(streams, streams->compute, streams->copy, err);
}
