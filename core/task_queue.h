/* Tasks that run in order on one lasting thread, which leads OpenMP threads of its own: as many as
 * the caller has. After a task has failed, the later ones are dropped. */
#ifndef CZ_CORE_TASK_QUEUE_H
#define CZ_CORE_TASK_QUEUE_H

#include "core/error.h"

typedef struct cz_task_queue cz_task_queue;
typedef cz_status cz_task_function(void *context, size_t index, cz_error *err);

/* Stands for a task and all before it. 0 stands for none. */
typedef uint64_t cz_ticket;

cz_status cz_task_queue_create(size_t capacity, void *context, cz_task_queue **out, cz_error *err);
/* Waits for the task that runs, and drops the others. Accepts NULL. */
void cz_task_queue_destroy(cz_task_queue *queue);

/* Waits only while `capacity` tasks are queued. */
cz_ticket cz_task_queue_add(cz_task_queue *queue, cz_task_function *function, size_t index);
cz_ticket cz_task_queue_last(const cz_task_queue *queue);

bool cz_task_queue_is_done(cz_task_queue *queue, cz_ticket ticket);

/* Fails if any task has failed by then. What the tasks wrote may be read from then on. */
cz_status cz_task_queue_wait(cz_task_queue *queue, cz_ticket ticket, cz_error *err);

#endif
