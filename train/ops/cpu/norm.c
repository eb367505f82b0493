#include "train/ops/cpu/entries.h"

typedef struct norm_job {
    const cz_cpu *cpu;
    size_t n_tokens;
    const uint64_t *seeds;
    const cz_norm_op *op;
    const cz_norm_grads *grads;
} norm_job;

cz_cpu_room cz_cpu_norm_room(const cz_op_sizes *sizes)
{
    return (cz_cpu_room){.scratch_numel = 3 * sizes->width};
}

static cz_status normalize(const void *job, size_t index, cz_cpu_thread *worker, cz_error *err)
{
    (void)err;
    const norm_job *norm = job;
    const cz_vector_kernels *vector = norm->cpu->vector;
    const cz_dtype dtype = norm->cpu->activation_dtype;
    const cz_norm_op *op = norm->op;
    const size_t width = op->width;
    const cz_slice slice = cz_slice_of(norm->n_tokens, CZ_ITEM_TOKENS, index);
    float *weight = worker->scratch;
    float *bias = weight + width;
    float *values = bias + width;

    cz_cpu_load_norm_weight(norm->cpu, weight, op->weight, op->weight_offset, width);
    if (op->bias)
        vector->load(bias, op->bias, norm->cpu->weight_dtype, width);
    else
        memset(bias, 0, width * sizeof *bias);
    for (size_t t = slice.begin; t < slice.end; t++) {
        const size_t start = t * width;
        op->stats[t] =
            vector->norm(values, op->in + start, weight, bias, op->eps, op->is_rms, width);
        cz_cpu_drop(norm->cpu, op->dropout, norm->seeds[t], 0, values, 0, width);
        if (op->residual)
            vector->add(values, op->residual + start, CZ_FP32, width);
        if (op->out)
            vector->store(cz_element(op->out, dtype, start), dtype, values, width);
        if (op->stream_out)
            vector->store(op->stream_out + start, CZ_FP32, values, width);
    }
    return CZ_OK;
}

cz_status cz_cpu_norm(void *context, const cz_tokens *tokens, const cz_norm_op *op, cz_error *err)
{
    const norm_job job = {context, tokens->n_tokens, tokens->seeds, op, NULL};
    return cz_cpu_run(context, normalize, &job, cz_divide_up(job.n_tokens, CZ_ITEM_TOKENS), err);
}

/* The gradient of some columns of a token's result, taken back through dropout. */
static void load_grads(const norm_job *norm, size_t token, cz_slice columns, float *grads)
{
    const cz_vector_kernels *vector = norm->cpu->vector;
    const cz_dtype dtype = norm->cpu->activation_dtype;
    const size_t start = token * norm->op->width + columns.begin;
    const size_t n = columns.end - columns.begin;
    if (norm->grads->out)
        vector->load(grads, cz_element(norm->grads->out, dtype, start), dtype, n);
    else
        memset(grads, 0, n * sizeof *grads);
    if (norm->grads->stream_out)
        vector->add(grads, norm->grads->stream_out + start, CZ_FP32, n);
    cz_cpu_drop(norm->cpu, norm->op->dropout, norm->seeds[token], 0, grads, columns.begin, n);
}

static cz_status sum_parameter_grads(const void *job, size_t index, cz_cpu_thread *worker,
                                     cz_error *err)
{
    (void)worker, (void)err;
    const norm_job *norm = job;
    const cz_vector_kernels *vector = norm->cpu->vector;
    const cz_norm_op *op = norm->op;
    const cz_slice columns = cz_slice_of(op->width, CZ_ITEM_COLUMNS, index);
    const size_t n = columns.end - columns.begin;
    float weight_sums[CZ_ITEM_COLUMNS] = {0};
    float bias_sums[CZ_ITEM_COLUMNS] = {0};
    float grads[CZ_ITEM_COLUMNS];

    for (size_t t = 0; t < norm->n_tokens; t++) {
        const size_t start = t * op->width + columns.begin;
        load_grads(norm, t, columns, grads);
        if (norm->grads->weight.data)
            vector->add_norm_weight_grad(weight_sums, grads, op->in + start, op->stats[t], n);
        if (norm->grads->bias.data)
            vector->add(bias_sums, grads, CZ_FP32, n);
    }
    cz_cpu_give_gradient(norm->cpu, norm->grads->weight, columns.begin, weight_sums, n);
    cz_cpu_give_gradient(norm->cpu, norm->grads->bias, columns.begin, bias_sums, n);
    return CZ_OK;
}

static cz_status compute_input_grads(const void *job, size_t index, cz_cpu_thread *worker,
                                     cz_error *err)
{
    (void)err;
    const norm_job *norm = job;
    const cz_vector_kernels *vector = norm->cpu->vector;
    const cz_norm_op *op = norm->op;
    const cz_dtype dtype = norm->cpu->activation_dtype;
    const size_t width = op->width;
    const cz_slice slice = cz_slice_of(norm->n_tokens, CZ_ITEM_TOKENS, index);
    float *weight = worker->scratch;
    float *grads = weight + width;

    cz_cpu_load_norm_weight(norm->cpu, weight, op->weight, op->weight_offset, width);
    for (size_t t = slice.begin; t < slice.end; t++) {
        float *grad_in = norm->grads->in + t * width;
        load_grads(norm, t, (cz_slice){0, width}, grads);
        vector->norm_backward(grads, op->in + t * width, weight, op->stats[t], op->is_rms, width);
        if (norm->grads->add_in)
            vector->add(grad_in, grads, CZ_FP32, width);
        else
            vector->store(grad_in, CZ_FP32, grads, width);
        if (norm->grads->rounded_in)
            vector->store(cz_element(norm->grads->rounded_in, dtype, t * width), dtype, grad_in,
                          width);
    }
    return CZ_OK;
}

cz_status cz_cpu_norm_backward(void *context, const cz_tokens *tokens, const cz_norm_op *op,
                               const cz_norm_grads *grads, cz_error *err)
{
    const norm_job job = {context, tokens->n_tokens, tokens->seeds, op, grads};
    const size_t n_column_items = cz_divide_up(op->width, CZ_ITEM_COLUMNS);
    const size_t n_token_items = cz_divide_up(tokens->n_tokens, CZ_ITEM_TOKENS);
    /* This comes first, since the input's gradient may replace the result's. */
    if (grads->weight.data || grads->bias.data)
        CZ_TRY(cz_cpu_run(context, sum_parameter_grads, &job, n_column_items, err));
    if (grads->in)
        CZ_TRY(cz_cpu_run(context, compute_input_grads, &job, n_token_items, err));
    return CZ_OK;
}
