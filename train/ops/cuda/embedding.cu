#include "train/ops/cuda/lines.cuh"

namespace
{

template <typename T>
__device__ const T *find_entry(const void *embedding, const int32_t *entries, size_t width)
{
    return static_cast<const T *>(embedding) + static_cast<size_t>(entries[blockIdx.x]) * width;
}

template <typename T>
__global__ void look_up(cz_tokens tokens, cz_embedding_op op, cz_dropout_rule masks)
{
    const size_t t = blockIdx.x;
    const size_t width = op.width;
    const T *of_token = find_entry<T>(op.token_embeddings, tokens.ids, width);
    const T *of_position = op.n_positions > 0
                               ? find_entry<T>(op.position_embeddings, tokens.positions, width)
                               : nullptr;
    const T *of_type =
        op.n_types > 0 ? find_entry<T>(op.type_embeddings, tokens.types, width) : nullptr;
    const cz_mask mask = cz_token_mask(masks, tokens.seeds, t);

    for (size_t column = cz_first_column(); column < width; column += cz_column_step()) {
        cz_floats values;
        cz_load(values, of_token + column, width - column);
        cz_multiply_by(values, op.token_scale);
        if (of_position)
            cz_load_add(values, of_position + column, width - column);
        if (of_type)
            cz_load_add(values, of_type + column, width - column);
        cz_drop(values, mask, column);
        cz_store(op.out + t * width + column, values, width - column);
    }
}

} // namespace

cz_status cz_cuda_embedding(void *context, const cz_tokens *tokens, const cz_embedding_op *op,
                            cz_error *err)
{
    const auto *gpu = static_cast<const cz_ops_context *>(context);
    const cz_launch launch = cz_launch_lines(gpu, tokens->n_tokens, op->width, "the embedding");
    return cz_with_type(gpu->dtype, [&](auto zero) {
        return launch(err, look_up<decltype(zero)>, *tokens, *op, cz_dropout_masks(op->dropout));
    });
}
