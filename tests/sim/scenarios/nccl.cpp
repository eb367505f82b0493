#include <nccl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <functional>
#include <future>
#include <numeric>

#include "tests/sim/scenarios/scenarios.h"

namespace {

constexpr size_t N_RANKS = 3;

struct Rank {
    size_t index;
    ncclComm_t comm;
    cudaStream_t stream;
};

using RankBody = std::function<void(Rank &)>;

void run_rank(ncclUniqueId id, size_t index, size_t n_gpus, const RankBody &body)
{
    ok(cudaSetDevice(static_cast<int>(index % n_gpus)));
    Rank rank = {index, nullptr, new_stream()};
    ok(ncclCommInitRank(&rank.comm, N_RANKS, id, static_cast<int>(index)));
    body(rank);
    ok(ncclCommDestroy(rank.comm));
}

void run_threads(const RankBody &body, size_t n_gpus = N_RANKS)
{
    ncclUniqueId id;
    ok(ncclGetUniqueId(&id));
    std::future<void> ranks[N_RANKS];
    for (size_t i = 0; i < N_RANKS; i++)
        ranks[i] = std::async(std::launch::async, run_rank, id, i, n_gpus, body);
}

void run_processes(const RankBody &body)
{
    ncclUniqueId id;
    ok(ncclGetUniqueId(&id));
    for (size_t i = 1; i < N_RANKS; i++) {
        if (fork() == 0) {
            run_rank(id, i, N_RANKS, body);
            _Exit(EXIT_SUCCESS);
        }
    }
    run_rank(id, 0, N_RANKS, body);
    for (int status = 0; wait(&status) > 0;)
        ok(status);
}

std::vector<float> counting(size_t numel, size_t first)
{
    std::vector<float> values(numel);
    std::iota(values.begin(), values.end(), static_cast<float>(first));
    return values;
}

/* In place. */
void sum_and_gather(Rank &rank, size_t count, size_t place)
{
    float *whole = upload(counting(N_RANKS * count, rank.index), rank.stream);
    float *shard = whole + place * count;
    ok(ncclGroupStart());
    ok(ncclReduceScatter(whole, shard, count, ncclFloat32, ncclSum, rank.comm, rank.stream));
    ok(ncclGroupEnd());
    ok(ncclAllGather(shard, whole, count, ncclFloat32, rank.comm, rank.stream));
    const std::vector<float> sums = download(whole, N_RANKS * count, rank.stream);
    for (size_t i = 0; i < sums.size(); i++)
        expect(sums[i] == static_cast<float>(i + (i + 1) + (i + 2)));
}

constexpr size_t LONG_COUNT = 70001; /* It travels in several pieces. */

void unequal_counts(bool is_sound)
{
    run_processes([=](Rank &rank) {
        sum_and_gather(rank, is_sound ? LONG_COUNT : LONG_COUNT + rank.index, rank.index);
    });
}

void misplaced_shard(bool is_sound)
{
    run_threads([=](Rank &rank) { sum_and_gather(rank, LONG_COUNT, is_sound ? rank.index : 0); });
}

void shared_gpu(bool is_sound)
{
    run_threads([](Rank &) {}, is_sound ? N_RANKS : N_RANKS - 1);
}

float *queue_gathering(Rank &rank)
{
    float *whole = device_floats(N_RANKS);
    const float *shard = upload(counting(1, rank.index), rank.stream);
    ok(ncclAllGather(shard, whole, 1, ncclFloat32, rank.comm, rank.stream));
    return whole;
}

/* The other ranks block on the host until rank 0 has its result, which is fine once they have
 * queued their part. */
void blocked_host(bool is_sound)
{
    if (!is_sound)
        setenv("CZ_SIM_TIMEOUT", "1", 1);
    std::promise<void> finished;
    const std::shared_future<void> has_finished = finished.get_future();
    run_threads([&](Rank &rank) {
        if (rank.index == 0) {
            expect(download(queue_gathering(rank), N_RANKS, rank.stream) == counting(N_RANKS, 0));
            finished.set_value();
        } else if (is_sound) {
            queue_gathering(rank);
        }
        has_finished.wait();
    });
}

/* Without an abort, a failed collective never ends. */
void failing_collective(bool is_sound)
{
    if (!is_sound)
        setenv("CZ_SIM_TIMEOUT", "1", 1);
    setenv("CZ_SIM_FAIL_NCCL", "1:2", 1);
    run_threads([=](Rank &rank) {
        expect(download(queue_gathering(rank), N_RANKS, rank.stream) == counting(N_RANKS, 0));
        queue_gathering(rank);
        ncclResult_t error = ncclSuccess;
        while (error == ncclSuccess) {
            expect(cudaStreamQuery(rank.stream) == cudaErrorNotReady);
            ok(ncclCommGetAsyncError(rank.comm, &error));
        }
        expect(error == (rank.index == 1 ? ncclSystemError : ncclRemoteError));
        if (is_sound)
            ok(ncclCommAbort(std::exchange(rank.comm, nullptr)));
        ok(cudaStreamSynchronize(rank.stream));
    });
}

} // namespace

std::vector<Scenario> nccl_scenarios()
{
    return {
        {"unequal counts", unequal_counts, "differ in a collective"},
        {"a misplaced shard", misplaced_shard, "in place"},
        {"two ranks on one GPU", shared_gpu, "same GPU"},
        {"a collective that a rank never queues", blocked_host, "waits in vain"},
        {"a failed collective that is not aborted", failing_collective, "waits in vain"},
    };
}
