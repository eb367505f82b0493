/* Ends the process once it has waited too long for other ranks, with a message that names them.
 *
 * The rank that a wait depends on may itself only be waiting. So the first rank to run out of time
 * calls the roll: the ranks that are waiting answer, and those that do not are named.
 *
 * The wait is not interrupted. MPI cannot cancel a collective, NCCL cannot abort a blocking
 * communicator that another thread is using, and after an abort the program would read the
 * collective's unfinished result from the GPU without an error. */
#ifndef CZ_CORE_COMM_WATCHDOG_H
#define CZ_CORE_COMM_WATCHDOG_H

#include <czero/comm.h>

typedef enum cz_gpu_wait {
    CZ_GPU_IDLE,    /* Its collectives have all finished. */
    CZ_GPU_BEHIND,  /* It has yet to reach the next one. */
    CZ_GPU_WAITING, /* It is inside one. */
} cz_gpu_wait;

typedef struct cz_gpu_progress {
    cz_gpu_wait wait;
    uint64_t n_finished; /* Collectives. Only a change matters. */
} cz_gpu_progress;

/* Runs on a thread of the watchdog's, and only while the host has long exchanged nothing. */
typedef cz_gpu_progress cz_gpu_probe(void *context);

/* Puts a GPU's collectives under the timeout, if there is one. With a NULL `probe` it takes them
 * out again, and returns once the last probe has. */
void cz_comm_watch_gpu(cz_comm *comm, cz_gpu_probe *probe, void *context);

typedef struct cz_watchdog cz_watchdog;

/* These accept NULL. The first is called before, and again after, each call that may block. */
void cz_watchdog_mark(cz_watchdog *dog);
void cz_watchdog_destroy(cz_watchdog *dog);

#endif
