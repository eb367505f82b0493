/* The CUDA runtime's errors, devices, kernels' attributes, streams and events. */
#include <cstdio>
#include <cstring>
#include <set>

#include "tests/sim/gpu.h"
#include "tests/sim/shared_memory.h"

using namespace sim;

struct CUevent_st {
    Gpu *gpu;
    Mark mark;
};

namespace {

thread_local cudaError_t last_error;

struct ErrorText {
    cudaError_t code;
    const char *name;
    const char *meaning;
};

constexpr ErrorText ERROR_TEXTS[] = {
    {cudaSuccess, "cudaSuccess", "no error"},
    {cudaErrorInvalidValue, "cudaErrorInvalidValue", "invalid argument"},
    {cudaErrorMemoryAllocation, "cudaErrorMemoryAllocation", "out of memory"},
    {cudaErrorInvalidConfiguration, "cudaErrorInvalidConfiguration",
     "invalid configuration argument"},
    {cudaErrorInvalidPitchValue, "cudaErrorInvalidPitchValue", "invalid pitch argument"},
    {cudaErrorNoDevice, "cudaErrorNoDevice", "no CUDA-capable device is detected"},
    {cudaErrorInvalidDevice, "cudaErrorInvalidDevice", "invalid device ordinal"},
    {cudaErrorInvalidResourceHandle, "cudaErrorInvalidResourceHandle", "invalid resource handle"},
    {cudaErrorNotReady, "cudaErrorNotReady", "device not ready"},
    {cudaErrorNotSupported, "cudaErrorNotSupported", "operation not supported"},
    {cudaErrorHostMemoryAlreadyRegistered, "cudaErrorHostMemoryAlreadyRegistered",
     "part or all of the requested memory range is already mapped"},
    {cudaErrorIllegalAddress, "cudaErrorIllegalAddress",
     "an illegal memory access was encountered"},
};

ErrorText text_of(cudaError_t code)
{
    for (const ErrorText &text : ERROR_TEXTS) {
        if (text.code == code)
            return text;
    }
    return {code, "unrecognized error code", "unrecognized error code"};
}

cudaError_t check_index(int index)
{
    if (n_gpus() == 0)
        return remember(cudaErrorNoDevice);
    return remember(index >= 0 && index < n_gpus() ? cudaSuccess : cudaErrorInvalidDevice);
}

std::set<cudaEvent_t> &events()
{
    static auto *all = new std::set<cudaEvent_t>;
    return *all;
}

CUevent_st &find_event(cudaEvent_t handle)
{
    if (events().count(handle) == 0)
        die("%p is no event, or one that was destroyed", static_cast<void *>(handle));
    return *handle;
}

} // namespace

cudaError_t sim::remember(cudaError_t code)
{
    if (code != cudaSuccess)
        last_error = code;
    return code;
}

cudaError_t sim::refuse(cudaError_t code, const char *call, const char *rule)
{
    complain("%s: %s", call, rule);
    return remember(code);
}

cudaError_t cudaGetLastError()
{
    return std::exchange(last_error, cudaSuccess);
}

const char *cudaGetErrorName(cudaError_t error)
{
    return text_of(error).name;
}

const char *cudaGetErrorString(cudaError_t error)
{
    return text_of(error).meaning;
}

cudaError_t cudaDriverGetVersion(int *driverVersion)
{
    *driverVersion = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count)
{
    if (n_gpus() == 0)
        return remember(cudaErrorNoDevice); /* Like the real one, this leaves the count unset. */
    *count = n_gpus();
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *prop, int device)
{
    if (const cudaError_t code = check_index(device))
        return code;
    *prop = {};
    snprintf(prop->name, sizeof prop->name, "Simulated GPU");
    memset(prop->uuid.bytes, device + 1, sizeof prop->uuid.bytes);
    prop->totalGlobalMem = capacity_nbytes();
    prop->major = capability() / 10;
    prop->minor = capability() % 10;
    prop->multiProcessorCount = 2; /* Grids that are sized by it stay small. */
    prop->maxThreadsPerMultiProcessor = 1024;
    prop->maxThreadsPerBlock = 1024;
    prop->warpSize = 32;
    prop->sharedMemPerBlock = DEFAULT_SHARED_NBYTES;
    prop->sharedMemPerBlockOptin = max_shared_nbytes();
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attr, int device)
{
    if (const cudaError_t code = check_index(device))
        return code;
    if (attr != cudaDevAttrHostRegisterSupported &&
        attr != cudaDevAttrCanUseHostPointerForRegisteredMem)
        die("the simulator lacks the device attribute %d", static_cast<int>(attr));
    *value = can_register() ? 1 : 0;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device)
{
    if (const cudaError_t code = check_index(device))
        return code;
    const Lock held = lock();
    choose_gpu(device);
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device)
{
    const Lock held = lock();
    *device = current_gpu().index;
    return cudaSuccess;
}

/* Nothing is ever captured, so the mode is only kept. */
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode)
{
    static thread_local cudaStreamCaptureMode current = cudaStreamCaptureModeGlobal;
    std::swap(current, *mode);
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize()
{
    Lock held = lock();
    return remember(finish_all(held, current_gpu()));
}

cudaError_t cudaFuncSetAttribute(const void *func, cudaFuncAttribute attr, int value)
{
    if (attr != cudaFuncAttributeMaxDynamicSharedMemorySize)
        return refuse(cudaErrorInvalidValue, __func__, "this attribute is not simulated");
    if (value < 0 || static_cast<size_t>(value) > max_shared_nbytes())
        return refuse(cudaErrorInvalidValue, __func__, "more shared memory than this GPU has");
    const Lock held = lock();
    Gpu &gpu = current_gpu();
    gpu.allowed_shared_nbytes[func] = static_cast<size_t>(value);
    return remember(gpu.error);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attr, const void *func)
{
    const Lock held = lock();
    const Gpu &gpu = current_gpu();
    *attr = {};
    attr->ptxVersion = capability();
    attr->binaryVersion = capability();
    attr->maxThreadsPerBlock = 1024;
    attr->maxDynamicSharedSizeBytes = static_cast<int>(gpu.shared_limit(func));
    return remember(gpu.error);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *leastPriority, int *greatestPriority)
{
    if (leastPriority != nullptr)
        *leastPriority = 0;
    if (greatestPriority != nullptr)
        *greatestPriority = -5;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *pStream, unsigned flags)
{
    if (flags != cudaStreamDefault && flags != cudaStreamNonBlocking)
        return refuse(cudaErrorInvalidValue, __func__, "unknown flags");
    const Lock held = lock();
    Gpu &gpu = current_gpu();
    if (gpu.error == cudaSuccess)
        *pStream = reinterpret_cast<cudaStream_t>(&add_stream(gpu, flags == cudaStreamDefault));
    return remember(gpu.error);
}

/* A priority is a hint, and promises no order. */
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *pStream, unsigned flags, int /*priority*/)
{
    return cudaStreamCreateWithFlags(pStream, flags);
}

/* What the stream holds stays queued. */
cudaError_t cudaStreamDestroy(cudaStream_t stream)
{
    if (stream == nullptr)
        return refuse(cudaErrorInvalidResourceHandle, __func__, "the stream is null");
    const Lock held = lock();
    Stream &found = find_stream(stream);
    found.is_destroyed = true;
    return remember(found.gpu->error);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream)
{
    Lock held = lock();
    const Mark end = find_stream(stream).end();
    count_host_wait(end);
    return remember(finish(held, end));
}

cudaError_t cudaStreamQuery(cudaStream_t stream)
{
    Lock held = lock();
    const Mark end = find_stream(stream).end();
    count_host_wait(end);
    return poll(held, end);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags)
{
    if (flags != cudaEventWaitDefault)
        return refuse(cudaErrorInvalidValue, __func__, "unknown flags");
    const Lock held = lock();
    Stream &found = find_stream(stream);
    enqueue(found, {nullptr, {find_event(event).mark}, nullptr});
    return remember(found.gpu->error);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags)
{
    if ((flags & ~unsigned{cudaEventBlockingSync | cudaEventDisableTiming}) != 0)
        return refuse(cudaErrorInvalidValue, __func__, "unknown flags");
    const Lock held = lock();
    Gpu &gpu = current_gpu();
    if (gpu.error == cudaSuccess) {
        *event = new CUevent_st{&gpu, {}};
        events().insert(*event);
    }
    return remember(gpu.error);
}

cudaError_t cudaEventDestroy(cudaEvent_t event)
{
    const Lock held = lock();
    const cudaError_t code = find_event(event).gpu->error;
    events().erase(event);
    delete event;
    return remember(code);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream)
{
    const Lock held = lock();
    Stream &found = find_stream(stream);
    if (find_event(event).gpu != found.gpu)
        return refuse(cudaErrorInvalidResourceHandle, __func__, "the stream is another GPU's");
    event->mark = enqueue(found, {});
    return remember(found.gpu->error);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event)
{
    Lock held = lock();
    const Mark mark = find_event(event).mark;
    count_host_wait(mark);
    return remember(finish(held, mark));
}

cudaError_t cudaEventQuery(cudaEvent_t event)
{
    Lock held = lock();
    const Mark mark = find_event(event).mark;
    count_host_wait(mark);
    return poll(held, mark);
}
