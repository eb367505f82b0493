/* One job at a time on a thread beside the caller's. The thread takes no signals. */
#ifndef CZ_CORE_WORKER_H
#define CZ_CORE_WORKER_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

/* pthread_create() for a thread that takes no signals. False if there is none to be had. */
bool cz_thread_start(pthread_t *thread, void *(*function)(void *), void *argument);

/* Start it zeroed. */
typedef struct cz_worker {
    void (*job)(void *state);
    void *state;
    pthread_t thread;
    bool has_thread;
    atomic_bool is_busy;
} cz_worker;

/* The last job must have been joined. Where no thread can be had, it does the job at once. */
void cz_worker_start(cz_worker *worker, void (*job)(void *state), void *state);

bool cz_worker_is_busy(cz_worker *worker);

/* Waits for the job, if there is one. What it wrote may be read from then on. */
void cz_worker_join(cz_worker *worker);

#endif
