/* NCCL's all-gather and reduce-scatter. A collective starts once every rank's stream has got to it,
 * and a rank whose host is busy elsewhere gets there because the others wait. */
#include "tests/sim/elements.h" /* Before NVIDIA makes `half` a type. */

#include <nccl.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <string_view>
#include <thread>
#include <unistd.h>

#include "tests/sim/gpu.h"
#include "tests/sim/memory.h"
#include "tests/sim/room.h"

using namespace sim;

namespace {

thread_local const char *last_complaint = "";

ncclResult_t refuse_with(ncclResult_t result, const char *rule)
{
    complain("NCCL: %s", rule);
    last_complaint = rule;
    return result;
}

std::optional<cudaDataType> float_type(int type)
{
    if (type == ncclFloat32)
        return CUDA_R_32F;
    if (type == ncclFloat16 || type == ncclBfloat16)
        return type == ncclFloat16 ? CUDA_R_16F : CUDA_R_16BF;
    return std::nullopt;
}

/* 0 for a type that is not simulated. */
size_t element_nbytes(int type)
{
    if (const auto as_float = float_type(type))
        return nbytes_of(*as_float);
    return type == ncclInt8 || type == ncclUint8 ? 1 : 0;
}

struct Collective {
    Call call;
    const char *src;
    char *dst;
};

/* A rank's end of a communicator. Queued commands share it. */
struct Link {
    Room *room;
    Gpu *gpu;
    size_t rank;
    size_t n_ranks;
    std::atomic<ncclResult_t> error = ncclSuccess;
    size_t n_queued = 0;
    std::deque<Mark> not_called_for; /* The ends of the last collectives to be queued. */
    Mark last;
    Deadline deadline;

    Link(Room *entered, Gpu *own_gpu, int own_rank, int count)
        : room(entered), gpu(own_gpu), rank(static_cast<size_t>(own_rank)),
          n_ranks(static_cast<size_t>(count))
    {
    }

    ~Link()
    {
        leave_room(room);
    }

    Seat &seat() const
    {
        return room->seats[rank];
    }

    /* Whether every rank's counter has reached `count`. One that has left short of it never will.
     */
    bool all_reached(std::atomic<size_t> Seat::*counter, size_t count)
    {
        bool all = true;
        for (size_t i = 0; i < n_ranks; i++) {
            const bool has_left = room->seats[i].has_left;
            if (room->seats[i].*counter >= count)
                continue;
            all = false;
            if (has_left && error == ncclSuccess)
                error = ncclRemoteError;
        }
        return all;
    }

    /* Always false, unless the time is up. */
    bool keep_waiting() const
    {
        if (deadline.has_passed())
            die("rank %zu waits in vain in its collective %zu: %s", rank, seat().n_begun.load(),
                error == ncclSuccess ? "another rank never gets there"
                                     : "after an error, only ncclCommAbort ends it");
        return false;
    }

    bool may_begin(size_t number, bool fails)
    {
        if (seat().has_left)
            return true;
        if (fails && error == ncclSuccess) {
            deadline = Deadline();
            error = ncclSystemError;
        }
        if (error == ncclSuccess && seat().n_begun < number) {
            deadline = Deadline();
            seat().n_begun = number;
            room->news.ring();
        }
        return (error == ncclSuccess && all_reached(&Seat::n_begun, number)) || keep_waiting();
    }

    /* Wants each queued collective that another rank has got to. */
    void answer_calls()
    {
        for (size_t i = 0; i < n_ranks; i++) {
            while (!not_called_for.empty() &&
                   n_queued - not_called_for.size() < room->seats[i].n_begun) {
                want(not_called_for.front());
                not_called_for.pop_front();
            }
        }
    }

    void listen()
    {
        for (;;) {
            const uint32_t n_heard = room->news.n_rings;
            Lock held = lock();
            if (seat().has_left)
                return;
            answer_calls();
            gpu->wake.notify_one();
            held.unlock();
            room->news.sleep(n_heard);
        }
    }

    /* The one that was handed round last. */
    const Tray &tray_of(size_t other) const
    {
        return room->seats[other].trays[(seat().n_rounds - 1) % 2];
    }

    Tray &next_tray() const
    {
        return seat().trays[seat().n_rounds % 2];
    }

    /* Shows this rank's tray to the others, and waits for theirs. False if a rank left. */
    bool hand_round(const Call &call)
    {
        next_tray().call = call;
        const size_t round = ++seat().n_rounds;
        room->rounds.ring();
        deadline = Deadline();
        for (;;) {
            const uint32_t n_heard = room->rounds.n_rings;
            if (all_reached(&Seat::n_rounds, round))
                break;
            if (error != ncclSuccess || seat().has_left || keep_waiting())
                return false;
            room->rounds.sleep(n_heard);
        }
        for (size_t i = 0; i < n_ranks; i++) {
            const Call &other = tray_of(i).call;
            if (other.is_reduction != call.is_reduction || other.type != call.type ||
                other.count != call.count)
                die("NCCL: ranks %zu and %zu differ in a collective's kind, type or count (%zu and "
                    "%zu)",
                    rank, i, call.count, other.count);
        }
        return true;
    }

    void all_gather(const Collective &collective)
    {
        const size_t shard_nbytes = collective.call.count * element_nbytes(collective.call.type);
        for (size_t begin = 0; begin < shard_nbytes; begin += Tray::NBYTES) {
            const size_t nbytes = std::min(Tray::NBYTES, shard_nbytes - begin);
            memcpy(next_tray().bytes, collective.src + begin, nbytes);
            if (!hand_round(collective.call))
                return;
            for (size_t i = 0; i < n_ranks; i++)
                memcpy(collective.dst + i * shard_nbytes + begin, tray_of(i).bytes, nbytes);
        }
    }

    /* As in a ring, the sum starts at the next rank and is rounded at each. */
    void sum_trays(char *dst, size_t numel, cudaDataType type) const
    {
        const auto count = static_cast<ptrdiff_t>(numel);
        const size_t nbytes = numel * nbytes_of(type);
        memcpy(dst, tray_of((rank + 1) % n_ranks).bytes + rank * nbytes, nbytes);
        for (size_t step = 2; step <= n_ranks; step++) {
            const char *terms = tray_of((rank + step) % n_ranks).bytes + rank * nbytes;
            for (ptrdiff_t i = 0; i < count; i++)
                store(dst, i, type, load(dst, i, type) + load(terms, i, type));
        }
    }

    void reduce_scatter(const Collective &collective)
    {
        const cudaDataType type = float_type(collective.call.type).value_or(CUDA_R_32F);
        const size_t count = collective.call.count;
        const size_t size = nbytes_of(type);
        const size_t piece_numel = Tray::NBYTES / size / n_ranks;
        for (size_t begin = 0; begin < count; begin += piece_numel) {
            const size_t numel = std::min(piece_numel, count - begin);
            for (size_t i = 0; i < n_ranks; i++)
                memcpy(next_tray().bytes + i * numel * size,
                       collective.src + (i * count + begin) * size, numel * size);
            if (!hand_round(collective.call))
                return;
            sum_trays(collective.dst + begin * size, numel, type);
        }
    }

    void run(const Collective &collective)
    {
        if (seat().has_left)
            return;
        if (collective.call.is_reduction)
            reduce_scatter(collective);
        else
            all_gather(collective);
    }
};

void check_buffers(const Link &link, const Collective &collective)
{
    const size_t nbytes = collective.call.count * element_nbytes(collective.call.type);
    const char *whole = collective.call.is_reduction ? collective.src : collective.dst;
    const char *shard = collective.call.is_reduction ? collective.dst : collective.src;
    require_reachable(link.gpu->index, whole, link.n_ranks * nbytes, "NCCL's larger buffer");
    require_reachable(link.gpu->index, shard, nbytes, "NCCL's smaller buffer");
    const bool overlap = shard < whole + link.n_ranks * nbytes && whole < shard + nbytes;
    if (overlap && shard != whole + link.rank * nbytes)
        die("NCCL: in place, the smaller buffer must be this rank's part of the larger");
}

ncclResult_t queue(const std::shared_ptr<Link> &link, const Collective &collective,
                   cudaStream_t handle)
{
    if (element_nbytes(collective.call.type) == 0)
        return refuse_with(ncclInvalidArgument, "this type is not simulated");
    const Lock held = lock();
    Stream &stream = find_stream(handle);
    Gpu &gpu = *link->gpu;
    if (stream.gpu != &gpu)
        return refuse_with(ncclUnhandledCudaError, "the stream is another GPU's");
    if (gpu.error != cudaSuccess)
        return ncclUnhandledCudaError;
    if (collective.call.count == 0)
        return ncclSuccess;
    check_buffers(*link, collective);
    count_many(gpu.index, &cz_sim_counters::nccl_sent_nbytes,
               (link->n_ranks - 1) * collective.call.count * element_nbytes(collective.call.type));

    const size_t number = ++link->n_queued;
    const bool fails = ++gpu.n_collectives == failing_call("CZ_SIM_FAIL_NCCL", gpu.index);
    enqueue_launch(stream, {[=] { link->run(collective); },
                            {link->last},
                            [=] { return link->may_begin(number, fails); }});
    const auto may_end = [=] {
        return link->error == ncclSuccess || link->seat().has_left || link->keep_waiting();
    };
    link->last = enqueue(stream, {nullptr, {}, may_end});
    link->not_called_for.push_back(link->last);
    link->answer_calls();
    return ncclSuccess;
}

/* All ranks are on one host, unless NCCL_HOSTID says otherwise. */
size_t host_hash()
{
    const char *name = getenv("NCCL_HOSTID");
    return name != nullptr ? std::hash<std::string_view>()(name) : 0;
}

ncclResult_t take_seat(Link &link)
{
    Room &room = *link.room;
    if (link.seat().is_taken.exchange(true))
        return refuse_with(ncclInvalidUsage, "two ranks have the same number");
    link.seat().gpu = link.gpu->index;
    link.seat().host = host_hash();
    link.seat().n_ranks = static_cast<int>(link.n_ranks);
    room.n_seated++;
    room.news.ring();
    for (uint32_t n_heard = room.news.n_rings; room.n_seated < link.seat().n_ranks;
         n_heard = room.news.n_rings) {
        if (link.deadline.has_passed())
            die("rank %zu waits in vain for the others to call ncclCommInitRank", link.rank);
        room.news.sleep(n_heard);
    }
    for (size_t i = 0; i < link.n_ranks; i++) {
        if (room.seats[i].n_ranks != link.seat().n_ranks)
            return refuse_with(ncclInvalidUsage, "the ranks differ in how many they are");
        for (size_t j = 0; j < i; j++) {
            if (room.seats[i].gpu == room.seats[j].gpu && room.seats[i].host == room.seats[j].host)
                return refuse_with(ncclInvalidUsage, "two ranks are on the same GPU");
        }
    }
    return ncclSuccess;
}

thread_local int group_depth;
thread_local std::vector<std::function<ncclResult_t()>> *grouped_calls;

ncclResult_t queue_or_group(const std::shared_ptr<Link> &link, const Collective &collective,
                            cudaStream_t stream)
{
    if (group_depth == 0 || grouped_calls->empty())
        count_one(link->gpu->index, &cz_sim_counters::n_nccl_calls);
    if (group_depth == 0)
        return queue(link, collective, stream);
    grouped_calls->emplace_back([=] { return queue(link, collective, stream); });
    return ncclSuccess;
}

} // namespace

struct ncclComm {
    std::shared_ptr<Link> link;
    std::thread listener;
};

ncclResult_t ncclGetUniqueId(ncclUniqueId *uniqueId)
{
    Invitation invitation = {};
    if (!make_room(&invitation))
        return refuse_with(ncclSystemError, "there is no shared memory");
    *uniqueId = {};
    memcpy(uniqueId->internal, &invitation, sizeof invitation);
    return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank)
{
    if (rank < 0 || rank >= nranks || nranks > MAX_GPUS)
        return refuse_with(ncclInvalidArgument, "the rank or the number of ranks is out of range");
    Invitation invitation = {};
    memcpy(&invitation, commId.internal, sizeof invitation);
    Room *room = enter_room(invitation);
    if (room == nullptr)
        return refuse_with(ncclInvalidArgument, "the id is not from ncclGetUniqueId");
    Lock held = lock();
    const auto link = std::make_shared<Link>(room, &current_gpu(), rank, nranks);
    held.unlock();
    const ncclResult_t result = take_seat(*link);
    release_invitation(*room, invitation);
    if (result == ncclSuccess)
        *comm = new ncclComm{link, std::thread(&Link::listen, link.get())};
    return result;
}

/* This rank's queued collectives end with nothing done. */
ncclResult_t ncclCommAbort(ncclComm_t comm)
{
    if (comm == nullptr)
        return ncclSuccess;
    while (getenv("CZ_SIM_ABORT_HANGS") != nullptr)
        pause();
    Lock held = lock();
    comm->link->seat().has_left = true;
    comm->link->gpu->wake.notify_one();
    held.unlock();
    comm->link->room->news.ring();
    comm->link->room->rounds.ring();
    comm->listener.join();
    delete comm;
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm)
{
    if (comm != nullptr) {
        Lock held = lock();
        finish(held, comm->link->last);
    }
    return ncclCommAbort(comm);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError)
{
    *asyncError = comm->link->error;
    return ncclSuccess;
}

ncclResult_t ncclAllGather(const void *sendbuff, void *recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream)
{
    if (comm == nullptr)
        return refuse_with(ncclInvalidArgument, "the communicator is null");
    const Collective collective = {{false, datatype, sendcount},
                                   static_cast<const char *>(sendbuff),
                                   static_cast<char *>(recvbuff)};
    return queue_or_group(comm->link, collective, stream);
}

ncclResult_t ncclReduceScatter(const void *sendbuff, void *recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream)
{
    if (comm == nullptr)
        return refuse_with(ncclInvalidArgument, "the communicator is null");
    if (op != ncclSum || !float_type(datatype))
        return refuse_with(ncclInvalidArgument, "only sums of fp32, fp16 and bf16 are simulated");
    const Collective collective = {{true, datatype, recvcount},
                                   static_cast<const char *>(sendbuff),
                                   static_cast<char *>(recvbuff)};
    return queue_or_group(comm->link, collective, stream);
}

ncclResult_t ncclGroupStart()
{
    if (group_depth++ == 0)
        grouped_calls = new std::vector<std::function<ncclResult_t()>>;
    return ncclSuccess;
}

/* Only now do the group's calls reach their streams. */
ncclResult_t ncclGroupEnd()
{
    if (group_depth == 0)
        return refuse_with(ncclInvalidUsage, "no group was started");
    if (--group_depth > 0)
        return ncclSuccess;
    ncclResult_t result = ncclSuccess;
    for (const auto &call : *grouped_calls)
        result = result == ncclSuccess ? call() : result;
    delete std::exchange(grouped_calls, nullptr);
    return result;
}

const char *ncclGetErrorString(ncclResult_t result)
{
    switch (result) {
    case ncclSuccess:
        return "no error";
    case ncclUnhandledCudaError:
        return "unhandled cuda error";
    case ncclSystemError:
        return "unhandled system error";
    case ncclInvalidArgument:
        return "invalid argument";
    case ncclInvalidUsage:
        return "invalid usage";
    case ncclRemoteError:
        return "remote process exited or there was a network error";
    default:
        return "internal error";
    }
}

const char *ncclGetLastError(ncclComm_t /*comm*/)
{
    return last_complaint;
}
