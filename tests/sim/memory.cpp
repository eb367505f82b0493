/* An allocation has pages of its own, between two that nobody may touch. What it leaves of them is
 * its fence, whose bytes must never change. */
#include "tests/sim/memory.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <string>

#include "tests/sim/base.h"
#include "tests/sim/shared_memory.h"

namespace sim {
namespace {

constexpr size_t ALIGNMENT = 256; /* All that cudaMalloc() promises. */
constexpr int READ_WRITE = PROT_READ | PROT_WRITE;

/* A protection key opens a GPU's memory to one thread alone. Where the CPU has none, the pages
 * are open to all threads while the GPU works. */
struct Bank {
    cz_sim_counters counters;
    bool is_used;
    bool has_key;
    bool is_open;
    int key;
};

Bank banks[MAX_GPUS];
std::recursive_mutex mutex; /* The handler of faults takes it too. */
thread_local bool is_gpu_thread;
struct sigaction earlier_handler;

/* By the address at which their mappings end. Never destroyed: GPUs may outlive main(). */
std::map<const char *, Allocation> &allocations()
{
    static auto *all = new std::map<const char *, Allocation>;
    return *all;
}

/* The pages that hold an allocation and its fence. */
struct Pages {
    size_t nbytes;
    char *end;
    char *start;

    explicit Pages(const Allocation &allocation)
        : nbytes(round_up(allocation.nbytes, page_nbytes())),
          end(allocation.data + round_up(allocation.nbytes, ALIGNMENT)), start(end - nbytes)
    {
    }
};

const char *mapping_start(const Allocation &allocation)
{
    return allocation.is_registered ? allocation.data : Pages(allocation).start - page_nbytes();
}

void protect(const Allocation &allocation)
{
    const Bank &bank = banks[allocation.gpu];
    const Pages pages(allocation);
    const int result =
        bank.has_key ? pkey_mprotect(pages.start, pages.nbytes, READ_WRITE, bank.key)
                     : mprotect(pages.start, pages.nbytes, bank.is_open ? READ_WRITE : PROT_NONE);
    if (result != 0)
        die("cannot protect device memory: %s", strerror(errno));
}

Bank &used_bank(int gpu)
{
    Bank &bank = banks[gpu];
    if (!bank.is_used) {
        bank.is_used = true;
        bank.key = uses_protection_keys() ? pkey_alloc(0, PKEY_DISABLE_ACCESS) : -1;
        bank.has_key = bank.key >= 0;
    }
    return bank;
}

void set_open(int gpu, bool is_open)
{
    const std::lock_guard held(mutex);
    Bank &bank = used_bank(gpu);
    bank.is_open = is_gpu_thread = is_open;
    if (bank.has_key) {
        pkey_set(bank.key, is_open ? 0 : PKEY_DISABLE_ACCESS);
        return;
    }
    for (const auto &[end, allocation] : allocations()) {
        if (allocation.gpu == gpu && allocation.space == Space::device)
            protect(allocation);
    }
}

void explain_fault(int /*signal*/, siginfo_t *info, void * /*context*/)
{
    const std::optional<Allocation> near = find_allocation(info->si_addr);
    if (near && !near->holds(info->si_addr, 1))
        die("an access out of bounds, at byte %td of an allocation of %zu",
            static_cast<char *>(info->si_addr) - near->data, near->nbytes);
    if (near)
        die("%s touched the memory of GPU %d", is_gpu_thread ? "another GPU" : "host code",
            near->gpu);
    if (is_gpu_thread) {
        explain_shared_fault(info->si_addr);
        die("queued work touched %p, which is not allocated", info->si_addr);
    }
    sigaction(SIGSEGV, &earlier_handler, nullptr); /* The fault repeats, and goes there. */
}

/* Test frameworks put their own handler in place for each test, so once is not enough. */
void watch_for_faults()
{
    struct sigaction handler = {};
    handler.sa_sigaction = explain_fault;
    handler.sa_flags = SA_SIGINFO | SA_ONSTACK;
    struct sigaction replaced = {};
    sigaction(SIGSEGV, &handler, &replaced);
    if (replaced.sa_sigaction != explain_fault)
        earlier_handler = replaced;
}

size_t &held_nbytes(int gpu, Space space)
{
    cz_sim_counters &counters = banks[gpu].counters;
    return space == Space::device ? counters.nbytes : counters.pinned_nbytes;
}

void count_allocation(const Allocation &allocation)
{
    cz_sim_counters &counters = used_bank(allocation.gpu).counters;
    held_nbytes(allocation.gpu, allocation.space) += allocation.nbytes;
    counters.peak_nbytes = std::max(counters.peak_nbytes, counters.nbytes);
    counters.peak_pinned_nbytes = std::max(counters.peak_pinned_nbytes, counters.pinned_nbytes);
    counters.n_allocations++;
}

__attribute__((destructor)) void write_reports()
{
    const char *folder = getenv("CZ_SIM_REPORT");
    for (size_t gpu = 0; gpu < MAX_GPUS; gpu++) {
        if (folder == nullptr || *folder == '\0' || !banks[gpu].is_used)
            continue;
        const std::string path = std::string(folder) + "/gpu" + std::to_string(gpu) + ".json";
        FILE *file = fopen(path.c_str(), "w");
        if (file == nullptr)
            die("cannot write %s: %s", path.c_str(), strerror(errno));
        const cz_sim_counters counters = cz_sim_read_counters(gpu);
        fprintf(file,
                "{\"peak_nbytes\": %zu, \"peak_pinned_nbytes\": %zu, \"n_allocations\": %zu, "
                "\"n_device_waits\": %zu, \"n_launches\": %zu, \"n_host_waits\": %zu, "
                "\"n_heuristics\": %zu, \"uploaded_nbytes\": %zu, \"downloaded_nbytes\": %zu, "
                "\"n_nccl_calls\": %zu, \"nccl_sent_nbytes\": %zu}\n",
                counters.peak_nbytes, counters.peak_pinned_nbytes, counters.n_allocations,
                counters.n_device_waits, counters.n_launches, counters.n_host_waits,
                counters.n_heuristics, counters.uploaded_nbytes, counters.downloaded_nbytes,
                counters.n_nccl_calls, counters.nccl_sent_nbytes);
        if (fclose(file) != 0)
            die("cannot write %s: %s", path.c_str(), strerror(errno));
    }
}

} // namespace

size_t page_nbytes()
{
    static const auto nbytes = static_cast<size_t>(sysconf(_SC_PAGESIZE));
    return nbytes;
}

size_t round_up(size_t nbytes, size_t multiple)
{
    return (nbytes + multiple - 1) / multiple * multiple;
}

bool is_intact(const char *start, const char *end)
{
    return start == end || (*start == static_cast<char>(FENCE_BYTE) &&
                            memcmp(start, start + 1, static_cast<size_t>(end - start - 1)) == 0);
}

bool Allocation::holds(const void *start, size_t range_nbytes) const
{
    const size_t offset = reinterpret_cast<uintptr_t>(start) - reinterpret_cast<uintptr_t>(data);
    return offset <= nbytes && range_nbytes <= nbytes - offset;
}

void *allocate(int gpu, Space space, size_t nbytes)
{
    const std::lock_guard held(mutex);
    const size_t limit = space == Space::device ? capacity_nbytes() : SIZE_MAX / 2;
    if (nbytes > limit - std::min(limit, held_nbytes(gpu, space)))
        return nullptr;
    const size_t mapped_nbytes = round_up(nbytes, page_nbytes()) + 2 * page_nbytes();
    void *mapping = mmap(nullptr, mapped_nbytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED)
        return nullptr;
    char *end = static_cast<char *>(mapping) + mapped_nbytes;
    const Allocation allocation = {end - page_nbytes() - round_up(nbytes, ALIGNMENT), nbytes, space,
                                   gpu};
    const Pages pages(allocation);
    if (mprotect(pages.start, pages.nbytes, READ_WRITE) != 0) {
        munmap(mapping, mapped_nbytes);
        return nullptr;
    }
    madvise(pages.start, pages.nbytes, MADV_HUGEPAGE); /* Page faults are most of the cost. */
    for (char *page : {pages.start, pages.end - page_nbytes()})
        memset(page, FENCE_BYTE, page_nbytes());
    memset(allocation.data, NAN_BYTE, nbytes);
    ASAN_POISON_MEMORY_REGION(pages.start, static_cast<size_t>(allocation.data - pages.start));
    ASAN_POISON_MEMORY_REGION(allocation.data + nbytes, round_up(nbytes, ALIGNMENT) - nbytes);

    allocations().emplace(end, allocation);
    count_allocation(allocation);
    if (space == Space::device)
        protect(allocation);
    watch_for_faults();
    return allocation.data;
}

bool register_pinned(int gpu, void *data, size_t nbytes)
{
    const std::lock_guard held(mutex);
    const Allocation allocation = {static_cast<char *>(data), nbytes, Space::pinned, gpu, true};
    const auto next = allocations().upper_bound(allocation.data);
    if (next != allocations().end() && mapping_start(next->second) < allocation.data + nbytes)
        return false;
    memset(data, NAN_BYTE, nbytes);
    allocations().emplace(allocation.data + nbytes, allocation);
    count_allocation(allocation);
    return true;
}

void release(const Allocation &allocation)
{
    const std::lock_guard held(mutex);
    held_nbytes(allocation.gpu, allocation.space) -= allocation.nbytes;
    if (allocation.is_registered) {
        allocations().erase(allocation.data + allocation.nbytes);
        return;
    }
    const Pages pages(allocation);
    allocations().erase(pages.end + page_nbytes());
    ASAN_UNPOISON_MEMORY_REGION(pages.start, pages.nbytes);
    munmap(pages.start - page_nbytes(), pages.nbytes + 2 * page_nbytes());
}

std::optional<Allocation> find_allocation(const void *address)
{
    const std::lock_guard held(mutex);
    const auto found = allocations().upper_bound(static_cast<const char *>(address));
    if (found == allocations().end() || address < mapping_start(found->second))
        return std::nullopt;
    return found->second;
}

void require_reachable(int gpu, const void *start, size_t nbytes, const char *what)
{
    const std::optional<Allocation> allocation = find_allocation(start);
    if (!allocation)
        die("%s is at %p, in neither device nor pinned memory", what, start);
    if (allocation->space == Space::device && allocation->gpu != gpu)
        die("%s is in the memory of GPU %d, and used on GPU %d", what, allocation->gpu, gpu);
    if (nbytes > 0 && !allocation->holds(start, nbytes))
        die("%s is out of bounds: %zu bytes from byte %td of an allocation of %zu", what, nbytes,
            static_cast<const char *>(start) - allocation->data, allocation->nbytes);
}

void check_fences(int gpu)
{
    if (SANITIZER_WATCHES_FENCES)
        return;
    const std::lock_guard held(mutex);
    for (const auto &[end, allocation] : allocations()) {
        if (allocation.gpu != gpu || allocation.is_registered)
            continue;
        const Pages pages(allocation);
        if (!is_intact(pages.start, allocation.data) ||
            !is_intact(allocation.data + allocation.nbytes, pages.end))
            die("a write out of bounds, next to an allocation of %zu bytes", allocation.nbytes);
    }
}

bool holds_memory(int gpu)
{
    const std::lock_guard held(mutex);
    return held_nbytes(gpu, Space::device) + held_nbytes(gpu, Space::pinned) > 0;
}

void count_one(int gpu, size_t cz_sim_counters::*counter)
{
    count_many(gpu, counter, 1);
}

void count_many(int gpu, size_t cz_sim_counters::*counter, size_t amount)
{
    const std::lock_guard held(mutex);
    banks[gpu].counters.*counter += amount;
}

MemoryAccess::MemoryAccess(int index) : gpu(index)
{
    set_open(gpu, true);
}

MemoryAccess::~MemoryAccess()
{
    set_open(gpu, false);
}

} // namespace sim

cz_sim_counters cz_sim_read_counters(size_t gpu)
{
    const std::lock_guard held(sim::mutex);
    return gpu < sim::MAX_GPUS ? sim::banks[gpu].counters : cz_sim_counters{};
}

void cz_sim_reset_counters(size_t gpu)
{
    const std::lock_guard held(sim::mutex);
    if (gpu >= sim::MAX_GPUS)
        return;
    cz_sim_counters &counters = sim::banks[gpu].counters;
    counters.peak_nbytes = counters.nbytes;
    counters.peak_pinned_nbytes = counters.pinned_nbytes;
    counters.n_allocations = 0;
    counters.n_device_waits = 0;
    counters.n_launches = 0;
    counters.n_host_waits = 0;
    counters.n_heuristics = 0;
    counters.uploaded_nbytes = 0;
    counters.downloaded_nbytes = 0;
    counters.n_nccl_calls = 0;
    counters.nccl_sent_nbytes = 0;
}
