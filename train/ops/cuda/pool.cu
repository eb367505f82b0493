/* Every pooling is the mean of a range of a row's tokens. In both grids, x is the row. */
#include "train/ops/cuda/lines.cuh"

namespace
{

constexpr size_t MAX_ROW_BLOCKS = 64; /* In the backward, they take turns at a row's tokens. */

struct token_range {
    size_t begin;
    size_t end;
};

__device__ token_range find_row(const cz_tokens &tokens)
{
    const int32_t *start = tokens.row_starts + blockIdx.x;
    return {static_cast<size_t>(start[0]), static_cast<size_t>(start[1])};
}

__device__ token_range find_pooled(token_range row, cz_pooling pooling)
{
    return {pooling == CZ_POOL_LAST ? row.end - 1 : row.begin,
            pooling == CZ_POOL_FIRST ? row.begin + 1 : row.end};
}

__device__ void average(cz_floats &values, token_range pooled)
{
    for (size_t i = 0; i < CZ_PACK; i++)
        values[i] /= static_cast<float>(pooled.end - pooled.begin);
}

template <typename T>
__global__ void pool_rows(cz_tokens tokens, cz_pool_op op, cz_dropout_rule masks)
{
    const size_t width = op.width;
    const token_range row = find_row(tokens);
    const token_range pooled = find_pooled(row, op.pooling);
    const cz_mask mask = cz_token_mask(masks, tokens.seeds, row.begin);
    for (size_t column = cz_first_column(); column < width; column += cz_column_step()) {
        const size_t start = blockIdx.x * width + column;
        cz_floats values = {};
        for (size_t t = pooled.begin; t < pooled.end; t++)
            cz_load_add(values, op.in + t * width + column, width - column);
        average(values, pooled);
        cz_drop(values, mask, column);
        if (op.has_fp32_out)
            cz_store(static_cast<float *>(op.out) + start, values, width - column);
        else
            cz_store(static_cast<T *>(op.out) + start, values, width - column);
    }
}

template <typename T>
__global__ void pool_rows_backward(cz_tokens tokens, cz_pool_op op, cz_dropout_rule masks,
                                   cz_pool_grads of)
{
    const size_t width = op.width;
    const token_range row = find_row(tokens);
    const token_range pooled = find_pooled(row, op.pooling);
    const cz_mask mask = cz_token_mask(masks, tokens.seeds, row.begin);
    const cz_floats zeros = {};
    for (size_t column = cz_first_column(); column < width; column += cz_column_step()) {
        const size_t n_left = width - column;
        cz_floats grads;
        cz_load_either<T>(grads, of.out, op.has_fp32_out, blockIdx.x * width + column, n_left);
        cz_drop(grads, mask, column);
        average(grads, pooled);
        for (size_t t = row.begin + blockIdx.y; t < row.end; t += gridDim.y) {
            if (t >= pooled.begin && t < pooled.end)
                cz_store(of.in + t * width + column, grads, n_left);
            else
                cz_store(of.in + t * width + column, zeros, n_left);
        }
    }
}

} // namespace

cz_status cz_cuda_pool(void *context, const cz_tokens *tokens, const cz_pool_op *op, cz_error *err)
{
    const auto *gpu = static_cast<const cz_ops_context *>(context);
    const cz_launch launch = cz_launch_lines(gpu, tokens->n_rows, op->width, "pooling");
    return cz_with_type(gpu->dtype, [&](auto zero) {
        return launch(err, pool_rows<decltype(zero)>, *tokens, *op, cz_dropout_masks(op->dropout));
    });
}

cz_status cz_cuda_pool_backward(void *context, const cz_tokens *tokens, const cz_pool_op *op,
                                const cz_pool_grads *grads, cz_error *err)
{
    const auto *gpu = static_cast<const cz_ops_context *>(context);
    if (!grads->in)
        return CZ_OK;
    cz_launch launch = cz_launch_lines(gpu, tokens->n_rows, op->width, "pooling's backward");
    launch.grid.y =
        static_cast<unsigned>(cz_min(tokens->n_tokens / tokens->n_rows, MAX_ROW_BLOCKS));
    return cz_with_type(gpu->dtype, [&](auto zero) {
        return launch(err, pool_rows_backward<decltype(zero)>, *tokens, *op,
                      cz_dropout_masks(op->dropout), *grads);
    });
}
