/* A local socket from each rank to the process that --nproc leaves as their parent. Through it the
 * parent knows whom to signal and how each rank ended, and no rank outlives the parent. */
#ifndef CZ_TOOLS_ZERO_TRAIN_PARENT_SOCKET_H
#define CZ_TOOLS_ZERO_TRAIN_PARENT_SOCKET_H

#include <sys/types.h>

#include "core/error.h"

/* What a rank sends: once when it connects, and once more unless it is killed. */
typedef struct cz_parent_socket_note {
    enum {
        CZ_RANK_STARTS,
        CZ_RANK_LEAVES,
        CZ_RANK_ABANDONS
    } event;
    int value; /* Its rank when it starts, and else its exit status. */
} cz_parent_socket_note;

/* In the parent. Opens the socket, and puts its address into the environment. */
cz_status cz_parent_socket_listen(int *listener, cz_error *err);
/* Returns the line to a process of this user, or -1. */
int cz_parent_socket_accept(int listener, pid_t *pid);

/* In a rank. These serve as well in a process that has no such parent. */
cz_status cz_parent_socket_connect(cz_error *err);
/* For a rank that ends together with the others. Returns the status to exit with. */
int cz_parent_socket_leave(int exit_status);
/* Exits at once, which makes mpirun end the others. A signal handler may call it. */
_Noreturn void cz_parent_socket_abandon(int exit_status);

#endif
