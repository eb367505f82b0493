#include "train/ops/cpu/entries.h"

#define PIECE_COLUMNS ((size_t)512)

typedef struct gate_job gate_job;

/* Works on `n` columns of a token. `in_start` is that of the half which is activated. */
typedef void piece_work(const gate_job *gate, size_t in_start, size_t out_start, size_t n);

struct gate_job {
    const cz_cpu *cpu;
    size_t n_tokens;
    const cz_gate_op *op;
    const cz_gate_grads *grads;
    piece_work *work;
};

static void load(const gate_job *gate, float *dst, const void *tensor, size_t start, size_t n)
{
    const cz_dtype dtype = gate->cpu->activation_dtype;
    gate->cpu->vector->load(dst, cz_element(tensor, dtype, start), dtype, n);
}

static void store(const gate_job *gate, void *tensor, size_t start, const float *src, size_t n)
{
    const cz_dtype dtype = gate->cpu->activation_dtype;
    gate->cpu->vector->store(cz_element(tensor, dtype, start), dtype, src, n);
}

static void gate_piece(const gate_job *gate, size_t in_start, size_t out_start, size_t n)
{
    const cz_vector_kernels *vector = gate->cpu->vector;
    const cz_gate_op *op = gate->op;
    float gates[PIECE_COLUMNS];
    float values[PIECE_COLUMNS];

    load(gate, gates, op->in, in_start, n);
    load(gate, values, op->in, in_start + op->width, n);
    vector->activate(gates, op->activation, n);
    vector->multiply(values, gates, n);
    store(gate, op->out, out_start, values, n);
}

static void gate_piece_backward(const gate_job *gate, size_t in_start, size_t out_start, size_t n)
{
    const cz_vector_kernels *vector = gate->cpu->vector;
    const cz_gate_op *op = gate->op;
    float gates[PIECE_COLUMNS];
    float gate_grads[PIECE_COLUMNS];
    float grads[PIECE_COLUMNS];

    load(gate, gates, op->in, in_start, n);
    load(gate, gate_grads, op->in, in_start + op->width, n);
    load(gate, grads, gate->grads->out, out_start, n);
    vector->multiply(gate_grads, grads, n);
    vector->activate_backward(gate_grads, gates, op->activation, n);
    store(gate, gate->grads->in, in_start, gate_grads, n);

    vector->activate(gates, op->activation, n);
    vector->multiply(grads, gates, n);
    store(gate, gate->grads->in, in_start + op->width, grads, n);
}

static cz_status work_on_tokens(const void *job, size_t index, cz_cpu_thread *worker, cz_error *err)
{
    (void)worker, (void)err;
    const gate_job *gate = job;
    const size_t width = gate->op->width;
    const cz_slice slice = cz_slice_of(gate->n_tokens, CZ_ITEM_TOKENS, index);
    for (size_t t = slice.begin; t < slice.end; t++) {
        for (size_t column = 0; column < width; column += PIECE_COLUMNS) {
            const size_t n = cz_min(PIECE_COLUMNS, width - column);
            gate->work(gate, 2 * t * width + column, t * width + column, n);
        }
    }
    return CZ_OK;
}

cz_status cz_cpu_gate(void *context, const cz_tokens *tokens, const cz_gate_op *op, cz_error *err)
{
    const gate_job job = {context, tokens->n_tokens, op, NULL, gate_piece};
    const size_t n_items = cz_divide_up(tokens->n_tokens, CZ_ITEM_TOKENS);
    return cz_cpu_run(context, work_on_tokens, &job, n_items, err);
}

cz_status cz_cpu_gate_backward(void *context, const cz_tokens *tokens, const cz_gate_op *op,
                               const cz_gate_grads *grads, cz_error *err)
{
    const gate_job job = {context, tokens->n_tokens, op, grads, gate_piece_backward};
    const size_t n_items = cz_divide_up(tokens->n_tokens, CZ_ITEM_TOKENS);
    return grads->in ? cz_cpu_run(context, work_on_tokens, &job, n_items, err) : CZ_OK;
}
