#include "train/ops/cuda/lines.cuh"

extern "C" {
#include "train/ops/cuda/linear/adapter.h"
}

namespace
{

template <typename T, typename From>
__global__ void mask_lines(cz_gemm_output out, const From *in, const uint64_t *seeds,
                           cz_dropout_rule masks)
{
    const size_t width = out.stride;
    const cz_mask mask = cz_token_mask(masks, seeds, blockIdx.x);
    for (size_t column = cz_first_column(); column < width; column += cz_column_step()) {
        const size_t start = blockIdx.x * width + column;
        const auto given = cz_fetch(in + start, width - column);
        const auto old = cz_fetch_optional<T>(out.add ? out.data : nullptr, start, width - column);
        cz_floats values;
        cz_unpack(values, given);
        cz_drop(values, mask, column);
        cz_add_to(values, old);
        cz_store(static_cast<T *>(out.data) + start, values, width - column);
    }
}

} // namespace

cz_status cz_mask_lines(const cz_ops_context *gpu, const cz_tokens *tokens, cz_dropout dropout,
                        const void *in, cz_dtype in_dtype, cz_gemm_output out, cz_error *err)
{
    const cz_launch launch =
        cz_launch_lines(gpu, tokens->n_tokens, out.stride, "an adapter's dropout");
    cz_dropout_rule masks = cz_dropout_masks(dropout);
    masks.factor = 1;
    return cz_with_types(gpu->dtype, in_dtype == CZ_FP32, [&](auto zero, auto from) {
        using From = decltype(from);
        return launch(err, mask_lines<decltype(zero), From>, out, static_cast<const From *>(in),
                      tokens->seeds, masks);
    });
}
