#include "tests/sim/gpu.h"

#include <algorithm>
#include <thread>

#include "tests/sim/memory.h"
#include "tests/sim/shared_memory.h"

namespace sim {
namespace {

using namespace std::chrono_literals;

/* GPUs are never destroyed: their threads last as long as the process. */
Gpu *gpus[MAX_GPUS];
std::mutex mutex;
thread_local int current_index;
size_t n_streams;

void start_afresh(Gpu &gpu)
{
    Random seeds(seed() * MAX_GPUS + static_cast<uint64_t>(gpu.index));
    gpu.host_choices = Random(seeds.bits());
    gpu.order_choices = Random(seeds.bits());
    gpu.error = cudaSuccess;
    gpu.n_kernels = 0;
    gpu.n_collectives = 0;
}

void forget_destroyed_streams(Gpu &gpu)
{
    const auto is_gone = [](const auto &stream) {
        return stream->is_destroyed && stream->commands.empty();
    };
    gpu.streams.erase(std::remove_if(gpu.streams.begin(), gpu.streams.end(), is_gone),
                      gpu.streams.end());
}

bool can_advance(const Stream &stream, bool is_eager)
{
    if (stream.commands.empty())
        return false;
    if (stream.gpu->error != cudaSuccess)
        return true;
    const Command &command = stream.commands.front();
    if (stream.n_done >= stream.n_wanted && (!is_eager || command.may_start))
        return false;
    return std::all_of(command.after.begin(), command.after.end(),
                       std::mem_fn(&Mark::is_reached)) &&
           (!command.may_start || command.may_start());
}

Stream *next_stream(const Gpu &gpu, bool is_eager)
{
    for (const auto &stream : gpu.streams) {
        if (can_advance(*stream, is_eager))
            return stream.get();
    }
    return nullptr;
}

void advance(Lock &held, Stream &stream)
{
    const std::function<void()> run = std::move(stream.commands.front().run);
    if (run && stream.gpu->error == cudaSuccess) {
        held.unlock();
        run();
        held.lock();
    }
    stream.commands.pop_front();
    stream.n_done++;
}

/* One stream runs as far ahead of the others as it can, since that is what shows a missing wait.
 * Now and then work that nobody wants yet goes first, as it may on a real GPU. */
void run_wanted_work(Lock &held, Gpu &gpu)
{
    const MemoryAccess access(gpu.index);
    const bool is_eager = gpu.order_choices.one_in(4);
    gpu.order_choices.shuffle(gpu.streams);
    while (Stream *stream = next_stream(gpu, is_eager)) {
        advance(held, *stream);
        if (gpu.order_choices.one_in(32))
            gpu.order_choices.shuffle(gpu.streams);
    }
    forget_destroyed_streams(gpu);
}

[[noreturn]] void serve(Gpu *gpu)
{
    Lock held = lock();
    for (;;) {
        /* The time limit lets a command that cannot start look at its deadline. */
        while (next_stream(*gpu, false) == nullptr)
            gpu->wake.wait_for(held, 500ms);
        gpu->is_busy = true;
        run_wanted_work(held, *gpu);
        gpu->is_busy = false;
        gpu->rested.notify_all();
        for (Gpu *other : gpus) {
            if (other != nullptr && !other->is_busy && next_stream(*other, false) != nullptr)
                other->wake.notify_one(); /* It waited for an event of this one. */
        }
    }
}

void extend_history(Stream &stream, const Command &command)
{
    Gpu &gpu = *stream.gpu;
    for (const Mark &mark : command.after)
        stream.history.merge(mark.history);
    if (command.run)
        stream.history.append(stream.number);
    if (&stream == gpu.null_stream.get()) {
        stream.history.merge(gpu.blocking_work);
    } else if (stream.is_blocking) {
        stream.history.merge(gpu.null_stream->history);
        gpu.blocking_work.merge(stream.history);
    }
    gpu.recent_work.merge(stream.history);
}

void count_wait_for(const Gpu &gpu, const History &work)
{
    static auto *awaited = new History;
    if (awaited->merge(work))
        count_one(gpu.index, &cz_sim_counters::n_host_waits);
}

} // namespace

Lock lock()
{
    return Lock(mutex);
}

bool Mark::is_reached() const
{
    return !stream || stream->n_done >= count;
}

Mark Stream::end()
{
    return {shared_from_this(), n_done + commands.size(), history};
}

size_t Gpu::shared_limit(const void *kernel) const
{
    const auto found = allowed_shared_nbytes.find(kernel);
    if (found == allowed_shared_nbytes.end())
        return DEFAULT_SHARED_NBYTES;
    return std::min(found->second, max_shared_nbytes()); /* Tests may change the capability. */
}

Gpu &gpu_at(int index)
{
    if (gpus[index] == nullptr) {
        Gpu *gpu = gpus[index] = new Gpu;
        gpu->index = index;
        gpu->null_stream = add_stream(*gpu, true).shared_from_this();
        start_afresh(*gpu);
        std::thread(serve, gpu).detach();
    }
    return *gpus[index];
}

Gpu &current_gpu()
{
    return gpu_at(current_index);
}

void choose_gpu(int index)
{
    current_index = index;
    Gpu &gpu = gpu_at(index);
    const auto is_in_use = [&](const auto &stream) {
        return stream != gpu.null_stream && !stream->is_destroyed;
    };
    if (std::none_of(gpu.streams.begin(), gpu.streams.end(), is_in_use) && !holds_memory(index))
        start_afresh(gpu);
}

Stream &add_stream(Gpu &gpu, bool is_blocking)
{
    const auto stream = std::make_shared<Stream>();
    stream->gpu = &gpu;
    stream->number = n_streams++;
    stream->is_blocking = is_blocking;
    gpu.streams.push_back(stream);
    return *stream;
}

Stream &find_stream(cudaStream_t handle)
{
    if (handle == nullptr)
        return *current_gpu().null_stream;
    for (const Gpu *gpu : gpus) {
        if (gpu == nullptr)
            continue;
        for (const auto &stream : gpu->streams) {
            if (static_cast<void *>(stream.get()) == handle && !stream->is_destroyed)
                return *stream;
        }
    }
    die("%p is no stream, or one that was destroyed", static_cast<void *>(handle));
}

Mark enqueue(Stream &stream, Command command)
{
    extend_history(stream, command);
    const Stream *null_stream = stream.gpu->null_stream.get();
    for (const auto &other : stream.gpu->streams) {
        const bool one_is_null = (&stream == null_stream) != (other.get() == null_stream);
        if (one_is_null && stream.is_blocking && other->is_blocking && !other->commands.empty())
            command.after.push_back(other->end());
    }
    stream.commands.push_back(std::move(command));
    return stream.end();
}

Mark enqueue_launch(Stream &stream, Command command)
{
    count_one(stream.gpu->index, &cz_sim_counters::n_launches);
    return enqueue(stream, std::move(command));
}

void count_host_wait(const Mark &mark)
{
    if (mark.stream)
        count_wait_for(*mark.stream->gpu, mark.history);
}

void want(const Mark &mark)
{
    std::vector<Mark> marks = {mark};
    while (!marks.empty()) {
        const Mark next = std::move(marks.back());
        marks.pop_back();
        if (next.is_reached())
            continue;
        Stream &stream = *next.stream;
        for (size_t i = std::max(stream.n_wanted, stream.n_done); i < next.count; i++) {
            const std::vector<Mark> &after = stream.commands[i - stream.n_done].after;
            marks.insert(marks.end(), after.begin(), after.end());
        }
        stream.n_wanted = std::max(stream.n_wanted, next.count);
        stream.gpu->wake.notify_one();
    }
}

cudaError_t finish(Lock &held, const Mark &mark)
{
    Gpu &gpu = mark.stream ? *mark.stream->gpu : current_gpu();
    want(mark);
    gpu.rested.wait(held, [&] { return mark.is_reached(); });
    return gpu.error;
}

cudaError_t finish_all(Lock &held, Gpu &gpu)
{
    count_one(gpu.index, &cz_sim_counters::n_device_waits);
    count_wait_for(gpu, std::exchange(gpu.recent_work, {}));
    std::vector<Mark> ends;
    for (const auto &stream : gpu.streams) {
        ends.push_back(stream->end());
        want(ends.back());
    }
    for (const Mark &end : ends)
        finish(held, end);
    return gpu.error;
}

void hurry(Lock &held, const Mark &mark)
{
    Gpu &gpu = *mark.stream->gpu;
    want(mark);
    do {
        gpu.rested.wait_for(held, 20ms);
    } while (gpu.is_busy || next_stream(gpu, false) != nullptr);
}

cudaError_t poll(Lock &held, const Mark &mark)
{
    Gpu &gpu = mark.stream ? *mark.stream->gpu : current_gpu();
    if (!mark.is_reached() && !gpu.host_choices.one_in(4))
        hurry(held, mark);
    if (gpu.error != cudaSuccess)
        return remember(gpu.error);
    return mark.is_reached() ? cudaSuccess : cudaErrorNotReady;
}

} // namespace sim
