/* Whether a launcher started the tasks that MPI knows of. Tasks that MPI does not join would each
 * train alone, on the same rows and into the same folder. */
#ifndef CZ_TOOLS_ZERO_TRAIN_TASK_COUNT_H
#define CZ_TOOLS_ZERO_TRAIN_TASK_COUNT_H

#include "core/error.h"

/* Hides the launcher of a lone Slurm task, which thus needs no MPI and is free to use --nproc. */
void cz_forget_lone_task(void);

/* `n_ranks` is MPI's count, and `nproc` the flag's value or 0. */
cz_status cz_check_task_count(size_t n_ranks, size_t nproc, cz_error *err);

/* Hides the launcher from the mpirun of --nproc, which would try to use its other hosts. */
void cz_forget_launcher(void);

#endif
