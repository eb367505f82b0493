#include "train/ops/cuda/activation.cuh"
#include "train/ops/cuda/column_sums.cuh"

extern "C" {
#include "train/ops/cuda/linear/linear.h"
#include "train/ops/cuda/sums.h"
}

namespace
{

template <typename T> __global__ void spread_bias(cz_gemm_output sums, const T *bias, size_t width)
{
    T *line = static_cast<T *>(sums.data) + blockIdx.x * sums.stride;
    for (size_t column = cz_first_column(); column < width; column += cz_column_step()) {
        cz_floats values;
        cz_load(values, bias + column, width - column);
        if (sums.add)
            cz_load_add(values, line + column, width - column);
        cz_store(line + column, values, width - column);
    }
}

template <typename T, typename GemmOut>
__global__ void finish_layer(cz_linear_op op, bool gives_fp32, cz_dropout_rule masks,
                             const uint64_t *seeds, const GemmOut *gemm_out)
{
    const size_t width = op.out_width;
    const cz_mask mask = cz_token_mask(masks, seeds, blockIdx.x);
    for (size_t column = cz_first_column(); column < width; column += cz_column_step()) {
        const size_t start = blockIdx.x * width + column;
        const size_t n_left = width - column;
        const auto result = cz_fetch(gemm_out + start, n_left);
        const auto bias = cz_fetch_optional<T>(op.bias, column, n_left);
        const auto residual = cz_fetch_optional<float>(op.residual, start, n_left);
        cz_floats values;
        cz_unpack(values, result);
        cz_add_to(values, bias);
        if (op.sum && op.sum != gemm_out)
            cz_store(static_cast<T *>(op.sum) + start, values, n_left);
        cz_activate(values, op.activation);
        cz_drop(values, mask, column);
        cz_add_to(values, residual);
        if (gives_fp32)
            cz_store(static_cast<float *>(op.out) + start, values, n_left);
        else
            cz_store(static_cast<T *>(op.out) + start, values, n_left);
    }
}

/* The bias's gradient is summed from fp32 values, before they are rounded for the matmuls. */
template <typename T, typename Grad>
__global__ void compute_sum_grads(cz_tokens tokens, cz_linear_op op, cz_dropout_rule masks,
                                  cz_linear_grads of, cz_column_sums columns)
{
    const size_t width = op.out_width;
    const size_t column = cz_band_column();
    const void *sums = op.activation == CZ_ACTIVATION_NONE ? nullptr : op.sum;
    cz_floats bias_sums = {};
    for (size_t t = cz_first_line(); t < tokens.n_tokens && column < width; t += cz_line_step()) {
        const size_t start = t * width + column;
        const size_t n_left = width - column;
        const auto grad = cz_fetch(static_cast<const Grad *>(of.out) + start, n_left);
        const auto sum = cz_fetch_optional<T>(sums, start, n_left);
        const cz_mask mask = cz_token_mask(masks, tokens.seeds, t);
        cz_floats grads, values, slopes;
        cz_unpack(grads, grad);
        cz_unpack(values, sum);
        cz_drop(grads, mask, column);
        cz_activate(values, slopes, op.activation);
        cz_multiply_by(grads, slopes);
        cz_store(static_cast<T *>(of.sum) + start, grads, n_left);
        cz_add_to(bias_sums, grads);
    }
    columns.collect<T>(bias_sums, of.bias);
}

} // namespace

cz_status cz_spread_bias(const cz_ops_context *gpu, size_t n_tokens, const cz_linear_op *op,
                         cz_gemm_output sums, cz_error *err)
{
    const cz_launch launch = cz_launch_lines(gpu, n_tokens, op->out_width, "adding a bias");
    return cz_with_type(gpu->dtype, [&](auto zero) {
        using T = decltype(zero);
        return launch(err, spread_bias<T>, sums, static_cast<const T *>(op->bias), op->out_width);
    });
}

cz_status cz_finish_layer(const cz_ops_context *gpu, const cz_tokens *tokens,
                          const cz_linear_op *op, cz_gemm_output gemm_out, cz_error *err)
{
    const cz_launch launch =
        cz_launch_lines(gpu, tokens->n_tokens, op->out_width, "a linear layer's output");
    return cz_with_types(gpu->dtype, gemm_out.dtype == CZ_FP32, [&](auto zero, auto result) {
        using GemmOut = decltype(result);
        return launch(err, finish_layer<decltype(zero), GemmOut>, *op, cz_gives_fp32(op),
                      cz_dropout_masks(op->dropout), tokens->seeds,
                      static_cast<const GemmOut *>(gemm_out.data));
    });
}

cz_status cz_compute_sum_grads(const cz_ops_context *gpu, const cz_tokens *tokens,
                               const cz_linear_op *op, const cz_linear_grads *grads, cz_error *err)
{
    const bool is_apart = op->out_stride == 0 && grads->sum != grads->out && !grads->has_sum;
    if (op->activation != CZ_ACTIVATION_NONE || op->dropout.rate > 0 || is_apart) {
        const cz_launch launch =
            cz_launch_bands(gpu, tokens->n_tokens, op->out_width, 1, "a linear layer's backward");
        return cz_with_types(gpu->dtype, cz_gives_fp32(op), [&](auto zero, auto grad) {
            return launch(err, compute_sum_grads<decltype(zero), decltype(grad)>, *tokens, *op,
                          cz_dropout_masks(op->dropout), *grads,
                          cz_column_sums(gpu, op->out_width));
        });
    }
    cz_line_sums bias = {};
    bias.lines = grads->out;
    bias.dtype = cz_gives_fp32(op) ? CZ_FP32 : gpu->dtype;
    bias.n_lines = tokens->n_tokens;
    bias.width = op->out_width;
    bias.stride = cz_out_stride(op);
    bias.factor = 1;
    bias.outs[bias.n_outs++] = grads->bias;
    bias.out_dtype = gpu->dtype;
    return grads->bias.data ? cz_sum_lines(gpu, &bias, err) : CZ_OK;
}
