/* The kernels of fused attention. A block owns a tile of queries, or for their gradients one of
 * keys and values, so nothing is summed across blocks. The grid is [heads, rows, tiles], with the
 * longest work first. */
#ifndef CZ_TRAIN_OPS_CUDA_ATTENTION_FUSED_ATTENTION_CUH
#define CZ_TRAIN_OPS_CUDA_ATTENTION_FUSED_ATTENTION_CUH

#include <math.h>

#include "train/ops/cuda/tiles.cuh"

extern "C" {
#include "train/ops/cuda/entries.h"
#include "train/ops/dropout.h"
}

namespace fused
{

constexpr float LOG2E = 1.4426950408889634F;
constexpr int UNBOUNDED = 1 << 30;

/* A query sees the keys for which query - key is from `least` to `most`. */
struct band {
    int least;
    int most;

    __device__ bool sees(int query, int key) const
    {
        return query - key >= least && query - key <= most;
    }

    __device__ bool sees_all(int query, int n_queries, int key, int n_keys) const
    {
        return query - (key + n_keys - 1) >= least && query + n_queries - 1 - key <= most;
    }

    __device__ bool sees_none(int query, int n_queries, int key, int n_keys) const
    {
        return query + n_queries - 1 - key < least || query - (key + n_keys - 1) > most;
    }
};

struct problem {
    const uint16_t *qkv;
    uint16_t *out;
    const uint16_t *grad_out;
    uint16_t *grad_qkv;
    /* [n_heads, n_tokens] each. The queries' backward leaves the last two for that of the keys. */
    float *lse;
    float *deltas; /* The sum of out * grad_out. */
    uint64_t *mask_keys;

    const int32_t *row_starts;
    const uint64_t *seeds;
    int n_tokens;
    int n_heads;
    int n_kv_heads;
    int width;
    band seen;
    float scale;
    cz_dropout_rule masks;

    __device__ ptrdiff_t pitch() const
    {
        return (n_heads + 2 * n_kv_heads) * width;
    }

    __device__ ptrdiff_t out_pitch() const
    {
        return n_heads * width;
    }

    __device__ float log2_scale() const
    {
        return scale * LOG2E;
    }

    __device__ bool keeps(uint64_t mask_key, int key) const
    {
        return cz_mask_keeps({mask_key, masks.threshold, masks.factor}, static_cast<uint32_t>(key));
    }
};

/* A tile of one head's queries. Keys and values stream past it, double-buffered. */
template <typename Tiles> struct query_block {
    static constexpr int D = Tiles::D;
    static constexpr int M = Tiles::M;
    static constexpr int N = Tiles::N;

    const problem &p;
    const int head = static_cast<int>(blockIdx.x);
    const int start = p.row_starts[blockIdx.y];
    const int length = p.row_starts[blockIdx.y + 1] - start;
    const int first = static_cast<int>(gridDim.z - 1 - blockIdx.z) * M;
    const int n_real = length - first; /* Or more than it owns. */
    const int first_key = max(0, first - p.seen.most) / N * N;
    const ptrdiff_t query_at = (start + first) * p.pitch() + head * p.width;
    const ptrdiff_t out_at = (start + first) * p.out_pitch() + head * p.width;
    const ptrdiff_t stats_at = ptrdiff_t{head} * p.n_tokens + start + first;
    const uint16_t *const keys =
        p.qkv + start * p.pitch() + (p.n_heads + head / (p.n_heads / p.n_kv_heads)) * p.width;

    uint16_t *const stream = static_cast<uint16_t *>(cz_shared_memory());
    uint16_t *const queries = stream + 4 * N * D;
    uint16_t *const grad_outs = queries + M * D; /* Only in the backward. */

    static constexpr size_t shared_nbytes(bool is_backward)
    {
        return sizeof(uint16_t) * D * (4 * N + (is_backward ? 2 : 1) * M);
    }

    /* A line past the row's end stands in for the last one. */
    __device__ int real_line(int m, int h) const
    {
        return min(Tiles::own_line(m, h), n_real - 1);
    }

    __device__ bool writes_stats(int m, int h) const
    {
        return threadIdx.x % 4 == 0 && Tiles::own_line(m, h) < n_real;
    }

    __device__ uint64_t mask_key(int m, int h) const
    {
        return cz_mask_of(p.masks, p.seeds[start + first + real_line(m, h)], blockIdx.x).key;
    }

    /* The values follow the keys. */
    __device__ uint16_t *tile_of(int key) const
    {
        return stream + key / N % 2 * 2 * N * D;
    }

    __device__ void fetch_keys(int key) const
    {
        const uint16_t *from = keys + key * p.pitch();
        Tiles::template fetch<N>(tile_of(key), from, p.pitch(), length - key, p.width);
        Tiles::template fetch<N>(tile_of(key) + N * D, from + p.n_kv_heads * p.width, p.pitch(),
                                 length - key, p.width);
    }

    __device__ void begin(bool is_backward) const
    {
        Tiles::template fetch<M>(queries, p.qkv + query_at, p.pitch(), n_real, p.width);
        if (is_backward)
            Tiles::template fetch<M>(grad_outs, p.grad_out + out_at, p.out_pitch(), n_real,
                                     p.width);
        fetch_keys(first_key);
    }

    __device__ void hide_unseen(typename Tiles::scores &scores, int key) const
    {
        CZ_UNROLLED (m, Tiles::MT) {
            CZ_UNROLLED (n, N / 8) {
                CZ_UNROLLED (e, 4) {
                    const int other = key + Tiles::other_line(n, e);
                    if (other >= length || !p.seen.sees(first + Tiles::own_line(m, e / 2), other))
                        scores[m][n][e] = -INFINITY;
                }
            }
        }
    }

    /* Calls `visit(scores, key)` for each tile, from `key` on, of which the warp sees anything. */
    template <typename Visit> __device__ void pass_keys(Visit visit) const
    {
        const int end = min(length, first + M - p.seen.least);
        const int query = first + Tiles::warp_first();
        for (int key = first_key; key < end; key += N) {
            cz_await_copies();
            if (key + N < end)
                fetch_keys(key + N);
            if (query >= length || p.seen.sees_none(query, 16 * Tiles::MT, key, N))
                continue;
            typename Tiles::scores scores;
            Tiles::score(scores, queries, tile_of(key));
            if (key + N > length || !p.seen.sees_all(query, 16 * Tiles::MT, key, N))
                hide_unseen(scores, key);
            visit(scores, key);
        }
    }
};

/* The softmax of one query, as its keys come. */
struct running_softmax {
    float top = -1e30F; /* The largest score so far, times the scale and LOG2E. */
    float total = 0;    /* This lane's part of the divisor. */

    /* Turns half `h` of the lane's scores into weights, and rescales `sums` to the new largest
     * score. */
    template <int N_SCORES, int N_SUMS>
    __device__ void weigh(float (&scores)[N_SCORES][4], float (&sums)[N_SUMS][4], int h,
                          float scale)
    {
        float largest = -INFINITY;
        CZ_UNROLLED (n, N_SCORES)
            largest = fmaxf(largest, fmaxf(scores[n][2 * h], scores[n][2 * h + 1]));
        largest = fmaxf(top, cz_line_reduce(largest, cz_larger{}) * scale);
        const float shrink = cz_power_of_two(top - largest);
        top = largest;
        total *= shrink;
        rescale(sums, h, shrink);
        CZ_UNROLLED (n, N_SCORES) {
            CZ_UNROLLED (e, 2) {
                float &weight = scores[n][2 * h + e];
                weight = cz_power_of_two(weight * scale - largest);
                total += weight;
            }
        }
    }

    /* Divides the sums, and returns the log of the divisor. */
    template <int N_SUMS> __device__ float finish(float (&sums)[N_SUMS][4], int h) const
    {
        const float divisor = cz_line_reduce(total, cz_plus{});
        rescale(sums, h, 1 / divisor);
        return top / LOG2E + logf(divisor);
    }

    template <int N_SUMS> __device__ static void rescale(float (&sums)[N_SUMS][4], int h, float by)
    {
        CZ_UNROLLED (n, N_SUMS)
            CZ_UNROLLED (e, 2)
                sums[n][2 * h + e] *= by;
    }
};

template <typename Tiles, bool DROPS> __device__ void attend(const problem &p)
{
    constexpr int MT = Tiles::MT;
    const query_block<Tiles> block = {p};
    if (block.n_real <= 0)
        return;
    block.begin(false);

    typename Tiles::sums sums = {};
    running_softmax softmax[MT][2];
    uint64_t mask_keys[MT][2];
    CZ_UNROLLED (m, MT)
        CZ_UNROLLED (h, 2)
            mask_keys[m][h] = DROPS ? block.mask_key(m, h) : 0;

    block.pass_keys([&](typename Tiles::scores &scores, int key) {
        CZ_UNROLLED (m, MT) {
            CZ_UNROLLED (h, 2) {
                softmax[m][h].weigh(scores[m], sums[m], h, p.log2_scale());
                CZ_UNROLLED (n, Tiles::N / 8)
                    CZ_UNROLLED (e, 2)
                        if (DROPS && !p.keeps(mask_keys[m][h], key + Tiles::other_line(n, e)))
                            scores[m][n][2 * h + e] = 0;
            }
        }
        Tiles::mix(sums, scores, block.tile_of(key) + Tiles::N * Tiles::D);
    });

    CZ_UNROLLED (m, MT) {
        CZ_UNROLLED (h, 2) {
            const float lse = softmax[m][h].finish(sums[m], h);
            if (block.writes_stats(m, h))
                p.lse[block.stats_at + Tiles::own_line(m, h)] = lse;
        }
    }
    Tiles::store(p.out + block.out_at, p.out_pitch(), block.n_real, p.width, sums, p.masks.factor);
}

/* The four lanes of a line take turns at its packs. Past its end they read its first again. */
template <typename Tiles> __device__ float find_delta(const problem &p, ptrdiff_t line_at)
{
    using pack = cz_pack<typename Tiles::T>;
    float delta = 0;
    CZ_UNROLLED (i, Tiles::D / 32) {
        const int column = 32 * i + static_cast<int>(threadIdx.x % 4 * 8);
        const ptrdiff_t at = line_at + (column < p.width ? column : 0);
        cz_floats outs, grads;
        cz_unpack(outs, pack(*reinterpret_cast<const pack *>(p.out + at)));
        cz_unpack(grads, pack(*reinterpret_cast<const pack *>(p.grad_out + at)));
        float dot = 0;
        CZ_UNROLLED (e, 8)
            dot += outs[e] * grads[e];
        delta += column < p.width ? dot : 0;
    }
    return cz_line_reduce(delta, cz_plus{});
}

template <typename Tiles, bool DROPS> __device__ void take_back_to_queries(const problem &p)
{
    constexpr int MT = Tiles::MT;
    const query_block<Tiles> block = {p};
    if (block.n_real <= 0)
        return;
    block.begin(true);

    float log2_sums[MT][2];
    float deltas[MT][2];
    uint64_t mask_keys[MT][2];
    CZ_UNROLLED (m, MT) {
        CZ_UNROLLED (h, 2) {
            const int line = block.real_line(m, h);
            log2_sums[m][h] = p.lse[block.stats_at + line] * LOG2E;
            deltas[m][h] = find_delta<Tiles>(p, block.out_at + line * p.out_pitch());
            mask_keys[m][h] = DROPS ? block.mask_key(m, h) : 0;
        }
    }
    /* The loads above travel together, which a store among them would prevent. */
    CZ_UNROLLED (m, MT) {
        CZ_UNROLLED (h, 2) {
            const ptrdiff_t at = block.stats_at + Tiles::own_line(m, h);
            if (block.writes_stats(m, h))
                p.deltas[at] = deltas[m][h];
            if (DROPS && block.writes_stats(m, h))
                p.mask_keys[at] = mask_keys[m][h];
        }
    }

    typename Tiles::sums sums = {};
    block.pass_keys([&](const typename Tiles::scores &scores, int key) {
        typename Tiles::scores grads;
        Tiles::score(grads, block.grad_outs, block.tile_of(key) + Tiles::N * Tiles::D);
        CZ_UNROLLED (m, MT) {
            CZ_UNROLLED (n, Tiles::N / 8) {
                CZ_UNROLLED (e, 4) {
                    const int h = e / 2;
                    float &grad = grads[m][n][e];
                    if (DROPS)
                        grad *= p.keeps(mask_keys[m][h], key + Tiles::other_line(n, e))
                                    ? p.masks.factor
                                    : 0;
                    const float weight =
                        cz_power_of_two(scores[m][n][e] * p.log2_scale() - log2_sums[m][h]);
                    grad = weight * (grad - deltas[m][h]);
                }
            }
        }
        Tiles::mix(sums, grads, block.tile_of(key));
    });
    Tiles::store(p.grad_qkv + block.query_at, p.pitch(), block.n_real, p.width, sums, p.scale);
}

/* A tile of one head's keys and values. The queries of all heads that share them stream past it,
 * double-buffered. Those past the row's end are zeros, and add nothing. */
template <typename Tiles, bool DROPS> struct key_block {
    static constexpr int D = Tiles::D;
    static constexpr int M = Tiles::M;
    static constexpr int N = Tiles::N;

    struct query_tile {
        uint16_t queries[N * D];
        uint16_t grad_outs[N * D];
        float lse[N];
        float deltas[N];
        uint64_t mask_keys[N];
    };

    const problem &p;
    const int start = p.row_starts[blockIdx.y];
    const int length = p.row_starts[blockIdx.y + 1] - start;
    const int first = static_cast<int>(blockIdx.z) * M;
    const int n_real = length - first;
    const ptrdiff_t key_at =
        (start + first) * p.pitch() + (p.n_heads + static_cast<int>(blockIdx.x)) * p.width;
    const ptrdiff_t value_at = key_at + p.n_kv_heads * p.width;

    uint16_t *const keys = static_cast<uint16_t *>(cz_shared_memory());
    uint16_t *const values = keys + M * D;
    query_tile *const stream = reinterpret_cast<query_tile *>(values + M * D);

    static constexpr size_t shared_nbytes()
    {
        return 2 * (sizeof(uint16_t) * M * D + sizeof(query_tile));
    }

    __device__ void fetch_queries(query_tile &tile, int head, int query) const
    {
        const int t = start + query;
        Tiles::template fetch<N>(tile.queries, p.qkv + t * p.pitch() + head * p.width, p.pitch(),
                                 length - query, p.width);
        Tiles::template fetch<N>(tile.grad_outs, p.grad_out + t * p.out_pitch() + head * p.width,
                                 p.out_pitch(), length - query, p.width);
        const int i = static_cast<int>(threadIdx.x);
        if (i >= N)
            return;
        const ptrdiff_t at = ptrdiff_t{head} * p.n_tokens + start + min(query + i, length - 1);
        cz_copy_async<4>(tile.lse + i, p.lse + at, query + i < length);
        cz_copy_async<4>(tile.deltas + i, p.deltas + at, query + i < length);
        if (DROPS)
            cz_copy_async<8>(tile.mask_keys + i, p.mask_keys + at, true);
    }

    /* Calls `visit(tile, query)` for each tile, from `query` on, that sees a key of the warp's. */
    template <typename Visit> __device__ void pass_queries(Visit visit) const
    {
        const int n_sharing = p.n_heads / p.n_kv_heads;
        const int first_head = static_cast<int>(blockIdx.x) * n_sharing;
        const int last_head = first_head + n_sharing - 1;
        const int begin = max(0, first + p.seen.least);
        const int end = min(length, first + M + p.seen.most);
        const int key = first + Tiles::warp_first();
        Tiles::template fetch<M>(keys, p.qkv + key_at, p.pitch(), n_real, p.width);
        Tiles::template fetch<M>(values, p.qkv + value_at, p.pitch(), n_real, p.width);
        fetch_queries(stream[0], first_head, begin);

        for (int head = first_head, buffer = 0; head <= last_head; head++) {
            for (int query = begin; query < end; query += N, buffer ^= 1) {
                cz_await_copies();
                const bool goes_on = query + N < end;
                if (goes_on || head < last_head)
                    fetch_queries(stream[buffer ^ 1], head + !goes_on, goes_on ? query + N : begin);
                if (key < length && !p.seen.sees_none(query, N, key, 16 * Tiles::MT))
                    visit(stream[buffer], query);
            }
        }
    }

    __device__ void hide_unseen(typename Tiles::scores &scores, int query) const
    {
        if (p.seen.sees_all(query, N, first + Tiles::warp_first(), 16 * Tiles::MT))
            return;
        CZ_UNROLLED (m, Tiles::MT) {
            CZ_UNROLLED (n, N / 8) {
                CZ_UNROLLED (e, 4) {
                    const int key = first + Tiles::own_line(m, e / 2);
                    if (!p.seen.sees(query + Tiles::other_line(n, e), key))
                        scores[m][n][e] = -INFINITY;
                }
            }
        }
    }

    /* The scores become the weights after dropout, and those weights' gradients the scores'. */
    __device__ void weigh(typename Tiles::scores &scores, typename Tiles::scores &grads,
                          const query_tile &tile) const
    {
        CZ_UNROLLED (n, N / 8) {
            CZ_UNROLLED (m, Tiles::MT) {
                CZ_UNROLLED (e, 4) {
                    const int i = Tiles::other_line(n, e);
                    const int key = first + Tiles::own_line(m, e / 2);
                    const float weight =
                        cz_power_of_two(scores[m][n][e] * p.log2_scale() - tile.lse[i] * LOG2E);
                    float kept = 1;
                    if (DROPS)
                        kept = p.keeps(tile.mask_keys[i], key) ? p.masks.factor : 0;
                    scores[m][n][e] = weight * kept;
                    grads[m][n][e] = weight * (grads[m][n][e] * kept - tile.deltas[i]);
                }
            }
        }
    }
};

/* The widest heads leave registers for only one of the two gradients. */
template <typename Tiles, bool DROPS, bool OF_KEYS, bool OF_VALUES>
__device__ void take_back_to_keys(const problem &p)
{
    const key_block<Tiles, DROPS> block = {p};
    if (block.n_real <= 0)
        return;
    typename Tiles::sums key_sums = {};
    typename Tiles::sums value_sums = {};
    block.pass_queries([&](const auto &tile, int query) {
        typename Tiles::scores scores;
        typename Tiles::scores grads = {};
        Tiles::score(scores, block.keys, tile.queries);
        if (OF_KEYS)
            Tiles::score(grads, block.values, tile.grad_outs);
        block.hide_unseen(scores, query);
        block.weigh(scores, grads, tile);
        if (OF_VALUES)
            Tiles::mix(value_sums, scores, tile.grad_outs);
        if (OF_KEYS)
            Tiles::mix(key_sums, grads, tile.queries);
    });
    if (OF_KEYS)
        Tiles::store(p.grad_qkv + block.key_at, p.pitch(), block.n_real, p.width, key_sums,
                     p.scale);
    if (OF_VALUES)
        Tiles::store(p.grad_qkv + block.value_at, p.pitch(), block.n_real, p.width, value_sums, 1);
}

/* The forward's largest tiles spill registers on earlier GPUs, which take half as many keys. */
template <typename Tiles>
using before_hopper =
    std::conditional_t<Tiles::MT * Tiles::D * Tiles::N == 2 * 128 * 64,
                       cz_tiles<typename Tiles::T, Tiles::D, Tiles::MT, Tiles::N / 2>, Tiles>;

/* Left to itself, the compiler spills registers to fit a fourth block of the smallest tiles. */
template <typename Tiles> constexpr int FORWARD_BLOCKS = Tiles::MT *Tiles::D == 64 ? 3 : 2;

template <typename Tiles, bool DROPS>
__global__ void __launch_bounds__(CZ_TILE_THREADS, FORWARD_BLOCKS<Tiles>)
    attention_forward(const problem p)
{
    if constexpr (CZ_COMPILED_CAPABILITY >= CZ_HOPPER_CAPABILITY)
        attend<Tiles, DROPS>(p);
    else if constexpr (CZ_HAS_TILES)
        attend<before_hopper<Tiles>, DROPS>(p);
}

template <typename Tiles, bool DROPS>
__global__ void __launch_bounds__(CZ_TILE_THREADS) attention_query_grads(const problem p)
{
    if constexpr (CZ_HAS_TILES)
        take_back_to_queries<Tiles, DROPS>(p);
}

template <typename Tiles, bool DROPS, bool OF_KEYS, bool OF_VALUES>
__global__ void __launch_bounds__(CZ_TILE_THREADS) attention_key_grads(const problem p)
{
    if constexpr (CZ_HAS_TILES)
        take_back_to_keys<Tiles, DROPS, OF_KEYS, OF_VALUES>(p);
}

} // namespace fused

#endif
