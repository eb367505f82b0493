/* The ranks of a job. czero/mpi.h makes a communicator from MPI; any other way to move bytes
 * between ranks can be plugged in as a transport. */
#ifndef CZERO_COMM_H
#define CZERO_COMM_H

#include <czero/core.h>

typedef struct cz_comm cz_comm;

/* One send and one receive, in progress together. A side with no bytes is left out. */
typedef struct cz_swap {
    const void *send;
    size_t send_nbytes;
    size_t to_rank;
    void *receive;
    size_t receive_nbytes;
    size_t from_rank;
} cz_swap;

/* Moves host bytes. Calls return once their buffers may be reused. One rank needs no functions. */
typedef struct cz_transport {
    size_t size;
    size_t rank;
    size_t n_ranks;
    size_t max_nbytes; /* The most that one rank sends in one call. */
    /* The same on all ranks. Collectives move about this much at a time, through memory that the
     * communicator sets aside. More suits calls that cost much; results do not depend on it. */
    size_t chunk_nbytes;
    void *context;
    /* Optional. Leaves every rank's `mine` in `all`, in rank order. Without it, an all-gather is
     * ceil(log2(n_ranks)) swaps. */
    cz_status (*all_gather)(void *context, const void *mine, void *all, size_t nbytes,
                            cz_error *err);
    cz_status (*swap)(void *context, const cz_swap *swap, cz_error *err);
    void (*close)(void *context); /* Optional. Not called once the communicator is broken. */
    /* Optional. They carry the notes, from 0 to 127, with which a timeout finds the hung rank. One
     * other thread calls them, also while the functions above are blocked. `announce` sends a note
     * to all ranks, with or without its own. `listen` takes one that has come, and else leaves its
     * outputs alone. Neither waits for any rank, except that the notes may pass through rank 0. */
    cz_status (*announce)(void *context, int note, cz_error *err);
    cz_status (*listen)(void *context, size_t *from_rank, int *note, cz_error *err);
} cz_transport;

#define CZ_TRANSPORT_INIT                                                                          \
    {                                                                                              \
        .size = sizeof(cz_transport), .n_ranks = 1, .max_nbytes = (size_t)1 << 30,                 \
        .chunk_nbytes = (size_t)1 << 20                                                            \
    }

/* Not collective. On CZ_OK the communicator owns the transport's context. */
CZ_API cz_status cz_comm_create(const cz_transport *transport, cz_comm **out, cz_error *err);
CZ_API void cz_comm_destroy(cz_comm *comm);

CZ_API size_t cz_comm_rank(const cz_comm *comm);
CZ_API size_t cz_comm_n_ranks(const cz_comm *comm);

/* Not collective, but every rank must call it, before cz_gpu_open() and cz_engine_create(). Makes
 * the ranks a pipeline of 1 to 64 stages of equal size, with the lowest ranks in the first. */
CZ_API cz_status cz_comm_set_stages(cz_comm *comm, size_t n_stages, cz_error *err);
CZ_API size_t cz_comm_stage(const cz_comm *comm); /* This rank's pipeline stage. */

typedef struct cz_timeout {
    size_t size;
    double seconds;
    const char *setting; /* Optional. What the user must raise. It must outlive the communicator. */
    /* Optional. Shows the message, on another thread. By default it goes to stderr. If this
     * returns, the process ends with _exit(1). */
    void (*end_process)(void *context, const char *message);
    void *context;
} cz_timeout;

#define CZ_TIMEOUT_INIT                                                                            \
    {                                                                                              \
        .size = sizeof(cz_timeout), .seconds = 1800                                                \
    }

/* Collective, once, before cz_gpu_open(). From then on, a rank that has waited so long for others,
 * on the host or on its GPU, finds out which of them are missing, names them, and ends its process.
 * Without this call a rank waits for ever. */
CZ_API cz_status cz_comm_set_timeout(cz_comm *comm, const cz_timeout *timeout, cz_error *err);

typedef enum cz_activity {
    CZ_ACTIVITY_IN_STEP,
    CZ_ACTIVITY_WORKING_ALONE, /* The others wait without limit, as long as this process runs. */
    CZ_ACTIVITY_WAITING,       /* In a collective of the program's own, which the timeout covers. */
} cz_activity;

/* Not collective. Tells the timeout what this rank does from now on. Returns what it did before. */
CZ_API cz_activity cz_comm_set_activity(cz_comm *comm, cz_activity activity);

/* Whether this rank has met CZ_ERR_COMM or CZ_ERR_DEVICE. The others may be waiting for it where no
 * news can reach them, so such a failure is not shared. Show it, and end the process with a failing
 * status: mpirun and srun then end the other ranks. */
CZ_API bool cz_comm_is_broken(const cz_comm *comm);

/* The all-gathers of host values that this rank has finished, those of its pipeline stage included.
 * None finishes before all its ranks have joined it. Any thread may call this at any time. */
CZ_API uint64_t cz_comm_n_exchanges(const cz_comm *comm);

/* The two collectives below must not be called in the middle of an engine's pass. */

/* Replaces each value with its sum over the ranks, added in rank order. */
CZ_API cz_status cz_comm_sum(cz_comm *comm, double *values, size_t n_values, cz_error *err);

/* Makes one rank's failure everyone's. `status` and `err` hold this rank's outcome; every rank
 * returns with those of the lowest rank that failed, or CZ_OK. */
CZ_API cz_status cz_comm_agree(cz_comm *comm, cz_status status, cz_error *err);

#endif
