/* Inside a cz_comm, for the files of this folder. */
#ifndef CZ_CORE_COMM_INTERNAL_H
#define CZ_CORE_COMM_INTERNAL_H

#include <stdatomic.h>

#include "core/comm/comm.h"
#include "core/comm/watchdog.h"

struct cz_comm {
    cz_transport transport;
    bool broken;
    cz_comm *world;      /* The whole job's communicator, which may be this one. */
    cz_comm *dp_group;   /* NULL without a pipeline. */
    size_t piece_nbytes; /* What a rank sends at a time when all ranks' pieces must be held. */
    char *pieces;        /* [n_ranks][piece_nbytes] */
    char *rotated;       /* The same, from this rank's on. NULL if the transport can all-gather. */
    char *zeros;         /* [piece_nbytes] */
    float *totals;       /* A piece of 16-bit elements, widened. */
    _Atomic uint64_t n_exchanges; /* Kept in `world` alone. */
    cz_watchdog *watchdog;        /* Likewise. NULL without a timeout. */
};

/* One call of the transport, within its `max_nbytes`. A failure breaks the communicator. */
cz_status cz_transport_swap(cz_comm *comm, const cz_swap *swap, cz_error *err);

/* Turn `turn` of 1 to n_ranks - 1, in which every rank sends to one other and hears from one. */
static inline cz_swap cz_swap_of_turn(const cz_transport *transport, size_t turn, size_t nbytes)
{
    return (cz_swap){
        .send_nbytes = nbytes,
        .to_rank = (transport->rank + turn) % transport->n_ranks,
        .receive_nbytes = nbytes,
        .from_rank = (transport->rank + transport->n_ranks - turn) % transport->n_ranks,
    };
}

#endif
