/* NCCL's all-gather, reduce-scatter, send and receive. An operation starts once the streams of all
 * its ranks have got to it, and a rank whose host is busy elsewhere gets there because the others
 * wait. Sends match receives in their order between two ranks, and nothing is buffered. */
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

constexpr size_t LARGE_CALL_BUFFER_NBYTES = size_t{1} << 20;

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

/* A send or a receive. */
struct Transfer {
    bool is_send;
    size_t peer;
    char *data;
    size_t nbytes;
    size_t number = 0; /* Among those of its kind with that peer, from 1. */
};

/* The transfers of one group, which proceed together. */
using Transfers = std::vector<Transfer>;

/* What takes one kernel on a real GPU. */
struct Operation {
    std::function<void()> announce; /* This rank has got to it. */
    std::function<bool()> has_any_begun;
    std::function<bool()> have_all_begun;
    std::function<void()> run;
};

struct Queued {
    Mark end;
    std::function<bool()> is_called_for; /* Another rank has got to it. */
};

/* A rank's end of a communicator. Queued commands share it. */
struct Link {
    Room *room;
    Gpu *gpu;
    size_t rank;
    size_t n_ranks;
    std::atomic<ncclResult_t> error = ncclSuccess;
    size_t n_queued = 0;                  /* Collectives. */
    size_t n_transfers[2][MAX_GPUS] = {}; /* By `is_send` and peer. */
    bool is_waiting = false;              /* The operation that is next has announced itself. */
    std::deque<Queued> not_called_for;
    void *large_call_buffer = nullptr;
    Mark last;
    Deadline deadline;

    Link(Room *entered, Gpu *own_gpu, int own_rank, int count)
        : room(entered), gpu(own_gpu), rank(static_cast<size_t>(own_rank)),
          n_ranks(static_cast<size_t>(count))
    {
    }

    ~Link()
    {
        if (const auto buffer = find_allocation(large_call_buffer))
            release(*buffer);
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
            die("rank %zu waits in vain in NCCL, having begun %zu collectives: %s", rank,
                seat().n_begun.load(),
                error == ncclSuccess ? "another rank never gets there"
                                     : "after an error, only ncclCommAbort ends it");
        return false;
    }

    Mailbox &mailbox_of(const Transfer &transfer) const
    {
        return transfer.is_send ? seat().outboxes[transfer.peer]
                                : room->seats[transfer.peer].outboxes[rank];
    }

    bool has_peer_begun(const Transfer &transfer) const
    {
        const Mailbox &box = mailbox_of(transfer);
        return (transfer.is_send ? box.n_receives_begun : box.n_sends_begun) >= transfer.number;
    }

    void announce(const Transfer &transfer) const
    {
        Mailbox &box = mailbox_of(transfer);
        (transfer.is_send ? box.n_sends_begun : box.n_receives_begun) = transfer.number;
    }

    bool have_peers_begun(const Transfers &transfers)
    {
        bool all = true;
        for (const Transfer &transfer : transfers) {
            const bool has_left = room->seats[transfer.peer].has_left;
            if (has_peer_begun(transfer))
                continue;
            all = false;
            if (has_left && error == ncclSuccess)
                error = ncclRemoteError;
        }
        return all;
    }

    bool may_begin(const Operation &operation, bool fails)
    {
        if (seat().has_left)
            return true;
        if (fails && error == ncclSuccess) {
            deadline = Deadline();
            error = ncclSystemError;
        }
        if (error == ncclSuccess && !std::exchange(is_waiting, true)) {
            deadline = Deadline();
            operation.announce();
            room->news.ring();
        }
        return (error == ncclSuccess && operation.have_all_begun()) || keep_waiting();
    }

    /* Wants each queued operation that another rank has got to. */
    void answer_calls()
    {
        const auto answer = [](const Queued &queued) {
            if (!queued.is_called_for())
                return queued.end.is_reached();
            want(queued.end);
            return true;
        };
        not_called_for.erase(std::remove_if(not_called_for.begin(), not_called_for.end(), answer),
                             not_called_for.end());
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

    /* Moves the next piece of a transfer, if the mailbox allows, and counts it in `done`. */
    bool move_piece(const Transfer &transfer, size_t &done) const
    {
        Mailbox &box = mailbox_of(transfer);
        if (box.is_full == transfer.is_send)
            return false;
        const size_t nbytes = std::min(Mailbox::NBYTES, transfer.nbytes - done);
        if (transfer.is_send) {
            box.message_nbytes = transfer.nbytes;
            memcpy(box.bytes, transfer.data + done, nbytes);
        } else if (box.message_nbytes == transfer.nbytes) {
            memcpy(transfer.data + done, box.bytes, nbytes);
        } else {
            die("NCCL: rank %zu sends %zu bytes, but the matching receive of rank %zu takes %zu",
                transfer.peer, box.message_nbytes, rank, transfer.nbytes);
        }
        done += nbytes;
        box.is_full = transfer.is_send;
        return true;
    }

    void run(const Transfers &transfers)
    {
        std::vector<size_t> done(transfers.size());
        deadline = Deadline();
        while (!seat().has_left && error == ncclSuccess) {
            const uint32_t n_heard = room->rounds.n_rings;
            bool is_busy[2][MAX_GPUS] = {}; /* An earlier transfer has the mailbox. */
            bool has_moved = false;
            bool is_done = true;
            for (size_t i = 0; i < transfers.size(); i++) {
                const Transfer &transfer = transfers[i];
                if (done[i] == transfer.nbytes ||
                    std::exchange(is_busy[transfer.is_send][transfer.peer], true))
                    continue;
                const bool has_left = room->seats[transfer.peer].has_left;
                is_done = false;
                if (move_piece(transfer, done[i]))
                    has_moved = true;
                else if (has_left)
                    error = ncclRemoteError;
            }
            if (is_done)
                return;
            if (has_moved)
                room->rounds.ring();
            else if (error == ncclSuccess && !keep_waiting())
                room->rounds.sleep(n_heard);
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

using LinkPointer = std::shared_ptr<Link>;

/* Real NCCL chooses an algorithm by the size, and allocates its buffers at its first use. */
void note_message(Link &link, size_t nbytes, size_t n_peers)
{
    count_many(link.gpu->index, &cz_sim_counters::nccl_sent_nbytes, n_peers * nbytes);
    if (nbytes < large_call_nbytes() || link.large_call_buffer != nullptr)
        return;
    link.large_call_buffer = allocate(link.gpu->index, Space::device, LARGE_CALL_BUFFER_NBYTES);
    if (link.large_call_buffer == nullptr)
        die("NCCL has no memory left for its first large call");
}

Operation make_operation(const LinkPointer &link, const Collective &collective)
{
    check_buffers(*link, collective);
    note_message(*link, collective.call.count * element_nbytes(collective.call.type),
                 link->n_ranks - 1);
    const size_t number = ++link->n_queued;
    const Seat *seats = link->room->seats;
    const auto has_any_begun = [=, n_ranks = link->n_ranks] {
        return std::any_of(seats, seats + n_ranks,
                           [=](const Seat &seat) { return seat.n_begun >= number; });
    };
    return {[=] { link->seat().n_begun = number; }, has_any_begun,
            [=] { return link->all_reached(&Seat::n_begun, number); },
            [=] { link->run(collective); }};
}

Operation make_operation(const LinkPointer &link, Transfers transfers)
{
    for (Transfer &transfer : transfers) {
        require_reachable(link->gpu->index, transfer.data, transfer.nbytes, "NCCL's message");
        transfer.number = ++link->n_transfers[transfer.is_send][transfer.peer];
        if (transfer.is_send && transfer.peer != link->rank)
            note_message(*link, transfer.nbytes, 1);
    }
    const auto announce = [=] {
        for (const Transfer &transfer : transfers)
            link->announce(transfer);
    };
    const auto has_any_begun = [=, end = link.get()] {
        return std::any_of(transfers.begin(), transfers.end(),
                           [=](const Transfer &transfer) { return end->has_peer_begun(transfer); });
    };
    return {announce, has_any_begun, [=] { return link->have_peers_begun(transfers); },
            [=] { link->run(transfers); }};
}

template <typename Work>
ncclResult_t queue(const LinkPointer &link, const Work &work, cudaStream_t handle)
{
    const Lock held = lock();
    Stream &stream = find_stream(handle);
    Gpu &gpu = *link->gpu;
    if (stream.gpu != &gpu)
        return refuse_with(ncclUnhandledCudaError, "the stream is another GPU's");
    if (gpu.error != cudaSuccess)
        return ncclUnhandledCudaError;

    const Operation operation = make_operation(link, work);
    const bool fails = ++gpu.n_collectives == failing_call("CZ_SIM_FAIL_NCCL", gpu.index);
    const auto run = [=] {
        operation.run();
        const Lock again = lock();
        link->is_waiting = false;
    };
    enqueue_launch(stream,
                   {run, {gpu.last_of_nccl}, [=] { return link->may_begin(operation, fails); }});
    const auto may_end = [=] {
        return link->error == ncclSuccess || link->seat().has_left || link->keep_waiting();
    };
    gpu.last_of_nccl = link->last = enqueue(stream, {nullptr, {}, may_end});
    link->not_called_for.push_back({link->last, operation.has_any_begun});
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

/* A collective, or else all of a group's transfers on one communicator and stream. */
struct GroupedCall {
    LinkPointer link;
    cudaStream_t stream;
    std::optional<Collective> collective;
    Transfers transfers;
};

thread_local int group_depth;
thread_local std::vector<GroupedCall> *grouped_calls;

/* A call outside a group is a group of its own. */
ncclResult_t add_collective(const LinkPointer &link, const Collective &collective,
                            cudaStream_t stream)
{
    if (element_nbytes(collective.call.type) == 0)
        return refuse_with(ncclInvalidArgument, "this type is not simulated");
    ncclGroupStart();
    if (collective.call.count > 0)
        grouped_calls->push_back({link, stream, collective, {}});
    return ncclGroupEnd();
}

ncclResult_t add_transfer(const LinkPointer &link, const Transfer &transfer, cudaStream_t stream)
{
    if (transfer.peer >= link->n_ranks)
        return refuse_with(ncclInvalidArgument, "the peer is out of range");
    if (transfer.nbytes == 0)
        return refuse_with(ncclInvalidArgument, "this type or an empty message is not simulated");
    ncclGroupStart();
    auto call = std::find_if(grouped_calls->begin(), grouped_calls->end(), [&](const auto &other) {
        return !other.collective && other.link == link && other.stream == stream;
    });
    if (call == grouped_calls->end())
        call = grouped_calls->insert(call, {link, stream, std::nullopt, {}});
    call->transfers.push_back(transfer);
    return ncclGroupEnd();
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
    return add_collective(comm->link, collective, stream);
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
    return add_collective(comm->link, collective, stream);
}

ncclResult_t ncclSend(const void *sendbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream)
{
    if (comm == nullptr)
        return refuse_with(ncclInvalidArgument, "the communicator is null");
    const Transfer transfer = {true, static_cast<size_t>(peer),
                               const_cast<char *>(static_cast<const char *>(sendbuff)),
                               count * element_nbytes(datatype)};
    return add_transfer(comm->link, transfer, stream);
}

ncclResult_t ncclRecv(void *recvbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream)
{
    if (comm == nullptr)
        return refuse_with(ncclInvalidArgument, "the communicator is null");
    const Transfer transfer = {false, static_cast<size_t>(peer), static_cast<char *>(recvbuff),
                               count * element_nbytes(datatype)};
    return add_transfer(comm->link, transfer, stream);
}

ncclResult_t ncclGroupStart()
{
    if (group_depth++ == 0)
        grouped_calls = new std::vector<GroupedCall>;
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
    if (!grouped_calls->empty())
        count_one(grouped_calls->front().link->gpu->index, &cz_sim_counters::n_nccl_calls);
    for (const GroupedCall &call : *grouped_calls) {
        if (result == ncclSuccess)
            result = call.collective ? queue(call.link, *call.collective, call.stream)
                                     : queue(call.link, call.transfers, call.stream);
    }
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
