/* Every pooling is the mean of some tokens of a row. A work item is some columns of one row. */
#include <string.h>

#include "train/ops/cpu/entries.h"

typedef struct pool_job {
    const cz_cpu *cpu;
    const cz_tokens *tokens;
    const cz_pool_op *op;
    const cz_pool_grads *grads;
} pool_job;

typedef struct pool_item {
    cz_slice row;    /* Its tokens. */
    cz_slice pooled; /* Those that count. */
    size_t column;
    size_t n_columns;
    cz_dtype out_dtype;
    size_t out_start;
} pool_item;

static size_t count_items(const cz_tokens *tokens, const cz_pool_op *op)
{
    return tokens->n_rows * cz_divide_up(op->width, CZ_ITEM_COLUMNS);
}

static pool_item start_item(const pool_job *pool, size_t index)
{
    const cz_pool_op *op = pool->op;
    const size_t n_across = cz_divide_up(op->width, CZ_ITEM_COLUMNS);
    const size_t row = index / n_across;
    const int32_t *row_start = &pool->tokens->row_starts[row];
    const cz_slice columns = cz_slice_of(op->width, CZ_ITEM_COLUMNS, index % n_across);
    pool_item item = {
        .row = {(size_t)row_start[0], (size_t)row_start[1]},
        .column = columns.begin,
        .n_columns = columns.end - columns.begin,
        .out_dtype = op->has_fp32_out ? CZ_FP32 : pool->cpu->activation_dtype,
        .out_start = row * op->width + columns.begin,
    };
    item.pooled.begin = op->pooling == CZ_POOL_LAST ? item.row.end - 1 : item.row.begin;
    item.pooled.end = op->pooling == CZ_POOL_FIRST ? item.row.begin + 1 : item.row.end;
    return item;
}

/* What the forward does to a sum, and the backward to the output's gradient. */
static void average_and_drop(const pool_job *pool, const pool_item *item, float *values)
{
    const float fraction = 1 / (float)(item->pooled.end - item->pooled.begin);
    const uint64_t seed = pool->tokens->seeds[item->row.begin];
    pool->cpu->vector->scale(values, fraction, item->n_columns);
    cz_cpu_drop(pool->cpu, pool->op->dropout, seed, 0, values, item->column, item->n_columns);
}

static cz_status gather(const void *job, size_t index, cz_cpu_thread *worker, cz_error *err)
{
    (void)worker, (void)err;
    const pool_job *pool = job;
    const cz_vector_kernels *vector = pool->cpu->vector;
    const cz_pool_op *op = pool->op;
    const pool_item item = start_item(pool, index);
    float sums[CZ_ITEM_COLUMNS] = {0};

    for (size_t t = item.pooled.begin; t < item.pooled.end; t++)
        vector->add(sums, op->in + t * op->width + item.column, CZ_FP32, item.n_columns);
    average_and_drop(pool, &item, sums);
    void *out = cz_element(op->out, item.out_dtype, item.out_start);
    vector->store(out, item.out_dtype, sums, item.n_columns);
    return CZ_OK;
}

cz_status cz_cpu_pool(void *context, const cz_tokens *tokens, const cz_pool_op *op, cz_error *err)
{
    const pool_job job = {context, tokens, op, NULL};
    return cz_cpu_run(context, gather, &job, count_items(tokens, op), err);
}

static cz_status spread(const void *job, size_t index, cz_cpu_thread *worker, cz_error *err)
{
    (void)worker, (void)err;
    const pool_job *pool = job;
    const pool_item item = start_item(pool, index);
    const size_t nbytes = item.n_columns * sizeof(float);
    const void *grad_out = cz_element(pool->grads->out, item.out_dtype, item.out_start);
    float grads[CZ_ITEM_COLUMNS];

    pool->cpu->vector->load(grads, grad_out, item.out_dtype, item.n_columns);
    average_and_drop(pool, &item, grads);
    for (size_t t = item.row.begin; t < item.row.end; t++) {
        float *grad_in = pool->grads->in + t * pool->op->width + item.column;
        if (t >= item.pooled.begin && t < item.pooled.end)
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
    return grads->in ? cz_cpu_run(context, spread, &job, count_items(tokens, op), err) : CZ_OK;
}
