#include "core/comm/comm.h"

#include <string.h>

#include "core/comm/internal.h"
#include "core/memory.h"
#include "core/numbers.h"

#define MIN_PIECE_NBYTES (4 * CZ_KIB)

static void free_comm(cz_comm *comm)
{
    free(comm->totals);
    free(comm->zeros);
    free(comm->rotated);
    free(comm->pieces);
    free(comm);
}

cz_status cz_comm_create(const cz_transport *transport, cz_comm **out, cz_error *err)
{
    *out = NULL;
    cz_transport own = CZ_TRANSPORT_INIT;
    CZ_TRY(cz_sized_read(&own, transport, "cz_transport", err));
    if (own.rank >= own.n_ranks || own.n_ranks > CZ_MAX_RANKS || own.max_nbytes < sizeof(double) ||
        (own.n_ranks > 1 && !own.swap))
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "the transport of rank %zu of %zu is not usable; it needs a rank below "
                       "n_ranks (at most %zu), a max_nbytes of 8 or more, and a swap function",
                       own.rank, own.n_ranks, CZ_MAX_RANKS);

    cz_comm *comm = NULL;
    cz_status status;
    CZ_TRY(CZ_NEW(comm, 1, err));
    comm->transport = own;
    comm->world = comm;
    const size_t wanted_nbytes = cz_max(own.chunk_nbytes / own.n_ranks, MIN_PIECE_NBYTES);
    comm->piece_nbytes = cz_min(wanted_nbytes, own.max_nbytes) / sizeof(double) * sizeof(double);
    CZ_TRY_CLEANUP(CZ_NEW(comm->pieces, own.n_ranks * comm->piece_nbytes, err));
    if (own.n_ranks > 1 && !own.all_gather)
        CZ_TRY_CLEANUP(CZ_NEW(comm->rotated, own.n_ranks * comm->piece_nbytes, err));
    CZ_TRY_CLEANUP(CZ_NEW(comm->zeros, comm->piece_nbytes, err));
    CZ_TRY_CLEANUP(CZ_NEW(comm->totals, comm->piece_nbytes / sizeof(uint16_t), err));
    *out = comm;
    return CZ_OK;

cleanup:
    free_comm(comm);
    return status;
}

void cz_comm_destroy(cz_comm *comm)
{
    if (!comm)
        return;
    cz_watchdog_destroy(comm->watchdog);
    if (comm->transport.close && !comm->broken)
        comm->transport.close(comm->transport.context);
    if (comm->dp_group)
        free_comm(comm->dp_group);
    free_comm(comm);
}

size_t cz_comm_rank(const cz_comm *comm)
{
    return comm->transport.rank;
}

size_t cz_comm_n_ranks(const cz_comm *comm)
{
    return comm->transport.n_ranks;
}

bool cz_comm_is_broken(const cz_comm *comm)
{
    return comm->broken;
}

uint64_t cz_comm_n_exchanges(const cz_comm *comm)
{
    return comm->world->n_exchanges;
}

bool cz_comm_break_on(cz_comm *comm, cz_status status)
{
    comm->broken |= cz_comm_n_ranks(comm) > 1 && (status == CZ_ERR_COMM || status == CZ_ERR_DEVICE);
    return comm->broken;
}

static cz_status check_unbroken(const cz_comm *comm, cz_error *err)
{
    if (!comm->broken)
        return CZ_OK;
    return cz_fail(err, CZ_ERR_COMM, "this rank has lost touch with the others; end the process");
}

cz_status cz_transport_swap(cz_comm *comm, const cz_swap *swap, cz_error *err)
{
    CZ_TRY(check_unbroken(comm, err));
    cz_watchdog_mark(comm->watchdog);
    const cz_status status = comm->transport.swap(comm->transport.context, swap, err);
    cz_watchdog_mark(comm->watchdog);
    comm->broken = status != CZ_OK;
    return status;
}

static cz_status collect_by_transport(cz_comm *comm, const void *mine, size_t nbytes, cz_error *err)
{
    cz_watchdog_mark(comm->watchdog);
    const cz_status status =
        comm->transport.all_gather(comm->transport.context, mine, comm->pieces, nbytes, err);
    cz_watchdog_mark(comm->watchdog);
    return status;
}

/* Bruck's all-gather. A rank holds the pieces of itself and of the ranks after it, and each step
 * doubles their number. */
static cz_status collect_by_swaps(cz_comm *comm, const void *mine, size_t nbytes, cz_error *err)
{
    const size_t rank = cz_comm_rank(comm);
    const size_t n_ranks = cz_comm_n_ranks(comm);
    memcpy(comm->rotated, mine, nbytes);
    for (size_t n_held = 1; n_held < n_ranks; n_held *= 2) {
        const size_t n_moved = cz_min(n_held, n_ranks - n_held);
        cz_swap swap = cz_swap_of_turn(&comm->transport, n_ranks - n_held, n_moved * nbytes);
        swap.send = comm->rotated;
        swap.receive = comm->rotated + n_held * nbytes;
        CZ_TRY(cz_comm_swap(comm, &swap, err));
    }
    const size_t upper_nbytes = (n_ranks - rank) * nbytes;
    memcpy(comm->pieces + rank * nbytes, comm->rotated, upper_nbytes);
    memcpy(comm->pieces, comm->rotated + upper_nbytes, rank * nbytes);
    return CZ_OK;
}

/* Leaves all ranks' `nbytes`, at most a piece each, side by side in the scratch area. */
static cz_status collect_pieces(cz_comm *comm, const void *mine, size_t nbytes, cz_error *err)
{
    const cz_transport *transport = &comm->transport;
    if (transport->n_ranks == 1) {
        memcpy(comm->pieces, mine, nbytes);
        return CZ_OK;
    }
    CZ_TRY(check_unbroken(comm, err));
    const cz_status status = transport->all_gather ? collect_by_transport(comm, mine, nbytes, err)
                                                   : collect_by_swaps(comm, mine, nbytes, err);
    comm->broken = status != CZ_OK;
    comm->world->n_exchanges += status == CZ_OK;
    return status;
}

cz_status cz_comm_collect(cz_comm *comm, const void *mine, void *all, size_t nbytes, cz_error *err)
{
    for (size_t done = 0; done < nbytes; done += comm->piece_nbytes) {
        const size_t count = cz_min(comm->piece_nbytes, nbytes - done);
        CZ_TRY(collect_pieces(comm, (const char *)mine + done, count, err));
        for (size_t rank = 0; rank < cz_comm_n_ranks(comm); rank++)
            memcpy((char *)all + rank * nbytes + done, comm->pieces + rank * count, count);
    }
    return CZ_OK;
}

/* Merges all ranks' bytes, with an or or else with an exclusive or. */
static cz_status merge_bytes(cz_comm *comm, unsigned char *bytes, size_t nbytes, bool is_exclusive,
                             cz_error *err)
{
    const unsigned char *all = (const unsigned char *)comm->pieces;
    for (size_t done = 0; done < nbytes; done += comm->piece_nbytes) {
        const size_t count = cz_min(comm->piece_nbytes, nbytes - done);
        unsigned char *merged = bytes + done;
        CZ_TRY(collect_pieces(comm, merged, count, err));
        memset(merged, 0, count);
        for (size_t rank = 0; rank < cz_comm_n_ranks(comm); rank++) {
            const unsigned char *given = all + rank * count;
            for (size_t i = 0; i < count; i++)
                merged[i] = is_exclusive ? merged[i] ^ given[i] : merged[i] | given[i];
        }
    }
    return CZ_OK;
}

/* In each step a rank passes on all that it has heard, twice as far. To hear of a rank twice does
 * no harm to an or. `n_flags` must fit in the scratch area. */
static cz_status disseminate(cz_comm *comm, bool *flags, size_t n_flags, cz_error *err)
{
    bool *heard = (bool *)comm->pieces;
    for (size_t distance = 1; distance < cz_comm_n_ranks(comm); distance *= 2) {
        cz_swap swap = cz_swap_of_turn(&comm->transport, distance, n_flags);
        swap.send = flags;
        swap.receive = heard;
        CZ_TRY(cz_comm_swap(comm, &swap, err));
        for (size_t i = 0; i < n_flags; i++)
            flags[i] |= heard[i];
    }
    comm->world->n_exchanges += cz_comm_n_ranks(comm) > 1;
    return CZ_OK;
}

cz_status cz_comm_any(cz_comm *comm, bool *flags, size_t n_flags, cz_error *err)
{
    /* Where bytes cost nothing beside latency, the transport's own all-gather may be faster. */
    if (n_flags * cz_comm_n_ranks(comm) <= MIN_PIECE_NBYTES)
        return merge_bytes(comm, (unsigned char *)flags, n_flags, false, err);
    const size_t scratch_nbytes = cz_comm_n_ranks(comm) * comm->piece_nbytes;
    for (size_t done = 0; done < n_flags; done += scratch_nbytes)
        CZ_TRY(disseminate(comm, flags + done, cz_min(scratch_nbytes, n_flags - done), err));
    return CZ_OK;
}

cz_status cz_comm_xor(cz_comm *comm, void *data, size_t nbytes, cz_error *err)
{
    return merge_bytes(comm, data, nbytes, true, err);
}

cz_status cz_comm_sum(cz_comm *comm, double *values, size_t n_values, cz_error *err)
{
    const double *all = (const double *)comm->pieces;
    const size_t piece_numel = comm->piece_nbytes / sizeof *values;
    for (size_t done = 0; done < n_values; done += piece_numel) {
        const size_t count = cz_min(piece_numel, n_values - done);
        CZ_TRY(collect_pieces(comm, values + done, count * sizeof *values, err));
        for (size_t i = 0; i < count; i++) {
            values[done + i] = all[i];
            for (size_t rank = 1; rank < cz_comm_n_ranks(comm); rank++)
                values[done + i] += all[rank * count + i];
        }
    }
    return CZ_OK;
}

cz_status cz_comm_find_dissent(cz_comm *comm, uint64_t value, size_t *rank, cz_error *err)
{
    const uint64_t *all = (const uint64_t *)comm->pieces;
    CZ_TRY(collect_pieces(comm, &value, sizeof value, err));
    *rank = 0;
    for (size_t other = 1; other < cz_comm_n_ranks(comm) && *rank == 0; other++)
        *rank = all[other] == all[0] ? 0 : other;
    return CZ_OK;
}

cz_status cz_comm_swap(cz_comm *comm, const cz_swap *swap, cz_error *err)
{
    const size_t max_nbytes = comm->transport.max_nbytes;
    cz_swap rest = *swap;
    while (rest.send_nbytes > 0 || rest.receive_nbytes > 0) {
        cz_swap part = rest;
        part.send_nbytes = cz_min(rest.send_nbytes, max_nbytes);
        part.receive_nbytes = cz_min(rest.receive_nbytes, max_nbytes);
        CZ_TRY(cz_transport_swap(comm, &part, err));
        rest.send_nbytes -= part.send_nbytes;
        rest.receive_nbytes -= part.receive_nbytes;
        if (rest.send_nbytes > 0)
            rest.send = (const char *)rest.send + max_nbytes;
        if (rest.receive_nbytes > 0)
            rest.receive = (char *)rest.receive + max_nbytes;
    }
    return CZ_OK;
}

cz_status cz_comm_move(cz_comm *comm, const void *src, size_t from, void *dst, size_t to,
                       size_t nbytes, cz_error *err)
{
    const size_t rank = cz_comm_rank(comm);
    if (from == to && rank == from)
        memmove(dst, src, nbytes);
    if (from == to)
        return CZ_OK;
    const cz_swap swap = {src, rank == from ? nbytes : 0, to, dst, rank == to ? nbytes : 0, from};
    return cz_comm_swap(comm, &swap, err);
}

/* A binomial tree: in each step, every rank that has the data sends it to one that has not. */
cz_status cz_comm_broadcast(cz_comm *comm, void *data, size_t nbytes, size_t root, cz_error *err)
{
    const size_t n_ranks = cz_comm_n_ranks(comm);
    const size_t rank = cz_comm_rank(comm);
    const size_t place = rank >= root ? rank - root : rank + n_ranks - root;
    for (size_t n_holders = 1; n_holders < n_ranks; n_holders *= 2) {
        cz_swap swap = cz_swap_of_turn(&comm->transport, n_holders, nbytes);
        swap.send = swap.receive = data;
        if (place >= n_holders || place + n_holders >= n_ranks)
            swap.send_nbytes = 0;
        if (place < n_holders || place >= 2 * n_holders)
            swap.receive_nbytes = 0;
        CZ_TRY(cz_comm_swap(comm, &swap, err));
    }
    return CZ_OK;
}

cz_status cz_comm_agree(cz_comm *comm, cz_status status, cz_error *err)
{
    const size_t n_ranks = cz_comm_n_ranks(comm);
    const char *failed = comm->pieces;
    const char mine = (char)(status != CZ_OK);
    if (status != CZ_OK && cz_comm_break_on(comm, status))
        return status;
    CZ_TRY(collect_pieces(comm, &mine, 1, err));
    const char *first = memchr(failed, 1, n_ranks);
    if (!first)
        return CZ_OK;
    const size_t root = (size_t)(first - failed);
    const bool all_failed = !memchr(failed, 0, n_ranks);

    cz_error shared = {0};
    if (cz_comm_rank(comm) == root) {
        cz_error_set(&shared, status, "%s", err ? err->message : "failed without a message");
        if (!all_failed)
            cz_error_prefix(status, &shared, "rank %zu", root);
    }
    CZ_TRY(cz_comm_broadcast(comm, &shared, sizeof shared, root, err));
    return cz_fail(err, shared.status, "%s", shared.message);
}

/* A data-parallel group's transport has the whole communicator as its context. */
static cz_status swap_in_group(void *context, const cz_swap *swap, cz_error *err)
{
    cz_comm *comm = context;
    const size_t first_rank = cz_comm_rank(comm) - cz_comm_rank(comm->dp_group);
    cz_swap shifted = *swap;
    shifted.to_rank += first_rank;
    shifted.from_rank += first_rank;
    return cz_transport_swap(comm, &shifted, err);
}

cz_status cz_check_stages(size_t n_ranks, size_t n_stages, cz_error *err)
{
    if (n_stages == 0 || n_stages > CZ_MAX_PIPELINE_STAGES)
        return cz_fail(err, CZ_ERR_CONFIG, "a pipeline has 1 to %zu stages, not %zu",
                       CZ_MAX_PIPELINE_STAGES, n_stages);
    if (n_ranks % n_stages != 0)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "%zu pipeline stages cannot share %zu rank%s equally; start a multiple of "
                       "%zu ranks",
                       n_stages, n_ranks, n_ranks == 1 ? "" : "s", n_stages);
    return CZ_OK;
}

cz_status cz_comm_set_stages(cz_comm *comm, size_t n_stages, cz_error *err)
{
    CZ_TRY(cz_check_stages(cz_comm_n_ranks(comm), n_stages, err));
    if (n_stages == cz_comm_n_pipeline_stages(comm))
        return CZ_OK;
    if (comm->dp_group)
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "the communicator has %zu stages already; make a new one for %zu",
                       cz_comm_n_pipeline_stages(comm), n_stages);
    cz_transport transport = CZ_TRANSPORT_INIT;
    transport.n_ranks = cz_comm_n_ranks(comm) / n_stages;
    transport.rank = cz_comm_rank(comm) % transport.n_ranks;
    transport.max_nbytes = comm->transport.max_nbytes;
    transport.chunk_nbytes = comm->transport.chunk_nbytes;
    transport.context = comm;
    transport.swap = swap_in_group;
    CZ_TRY(cz_comm_create(&transport, &comm->dp_group, err));
    comm->dp_group->world = comm;
    return CZ_OK;
}

cz_comm *cz_comm_data_parallel(cz_comm *comm)
{
    return comm->dp_group ? comm->dp_group : comm;
}

size_t cz_comm_n_pipeline_stages(const cz_comm *comm)
{
    return comm->dp_group ? cz_comm_n_ranks(comm) / cz_comm_n_ranks(comm->dp_group) : 1;
}

size_t cz_comm_stage(const cz_comm *comm)
{
    return comm->dp_group ? cz_comm_rank(comm) / cz_comm_n_ranks(comm->dp_group) : 0;
}
