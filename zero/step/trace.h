/* Predicts a rank's next all-gathers and reduce-scatters from those that it has asked for before.
 *
 * A trace is the order of the collectives in one phase, such as a backward pass. It also ends where
 * a collective comes a second time, so it has at most two for each unit. Nothing here communicates,
 * and a wrong prediction costs only time: see negotiate.h. */
#ifndef CZ_ZERO_STEP_TRACE_H
#define CZ_ZERO_STEP_TRACE_H

#include "core/error.h"

#define CZ_N_KNOWN_TRACES 16

/* A collective, as a number below the `n_ids` of cz_tracer_init(). */
typedef uint32_t cz_collective_id;

typedef struct cz_trace {
    uint64_t key; /* Of what it started from. */
    cz_collective_id *ids;
    size_t length;
    size_t n_repeats; /* The times in a row that it has come again unchanged. */
    size_t patience;  /* The repeats after which it is trusted. Each wrong prediction raises it. */
    uint64_t ended_at;
} cz_trace;

typedef struct cz_tracer {
    cz_trace known[CZ_N_KNOWN_TRACES];
    cz_trace current;
    cz_trace *expected; /* The known trace with the current one's key, or NULL. */
    bool has_strayed;   /* From that one. */
    bool *is_in_current;
    uint64_t n_ended;
} cz_tracer;

/* Start it zeroed, and clear it also after a failure. */
cz_status cz_tracer_init(cz_tracer *tracer, size_t n_ids, cz_error *err);
void cz_tracer_clear(cz_tracer *tracer);

/* Adds a collective to the current trace. If that starts one, `situation` tells it from others that
 * start with the same collective. */
void cz_trace_note(cz_tracer *tracer, cz_collective_id id, uint64_t situation);
void cz_trace_end(cz_tracer *tracer);
void cz_traces_forget(cz_tracer *tracer);

/* How many collectives are expected to follow, and in `ids` which, until the next call above. */
size_t cz_trace_predict(const cz_tracer *tracer, const cz_collective_id **ids);

#endif
