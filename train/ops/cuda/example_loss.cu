/* A block takes an example, and works in double precision. */
#include <math.h>

#include "train/ops/cuda/lines.cuh"

extern "C" {
#include "train/ops/cuda/sums.h"
}

namespace
{

__global__ void find_cross_entropies(cz_example_loss_op op, double *losses)
{
    const float *logits = op.in + blockIdx.x * op.width;
    const double label = op.answers[blockIdx.x];
    float largest = -INFINITY;
    for (size_t i = threadIdx.x; i < op.width; i += blockDim.x)
        largest = fmaxf(largest, logits[i]);
    const double top = cz_block_reduce(largest, cz_larger{});
    double sum = 0;
    for (size_t i = threadIdx.x; i < op.width; i += blockDim.x)
        sum += exp(logits[i] - top);
    sum = cz_block_reduce(sum, cz_plus{});

    if (threadIdx.x == 0)
        losses[blockIdx.x] = isnan(label) ? 0 : log(sum) + top - logits[static_cast<size_t>(label)];
    for (size_t i = threadIdx.x; op.grad_in && i < op.width; i += blockDim.x) {
        const double grad = exp(logits[i] - top) / sum - (static_cast<double>(i) == label);
        op.grad_in[blockIdx.x * op.width + i] =
            isnan(label) ? 0 : static_cast<float>(op.loss_factor * grad);
    }
}

__device__ double dot(const float *a, const float *b, size_t width)
{
    double sum = 0;
    for (size_t i = threadIdx.x; i < width; i += blockDim.x)
        sum += static_cast<double>(a[i]) * b[i];
    return cz_block_reduce(sum, cz_plus{});
}

__global__ void find_cosine_errors(cz_example_loss_op op, double *losses)
{
    const size_t start = blockIdx.x * (2 * op.width);
    const float *a = op.in + start;
    const float *b = a + op.width;
    const double score = op.answers[blockIdx.x];
    const double a_length = fmax(sqrt(dot(a, a, op.width)), CZ_MIN_VECTOR_LENGTH);
    const double b_length = fmax(sqrt(dot(b, b, op.width)), CZ_MIN_VECTOR_LENGTH);
    const double cosine = dot(a, b, op.width) / (a_length * b_length);

    if (threadIdx.x == 0) {
        op.cosines[blockIdx.x] = static_cast<float>(cosine);
        losses[blockIdx.x] = isnan(score) ? 0 : (cosine - score) * (cosine - score);
    }
    const double slope = 2 * op.loss_factor * (cosine - score);
    for (size_t i = threadIdx.x; op.grad_in && i < op.width; i += blockDim.x) {
        const double a_unit = a[i] / a_length;
        const double b_unit = b[i] / b_length;
        const double a_grad = slope * (b_unit - cosine * a_unit) / a_length;
        const double b_grad = slope * (a_unit - cosine * b_unit) / b_length;
        op.grad_in[start + i] = isnan(score) ? 0 : static_cast<float>(a_grad);
        op.grad_in[start + op.width + i] = isnan(score) ? 0 : static_cast<float>(b_grad);
    }
}

} // namespace

cz_status cz_cuda_example_loss(void *context, const cz_tokens *tokens, const cz_example_loss_op *op,
                               cz_error *err)
{
    const auto *gpu = static_cast<const cz_ops_context *>(context);
    const size_t n_examples = op->compares ? tokens->n_rows / 2 : tokens->n_rows;
    const cz_launch launch = cz_launch_lines(gpu, n_examples, op->width, "the examples' loss");
    auto *losses = static_cast<double *>(gpu->scratch);
    CZ_TRY(launch(err, op->compares ? find_cosine_errors : find_cross_entropies, *op, losses));
    return cz_sum_losses(gpu, op->loss, losses, n_examples, err);
}
