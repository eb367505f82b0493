#include "core/task_queue.h"

#include <omp.h>

#include "core/memory.h"
#include "core/worker.h"

typedef struct task {
    cz_task_function *function;
    size_t index;
    int n_threads;
} task;

struct cz_task_queue {
    void *context;
    pthread_t thread;
    bool has_thread;

    pthread_mutex_t lock; /* Of all that follows. */
    pthread_cond_t changed;
    task *tasks; /* A ring. */
    size_t capacity;
    cz_ticket n_added;
    cz_ticket n_done;
    bool is_closing;
    cz_error failure;
};

/* It is called with the lock, and gives that up meanwhile. */
static void run_next(cz_task_queue *queue)
{
    const task next = queue->tasks[queue->n_done % queue->capacity];
    cz_error err;
    pthread_mutex_unlock(&queue->lock);
    omp_set_num_threads(next.n_threads);
    const cz_status status = next.function(queue->context, next.index, &err);
    pthread_mutex_lock(&queue->lock);
    if (status != CZ_OK)
        queue->failure = err;
}

static void *serve(void *argument)
{
    cz_task_queue *queue = argument;
    pthread_mutex_lock(&queue->lock);
    while (!queue->is_closing) {
        if (queue->n_done == queue->n_added) {
            pthread_cond_wait(&queue->changed, &queue->lock);
            continue;
        }
        if (queue->failure.status == CZ_OK)
            run_next(queue);
        queue->n_done++;
        pthread_cond_broadcast(&queue->changed);
    }
    pthread_mutex_unlock(&queue->lock);
    return NULL;
}

cz_status cz_task_queue_create(size_t capacity, void *context, cz_task_queue **out, cz_error *err)
{
    cz_task_queue *queue = NULL;
    *out = NULL;
    CZ_TRY(CZ_NEW(queue, 1, err));
    *queue = (cz_task_queue){
        .context = context,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .changed = PTHREAD_COND_INITIALIZER,
        .capacity = capacity,
    };
    cz_status status = CZ_NEW(queue->tasks, capacity, err);
    queue->has_thread = status == CZ_OK && cz_thread_start(&queue->thread, serve, queue);
    if (status == CZ_OK && !queue->has_thread)
        status = cz_fail(err, CZ_ERR_MEMORY,
                         "cannot start a thread; raise the limit on processes (ulimit -u)");
    if (status == CZ_OK)
        *out = queue;
    else
        cz_task_queue_destroy(queue);
    return status;
}

void cz_task_queue_destroy(cz_task_queue *queue)
{
    if (!queue)
        return;
    pthread_mutex_lock(&queue->lock);
    queue->is_closing = true;
    pthread_cond_broadcast(&queue->changed);
    pthread_mutex_unlock(&queue->lock);
    if (queue->has_thread)
        pthread_join(queue->thread, NULL);
    free(queue->tasks);
    free(queue);
}

cz_ticket cz_task_queue_add(cz_task_queue *queue, cz_task_function *function, size_t index)
{
    pthread_mutex_lock(&queue->lock);
    while (queue->n_added - queue->n_done == queue->capacity)
        pthread_cond_wait(&queue->changed, &queue->lock);
    queue->tasks[queue->n_added % queue->capacity] = (task){function, index, omp_get_max_threads()};
    const cz_ticket ticket = ++queue->n_added;
    pthread_cond_broadcast(&queue->changed);
    pthread_mutex_unlock(&queue->lock);
    return ticket;
}

cz_ticket cz_task_queue_last(const cz_task_queue *queue)
{
    return queue->n_added;
}

bool cz_task_queue_is_done(cz_task_queue *queue, cz_ticket ticket)
{
    pthread_mutex_lock(&queue->lock);
    const bool is_done = queue->n_done >= ticket;
    pthread_mutex_unlock(&queue->lock);
    return is_done;
}

cz_status cz_task_queue_wait(cz_task_queue *queue, cz_ticket ticket, cz_error *err)
{
    pthread_mutex_lock(&queue->lock);
    while (queue->n_done < ticket)
        pthread_cond_wait(&queue->changed, &queue->lock);
    const cz_status status = queue->failure.status;
    if (status != CZ_OK && err)
        *err = queue->failure;
    pthread_mutex_unlock(&queue->lock);
    return status;
}
