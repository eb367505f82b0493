/* Records when each kernel and copy of a CUDA program ran, with no profiler's front end. CUDA loads
 * it as CUDA_INJECTION64_PATH. The file that CZ_KERNEL_TIMES names gets a line for each, in no
 * order: "START END NAME", in nanoseconds, with a copy's name in brackets. kernel_times.py reads
 * it.
 */
#include <cupti.h>
#include <cxxabi.h>

#include <chrono>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <thread>

namespace
{

constexpr size_t BUFFER_NBYTES = size_t{4} << 20;
constexpr size_t RECORD_ALIGNMENT = 8;
constexpr std::chrono::milliseconds FLUSH_PERIOD{150};

FILE *spans; /* Never closed, since CUPTI's threads may write while the program exits. */

void write_span(uint64_t start, uint64_t end, const char *name)
{
    fprintf(spans, "%" PRIu64 " %" PRIu64 " %s\n", start, end, name);
}

void write_kernel(const CUpti_ActivityKernel9 &kernel)
{
    char *readable = abi::__cxa_demangle(kernel.name, nullptr, nullptr, nullptr);
    write_span(kernel.start, kernel.end, readable != nullptr ? readable : kernel.name);
    free(readable);
}

void write_copy(const CUpti_ActivityMemcpy5 &copy)
{
    const char *name = "[device copy]";
    if (copy.copyKind == CUPTI_ACTIVITY_MEMCPY_KIND_HTOD)
        name = "[to device]";
    else if (copy.copyKind == CUPTI_ACTIVITY_MEMCPY_KIND_DTOH)
        name = "[to host]";
    write_span(copy.start, copy.end, name);
}

void give_buffer(uint8_t **buffer, size_t *nbytes, size_t *max_n_records)
{
    *buffer = static_cast<uint8_t *>(aligned_alloc(RECORD_ALIGNMENT, BUFFER_NBYTES));
    *nbytes = *buffer != nullptr ? BUFFER_NBYTES : 0;
    *max_n_records = 0; /* As many as fit. */
}

void take_buffer(CUcontext /*context*/, uint32_t /*stream*/, uint8_t *buffer, size_t /*nbytes*/,
                 size_t used_nbytes)
{
    CUpti_Activity *record = nullptr;
    while (cuptiActivityGetNextRecord(buffer, used_nbytes, &record) == CUPTI_SUCCESS) {
        if (record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL)
            write_kernel(*reinterpret_cast<const CUpti_ActivityKernel9 *>(record));
        else if (record->kind == CUPTI_ACTIVITY_KIND_MEMCPY)
            write_copy(*reinterpret_cast<const CUpti_ActivityMemcpy5 *>(record));
    }
    fflush(spans);
    free(buffer);
}

void flush()
{
    cuptiActivityFlushAll(0);
}

/* The race kills its contenders, so a flush at exit is not enough. */
[[noreturn]] void keep_flushing()
{
    for (;;) {
        std::this_thread::sleep_for(FLUSH_PERIOD);
        flush();
    }
}

bool succeeds(CUptiResult result)
{
    if (result == CUPTI_SUCCESS)
        return true;
    const char *reason = "an unknown error";
    cuptiGetResultString(result, &reason);
    fprintf(stderr, "kernel_times: CUPTI refuses to record: %s\n", reason);
    return false;
}

} // namespace

/* CUDA calls this by its name as it starts. Returns 1 on success. */
extern "C" int InitializeInjection()
{
    const char *path = getenv("CZ_KERNEL_TIMES");
    spans = path != nullptr ? fopen(path, "we") : nullptr;
    if (spans == nullptr) {
        fputs("kernel_times: CZ_KERNEL_TIMES must name a file that can be written\n", stderr);
        return 0;
    }
    if (!succeeds(cuptiActivityRegisterCallbacks(give_buffer, take_buffer)) ||
        !succeeds(cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL)) ||
        !succeeds(cuptiActivityEnable(CUPTI_ACTIVITY_KIND_MEMCPY)))
        return 0;
    std::thread(keep_flushing).detach();
    return atexit(flush) == 0 ? 1 : 0;
}
