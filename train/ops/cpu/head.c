/* The head takes a chunk of targets at a time. Their logits become their own gradient in place. */
#include <assert.h>
#include <math.h>
#include <string.h>

#include "train/ops/cpu/entries.h"
#include "train/ops/cpu/gemm.h"

/* Every chunk reads the whole weight, and its logits take room. */
#define CHUNK_TARGETS ((size_t)256)
/* These also read and write the fp32 sums of a 16-bit weight's gradient. */
#define SUMMED_CHUNK_TARGETS ((size_t)512)

typedef struct chunk {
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
} chunk;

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
    const chunk *part = job;
    const cz_vector_kernels *vector = part->cpu->vector;
    const size_t n = part->op->vocab_size;
    const size_t target = (size_t)part->targets[index];
    float *logits = part->logits + index * part->stride;
    float *values = worker->scratch;

    vector->load(values, logits, CZ_FP32, n);
    if (part->op->bias)
        vector->add(values, part->op->bias, part->cpu->weight_dtype, n);
    const float target_logit = values[target];
    const float largest = vector->max(values, n);
    const float sum = vector->exp_sum(values, largest, n);
    part->losses[index] = log((double)sum) + ((double)largest - target_logit);
    if (wants_grads(part->op)) {
        values[target] -= sum;
        vector->scale(values, part->op->loss_factor / sum, n);
        vector->store(logits, part->cpu->activation_dtype, values, n);
    }
    return CZ_OK;
}

static void scatter_input_grads(const void *job, size_t row, size_t column, float *sums, size_t n)
{
    const chunk *part = job;
    const cz_dtype dtype = part->cpu->activation_dtype;
    const size_t start = (size_t)part->predictors[row] * part->op->width + column;
    part->cpu->vector->store(cz_element(part->op->grad_in, dtype, start), dtype, sums, n);
}

static cz_status score_chunk(cz_cpu *cpu, const chunk *part, cz_error *err)
{
    const cz_head_op *op = part->op;
    const cz_dtype dtype = cpu->activation_dtype;
    for (size_t i = 0; i < part->n_targets; i++)
        memcpy(cz_element(part->inputs, dtype, i * op->width),
               cz_element(op->in, dtype, (size_t)part->predictors[i] * op->width),
               op->width * cz_dtype_nbytes(dtype));

    const cz_operand inputs = {part->inputs, dtype, op->width, false};
    const cz_operand weight = {op->weight, cpu->weight_dtype, op->width, true};
    const cz_cpu_gemm_args product = {part->n_targets, op->vocab_size, op->width, inputs, weight};
    CZ_TRY(cz_cpu_gemm_into(cpu, &product, part->logits, CZ_FP32, part->stride, false, err));
    return cz_cpu_run(cpu, score_target, part, part->n_targets, err);
}

/* Takes the chunk's part of elements [first, first + n) of a gradient. */
static void add_gradient(const chunk *part, cz_gradient gradient, float *sums, size_t first,
                         float *values, size_t n)
{
    const cz_vector_kernels *vector = part->cpu->vector;
    if (sums && !part->is_first)
        vector->add(values, sums + first, CZ_FP32, n);
    gradient.add = gradient.add || (!sums && !part->is_first);
    if (sums && !part->is_last)
        vector->store(sums + first, CZ_FP32, values, n);
    else
        cz_cpu_give_gradient(part->cpu, gradient, first, values, n);
}

static void add_weight_grads(const void *job, size_t id, size_t column, float *values, size_t n)
{
    const chunk *part = job;
    add_gradient(part, part->op->grad_weight, part->weight_sums, id * part->op->width + column,
                 values, n);
}

static cz_status sum_bias_grads(const void *job, size_t index, cz_cpu_thread *worker, cz_error *err)
{
    (void)worker, (void)err;
    const chunk *part = job;
    const cz_cpu *cpu = part->cpu;
    const cz_dtype dtype = cpu->activation_dtype;
    const cz_part ids = cz_part_of(part->op->vocab_size, CZ_TASK_COLUMNS, index);
    const size_t n = ids.end - ids.begin;
    float sums[CZ_TASK_COLUMNS] = {0};

    for (size_t i = 0; i < part->n_targets; i++) {
        const void *grads = part->logits + i * part->stride;
        cpu->vector->add(sums, cz_element(grads, dtype, ids.begin), dtype, n);
    }
    add_gradient(part, part->op->grad_bias, part->bias_sums, ids.begin, sums, n);
    return CZ_OK;
}

static cz_status propagate_chunk(cz_cpu *cpu, const chunk *part, cz_error *err)
{
    const cz_head_op *op = part->op;
    const cz_dtype dtype = cpu->activation_dtype;
    const size_t stride = part->stride * sizeof(float) / cz_dtype_nbytes(dtype);
    if (op->grad_in) {
        const cz_operand grads = {part->logits, dtype, stride, false};
        const cz_operand weight = {op->weight, cpu->weight_dtype, op->width, false};
        const cz_cpu_gemm_args product = {part->n_targets, op->width, op->vocab_size, grads,
                                          weight};
        CZ_TRY(cz_cpu_gemm(cpu, &product, scatter_input_grads, part, err));
    }
    if (op->grad_weight.data) {
        const cz_operand grads = {part->logits, dtype, stride, true};
        const cz_operand inputs = {part->inputs, dtype, op->width, false};
        const cz_cpu_gemm_args product = {op->vocab_size, op->width, part->n_targets, grads,
                                          inputs};
        CZ_TRY(cz_cpu_gemm(cpu, &product, add_weight_grads, part, err));
    }
    if (op->grad_bias.data)
        CZ_TRY(cz_cpu_run(cpu, sum_bias_grads, part, cz_divide_up(op->vocab_size, CZ_TASK_COLUMNS),
                          err));
    return CZ_OK;
}

/* Lays the shared room out for the first chunk, which is the largest. */
static chunk lay_out(const cz_cpu *cpu, const cz_head_op *op, size_t n_targets)
{
    const bool rounds_weight = op->grad_weight.data && cpu->weight_dtype != CZ_FP32;
    const bool sums_weight = rounds_weight && n_targets > chunk_limit(true, op->width);
    const size_t limit = sums_weight ? SUMMED_CHUNK_TARGETS : chunk_limit(rounds_weight, op->width);
    chunk part = {.cpu = cpu, .op = op, .stride = logit_stride(op->vocab_size)};
    part.n_targets = cz_divide_up(n_targets, cz_divide_up(n_targets, limit));
    part.bias_sums = cpu->shared;
    part.weight_sums = sums_weight ? part.bias_sums + part.stride : NULL;
    part.logits = part.bias_sums + (1 + (sums_weight ? op->width : 0)) * part.stride;
    part.losses = (double *)(part.logits + part.n_targets * part.stride);
    part.inputs = part.losses + part.n_targets;
    assert((char *)cz_element(part.inputs, CZ_FP32, part.n_targets * op->width) <=
           (char *)cpu->shared + cpu->reserved.shared_nbytes);
    return part;
}

cz_status cz_cpu_head(void *context, const cz_tokens *tokens, const cz_head_op *op, cz_error *err)
{
    cz_cpu *cpu = context;
    chunk part = lay_out(cpu, op, tokens->n_targets);
    const size_t chunk_size = part.n_targets;

    *op->loss = 0;
    if (op->grad_in)
        memset(op->grad_in, 0,
               tokens->n_tokens * op->width * cz_dtype_nbytes(cpu->activation_dtype));
    for (size_t first = 0; first < tokens->n_targets; first += chunk_size) {
        part.is_first = first == 0;
        part.is_last = first + chunk_size >= tokens->n_targets;
        part.n_targets = cz_min(chunk_size, tokens->n_targets - first);
        part.predictors = tokens->predictors + first;
        part.targets = tokens->targets + first;
        CZ_TRY(score_chunk(cpu, &part, err));
        CZ_TRY(propagate_chunk(cpu, &part, err));
        for (size_t i = 0; i < part.n_targets; i++)
            *op->loss += part.losses[i];
    }
    return CZ_OK;
}
