/* Where the ranks of a communicator meet, be they threads or processes: shared memory that has no
 * name, and goes with the last rank however that ends. */
#ifndef CZ_TESTS_SIM_ROOM_H
#define CZ_TESTS_SIM_ROOM_H

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "tests/sim/base.h"

namespace sim {

/* Listeners note `n_rings`, look for what they wait for, and then sleep. */
struct Bell {
    std::atomic<uint32_t> n_rings;

    void ring();
    void sleep(uint32_t n_heard); /* For half a second at most. */
};

/* What a rank takes a collective to be. */
struct Call {
    bool is_reduction;
    int type;
    size_t count;
};

struct Tray {
    static constexpr size_t NBYTES = size_t{256} << 10;

    Call call;
    alignas(64) char bytes[NBYTES];
};

/* Carries one rank's messages to one other, in order, a piece at a time. */
struct Mailbox {
    static constexpr size_t NBYTES = size_t{64} << 10;

    std::atomic<size_t> n_sends_begun; /* Those that the streams have got to. */
    std::atomic<size_t> n_receives_begun;
    std::atomic<bool> is_full;
    size_t message_nbytes;
    alignas(64) char bytes[NBYTES];
};

struct Seat {
    std::atomic<bool> is_taken;
    std::atomic<bool> has_left;
    int gpu;
    size_t host; /* Two ranks may be on one GPU if they differ in this. */
    int n_ranks;
    std::atomic<size_t> n_begun;  /* The collectives that the rank's stream has got to. */
    std::atomic<size_t> n_rounds; /* The trays that it has filled. */
    Tray trays[2];                /* It fills one while slower ranks still read the other. */
    Mailbox outboxes[MAX_GPUS];   /* By receiver. */
};

struct Room {
    Bell news; /* A rank came, left or got to a collective. */
    Bell rounds;
    std::atomic<int> n_seated;
    std::atomic<bool> is_held; /* By the mapping that made it. */
    Seat seats[MAX_GPUS];
};

struct Invitation {
    uint64_t magic;
    int segment;
    int process;
    Room *mapping; /* In that process. It keeps the room until the ranks are there. */
};

/* These return false or null on failure. */
bool make_room(Invitation *out);
Room *enter_room(const Invitation &invitation);

/* For each rank, once all have entered. */
void release_invitation(Room &room, const Invitation &invitation);
void leave_room(Room *room);

} // namespace sim

#endif
