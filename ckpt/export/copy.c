#include "ckpt/export/copy.h"

#include <pthread.h>
#include <string.h>

#include "ckpt/export/sink.h"
#include "core/dtype.h"
#include "core/memory.h"

#define N_BATCHES 8

/* The bulk of a copy's memory. Only what is used is ever touched. */
typedef struct buffers {
    cz_sink sink;
    cz_export_batch ring[N_BATCHES];
} buffers;

typedef struct copier {
    const cz_out_plan *plan;
    const cz_export_extras *extras;
    buffers *buffers;
    cz_export_batch *batch; /* The batch that is being filled. */
    size_t done_nbytes;
    bool wants_thread;
    bool has_thread;
    pthread_t thread;

    /* The lock guards the rest. Batches [n_written, n_filled) are the writer's. */
    pthread_mutex_t lock;
    pthread_cond_t changed;
    size_t n_filled;
    size_t n_written;
    bool is_ending;
    cz_status write_status;
    cz_error write_error;
} copier;

cz_status cz_export_check_stop(const cz_export_extras *extras, cz_error *err)
{
    if (extras->stop && *extras->stop)
        return cz_fail(err, CZ_ERR_IO, "interrupted; nothing was written");
    return CZ_OK;
}

static void *write_batches(void *state)
{
    copier *c = state;
    pthread_mutex_lock(&c->lock);
    while (c->write_status == CZ_OK && (c->n_written < c->n_filled || !c->is_ending)) {
        if (c->n_written == c->n_filled) {
            pthread_cond_wait(&c->changed, &c->lock);
            continue;
        }
        const cz_export_batch *batch = &c->buffers->ring[c->n_written % N_BATCHES];
        pthread_mutex_unlock(&c->lock);
        const cz_status status = cz_sink_write(&c->buffers->sink, batch, &c->write_error);
        pthread_mutex_lock(&c->lock);
        c->write_status = status;
        c->n_written++;
        /* Waking the reader for every batch would cost the slower side a system call each. */
        if (status != CZ_OK || c->n_filled - c->n_written <= N_BATCHES / 2)
            pthread_cond_signal(&c->changed);
    }
    pthread_mutex_unlock(&c->lock);
    return NULL;
}

static cz_status forward_write_status(const copier *c, cz_error *err)
{
    if (c->write_status != CZ_OK && err)
        *err = c->write_error;
    return c->write_status;
}

/* Gives the batch to the writer, and waits for a free one. */
static cz_status hand_over(copier *c, cz_error *err)
{
    pthread_mutex_lock(&c->lock);
    c->n_filled++;
    if (c->n_filled - c->n_written >= N_BATCHES / 2)
        pthread_cond_signal(&c->changed);
    while (c->write_status == CZ_OK && c->n_filled - c->n_written == N_BATCHES)
        pthread_cond_wait(&c->changed, &c->lock);
    const cz_status status = forward_write_status(c, err);
    pthread_mutex_unlock(&c->lock);
    CZ_TRY(status);
    c->batch = &c->buffers->ring[c->n_filled % N_BATCHES];
    return CZ_OK;
}

static cz_status end_thread(copier *c, cz_status status, cz_error *err)
{
    pthread_mutex_lock(&c->lock);
    c->is_ending = true;
    pthread_cond_signal(&c->changed);
    pthread_mutex_unlock(&c->lock);
    pthread_join(c->thread, NULL);
    return status != CZ_OK ? status : forward_write_status(c, err);
}

static void tell_progress(const copier *c)
{
    if (c->extras->progress)
        c->extras->progress(c->extras->context, c->done_nbytes, c->plan->read_nbytes);
}

static cz_status submit(copier *c, cz_error *err)
{
    CZ_TRY(c->has_thread ? hand_over(c, err) : cz_sink_write(&c->buffers->sink, c->batch, err));
    c->batch->n_pieces = 0;
    c->batch->nbytes = 0;
    tell_progress(c);
    return cz_export_check_stop(c->extras, err);
}

/* The thread starts once one batch is not enough. Where none can be had, the caller writes. */
static cz_status submit_full(copier *c, cz_error *err)
{
    if (c->wants_thread)
        c->has_thread = pthread_create(&c->thread, NULL, write_batches, c) == 0;
    c->wants_thread = false;
    return submit(c, err);
}

/* The elements of the next piece. It ends at a round offset in the file where it can, since the
 * page cache then takes it in large blocks. */
static size_t piece_numel(const cz_out_tensor *tensor, size_t begin, size_t numel, size_t max_numel)
{
    const size_t width = cz_dtype_nbytes(tensor->dtype);
    const size_t past_numel = (tensor->offset / width + begin) % max_numel;
    return cz_min(numel, max_numel - past_numel);
}

static cz_status visit(void *state, const cz_entry *entry, size_t begin, size_t numel,
                       cz_error *err)
{
    copier *c = state;
    cz_table *table = c->plan->table;
    cz_out_tensor *tensor = c->plan->by_entry[cz_table_index(table, entry)];
    const size_t width = cz_max(cz_dtype_nbytes(entry->dtype), cz_dtype_nbytes(tensor->dtype));
    for (size_t count = 0; numel > 0; begin += count, numel -= count) {
        count = piece_numel(tensor, begin, numel, CZ_EXPORT_BATCH_NBYTES / width);
        if (c->batch->n_pieces == CZ_EXPORT_BATCH_MAX_PIECES ||
            cz_round_up(c->batch->nbytes, width) + count * width > CZ_EXPORT_BATCH_NBYTES)
            CZ_TRY(submit_full(c, err));
        cz_export_batch *batch = c->batch;
        const size_t start = cz_round_up(batch->nbytes, width);
        CZ_TRY(cz_table_read(table, entry, begin, count, entry->dtype, batch->data + start, err));
        batch->pieces[batch->n_pieces++] =
            (cz_export_batch_piece){tensor, begin, count, batch->data + start};
        batch->nbytes = start + count * width;
        c->done_nbytes += count * cz_dtype_nbytes(tensor->dtype);
    }
    return CZ_OK;
}

static cz_status copy_all(copier *c, cz_error *err)
{
    tell_progress(c);
    CZ_TRY(cz_table_walk(c->plan->table, CZ_ROLE_WEIGHT, &(cz_visitor){visit, c}, err));
    /* A gap would read as zeros, and go unnoticed. */
    if (c->done_nbytes != c->plan->read_nbytes)
        return cz_fail(err, CZ_ERR_FORMAT,
                       "%s gave %zu bytes of weights, and its shapes need %zu; check it with "
                       "zero_ckpt verify",
                       cz_table_name(c->plan->table), c->done_nbytes, c->plan->read_nbytes);
    return submit(c, err);
}

cz_status cz_export_copy(const cz_fs *fs, const cz_out_plan *plan, const cz_export_extras *extras,
                         bool will_sync, size_t *n_overflows, cz_error *err)
{
    void *pages = NULL;
    CZ_TRY(cz_pages_alloc(sizeof(buffers), &pages, err));
    buffers *b = pages;
    memset(&b->sink, 0, offsetof(cz_sink, converted));
    b->sink.plan = plan;
    b->sink.will_sync = will_sync;
    b->ring[0].n_pieces = 0;
    b->ring[0].nbytes = 0;
    copier c = {.plan = plan,
                .extras = extras,
                .buffers = b,
                .batch = &b->ring[0],
                .wants_thread = !fs->is_serial,
                .lock = PTHREAD_MUTEX_INITIALIZER,
                .changed = PTHREAD_COND_INITIALIZER};

    cz_status status = copy_all(&c, err);
    if (c.has_thread)
        status = end_thread(&c, status, err);
    *n_overflows = b->sink.n_overflows;
    pthread_cond_destroy(&c.changed);
    pthread_mutex_destroy(&c.lock);
    cz_pages_free(pages, sizeof(buffers));
    return status;
}
