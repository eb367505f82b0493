/* A simulated GPU: streams of queued work, and a thread that runs it only once it is wanted. */
#ifndef CZ_TESTS_SIM_GPU_H
#define CZ_TESTS_SIM_GPU_H

#include <cuda_runtime_api.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "tests/sim/base.h"
#include "tests/sim/history.h"

namespace sim {

/* One lock guards all GPUs, streams and events. Everything here but lock() needs it held. */
using Lock = std::unique_lock<std::mutex>;
Lock lock();

struct Gpu;
struct Stream;

/* The first `count` commands ever queued on a stream. Without a stream it stands for nothing. */
struct Mark {
    std::shared_ptr<Stream> stream;
    size_t count = 0;
    History history;

    bool is_reached() const;
};

struct Command {
    std::function<void()> run; /* Runs without the lock. May be empty. */
    std::vector<Mark> after;
    /* Asked again and again, with the lock, once the command is wanted and next. May be empty. */
    std::function<bool()> may_start;
};

struct Stream : std::enable_shared_from_this<Stream> {
    Gpu *gpu = nullptr;
    size_t number = 0;       /* No other stream of the process has it. */
    bool is_blocking = true; /* It takes turns with the null stream. */
    bool is_destroyed = false;
    std::deque<Command> commands;
    size_t n_done = 0;
    size_t n_wanted = 0;
    History history;

    Mark end();
};

struct Gpu {
    int index = 0;
    std::shared_ptr<Stream> null_stream;
    std::vector<std::shared_ptr<Stream>> streams; /* Those that go first come first. */
    cudaError_t error = cudaSuccess;              /* Sticky. Queued work is dropped after it. */
    bool is_busy = false;
    size_t n_kernels = 0;
    size_t n_collectives = 0;
    Mark last_of_nccl;     /* Its work runs in the order of the calls, on all communicators. */
    History recent_work;   /* Of all streams, since the host last waited for them all. */
    History blocking_work; /* What the null stream's next command comes after. */
    std::map<const void *, size_t> allowed_shared_nbytes; /* Of the kernels that have asked. */
    Random host_choices;
    Random order_choices;
    std::condition_variable wake;
    std::condition_variable rested;

    /* The bytes of dynamic shared memory that a launch of the kernel may take. */
    size_t shared_limit(const void *kernel) const;
};

Gpu &gpu_at(int index);
Gpu &current_gpu(); /* The calling thread's. */

/* Makes a GPU the current one. If it has no streams and no memory, it starts afresh: with the
 * present seed, no error and no calls counted. */
void choose_gpu(int index);

Stream &add_stream(Gpu &gpu, bool is_blocking);

/* Null stands for the current GPU's null stream. Dies on a handle that is no stream. */
Stream &find_stream(cudaStream_t handle);

Mark enqueue(Stream &stream, Command command);

/* The same for a command that takes a kernel on a real GPU, which is counted. */
Mark enqueue_launch(Stream &stream, Command command);

/* Counts a host wait, unless the host has asked about all the work before the mark already. */
void count_host_wait(const Mark &mark);

/* Lets the work up to the mark run, with all that it waits for. */
void want(const Mark &mark);

/* The host waits. These return the GPU's error. */
cudaError_t finish(Lock &held, const Mark &mark);
cudaError_t finish_all(Lock &held, Gpu &gpu);

/* Lets a stream get as far towards the mark as it can without waiting for other ranks. */
void hurry(Lock &held, const Mark &mark);

/* Hurries, though not every time. cudaErrorNotReady if the mark is not reached. */
cudaError_t poll(Lock &held, const Mark &mark);

/* Keeps an error for cudaGetLastError(), and returns it. */
cudaError_t remember(cudaError_t code);

/* Complains that `call` broke `rule`, and remembers the code. */
cudaError_t refuse(cudaError_t code, const char *call, const char *rule);

} // namespace sim

#endif
