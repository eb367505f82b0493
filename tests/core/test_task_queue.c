#include <omp.h>
#include <pthread.h>
#include <semaphore.h>

#include "core/task_queue.h"
#include "tests/support/support.h"

#define N_TASKS 100

typedef struct journal {
    size_t indices[N_TASKS];
    size_t count;
    pthread_t thread;
    int n_threads;
    sem_t gate;
} journal;

static cz_status note(void *context, size_t index, cz_error *err)
{
    (void)err;
    journal *j = context;
    j->indices[j->count++] = index;
    j->thread = pthread_self();
    j->n_threads = omp_get_max_threads();
    return CZ_OK;
}

static cz_status fail_at_gate(void *context, size_t index, cz_error *err)
{
    journal *j = context;
    sem_wait(&j->gate);
    return cz_fail(err, CZ_ERR_IO, "task %zu failed", index);
}

static void tasks_run_in_order_with_the_callers_thread_count(void **state)
{
    (void)state;
    journal j = {0};
    cz_task_queue *queue = NULL;
    omp_set_num_threads(5);
    assert_ok(cz_task_queue_create(3, &j, &queue, &err));
    assert_ok(cz_task_queue_wait(queue, 0, &err));
    for (size_t i = 0; i < N_TASKS; i++)
        assert_int_equal(cz_task_queue_add(queue, note, i), i + 1);
    assert_ok(cz_task_queue_wait(queue, cz_task_queue_last(queue), &err));
    assert_int_equal(j.count, N_TASKS);
    for (size_t i = 0; i < N_TASKS; i++)
        assert_int_equal(j.indices[i], i);
    assert_false(pthread_equal(j.thread, pthread_self()));
    assert_int_equal(j.n_threads, 5);
    cz_task_queue_destroy(queue);
}

static void a_failure_drops_the_later_tasks(void **state)
{
    (void)state;
    journal j = {0};
    cz_task_queue *queue = NULL;
    sem_init(&j.gate, false, 0);
    assert_ok(cz_task_queue_create(4, &j, &queue, &err));
    const cz_ticket first = cz_task_queue_add(queue, note, 0);
    const cz_ticket failing = cz_task_queue_add(queue, fail_at_gate, 1);
    const cz_ticket last = cz_task_queue_add(queue, note, 2);
    assert_ok(cz_task_queue_wait(queue, first, &err));
    assert_true(cz_task_queue_is_done(queue, first));
    assert_false(cz_task_queue_is_done(queue, failing));

    sem_post(&j.gate);
    assert_fails(cz_task_queue_wait(queue, last, &err), CZ_ERR_IO, "task 1 failed");
    assert_fails(cz_task_queue_wait(queue, first, &err), CZ_ERR_IO, "task 1 failed");
    assert_int_equal(j.count, 1);
    cz_task_queue_destroy(queue);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(tasks_run_in_order_with_the_callers_thread_count),
        cmocka_unit_test(a_failure_drops_the_later_tasks),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
