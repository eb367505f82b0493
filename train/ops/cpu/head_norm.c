#include "train/ops/cpu/entries.h"

typedef struct head_norm_job {
    const cz_cpu *cpu;
    size_t n_tokens;
    const cz_head_norm_op *op;
} head_norm_job;

/* Each work item of the backward leaves its sums of the weight's gradient. */
cz_cpu_room cz_cpu_head_norm_room(const cz_op_sizes *sizes)
{
    const size_t width = cz_min(sizes->head_width, CZ_MAX_NORMED_HEAD_WIDTH);
    const size_t n_items = cz_divide_up(sizes->n_tokens, CZ_ITEM_TOKENS);
    return (cz_cpu_room){.shared_nbytes = n_items * width * sizeof(float)};
}

typedef float head[CZ_MAX_NORMED_HEAD_WIDTH];

static const head no_bias;

/* Lines count the heads of all tokens. */
static cz_slice lines_of(const head_norm_job *norm, size_t index)
{
    const cz_slice tokens = cz_slice_of(norm->n_tokens, CZ_ITEM_TOKENS, index);
    return (cz_slice){tokens.begin * norm->op->n_heads, tokens.end * norm->op->n_heads};
}

static void *values_of(const head_norm_job *norm, size_t line)
{
    const cz_head_norm_op *op = norm->op;
    return cz_element(op->values, norm->cpu->activation_dtype,
                      line / op->n_heads * op->stride + line % op->n_heads * op->head_width);
}

static cz_status normalize(const void *job, size_t index, cz_cpu_thread *worker, cz_error *err)
{
    (void)worker, (void)err;
    const head_norm_job *norm = job;
    const cz_vector_kernels *vector = norm->cpu->vector;
    const cz_dtype dtype = norm->cpu->activation_dtype;
    const cz_head_norm_op *op = norm->op;
    const size_t width = op->head_width;
    const cz_slice lines = lines_of(norm, index);
    head weight;
    head in;
    head out;

    cz_cpu_load_norm_weight(norm->cpu, weight, op->weight, op->weight_offset, width);
    for (size_t line = lines.begin; line < lines.end; line++) {
        void *stored = values_of(norm, line);
        if (op->saved)
            memcpy(cz_element(op->saved, dtype, line * width), stored,
                   width * cz_dtype_nbytes(dtype));
        vector->load(in, stored, dtype, width);
        vector->norm(out, in, weight, no_bias, op->eps, true, width);
        vector->store(stored, dtype, out, width);
    }
    return CZ_OK;
}

cz_status cz_cpu_head_norm(void *context, const cz_tokens *tokens, const cz_head_norm_op *op,
                           cz_error *err)
{
    const head_norm_job job = {context, tokens->n_tokens, op};
    return cz_cpu_run(context, normalize, &job, cz_divide_up(job.n_tokens, CZ_ITEM_TOKENS), err);
}

static cz_status take_back(const void *job, size_t index, cz_cpu_thread *worker, cz_error *err)
{
    (void)worker, (void)err;
    const head_norm_job *norm = job;
    const cz_vector_kernels *vector = norm->cpu->vector;
    const cz_dtype dtype = norm->cpu->activation_dtype;
    const cz_head_norm_op *op = norm->op;
    const size_t width = op->head_width;
    const cz_slice lines = lines_of(norm, index);
    head sums = {0};
    head weight;
    head in;
    head grads;

    cz_cpu_load_norm_weight(norm->cpu, weight, op->weight, op->weight_offset, width);
    for (size_t line = lines.begin; line < lines.end; line++) {
        void *stored = values_of(norm, line);
        vector->load(in, cz_element(op->saved, dtype, line * width), dtype, width);
        const cz_norm_stats stats = vector->norm(grads, in, weight, no_bias, op->eps, true, width);
        vector->load(grads, stored, dtype, width);
        vector->add_norm_weight_grad(sums, grads, in, stats, width);
        vector->norm_backward(grads, in, weight, stats, true, width);
        vector->store(stored, dtype, grads, width);
    }
    memcpy((float *)norm->cpu->shared + index * width, sums, width * sizeof *sums);
    return CZ_OK;
}

cz_status cz_cpu_head_norm_backward(void *context, const cz_tokens *tokens,
                                    const cz_head_norm_op *op, cz_gradient weight, cz_error *err)
{
    const cz_cpu *cpu = context;
    const head_norm_job job = {cpu, tokens->n_tokens, op};
    const size_t n_items = cz_divide_up(job.n_tokens, CZ_ITEM_TOKENS);
    const float *partials = cpu->shared;
    head sums = {0};
    CZ_TRY(cz_cpu_run(context, take_back, &job, n_items, err));
    for (size_t i = 0; i < n_items; i++)
        cpu->vector->add(sums, partials + i * op->head_width, CZ_FP32, op->head_width);
    cz_cpu_give_gradient(cpu, weight, 0, sums, op->head_width);
    return CZ_OK;
}
