#include "tests/zero/engine/watch.h"

#include <time.h>

#include "core/system.h"

#define MAX_HELD_SECONDS 10

static cz_status nap(const watch *w, cz_error *err)
{
    if (pthread_equal(pthread_self(), w->caller))
        return cz_fail(err, CZ_ERR_NUMERIC, "offload's kernel runs on the caller's thread");
    nanosleep(&(struct timespec){.tv_nsec = w->nap_nanoseconds}, NULL);
    return CZ_OK;
}

static cz_status adamw(void *context, const cz_adamw *update, const cz_segment *segments,
                       size_t n_segments, cz_error *err)
{
    const watch *w = context;
    const double start = cz_seconds();
    do {
        CZ_TRY(nap(w, err));
        if (cz_seconds() - start > MAX_HELD_SECONDS)
            return cz_fail(err, CZ_ERR_NUMERIC, "the caller waits for an update that is held");
    } while (segments[0].grad == w->held_gradients);
    return w->kernels.adamw(w->kernels.context, update, segments, n_segments, err);
}

static cz_status sum_squares(void *context, cz_dtype dtype, const cz_segment *segments,
                             size_t n_segments, double *sums, cz_error *err)
{
    watch *w = context;
    CZ_TRY(nap(w, err));
    CZ_TRY(w->kernels.sum_squares(w->kernels.context, dtype, segments, n_segments, sums, err));
    for (size_t i = 0; i < n_segments; i++)
        w->n_squared += segments[i].numel;
    return CZ_OK;
}

static cz_status accumulate(void *context, void *dst, cz_dtype dst_dtype, const void *src,
                            cz_dtype src_dtype, size_t numel, bool add, cz_error *err)
{
    watch *w = context;
    CZ_TRY(nap(w, err));
    w->n_accumulated += numel;
    return w->kernels.accumulate(w->kernels.context, dst, dst_dtype, src, src_dtype, numel, add,
                                 err);
}

void watch_offload(watch *w, cz_engine *engine, long nap_nanoseconds)
{
    *w = (watch){
        .kernels = engine->host_kernels,
        .caller = pthread_self(),
        .nap_nanoseconds = nap_nanoseconds,
    };
    engine->host_kernels = (cz_optim_kernels){w->kernels.name, w, adamw, sum_squares, accumulate};
}
