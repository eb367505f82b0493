/* Stands between an engine's offload and its kernels. It makes them slow, which shows missing
 * waits, and fails them if they run on the thread that made the watch. */
#ifndef CZ_TESTS_ZERO_ENGINE_WATCH_H
#define CZ_TESTS_ZERO_ENGINE_WATCH_H

#include <pthread.h>
#include <stdatomic.h>

#include "zero/engine/engine.h"

typedef struct watch {
    cz_optim_kernels kernels;
    pthread_t caller;
    long nap_nanoseconds; /* Before each call. */
    /* While this is set, an update of the gradients that start there does not begin. It fails after
     * ten seconds. */
    const void *_Atomic held_gradients;
    atomic_size_t n_squared; /* Elements. */
    atomic_size_t n_accumulated;
} watch;

/* Before the first pass. The watch must outlive the engine. */
void watch_offload(watch *w, cz_engine *engine, long nap_nanoseconds);

#endif
