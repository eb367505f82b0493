/* Tiled attention takes a group of heads at a time, and of those a tile of queries against the keys
 * that they see, so it never holds more than that strip of the attention matrix. */
#include "train/ops/cuda/attention/tiled_attention.h"

#include <assert.h>

#include "core/dtype.h"
#include "train/ops/cuda/linear/blas.h"

/* A GPU gets through this many scores in about the time that it takes to launch one more group. */
#define FREE_SCORES ((size_t)1 << 22)
#define MAX_GROUP_HEADS ((size_t)1 << 15) /* Within a grid's limits, ours and cuBLAS's. */

/* A packed tensor, and in fp32 its gradient. */
typedef struct packed {
    void *data;
    float *grads;
    size_t head_numel;
} packed;

/* A group, and its arrays in the scratch. */
typedef struct group_work {
    const cz_ops_context *gpu;
    cz_head_group group;
    packed queries; /* In the forward, the output takes the place of their gradients. */
    packed keys;
    packed values;
    packed grad_out; /* It has no gradient. */
    cz_query_tile tile;
} group_work;

static size_t room_nbytes(const cz_ops_context *gpu, const cz_tokens *tokens,
                          const cz_attention_op *op)
{
    const cz_op_sizes sizes = {.n_tokens = tokens->n_tokens,
                               .row_length = cz_longest_row(tokens),
                               .n_heads = op->n_heads,
                               .n_kv_heads = op->n_kv_heads,
                               .head_width = op->head_width};
    return cz_attention_nbytes(gpu->dtype, &sizes);
}

/* Takes heads while they fit the room, and padding adds little to the work. */
static void choose_heads(const cz_ops_context *gpu, cz_head_group *group, size_t room)
{
    const size_t n_left = group->tokens.n_rows * group->op.n_kv_heads - group->first_head;
    size_t n_real_scores = 0;
    while (group->n_heads < cz_min(n_left, MAX_GROUP_HEADS)) {
        const size_t row = (group->first_head + group->n_heads) / group->op.n_kv_heads;
        const size_t own_length = cz_round_up(cz_row_length(&group->tokens, row), CZ_GEMM_MULTIPLE);
        const size_t length = cz_max(group->length, own_length);
        const size_t count = group->n_heads + 1;
        const size_t n_scores = count * group->n_sharing * length * length;
        const size_t head_nbytes =
            cz_attention_head_nbytes(gpu->dtype, length, group->width, group->n_sharing);
        n_real_scores += group->n_sharing * own_length * own_length;
        if (count * head_nbytes > room ||
            n_scores > n_real_scores + n_real_scores / 4 + FREE_SCORES)
            break;
        group->n_heads = count;
        group->length = length;
    }
    assert(group->n_heads > 0);
}

static group_work start_group(const cz_ops_context *gpu, const cz_tokens *tokens,
                              const cz_attention_op *op, size_t first_head, size_t room)
{
    const size_t width = cz_round_up(op->head_width, CZ_GEMM_MULTIPLE);
    const size_t n_sharing = op->n_heads / op->n_kv_heads;
    group_work work = {
        .gpu = gpu,
        .group = {*tokens, *op, first_head, .n_sharing = n_sharing, .width = width},
    };
    choose_heads(gpu, &work.group, room);

    const size_t length = work.group.length;
    const size_t n_heads = work.group.n_heads;
    work.keys.head_numel = work.values.head_numel = length * width;
    work.queries.head_numel = work.grad_out.head_numel = n_sharing * length * width;
    packed *const tensors[] = {&work.queries, &work.keys, &work.values};
    char *next = gpu->scratch;
    for (size_t i = 0; i < CZ_LENGTH(tensors); i++)
        tensors[i]->data = cz_take(&next, n_heads * tensors[i]->head_numel, gpu->dtype);
    for (size_t i = 0; i < CZ_LENGTH(tensors); i++)
        tensors[i]->grads = cz_take(&next, n_heads * tensors[i]->head_numel, CZ_FP32);
    work.grad_out.data = cz_take(&next, n_heads * work.grad_out.head_numel, gpu->dtype);

    const size_t tile_numel = n_heads * cz_tile_queries(length, n_sharing) * length;
    work.tile.scores = cz_take(&next, tile_numel, CZ_FP32);
    work.tile.weights = cz_take(&next, tile_numel, gpu->dtype);
    work.tile.weight_grads = cz_take(&next, tile_numel, CZ_FP32);
    work.tile.score_grads = cz_take(&next, tile_numel, gpu->dtype);
    assert(next <= (char *)gpu->scratch + gpu->scratch_nbytes);
    return work;
}

/* Goes from the first tile to the last, and returns false after that. */
static bool next_tile(group_work *work)
{
    const cz_head_group *group = &work->group;
    cz_query_tile *tile = &work->tile;
    tile->first_query += tile->n_queries;
    tile->n_queries = cz_min(cz_tile_queries(group->length, group->n_sharing),
                             group->length * group->n_sharing - tile->first_query);

    const size_t begin = cz_first_seen_key(&group->op, tile->first_query / group->n_sharing);
    const size_t end = group->op.is_bidirectional
                           ? group->length
                           : cz_divide_up(tile->first_query + tile->n_queries, group->n_sharing);
    tile->first_key = begin - begin % CZ_GEMM_MULTIPLE;
    tile->n_keys = cz_round_up(end, CZ_GEMM_MULTIPLE) - tile->first_key;
    return tile->n_queries > 0;
}

/* The lines of a packed tensor, from `first` on. */
static cz_gemm_input lines(const group_work *work, const packed *tensor, size_t first,
                           bool transposed)
{
    const size_t width = work->group.width;
    return (cz_gemm_input){cz_element(tensor->data, work->gpu->dtype, first * width), width,
                           transposed, tensor->head_numel};
}

static cz_gemm_output grad_lines(const group_work *work, const packed *tensor, size_t first,
                                 bool add)
{
    const size_t width = work->group.width;
    return (cz_gemm_output){tensor->grads + first * width, CZ_FP32, width, add, tensor->head_numel};
}

static cz_gemm_input strip_input(const cz_query_tile *tile, const void *strip, bool transposed)
{
    return (cz_gemm_input){strip, tile->n_keys, transposed, tile->n_queries * tile->n_keys};
}

/* In these three matmuls, `by_query` and `by_key` stand for the tile's lines of them.
 *
 * strip = factor * by_query by_key' */
static cz_status fill_strip(const group_work *work, float *strip, float factor,
                            const packed *by_query, const packed *by_key, cz_error *err)
{
    const cz_query_tile *tile = &work->tile;
    const cz_gemm gemm = {
        .m = tile->n_queries,
        .n = tile->n_keys,
        .k = work->group.width,
        .a = lines(work, by_query, tile->first_query, false),
        .b = lines(work, by_key, tile->first_key, true),
        .out = {strip, CZ_FP32, tile->n_keys, false, tile->n_queries * tile->n_keys},
    };
    return cz_multiply_batch(work->gpu, &gemm, factor, work->group.n_heads, err);
}

/* the queries' gradients = factor * strip by_key */
static cz_status sum_over_keys(const group_work *work, float factor, const void *strip,
                               const packed *by_key, cz_error *err)
{
    const cz_query_tile *tile = &work->tile;
    const cz_gemm gemm = {
        .m = tile->n_queries,
        .n = work->group.width,
        .k = tile->n_keys,
        .a = strip_input(tile, strip, false),
        .b = lines(work, by_key, tile->first_key, false),
        .out = grad_lines(work, &work->queries, tile->first_query, false),
    };
    return cz_multiply_batch(work->gpu, &gemm, factor, work->group.n_heads, err);
}

/* by_key's gradients += factor * strip' by_query */
static cz_status add_over_queries(const group_work *work, const packed *by_key, float factor,
                                  const void *strip, const packed *by_query, cz_error *err)
{
    const cz_query_tile *tile = &work->tile;
    const cz_gemm gemm = {
        .m = tile->n_keys,
        .n = work->group.width,
        .k = tile->n_queries,
        .a = strip_input(tile, strip, true),
        .b = lines(work, by_query, tile->first_query, false),
        .out = grad_lines(work, by_key, tile->first_key, true),
    };
    return cz_multiply_batch(work->gpu, &gemm, factor, work->group.n_heads, err);
}

static cz_status pack_inputs(const group_work *work, cz_error *err)
{
    const cz_head_group *group = &work->group;
    const void *qkv = group->op.qkv;
    CZ_TRY(cz_pack_heads(work->gpu, group, work->queries.data, qkv, CZ_HEADS_QUERIES, err));
    return cz_pack_heads(work->gpu, group, work->keys.data, qkv, CZ_HEADS_KEYS_AND_VALUES, err);
}

static cz_status attend(group_work *work, cz_error *err)
{
    const cz_head_group *group = &work->group;
    const cz_query_tile *tile = &work->tile;

    CZ_TRY(pack_inputs(work, err));
    while (next_tile(work)) {
        CZ_TRY(fill_strip(work, tile->scores, group->op.scale, &work->queries, &work->keys, err));
        CZ_TRY(cz_attention_softmax(work->gpu, group, tile, err));
        CZ_TRY(sum_over_keys(work, 1, tile->weights, &work->values, err));
    }
    return cz_unpack_heads(work->gpu, group, group->op.out, work->queries.grads, CZ_HEADS_OUTPUTS,
                           err);
}

/* The scale is left to the matmuls, so that it cannot push a gradient below fp16's range. */
static cz_status attend_backward(group_work *work, const cz_attention_grads *grads, cz_error *err)
{
    const cz_ops_context *gpu = work->gpu;
    const cz_device *device = gpu->device;
    const cz_head_group *group = &work->group;
    const cz_query_tile *tile = &work->tile;
    const float scale = group->op.scale;
    const size_t sums_nbytes = 2 * group->n_heads * work->keys.head_numel * sizeof(float);

    CZ_TRY(pack_inputs(work, err));
    CZ_TRY(cz_pack_heads(gpu, group, work->grad_out.data, grads->out, CZ_HEADS_OUTPUTS, err));
    CZ_TRY(device->zero(device->context, work->keys.grads, sums_nbytes, device->stream, err));
    while (next_tile(work)) {
        CZ_TRY(fill_strip(work, tile->scores, scale, &work->queries, &work->keys, err));
        CZ_TRY(fill_strip(work, tile->weight_grads, 1, &work->grad_out, &work->values, err));
        CZ_TRY(cz_attention_softmax_backward(gpu, group, tile, err));
        CZ_TRY(sum_over_keys(work, scale, tile->score_grads, &work->keys, err));
        CZ_TRY(add_over_queries(work, &work->keys, scale, tile->score_grads, &work->queries, err));
        CZ_TRY(add_over_queries(work, &work->values, 1, tile->weights, &work->grad_out, err));
    }
    CZ_TRY(cz_unpack_heads(gpu, group, grads->qkv, work->queries.grads, CZ_HEADS_QUERIES, err));
    return cz_unpack_heads(gpu, group, grads->qkv, work->keys.grads, CZ_HEADS_KEYS_AND_VALUES, err);
}

cz_status cz_tiled_attention(const cz_ops_context *gpu, const cz_tokens *tokens,
                             const cz_attention_op *op, const cz_attention_grads *grads,
                             cz_error *err)
{
    const size_t room = room_nbytes(gpu, tokens, op);
    for (size_t first_head = 0; first_head < tokens->n_rows * op->n_kv_heads;) {
        group_work work = start_group(gpu, tokens, op, first_head, room);
        CZ_TRY(grads ? attend_backward(&work, grads, err) : attend(&work, err));
        first_head += work.group.n_heads;
    }
    return CZ_OK;
}
