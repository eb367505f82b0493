/* The CUDA runtime's allocations and copies. */
#include <algorithm>
#include <cstring>

#include "tests/sim/counters.h"
#include "tests/sim/gpu.h"
#include "tests/sim/memory.h"

using namespace sim;

namespace {

constexpr size_t MAX_PITCH = INT32_MAX;

cudaError_t allocate_in(Space space, size_t nbytes, void **out)
{
    const Lock held = lock();
    const Gpu &gpu = current_gpu();
    if (gpu.error != cudaSuccess)
        return remember(gpu.error);
    if (space == Space::pinned && refuses_pinning())
        return remember(cudaErrorMemoryAllocation);
    *out = nbytes > 0 ? allocate(gpu.index, space, nbytes) : nullptr;
    return remember(*out == nullptr && nbytes > 0 ? cudaErrorMemoryAllocation : cudaSuccess);
}

cudaError_t finish_and_release(const Allocation &allocation)
{
    Lock held = lock();
    const cudaError_t code = finish_all(held, gpu_at(allocation.gpu));
    release(allocation);
    return remember(code);
}

cudaError_t release_from(Space space, void *memory)
{
    if (memory == nullptr)
        return cudaSuccess;
    const std::optional<Allocation> allocation = find_allocation(memory);
    if (!allocation || allocation->data != memory || allocation->space != space ||
        allocation->is_registered)
        die("%p is freed as %s memory, and is no such allocation", memory,
            space == Space::device ? "device" : "pinned");
    return finish_and_release(*allocation);
}

struct Copy {
    char *dst;
    size_t dst_pitch;
    const char *src;
    size_t src_pitch;
    size_t row_nbytes;
    size_t n_rows;

    size_t extent(size_t pitch) const
    {
        return (n_rows - 1) * pitch + row_nbytes;
    }

    void operator()() const
    {
        for (size_t row = 0; row < n_rows; row++) {
            char *to = dst + row * dst_pitch;
            const char *from = src + row * src_pitch;
            if (to < from + row_nbytes && from < to + row_nbytes)
                die("a copy's source and destination overlap");
            memcpy(to, from, row_nbytes);
        }
    }
};

/* None for pageable memory. */
std::optional<Space> checked_space(int gpu, const void *start, size_t nbytes, const char *what)
{
    const std::optional<Allocation> allocation = find_allocation(start);
    if (!allocation)
        return std::nullopt;
    require_reachable(gpu, start, nbytes, what);
    return allocation->space;
}

cudaMemcpyKind kind_of(std::optional<Space> dst, std::optional<Space> src)
{
    if (dst == Space::device)
        return src == Space::device ? cudaMemcpyDeviceToDevice : cudaMemcpyHostToDevice;
    return src == Space::device ? cudaMemcpyDeviceToHost : cudaMemcpyHostToHost;
}

/* The copy, from what its source holds now. */
std::function<void()> staged(const Copy &copy)
{
    std::vector<char> rows(copy.row_nbytes * copy.n_rows);
    Copy{rows.data(), copy.row_nbytes, copy.src, copy.src_pitch, copy.row_nbytes, copy.n_rows}();
    return [copy, rows = std::move(rows)] {
        Copy{copy.dst,        copy.dst_pitch,  rows.data(),
             copy.row_nbytes, copy.row_nbytes, copy.n_rows}();
    };
}

cudaError_t queue_copy(const char *call, const Copy &copy, cudaMemcpyKind kind, cudaStream_t handle)
{
    Lock held = lock();
    Stream &stream = find_stream(handle);
    Gpu &gpu = *stream.gpu;
    if (gpu.error != cudaSuccess || copy.row_nbytes == 0 || copy.n_rows == 0)
        return remember(gpu.error);
    if (copy.dst == nullptr || copy.src == nullptr)
        return refuse(cudaErrorInvalidValue, call, "a pointer is null");
    const auto dst =
        checked_space(gpu.index, copy.dst, copy.extent(copy.dst_pitch), "a copy's destination");
    const auto src =
        checked_space(gpu.index, copy.src, copy.extent(copy.src_pitch), "a copy's source");
    if (kind != cudaMemcpyDefault && kind != kind_of(dst, src))
        die("%s: the direction does not match where the pointers are", call);

    const size_t nbytes = copy.row_nbytes * copy.n_rows;
    if (kind_of(dst, src) == cudaMemcpyHostToDevice)
        count_many(gpu.index, &cz_sim_counters::uploaded_nbytes, nbytes);
    if (kind_of(dst, src) == cudaMemcpyDeviceToHost)
        count_many(gpu.index, &cz_sim_counters::downloaded_nbytes, nbytes);

    const bool is_staged = !src && dst == Space::device;
    const Mark end = enqueue(stream, {is_staged ? staged(copy) : copy, {}, nullptr});
    /* Between host buffers the call blocks. With pageable memory it may, or may not. */
    const bool must_block = kind_of(dst, src) == cudaMemcpyHostToHost;
    const bool may_block = must_block || !dst || !src;
    if (may_block)
        count_host_wait(end);
    if (must_block || (may_block && gpu.host_choices.one_in(8)))
        return remember(finish(held, end));
    /* A download may also come at once, and spoil what the host still means to read. */
    if (dst == Space::pinned && gpu.host_choices.one_in(8))
        hurry(held, end);
    return cudaSuccess;
}

} // namespace

cudaError_t cudaMalloc(void **devPtr, size_t size)
{
    return allocate_in(Space::device, size, devPtr);
}

cudaError_t cudaHostAlloc(void **pHost, size_t size, unsigned /*flags*/)
{
    return allocate_in(Space::pinned, size, pHost);
}

cudaError_t cudaMallocHost(void **ptr, size_t size)
{
    return allocate_in(Space::pinned, size, ptr);
}

cudaError_t cudaFree(void *devPtr)
{
    return release_from(Space::device, devPtr);
}

cudaError_t cudaFreeHost(void *ptr)
{
    return release_from(Space::pinned, ptr);
}

cudaError_t cudaHostRegister(void *ptr, size_t size, unsigned /*flags*/)
{
    const Lock held = lock();
    const Gpu &gpu = current_gpu();
    if (gpu.error != cudaSuccess)
        return remember(gpu.error);
    if (!can_register())
        return refuse(cudaErrorNotSupported, __func__, "this GPU cannot register host memory");
    if (ptr == nullptr || size == 0)
        return refuse(cudaErrorInvalidValue, __func__, "the range is empty");
    if (refuses_pinning())
        return remember(cudaErrorMemoryAllocation);
    if (!register_pinned(gpu.index, ptr, size))
        return refuse(cudaErrorHostMemoryAlreadyRegistered, __func__,
                      "a part of the range is pinned already");
    return cudaSuccess;
}

cudaError_t cudaHostUnregister(void *ptr)
{
    const std::optional<Allocation> allocation = find_allocation(ptr);
    if (!allocation || allocation->data != ptr || !allocation->is_registered)
        die("%p is unregistered, and is not the start of a registered range", ptr);
    return finish_and_release(*allocation);
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total)
{
    const Lock held = lock();
    const Gpu &gpu = current_gpu();
    *total = capacity_nbytes();
    *free = *total - std::min(*total, cz_sim_read_counters(static_cast<size_t>(gpu.index)).nbytes);
    return remember(gpu.error);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *ptr)
{
    *attributes = {};
    attributes->type = cudaMemoryTypeUnregistered;
    if (const std::optional<Allocation> allocation = find_allocation(ptr)) {
        attributes->type =
            allocation->space == Space::device ? cudaMemoryTypeDevice : cudaMemoryTypeHost;
        attributes->device = allocation->gpu;
    }
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t count, cudaMemcpyKind kind,
                            cudaStream_t stream)
{
    const Copy copy = {static_cast<char *>(dst), 0, static_cast<const char *>(src), 0, count, 1};
    return queue_copy(__func__, copy, kind, stream);
}

cudaError_t cudaMemcpy2DAsync(void *dst, size_t dpitch, const void *src, size_t spitch,
                              size_t width, size_t height, cudaMemcpyKind kind, cudaStream_t stream)
{
    if (width > std::min(dpitch, spitch) || std::max(dpitch, spitch) > MAX_PITCH)
        return refuse(cudaErrorInvalidPitchValue, __func__,
                      "a pitch must be at least the width, and below 2 GiB");
    const Copy copy = {
        static_cast<char *>(dst), dpitch, static_cast<const char *>(src), spitch, width, height};
    return queue_copy(__func__, copy, kind, stream);
}

cudaError_t cudaMemsetAsync(void *devPtr, int value, size_t count, cudaStream_t stream)
{
    const Lock held = lock();
    Stream &found = find_stream(stream);
    if (count > 0) {
        require_reachable(found.gpu->index, devPtr, count, "what cudaMemsetAsync sets");
        enqueue_launch(found, {[=] { memset(devPtr, value, count); }, {}, nullptr});
    }
    return remember(found.gpu->error);
}
