#include "tools/zero_train/parent_socket.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "core/system.h"

#define ADDRESS_VARIABLE "CZ_LAUNCH_ADDRESS"

static atomic_int line_to_parent = -1;

/* An abstract address is no file, so nothing is left of it. */
static struct sockaddr_un address_of(const char *name)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%s", name);
    return address;
}

cz_status cz_parent_socket_listen(int *listener, cz_error *err)
{
    char name[32];
    snprintf(name, sizeof name, "czero-%016" PRIx64, cz_unique_id());
    const struct sockaddr_un address = address_of(name);
    *listener = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (*listener >= 0 && bind(*listener, (const struct sockaddr *)&address, sizeof address) == 0 &&
        listen(*listener, SOMAXCONN) == 0 && setenv(ADDRESS_VARIABLE, name, true) == 0)
        return CZ_OK;
    return cz_fail(err, CZ_ERR_COMM,
                   "--nproc cannot open a local socket: %s; start the ranks with mpirun instead",
                   strerror(errno));
}

int cz_parent_socket_accept(int listener, pid_t *pid)
{
    const int line = accept4(listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (line < 0)
        return -1;
    struct ucred peer = {0};
    socklen_t nbytes = sizeof peer;
    if (getsockopt(line, SOL_SOCKET, SO_PEERCRED, &peer, &nbytes) != 0 || peer.pid <= 0 ||
        peer.uid != geteuid()) {
        close(line);
        return -1;
    }
    *pid = peer.pid;
    return line;
}

static bool tell_parent(cz_parent_socket_note note)
{
    const int line = line_to_parent;
    return line >= 0 && send(line, &note, sizeof note, MSG_NOSIGNAL) == (ssize_t)sizeof note;
}

cz_status cz_parent_socket_connect(cz_error *err)
{
    const char *name = getenv(ADDRESS_VARIABLE);
    const char *rank = getenv("OMPI_COMM_WORLD_RANK");
    if (!name || !rank)
        return CZ_OK;
    const struct sockaddr_un address = address_of(name);
    const int line = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    line_to_parent = line;
    /* The parent never writes, so the only event on the line is its end, and that kills us. */
    if (line >= 0 && connect(line, (const struct sockaddr *)&address, sizeof address) == 0 &&
        fcntl(line, F_SETOWN, getpid()) == 0 && fcntl(line, F_SETSIG, SIGKILL) == 0 &&
        fcntl(line, F_SETFL, O_ASYNC) == 0 &&
        tell_parent((cz_parent_socket_note){CZ_RANK_STARTS, (int)strtol(rank, NULL, 10)}))
        return CZ_OK;
    return cz_fail(err, CZ_ERR_COMM,
                   "rank %s cannot reach the process that started it: %s; if that still runs, "
                   "start the ranks with mpirun instead of --nproc",
                   rank, strerror(errno));
}

int cz_parent_socket_leave(int exit_status)
{
    /* Another status than 0 would have mpirun kill the ranks that are still on their way out. */
    return tell_parent((cz_parent_socket_note){CZ_RANK_LEAVES, exit_status}) ? 0 : exit_status;
}

void cz_parent_socket_abandon(int exit_status)
{
    tell_parent((cz_parent_socket_note){CZ_RANK_ABANDONS, exit_status});
    _exit(exit_status);
}
