/* Ranks from MPI. This header belongs to a library of its own, czero_mpi. */
#ifndef CZERO_MPI_H
#define CZERO_MPI_H

#include <czero/comm.h>

/* Whether mpirun or srun started this process, or the program has started MPI. */
CZ_API bool cz_mpi_is_launched(void);

/* Collective. Under mpirun or srun, joins all ranks of the job; it starts MPI unless the program
 * has, and then cz_comm_destroy() ends it. Without a launcher, gives one rank and no MPI.
 * A timeout can name the hung rank only under MPI_THREAD_MULTIPLE, which this asks for. */
CZ_API cz_status cz_comm_create_world(cz_comm **out, cz_error *err);

#endif
