/* What can be known of MPI's launchers without MPI. */
#ifndef CZ_CORE_COMM_LAUNCHER_H
#define CZ_CORE_COMM_LAUNCHER_H

#include <stdbool.h>
#include <stdlib.h>

/* Set by Open MPI's mpirun, by launchers that speak PMIx, and by those that speak PMI. */
static inline bool cz_has_launcher(void)
{
    return getenv("OMPI_COMM_WORLD_SIZE") || getenv("PMIX_RANK") || getenv("PMI_RANK");
}

#endif
