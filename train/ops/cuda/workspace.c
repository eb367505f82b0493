#include "train/ops/cuda/workspace.h"

#include "train/ops/gpu.h"

#define ATTENTION_BUDGET_NBYTES (192 * CZ_MIB)
#define MAX_TILE_SHARING ((size_t)4) /* With more query heads, a tile has fewer positions. */

/* The head's matmuls almost reach full speed with the smaller of these chunks. They gain a little
 * from the larger, which is used if it fits a budget. */
#define CHUNK_TARGETS ((size_t)2048)
#define HEAD_BUDGET_NBYTES (3 * CZ_GIB)

#define MAX_FUSED_WIDTH ((size_t)256)

/* A norm's backward has as many blocks as an H100 holds at once: on each of its multiprocessors, 32
 * warps, which take 256 columns each. */
#define N_MULTIPROCESSORS ((size_t)132)
#define NORM_WARPS ((size_t)32)
#define WARP_COLUMNS ((size_t)256)

size_t cz_line_stride(size_t width)
{
    return cz_round_up(width, 64);
}

size_t cz_norm_blocks(size_t n_tokens, size_t width)
{
    const size_t n_warps = cz_divide_up(cz_max(width, 1), WARP_COLUMNS);
    return cz_min(n_tokens, N_MULTIPROCESSORS * cz_max(NORM_WARPS / n_warps, 1));
}

size_t cz_head_norm_blocks(size_t n_tokens)
{
    return cz_norm_blocks(n_tokens, 8 * WARP_COLUMNS);
}

/* The uses, twice over for sorting, and the pieces' sums. */
size_t cz_embedding_backward_nbytes(size_t n_tokens, size_t width)
{
    return 2 * cz_line_stride(n_tokens) * sizeof(uint64_t) +
           cz_divide_up(n_tokens, CZ_PIECE_USES) * cz_line_stride(width) * sizeof(float);
}

bool cz_may_fuse(cz_dtype dtype, size_t head_width)
{
    return dtype != CZ_FP32 && head_width % 8 == 0 && head_width <= MAX_FUSED_WIDTH;
}

size_t cz_fused_attention_nbytes(size_t n_tokens, size_t n_heads)
{
    return n_tokens * n_heads * (sizeof(uint64_t) + sizeof(float));
}

/* For a number that is held both in fp32, as a matmul gives it, and as a matmul takes it. */
static size_t twofold_nbytes(cz_dtype dtype)
{
    return sizeof(float) + cz_dtype_nbytes(dtype);
}

size_t cz_tile_queries(size_t length, size_t n_sharing)
{
    return cz_min(length * n_sharing, CZ_TILE_QUERIES * cz_min(n_sharing, MAX_TILE_SHARING));
}

/* The backward needs more: queries, keys and values and their gradients, the output's gradient,
 * and a tile's weights and their gradients. */
static size_t attention_position_nbytes(cz_dtype dtype, size_t length, size_t head_width,
                                        size_t n_sharing)
{
    const size_t width = cz_round_up(head_width, CZ_GEMM_MULTIPLE);
    const size_t n_queries = cz_tile_queries(cz_round_up(length, CZ_GEMM_MULTIPLE), n_sharing);
    return ((n_sharing + 2) * width + 2 * n_queries) * twofold_nbytes(dtype) +
           n_sharing * width * cz_dtype_nbytes(dtype);
}

size_t cz_attention_head_nbytes(cz_dtype dtype, size_t length, size_t head_width, size_t n_sharing)
{
    return cz_round_up(length, CZ_GEMM_MULTIPLE) *
           attention_position_nbytes(dtype, length, head_width, n_sharing);
}

size_t cz_attention_nbytes(cz_dtype dtype, const cz_op_sizes *sizes)
{
    const size_t length = sizes->row_length;
    const size_t n_sharing = sizes->n_heads / cz_max(sizes->n_kv_heads, 1);
    /* Rows that are taken together are padded to the longest, which may double them. */
    const size_t n_positions = 2 * sizes->n_tokens * sizes->n_kv_heads;
    const size_t all_nbytes =
        n_positions * attention_position_nbytes(dtype, length, sizes->head_width, n_sharing);
    return cz_max(cz_min(all_nbytes, ATTENTION_BUDGET_NBYTES),
                  cz_attention_head_nbytes(dtype, length, sizes->head_width, n_sharing));
}

/* A plan does not know its GPU, and fp16 may run on one that has only tiled attention. */
static size_t any_attention_nbytes(cz_dtype dtype, const cz_op_sizes *sizes)
{
    const size_t fused_nbytes = cz_fused_attention_nbytes(sizes->n_tokens, sizes->n_heads);
    if (dtype == CZ_BF16 && cz_may_fuse(dtype, sizes->head_width))
        return fused_nbytes;
    return cz_max(fused_nbytes, cz_attention_nbytes(dtype, sizes));
}

/* A target's input and logits, and their gradients. */
static size_t target_nbytes(cz_dtype dtype, size_t width, size_t vocab_size)
{
    return (cz_line_stride(width) + cz_line_stride(vocab_size)) * twofold_nbytes(dtype);
}

size_t cz_head_chunk_limit(cz_dtype dtype, size_t width, size_t vocab_size, size_t max_chunk)
{
    const bool is_small =
        2 * CHUNK_TARGETS * target_nbytes(dtype, width, vocab_size) <= HEAD_BUDGET_NBYTES;
    const size_t limit = is_small ? 2 * CHUNK_TARGETS : CHUNK_TARGETS;
    return max_chunk > 0 ? cz_min(limit, max_chunk) : limit;
}

/* A chunk, the sums of the gradients over the chunks, and each target's loss. */
static size_t head_nbytes(cz_dtype dtype, const cz_op_sizes *sizes)
{
    const size_t n_targets = sizes->n_targets;
    const size_t limit =
        cz_head_chunk_limit(dtype, sizes->width, sizes->vocab_size, sizes->max_chunk);
    const size_t n_summed_lines = n_targets > limit ? 1 + sizes->rounds_head * sizes->width : 0;
    return cz_min(n_targets, limit) * target_nbytes(dtype, sizes->width, sizes->vocab_size) +
           n_summed_lines * cz_line_stride(sizes->vocab_size) * sizeof(float) +
           n_targets * sizeof(double);
}

/* Every GPU with bf16 has the instructions of fused attention. */
bool cz_gate_adapts(cz_dtype dtype, size_t width, size_t rank)
{
    return dtype == CZ_BF16 && width % 8 == 0 && rank % 8 == 0 && rank <= CZ_MAX_GATE_RANK;
}

/* Each block's partial sums of two `low` and of three factors. */
size_t cz_adapted_gate_nbytes(size_t n_tokens, size_t width)
{
    const size_t n_across = cz_divide_up(width, CZ_GATE_COLUMNS);
    const size_t n_blocks =
        cz_min(n_across * cz_divide_up(n_tokens, CZ_GATE_TILE), cz_max(n_across, CZ_GATE_BLOCKS));
    const size_t n_lines = 2 * n_across * n_tokens + 3 * n_blocks * CZ_GATE_COLUMNS;
    return n_lines * CZ_MAX_GATE_RANK * sizeof(float);
}

/* With dropout, an adapter holds its inputs or their gradients. A layer that adds to the residual
 * stream may hold its matmul's result. */
static size_t adapter_nbytes(const cz_op_sizes *sizes)
{
    if (sizes->adapter_rank == 0)
        return 0;
    const size_t width = cz_max(sizes->adapter_in_width, sizes->width);
    return cz_max(sizes->n_tokens * width * sizeof(float),
                  cz_adapted_gate_nbytes(sizes->n_tokens, width));
}

size_t cz_workspace_nbytes(cz_dtype dtype, const cz_op_sizes *sizes)
{
    const size_t n_norm_lines = 2 * cz_norm_blocks(sizes->n_tokens, sizes->width);
    const size_t needs[] = {
        CZ_N_EMBEDDINGS * cz_embedding_backward_nbytes(sizes->n_tokens, sizes->width),
        n_norm_lines * cz_line_stride(sizes->width) * sizeof(float),
        cz_head_norm_blocks(sizes->n_tokens) * CZ_MAX_NORMED_HEAD_WIDTH * sizeof(float),
        any_attention_nbytes(dtype, sizes),
        head_nbytes(dtype, sizes),
        adapter_nbytes(sizes),
    };
    size_t most = 0;
    for (size_t i = 0; i < CZ_LENGTH(needs); i++)
        most = cz_max(most, needs[i]);
    return CZ_FIXED_WORKSPACE_NBYTES + cz_round_up(most, 256);
}

static size_t outline_nbytes(void *context, const cz_op_sizes *sizes)
{
    return cz_workspace_nbytes(*(const cz_dtype *)context, sizes);
}

cz_ops cz_gpu_ops_outline(cz_dtype weight_dtype)
{
    static const cz_dtype contexts[] = {
        [CZ_FP32] = CZ_FP32, [CZ_BF16] = CZ_BF16, [CZ_FP16] = CZ_FP16};
    static const char *const names[] = {[CZ_FP32] = "cuBLAS, fp32 matmuls",
                                        [CZ_BF16] = "cuBLAS, bf16 matmuls",
                                        [CZ_FP16] = "cuBLAS, fp16 matmuls"};
    return (cz_ops){
        .name = names[weight_dtype],
        .context = (void *)&contexts[weight_dtype],
        .weight_dtype = weight_dtype,
        .activation_dtype = weight_dtype,
        .workspace_nbytes = outline_nbytes,
        .gate_adapts = cz_gate_adapts,
    };
}
