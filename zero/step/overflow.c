#include "zero/step/overflow.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "core/memory.h"
#include "zero/engine/engine.h"
#include "zero/step/clip_grad_norm.h"
#include "zero/step/negotiate.h"

#define MAX_HOPELESS_STEPS 10

/* The first tensors that a rank found not finite; SIZE_MAX for none. */
typedef struct cz_culprit {
    size_t local;   /* Among its own gradients. */
    size_t reduced; /* In its shard of their sum over the ranks. */
} cz_culprit;

cz_status cz_overflow_init(cz_engine *engine, cz_error *err)
{
    CZ_TRY(CZ_NEW(engine->overflow.host_flags, engine->params->n_tensors, err));
    return CZ_NEW(engine->overflow.culprits, cz_engine_n_ranks(engine), err);
}

void cz_overflow_clear(cz_overflow *overflow)
{
    free(overflow->culprits);
    free(overflow->host_flags);
}

static cz_status clear_flags(cz_engine *engine, cz_error *err)
{
    const cz_device *device = engine->device;
    return device->zero(device->context, engine->overflow.flags.data, engine->overflow.flags.nbytes,
                        engine->streams.compute, err);
}

cz_status cz_overflow_flags_alloc(cz_engine *engine, cz_error *err)
{
    if (engine->plan.flags_nbytes == 0)
        return CZ_OK;
    CZ_TRY(
        cz_buffer_alloc(engine->device, engine->plan.flags_nbytes, &engine->overflow.flags, err));
    return clear_flags(engine, err);
}

cz_status cz_flag_overflow(cz_engine *engine, size_t flat, const cz_shard_buffer *buffer,
                           cz_error *err)
{
    const cz_device *device = engine->device;
    const cz_flat_param *layout = &engine->plan.flats[flat];
    bool *flags = engine->overflow.flags.data;
    for (size_t i = 0; flags && i < layout->n_tensors; i++) {
        const size_t tensor = layout->tensors[i];
        const cz_range range = engine->plan.places[tensor].range;
        CZ_TRY(device->flag_non_finite(device->context, cz_shard_buffer_at(buffer, range.begin),
                                       buffer->dtype, cz_range_numel(range), &flags[tensor],
                                       engine->streams.compute, err));
    }
    return CZ_OK;
}

static cz_status find_local(cz_engine *engine, size_t *tensor, cz_error *err)
{
    const size_t nbytes = engine->overflow.flags.nbytes;
    *tensor = SIZE_MAX;
    if (nbytes == 0)
        return CZ_OK;
    CZ_TRY(cz_copy_now(engine->device, engine->overflow.host_flags, engine->overflow.flags.data,
                       nbytes, CZ_DEVICE_TO_HOST, err));
    const bool *first = memchr(engine->overflow.host_flags, true, nbytes);
    if (first)
        *tensor = (size_t)(first - engine->overflow.host_flags);
    return clear_flags(engine, err);
}

static size_t find_reduced(const cz_engine *engine)
{
    for (size_t i = 0; i < engine->params->n_tensors; i++) {
        if (cz_counts_in_norm(engine, i) && !isfinite(engine->step.sums_of_squares[i]))
            return i;
    }
    return SIZE_MAX;
}

static const char *name_of(const cz_engine *engine, size_t tensor)
{
    return cz_tensor_name(&engine->params->tensors[tensor]);
}

/* Collective. Says in the step's notice which gradient is not finite, and on which rank. */
static cz_status explain_overflow(cz_engine *engine, cz_error *err)
{
    cz_culprit mine = {.reduced = find_reduced(engine)};
    CZ_TRY(find_local(engine, &mine.local, err));
    /* Nothing flags gradients that no other rank adds to, but then they can only be this rank's. */
    if (engine->plan.n_ranks == 1 && mine.reduced != SIZE_MAX &&
        !cz_is_flat_tied(engine, engine->plan.places[mine.reduced].flat))
        mine.local = cz_min(mine.local, mine.reduced);
    CZ_TRY(cz_barrier(engine, CZ_BARRIER_STEP));
    CZ_TRY(cz_comm_collect(engine->comm, &mine, engine->overflow.culprits, sizeof mine, err));

    cz_culprit first = {SIZE_MAX, SIZE_MAX};
    size_t local_rank = 0;
    for (size_t rank = 0; rank < cz_engine_n_ranks(engine); rank++) {
        const cz_culprit *culprit = &engine->overflow.culprits[rank];
        local_rank = culprit->local < first.local ? rank : local_rank;
        first.local = cz_min(first.local, culprit->local);
        first.reduced = cz_min(first.reduced, culprit->reduced);
    }

    char *text = engine->step.notice;
    if (first.local != SIZE_MAX)
        snprintf(text, sizeof engine->step.notice,
                 "the gradient of \"%.*s\" is not finite on rank %zu", CZ_NOTICE_NAME_NBYTES,
                 name_of(engine, first.local), local_rank);
    else if (first.reduced != SIZE_MAX)
        snprintf(text, sizeof engine->step.notice,
                 "the gradient of \"%.*s\" is finite on each rank, but its sum is not",
                 CZ_NOTICE_NAME_NBYTES, name_of(engine, first.reduced));
    else
        snprintf(text, sizeof engine->step.notice,
                 "the gradients are finite, but their norm is not");
    return CZ_OK;
}

cz_status cz_check_overflow(cz_engine *engine, double grad_norm, bool *skips, cz_error *err)
{
    *skips = false;
    if (isfinite(grad_norm))
        return CZ_OK;
    *skips = engine->settings.skip_overflow;
    return explain_overflow(engine, err);
}

void cz_adapt_loss_scale(cz_engine *engine, bool skipped)
{
    const cz_settings *settings = &engine->settings;
    cz_overflow *overflow = &engine->overflow;
    const bool can_fall = cz_loss_scale_can_fall(&engine->step.loss_scale, &settings->loss_scale);
    overflow->n_hopeless_steps = skipped && !can_fall ? overflow->n_hopeless_steps + 1 : 0;
    cz_loss_scale_update(&engine->step.loss_scale, &settings->loss_scale, skipped);
}

cz_status cz_check_hopeless_overflow(const cz_engine *engine, cz_error *err)
{
    if (engine->overflow.n_hopeless_steps < MAX_HOPELESS_STEPS)
        return CZ_OK;
    const cz_settings *settings = &engine->settings;
    const char *remedy = "lower the learning rate, or look for the cause in the data";
    if (settings->weight_dtype == CZ_FP16)
        remedy =
            settings->loss_scale.dynamic
                ? "the loss scale is at its floor, so train in bf16, or lower the learning rate"
                : "set fp16.loss_scale to 0, which adapts it, or train in bf16";
    return cz_fail(err, CZ_ERR_NUMERIC,
                   "%zu steps in a row were skipped, up to step %" PRIu64 ", in which %s; %s",
                   engine->overflow.n_hopeless_steps, engine->step.n_steps, engine->step.notice,
                   remedy);
}
