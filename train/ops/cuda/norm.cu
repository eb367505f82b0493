/* Layer and RMS norm. A thread holds its first pack of a line in registers, which up to a width of
 * 4,096 is its only one, and reads any others again from the cache. It keeps to its own columns, so
 * a line may be written where it was read. */
#include <assert.h>

#include "train/ops/cuda/lines.cuh"

extern "C" {
#include "train/ops/cuda/sums.h"
}

namespace
{

/* Calls `visit(packs, column)` for each of the thread's columns. `first` is what `fetch` gave for
 * the first of them. */
template <bool IS_WIDE, typename Packs, typename Fetch, typename Visit>
__device__ void pass_line(size_t width, const Packs &first, Fetch fetch, Visit visit)
{
    if (cz_first_column() < width)
        visit(first, cz_first_column());
    for (size_t column = cz_first_column() + cz_column_step(); IS_WIDE && column < width;
         column += cz_column_step())
        visit(fetch(column), column);
}

__device__ size_t count_left(size_t width, size_t column)
{
    return width - cz_min(column, width);
}

__device__ void normalize_pack(cz_floats &values, const cz_pack<float> &pack, size_t n_left,
                               cz_norm_stats stats)
{
    cz_unpack(values, pack);
    for (size_t i = 0; i < CZ_PACK; i++)
        values[i] = i < n_left ? (values[i] - stats.mean) * stats.inverse_deviation : 0.0F;
}

__device__ float mean_over_line(float partial, size_t width)
{
    return cz_block_reduce(partial, cz_plus{}) / static_cast<float>(width);
}

template <typename T> struct forward_packs {
    cz_pack<float> in;
    cz_pack<T> weight;
    cz_pack<T> bias;
};

template <typename T, bool IS_WIDE>
__global__ void normalize(cz_norm_op op, cz_dropout_rule masks, const uint64_t *seeds)
{
    using packs = forward_packs<T>;
    const size_t width = op.width;
    const size_t line = blockIdx.x * width;
    const auto fetch = [&](size_t column) {
        const size_t n_left = count_left(width, column);
        return packs{cz_fetch(op.in + line + column, n_left),
                     cz_fetch(static_cast<const T *>(op.weight) + column, n_left),
                     cz_fetch_optional<T>(op.bias, column, n_left)};
    };
    const packs first = fetch(cz_first_column());
    const auto find_mean = [&](float center, bool of_squares) {
        float sum = 0;
        pass_line<IS_WIDE>(width, first, fetch, [&](const packs &of, size_t column) {
            cz_floats values;
            normalize_pack(values, of.in, width - column, {center, 1});
            for (const float value : values)
                sum = of_squares ? fmaf(value, value, sum) : sum + value;
        });
        return mean_over_line(sum, width);
    };
    const float mean = op.is_rms ? 0.0F : find_mean(0, false);
    const cz_norm_stats stats = {mean, 1 / sqrtf(find_mean(mean, true) + op.eps)};
    const cz_mask mask = cz_token_mask(masks, seeds, blockIdx.x);
    if (threadIdx.x == 0)
        op.stats[blockIdx.x] = stats;

    pass_line<IS_WIDE>(width, first, fetch, [&](const packs &of, size_t column) {
        cz_floats values, weight, bias;
        normalize_pack(values, of.in, CZ_PACK, stats);
        cz_unpack(weight, of.weight);
        cz_unpack(bias, of.bias);
        for (size_t i = 0; i < CZ_PACK; i++)
            values[i] = fmaf(values[i], op.weight_offset + weight[i], bias[i]);
        cz_drop(values, mask, column);
        if (op.residual)
            cz_load_add(values, op.residual + line + column, width - column);
        if (op.out)
            cz_store(static_cast<T *>(op.out) + line + column, values, width - column);
        if (op.stream_out)
            cz_store(op.stream_out + line + column, values, width - column);
    });
}

struct parameter_sums {
    cz_floats weight = {};
    cz_floats bias = {};
};

struct backward_packs {
    cz_floats values = {}; /* The normalized input, */
    cz_floats grads = {};  /* and its gradient. */
    cz_pack<float> old = {};
};

/* The blocks take turns at the tokens, and each sums the parameters' gradients over its own. */
template <typename T> struct backward_args {
    cz_norm_op op;
    cz_norm_grads of;
    cz_dropout_rule masks;
    const uint64_t *seeds;
    size_t n_tokens;
    float *partials; /* [blocks, 2, stride]: the weight's sums and the bias's. */
    size_t stride;

    __device__ backward_packs load(size_t t, size_t column, parameter_sums &sums) const
    {
        const size_t start = t * op.width + column;
        const size_t n_left = count_left(op.width, column);
        const auto in = cz_fetch(op.in + start, n_left);
        const auto grad = cz_fetch_optional<T>(of.out, start, n_left);
        const auto weight = cz_fetch_optional<T>(of.in ? op.weight : nullptr, column, n_left);
        const auto stream_grad = cz_fetch_optional<float>(of.stream_out, start, n_left);
        backward_packs packs;
        normalize_pack(packs.values, in, n_left, op.stats[t]);
        cz_unpack(packs.grads, grad);
        cz_add_to(packs.grads, stream_grad);
        cz_drop(packs.grads, cz_token_mask(masks, seeds, t), column);
        for (size_t i = 0; i < CZ_PACK; i++)
            sums.weight[i] = fmaf(packs.grads[i], packs.values[i], sums.weight[i]);
        cz_add_to(sums.bias, packs.grads);
        cz_floats factors;
        cz_unpack(factors, weight);
        cz_add_to(factors, op.weight_offset);
        cz_multiply_by(packs.grads, factors);
        packs.old = cz_fetch_optional<float>(of.add_in ? of.in : nullptr, start, n_left);
        return packs;
    }

    __device__ void leave(cz_floats &sums, size_t index, size_t column, bool add) const
    {
        float *pack = partials + (2 * blockIdx.x + index) * stride + column;
        if (add)
            cz_load_add(sums, pack, CZ_PACK);
        cz_store(pack, sums, CZ_PACK);
    }

    __device__ void leave(parameter_sums &sums, size_t column, bool add) const
    {
        if (of.weight.data)
            leave(sums.weight, 0, column, add);
        if (of.bias.data)
            leave(sums.bias, 1, column, add);
    }

    template <bool IS_WIDE> __device__ void take_back(size_t t, parameter_sums &first_sums) const
    {
        const size_t width = op.width;
        const backward_packs first = load(t, cz_first_column(), first_sums);
        const auto load_and_sum = [&](size_t column) {
            parameter_sums sums;
            const backward_packs packs = load(t, column, sums);
            leave(sums, column, t != blockIdx.x);
            return packs;
        };
        float sum = 0;
        float dot = 0;
        pass_line<IS_WIDE>(width, first, load_and_sum, [&](const backward_packs &packs, size_t) {
            for (size_t i = 0; i < CZ_PACK; i++) {
                sum += packs.grads[i];
                dot = fmaf(packs.grads[i], packs.values[i], dot);
            }
        });
        if (!of.in)
            return;

        const float mean = op.is_rms ? 0.0F : mean_over_line(sum, width);
        const float projection = mean_over_line(dot, width);
        const float factor = op.stats[t].inverse_deviation;
        const auto load_again = [&](size_t column) {
            parameter_sums unused;
            return load(t, column, unused);
        };
        pass_line<IS_WIDE>(
            width, first, load_again, [&](const backward_packs &packs, size_t column) {
                const size_t start = t * width + column;
                cz_floats grads;
                for (size_t i = 0; i < CZ_PACK; i++)
                    grads[i] = (packs.grads[i] - mean - packs.values[i] * projection) * factor;
                cz_add_to(grads, packs.old);
                cz_store(of.in + start, grads, width - column);
                if (of.rounded_in)
                    cz_store(static_cast<T *>(of.rounded_in) + start, grads, width - column);
            });
    }
};

template <typename T, bool IS_WIDE>
__global__ void __launch_bounds__(CZ_MAX_LINE_THREADS, IS_WIDE ? 1 : 2)
    normalize_backward(backward_args<T> args)
{
    parameter_sums sums;
    for (size_t t = blockIdx.x; t < args.n_tokens; t += gridDim.x)
        args.template take_back<IS_WIDE>(t, sums);
    if (cz_first_column() < args.op.width)
        args.leave(sums, cz_first_column(), false);
}

bool is_wide(const cz_norm_op *op)
{
    return op->width > CZ_MAX_LINE_THREADS * CZ_PACK;
}

} // namespace

cz_status cz_cuda_norm(void *context, const cz_tokens *tokens, const cz_norm_op *op, cz_error *err)
{
    const auto *gpu = static_cast<const cz_ops_context *>(context);
    const cz_launch launch = cz_launch_lines(gpu, tokens->n_tokens, op->width, "a norm");
    return cz_with_type(gpu->dtype, [&](auto zero) {
        using T = decltype(zero);
        return launch(err, is_wide(op) ? normalize<T, true> : normalize<T, false>, *op,
                      cz_dropout_masks(op->dropout), tokens->seeds);
    });
}

cz_status cz_cuda_norm_backward(void *context, const cz_tokens *tokens, const cz_norm_op *op,
                                const cz_norm_grads *grads, cz_error *err)
{
    const auto *gpu = static_cast<const cz_ops_context *>(context);
    const size_t n_tokens = tokens->n_tokens;
    const bool trains = grads->weight.data || grads->bias.data;
    const size_t n_blocks = trains ? cz_norm_blocks(n_tokens, op->width) : n_tokens;
    const size_t stride = cz_line_stride(op->width);
    auto *partials = static_cast<float *>(gpu->scratch);
    assert(!trains || 2 * n_blocks * stride * sizeof(float) <= gpu->scratch_nbytes);
    const cz_launch launch = cz_launch_lines(gpu, n_blocks, op->width, "a norm's backward");
    CZ_TRY(cz_with_type(gpu->dtype, [&](auto zero) {
        using T = decltype(zero);
        const backward_args<T> args = {
            *op, *grads, cz_dropout_masks(op->dropout), tokens->seeds, n_tokens, partials, stride};
        return launch(err, is_wide(op) ? normalize_backward<T, true> : normalize_backward<T, false>,
                      args);
    }));
    cz_line_sums sums = {};
    sums.lines = partials;
    sums.dtype = CZ_FP32;
    sums.n_lines = n_blocks;
    sums.width = op->width;
    sums.stride = stride;
    sums.factor = 1;
    sums.outs[sums.n_outs++] = grads->weight;
    sums.outs[sums.n_outs++] = grads->bias;
    sums.out_dtype = gpu->dtype;
    return trains ? cz_sum_lines(gpu, &sums, err) : CZ_OK;
}
