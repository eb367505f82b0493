/* The head takes a chunk of targets at a time. Their logits become their own gradient in place. */
#include <assert.h>
#include <math.h>
#include <string.h>

#include "train/ops/cpu/entries.h"
#include "train/ops/cpu/gemm.h"

/* Every chunk reads the whole weight, and its logits take room. */
#define CHUNK_TARGETS ((size_t)256)
/* Such chunks also read and write the fp32 sums of a 16-bit weight's gradient. */
#define SUMMED_CHUNK_TARGETS ((size_t)512)

typedef struct head_chunk {
    const cz_cpu *cpu;
    const cz_head_op *op;
    bool is_first;
    bool is_last;
    size_t n_targets;
    const int32_t *predictors;
    const int32_t *targets;
    /* [n_targets, stride]. A line's gradient starts where it does, in the activations' type. */
    float *logits;
    size_t stride;
    double *losses; /* [n_targets] */
    void *inputs;   /* [n_targets, width] */
    /* Of the earlier chunks' gradients. NULL where the gradients themselves can hold them. */
    float *weight_sums;
    float *bias_sums;
} head_chunk;

static size_t logit_stride(size_t vocab_size)
{
    return cz_round_up(vocab_size, 64 / sizeof(float));
}

/* The weight's sums take the room of `width` targets, so a chunk without them has that many more.
 */
static size_t chunk_limit(bool rounds_weight, size_t width)
{
    return rounds_weight ? SUMMED_CHUNK_TARGETS + width : CHUNK_TARGETS;
}

cz_cpu_room cz_cpu_head_room(const cz_op_sizes *sizes)
{
    if (sizes->n_targets == 0)
        return (cz_cpu_room){0};
    const size_t n_floats = logit_stride(sizes->vocab_size) + sizes->width;
    const size_t n_targets =
        cz_min(sizes->n_targets, chunk_limit(sizes->rounds_head, sizes->width));
    const size_t n_lines = n_targets + 1; /* One is for the bias's sums. */
    return (cz_cpu_room){sizes->vocab_size, n_lines * (n_floats * sizeof(float) + sizeof(double))};
}

static bool wants_grads(const cz_head_op *op)
{
    return op->grad_in || op->grad_weight.data || op->grad_bias.data;
}

static cz_status score_target(const void *job, size_t index, cz_cpu_thread *worker, cz_error *err)
{
    (void)err;
    const head_chunk *chunk = job;
    const cz_vector_kernels *vector = chunk->cpu->vector;
    const size_t n = chunk->op->vocab_size;
    const size_t target = (size_t)chunk->targets[index];
    float *logits = chunk->logits + index * chunk->stride;
    float *values = worker->scratch;

    vector->load(values, logits, CZ_FP32, n);
    if (chunk->op->bias)
        vector->add(values, chunk->op->bias, chunk->cpu->weight_dtype, n);
    const float target_logit = values[target];
    const float largest = vector->max(values, n);
    const float sum = vector->exp_sum(values, largest, n);
    chunk->losses[index] = log((double)sum) + ((double)largest - target_logit);
    if (wants_grads(chunk->op)) {
        values[target] -= sum;
        vector->scale(values, chunk->op->loss_factor / sum, n);
        vector->store(logits, chunk->cpu->activation_dtype, values, n);
    }
    return CZ_OK;
}

static void scatter_input_grads(const void *job, size_t row, size_t column, float *sums, size_t n)
{
    const head_chunk *chunk = job;
    const cz_dtype dtype = chunk->cpu->activation_dtype;
    const size_t start = (size_t)chunk->predictors[row] * chunk->op->width + column;
    chunk->cpu->vector->store(cz_element(chunk->op->grad_in, dtype, start), dtype, sums, n);
}

static cz_status score_chunk(cz_cpu *cpu, const head_chunk *chunk, cz_error *err)
{
    const cz_head_op *op = chunk->op;
    const cz_dtype dtype = cpu->activation_dtype;
    for (size_t i = 0; i < chunk->n_targets; i++)
        memcpy(cz_element(chunk->inputs, dtype, i * op->width),
               cz_element(op->in, dtype, (size_t)chunk->predictors[i] * op->width),
               op->width * cz_dtype_nbytes(dtype));

    const cz_operand inputs = {chunk->inputs, dtype, op->width, false};
    const cz_operand weight = {op->weight, cpu->weight_dtype, op->width, true};
    const cz_cpu_gemm_args gemm = {chunk->n_targets, op->vocab_size, op->width, inputs, weight};
    CZ_TRY(cz_cpu_gemm_into(cpu, &gemm, chunk->logits, CZ_FP32, chunk->stride, false, err));
    return cz_cpu_run(cpu, score_target, chunk, chunk->n_targets, err);
}

/* Takes the chunk's part of elements [first, first + n) of a gradient. */
static void add_gradient(const head_chunk *chunk, cz_gradient gradient, float *sums, size_t first,
                         float *values, size_t n)
{
    const cz_vector_kernels *vector = chunk->cpu->vector;
    if (sums && !chunk->is_first)
        vector->add(values, sums + first, CZ_FP32, n);
    gradient.add = gradient.add || (!sums && !chunk->is_first);
    if (sums && !chunk->is_last)
        vector->store(sums + first, CZ_FP32, values, n);
    else
        cz_cpu_give_gradient(chunk->cpu, gradient, first, values, n);
}

static void add_weight_grads(const void *job, size_t id, size_t column, float *values, size_t n)
{
    const head_chunk *chunk = job;
    add_gradient(chunk, chunk->op->grad_weight, chunk->weight_sums, id * chunk->op->width + column,
                 values, n);
}

static cz_status give_weight_grads(cz_cpu *cpu, const head_chunk *chunk,
                                   const cz_cpu_gemm_args *gemm, cz_error *err)
{
    const cz_gradient gradient = chunk->op->grad_weight;
    if (chunk->weight_sums)
        return cz_cpu_gemm(cpu, gemm, add_weight_grads, chunk, err);
    return cz_cpu_gemm_into(cpu, gemm, gradient.data, cpu->weight_dtype, gemm->n,
                            gradient.add || !chunk->is_first, err);
}

static cz_status sum_bias_grads(const void *job, size_t index, cz_cpu_thread *worker, cz_error *err)
{
    (void)worker, (void)err;
    const head_chunk *chunk = job;
    const cz_cpu *cpu = chunk->cpu;
    const cz_dtype dtype = cpu->activation_dtype;
    const cz_slice ids = cz_slice_of(chunk->op->vocab_size, CZ_ITEM_COLUMNS, index);
    const size_t n = ids.end - ids.begin;
    float sums[CZ_ITEM_COLUMNS] = {0};

    for (size_t i = 0; i < chunk->n_targets; i++) {
        const void *grads = chunk->logits + i * chunk->stride;
        cpu->vector->add(sums, cz_element(grads, dtype, ids.begin), dtype, n);
    }
    add_gradient(chunk, chunk->op->grad_bias, chunk->bias_sums, ids.begin, sums, n);
    return CZ_OK;
}

static cz_status propagate_chunk(cz_cpu *cpu, const head_chunk *chunk, cz_error *err)
{
    const cz_head_op *op = chunk->op;
    const cz_dtype dtype = cpu->activation_dtype;
    const size_t stride = chunk->stride * sizeof(float) / cz_dtype_nbytes(dtype);
    if (op->grad_in) {
        const cz_operand grads = {chunk->logits, dtype, stride, false};
        const cz_operand weight = {op->weight, cpu->weight_dtype, op->width, false};
        const cz_cpu_gemm_args gemm = {chunk->n_targets, op->width, op->vocab_size, grads, weight};
        CZ_TRY(cz_cpu_gemm(cpu, &gemm, scatter_input_grads, chunk, err));
    }
    if (op->grad_weight.data) {
        const cz_operand grads = {chunk->logits, dtype, stride, true};
        const cz_operand inputs = {chunk->inputs, dtype, op->width, false};
        const cz_cpu_gemm_args gemm = {op->vocab_size, op->width, chunk->n_targets, grads, inputs};
        CZ_TRY(give_weight_grads(cpu, chunk, &gemm, err));
    }
    if (op->grad_bias.data)
        CZ_TRY(cz_cpu_run(cpu, sum_bias_grads, chunk, cz_divide_up(op->vocab_size, CZ_ITEM_COLUMNS),
                          err));
    return CZ_OK;
}

/* Lays the shared room out for the first chunk, which is the largest. */
static head_chunk lay_out(const cz_cpu *cpu, const cz_head_op *op, size_t n_targets)
{
    const bool rounds_weight = op->grad_weight.data && cpu->weight_dtype != CZ_FP32;
    const bool sums_weight = rounds_weight && n_targets > chunk_limit(true, op->width);
    const size_t limit = sums_weight ? SUMMED_CHUNK_TARGETS : chunk_limit(rounds_weight, op->width);
    head_chunk chunk = {.cpu = cpu, .op = op, .stride = logit_stride(op->vocab_size)};
    chunk.n_targets = cz_divide_up(n_targets, cz_divide_up(n_targets, limit));
    chunk.bias_sums = cpu->shared;
    chunk.weight_sums = sums_weight ? chunk.bias_sums + chunk.stride : NULL;
    chunk.logits = chunk.bias_sums + (1 + (sums_weight ? op->width : 0)) * chunk.stride;
    chunk.losses = (double *)(chunk.logits + chunk.n_targets * chunk.stride);
    chunk.inputs = chunk.losses + chunk.n_targets;
    assert((char *)cz_element(chunk.inputs, CZ_FP32, chunk.n_targets * op->width) <=
           (char *)cpu->shared + cpu->reserved.shared_nbytes);
    return chunk;
}

cz_status cz_cpu_head(void *context, const cz_tokens *tokens, const cz_head_op *op, cz_error *err)
{
    cz_cpu *cpu = context;
    head_chunk chunk = lay_out(cpu, op, tokens->n_targets);
    const size_t chunk_size = chunk.n_targets;

    *op->loss = 0;
    if (op->grad_in)
        memset(op->grad_in, 0,
               tokens->n_tokens * op->width * cz_dtype_nbytes(cpu->activation_dtype));
    for (size_t first = 0; first < tokens->n_targets; first += chunk_size) {
        chunk.is_first = first == 0;
        chunk.is_last = first + chunk_size >= tokens->n_targets;
        chunk.n_targets = cz_min(chunk_size, tokens->n_targets - first);
        chunk.predictors = tokens->predictors + first;
        chunk.targets = tokens->targets + first;
        CZ_TRY(score_chunk(cpu, &chunk, err));
        CZ_TRY(propagate_chunk(cpu, &chunk, err));
        for (size_t i = 0; i < chunk.n_targets; i++)
            *op->loss += chunk.losses[i];
    }
    return CZ_OK;
}
