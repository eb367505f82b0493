#include "zero/step/trace.h"

#include <string.h>

#include "core/memory.h"
#include "core/numbers.h"

#define MAX_PATIENCE 256

cz_status cz_tracer_init(cz_tracer *tracer, size_t n_ids, cz_error *err)
{
    for (size_t i = 0; i < CZ_N_KNOWN_TRACES; i++)
        CZ_TRY(CZ_NEW(tracer->known[i].ids, n_ids, err));
    CZ_TRY(CZ_NEW(tracer->current.ids, n_ids, err));
    return CZ_NEW(tracer->is_in_current, n_ids, err);
}

void cz_tracer_clear(cz_tracer *tracer)
{
    free(tracer->is_in_current);
    free(tracer->current.ids);
    for (size_t i = 0; i < CZ_N_KNOWN_TRACES; i++)
        free(tracer->known[i].ids);
}

static bool is_trusted(const cz_trace *trace)
{
    return trace->n_repeats >= trace->patience;
}

static cz_trace *replace_oldest(cz_tracer *tracer)
{
    cz_trace *oldest = &tracer->known[0];
    for (size_t i = 1; i < CZ_N_KNOWN_TRACES; i++) {
        if (tracer->known[i].ended_at < oldest->ended_at)
            oldest = &tracer->known[i];
    }
    *oldest = (cz_trace){.key = tracer->current.key, .ids = oldest->ids};
    return oldest;
}

void cz_trace_end(cz_tracer *tracer)
{
    cz_trace *current = &tracer->current;
    if (current->length == 0)
        return;
    cz_trace *trace = tracer->expected ? tracer->expected : replace_oldest(tracer);
    const bool has_repeated = !tracer->has_strayed && trace->length == current->length;
    if (tracer->expected && !has_repeated && is_trusted(trace))
        trace->patience = cz_min(2 * trace->patience + 2, MAX_PATIENCE);
    trace->n_repeats = has_repeated ? trace->n_repeats + 1 : 0;
    trace->ended_at = ++tracer->n_ended;
    trace->length = current->length;
    memcpy(trace->ids, current->ids, current->length * sizeof *current->ids);

    while (current->length > 0)
        tracer->is_in_current[current->ids[--current->length]] = false;
    tracer->expected = NULL;
}

static void start_trace(cz_tracer *tracer, uint64_t key)
{
    tracer->current.key = key;
    tracer->has_strayed = false;
    for (size_t i = 0; i < CZ_N_KNOWN_TRACES; i++) {
        if (tracer->known[i].length > 0 && tracer->known[i].key == key)
            tracer->expected = &tracer->known[i];
    }
}

void cz_trace_note(cz_tracer *tracer, cz_collective_id id, uint64_t situation)
{
    cz_trace *current = &tracer->current;
    if (tracer->is_in_current[id]) {
        situation = cz_mix(situation, current->ids[current->length - 1]);
        cz_trace_end(tracer);
    }
    if (current->length == 0)
        start_trace(tracer, cz_mix(situation, id));
    const cz_trace *expected = tracer->expected;
    tracer->has_strayed |=
        !expected || current->length >= expected->length || expected->ids[current->length] != id;
    tracer->is_in_current[id] = true;
    current->ids[current->length++] = id;
}

void cz_traces_forget(cz_tracer *tracer)
{
    cz_trace_end(tracer);
    for (size_t i = 0; i < CZ_N_KNOWN_TRACES; i++)
        tracer->known[i] = (cz_trace){.ids = tracer->known[i].ids};
}

size_t cz_trace_predict(const cz_tracer *tracer, const cz_collective_id **ids)
{
    const cz_trace *expected = tracer->expected;
    if (!expected || tracer->has_strayed || !is_trusted(expected))
        return 0;
    *ids = expected->ids + tracer->current.length;
    return expected->length - tracer->current.length;
}
