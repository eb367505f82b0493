/* Attention through cuBLAS, for any type, width and GPU, and the kernels around its matmuls. */
#ifndef CZ_TRAIN_OPS_CUDA_ATTENTION_TILED_ATTENTION_H
#define CZ_TRAIN_OPS_CUDA_ATTENTION_TILED_ATTENTION_H

#include "train/ops/cuda/entries.h"

/* The backward if there are `grads`, and else the forward. */
cz_status cz_tiled_attention(const cz_ops_context *gpu, const cz_tokens *tokens,
                             const cz_attention_op *op, const cz_attention_grads *grads,
                             cz_error *err);

/* Key and value heads that go through the matmuls as one batch, each with its query heads. Those of
 * all rows are numbered in turn.
 *
 * A group's tensors are packed with zeros for padding: so rows of different lengths share a batch,
 * and every line suits the tensor cores. Keys and values are [n_heads, length, width]. Queries and
 * outputs are [n_heads, length, n_sharing, width]: the heads that share keys are one matrix, so the
 * matmuls sum the keys' gradients over them. */
typedef struct cz_head_group {
    cz_tokens tokens;
    cz_attention_op op;
    size_t first_head;
    size_t n_heads;
    size_t n_sharing;
    size_t length;
    size_t width;
} cz_head_group;

/* Some lines of each head's queries, against the keys that any of them may see. All four numbers
 * are multiples of CZ_GEMM_MULTIPLE. */
typedef struct cz_query_tile {
    size_t first_query;
    size_t n_queries;
    size_t first_key;
    size_t n_keys;
    /* Each is [n_heads, n_queries, n_keys]. What is not fp32 is in the activations' type. */
    float *scores;
    void *weights;       /* After dropout, and 0 for the keys that a query does not see. */
    float *weight_grads; /* Only in the backward, like the next. */
    void *score_grads;
} cz_query_tile;

CZ_HOST_DEVICE static inline size_t cz_first_seen_key(const cz_attention_op *op, size_t position)
{
    const bool has_window = !op->is_bidirectional && op->window > 0;
    return has_window && position >= op->window ? position + 1 - op->window : 0;
}

/* What is packed of a tensor, which is laid out as the op's `qkv` or `out`. */
typedef enum cz_head_set {
    CZ_HEADS_QUERIES,
    CZ_HEADS_KEYS_AND_VALUES, /* The values follow all the keys. */
    CZ_HEADS_OUTPUTS,
} cz_head_set;

cz_status cz_pack_heads(const cz_ops_context *gpu, const cz_head_group *group, void *packed,
                        const void *tensor, cz_head_set kind, cz_error *err);
cz_status cz_unpack_heads(const cz_ops_context *gpu, const cz_head_group *group, void *tensor,
                          const float *packed, cz_head_set kind, cz_error *err);

/* From the scores to the weights and the op's `lse`. */
cz_status cz_attention_softmax(const cz_ops_context *gpu, const cz_head_group *group,
                               const cz_query_tile *tile, cz_error *err);

/* From the scores and the weights' gradients to the weights and the scores' gradients. */
cz_status cz_attention_softmax_backward(const cz_ops_context *gpu, const cz_head_group *group,
                                        const cz_query_tile *tile, cz_error *err);

#endif
