#include "core/worker.h"

#include <signal.h>

static void *work(void *argument)
{
    cz_worker *worker = argument;
    worker->job(worker->state);
    atomic_store(&worker->is_busy, false);
    return NULL;
}

bool cz_thread_start(pthread_t *thread, void *(*function)(void *), void *argument)
{
    sigset_t blocked;
    sigset_t before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV); /* Blocking a fault would hide it from debuggers' handlers. */
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    const bool has_started = pthread_create(thread, NULL, function, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return has_started;
}

void cz_worker_start(cz_worker *worker, void (*job)(void *state), void *state)
{
    worker->job = job;
    worker->state = state;
    atomic_store(&worker->is_busy, true);
    worker->has_thread = cz_thread_start(&worker->thread, work, worker);
    if (!worker->has_thread)
        work(worker);
}

bool cz_worker_is_busy(cz_worker *worker)
{
    return atomic_load(&worker->is_busy);
}

void cz_worker_join(cz_worker *worker)
{
    if (worker->has_thread)
        pthread_join(worker->thread, NULL);
    worker->has_thread = false;
}
