/* What the parent of --nproc does while its ranks run: it passes signals on, and sees them out. */
#ifndef CZ_TOOLS_ZERO_TRAIN_SUPERVISE_H
#define CZ_TOOLS_ZERO_TRAIN_SUPERVISE_H

#include <signal.h>

#include "core/error.h"

/* The signals that must be blocked from before mpirun starts. */
sigset_t cz_supervised_signals(void);

/* Returns once mpirun and all ranks have ended, with the ranks' exit status. Fails, and names it,
 * if one of them died. `listener` is that of cz_parent_socket_listen(). */
cz_status cz_supervise(pid_t mpirun, int listener, size_t n_ranks, int *exit_status, cz_error *err);

/* The exit status of the child if it could not become mpirun. */
#define CZ_EXIT_NO_MPIRUN 127

#endif
