/* --nproc: starting this program again as several ranks, through mpirun.
 *
 * The ranks get the command line through their environment, since mpirun would take parts of it,
 * such as ":" or "--mca", for its own. */
#ifndef CZ_TOOLS_ZERO_TRAIN_LAUNCH_H
#define CZ_TOOLS_ZERO_TRAIN_LAUNCH_H

#include "core/error.h"

/* Starts the ranks, passes signals on to them, and leaves their exit status in `*exit_status`. They
 * report their own errors; this fails if they cannot start, or if one is killed. Then exit. */
cz_status cz_launch_ranks(size_t n_ranks, int argc, char *const *argv, int *exit_status,
                          cz_error *err);

typedef struct cz_command_line {
    int argc;
    char **argv;    /* Release it with free(). NULL if cz_launch_ranks() did not start us. */
    size_t columns; /* Of the terminal on the launcher's stderr, or 0 if that is none. */
} cz_command_line;

/* In a rank: what the launcher was called with. */
cz_status cz_launcher_command_line(cz_command_line *out, cz_error *err);

#endif
