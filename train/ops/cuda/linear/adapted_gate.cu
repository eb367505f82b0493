/* As matmuls of their own, the adapters would read or write the MLP's widest tensors six times. A
 * block here takes some columns of a slice of the tokens, a tile at a time through two buffers, and
 * a warp 16 of a tile's tokens. What it sums over its columns, or over its tokens, it leaves in the
 * scratch, where a second kernel adds the blocks' partial sums in order. */
#include <assert.h>

#include "train/ops/cuda/activation.cuh"
#include "train/ops/cuda/squares.cuh"

extern "C" {
#include "train/ops/cuda/linear/adapted_gate.h"
#include "train/ops/cuda/sums.h"
}

namespace
{

using Tiles = cz_tiles<__nv_bfloat16, CZ_GATE_TILE, 1, CZ_GATE_TILE>;
using square = cz_square<__nv_bfloat16>;
constexpr int TILE = CZ_GATE_TILE;
constexpr int COLUMNS = CZ_GATE_COLUMNS;
constexpr int RANK = CZ_MAX_GATE_RANK;

/* Of adapters, and of the tensors that go with them. */
enum {
    GATE,
    UP,
    DOWN
};

struct gate_args {
    cz_gate_op op;
    cz_gate_grads of;
    int n_tokens;
    int slice_tokens;
    int rank;
    const uint64_t *seeds;
    cz_dropout_rule masks; /* Of the down layer's adapter. */
    float factor;          /* Its scale, and its dropout's factor. */
    /* [column blocks, n_tokens, rank] for its `low`, or twice as wide for the others' gradient. */
    float *low_partials;
    float *factor_partials; /* [3, slices, width rank], for the gradients of b, b and a. */
};

/* The forward streams the two halves of the input, and the backward the output's gradient too. */
template <int N_STREAMS> struct gate_block {
    using tile = cz_tile_matrix<Tiles>;
    using low_tile = cz_padded_matrix<TILE, RANK>;

    struct memory {
        cz_padded_matrix<COLUMNS, RANK> bs[2];
        cz_padded_matrix<RANK, COLUMNS> a;
        low_tile lows[2][N_STREAMS]; /* The third holds the gradient of the down layer's. */
        tile tiles[2][N_STREAMS];
    };

    const gate_args &args;
    memory &shared = *static_cast<memory *>(cz_shared_memory());
    const ptrdiff_t width = static_cast<ptrdiff_t>(args.op.width);
    const int first_column = static_cast<int>(blockIdx.x) * COLUMNS;
    const int n_columns = min(static_cast<int>(width) - first_column, COLUMNS);

    /* The present tile. Its column counts from the block's first. */
    int token = 0;
    int column = 0;
    tile *tiles = nullptr;
    low_tile *lows = nullptr;
    cz_mask masks[2] = {};

    __device__ ptrdiff_t place(int line, int first, ptrdiff_t pitch) const
    {
        return line * pitch + first_column + first;
    }

    __device__ void fetch(tile *to, int line, int first) const
    {
        const int n_real = args.n_tokens - line;
        const auto *in = static_cast<const uint16_t *>(args.op.in) + place(line, first, 2 * width);
        CZ_UNROLLED (i, 2)
            to[i].fetch(in + i * width, 2 * width, n_real, n_columns - first);
        if constexpr (N_STREAMS > DOWN)
            to[DOWN].fetch(static_cast<const uint16_t *>(args.of.out) + place(line, first, width),
                           width, n_real, n_columns - first);
        if (first > 0)
            return;
        CZ_UNROLLED (i, N_STREAMS) {
            const cz_adapter_op &adapter = args.op.adapters[i];
            const auto *low = static_cast<const uint16_t *>(i == DOWN ? args.of.low : adapter.low);
            const auto pitch = static_cast<ptrdiff_t>(adapter.low_stride);
            shared.lows[line / TILE % 2][i].fetch(low + line * pitch, pitch, n_real, args.rank);
        }
    }

    __device__ void fetch_factors() const
    {
        CZ_UNROLLED (i, 2) {
            const auto *b = static_cast<const uint16_t *>(args.op.adapters[i].b);
            shared.bs[i].fetch(b + first_column * args.rank, args.rank, n_columns, args.rank);
        }
        const auto *a = static_cast<const uint16_t *>(args.op.adapters[DOWN].a);
        shared.a.fetch(a + first_column, width, args.rank, n_columns);
    }

    /* Calls `visit(low_sums)` for each tile, and leaves those sums after a token's last column. */
    template <int N_SUMS, typename Visit> __device__ void pass(Visit visit)
    {
        const int begin = static_cast<int>(blockIdx.y) * args.slice_tokens;
        const int end = min(args.n_tokens, begin + args.slice_tokens);
        int buffer = 0;
        fetch_factors();
        fetch(shared.tiles[0], begin, 0);
        for (token = begin; token < end; token += TILE) {
            cz_floats low_sums[N_SUMS] = {};
            lows = shared.lows[token / TILE % 2];
            CZ_UNROLLED (h, 2) {
                const int t = min(token + Tiles::own_line(0, h), end - 1);
                masks[h] = cz_token_mask(args.masks, args.seeds, static_cast<size_t>(t));
            }
            for (column = 0; column < n_columns; column += TILE, buffer ^= 1) {
                cz_await_copies();
                const bool goes_on = column + TILE < n_columns;
                if (goes_on || token + TILE < end)
                    fetch(shared.tiles[buffer ^ 1], goes_on ? token : token + TILE,
                          goes_on ? column + TILE : 0);
                tiles = shared.tiles[buffer];
                visit(low_sums);
            }
            const int line = token + Tiles::warp_first();
            const ptrdiff_t pitch = N_SUMS * args.rank;
            float *partial =
                args.low_partials + (ptrdiff_t{blockIdx.x} * args.n_tokens + line) * pitch;
            CZ_UNROLLED (i, N_SUMS)
                leave(partial + i * args.rank, pitch, 1, end - line, low_sums[i]);
        }
    }

    /* Writes a square that has a column for each of the rank's. */
    __device__ void leave(float *to, ptrdiff_t line_step, ptrdiff_t rank_step, int n_real,
                          const cz_floats &sums) const
    {
        CZ_UNROLLED (i, 8) {
            if (cz_square_line(i) < n_real && cz_square_column(i) < args.rank)
                to[cz_square_line(i) * line_step + cz_square_column(i) * rank_step] = sums[i];
        }
    }

    /* In what follows, `offset` is the column of the warp's square within the tile. */
    __device__ void load(cz_floats &values, int which, int offset) const
    {
        square::load<false>(tiles[which], Tiles::warp_first(), offset).widen(values);
    }

    __device__ square own_low(int which) const
    {
        return square::load<false>(lows[which], Tiles::warp_first(), 0);
    }

    __device__ void load_sums(cz_floats &values, int which, int offset) const
    {
        load(values, which, offset);
        cz_add_matmul(values, own_low(which),
                      square::load<false>(shared.bs[which], column + offset, 0));
    }

    __device__ square replace(int which, int offset, const cz_floats &values) const
    {
        const square rounded = square::round(values);
        rounded.store(tiles[which], Tiles::warp_first(), offset);
        return rounded;
    }

    __device__ void find_kept(cz_floats &kept, int offset) const
    {
        const int first = first_column + column + offset;
        CZ_UNROLLED (i, 8)
            kept[i] = 1;
        if (args.masks.threshold == 0)
            return;
        CZ_UNROLLED (i, 8)
            kept[i] =
                cz_mask_keeps(masks[i / 2 % 2], static_cast<uint32_t>(first + cz_square_column(i)))
                    ? 1.0F
                    : 0.0F;
    }

    __device__ void store(int which, void *to, ptrdiff_t pitch) const
    {
        tiles[which].store(static_cast<uint16_t *>(to) + place(token, column, pitch), pitch,
                           args.n_tokens - token, n_columns - column);
    }
};

using forward_block = gate_block<2>;
using backward_block = gate_block<3>;

__device__ void gate_square(const forward_block &block, int offset, cz_floats &low_sums)
{
    cz_floats gates, values, kept;
    block.load_sums(gates, GATE, offset);
    block.load_sums(values, UP, offset);
    cz_activate(gates, block.args.op.activation);
    cz_multiply_by(values, gates);
    block.replace(GATE, offset, values);
    block.find_kept(kept, offset);
    cz_multiply_by(values, kept);
    cz_add_matmul(low_sums, square::round(values),
                  square::load<false>(block.shared.a, 0, block.column + offset));
}

__global__ void __launch_bounds__(CZ_TILE_THREADS, 2) apply_adapted_gates(const gate_args args)
{
    if constexpr (CZ_HAS_TILES) {
        forward_block block = {args};
        block.pass<1>([&](cz_floats(&low_sums)[1]) {
#pragma unroll 2
            for (int offset = 0; offset < TILE; offset += 16)
                gate_square(block, offset, low_sums[0]);
            __syncwarp();
            block.store(GATE, args.op.out, block.width);
        });
    }
}

/* Leaves in the tiles what the factors' gradients come from: the gradients of the two sums, and the
 * down layer's masked input. */
__device__ void gate_square_backward(const backward_block &block, int offset,
                                     cz_floats (&low_sums)[2])
{
    cz_floats gates, slopes, values, grads, kept;
    cz_floats adapted = {};
    block.load_sums(gates, GATE, offset);
    block.load_sums(values, UP, offset);
    block.load(grads, DOWN, offset);
    cz_add_matmul(adapted, block.own_low(DOWN),
                  square::load<true>(block.shared.a, 0, block.column + offset));
    block.find_kept(kept, offset);
    cz_activate(gates, slopes, block.args.op.activation);

    cz_floats results[3];
    CZ_UNROLLED (i, 8) {
        const float grad = fmaf(adapted[i], kept[i] * block.args.factor, grads[i]);
        results[GATE][i] = grad * values[i] * slopes[i];
        results[UP][i] = grad * gates[i];
        results[DOWN][i] = values[i] * gates[i] * kept[i];
    }
    __syncwarp(); /* Nothing else keeps the compiler from moving a store above the loads. */
    CZ_UNROLLED (i, 2)
        cz_add_matmul(low_sums[i], block.replace(i, offset, results[i]),
                      square::load<true>(block.shared.bs[i], block.column + offset, 0));
    block.replace(DOWN, offset, results[DOWN]);
}

/* For these, a warp takes 16 of the tile's columns, and all its tokens. */
__device__ void add_factor_grads(const backward_block &block, cz_floats (&sums)[3])
{
    CZ_UNROLLED (k, TILE / 16) {
        CZ_UNROLLED (i, 3)
            cz_add_matmul(sums[i], square::load<true>(block.tiles[i], 16 * k, Tiles::warp_first()),
                          square::load<true>(block.lows[i], 16 * k, 0));
    }
}

__device__ void leave_factor_grads(const backward_block &block, int column,
                                   const cz_floats (&sums)[3])
{
    const ptrdiff_t rank = block.args.rank;
    CZ_UNROLLED (i, 3) {
        const ptrdiff_t column_step = i == DOWN ? 1 : rank;
        float *partial = block.args.factor_partials +
                         (i * ptrdiff_t{gridDim.y} + blockIdx.y) * block.width * rank;
        block.leave(partial + (block.first_column + column) * column_step, column_step,
                    i == DOWN ? block.width : 1, block.n_columns - column, sums[i]);
    }
}

__global__ void __launch_bounds__(CZ_TILE_THREADS, 2)
    apply_adapted_gates_backward(const gate_args args)
{
    if constexpr (CZ_HAS_TILES) {
        backward_block block = {args};
        cz_floats factor_sums[COLUMNS / TILE][3] = {};
        block.pass<2>([&](cz_floats(&low_sums)[2]) {
#pragma unroll 2
            for (int offset = 0; offset < TILE; offset += 16)
                gate_square_backward(block, offset, low_sums);
            __syncthreads();
            CZ_UNROLLED (i, 2)
                block.store(i, static_cast<uint16_t *>(args.of.in) + i * block.width,
                            2 * block.width);
            CZ_UNROLLED (i, COLUMNS / TILE)
                if (block.column == i * TILE)
                    add_factor_grads(block, factor_sums[i]);
        });
        CZ_UNROLLED (i, COLUMNS / TILE)
            leave_factor_grads(block, i * TILE + Tiles::warp_first(), factor_sums[i]);
    }
}

static_assert(sizeof(backward_block::memory) <= CZ_MAX_TILES_NBYTES);

} // namespace

cz_status cz_adapted_gate(const cz_ops_context *gpu, const cz_tokens *tokens, const cz_gate_op *op,
                          const cz_gate_grads *grads, cz_error *err)
{
    const cz_adapter_op &down = op->adapters[DOWN];
    const size_t n_tokens = tokens->n_tokens;
    const size_t n_across = cz_divide_up(op->width, COLUMNS);
    const size_t n_tiles = cz_divide_up(n_tokens, TILE);
    const size_t slice_tokens = cz_divide_up(n_tiles, cz_max(CZ_GATE_BLOCKS / n_across, 1)) * TILE;
    const size_t n_slices = cz_divide_up(n_tokens, slice_tokens);
    const size_t low_numel = n_tokens * down.rank;
    const size_t factor_numel = op->width * down.rank;
    assert(cz_adapted_gate_nbytes(n_tokens, op->width) <= gpu->scratch_nbytes);

    const gate_args args = {*op,
                            grads ? *grads : cz_gate_grads{},
                            static_cast<int>(n_tokens),
                            static_cast<int>(slice_tokens),
                            static_cast<int>(down.rank),
                            tokens->seeds,
                            cz_dropout_masks(down.dropout),
                            down.scale * cz_dropout_masks(down.dropout).factor,
                            static_cast<float *>(gpu->scratch),
                            static_cast<float *>(gpu->scratch) + n_across * 2 * low_numel};
    const dim3 grid(static_cast<unsigned>(n_across), static_cast<unsigned>(n_slices));
    cz_launch launch = cz_launch_blocks(gpu, grid, CZ_TILE_THREADS, "a gate with adapters");
    launch.shared_nbytes = grads ? sizeof(backward_block::memory) : sizeof(forward_block::memory);
    CZ_TRY(launch(err, grads ? apply_adapted_gates_backward : apply_adapted_gates, args));
    if (!grads) {
        const cz_partial_sums low = {
            args.low_partials, n_across, low_numel, args.factor, {down.low, false}};
        return cz_sum_partials(gpu, &low, 1, err);
    }
    cz_partial_sums sums[4] = {
        {args.low_partials, n_across, 2 * low_numel, 1, {grads->low, false}}};
    for (size_t i = 0; i < 3; i++)
        sums[i + 1] = {args.factor_partials + i * n_slices * factor_numel, n_slices, factor_numel,
                       i == DOWN ? args.factor : 1, grads->factors[i]};
    return cz_sum_partials(gpu, sums, CZ_LENGTH(sums), err);
}
