/* A block takes some pairs of a token. It works their angles out once, for all the heads. */
#include <math.h>

#include "train/ops/cuda/lines.cuh"

namespace
{

constexpr unsigned BLOCK_PAIRS = 128;

template <typename T> __global__ void rotate(cz_rotary_op op, const int32_t *positions)
{
    __shared__ float sines[BLOCK_PAIRS];
    __shared__ float cosines[BLOCK_PAIRS];
    const auto half_width = static_cast<unsigned>(op.n_pairs);
    const float *frequencies = cz_frequencies_of(&op, positions, gridDim.x, blockIdx.x);
    const unsigned first_pair = blockIdx.y * BLOCK_PAIRS;
    const unsigned n_pairs = min(half_width - first_pair, BLOCK_PAIRS);
    const auto n_packs = static_cast<unsigned>(cz_divide_up(n_pairs, CZ_PACK));
    const auto position = static_cast<float>(positions[blockIdx.x]);
    for (unsigned i = threadIdx.x; i < n_packs * CZ_PACK; i += blockDim.x) {
        /* sincosf() is within 2 ulp at any angle. The intrinsic __sincosf() is not, beyond pi. */
        const float angle = i < n_pairs ? __fmul_rn(position, frequencies[first_pair + i]) : 0;
        sincosf(op.is_inverse ? -angle : angle, &sines[i], &cosines[i]);
        sines[i] *= op.scale;
        cosines[i] *= op.scale;
    }
    __syncthreads();

    T *token = static_cast<T *>(op.values) + blockIdx.x * op.stride + first_pair;
    for (unsigned item = threadIdx.x; item < op.n_heads * n_packs; item += blockDim.x) {
        const size_t pair = item % n_packs * CZ_PACK;
        T *first = token + item / n_packs * op.head_width + pair;
        const auto x_pack = cz_fetch(first, n_pairs - pair);
        const auto y_pack = cz_fetch(first + half_width, n_pairs - pair);
        cz_floats xs, ys;
        cz_unpack(xs, x_pack);
        cz_unpack(ys, y_pack);
        for (size_t i = 0; i < CZ_PACK; i++) {
            const float x = xs[i];
            xs[i] = x * cosines[pair + i] - ys[i] * sines[pair + i];
            ys[i] = ys[i] * cosines[pair + i] + x * sines[pair + i];
        }
        cz_store(first, xs, n_pairs - pair);
        cz_store(first + half_width, ys, n_pairs - pair);
    }
}

} // namespace

cz_status cz_cuda_rotary(void *context, const cz_tokens *tokens, const cz_rotary_op *op,
                         cz_error *err)
{
    const auto *gpu = static_cast<const cz_ops_context *>(context);
    const size_t half_width = op->n_pairs;
    /* A thread for about two packs of pairs keeps more tokens on a multiprocessor at once. */
    const size_t width = cz_divide_up(op->n_heads * cz_min(half_width, BLOCK_PAIRS), 2);
    cz_launch launch = cz_launch_lines(gpu, tokens->n_tokens, width, "the rotary positions");
    launch.grid.y = static_cast<unsigned>(cz_divide_up(half_width, BLOCK_PAIRS));
    return cz_with_type(gpu->dtype, [&](auto zero) {
        return launch(err, rotate<decltype(zero)>, *op, tokens->positions);
    });
}
