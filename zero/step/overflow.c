#include "zero/step/overflow.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "zero/step/negotiate.h"

#define MAX_NAMES_SHOWN 3
#define MAX_NAME_NBYTES 200

static cz_status clear_flags(cz_engine *engine, cz_error *err)
{
    const cz_device *device = engine->device;
    return device->zero(device->context, engine->overflowed.data, engine->overflowed.nbytes,
                        engine->streams.compute, err);
}

cz_status cz_watch_open(cz_engine *engine, cz_error *err)
{
    if (engine->plan.flags_nbytes == 0)
        return CZ_OK;
    CZ_TRY(cz_buffer_alloc(engine->device, engine->plan.flags_nbytes, &engine->overflowed, err));
    return clear_flags(engine, err);
}

cz_status cz_watch(cz_engine *engine, size_t flat, const cz_shard_buffer *slab, cz_error *err)
{
    const cz_device *device = engine->device;
    const cz_flat_param *layout = &engine->plan.flats[flat];
    bool *flags = engine->overflowed.data;
    for (size_t i = 0; flags && i < layout->n_tensors; i++) {
        const size_t tensor = layout->tensors[i];
        const cz_range range = engine->plan.places[tensor].range;
        CZ_TRY(device->flag_non_finite(device->context, cz_shard_buffer_at(slab, range.begin),
                                       slab->dtype, cz_range_numel(range), &flags[tensor],
                                       engine->streams.compute, err));
    }
    return CZ_OK;
}

static cz_status find_given(cz_engine *engine, size_t *tensor, cz_error *err)
{
    const size_t nbytes = engine->overflowed.nbytes;
    *tensor = SIZE_MAX;
    if (nbytes == 0)
        return CZ_OK;
    CZ_TRY(cz_copy_now(engine->device, engine->flags, engine->overflowed.data, nbytes,
                       CZ_DEVICE_TO_HOST, err));
    const bool *first = memchr(engine->flags, true, nbytes);
    if (first)
        *tensor = (size_t)(first - engine->flags);
    return clear_flags(engine, err);
}

/* The norm has left a sum for each used tensor that this rank owns a part of. */
static size_t find_summed(const cz_engine *engine)
{
    const double *sum = engine->sums_of_squares;
    for (size_t i = 0; i < engine->params->n_tensors; i++) {
        const cz_place *place = &engine->plan.places[i];
        const cz_range mine = cz_overlap(place->range, cz_owned_shard(engine, place->flat));
        if (engine->used[i] && cz_range_numel(mine) > 0 && !isfinite(*sum++))
            return i;
    }
    return SIZE_MAX;
}

static const char *name_of(const cz_engine *engine, size_t tensor)
{
    return cz_tensor_name(&engine->params->tensors[tensor]);
}

cz_status cz_explain_overflow(cz_engine *engine, cz_error *err)
{
    cz_culprit mine = {.summed = find_summed(engine)};
    CZ_TRY(find_given(engine, &mine.given, err));
    /* No other rank has added to such a sum, so nothing has watched it. */
    if (engine->plan.n_ranks == 1 && mine.summed != SIZE_MAX &&
        !cz_is_flat_shared(engine, engine->plan.places[mine.summed].flat))
        mine.given = cz_min(mine.given, mine.summed);
    CZ_TRY(cz_barrier(engine, CZ_BARRIER_STEP));
    CZ_TRY(cz_comm_collect(engine->comm, &mine, engine->culprits, sizeof mine, err));

    cz_culprit first = {SIZE_MAX, SIZE_MAX};
    size_t giver = 0;
    for (size_t rank = 0; rank < cz_engine_n_ranks(engine); rank++) {
        const cz_culprit *culprit = &engine->culprits[rank];
        giver = culprit->given < first.given ? rank : giver;
        first.given = cz_min(first.given, culprit->given);
        first.summed = cz_min(first.summed, culprit->summed);
    }

    char *text = engine->notice;
    if (first.given != SIZE_MAX)
        snprintf(text, sizeof engine->notice, "the gradient of \"%.*s\" is not finite on rank %zu",
                 MAX_NAME_NBYTES, name_of(engine, first.given), giver);
    else if (first.summed != SIZE_MAX)
        snprintf(text, sizeof engine->notice,
                 "the gradient of \"%.*s\" is finite on each rank, but its sum is not",
                 MAX_NAME_NBYTES, name_of(engine, first.summed));
    else
        snprintf(text, sizeof engine->notice, "the gradients are finite, but their norm is not");
    return CZ_OK;
}

void cz_name_unused(cz_engine *engine)
{
    char names[MAX_NAMES_SHOWN * (MAX_NAME_NBYTES + 4) + 32] = "";
    size_t count = 0;
    for (size_t i = 0; i < engine->params->n_tensors; i++) {
        cz_tensor_state *state = &engine->tensors[i];
        if (engine->params->tensors[i].frozen || state->n_updates > 0 || state->named)
            continue;
        state->named = true;
        const size_t length = strlen(names);
        if (count++ < MAX_NAMES_SHOWN)
            snprintf(names + length, sizeof names - length, "%s\"%.*s\"", length > 0 ? ", " : "",
                     MAX_NAME_NBYTES, name_of(engine, i));
    }
    const size_t length = strlen(names);
    if (count > MAX_NAMES_SHOWN)
        snprintf(names + length, sizeof names - length, " and %zu more", count - MAX_NAMES_SHOWN);
    if (count > 0)
        snprintf(engine->notice, sizeof engine->notice,
                 "%s got no gradient on any rank; what is never used stays as it is, and freezing "
                 "it saves its optimizer state",
                 names);
}
