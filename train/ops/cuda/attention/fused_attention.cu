/* Chooses the tiles of fused attention, from the sizes alone, and launches its kernels. */
#include "train/ops/cuda/attention/fused_attention.cuh"

#include <assert.h>

#include "train/ops/cuda/lines.cuh"

extern "C" {
#include "train/ops/cuda/attention/fused_attention.h"
}

namespace
{

using namespace fused;

constexpr size_t MAX_GRID_ROWS = 65535;

/* For each padded width, the tiles that were fastest on Hopper. With dropout, or too few blocks to
 * fill the GPU, the small tiles were fastest. */
template <typename T, int D> struct tilings;

template <typename T> struct tilings<T, 64> {
    using large_forward = cz_tiles<T, 64, 2, 64>;
    using large_queries = cz_tiles<T, 64, 2, 64>;
    using large_keys = cz_tiles<T, 64, 2, 32>;
    using forward = cz_tiles<T, 64, 1, 64>;
    using queries = cz_tiles<T, 64, 1, 64>;
    using keys = cz_tiles<T, 64, 1, 64>;
};

template <typename T> struct tilings<T, 128> {
    using large_forward = cz_tiles<T, 128, 2, 64>;
    using forward = cz_tiles<T, 128, 1, 64>;
    using queries = cz_tiles<T, 128, 1, 64>;
    using keys = cz_tiles<T, 128, 1, 32>;
    using large_queries = queries;
    using large_keys = keys;
};

template <typename T> struct tilings<T, 256> {
    using forward = cz_tiles<T, 256, 1, 32>;
    using queries = cz_tiles<T, 256, 1, 16>;
    using keys = cz_tiles<T, 256, 1, 16>;
    using large_forward = forward;
    using large_queries = queries;
    using large_keys = keys;
};

struct attention_call {
    const cz_ops_context *gpu;
    problem p;
    size_t n_rows;
    size_t longest;
    bool is_backward;
    cz_error *err;

    template <size_t SHARED_NBYTES>
    cz_status launch(void (*kernel)(problem), int n_heads, size_t block_lines) const
    {
        static_assert(SHARED_NBYTES <= CZ_MAX_TILES_NBYTES);
        problem some_rows = p;
        for (size_t row = 0; row < n_rows; row += MAX_GRID_ROWS) {
            const dim3 grid(static_cast<unsigned>(n_heads),
                            static_cast<unsigned>(cz_min(n_rows - row, MAX_GRID_ROWS)),
                            static_cast<unsigned>(cz_divide_up(longest, block_lines)));
            cz_launch start = cz_launch_blocks(gpu, grid, CZ_TILE_THREADS, "fused attention");
            start.shared_nbytes = SHARED_NBYTES;
            some_rows.row_starts = p.row_starts + row;
            CZ_TRY(start(err, kernel, some_rows));
        }
        return CZ_OK;
    }

    /* Calls `body` with a value of the tiles' type, and one that says whether there is dropout. */
    template <typename Large, typename Small, typename Body>
    cz_status choose(int n_heads, Body body) const
    {
        if (p.masks.threshold > 0)
            return body(Small{}, std::true_type{});
        if (static_cast<size_t>(p.n_tokens) * static_cast<size_t>(n_heads) >=
            CZ_MIN_LARGE_TILE_LINES)
            return body(Large{}, std::false_type{});
        return body(Small{}, std::false_type{});
    }

    template <typename Of> cz_status forward() const
    {
        const auto run = [this](auto tiles, auto drops) {
            using Tiles = decltype(tiles);
            return launch<query_block<Tiles>::shared_nbytes(false)>(
                attention_forward<Tiles, decltype(drops)::value>, p.n_heads, Tiles::M);
        };
        if (gpu->info.capability < CZ_HOPPER_CAPABILITY)
            return choose<before_hopper<typename Of::large_forward>, typename Of::forward>(
                p.n_heads, run);
        return choose<typename Of::large_forward, typename Of::forward>(p.n_heads, run);
    }

    template <typename Of> cz_status backward_to_queries() const
    {
        const auto run = [this](auto tiles, auto drops) {
            using Tiles = decltype(tiles);
            return launch<query_block<Tiles>::shared_nbytes(true)>(
                attention_query_grads<Tiles, decltype(drops)::value>, p.n_heads, Tiles::M);
        };
        return choose<typename Of::large_queries, typename Of::queries>(p.n_heads, run);
    }

    template <typename Of, bool OF_KEYS, bool OF_VALUES> cz_status backward_to_keys() const
    {
        const auto run = [this](auto tiles, auto drops) {
            using Tiles = decltype(tiles);
            constexpr bool DROPS = decltype(drops)::value;
            return launch<key_block<Tiles, DROPS>::shared_nbytes()>(
                attention_key_grads<Tiles, DROPS, OF_KEYS, OF_VALUES>, p.n_kv_heads, Tiles::M);
        };
        return choose<typename Of::large_keys, typename Of::keys>(p.n_kv_heads, run);
    }

    template <typename T, int D> cz_status run_padded() const
    {
        using Of = tilings<T, D>;
        if (!is_backward)
            return forward<Of>();
        CZ_TRY(backward_to_queries<Of>());
        if constexpr (D < 256) {
            return backward_to_keys<Of, true, true>();
        } else {
            CZ_TRY((backward_to_keys<Of, true, false>()));
            return backward_to_keys<Of, false, true>();
        }
    }

    template <typename T> cz_status run() const
    {
        if (p.width <= 64)
            return run_padded<T, 64>();
        return p.width <= 128 ? run_padded<T, 128>() : run_padded<T, 256>();
    }
};

band band_of(const cz_attention_op *op)
{
    if (op->is_bidirectional)
        return {-UNBOUNDED, UNBOUNDED};
    return {0, op->window > 0 ? static_cast<int>(cz_min(op->window - 1, UNBOUNDED)) : UNBOUNDED};
}

} // namespace

cz_status cz_check_fused_attention(const cz_ops_context *gpu, cz_error *err)
{
    if (gpu->dtype == CZ_FP32 || gpu->info.capability < CZ_FUSED_CAPABILITY)
        return CZ_OK;
    cudaFuncAttributes attributes;
    const cudaError_t code =
        cudaFuncGetAttributes(&attributes, attention_forward<tilings<__half, 64>::forward, false>);
    CZ_TRY(cz_cuda_check(gpu->device, code, "loading fused attention", err));
    if (attributes.ptxVersion >= CZ_FUSED_CAPABILITY)
        return CZ_OK;
    return cz_fail(err, CZ_ERR_UNSUPPORTED,
                   "czero was built only for GPUs before Ampere, and %s is newer; build it with %d "
                   "in CMAKE_CUDA_ARCHITECTURES",
                   gpu->info.name, gpu->info.capability);
}

cz_status cz_fused_attention(const cz_ops_context *gpu, const cz_tokens *tokens,
                             const cz_attention_op *op, const cz_attention_grads *grads,
                             cz_error *err)
{
    const size_t n_lines = tokens->n_tokens * op->n_heads;
    problem p = {};
    p.qkv = static_cast<const uint16_t *>(op->qkv);
    p.out = static_cast<uint16_t *>(op->out);
    p.lse = op->lse;
    if (grads) {
        assert(cz_fused_attention_nbytes(tokens->n_tokens, op->n_heads) <= gpu->scratch_nbytes);
        p.grad_out = static_cast<const uint16_t *>(grads->out);
        p.grad_qkv = static_cast<uint16_t *>(grads->qkv);
        p.mask_keys = static_cast<uint64_t *>(gpu->scratch);
        p.deltas = reinterpret_cast<float *>(p.mask_keys + n_lines);
    }
    p.row_starts = tokens->row_starts;
    p.seeds = tokens->seeds;
    p.n_tokens = static_cast<int>(tokens->n_tokens);
    p.n_heads = static_cast<int>(op->n_heads);
    p.n_kv_heads = static_cast<int>(op->n_kv_heads);
    p.width = static_cast<int>(op->head_width);
    p.seen = band_of(op);
    p.scale = op->scale;
    p.masks = cz_dropout_masks(op->dropout);

    const attention_call call = {gpu, p, tokens->n_rows, cz_longest_row(tokens), grads != nullptr,
                                 err};
    return gpu->dtype == CZ_BF16 ? call.run<__nv_bfloat16>() : call.run<__half>();
}
