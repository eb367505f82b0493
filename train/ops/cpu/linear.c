#include "train/ops/cpu/entries.h"
#include "train/ops/cpu/gemm.h"

typedef struct linear_job {
    cz_cpu *cpu;
    const cz_tokens *tokens;
    const cz_linear_op *op;
    const cz_linear_grads *grads;
} linear_job;

/* Where an adapter's `low` or its gradient goes. */
typedef struct low_job {
    const linear_job *linear;
    void *data;
} low_job;

static cz_dtype out_dtype(const linear_job *linear)
{
    return cz_gives_fp32(linear->op) ? CZ_FP32 : linear->cpu->activation_dtype;
}

static cz_operand activations(const linear_job *linear, const void *data, size_t stride)
{
    return (cz_operand){data, linear->cpu->activation_dtype, stride, false};
}

static cz_operand weights(const linear_job *linear, const void *data, size_t stride)
{
    return (cz_operand){data, linear->cpu->weight_dtype, stride, false};
}

static cz_operand transposed(cz_operand operand)
{
    operand.transposed = !operand.transposed;
    return operand;
}

static cz_operand inputs_of(const linear_job *linear)
{
    return activations(linear, linear->op->in, linear->op->in_width);
}

/* As [in_width, out_width], however it is stored. */
static cz_operand weight_of(const linear_job *linear)
{
    const cz_linear_op *op = linear->op;
    return op->is_transposed ? transposed(weights(linear, op->weight, op->in_width))
                             : weights(linear, op->weight, op->out_width);
}

static cz_term with_adapter_dropout(const linear_job *linear, cz_cpu_gemm_args gemm,
                                    cz_dropped dropped)
{
    return (cz_term){gemm, linear->op->adapter.dropout, dropped, linear->tokens->seeds};
}

static void store_low(const void *job, size_t token, size_t column, float *values, size_t n)
{
    const low_job *low = job;
    const cz_cpu *cpu = low->linear->cpu;
    const cz_adapter_op *adapter = &low->linear->op->adapter;
    const cz_dtype dtype = cpu->activation_dtype;
    cpu->vector->scale(values, adapter->scale, n);
    cpu->vector->store(cz_element(low->data, dtype, token * adapter->low_stride + column), dtype,
                       values, n);
}

static cz_status compute_low(const linear_job *linear, cz_error *err)
{
    const cz_linear_op *op = linear->op;
    const cz_operand a = weights(linear, op->adapter.a, op->in_width);
    const cz_cpu_gemm_args gemm = {linear->tokens->n_tokens, op->adapter.rank, op->in_width,
                                   inputs_of(linear), transposed(a)};
    const cz_term term = with_adapter_dropout(linear, gemm, CZ_DROPPED_A);
    return cz_cpu_sum(linear->cpu, &term, 1, store_low, &(low_job){linear, op->adapter.low}, err);
}

static void finish_outputs(const void *job, size_t token, size_t column, float *values, size_t n)
{
    const linear_job *linear = job;
    const cz_cpu *cpu = linear->cpu;
    const cz_vector_kernels *vector = cpu->vector;
    const cz_linear_op *op = linear->op;
    const cz_dtype dtype = cpu->activation_dtype;
    const size_t start = token * op->out_width + column;

    if (op->bias)
        vector->add(values, cz_element(op->bias, cpu->weight_dtype, column), cpu->weight_dtype, n);
    if (op->sum)
        vector->store(cz_element(op->sum, dtype, start), dtype, values, n);
    vector->activate(values, op->activation, n);
    cz_cpu_drop(cpu, op->dropout, linear->tokens->seeds[token], 0, values, column, n);
    if (op->residual)
        vector->add(values, op->residual + start, CZ_FP32, n);
    void *out = cz_element(op->out, out_dtype(linear), token * cz_out_stride(op) + column);
    vector->store(out, out_dtype(linear), values, n);
}

static bool gives_plain_sums(const cz_linear_op *op)
{
    return !op->bias && !op->sum && op->activation == CZ_ACTIVATION_NONE && op->dropout.rate == 0 &&
           !op->residual;
}

static cz_status run_layer(cz_cpu *cpu, const cz_tokens *tokens, const cz_linear_op *op,
                           cz_error *err)
{
    const linear_job job = {cpu, tokens, op, NULL};
    const size_t n_tokens = tokens->n_tokens;
    const size_t rank = op->adapter.rank;
    const cz_operand low = activations(&job, op->adapter.low, op->adapter.low_stride);
    const cz_operand b = weights(&job, op->adapter.b, rank);
    const cz_term terms[] = {
        {.gemm = {n_tokens, op->out_width, op->in_width, inputs_of(&job), weight_of(&job)}},
        {.gemm = {n_tokens, op->out_width, rank, low, transposed(b)}},
    };
    if (rank > 0)
        CZ_TRY(compute_low(&job, err));
    const size_t n_terms = rank > 0 ? 2 : 1;
    if (gives_plain_sums(op))
        return cz_cpu_sum_into(cpu, terms, n_terms, op->out, out_dtype(&job), cz_out_stride(op),
                               false, err);
    return cz_cpu_sum(cpu, terms, n_terms, finish_outputs, &job, err);
}

cz_status cz_cpu_linear(void *context, const cz_tokens *tokens, const cz_linear_op *ops,
                        size_t n_layers, cz_error *err)
{
    for (size_t i = 0; i < n_layers; i++)
        CZ_TRY(run_layer(context, tokens, &ops[i], err));
    return CZ_OK;
}

/* Whether the gradient of the sum has yet to be made from that of the output. */
static bool changes_grads(const linear_job *linear)
{
    const cz_linear_op *op = linear->op;
    if (op->out_stride > 0 || linear->grads->has_sum)
        return false;
    return op->activation != CZ_ACTIVATION_NONE || op->dropout.rate > 0 ||
           linear->grads->sum != linear->grads->out;
}

static cz_operand sum_grads_of(const linear_job *linear)
{
    const void *data = linear->op->out_stride > 0 ? linear->grads->out : linear->grads->sum;
    return activations(linear, data, cz_out_stride(linear->op));
}

static cz_operand low_grads_of(const linear_job *linear)
{
    return activations(linear, linear->grads->low, linear->op->adapter.low_stride);
}

/* Takes some columns of some tokens back through dropout and the activation, and sums them for the
 * bias, which needs all tokens. */
static void compute_sum_grads(const linear_job *linear, cz_slice tokens, cz_slice columns)
{
    const cz_cpu *cpu = linear->cpu;
    const cz_vector_kernels *vector = cpu->vector;
    const cz_linear_op *op = linear->op;
    const cz_dtype dtype = cpu->activation_dtype;
    const cz_dtype grad_dtype = out_dtype(linear);
    const size_t n = columns.end - columns.begin;
    float bias_sums[CZ_ITEM_COLUMNS] = {0};
    float grads[CZ_ITEM_COLUMNS];
    float inputs[CZ_ITEM_COLUMNS];

    for (size_t t = tokens.begin; t < tokens.end; t++) {
        const size_t start = t * cz_out_stride(op) + columns.begin;
        vector->load(grads, cz_element(linear->grads->out, grad_dtype, start), grad_dtype, n);
        cz_cpu_drop(cpu, op->dropout, linear->tokens->seeds[t], 0, grads, columns.begin, n);
        if (op->activation != CZ_ACTIVATION_NONE) {
            vector->load(inputs, cz_element(op->sum, dtype, start), dtype, n);
            vector->activate_backward(grads, inputs, op->activation, n);
        }
        if (linear->grads->bias.data)
            vector->add(bias_sums, grads, CZ_FP32, n);
        if (changes_grads(linear))
            vector->store(cz_element(linear->grads->sum, dtype, start), dtype, grads, n);
    }
    cz_cpu_give_gradient(cpu, linear->grads->bias, columns.begin, bias_sums, n);
}

static cz_status sum_grads_by_columns(const void *job, size_t index, cz_cpu_thread *worker,
                                      cz_error *err)
{
    (void)worker, (void)err;
    const linear_job *linear = job;
    compute_sum_grads(linear, (cz_slice){0, linear->tokens->n_tokens},
                      cz_slice_of(linear->op->out_width, CZ_ITEM_COLUMNS, index));
    return CZ_OK;
}

/* Without a bias that trains. Going by tokens reads memory in order, and gives more work items. */
static cz_status sum_grads_by_tokens(const void *job, size_t index, cz_cpu_thread *worker,
                                     cz_error *err)
{
    (void)worker, (void)err;
    const linear_job *linear = job;
    const size_t width = linear->op->out_width;
    const cz_slice tokens = cz_slice_of(linear->tokens->n_tokens, CZ_ITEM_TOKENS, index);
    for (size_t i = 0; i < cz_divide_up(width, CZ_ITEM_COLUMNS); i++)
        compute_sum_grads(linear, tokens, cz_slice_of(width, CZ_ITEM_COLUMNS, i));
    return CZ_OK;
}

static cz_status give_gradient(const linear_job *linear, cz_gradient gradient, cz_term term,
                               cz_error *err)
{
    if (!gradient.data)
        return CZ_OK;
    return cz_cpu_sum_into(linear->cpu, &term, 1, gradient.data, linear->cpu->weight_dtype,
                           term.gemm.n, gradient.add, err);
}

static cz_status compute_weight_grads(const linear_job *linear, cz_error *err)
{
    const cz_linear_op *op = linear->op;
    const size_t n_tokens = linear->tokens->n_tokens;
    const cz_operand inputs = inputs_of(linear);
    const cz_operand grads = sum_grads_of(linear);
    cz_term term = {.gemm = {op->in_width, op->out_width, n_tokens, transposed(inputs), grads}};
    if (op->is_transposed)
        term.gemm =
            (cz_cpu_gemm_args){op->out_width, op->in_width, n_tokens, transposed(grads), inputs};
    return give_gradient(linear, linear->grads->weight, term, err);
}

/* Leaves the gradient of `low`, times the scale, for that of the input. */
static cz_status compute_adapter_grads(const linear_job *linear, cz_error *err)
{
    const cz_linear_op *op = linear->op;
    const cz_linear_grads *grads = linear->grads;
    cz_cpu *cpu = linear->cpu;
    const size_t n_tokens = linear->tokens->n_tokens;
    const size_t rank = op->adapter.rank;
    const cz_operand sum_grads = sum_grads_of(linear);

    const cz_operand low = activations(linear, op->adapter.low, op->adapter.low_stride);
    const cz_cpu_gemm_args b_grads = {op->out_width, rank, n_tokens, transposed(sum_grads), low};
    CZ_TRY(give_gradient(linear, grads->b, (cz_term){.gemm = b_grads}, err));
    if (!grads->a.data && !grads->in)
        return CZ_OK;

    const cz_operand b = weights(linear, op->adapter.b, rank);
    const cz_cpu_gemm_args low_grads = {n_tokens, rank, op->out_width, sum_grads, b};
    CZ_TRY(cz_cpu_gemm(cpu, &low_grads, store_low, &(low_job){linear, grads->low}, err));

    const cz_cpu_gemm_args a_grads = {rank, op->in_width, n_tokens,
                                      transposed(low_grads_of(linear)), inputs_of(linear)};
    return give_gradient(linear, grads->a, with_adapter_dropout(linear, a_grads, CZ_DROPPED_B),
                         err);
}

static void store_activated_grads(const void *job, size_t token, size_t column, float *grads,
                                  size_t n)
{
    const linear_job *linear = job;
    const cz_vector_kernels *vector = linear->cpu->vector;
    const cz_dtype dtype = linear->cpu->activation_dtype;
    const size_t start = token * linear->op->in_width + column;
    float sums[CZ_ITEM_COLUMNS];
    for (size_t done = 0; done < n; done += CZ_ITEM_COLUMNS) {
        const size_t count = cz_min(CZ_ITEM_COLUMNS, n - done);
        vector->load(sums, cz_element(linear->grads->in_sum, dtype, start + done), dtype, count);
        vector->activate_backward(grads + done, sums, linear->grads->in_activation, count);
    }
    vector->store(cz_element(linear->grads->in, dtype, start), dtype, grads, n);
}

static cz_status compute_input_grads(const linear_job *linear, cz_error *err)
{
    const cz_linear_op *op = linear->op;
    const size_t n_tokens = linear->tokens->n_tokens;
    cz_term terms[2];
    size_t n_terms = 0;

    if (op->adapter.rank > 0) {
        const cz_operand a = weights(linear, op->adapter.a, op->in_width);
        const cz_cpu_gemm_args gemm = {n_tokens, op->in_width, op->adapter.rank,
                                       low_grads_of(linear), a};
        terms[n_terms++] = with_adapter_dropout(linear, gemm, CZ_DROPPED_RESULT);
    }
    const cz_cpu_gemm_args gemm = {n_tokens, op->in_width, op->out_width, sum_grads_of(linear),
                                   transposed(weight_of(linear))};
    terms[n_terms++] = (cz_term){.gemm = gemm};
    if (linear->grads->in_activation != CZ_ACTIVATION_NONE)
        return cz_cpu_sum(linear->cpu, terms, n_terms, store_activated_grads, linear, err);
    return cz_cpu_sum_into(linear->cpu, terms, n_terms, linear->grads->in,
                           linear->cpu->activation_dtype, op->in_width, linear->grads->add_in, err);
}

static cz_status run_layer_backward(cz_cpu *cpu, const cz_tokens *tokens, const cz_linear_op *op,
                                    const cz_linear_grads *grads, cz_error *err)
{
    const linear_job job = {cpu, tokens, op, grads};
    const bool has_gemms = grads->in || grads->weight.data || grads->a.data || grads->b.data;
    const size_t n_column_items = cz_divide_up(op->out_width, CZ_ITEM_COLUMNS);
    const size_t n_token_items = cz_divide_up(tokens->n_tokens, CZ_ITEM_TOKENS);

    if (grads->bias.data)
        CZ_TRY(cz_cpu_run(job.cpu, sum_grads_by_columns, &job, n_column_items, err));
    else if (has_gemms && changes_grads(&job))
        CZ_TRY(cz_cpu_run(job.cpu, sum_grads_by_tokens, &job, n_token_items, err));
    CZ_TRY(compute_weight_grads(&job, err));
    if (op->adapter.rank > 0)
        CZ_TRY(compute_adapter_grads(&job, err));
    return grads->in ? compute_input_grads(&job, err) : CZ_OK;
}

cz_status cz_cpu_linear_backward(void *context, const cz_tokens *tokens, const cz_linear_op *ops,
                                 const cz_linear_grads *grads, size_t n_layers, cz_error *err)
{
    for (size_t i = n_layers; i-- > 0;)
        CZ_TRY(run_layer_backward(context, tokens, &ops[i], &grads[i], err));
    return CZ_OK;
}
