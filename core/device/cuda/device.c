#include "core/device/cuda/device.h"

#include <sched.h>
#include <stdatomic.h>
#include <time.h>

#include "core/device/cuda/finite.h"
#include "core/device/cuda/pinned.h"
#include "core/memory.h"
#include "core/text.h"

/* A wait polls this often without a break, for about a millisecond, and then naps between polls
 * so as to leave its core to the CPU's optimizer. */
#define N_EAGER_POLLS 1000
#define NAP_NANOSECONDS 20000

/* CUDA's pageable copies to a device return at once up to this size. */
#define STAGED_NBYTES (64 * CZ_KIB)

typedef struct cuda_device {
    cz_device table;
    cz_device pinned;
    size_t index;
    cz_stream **streams; /* All that exist, the compute stream too. */
    size_t n_streams;
    size_t streams_capacity;
    cz_cuda_link link;
    bool stuck; /* A collective may never end, and freeing would wait for it: memory is left. */
    atomic_bool is_lost;
    cz_error loss;                    /* Why. It is written once, before `is_lost`. */
    const struct cuda_device *parent; /* Of a table that was opened aside. */
} cuda_device;

cz_cuda_link *cz_cuda_link_of(const cz_device *device)
{
    cuda_device *gpu = device->context;
    return &gpu->link;
}

cz_status cz_cuda_check_alive(const cz_device *device, cz_error *err)
{
    const cuda_device *gpu = device->context;
    if (gpu->parent && atomic_load(&gpu->parent->is_lost))
        gpu = gpu->parent;
    if (!atomic_load(&gpu->is_lost))
        return CZ_OK;
    return cz_fail(err, CZ_ERR_DEVICE, "%s", gpu->loss.message);
}

cz_status cz_cuda_lose(const cz_device *device, const char *action, const char *reason,
                       cz_error *err)
{
    cuda_device *gpu = device->context;
    if (!atomic_load(&gpu->is_lost)) {
        cz_error_set(&gpu->loss, CZ_ERR_DEVICE, "GPU %zu failed in %s: %s", gpu->index, action,
                     reason);
        atomic_store(&gpu->is_lost, true);
        gpu->stuck = gpu->link.context && !gpu->link.abort(gpu->link.context);
    }
    return cz_cuda_check_alive(device, err);
}

cz_status cz_cuda_check(const cz_device *device, cudaError_t code, const char *action,
                        cz_error *err)
{
    if (code == cudaSuccess)
        return CZ_OK;
    cudaGetLastError();
    return cz_cuda_lose(device, action, cudaGetErrorString(code), err);
}

/* Asks after the event, or without one after the stream. */
static cz_status poll_once(cuda_device *gpu, cz_event *event, cz_stream *stream, bool *is_done,
                           cz_error *err)
{
    CZ_TRY(cz_cuda_check_alive(&gpu->table, err));
    const cudaError_t code =
        event ? cudaEventQuery((cudaEvent_t)event) : cudaStreamQuery(cz_cuda_stream(stream));
    const char *fault = gpu->link.context ? gpu->link.fault(gpu->link.context) : NULL;
    if (code != cudaSuccess && code != cudaErrorNotReady)
        return cz_cuda_check(&gpu->table, code, "its queued work", err);
    if (fault)
        return cz_cuda_lose(&gpu->table, "a collective", fault, err);
    *is_done = code == cudaSuccess;
    return CZ_OK;
}

/* CUDA's own waits would never return from a collective whose partner has died. */
static cz_status poll_until_done(cuda_device *gpu, cz_event *event, cz_stream *stream,
                                 cz_error *err)
{
    for (size_t n_polls = 0;; n_polls++) {
        bool is_done = false;
        CZ_TRY(poll_once(gpu, event, stream, &is_done, err));
        if (is_done)
            return CZ_OK;
        if (n_polls < N_EAGER_POLLS)
            sched_yield();
        else
            nanosleep(&(struct timespec){.tv_nsec = NAP_NANOSECONDS}, NULL);
    }
}

static cz_status finish_event(void *context, cz_event *event, cz_error *err)
{
    return poll_until_done(context, event, NULL, err);
}

static cz_status finish_stream(void *context, cz_stream *stream, cz_error *err)
{
    return poll_until_done(context, NULL, stream, err);
}

static cz_status query_stream(void *context, cz_stream *stream, bool *is_idle, cz_error *err)
{
    return poll_once(context, NULL, stream, is_idle, err);
}

/* Before something is released; false if it must not be. A failure is kept for the next call that
 * can report it. */
static bool finish_all(cuda_device *gpu)
{
    for (size_t i = 0; i < gpu->n_streams; i++)
        finish_stream(gpu, gpu->streams[i], NULL);
    return !gpu->stuck;
}

cz_status cz_cuda_free_nbytes(const cz_device *device, size_t *out, cz_error *err)
{
    size_t total_nbytes = 0;
    return cz_cuda_check(device, cudaMemGetInfo(out, &total_nbytes), "counting free memory", err);
}

static cz_status device_alloc(void *context, size_t nbytes, void **out, cz_error *err)
{
    const cuda_device *gpu = context;
    *out = NULL;
    CZ_TRY(cz_cuda_check_alive(&gpu->table, err));
    const cudaError_t code = cudaMalloc(out, cz_max(nbytes, 1));
    if (code != cudaErrorMemoryAllocation)
        return cz_cuda_check(&gpu->table, code, "allocating memory", err);
    cudaGetLastError();
    *out = NULL;
    size_t free_nbytes = 0;
    CZ_TRY(cz_cuda_free_nbytes(&gpu->table, &free_nbytes, err));
    return cz_fail(err, CZ_ERR_MEMORY,
                   "GPU %zu is out of memory: %s are needed, and %s are free; "
                   "use a smaller batch, a higher ZeRO stage, or offload",
                   gpu->index, cz_bytes_text((double)nbytes).text,
                   cz_bytes_text((double)free_nbytes).text);
}

static void device_free(void *context, void *memory, size_t nbytes)
{
    (void)nbytes;
    if (!memory)
        return;
    if (finish_all(context))
        cudaFree(memory);
}

static cz_status pinned_alloc(void *context, size_t nbytes, void **out, cz_error *err)
{
    const cuda_device *gpu = context;
    *out = NULL;
    CZ_TRY(cz_cuda_check_alive(&gpu->table, err));
    return cz_cuda_alloc_pinned(gpu->index, nbytes, out, err);
}

static void pinned_free(void *context, void *memory, size_t nbytes)
{
    cuda_device *gpu = context;
    if (memory && finish_all(gpu))
        cz_cuda_free_pinned(gpu->index, memory, nbytes);
}

static bool is_pinned(const void *memory)
{
    struct cudaPointerAttributes attributes;
    return cudaPointerGetAttributes(&attributes, memory) == cudaSuccess &&
           attributes.type == cudaMemoryTypeHost;
}

/* Whether CUDA would make the host wait for the stream, out of sight of the link. */
static bool copy_blocks(const void *dst, const void *src, size_t nbytes, cz_copy_kind kind)
{
    if (kind == CZ_HOST_TO_DEVICE)
        return nbytes > STAGED_NBYTES && !is_pinned(src);
    return kind == CZ_DEVICE_TO_HOST && !is_pinned(dst);
}

static cz_status copy(void *context, void *dst, const void *src, size_t nbytes, cz_copy_kind kind,
                      cz_stream *stream, cz_error *err)
{
    static const enum cudaMemcpyKind kinds[] = {
        [CZ_HOST_TO_DEVICE] = cudaMemcpyHostToDevice,
        [CZ_DEVICE_TO_HOST] = cudaMemcpyDeviceToHost,
        [CZ_DEVICE_TO_DEVICE] = cudaMemcpyDeviceToDevice,
    };
    cuda_device *gpu = context;
    CZ_TRY(cz_cuda_check_alive(&gpu->table, err));
    if (nbytes == 0)
        return CZ_OK;
    if (gpu->link.context && copy_blocks(dst, src, nbytes, kind))
        CZ_TRY(finish_stream(gpu, stream, err));
    const cudaError_t code = cudaMemcpyAsync(dst, src, nbytes, kinds[kind], cz_cuda_stream(stream));
    return cz_cuda_check(&gpu->table, code, "a copy", err);
}

static cz_status read_aside(void *context, void *dst, const void *src, size_t nbytes,
                            cz_stream *stream, cz_error *err)
{
    const cuda_device *gpu = context;
    cudaError_t code = cudaSetDevice((int)gpu->index);
    if (code == cudaSuccess)
        code = cudaMemcpyAsync(dst, src, nbytes, cudaMemcpyDeviceToHost, cz_cuda_stream(stream));
    if (code == cudaSuccess)
        code = cudaStreamSynchronize(cz_cuda_stream(stream));
    if (code == cudaSuccess)
        return CZ_OK;
    return cz_fail(err, CZ_ERR_IO, "cannot read from GPU %zu: %s", gpu->index,
                   cudaGetErrorString(code));
}

static cz_status zero(void *context, void *dst, size_t nbytes, cz_stream *stream, cz_error *err)
{
    const cuda_device *gpu = context;
    CZ_TRY(cz_cuda_check_alive(&gpu->table, err));
    if (nbytes == 0)
        return CZ_OK;
    const cudaError_t code = cudaMemsetAsync(dst, 0, nbytes, cz_cuda_stream(stream));
    return cz_cuda_check(&gpu->table, code, "zeroing memory", err);
}

static cz_status add_stream(cuda_device *gpu, int priority, cz_stream **out, cz_error *err)
{
    cudaStream_t stream = NULL;
    CZ_TRY(CZ_RESERVE(gpu->streams, gpu->streams_capacity, gpu->n_streams + 1, err));
    const cudaError_t code = cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, priority);
    CZ_TRY(cz_cuda_check(&gpu->table, code, "creating a stream", err));
    *out = gpu->streams[gpu->n_streams++] = (cz_stream *)stream;
    return CZ_OK;
}

/* These carry collectives and copies, which must not queue behind the blocks of a long product. */
static cz_status create_stream(void *context, cz_stream **out, cz_error *err)
{
    cuda_device *gpu = context;
    int lowest = 0;
    int highest = 0;
    *out = NULL;
    CZ_TRY(cz_cuda_check(&gpu->table, cudaDeviceGetStreamPriorityRange(&lowest, &highest),
                         "creating a stream", err));
    return add_stream(gpu, highest, out, err);
}

static void destroy_stream(void *context, cz_stream *stream)
{
    cuda_device *gpu = context;
    for (size_t i = 0; i < gpu->n_streams; i++) {
        if (gpu->streams[i] == stream) {
            finish_stream(gpu, stream, NULL);
            cudaStreamDestroy(cz_cuda_stream(stream));
            gpu->streams[i] = gpu->streams[--gpu->n_streams];
            return;
        }
    }
}

static cz_status create_event(void *context, cz_event **out, cz_error *err)
{
    const cuda_device *gpu = context;
    cudaEvent_t event = NULL;
    *out = NULL;
    CZ_TRY(cz_cuda_check(&gpu->table, cudaEventCreateWithFlags(&event, cudaEventDisableTiming),
                         "creating an event", err));
    *out = (cz_event *)event;
    return CZ_OK;
}

static void destroy_event(void *context, cz_event *event)
{
    (void)context;
    if (event)
        cudaEventDestroy((cudaEvent_t)event);
}

static cz_status record(void *context, cz_event *event, cz_stream *stream, cz_error *err)
{
    const cuda_device *gpu = context;
    const cudaError_t code = cudaEventRecord((cudaEvent_t)event, cz_cuda_stream(stream));
    return cz_cuda_check(&gpu->table, code, "recording an event", err);
}

static cz_status wait(void *context, cz_stream *stream, cz_event *event, cz_error *err)
{
    const cuda_device *gpu = context;
    const cudaError_t code = cudaStreamWaitEvent(cz_cuda_stream(stream), (cudaEvent_t)event, 0);
    return cz_cuda_check(&gpu->table, code, "waiting for an event", err);
}

static cz_status flag_non_finite(void *context, const void *src, cz_dtype dtype, size_t numel,
                                 bool *flag, cz_stream *stream, cz_error *err)
{
    const cuda_device *gpu = context;
    return cz_cuda_flag_non_finite(&gpu->table, src, dtype, numel, flag, stream, err);
}

void cz_cuda_prepare_thread(const cz_device *device)
{
    const cuda_device *gpu = device->context;
    cudaSetDevice((int)gpu->index);
    /* By default, this thread's queries would spoil a graph that another thread captures. */
    enum cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
}

static cz_status open_aside(void *context, const cz_device **out, cz_error *err)
{
    const cuda_device *gpu = context;
    CZ_TRY(cz_cuda_open(gpu->index, out, err));
    cuda_device *aside = (*out)->context;
    aside->parent = gpu;
    cz_cuda_prepare_thread(*out);
    return CZ_OK;
}

static void fill_tables(cuda_device *gpu)
{
    gpu->table = (cz_device){
        .name = "cuda",
        .context = gpu,
        .pinned = &gpu->pinned,
        .alloc = device_alloc,
        .free = device_free,
        .copy = copy,
        .read_aside = read_aside,
        .zero = zero,
        .flag_non_finite = flag_non_finite,
        .create_stream = create_stream,
        .destroy_stream = destroy_stream,
        .create_event = create_event,
        .destroy_event = destroy_event,
        .record = record,
        .wait = wait,
        .finish_event = finish_event,
        .finish_stream = finish_stream,
        .query_stream = query_stream,
        .open_aside = open_aside,
        .close_aside = cz_cuda_close,
    };
    gpu->pinned = *cz_cpu_device();
    gpu->pinned.name = "pinned";
    gpu->pinned.context = gpu;
    gpu->pinned.alloc = pinned_alloc;
    gpu->pinned.free = pinned_free;
}

cz_status cz_cuda_open(size_t index, const cz_device **out, cz_error *err)
{
    cuda_device *gpu = NULL;
    *out = NULL;
    CZ_TRY(CZ_NEW(gpu, 1, err));
    gpu->index = index;
    fill_tables(gpu);
    cz_status status = cz_cuda_check(&gpu->table, cudaSetDevice((int)index), "starting up", err);
    if (status == CZ_OK)
        status = add_stream(gpu, 0, &gpu->table.stream, err);
    if (status == CZ_OK)
        *out = &gpu->table;
    else
        cz_cuda_close(&gpu->table);
    return status;
}

void cz_cuda_close(const cz_device *device)
{
    if (!device)
        return;
    cuda_device *gpu = device->context;
    finish_all(gpu);
    const cz_cuda_link link = gpu->link;
    gpu->link = (cz_cuda_link){0};
    if (link.context)
        link.close(link.context);
    while (gpu->n_streams > 0)
        destroy_stream(gpu, gpu->streams[0]);
    free(gpu->streams);
    free(gpu);
}
