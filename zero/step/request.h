/* What a rank tells the others in a negotiation. */
#ifndef CZ_ZERO_STEP_REQUEST_H
#define CZ_ZERO_STEP_REQUEST_H

#include <czero/table.h>

#include "zero/plan/plan.h"

typedef enum cz_request_kind {
    CZ_REQUEST_ALL_GATHER,     /* Of the unit `index`, into its `gathered` buffer. */
    CZ_REQUEST_REDUCE_SCATTER, /* Of the unit `index`, whose `gradients` have no gaps. */
    CZ_REQUEST_REDUCE_EARLY,   /* Of the unit `index`: see early_reduce.h. */
    CZ_REQUEST_END_EARLY,      /* This rank reduces nothing more before the step. */
    CZ_REQUEST_READ,           /* Of `range` of the flat parameter `index`. */
    CZ_REQUEST_BARRIER,        /* At the cz_barrier_id `index`. */
    CZ_REQUEST_STOP,
    CZ_REQUEST_NOTHING,
} cz_request_kind;

typedef struct cz_request {
    cz_request_kind kind;
    cz_role role;
    size_t index;
    cz_range range;
    /* A hash: of the collectives that the rank expects next, or at a barrier of the caller's. */
    uint64_t digest;
    uint64_t gathered; /* At a barrier: a hash of the units that the rank holds. */
    double term;       /* At a barrier: of a sum over the ranks. */
    /* See cz_engine_note_collectives(). These are the ones since the last barrier. */
    uint64_t n_other_collectives;
    bool has_idle_stream; /* Its stream `comm` is known to have no work. */
} cz_request;

static inline bool cz_ask_the_same(const cz_request *a, const cz_request *b)
{
    return a->kind == b->kind && a->index == b->index;
}

#endif
