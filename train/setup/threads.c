#include "train/setup/threads.h"

#include <omp.h>
#include <sched.h>
#include <stdio.h>

#include "core/comm/comm.h"
#include "core/memory.h"
#include "core/numbers.h"
#include "core/system.h"

/* Hashes of where a rank may run. */
typedef struct seat {
    uint64_t host;
    uint64_t cores;
} seat;

static seat find_seat(void)
{
    cpu_set_t cores;
    CPU_ZERO(&cores);
    sched_getaffinity(0, sizeof cores, &cores);
    return (seat){cz_host_id(), cz_hash_bytes(0, &cores, sizeof cores)};
}

/* The cores' worth of time that a container may use, from its "QUOTA PERIOD" or "max PERIOD". */
static size_t quota_cores(void)
{
    char line[64] = "";
    FILE *file = fopen("/sys/fs/cgroup/cpu.max", "re");
    const bool has_line = file && fgets(line, sizeof line, file);
    if (file)
        fclose(file);
    char *rest = line;
    const size_t quota = strtoull(line, &rest, 10);
    const size_t period = strtoull(rest, NULL, 10);
    return has_line && quota > 0 && period > 0 ? cz_divide_up(quota, period) : SIZE_MAX;
}

static size_t count_threads(const seat *seats, size_t n_ranks, seat mine)
{
    size_t on_host = 0;
    size_t on_cores = 0;
    for (size_t rank = 0; rank < n_ranks; rank++) {
        on_host += seats[rank].host == mine.host;
        on_cores += seats[rank].host == mine.host && seats[rank].cores == mine.cores;
    }
    const size_t by_cores = (size_t)omp_get_num_procs() / cz_max(on_cores, 1);
    return cz_max(1, cz_min(by_cores, quota_cores() / cz_max(on_host, 1)));
}

cz_status cz_share_cores(cz_comm *comm, cz_error *err)
{
    const seat mine = find_seat();
    const char *chosen = getenv("OMP_NUM_THREADS");
    seat *seats = NULL;
    cz_status status = cz_comm_agree(comm, CZ_NEW(seats, cz_comm_n_ranks(comm), err), err);
    if (status == CZ_OK)
        status = cz_comm_collect(comm, &mine, seats, sizeof mine, err);
    if (status == CZ_OK && seats && !(chosen && chosen[0]))
        omp_set_num_threads((int)count_threads(seats, cz_comm_n_ranks(comm), mine));
    free(seats);
    return status;
}
