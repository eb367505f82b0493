/* A task is one query head of one row, all in fp32. It takes a tile of queries at a time, against
 * the keys that any of them sees, so it never holds more than that strip of the attention matrix.
 */
#include <assert.h>
#include <math.h>
#include <string.h>

#include "train/ops/cpu/entries.h"

#define TILE_QUERIES ((size_t)64)

enum {
    QUERIES,
    KEYS,
    VALUES,
    N_PARTS
};

typedef struct attention_job {
    const cz_cpu *cpu;
    const cz_tokens *tokens;
    const cz_attention_op *op;
    const cz_attention_grads *grads;
} attention_job;

typedef struct head_task {
    const attention_job *job;
    size_t head;
    size_t first_token;
    size_t length;
    size_t width;
    /* Each is [length, width]. */
    float *parts[N_PARTS];
    float *part_grads[N_PARTS];
    float *out; /* In the backward, its gradient. */
    /* Each is [a tile's queries, their keys]. */
    float *weights;
    float *weight_grads;
} head_task;

/* Some queries of a row, and the keys that they see. */
typedef struct tile {
    cz_part queries;
    cz_part keys;
} tile;

static size_t scratch_numel(size_t row_length, size_t head_width)
{
    return row_length * ((2 * N_PARTS + 1) * head_width + 2 * TILE_QUERIES);
}

/* Where query heads share keys and values, each leaves its share of their gradients in the shared
 * room, as [n_tokens, 2, n_heads, head_width] in fp32, and a second pass adds those up in order. */
static size_t shares_nbytes(size_t n_tokens, size_t n_heads, size_t head_width)
{
    return n_tokens * 2 * n_heads * head_width * sizeof(float);
}

cz_cpu_room cz_cpu_attention_room(const cz_op_sizes *sizes)
{
    cz_cpu_room room = {.scratch_numel = scratch_numel(sizes->row_length, sizes->head_width)};
    if (sizes->n_kv_heads < sizes->n_heads)
        room.shared_nbytes = shares_nbytes(sizes->n_tokens, sizes->n_heads, sizes->head_width);
    return room;
}

static size_t group_size(const cz_attention_op *op)
{
    return op->n_heads / op->n_kv_heads;
}

static size_t size_of(cz_part part)
{
    return part.end - part.begin;
}

/* One head of a tensor that has several for each token. */
typedef struct head_lines {
    void *data; /* The batch's first token's. */
    cz_dtype dtype;
    size_t stride;
} head_lines;

/* The queries, keys or values that go with a query head, or their gradients. */
static head_lines in_qkv(const attention_job *job, const void *qkv, size_t part, size_t head)
{
    const cz_attention_op *op = job->op;
    const cz_dtype dtype = job->cpu->activation_dtype;
    if (part != QUERIES)
        head = op->n_heads + (part - KEYS) * op->n_kv_heads + head / group_size(op);
    return (head_lines){cz_element(qkv, dtype, head * op->head_width), dtype,
                        (op->n_heads + 2 * op->n_kv_heads) * op->head_width};
}

static head_lines in_out(const attention_job *job, const void *out, size_t head)
{
    const cz_attention_op *op = job->op;
    const cz_dtype dtype = job->cpu->activation_dtype;
    return (head_lines){cz_element(out, dtype, head * op->head_width), dtype,
                        op->n_heads * op->head_width};
}

static head_lines in_shares(const attention_job *job, size_t part, size_t head)
{
    const cz_attention_op *op = job->op;
    float *shares = job->cpu->shared;
    return (head_lines){shares + ((part - KEYS) * op->n_heads + head) * op->head_width, CZ_FP32,
                        2 * op->n_heads * op->head_width};
}

static void *line_of(head_lines lines, size_t token)
{
    return cz_element(lines.data, lines.dtype, token * lines.stride);
}

static void load_head(const head_task *task, float *dst, head_lines src)
{
    const cz_vector_kernels *vector = task->job->cpu->vector;
    for (size_t i = 0; i < task->length; i++)
        vector->load(dst + i * task->width, line_of(src, task->first_token + i), src.dtype,
                     task->width);
}

static void store_head(const head_task *task, head_lines dst, const float *src)
{
    const cz_vector_kernels *vector = task->job->cpu->vector;
    for (size_t i = 0; i < task->length; i++)
        vector->store(line_of(dst, task->first_token + i), dst.dtype, src + i * task->width,
                      task->width);
}

static head_task start_task(const attention_job *job, size_t index, float *scratch)
{
    const int32_t *row_start = &job->tokens->row_starts[index / job->op->n_heads];
    head_task task = {
        .job = job,
        .head = index % job->op->n_heads,
        .first_token = (size_t)row_start[0],
        .length = (size_t)(row_start[1] - row_start[0]),
        .width = job->op->head_width,
    };
    assert(scratch_numel(task.length, task.width) <= job->cpu->reserved.scratch_numel);
    const size_t numel = task.length * task.width;
    for (size_t part = 0; part < N_PARTS; part++) {
        task.parts[part] = scratch + part * numel;
        task.part_grads[part] = scratch + (N_PARTS + part) * numel;
        load_head(&task, task.parts[part], in_qkv(job, job->op->qkv, part, task.head));
    }
    task.out = scratch + 2 * numel * N_PARTS;
    task.weights = task.out + numel;
    task.weight_grads = task.weights + TILE_QUERIES * task.length;
    return task;
}

static cz_operand matrix(const float *data, size_t stride, bool transposed)
{
    return (cz_operand){data, CZ_FP32, stride, transposed};
}

static cz_part keys_seen_by(const head_task *task, size_t query)
{
    const cz_attention_op *op = task->job->op;
    if (op->is_bidirectional)
        return (cz_part){0, task->length};
    const size_t n_seen = op->window > 0 ? cz_min(op->window, query + 1) : query + 1;
    return (cz_part){query + 1 - n_seen, query + 1};
}

static tile tile_of(const head_task *task, size_t index)
{
    const cz_part queries = cz_part_of(task->length, TILE_QUERIES, index);
    const cz_part keys = {keys_seen_by(task, queries.begin).begin,
                          keys_seen_by(task, queries.end - 1).end};
    return (tile){queries, keys};
}

/* strip = factor * by_query by_key', each for the tile's part, as in the next two. */
static cz_status fill_strip(const head_task *task, tile at, float *strip, float factor,
                            const float *by_query, const float *by_key, cz_error *err)
{
    const size_t width = task->width;
    const cz_cpu_gemm_args product = {size_of(at.queries), size_of(at.keys), width,
                                      matrix(by_query + at.queries.begin * width, width, false),
                                      matrix(by_key + at.keys.begin * width, width, true)};
    return cz_matmul_small(&product, factor, strip, size_of(at.keys), false, err);
}

/* by_query = factor * strip by_key */
static cz_status sum_over_keys(const head_task *task, tile at, float *by_query, float factor,
                               const float *strip, const float *by_key, cz_error *err)
{
    const size_t width = task->width;
    const cz_cpu_gemm_args product = {size_of(at.queries), width, size_of(at.keys),
                                      matrix(strip, size_of(at.keys), false),
                                      matrix(by_key + at.keys.begin * width, width, false)};
    return cz_matmul_small(&product, factor, by_query + at.queries.begin * width, width, false,
                           err);
}

/* by_key += factor * strip' by_query */
static cz_status add_over_queries(const head_task *task, tile at, float *by_key, float factor,
                                  const float *strip, const float *by_query, cz_error *err)
{
    const size_t width = task->width;
    const cz_cpu_gemm_args product = {size_of(at.keys), width, size_of(at.queries),
                                      matrix(strip, size_of(at.keys), true),
                                      matrix(by_query + at.queries.begin * width, width, false)};
    return cz_matmul_small(&product, factor, by_key + at.keys.begin * width, width, true, err);
}

static float *log_sum_of(const head_task *task, size_t query)
{
    const attention_job *job = task->job;
    return &job->op->lse[task->head * job->tokens->n_tokens + task->first_token + query];
}

/* Zeroes what a query does not see in its line of a strip, and returns where the rest starts. */
static float *mask_line(const head_task *task, tile at, float *strip, size_t query)
{
    const cz_part seen = keys_seen_by(task, query);
    float *line = strip + (query - at.queries.begin) * size_of(at.keys);
    float *first = line + (seen.begin - at.keys.begin);
    memset(line, 0, (seen.begin - at.keys.begin) * sizeof *line);
    memset(first + size_of(seen), 0, (at.keys.end - seen.end) * sizeof *line);
    return first;
}

/* Applies dropout to what a query sees of its line. */
static void drop(const head_task *task, size_t query, float *values)
{
    const attention_job *job = task->job;
    const uint64_t seed = job->tokens->seeds[task->first_token + query];
    const cz_part seen = keys_seen_by(task, query);
    cz_cpu_drop(job->cpu, job->op->dropout, seed, task->head, values, seen.begin, size_of(seen));
}

static cz_status attend_tile(const head_task *task, tile at, cz_error *err)
{
    const cz_vector_kernels *vector = task->job->cpu->vector;
    CZ_TRY(fill_strip(task, at, task->weights, task->job->op->scale, task->parts[QUERIES],
                      task->parts[KEYS], err));
    for (size_t query = at.queries.begin; query < at.queries.end; query++) {
        const size_t n = size_of(keys_seen_by(task, query));
        float *weights = mask_line(task, at, task->weights, query);
        const float largest = vector->max(weights, n);
        const float sum = vector->exp_sum(weights, largest, n);
        *log_sum_of(task, query) = largest + logf(sum);
        vector->scale(weights, 1 / sum, n);
        drop(task, query, weights);
    }
    return sum_over_keys(task, at, task->out, 1, task->weights, task->parts[VALUES], err);
}

static cz_status attend(const void *job, size_t index, cz_cpu_thread *worker, cz_error *err)
{
    const head_task task = start_task(job, index, worker->scratch);
    for (size_t i = 0; i < cz_divide_up(task.length, TILE_QUERIES); i++)
        CZ_TRY(attend_tile(&task, tile_of(&task, i), err));
    store_head(&task, in_out(job, task.job->op->out, task.head), task.out);
    return CZ_OK;
}

cz_status cz_cpu_attention(void *context, const cz_tokens *tokens, const cz_attention_op *op,
                           cz_error *err)
{
    const attention_job job = {context, tokens, op, NULL};
    return cz_cpu_run(context, attend, &job, tokens->n_rows * op->n_heads, err);
}

static cz_status attend_tile_backward(const head_task *task, tile at, cz_error *err)
{
    const cz_vector_kernels *vector = task->job->cpu->vector;
    const float scale = task->job->op->scale;
    float *const *parts = task->parts;
    float *const *part_grads = task->part_grads;

    CZ_TRY(fill_strip(task, at, task->weights, scale, parts[QUERIES], parts[KEYS], err));
    CZ_TRY(fill_strip(task, at, task->weight_grads, 1, task->out, parts[VALUES], err));
    for (size_t query = at.queries.begin; query < at.queries.end; query++) {
        const size_t n = size_of(keys_seen_by(task, query));
        float *weights = mask_line(task, at, task->weights, query);
        float *grads = mask_line(task, at, task->weight_grads, query);
        /* A large log sum is coarse in fp32, so the weights are made to sum to 1 again. */
        const float sum = vector->exp_sum(weights, *log_sum_of(task, query), n);
        vector->scale(weights, 1 / sum, n);
        drop(task, query, grads);
        vector->softmax_backward(grads, weights, n);
        drop(task, query, weights);
    }
    const float *score_grads = task->weight_grads;
    CZ_TRY(sum_over_keys(task, at, part_grads[QUERIES], scale, score_grads, parts[KEYS], err));
    CZ_TRY(add_over_queries(task, at, part_grads[KEYS], scale, score_grads, parts[QUERIES], err));
    return add_over_queries(task, at, part_grads[VALUES], 1, task->weights, task->out, err);
}

static cz_status attend_backward(const void *job, size_t index, cz_cpu_thread *worker,
                                 cz_error *err)
{
    const head_task task = start_task(job, index, worker->scratch);
    const cz_attention_grads *grads = task.job->grads;
    load_head(&task, task.out, in_out(job, grads->out, task.head));
    for (size_t part = KEYS; part <= VALUES; part++)
        memset(task.part_grads[part], 0, task.length * task.width * sizeof(float));
    for (size_t i = 0; i < cz_divide_up(task.length, TILE_QUERIES); i++)
        CZ_TRY(attend_tile_backward(&task, tile_of(&task, i), err));

    for (size_t part = 0; part < N_PARTS; part++) {
        const bool is_share = part != QUERIES && group_size(task.job->op) > 1;
        const head_lines dst =
            is_share ? in_shares(job, part, task.head) : in_qkv(job, grads->qkv, part, task.head);
        store_head(&task, dst, task.part_grads[part]);
    }
    return CZ_OK;
}

/* Adds up the shares of the group that starts with query head `head`. */
static void add_group(const attention_job *job, cz_part tokens, size_t part, size_t head)
{
    const cz_vector_kernels *vector = job->cpu->vector;
    const size_t width = job->op->head_width;
    const head_lines shares = in_shares(job, part, head);
    const head_lines dst = in_qkv(job, job->grads->qkv, part, head);
    for (size_t t = tokens.begin; t < tokens.end; t++) {
        float *sums = line_of(shares, t);
        for (size_t i = 1; i < group_size(job->op); i++)
            vector->add(sums, sums + i * width, CZ_FP32, width);
        vector->store(line_of(dst, t), dst.dtype, sums, width);
    }
}

static cz_status add_shares(const void *job, size_t index, cz_cpu_thread *worker, cz_error *err)
{
    (void)worker, (void)err;
    const attention_job *attention = job;
    const cz_attention_op *op = attention->op;
    const cz_part tokens = cz_part_of(attention->tokens->n_tokens, CZ_TASK_TOKENS, index);
    for (size_t part = KEYS; part <= VALUES; part++) {
        for (size_t head = 0; head < op->n_heads; head += group_size(op))
            add_group(attention, tokens, part, head);
    }
    return CZ_OK;
}

cz_status cz_cpu_attention_backward(void *context, const cz_tokens *tokens,
                                    const cz_attention_op *op, const cz_attention_grads *grads,
                                    cz_error *err)
{
    cz_cpu *cpu = context;
    const attention_job job = {cpu, tokens, op, grads};
    const bool has_shares = group_size(op) > 1;
    if (!grads->qkv)
        return CZ_OK;
    assert(!has_shares || shares_nbytes(tokens->n_tokens, op->n_heads, op->head_width) <=
                              cpu->reserved.shared_nbytes);

    CZ_TRY(cz_cpu_run(cpu, attend_backward, &job, tokens->n_rows * op->n_heads, err));
    if (!has_shares)
        return CZ_OK;
    return cz_cpu_run(cpu, add_shares, &job, cz_divide_up(tokens->n_tokens, CZ_TASK_TOKENS), err);
}
