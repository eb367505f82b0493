#include "tests/support/ranks.h"

#include <fcntl.h>
#include <omp.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/support/support.h"

#define MAX_RANKS 32
#define N_NOTES 128
#define CHILD_LIMIT_SECONDS 240

typedef struct world world;

typedef struct rank {
    world *world;
    size_t index;
    pthread_t thread;
    const cz_swap *offer; /* What it is sending, until the receiver has taken it. */
    const void *gathered; /* What it brings to an all-gather. */
    size_t gathered_nbytes;
    bool has_note[MAX_RANKS][N_NOTES]; /* From that rank, and not yet heard. */
    cz_status status;
    cz_error err;
} rank;

struct world {
    test_ranks shape;
    bool can_all_gather;
    rank_body *body;
    void *context;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    pthread_barrier_t barrier;
    rank ranks[MAX_RANKS];
};

static _Thread_local size_t sent_nbytes;
static _Thread_local size_t n_swaps;

size_t rank_n_swaps(void)
{
    return n_swaps;
}

size_t rank_sent_nbytes(void)
{
    return sent_nbytes;
}

/* The ranks are out of step, or a limit is broken, so there is no going on. */
static void require(bool holds, const char *rule)
{
    if (holds)
        return;
    fprintf(stderr, "the transport's rule was broken: %s\n", rule);
    abort();
}

static cz_status thread_all_gather(void *context, const void *mine, void *all, size_t nbytes,
                                   cz_error *err)
{
    (void)err;
    rank *self = context;
    world *w = self->world;
    require(nbytes <= w->shape.max_nbytes, "no message is larger than max_nbytes");
    self->gathered = mine;
    self->gathered_nbytes = nbytes;
    pthread_barrier_wait(&w->barrier);
    for (size_t i = 0; i < w->shape.count; i++) {
        require(w->ranks[i].gathered_nbytes == nbytes, "all ranks gather the same size");
        memcpy((char *)all + i * nbytes, w->ranks[i].gathered, nbytes);
    }
    pthread_barrier_wait(&w->barrier);
    return CZ_OK;
}

static cz_status thread_swap(void *context, const cz_swap *swap, cz_error *err)
{
    (void)err;
    rank *self = context;
    world *w = self->world;
    require(swap->send_nbytes <= w->shape.max_nbytes, "no message is larger than max_nbytes");
    sent_nbytes += swap->send_nbytes;
    n_swaps++;
    pthread_mutex_lock(&w->lock);
    self->offer = swap->send_nbytes > 0 ? swap : NULL;
    pthread_cond_broadcast(&w->changed);
    if (swap->receive_nbytes > 0) {
        rank *sender = &w->ranks[swap->from_rank];
        while (!sender->offer || sender->offer->to_rank != self->index)
            pthread_cond_wait(&w->changed, &w->lock);
        require(sender->offer->send_nbytes == swap->receive_nbytes, "both ends agree on the size");
        memcpy(swap->receive, sender->offer->send, swap->receive_nbytes);
        sender->offer = NULL;
        pthread_cond_broadcast(&w->changed);
    }
    while (self->offer)
        pthread_cond_wait(&w->changed, &w->lock);
    pthread_mutex_unlock(&w->lock);
    return CZ_OK;
}

static cz_status thread_announce(void *context, int note, cz_error *err)
{
    (void)err;
    const rank *self = context;
    world *w = self->world;
    pthread_mutex_lock(&w->lock);
    for (size_t i = 0; i < w->shape.count; i++)
        w->ranks[i].has_note[self->index][note] = i != self->index;
    pthread_mutex_unlock(&w->lock);
    return CZ_OK;
}

static cz_status thread_listen(void *context, size_t *from_rank, int *note, cz_error *err)
{
    (void)err;
    rank *self = context;
    pthread_mutex_lock(&self->world->lock);
    bool *first = memchr(self->has_note, true, sizeof self->has_note);
    if (first) {
        const size_t place = (size_t)((char *)first - (char *)self->has_note);
        *from_rank = place / N_NOTES;
        *note = (int)(place % N_NOTES);
        *first = false;
    }
    pthread_mutex_unlock(&self->world->lock);
    return CZ_OK;
}

static void *run_rank(void *argument)
{
    rank *self = argument;
    const world *w = self->world;
    cz_transport transport = CZ_TRANSPORT_INIT;
    transport.rank = self->index;
    transport.n_ranks = w->shape.count;
    transport.max_nbytes = w->shape.max_nbytes;
    transport.context = self;
    transport.all_gather = w->can_all_gather ? thread_all_gather : NULL;
    transport.swap = thread_swap;
    transport.announce = thread_announce;
    transport.listen = thread_listen;

    cz_comm *comm = NULL;
    omp_set_num_threads(1);
    require(cz_comm_create(&transport, &comm, NULL) == CZ_OK, "a communicator can be made");
    self->status = w->body(comm, w->context, &self->err);
    cz_comm_destroy(comm);
    return NULL;
}

static cz_status run_world(test_ranks ranks, bool can_all_gather, rank_body *body, void *context,
                           cz_error *err)
{
    world w = {
        .shape = {ranks.count, ranks.max_nbytes ? ranks.max_nbytes : CZ_GIB},
        .can_all_gather = can_all_gather,
        .body = body,
        .context = context,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .changed = PTHREAD_COND_INITIALIZER,
    };
    assert_in_range(ranks.count, 1, MAX_RANKS);
    pthread_barrier_init(&w.barrier, NULL, (unsigned)ranks.count);
    for (size_t i = 0; i < ranks.count; i++)
        w.ranks[i] = (rank){.world = &w, .index = i};
    for (size_t i = 0; i < ranks.count; i++)
        require(pthread_create(&w.ranks[i].thread, NULL, run_rank, &w.ranks[i]) == 0,
                "a thread can be started");
    for (size_t i = 0; i < ranks.count; i++)
        pthread_join(w.ranks[i].thread, NULL);
    pthread_barrier_destroy(&w.barrier);

    const rank *first = &w.ranks[0];
    for (size_t i = 1; i < ranks.count; i++) {
        const rank *other = &w.ranks[i];
        if (other->status != first->status ||
            (first->status != CZ_OK && strcmp(other->err.message, first->err.message) != 0))
            test_fail("rank 0 ended with %d \"%s\", but rank %zu with %d \"%s\"", first->status,
                      first->err.message, i, other->status, other->err.message);
    }
    *err = first->err;
    return first->status;
}

cz_status run_ranks(test_ranks ranks, rank_body *body, void *context, cz_error *err)
{
    return run_world(ranks, true, body, context, err);
}

cz_status run_ranks_on_swaps(test_ranks ranks, rank_body *body, void *context, cz_error *err)
{
    return run_world(ranks, false, body, context, err);
}

void hang(void)
{
    for (;;)
        pause();
}

cz_status set_short_timeout(cz_comm *comm, cz_error *err)
{
    cz_timeout timeout = CZ_TIMEOUT_INIT;
    timeout.seconds = 1;
    return cz_comm_set_timeout(comm, &timeout, err);
}

const char *run_ranks_in_child(size_t count, rank_body *body, void *context, int expected_status)
{
    const char *path = scratch_file("stderr", "");
    const pid_t child = fork();
    assert_true(child >= 0);
    if (child == 0) {
        cz_error err;
        alarm(CHILD_LIMIT_SECONDS);
        dup2(open(path, O_WRONLY | O_CLOEXEC), STDERR_FILENO);
        if (run_ranks_on_swaps((test_ranks){.count = count}, body, context, &err) == CZ_OK)
            _exit(0);
        dprintf(STDERR_FILENO, "%s", err.message);
        _exit(2);
    }
    int status = 0;
    assert_int_equal(waitpid(child, &status, 0), child);
    const char *text = read_file(path, NULL);
    if (!WIFEXITED(status) || WEXITSTATUS(status) != expected_status)
        test_fail("the ranks ended with wait status %d: %s", status, text);
    return text;
}
