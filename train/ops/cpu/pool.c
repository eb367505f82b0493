/* Every pooling is the mean of some tokens of a row. A task is some columns of one row. */
#include <string.h>

#include "train/ops/cpu/entries.h"

typedef struct pool_job {
    const cz_cpu *cpu;
    const cz_tokens *tokens;
    const cz_pool_op *op;
    const cz_pool_grads *grads;
} pool_job;

typedef struct pool_task {
    cz_part row;    /* Its tokens. */
    cz_part pooled; /* Those that count. */
    size_t column;
    size_t n_columns;
    cz_dtype out_dtype;
    size_t out_start;
} pool_task;

static size_t count_tasks(const cz_tokens *tokens, const cz_pool_op *op)
{
    return tokens->n_rows * cz_divide_up(op->width, CZ_TASK_COLUMNS);
}

static pool_task start_task(const pool_job *pool, size_t index)
{
    const cz_pool_op *op = pool->op;
    const size_t n_across = cz_divide_up(op->width, CZ_TASK_COLUMNS);
    const size_t row = index / n_across;
    const int32_t *row_start = &pool->tokens->row_starts[row];
    const cz_part columns = cz_part_of(op->width, CZ_TASK_COLUMNS, index % n_across);
    pool_task task = {
        .row = {(size_t)row_start[0], (size_t)row_start[1]},
        .column = columns.begin,
        .n_columns = columns.end - columns.begin,
        .out_dtype = op->has_fp32_out ? CZ_FP32 : pool->cpu->activation_dtype,
        .out_start = row * op->width + columns.begin,
    };
    task.pooled.begin = op->pooling == CZ_POOL_LAST ? task.row.end - 1 : task.row.begin;
    task.pooled.end = op->pooling == CZ_POOL_FIRST ? task.row.begin + 1 : task.row.end;
    return task;
}

/* What the forward does to a sum, and the backward to the output's gradient. */
static void average_and_drop(const pool_job *pool, const pool_task *task, float *values)
{
    const float share = 1 / (float)(task->pooled.end - task->pooled.begin);
    const uint64_t seed = pool->tokens->seeds[task->row.begin];
    pool->cpu->vector->scale(values, share, task->n_columns);
    cz_cpu_drop(pool->cpu, pool->op->dropout, seed, 0, values, task->column, task->n_columns);
}

static cz_status gather(const void *job, size_t index, cz_cpu_thread *worker, cz_error *err)
{
    (void)worker, (void)err;
    const pool_job *pool = job;
    const cz_vector_kernels *vector = pool->cpu->vector;
    const cz_pool_op *op = pool->op;
    const pool_task task = start_task(pool, index);
    float sums[CZ_TASK_COLUMNS] = {0};

    for (size_t t = task.pooled.begin; t < task.pooled.end; t++)
        vector->add(sums, op->in + t * op->width + task.column, CZ_FP32, task.n_columns);
    average_and_drop(pool, &task, sums);
    void *out = cz_element(op->out, task.out_dtype, task.out_start);
    vector->store(out, task.out_dtype, sums, task.n_columns);
    return CZ_OK;
}

cz_status cz_cpu_pool(void *context, const cz_tokens *tokens, const cz_pool_op *op, cz_error *err)
{
    const pool_job job = {context, tokens, op, NULL};
    return cz_cpu_run(context, gather, &job, count_tasks(tokens, op), err);
}

static cz_status spread(const void *job, size_t index, cz_cpu_thread *worker, cz_error *err)
{
    (void)worker, (void)err;
    const pool_job *pool = job;
    const pool_task task = start_task(pool, index);
    const size_t nbytes = task.n_columns * sizeof(float);
    const void *grad_out = cz_element(pool->grads->out, task.out_dtype, task.out_start);
    float grads[CZ_TASK_COLUMNS];

    pool->cpu->vector->load(grads, grad_out, task.out_dtype, task.n_columns);
    average_and_drop(pool, &task, grads);
    for (size_t t = task.row.begin; t < task.row.end; t++) {
        float *grad_in = pool->grads->in + t * pool->op->width + task.column;
        if (t >= task.pooled.begin && t < task.pooled.end)
            memcpy(grad_in, grads, nbytes);
        else
            memset(grad_in, 0, nbytes);
    }
    return CZ_OK;
}

cz_status cz_cpu_pool_backward(void *context, const cz_tokens *tokens, const cz_pool_op *op,
                               const cz_pool_grads *grads, cz_error *err)
{
    const pool_job job = {context, tokens, op, grads};
    return grads->in ? cz_cpu_run(context, spread, &job, count_tasks(tokens, op), err) : CZ_OK;
}
