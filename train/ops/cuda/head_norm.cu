/* A group of a warp's lanes takes a head, a pack each. A line is one head of one token. */
#include <assert.h>

#include "train/ops/cuda/lines.cuh"

extern "C" {
#include "train/ops/cuda/sums.h"
}

namespace
{

static_assert(CZ_MAX_NORMED_HEAD_WIDTH <= CZ_WARP * CZ_PACK, "a head fits a warp");
static_assert(CZ_MAX_NORMED_HEAD_WIDTH <= CZ_OP_THREADS, "a block has a thread for each column");

template <typename T> struct head_args {
    cz_head_norm_op op;
    size_t n_lines;
    unsigned n_lanes; /* Of a group: a power of two. */

    head_args(const cz_head_norm_op *of, size_t n_tokens)
        : op(*of), n_lines(n_tokens * of->n_heads), n_lanes(1)
    {
        while (n_lanes * CZ_PACK < op.head_width)
            n_lanes *= 2;
    }

    __device__ size_t column() const
    {
        return threadIdx.x % n_lanes * CZ_PACK;
    }

    /* Past the last line there is nothing, but the lanes still take part in the sums. */
    __device__ size_t count_left(size_t line) const
    {
        return line < n_lines ? op.head_width - cz_min(column(), op.head_width) : 0;
    }

    __device__ T *values(size_t line) const
    {
        const size_t start = line / op.n_heads * op.stride + line % op.n_heads * op.head_width;
        return static_cast<T *>(op.values) + start + column();
    }

    __device__ T *saved(size_t line) const
    {
        return static_cast<T *>(op.saved) + line * op.head_width + column();
    }

    __device__ void load_weight(cz_floats &weight) const
    {
        cz_load(weight, static_cast<const T *>(op.weight) + column(), count_left(0));
        cz_add_to(weight, op.weight_offset);
    }

    __device__ float mean_product(const cz_floats &xs, const cz_floats &ys) const
    {
        float sum = 0;
        for (size_t i = 0; i < CZ_PACK; i++)
            sum = fmaf(xs[i], ys[i], sum);
        for (unsigned distance = n_lanes / 2; distance > 0; distance /= 2)
            sum += __shfl_xor_sync(CZ_ALL_LANES, sum, distance);
        return sum / static_cast<float>(op.head_width);
    }

    /* Returns the factor. */
    __device__ float normalize(cz_floats &values) const
    {
        const float factor = 1 / sqrtf(mean_product(values, values) + op.eps);
        cz_multiply_by(values, factor);
        return factor;
    }
};

template <typename T> __global__ void normalize_heads(head_args<T> args)
{
    const size_t line = cz_item() / args.n_lanes;
    const size_t n_left = args.count_left(line);
    cz_floats values, weight;
    cz_load(values, args.values(line), n_left);
    args.load_weight(weight);
    if (args.op.saved)
        cz_store(args.saved(line), values, n_left);
    args.normalize(values);
    cz_multiply_by(values, weight);
    cz_store(args.values(line), values, n_left);
}

/* Each block leaves a line of `partials`: its sums of the weight's gradient. */
template <typename T>
__global__ void normalize_heads_backward(head_args<T> args, float *partials, size_t stride)
{
    __shared__ float of_threads[CZ_OP_THREADS * CZ_PACK];
    const size_t n_groups = CZ_OP_THREADS / args.n_lanes;
    cz_floats weight, sums = {};
    args.load_weight(weight);
    for (size_t first = blockIdx.x * n_groups; first < args.n_lines;
         first += gridDim.x * n_groups) {
        const size_t line = first + threadIdx.x / args.n_lanes;
        const size_t n_left = args.count_left(line);
        const auto grad_pack = cz_fetch(args.values(line), n_left);
        cz_floats values, grads;
        cz_load(values, args.saved(line), n_left);
        cz_unpack(grads, grad_pack);
        const float factor = args.normalize(values);
        for (size_t i = 0; i < CZ_PACK && n_left > 0; i++)
            sums[i] = fmaf(grads[i], values[i], sums[i]);
        cz_multiply_by(grads, weight);
        const float projection = args.mean_product(grads, values);
        for (size_t i = 0; i < CZ_PACK; i++)
            grads[i] = (grads[i] - values[i] * projection) * factor;
        cz_store(args.values(line), grads, n_left);
    }

    for (size_t i = 0; i < CZ_PACK; i++)
        of_threads[threadIdx.x * CZ_PACK + i] = sums[i];
    __syncthreads();
    if (!partials || threadIdx.x >= args.op.head_width)
        return;
    float sum = 0;
    for (size_t group = 0; group < n_groups; group++)
        sum += of_threads[group * args.n_lanes * CZ_PACK + threadIdx.x];
    partials[blockIdx.x * stride + threadIdx.x] = sum;
}

} // namespace

cz_status cz_cuda_head_norm(void *context, const cz_tokens *tokens, const cz_head_norm_op *op,
                            cz_error *err)
{
    const auto *gpu = static_cast<const cz_ops_context *>(context);
    return cz_with_type(gpu->dtype, [&](auto zero) {
        const head_args<decltype(zero)> args(op, tokens->n_tokens);
        const cz_launch launch =
            cz_launch_items(gpu, args.n_lines * args.n_lanes, "a norm of heads");
        return launch(err, normalize_heads<decltype(zero)>, args);
    });
}

cz_status cz_cuda_head_norm_backward(void *context, const cz_tokens *tokens,
                                     const cz_head_norm_op *op, cz_gradient weight, cz_error *err)
{
    const auto *gpu = static_cast<const cz_ops_context *>(context);
    cz_line_sums sums = {};
    sums.lines = gpu->scratch;
    sums.dtype = CZ_FP32;
    sums.n_lines = cz_head_norm_blocks(tokens->n_tokens);
    sums.width = op->head_width;
    sums.stride = cz_line_stride(op->head_width);
    sums.factor = 1;
    sums.outs[sums.n_outs++] = weight;
    sums.out_dtype = gpu->dtype;
    assert(sums.n_lines * sums.stride * sizeof(float) <= gpu->scratch_nbytes);
    auto *partials = weight.data ? static_cast<float *>(gpu->scratch) : nullptr;
    const cz_launch launch = cz_launch_blocks(gpu, dim3(static_cast<unsigned>(sums.n_lines)),
                                              CZ_OP_THREADS, "the backward of a norm of heads");
    CZ_TRY(cz_with_type(gpu->dtype, [&](auto zero) {
        const head_args<decltype(zero)> args(op, tokens->n_tokens);
        return launch(err, normalize_heads_backward<decltype(zero)>, args, partials, sums.stride);
    }));
    return partials ? cz_sum_lines(gpu, &sums, err) : CZ_OK;
}
