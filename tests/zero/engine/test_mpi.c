/* The random runs of test_property.c, on ranks that mpirun started. */
#include <czero/mpi.h>
#include <limits.h>
#include <stdio.h>

#include "core/comm/comm.h"
#include "tests/support/support.h"
#include "tests/zero/engine/whole_run.h"

#define N_SEEDS 24

static cz_status play_seed(cz_comm *comm, uint64_t seed, cz_error *err)
{
    char dir[PATH_MAX];
    snprintf(dir, sizeof dir, "%s", scratch_folder());
    CZ_TRY(cz_comm_broadcast(comm, dir, sizeof dir, 0, err));

    const scenario s = draw_scenario(seed);
    const reference r = run_reference(&s);
    play p = {&s, &r, draw_layout(seed), NULL, 2, dir};
    p.layout.n_ranks = cz_comm_n_ranks(comm);
    /* All seeds share one communicator, whose pipeline stages are set once. */
    p.layout.pipeline_seed = 0;
    CZ_TRY(play_scenario(comm, &p, err));
    p.resume_dir = dir;
    p.last_step = N_STEPS;
    return play_scenario(comm, &p, err);
}

int main(int argc, char **argv)
{
    cz_comm *comm = NULL;
    cz_error err;
    cz_status status = cz_comm_create_world(&comm, &err);
    if (status == CZ_OK && (argc != 2 || cz_comm_n_ranks(comm) != strtoull(argv[1], NULL, 10)))
        status = cz_fail(&err, CZ_ERR_COMM, "the argument should be the number of ranks");
    for (uint64_t seed = 0; seed < N_SEEDS && status == CZ_OK; seed++) {
        status = play_seed(comm, seed, &err);
        cz_error_prefix(status, &err, "seed %llu", (unsigned long long)seed);
    }
    if (status != CZ_OK)
        fprintf(stderr, "%s\n", err.message);
    cz_comm_destroy(comm);
    return status != CZ_OK;
}
