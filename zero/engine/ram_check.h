/* Whether what the ranks are about to allocate fits in RAM. Linux grants more than it has, and
 * kills a process when the pages are touched, so a failed allocation cannot be waited for. */
#ifndef CZ_ZERO_ENGINE_RAM_CHECK_H
#define CZ_ZERO_ENGINE_RAM_CHECK_H

#include <czero/comm.h>
#include <czero/engine.h>

#include "core/ram.h"

/* A limit, and what all the ranks under it ask for. */
typedef struct cz_ram_demand {
    cz_ram_limit limit;
    size_t n_ranks;
    size_t nbytes;
} cz_ram_demand;

/* Collective. Each rank asks for `nbytes` beyond what it has touched so far, and learns which of
 * its limits is the most strained. `host` is cz_host_id(). */
cz_status cz_weigh_ram(const cz_fs *fs, uint64_t host, cz_comm *comm, size_t nbytes,
                       cz_ram_demand *out, cz_error *err);

/* Fails with CZ_ERR_MEMORY and the remedy if the demand is past its limit. Not collective. */
cz_status cz_judge_ram(const cz_ram_demand *demand, const char *remedy, cz_error *err);

/* Collective. Whether every rank could have `nbytes` more. All ranks get the same answer. */
cz_status cz_ram_holds(cz_comm *comm, size_t nbytes, bool *fits, cz_error *err);

/* Collective: weighs and judges, with the same result on all ranks. It does not stop the engine. */
cz_status cz_check_ram(const cz_engine *engine, size_t more_nbytes, cz_error *err);

#endif
