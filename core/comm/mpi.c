/* The MPI transport. It is all of libczero_mpi, and uses only libczero's public API. */
#include <czero/mpi.h>

#include <mpi.h>
#include <stdlib.h>

#include "core/comm/launcher.h"
#include "core/error.h"

typedef struct mpi_world {
    MPI_Comm comm;  /* A duplicate, so that our messages never meet the program's. */
    MPI_Comm notes; /* Another, for empty messages whose tags are the notes. */
    bool started_here;
} mpi_world;

static cz_status check(int code, cz_error *err)
{
    if (code == MPI_SUCCESS)
        return CZ_OK;
    char reason[MPI_MAX_ERROR_STRING] = "";
    int length = 0;
    MPI_Error_string(code, reason, &length);
    return cz_fail(err, CZ_ERR_COMM, "MPI failed: %s; check that all ranks are alive and connected",
                   reason);
}

static cz_status mpi_all_gather(void *context, const void *mine, void *all, size_t nbytes,
                                cz_error *err)
{
    const mpi_world *world = context;
    const int count = (int)nbytes;
    return check(MPI_Allgather(mine, count, MPI_BYTE, all, count, MPI_BYTE, world->comm), err);
}

static cz_status mpi_swap(void *context, const cz_swap *swap, cz_error *err)
{
    const mpi_world *world = context;
    const int to = swap->send_nbytes > 0 ? (int)swap->to_rank : MPI_PROC_NULL;
    const int from = swap->receive_nbytes > 0 ? (int)swap->from_rank : MPI_PROC_NULL;
    return check(MPI_Sendrecv(swap->send, (int)swap->send_nbytes, MPI_BYTE, to, 0, swap->receive,
                              (int)swap->receive_nbytes, MPI_BYTE, from, 0, world->comm,
                              MPI_STATUS_IGNORE),
                 err);
}

static cz_status mpi_announce(void *context, int note, cz_error *err)
{
    const mpi_world *world = context;
    int rank = 0;
    int n_ranks = 0;
    CZ_TRY(check(MPI_Comm_rank(world->notes, &rank), err));
    CZ_TRY(check(MPI_Comm_size(world->notes, &n_ranks), err));
    /* NOLINTNEXTLINE(clang-analyzer-optin.mpi.MPI-Checker): it knows no MPI_Request_free(). */
    for (int distance = 1; distance < n_ranks; distance++) {
        /* A rank that cannot be reached must not keep the note from the rest. */
        MPI_Request request;
        const int to = (rank + distance) % n_ranks;
        if (MPI_Isend(NULL, 0, MPI_BYTE, to, note, world->notes, &request) == MPI_SUCCESS)
            MPI_Request_free(&request);
    }
    return CZ_OK;
}

static cz_status mpi_listen(void *context, size_t *from_rank, int *note, cz_error *err)
{
    const mpi_world *world = context;
    int has_come = 0;
    MPI_Status found;
    CZ_TRY(check(MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, world->notes, &has_come, &found), err));
    if (!has_come)
        return CZ_OK;
    *from_rank = (size_t)found.MPI_SOURCE;
    *note = found.MPI_TAG;
    return check(MPI_Recv(NULL, 0, MPI_BYTE, found.MPI_SOURCE, found.MPI_TAG, world->notes,
                          MPI_STATUS_IGNORE),
                 err);
}

static void mpi_close(void *context)
{
    mpi_world *world = context;
    int finalized = 0;
    MPI_Finalized(&finalized);
    if (!finalized && world->notes != MPI_COMM_NULL)
        MPI_Comm_free(&world->notes);
    if (!finalized && world->comm != MPI_COMM_NULL)
        MPI_Comm_free(&world->comm);
    if (!finalized && world->started_here)
        MPI_Finalize();
    free(world);
}

static cz_status join(mpi_world *world, cz_transport *transport, cz_error *err)
{
    int started = 0;
    MPI_Initialized(&started);
    int granted = 0;
    if (!started) {
        CZ_TRY(check(MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &granted), err));
        world->started_here = true;
    }
    int rank = 0;
    int n_ranks = 0;
    CZ_TRY(check(MPI_Comm_dup(MPI_COMM_WORLD, &world->comm), err));
    CZ_TRY(check(MPI_Comm_set_errhandler(world->comm, MPI_ERRORS_RETURN), err));
    CZ_TRY(check(MPI_Comm_dup(world->comm, &world->notes), err));
    CZ_TRY(check(MPI_Query_thread(&granted), err));
    CZ_TRY(check(MPI_Comm_rank(world->comm, &rank), err));
    CZ_TRY(check(MPI_Comm_size(world->comm, &n_ranks), err));
    transport->rank = (size_t)rank;
    transport->n_ranks = (size_t)n_ranks;
    transport->context = world;
    transport->all_gather = mpi_all_gather;
    transport->swap = mpi_swap;
    transport->close = mpi_close;
    if (granted == MPI_THREAD_MULTIPLE) {
        transport->announce = mpi_announce;
        transport->listen = mpi_listen;
    }
    return CZ_OK;
}

bool cz_mpi_is_launched(void)
{
    int started = 0;
    MPI_Initialized(&started);
    return started || cz_has_launcher();
}

cz_status cz_comm_create_world(cz_comm **out, cz_error *err)
{
    *out = NULL;
    cz_transport transport = CZ_TRANSPORT_INIT;
    if (!cz_mpi_is_launched())
        return cz_comm_create(&transport, out, err);

    mpi_world *world = malloc(sizeof *world);
    if (!world)
        return cz_fail(err, CZ_ERR_MEMORY, "out of memory while starting MPI; free some memory");
    *world = (mpi_world){.comm = MPI_COMM_NULL, .notes = MPI_COMM_NULL};
    cz_status status = join(world, &transport, err);
    if (status == CZ_OK)
        status = cz_comm_create(&transport, out, err);
    /* Ending MPI is collective, and the other ranks do not know of this failure. */
    if (status != CZ_OK)
        free(world);
    return status;
}
