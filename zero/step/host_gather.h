/* Gathers a unit for one rank without NCCL. The GPUs of the others may be inside a collective of
 * the caller's that waits for that rank, and NCCL deadlocks if two communicators' calls come in
 * opposite orders. Those ranks only copy their shards to the host, on a stream that waits for none
 * of the caller's work. */
#ifndef CZ_ZERO_STEP_HOST_GATHER_H
#define CZ_ZERO_STEP_HOST_GATHER_H

#include <czero/engine.h>

/* Collective over the data-parallel group of `reader`, whose `gathered` buffer it fills. Shards on
 * a disk must have been swapped in. */
cz_status cz_gather_through_host(cz_engine *engine, size_t unit, size_t reader, cz_error *err);

#endif
