/* A work item is one query head of one row. It takes a tile of queries at a time, against the keys
 * that any of them sees, so it never holds more than that strip of the attention matrix. Sums and
 * the softmax are fp32, and so are the matmuls' operands unless the CPU has its own for bf16. */
#include <assert.h>
#include <math.h>
#include <string.h>

#include "train/ops/cpu/entries.h"

#define TILE_QUERIES ((size_t)64)

enum {
    QUERIES,
    KEYS,
    VALUES,
    N_KINDS
};

typedef struct attention_job {
    const cz_cpu *cpu;
    const cz_tokens *tokens;
    const cz_attention_op *op;
    const cz_attention_grads *grads;
} attention_job;

typedef struct head_item {
    const attention_job *job;
    size_t head;
    size_t first_token;
    size_t length;
    size_t width;
    cz_dtype dtype; /* Of the matmuls' operands. */
    /* Each is [length, width]. */
    void *qkv[N_KINDS];
    float *qkv_grads[N_KINDS];
    void *out; /* In fp32. In the backward, its gradient, as an operand. */
    /* Each is [a tile's queries, their keys]. */
    float *weights;
    float *weight_grads;
    void *rounded; /* One of those in bf16. */
    float *room;   /* For a matmul of bf16. */
} head_item;

/* Some queries of a row, and the keys that they see. */
typedef struct tile {
    cz_slice queries;
    cz_slice keys;
} tile;

static size_t room_numel(size_t row_length, size_t head_width)
{
    return cz_max(cz_matmul_avx512_room(0, cz_max(row_length, head_width)),
                  cz_matmul_avx512_room(row_length, TILE_QUERIES));
}

static size_t scratch_numel(size_t row_length, size_t head_width)
{
    return room_numel(row_length, head_width) +
           row_length * ((2 * N_KINDS + 1) * head_width + 3 * TILE_QUERIES);
}

/* Where query heads share keys and values, each leaves its partial sums of their gradients in the
 * shared memory, as [n_tokens, 2, n_heads, head_width] in fp32. A second pass adds the partial sums
 * in order. */
static size_t partials_nbytes(size_t n_tokens, size_t n_heads, size_t head_width)
{
    return n_tokens * 2 * n_heads * head_width * sizeof(float);
}

cz_cpu_room cz_cpu_attention_room(const cz_op_sizes *sizes)
{
    cz_cpu_room room = {.scratch_numel = scratch_numel(sizes->row_length, sizes->head_width)};
    if (sizes->n_kv_heads < sizes->n_heads)
        room.shared_nbytes = partials_nbytes(sizes->n_tokens, sizes->n_heads, sizes->head_width);
    return room;
}

static size_t group_size(const cz_attention_op *op)
{
    return op->n_heads / op->n_kv_heads;
}

static size_t size_of(cz_slice slice)
{
    return slice.end - slice.begin;
}

/* One head of a tensor that has several for each token. */
typedef struct head_lines {
    void *data; /* This head of the batch's first token. */
    cz_dtype dtype;
    size_t stride;
} head_lines;

/* The queries, keys or values that go with a query head, or their gradients. */
static head_lines in_qkv(const attention_job *job, const void *qkv, size_t kind, size_t head)
{
    const cz_attention_op *op = job->op;
    const cz_dtype dtype = job->cpu->activation_dtype;
    if (kind != QUERIES)
        head = op->n_heads + (kind - KEYS) * op->n_kv_heads + head / group_size(op);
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

static head_lines in_partials(const attention_job *job, size_t kind, size_t head)
{
    const cz_attention_op *op = job->op;
    float *partials = job->cpu->shared;
    return (head_lines){partials + ((kind - KEYS) * op->n_heads + head) * op->head_width, CZ_FP32,
                        2 * op->n_heads * op->head_width};
}

static void *line_of(head_lines lines, size_t token)
{
    return cz_element(lines.data, lines.dtype, token * lines.stride);
}

static void load_head(const head_item *item, void *dst, head_lines src)
{
    const cz_vector_kernels *vector = item->job->cpu->vector;
    for (size_t i = 0; i < item->length; i++) {
        void *to = cz_element(dst, item->dtype, i * item->width);
        const void *from = line_of(src, item->first_token + i);
        if (item->dtype == CZ_FP32)
            vector->load(to, from, src.dtype, item->width);
        else
            memcpy(to, from, item->width * cz_dtype_nbytes(item->dtype));
    }
}

static void store_head(const head_item *item, head_lines dst, const float *src)
{
    const cz_vector_kernels *vector = item->job->cpu->vector;
    for (size_t i = 0; i < item->length; i++)
        vector->store(line_of(dst, item->first_token + i), dst.dtype, src + i * item->width,
                      item->width);
}

static head_item start_item(const attention_job *job, size_t index, float *scratch)
{
    const int32_t *row_start = &job->tokens->row_starts[index / job->op->n_heads];
    head_item item = {
        .job = job,
        .head = index % job->op->n_heads,
        .first_token = (size_t)row_start[0],
        .length = (size_t)(row_start[1] - row_start[0]),
        .width = job->op->head_width,
    };
    assert(scratch_numel(item.length, item.width) <= job->cpu->reserved.scratch_numel);
    const size_t numel = item.length * item.width;
    item.dtype = job->cpu->own_matmul ? job->cpu->activation_dtype : CZ_FP32;
    item.room = scratch;
    scratch += room_numel(item.length, item.width);
    for (size_t kind = 0; kind < N_KINDS; kind++) {
        item.qkv[kind] = scratch + kind * numel;
        item.qkv_grads[kind] = scratch + (N_KINDS + kind) * numel;
        load_head(&item, item.qkv[kind], in_qkv(job, job->op->qkv, kind, item.head));
    }
    item.out = scratch + 2 * numel * N_KINDS;
    item.weights = scratch + (2 * N_KINDS + 1) * numel;
    item.weight_grads = item.weights + TILE_QUERIES * item.length;
    item.rounded = item.weight_grads + TILE_QUERIES * item.length;
    return item;
}

/* A head's queries, keys or the like, from the first of `lines` on. */
static cz_operand from_line(const head_item *item, const void *head, cz_slice lines,
                            bool transposed)
{
    return (cz_operand){cz_element(head, item->dtype, lines.begin * item->width), item->dtype,
                        item->width, transposed};
}

/* The result lasts until the next call. */
static cz_operand as_operand(const head_item *item, tile at, const float *strip)
{
    const size_t n_keys = size_of(at.keys);
    if (item->dtype == CZ_FP32)
        return (cz_operand){strip, CZ_FP32, n_keys, false};
    item->job->cpu->vector->store(item->rounded, CZ_BF16, strip, size_of(at.queries) * n_keys);
    return (cz_operand){item->rounded, CZ_BF16, n_keys, false};
}

static cz_status multiply(const head_item *item, const cz_cpu_gemm_args *gemm, float factor,
                          float *out, bool add, cz_error *err)
{
    if (item->dtype == CZ_FP32)
        return cz_matmul_small(gemm, factor, out, add, err);
    const cz_gemm_result destination = {out, CZ_FP32, gemm->n, add};
    item->job->cpu->own_matmul(gemm, factor, NULL, destination, item->room);
    return CZ_OK;
}

static cz_slice keys_seen_by(const head_item *item, size_t query)
{
    const cz_attention_op *op = item->job->op;
    if (op->is_bidirectional)
        return (cz_slice){0, item->length};
    const size_t n_seen = op->window > 0 ? cz_min(op->window, query + 1) : query + 1;
    return (cz_slice){query + 1 - n_seen, query + 1};
}

static tile tile_of(const head_item *item, size_t index)
{
    const cz_slice queries = cz_slice_of(item->length, TILE_QUERIES, index);
    const cz_slice keys = {keys_seen_by(item, queries.begin).begin,
                           keys_seen_by(item, queries.end - 1).end};
    return (tile){queries, keys};
}

/* strip = factor * by_query by_key', where `by_query` and `by_key` stand for the tile's lines of
 * them, as in the next two functions. */
static cz_status fill_strip(const head_item *item, tile at, float *strip, float factor,
                            const void *by_query, const void *by_key, cz_error *err)
{
    const cz_cpu_gemm_args gemm = {size_of(at.queries), size_of(at.keys), item->width,
                                   from_line(item, by_query, at.queries, false),
                                   from_line(item, by_key, at.keys, true)};
    return multiply(item, &gemm, factor, strip, false, err);
}

/* by_query = factor * strip by_key */
static cz_status sum_over_keys(const head_item *item, tile at, float *by_query, float factor,
                               cz_operand strip, const void *by_key, cz_error *err)
{
    const cz_cpu_gemm_args gemm = {size_of(at.queries), item->width, size_of(at.keys), strip,
                                   from_line(item, by_key, at.keys, false)};
    return multiply(item, &gemm, factor, by_query + at.queries.begin * item->width, false, err);
}

/* by_key += factor * strip' by_query */
static cz_status add_over_queries(const head_item *item, tile at, float *by_key, float factor,
                                  cz_operand strip, const void *by_query, cz_error *err)
{
    strip.transposed = true;
    const cz_cpu_gemm_args gemm = {size_of(at.keys), item->width, size_of(at.queries), strip,
                                   from_line(item, by_query, at.queries, false)};
    return multiply(item, &gemm, factor, by_key + at.keys.begin * item->width, true, err);
}

static float *lse_of(const head_item *item, size_t query)
{
    const attention_job *job = item->job;
    return &job->op->lse[item->head * job->tokens->n_tokens + item->first_token + query];
}

/* Zeroes what a query does not see in its line of a strip, and returns where the rest starts. */
static float *mask_line(const head_item *item, tile at, float *strip, size_t query)
{
    const cz_slice seen = keys_seen_by(item, query);
    float *line = strip + (query - at.queries.begin) * size_of(at.keys);
    float *first = line + (seen.begin - at.keys.begin);
    memset(line, 0, (seen.begin - at.keys.begin) * sizeof *line);
    memset(first + size_of(seen), 0, (at.keys.end - seen.end) * sizeof *line);
    return first;
}

/* Applies dropout to what a query sees of its line. */
static void drop(const head_item *item, size_t query, float *values)
{
    const attention_job *job = item->job;
    const uint64_t seed = job->tokens->seeds[item->first_token + query];
    const cz_slice seen = keys_seen_by(item, query);
    cz_cpu_drop(job->cpu, job->op->dropout, seed, item->head, values, seen.begin, size_of(seen));
}

static cz_status attend_tile(const head_item *item, tile at, cz_error *err)
{
    const cz_vector_kernels *vector = item->job->cpu->vector;
    CZ_TRY(fill_strip(item, at, item->weights, item->job->op->scale, item->qkv[QUERIES],
                      item->qkv[KEYS], err));
    for (size_t query = at.queries.begin; query < at.queries.end; query++) {
        const size_t n = size_of(keys_seen_by(item, query));
        float *weights = mask_line(item, at, item->weights, query);
        const float largest = vector->max(weights, n);
        const float sum = vector->exp_sum(weights, largest, n);
        *lse_of(item, query) = largest + logf(sum);
        vector->scale(weights, 1 / sum, n);
        drop(item, query, weights);
    }
    const cz_operand weights = as_operand(item, at, item->weights);
    return sum_over_keys(item, at, item->out, 1, weights, item->qkv[VALUES], err);
}

static cz_status attend(const void *job, size_t index, cz_cpu_thread *worker, cz_error *err)
{
    const head_item item = start_item(job, index, worker->scratch);
    for (size_t i = 0; i < cz_divide_up(item.length, TILE_QUERIES); i++)
        CZ_TRY(attend_tile(&item, tile_of(&item, i), err));
    store_head(&item, in_out(job, item.job->op->out, item.head), item.out);
    return CZ_OK;
}

cz_status cz_cpu_attention(void *context, const cz_tokens *tokens, const cz_attention_op *op,
                           cz_error *err)
{
    const attention_job job = {context, tokens, op, NULL};
    return cz_cpu_run(context, attend, &job, tokens->n_rows * op->n_heads, err);
}

static cz_status attend_tile_backward(const head_item *item, tile at, cz_error *err)
{
    const cz_vector_kernels *vector = item->job->cpu->vector;
    const float scale = item->job->op->scale;
    void *const *qkv = item->qkv;
    float *const *qkv_grads = item->qkv_grads;

    CZ_TRY(fill_strip(item, at, item->weights, scale, qkv[QUERIES], qkv[KEYS], err));
    CZ_TRY(fill_strip(item, at, item->weight_grads, 1, item->out, qkv[VALUES], err));
    for (size_t query = at.queries.begin; query < at.queries.end; query++) {
        const size_t n = size_of(keys_seen_by(item, query));
        float *weights = mask_line(item, at, item->weights, query);
        float *grads = mask_line(item, at, item->weight_grads, query);
        /* A large lse is coarse in fp32, so the weights are made to sum to 1 again. */
        const float sum = vector->exp_sum(weights, *lse_of(item, query), n);
        vector->scale(weights, 1 / sum, n);
        drop(item, query, grads);
        vector->softmax_backward(grads, weights, n);
        drop(item, query, weights);
    }
    const cz_operand score_grads = as_operand(item, at, item->weight_grads);
    CZ_TRY(sum_over_keys(item, at, qkv_grads[QUERIES], scale, score_grads, qkv[KEYS], err));
    CZ_TRY(add_over_queries(item, at, qkv_grads[KEYS], scale, score_grads, qkv[QUERIES], err));
    const cz_operand weights = as_operand(item, at, item->weights);
    return add_over_queries(item, at, qkv_grads[VALUES], 1, weights, item->out, err);
}

static cz_status attend_backward(const void *job, size_t index, cz_cpu_thread *worker,
                                 cz_error *err)
{
    const head_item item = start_item(job, index, worker->scratch);
    const cz_attention_grads *grads = item.job->grads;
    load_head(&item, item.out, in_out(job, grads->out, item.head));
    for (size_t kind = KEYS; kind <= VALUES; kind++)
        memset(item.qkv_grads[kind], 0, item.length * item.width * sizeof(float));
    for (size_t i = 0; i < cz_divide_up(item.length, TILE_QUERIES); i++)
        CZ_TRY(attend_tile_backward(&item, tile_of(&item, i), err));

    for (size_t kind = 0; kind < N_KINDS; kind++) {
        const bool is_partial = kind != QUERIES && group_size(item.job->op) > 1;
        const head_lines dst = is_partial ? in_partials(job, kind, item.head)
                                          : in_qkv(job, grads->qkv, kind, item.head);
        store_head(&item, dst, item.qkv_grads[kind]);
    }
    return CZ_OK;
}

/* Adds up the partial sums of the group that starts with query head `head`. */
static void add_group(const attention_job *job, cz_slice tokens, size_t kind, size_t head)
{
    const cz_vector_kernels *vector = job->cpu->vector;
    const size_t width = job->op->head_width;
    const head_lines partials = in_partials(job, kind, head);
    const head_lines dst = in_qkv(job, job->grads->qkv, kind, head);
    for (size_t t = tokens.begin; t < tokens.end; t++) {
        float *sums = line_of(partials, t);
        for (size_t i = 1; i < group_size(job->op); i++)
            vector->add(sums, sums + i * width, CZ_FP32, width);
        vector->store(line_of(dst, t), dst.dtype, sums, width);
    }
}

static cz_status add_partials(const void *job, size_t index, cz_cpu_thread *worker, cz_error *err)
{
    (void)worker, (void)err;
    const attention_job *attention = job;
    const cz_attention_op *op = attention->op;
    const cz_slice tokens = cz_slice_of(attention->tokens->n_tokens, CZ_ITEM_TOKENS, index);
    for (size_t kind = KEYS; kind <= VALUES; kind++) {
        for (size_t head = 0; head < op->n_heads; head += group_size(op))
            add_group(attention, tokens, kind, head);
    }
    return CZ_OK;
}

cz_status cz_cpu_attention_backward(void *context, const cz_tokens *tokens,
                                    const cz_attention_op *op, const cz_attention_grads *grads,
                                    cz_error *err)
{
    cz_cpu *cpu = context;
    const attention_job job = {cpu, tokens, op, grads};
    const bool has_partials = group_size(op) > 1;
    if (!grads->qkv)
        return CZ_OK;
    assert(!has_partials || partials_nbytes(tokens->n_tokens, op->n_heads, op->head_width) <=
                                cpu->reserved.shared_nbytes);

    CZ_TRY(cz_cpu_run(cpu, attend_backward, &job, tokens->n_rows * op->n_heads, err));
    if (!has_partials)
        return CZ_OK;
    return cz_cpu_run(cpu, add_partials, &job, cz_divide_up(tokens->n_tokens, CZ_ITEM_TOKENS), err);
}
