#include "tools/zero_train/task_count.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "core/text.h"

/* 0 unless the variable holds a count. */
static size_t count_in(const char *variable)
{
    const char *text = getenv(variable);
    return text && text[strspn(text, "0123456789")] == '\0' ? strtoull(text, NULL, 10) : 0;
}

static bool is_under_mpirun(void)
{
    return getenv("OMPI_COMM_WORLD_SIZE") != NULL;
}

static void unset_all(const char *prefix)
{
    /* From the end, since unsetenv() moves the later entries. */
    size_t count = 0;
    while (environ[count])
        count++;
    while (count-- > 0) {
        char name[256];
        const char *entry = environ[count];
        if (entry && cz_starts_with(entry, prefix)) {
            snprintf(name, sizeof name, "%.*s", (int)strcspn(entry, "="), entry);
            unsetenv(name);
        }
    }
}

void cz_forget_lone_task(void)
{
    /* Another MPI's launcher may run inside such a task, and then gives its own count. */
    if (count_in("SLURM_STEP_NUM_TASKS") != 1 || is_under_mpirun() || count_in("PMI_SIZE") > 1)
        return;
    unset_all("PMIX_");
    unset_all("PMI_");
}

void cz_forget_launcher(void)
{
    unset_all("SLURM_");
    unsetenv("WORLD_SIZE");
}

cz_status cz_check_task_count(size_t n_ranks, size_t nproc, cz_error *err)
{
    const size_t n_tasks = count_in("SLURM_STEP_NUM_TASKS");
    /* In an allocation, mpirun runs as a lone task, and starts one daemon a host as tasks. */
    const bool counts_daemons = is_under_mpirun() && n_tasks == count_in("SLURM_STEP_NUM_NODES");
    if (n_tasks > 1 && n_tasks != n_ranks && !counts_daemons)
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "srun started %zu tasks (SLURM_STEP_NUM_TASKS), but MPI counts %zu; use "
                       "`srun --mpi=pmix` without --nproc, or mpirun in place of srun",
                       n_tasks, n_ranks);

    const size_t pmi_size = is_under_mpirun() ? 0 : count_in("PMI_SIZE");
    if (pmi_size > 1 && pmi_size != n_ranks)
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "the launcher started %zu tasks (PMI_SIZE), but MPI counts %zu, so they are "
                       "from different MPIs; use Open MPI's mpirun, or build czero with this MPI",
                       pmi_size, n_ranks);

    const size_t world_size = count_in("WORLD_SIZE");
    const bool starts_ranks = n_ranks == 1 && nproc > 1;
    if (world_size > 0 && world_size != n_ranks && !(starts_ranks && world_size == nproc))
        return cz_fail(
            err, CZ_ERR_ARGUMENT,
            "WORLD_SIZE is %zu, but MPI counts %zu; start the ranks with --nproc, mpirun "
            "or `srun --mpi=pmix` rather than with torchrun or deepspeed, and unset "
            "WORLD_SIZE",
            world_size, n_ranks);
    return CZ_OK;
}
