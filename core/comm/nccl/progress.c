#include "core/comm/nccl/progress.h"

#include "core/device/cuda/device.h"

cz_status cz_nccl_progress_open(cz_nccl_progress *progress, const cz_device *device, cz_error *err)
{
    progress->device = device;
    for (size_t i = 0; i < CZ_N_TRACKED_CALLS; i++) {
        CZ_TRY(device->create_event(device->context, &progress->calls[i].start, err));
        CZ_TRY(device->create_event(device->context, &progress->calls[i].end, err));
    }
    return CZ_OK;
}

void cz_nccl_progress_close(cz_nccl_progress *progress)
{
    const cz_device *device = progress->device;
    for (size_t i = 0; device && i < CZ_N_TRACKED_CALLS; i++) {
        device->destroy_event(device->context, progress->calls[i].start);
        device->destroy_event(device->context, progress->calls[i].end);
    }
}

static const cz_tracked_call *call_at(const cz_nccl_progress *progress, uint64_t number)
{
    return &progress->calls[number % CZ_N_TRACKED_CALLS];
}

cz_status cz_nccl_progress_enter(cz_nccl_progress *progress, cz_stream *stream, cz_error *err)
{
    const cz_device *device = progress->device;
    cz_event *start = call_at(progress, progress->n_queued)->start;
    CZ_TRY(device->record(device->context, start, stream, err));
    progress->stream = stream;
    progress->is_in_call = true;
    return CZ_OK;
}

cz_status cz_nccl_progress_leave(cz_nccl_progress *progress, cz_error *err)
{
    const cz_device *device = progress->device;
    cz_event *end = call_at(progress, progress->n_queued)->end;
    const cz_status status = device->record(device->context, end, progress->stream, err);
    progress->n_queued++;
    progress->is_in_call = false;
    return status;
}

static bool is_pending(cz_event *event)
{
    return cudaEventQuery((cudaEvent_t)event) == cudaErrorNotReady;
}

cz_gpu_progress cz_nccl_progress_probe(cz_nccl_progress *progress)
{
    const uint64_t n_queued = progress->n_queued;
    if (n_queued - progress->n_finished > CZ_N_TRACKED_CALLS)
        progress->n_finished = n_queued - CZ_N_TRACKED_CALLS;
    if (progress->n_finished < n_queued)
        cz_cuda_prepare_thread(progress->device);
    for (; progress->n_finished < n_queued; progress->n_finished++) {
        const cz_tracked_call *call = call_at(progress, progress->n_finished);
        if (is_pending(call->end)) {
            const cz_gpu_wait wait = is_pending(call->start) ? CZ_GPU_BEHIND : CZ_GPU_WAITING;
            return (cz_gpu_progress){wait, progress->n_finished};
        }
    }
    return (cz_gpu_progress){progress->is_in_call ? CZ_GPU_WAITING : CZ_GPU_IDLE, n_queued};
}
