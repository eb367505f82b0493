#include "train/ops/cuda/activation.cuh"

extern "C" {
#include "train/ops/cuda/linear/adapted_gate.h"
}

namespace
{

template <typename T> __global__ void apply_gates(cz_gate_op op)
{
    const size_t width = op.width;
    const T *in = static_cast<const T *>(op.in) + blockIdx.x * (2 * width);
    T *out = static_cast<T *>(op.out) + blockIdx.x * width;
    for (size_t column = cz_first_column(); column < width; column += cz_column_step()) {
        const auto gate = cz_fetch(in + column, width - column);
        const auto value = cz_fetch(in + width + column, width - column);
        cz_floats gates, values;
        cz_unpack(gates, gate);
        cz_unpack(values, value);
        cz_activate(gates, op.activation);
        cz_multiply_by(values, gates);
        cz_store(out + column, values, width - column);
    }
}

template <typename T> __global__ void apply_gates_backward(cz_gate_op op, cz_gate_grads of)
{
    const size_t width = op.width;
    const T *in = static_cast<const T *>(op.in) + blockIdx.x * (2 * width);
    const T *grad_out = static_cast<const T *>(of.out) + blockIdx.x * width;
    T *grad_in = static_cast<T *>(of.in) + blockIdx.x * (2 * width);
    for (size_t column = cz_first_column(); column < width; column += cz_column_step()) {
        const size_t n_left = width - column;
        const auto gate = cz_fetch(in + column, n_left);
        const auto value = cz_fetch(in + width + column, n_left);
        const auto grad = cz_fetch(grad_out + column, n_left);
        cz_floats gates, slopes, gate_grads, grads;
        cz_unpack(gates, gate);
        cz_activate(gates, slopes, op.activation);
        cz_unpack(gate_grads, value);
        cz_unpack(grads, grad);
        cz_multiply_by(gate_grads, grads);
        cz_multiply_by(gate_grads, slopes);
        cz_multiply_by(grads, gates);
        cz_store(grad_in + column, gate_grads, n_left);
        cz_store(grad_in + width + column, grads, n_left);
    }
}

} // namespace

cz_status cz_cuda_gate(void *context, const cz_tokens *tokens, const cz_gate_op *op, cz_error *err)
{
    const auto *gpu = static_cast<const cz_ops_context *>(context);
    if (op->adapters[0].rank > 0)
        return cz_adapted_gate(gpu, tokens, op, nullptr, err);
    const cz_launch launch = cz_launch_lines(gpu, tokens->n_tokens, op->width, "a gate");
    return cz_with_type(gpu->dtype,
                        [&](auto zero) { return launch(err, apply_gates<decltype(zero)>, *op); });
}

cz_status cz_cuda_gate_backward(void *context, const cz_tokens *tokens, const cz_gate_op *op,
                                const cz_gate_grads *grads, cz_error *err)
{
    const auto *gpu = static_cast<const cz_ops_context *>(context);
    if (op->adapters[0].rank > 0)
        return cz_adapted_gate(gpu, tokens, op, grads, err);
    if (!grads->in)
        return CZ_OK;
    const cz_launch launch = cz_launch_lines(gpu, tokens->n_tokens, op->width, "a gate's backward");
    return cz_with_type(gpu->dtype, [&](auto zero) {
        return launch(err, apply_gates_backward<decltype(zero)>, *op, *grads);
    });
}
