/* For an embedding's gradient the tokens are sorted by the entry that they use. An entry's tokens
 * are then summed in that order, in pieces where they are many, and rounded once. A use is the
 * number of an entry in the high 32 bits, and that of a token in the low ones. In every grid, y
 * chooses the embedding. */
#include <assert.h>

#include <utility>

#include "train/ops/cuda/lines.cuh"

namespace
{

constexpr unsigned TOKEN_BITS = 32;
/* In each pass of the sort. Four passes are then enough for any batch. */
constexpr size_t MERGED_RUNS = 64;

struct embedding_args {
    const int32_t *entries; /* Which one each token uses. */
    cz_padding padding;
    float scale;
    cz_gradient gradient;
    uint64_t *uses;
    uint64_t *spare;
    /* A line for each CZ_PIECE_USES uses: the sum of those that continue an earlier entry. */
    float *pieces;
};

struct backward_args {
    embedding_args embeddings[CZ_N_EMBEDDINGS];
    size_t n_tokens;
    size_t width;
    size_t stride; /* Of the pieces. */
    const float *grad_out;
    cz_dropout_rule masks;
    const uint64_t *seeds;

    __device__ embedding_args embedding() const
    {
        if (blockIdx.y == 0)
            return embeddings[0];
        return blockIdx.y == 1 ? embeddings[1] : embeddings[2];
    }
};

/* The index of the first use from `begin` to `end`, which are sorted, that is not below `bound`. */
__device__ size_t find(const uint64_t *uses, size_t begin, size_t end, uint64_t bound)
{
    while (begin < end) {
        const size_t middle = (begin + end) / 2;
        if (uses[middle] < bound)
            begin = middle + 1;
        else
            end = middle;
    }
    return begin;
}

/* Merges sorted runs of `uses` into `spare`. No two uses are equal, so one's place follows from how
 * many in each run are below it. Runs of one come straight from the entries. */
__global__ void merge_uses(backward_args args, size_t run_length)
{
    const embedding_args embedding = args.embedding();
    const size_t index = cz_item();
    if (index >= args.n_tokens)
        return;
    const auto use_of = [&](size_t t) {
        return static_cast<uint64_t>(embedding.entries[t]) << TOKEN_BITS | t;
    };
    const uint64_t use = run_length == 1 ? use_of(index) : embedding.uses[index];
    const size_t first = index - index % (MERGED_RUNS * run_length);
    const size_t last = cz_min(first + MERGED_RUNS * run_length, args.n_tokens);
    size_t place = first;
    for (size_t begin = first; begin < last; begin += run_length) {
        const size_t end = cz_min(begin + run_length, last);
        place +=
            run_length == 1 ? use_of(begin) < use : find(embedding.uses, begin, end, use) - begin;
    }
    embedding.spare[place] = use;
}

__device__ bool starts_entry(const uint64_t *uses, size_t index)
{
    return index == 0 || uses[index - 1] >> TOKEN_BITS != uses[index] >> TOKEN_BITS;
}

/* One past the last use of the same entry. */
__device__ size_t find_end(const uint64_t *uses, size_t index, size_t n_tokens)
{
    if (index + 1 == n_tokens || starts_entry(uses, index + 1))
        return index + 1;
    return find(uses, index, n_tokens, ((uses[index] >> TOKEN_BITS) + 1) << TOKEN_BITS);
}

__device__ void add_uses(cz_floats &sums, const backward_args &args, const uint64_t *uses,
                         size_t begin, size_t end, size_t column)
{
    const auto token_of = [&](size_t index) { return static_cast<uint32_t>(uses[index]); };
    const auto fetch = [&](size_t index) {
        return cz_fetch(args.grad_out + token_of(index) * args.width + column, args.width - column);
    };
    cz_sweep(begin, 1, end, fetch, [&](cz_floats &terms, size_t index) {
        cz_drop(terms, cz_token_mask(args.masks, args.seeds, token_of(index)), column);
        cz_add_to(sums, terms);
    });
}

__global__ void __launch_bounds__(CZ_MAX_LINE_THREADS) sum_pieces(backward_args args)
{
    const embedding_args embedding = args.embedding();
    const size_t begin = blockIdx.x * CZ_PIECE_USES;
    if (starts_entry(embedding.uses, begin))
        return;
    const size_t end =
        find_end(embedding.uses, begin, cz_min(begin + CZ_PIECE_USES, args.n_tokens));
    for (size_t column = cz_first_column(); column < args.width; column += cz_column_step()) {
        cz_floats sums = {};
        add_uses(sums, args, embedding.uses, begin, end, column);
        cz_store(embedding.pieces + blockIdx.x * args.stride + column, sums, CZ_PACK);
    }
}

/* There is a block for each use, and the first of an entry's does the work. */
template <typename T>
__global__ void __launch_bounds__(CZ_MAX_LINE_THREADS) sum_entries(backward_args args)
{
    const embedding_args embedding = args.embedding();
    const size_t begin = blockIdx.x;
    const size_t entry = embedding.uses[begin] >> TOKEN_BITS;
    const bool is_padding =
        embedding.padding.exists && entry == static_cast<size_t>(embedding.padding.index);
    if (!starts_entry(embedding.uses, begin) || is_padding)
        return;
    const size_t end = find_end(embedding.uses, begin, args.n_tokens);
    const size_t first_piece = begin / CZ_PIECE_USES + 1;
    T *line = static_cast<T *>(embedding.gradient.data) + entry * args.width;

    for (size_t column = cz_first_column(); column < args.width; column += cz_column_step()) {
        cz_floats sums = {};
        add_uses(sums, args, embedding.uses, begin, cz_min(end, first_piece * CZ_PIECE_USES),
                 column);
        const auto fetch = [&](size_t piece) {
            return cz_fetch(embedding.pieces + piece * args.stride + column, CZ_PACK);
        };
        cz_sweep(first_piece, 1, cz_divide_up(end, CZ_PIECE_USES), fetch,
                 [&](const cz_floats &terms, size_t) { cz_add_to(sums, terms); });
        cz_multiply_by(sums, embedding.scale);
        if (embedding.gradient.add)
            cz_load_add(sums, line + column, args.width - column);
        cz_store(line + column, sums, args.width - column);
    }
}

cz_status sum_embeddings(const cz_ops_context *gpu, backward_args args, unsigned n_embeddings,
                         cz_error *err)
{
    const auto for_embeddings = [&](cz_launch launch) {
        launch.grid.y = n_embeddings;
        return launch;
    };
    const cz_launch sort =
        for_embeddings(cz_launch_items(gpu, args.n_tokens, "sorting the tokens"));
    for (size_t length = 1; length == 1 || length < args.n_tokens; length *= MERGED_RUNS) {
        CZ_TRY(sort(err, merge_uses, args, length));
        for (embedding_args &embedding : args.embeddings)
            std::swap(embedding.uses, embedding.spare);
    }
    const char *what = "the embedding's backward";
    const size_t n_pieces = cz_divide_up(args.n_tokens, CZ_PIECE_USES);
    CZ_TRY(for_embeddings(cz_launch_lines(gpu, n_pieces, args.width, what))(err, sum_pieces, args));
    const cz_launch launch = for_embeddings(cz_launch_lines(gpu, args.n_tokens, args.width, what));
    return cz_with_type(gpu->dtype,
                        [&](auto zero) { return launch(err, sum_entries<decltype(zero)>, args); });
}

} // namespace

cz_status cz_cuda_embedding_backward(void *context, const cz_tokens *tokens,
                                     const cz_embedding_op *op, const cz_embedding_grads *grads,
                                     cz_error *err)
{
    const auto *gpu = static_cast<const cz_ops_context *>(context);
    const cz_device *device = gpu->device;
    const size_t n_tokens = tokens->n_tokens;
    const struct {
        const int32_t *entries;
        size_t n_entries;
        cz_padding padding;
        float scale;
        cz_gradient gradient;
    } embeddings[CZ_N_EMBEDDINGS] = {
        {tokens->ids, op->vocab_size, op->token_padding, op->token_scale, grads->token_embeddings},
        {tokens->positions, op->n_positions, op->position_padding, 1, grads->position_embeddings},
        {tokens->types, op->n_types, {}, 1, grads->type_embeddings},
    };
    backward_args args = {{},           n_tokens,
                          op->width,    cz_line_stride(op->width),
                          grads->out,   cz_dropout_masks(op->dropout),
                          tokens->seeds};
    const size_t room_nbytes = cz_embedding_backward_nbytes(n_tokens, op->width);
    assert(CZ_N_EMBEDDINGS * room_nbytes <= gpu->scratch_nbytes);

    unsigned n_embeddings = 0;
    for (const auto &embedding : embeddings) {
        if (embedding.n_entries == 0 || !embedding.gradient.data)
            continue;
        const size_t nbytes = embedding.n_entries * op->width * cz_dtype_nbytes(gpu->dtype);
        if (!embedding.gradient.add)
            CZ_TRY(device->zero(device->context, embedding.gradient.data, nbytes, device->stream,
                                err));
        auto *uses =
            static_cast<uint64_t *>(gpu->scratch) + n_embeddings * room_nbytes / sizeof(uint64_t);
        uint64_t *spare = uses + cz_line_stride(n_tokens);
        auto *pieces = reinterpret_cast<float *>(spare + cz_line_stride(n_tokens));
        args.embeddings[n_embeddings++] = {embedding.entries,
                                           embedding.padding,
                                           embedding.scale,
                                           embedding.gradient,
                                           uses,
                                           spare,
                                           pieces};
    }
    return n_embeddings > 0 ? sum_embeddings(gpu, args, n_embeddings, err) : CZ_OK;
}
