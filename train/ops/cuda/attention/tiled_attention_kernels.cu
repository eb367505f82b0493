/* In every grid here, y is the key and value head within its group. */
#include "train/ops/cuda/softmax.cuh"

extern "C" {
#include "train/ops/cuda/attention/tiled_attention.h"
}

namespace
{

constexpr size_t BLOCK_QUERIES = CZ_OP_THREADS / CZ_WARP; /* A warp takes one. */
constexpr size_t WARP_STEP = CZ_WARP * CZ_PACK;
static_assert(CZ_GEMM_MULTIPLE % CZ_PACK == 0 && CZ_GEMM_MULTIPLE % BLOCK_QUERIES == 0,
              "padded lines hold whole packs, and tiles whole blocks");

struct head_place {
    size_t head; /* Within its row. */
    size_t first_token;
    size_t length;
};

__device__ head_place find_head(const cz_head_group &group)
{
    const size_t number = group.first_head + blockIdx.y;
    const int32_t *row_start = group.tokens.row_starts + number / group.op.n_kv_heads;
    return {number % group.op.n_kv_heads, static_cast<size_t>(row_start[0]),
            static_cast<size_t>(row_start[1] - row_start[0])};
}

/* Where the heads of one kind lie among a token's heads. */
struct kind_layout {
    size_t n_token_heads;
    size_t first_head;
    size_t n_sharing; /* Its heads for each key head. */
    size_t numel;     /* When packed, for each key head. */
};

/* Where the thread's pack starts in either layout. The grid's z is 1 for the values. */
struct pack_place {
    size_t in_packed;
    size_t in_tensor;
    size_t n_left; /* 0 in the padding. */
};

__device__ pack_place find_pack(const cz_head_group &group, const kind_layout &kind)
{
    const head_place place = find_head(group);
    const size_t start = cz_item() * CZ_PACK;
    const size_t line = start / group.width;
    const size_t column = start % group.width;
    const size_t position = line / kind.n_sharing;
    const size_t in_packed = (blockIdx.z * group.n_heads + blockIdx.y) * kind.numel + start;
    if (position >= place.length)
        return {in_packed, 0, 0};
    const size_t head = kind.first_head + blockIdx.z * group.op.n_kv_heads +
                        place.head * kind.n_sharing + line % kind.n_sharing;
    const size_t t = place.first_token + position;
    return {in_packed, (t * kind.n_token_heads + head) * group.op.head_width + column,
            group.op.head_width - column};
}

template <typename T>
__global__ void pack_heads(cz_head_group group, kind_layout kind, T *packed, const T *tensor)
{
    if (cz_item() * CZ_PACK >= kind.numel)
        return;
    const pack_place pack = find_pack(group, kind);
    cz_floats values;
    cz_load(values, tensor + pack.in_tensor, pack.n_left);
    cz_store(packed + pack.in_packed, values, CZ_PACK);
}

template <typename T>
__global__ void unpack_heads(cz_head_group group, kind_layout kind, T *tensor, const float *packed)
{
    const pack_place pack = find_pack(group, kind);
    if (pack.n_left == 0)
        return;
    cz_floats values;
    cz_load(values, packed + pack.in_packed, CZ_PACK);
    cz_store(tensor + pack.in_tensor, values, pack.n_left);
}

/* The warp's query. */
struct query_line {
    size_t start; /* In each of the tile's strips. */
    /* The keys that it sees, from the tile's first. A query in the padding has none, nor what
     * follows. */
    cz_score_range keys;
    cz_mask mask;
    float *lse;
};

__device__ query_line find_query(const cz_head_group &group, const cz_query_tile &tile,
                                 cz_dropout_rule masks)
{
    const head_place place = find_head(group);
    const size_t index = cz_item() / CZ_WARP;
    const size_t start = (blockIdx.y * tile.n_queries + index) * tile.n_keys;
    const size_t line = tile.first_query + index;
    const size_t position = line / group.n_sharing;
    if (position >= place.length)
        return {start, {0, 0}, {}, nullptr};
    const size_t t = place.first_token + position;
    const size_t head = place.head * group.n_sharing + line % group.n_sharing;
    const size_t begin = cz_first_seen_key(&group.op, position);
    const size_t end = group.op.is_bidirectional ? place.length : position + 1;
    return {start,
            {begin - tile.first_key, end - tile.first_key},
            cz_mask_of(masks, group.tokens.seeds[t], head),
            group.op.lse + head * group.tokens.n_tokens + t};
}

__device__ size_t lane_offset()
{
    return threadIdx.x % CZ_WARP * CZ_PACK;
}

/* The lane's first pack among those that hold a key which the query sees. */
__device__ size_t first_pack(const query_line &query)
{
    return query.keys.begin / CZ_PACK * CZ_PACK + lane_offset();
}

/* Zeroes the other packs of a strip's line. */
template <typename T> __device__ void hide_unseen(T *line, cz_score_range seen, size_t n_keys)
{
    const cz_floats zeros = {};
    for (size_t key = lane_offset(); key + CZ_PACK <= seen.begin; key += WARP_STEP)
        cz_store(line + key, zeros, CZ_PACK);
    for (size_t key = cz_round_up(seen.end, CZ_PACK) + lane_offset(); key < n_keys;
         key += WARP_STEP)
        cz_store(line + key, zeros, CZ_PACK);
}

template <typename T>
__global__ void softmax(cz_head_group group, cz_query_tile tile, cz_dropout_rule masks)
{
    const query_line query = find_query(group, tile, masks);
    const float *scores = tile.scores + query.start;
    T *weights = static_cast<T *>(tile.weights) + query.start;
    hide_unseen(weights, query.keys, tile.n_keys);
    if (query.keys.end == 0)
        return;

    const cz_exp_sum partial = cz_sum_exp(scores, first_pack(query), WARP_STEP, query.keys);
    const float largest = cz_warp_reduce(partial.largest, cz_larger{});
    const float sum = cz_warp_reduce(partial.sum_under(largest), cz_plus{});
    if (lane_offset() == 0)
        *query.lse = largest + logf(sum);
    for (size_t key = first_pack(query); key < query.keys.end; key += WARP_STEP) {
        cz_floats values;
        cz_load_exp(values, scores, key, query.keys, largest, 1 / sum);
        cz_drop(values, query.mask, tile.first_key + key);
        cz_store(weights + key, values, CZ_PACK);
    }
}

/* A pack of the weights before dropout, times `factor`, and of their gradients. */
__device__ void load_weights(cz_floats &values, cz_floats &grads, const cz_query_tile &tile,
                             const query_line &query, size_t key, float factor)
{
    cz_load_exp(values, tile.scores + query.start, key, query.keys, *query.lse, factor);
    cz_load(grads, tile.weight_grads + query.start + key, query.keys.end - key);
    cz_drop(grads, query.mask, tile.first_key + key);
}

template <typename T>
__global__ void softmax_backward(cz_head_group group, cz_query_tile tile, cz_dropout_rule masks)
{
    const query_line query = find_query(group, tile, masks);
    T *weights = static_cast<T *>(tile.weights) + query.start;
    T *score_grads = static_cast<T *>(tile.score_grads) + query.start;
    hide_unseen(weights, query.keys, tile.n_keys);
    hide_unseen(score_grads, query.keys, tile.n_keys);
    if (query.keys.end == 0)
        return;

    cz_floats values, grads;
    float sum = 0;
    float dot = 0;
    for (size_t key = first_pack(query); key < query.keys.end; key += WARP_STEP) {
        load_weights(values, grads, tile, query, key, 1);
        for (size_t i = 0; i < CZ_PACK; i++) {
            sum += values[i];
            dot = fmaf(values[i], grads[i], dot);
        }
    }
    /* A large lse is coarse in fp32, so the weights are made to sum to 1 again. */
    const float factor = 1 / cz_warp_reduce(sum, cz_plus{});
    const float mean_grad = cz_warp_reduce(dot, cz_plus{}) * factor;

    for (size_t key = first_pack(query); key < query.keys.end; key += WARP_STEP) {
        load_weights(values, grads, tile, query, key, factor);
        for (size_t i = 0; i < CZ_PACK; i++)
            grads[i] = (grads[i] - mean_grad) * values[i];
        cz_drop(values, query.mask, tile.first_key + key);
        cz_store(weights + key, values, CZ_PACK);
        cz_store(score_grads + key, grads, CZ_PACK);
    }
}

kind_layout lay_out(const cz_head_group *group, cz_head_set kind)
{
    const cz_attention_op &op = group->op;
    const size_t n_qkv_heads = op.n_heads + 2 * op.n_kv_heads;
    const size_t numel = group->length * group->width;
    if (kind == CZ_HEADS_KEYS_AND_VALUES)
        return {n_qkv_heads, op.n_heads, 1, numel};
    return {kind == CZ_HEADS_QUERIES ? n_qkv_heads : op.n_heads, 0, group->n_sharing,
            group->n_sharing * numel};
}

cz_launch launch_packs(const cz_ops_context *gpu, const cz_head_group *group, cz_head_set kind)
{
    const size_t n_packs = lay_out(group, kind).numel / CZ_PACK;
    cz_launch launch = cz_launch_items(gpu, n_packs, "moving attention's heads");
    launch.grid.y = static_cast<unsigned>(group->n_heads);
    launch.grid.z = kind == CZ_HEADS_KEYS_AND_VALUES ? 2 : 1;
    return launch;
}

cz_launch launch_queries(const cz_ops_context *gpu, const cz_head_group *group,
                         const cz_query_tile *tile)
{
    cz_launch launch = cz_launch_items(gpu, tile->n_queries * CZ_WARP, "attention's softmax");
    launch.grid.y = static_cast<unsigned>(group->n_heads);
    return launch;
}

} // namespace

cz_status cz_pack_heads(const cz_ops_context *gpu, const cz_head_group *group, void *packed,
                        const void *tensor, cz_head_set kind, cz_error *err)
{
    const cz_launch launch = launch_packs(gpu, group, kind);
    return cz_with_type(gpu->dtype, [&](auto zero) {
        using T = decltype(zero);
        return launch(err, pack_heads<T>, *group, lay_out(group, kind), static_cast<T *>(packed),
                      static_cast<const T *>(tensor));
    });
}

cz_status cz_unpack_heads(const cz_ops_context *gpu, const cz_head_group *group, void *tensor,
                          const float *packed, cz_head_set kind, cz_error *err)
{
    const cz_launch launch = launch_packs(gpu, group, kind);
    return cz_with_type(gpu->dtype, [&](auto zero) {
        using T = decltype(zero);
        return launch(err, unpack_heads<T>, *group, lay_out(group, kind), static_cast<T *>(tensor),
                      packed);
    });
}

cz_status cz_attention_softmax(const cz_ops_context *gpu, const cz_head_group *group,
                               const cz_query_tile *tile, cz_error *err)
{
    const cz_launch launch = launch_queries(gpu, group, tile);
    const cz_dropout_rule masks = cz_dropout_masks(group->op.dropout);
    return cz_with_type(gpu->dtype, [&](auto zero) {
        return launch(err, softmax<decltype(zero)>, *group, *tile, masks);
    });
}

cz_status cz_attention_softmax_backward(const cz_ops_context *gpu, const cz_head_group *group,
                                        const cz_query_tile *tile, cz_error *err)
{
    const cz_launch launch = launch_queries(gpu, group, tile);
    const cz_dropout_rule masks = cz_dropout_masks(group->op.dropout);
    return cz_with_type(gpu->dtype, [&](auto zero) {
        return launch(err, softmax_backward<decltype(zero)>, *group, *tile, masks);
    });
}
