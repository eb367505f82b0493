#include "core/device/disk_queue.h"

#include <assert.h>
#include <liburing.h>
#include <unistd.h>

#include "core/device/disk.h"
#include "core/memory.h"
#include "core/numbers.h"

#define DEPTH 256
/* A request is cut into pieces for the kernel to work on side by side. A very large one gets
 * larger pieces, so that it does not fill the queue and make the caller wait. */
#define MIN_PIECE_NBYTES (2 * CZ_MIB)
#define MAX_PIECE_NBYTES CZ_GIB
#define PIECES_PER_REQUEST 16
#define RETRY_MICROSECONDS 1000

struct cz_disk_queue {
    cz_disk_file *file;
    struct io_uring ring;
    int refusal;
    cz_disk_request pieces[DEPTH]; /* Those with bytes are under way. */
    size_t n_pieces;
    size_t n_pieces_of_tag[CZ_DISK_N_TAGS];
    cz_error first_error[CZ_DISK_N_TAGS];
};

cz_status cz_disk_queue_create(cz_disk_file *file, cz_disk_queue **out, cz_error *err)
{
    CZ_TRY(CZ_NEW(*out, 1, err));
    (*out)->file = file;
    (*out)->refusal = -io_uring_queue_init(DEPTH, &(*out)->ring, 0);
    return CZ_OK;
}

void cz_disk_queue_destroy(cz_disk_queue *queue)
{
    if (!queue)
        return;
    for (size_t tag = 0; tag < CZ_DISK_N_TAGS; tag++)
        cz_disk_queue_finish(queue, tag, NULL);
    if (queue->refusal == 0)
        io_uring_queue_exit(&queue->ring);
    free(queue);
}

int cz_disk_queue_refusal(const cz_disk_queue *queue)
{
    return queue->refusal;
}

/* What follows the first `skipped_nbytes` of a request. */
static cz_disk_request rest_of(const cz_disk_request *request, size_t skipped_nbytes)
{
    cz_disk_request rest = *request;
    rest.offset += skipped_nbytes;
    rest.nbytes -= skipped_nbytes;
    if (rest.dst)
        rest.dst = (char *)rest.dst + skipped_nbytes;
    else
        rest.src = (const char *)rest.src + skipped_nbytes;
    return rest;
}

static void transfer_now(cz_disk_queue *queue, const cz_disk_request *request)
{
    cz_error *err = &queue->first_error[request->tag];
    if (err->status != CZ_OK)
        return;
    if (request->dst)
        cz_disk_file_read(queue->file, request->offset, request->dst, request->nbytes, err);
    else
        cz_disk_file_write(queue->file, request->offset, request->src, request->nbytes, err);
}

/* The kernel may stop a piece short, interrupt it, or cancel it because its thread has ended. So
 * whatever is left is done at once, which also tells a real failure from those. */
static void complete_one(cz_disk_queue *queue)
{
    struct io_uring_cqe *completion = NULL;
    while (io_uring_peek_cqe(&queue->ring, &completion) != 0) {
        /* This fails only for a signal or a passing lack of memory. To give up would leave the
         * kernel writing to memory that the caller takes back. */
        if (io_uring_submit_and_wait(&queue->ring, 1) < 0)
            usleep(RETRY_MICROSECONDS);
    }
    cz_disk_request *piece = io_uring_cqe_get_data(completion);
    const cz_disk_request rest = rest_of(piece, completion->res < 0 ? 0 : (size_t)completion->res);
    io_uring_cqe_seen(&queue->ring, completion);
    transfer_now(queue, &rest);

    piece->nbytes = 0;
    queue->n_pieces--;
    queue->n_pieces_of_tag[piece->tag]--;
}

static void add_piece(cz_disk_queue *queue, const cz_disk_request *piece)
{
    if (queue->n_pieces == DEPTH)
        complete_one(queue);
    cz_disk_request *slot = queue->pieces;
    while (slot->nbytes > 0)
        slot++;
    *slot = *piece;
    queue->n_pieces++;
    queue->n_pieces_of_tag[piece->tag]++;

    struct io_uring_sqe *entry = io_uring_get_sqe(&queue->ring);
    assert(entry); /* The ring has one for each slot. */
    const int handle = cz_disk_file_handle(queue->file);
    if (piece->dst)
        io_uring_prep_read(entry, handle, piece->dst, (unsigned)piece->nbytes, piece->offset);
    else
        io_uring_prep_write(entry, handle, piece->src, (unsigned)piece->nbytes, piece->offset);
    io_uring_sqe_set_data(entry, slot);
}

void cz_disk_queue_start(cz_disk_queue *queue, const cz_disk_request *request)
{
    assert(request->tag < CZ_DISK_N_TAGS);
    if (queue->refusal != 0) {
        transfer_now(queue, request);
        return;
    }
    const size_t share = cz_divide_up(request->nbytes, PIECES_PER_REQUEST);
    const size_t piece_nbytes = cz_min(cz_round_up(share, MIN_PIECE_NBYTES), MAX_PIECE_NBYTES);
    for (size_t done = 0; done < request->nbytes; done += piece_nbytes) {
        cz_disk_request piece = rest_of(request, done);
        piece.nbytes = cz_min(piece.nbytes, piece_nbytes);
        add_piece(queue, &piece);
    }
    io_uring_submit(&queue->ring); /* What it does not take now, complete_one() submits again. */
}

cz_status cz_disk_queue_finish(cz_disk_queue *queue, size_t tag, cz_error *err)
{
    assert(tag < CZ_DISK_N_TAGS);
    while (queue->n_pieces_of_tag[tag] > 0)
        complete_one(queue);
    cz_error *failure = &queue->first_error[tag];
    const cz_status status = failure->status;
    failure->status = CZ_OK;
    return status == CZ_OK ? CZ_OK : cz_fail(err, status, "%s", failure->message);
}
