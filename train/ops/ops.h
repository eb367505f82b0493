/* The model's ops, as functions that each device provides. Pointers are that device's unless a
 * comment says "host". Matrices are row-major, with one row a token. Three element types occur:
 *
 *   weights and their gradients   `weight_dtype`, aligned only to their element
 *   the residual stream           fp32
 *   all else (`void *`)           `activation_dtype`, in which the device feeds its matmuls
 *
 * Sums are fp32. An op is described by one struct, which its backward takes too. A backward
 * computes only the gradients that are not NULL, and reads only what those need. The same inputs
 * give the same bits on one machine with one thread count. */
#ifndef CZ_TRAIN_OPS_OPS_H
#define CZ_TRAIN_OPS_OPS_H

#include <string.h>

#include <czero/engine.h>

#include "core/device/device.h"
#include "core/numbers.h"

/* A batch that is not empty, on the device. train/batch.h explains the fields that it shares. The
 * layers after pooling get one with a token for each row, of which only the counts and seeds are
 * set. */
typedef struct cz_tokens {
    size_t n_rows;
    size_t n_tokens;
    size_t n_targets;
    const int32_t *row_starts; /* [n_rows + 1] */
    const int32_t *ids;        /* [n_tokens] */
    const int32_t *positions; /* [n_tokens]: for the position embedding, or for rotary positions. */
    const int32_t *types;     /* [n_tokens], for a type embedding. */
    const uint64_t *seeds;    /* [n_tokens]: from the row's seed and the position. */
    const int32_t *predictors; /* [n_targets]: the tokens that have a target, in order. */
    const int32_t *targets;    /* [n_targets] */

    const int32_t *host_row_starts; /* The host's copy of `row_starts`. */
} cz_tokens;

static inline size_t cz_row_length(const cz_tokens *tokens, size_t row)
{
    return (size_t)(tokens->host_row_starts[row + 1] - tokens->host_row_starts[row]);
}

static inline size_t cz_longest_row(const cz_tokens *tokens)
{
    size_t longest = 0;
    for (size_t row = 0; row < tokens->n_rows; row++)
        longest = cz_max(longest, cz_row_length(tokens, row));
    return longest;
}

/* Masks are never stored: train/ops/dropout.h defines them. */
typedef struct cz_dropout {
    double rate;   /* From 0, which turns it off, to below 1. */
    uint64_t site; /* Tells this dropout from the model's others. */
} cz_dropout;

typedef enum cz_activation {
    CZ_ACTIVATION_NONE,
    CZ_ACTIVATION_GELU,       /* x times the normal distribution function. */
    CZ_ACTIVATION_GELU_TANH,  /* Its approximation through tanh. */
    CZ_ACTIVATION_GELU_QUICK, /* x sigmoid(1.702 x) */
    CZ_ACTIVATION_SILU,       /* x sigmoid(x) */
    CZ_ACTIVATION_RELU,
    CZ_ACTIVATION_TANH,
    CZ_ACTIVATION_COUNT,
} cz_activation;

/* A row of an embedding that gets no gradient from lookups, as with torch.nn.Embedding's
 * padding_idx. */
typedef struct cz_padding {
    bool exists;
    int32_t index;
} cz_padding;

/* out = dropout(token_scale token_embeddings[id] + position_embeddings[position] +
 *               type_embeddings[type]) */
typedef struct cz_embedding_op {
    size_t width;
    size_t vocab_size;
    size_t n_positions;              /* 0: there is no such embedding. */
    size_t n_types;                  /* Likewise. */
    const void *token_embeddings;    /* [vocab_size, width]. The backward reads none of these. */
    const void *position_embeddings; /* [n_positions, width] */
    const void *type_embeddings;     /* [n_types, width] */
    float token_scale;
    cz_padding token_padding;
    cz_padding position_padding;
    cz_dropout dropout;
    float *out; /* [n_tokens, width] */
} cz_embedding_op;

typedef struct cz_embedding_grads {
    const float *out;
    cz_gradient token_embeddings;
    cz_gradient position_embeddings;
    cz_gradient type_embeddings;
} cz_embedding_grads;

typedef struct cz_norm_stats {
    float mean;
    float inverse_deviation;
} cz_norm_stats;

/* out = residual + dropout((in - mean) / sqrt(variance + eps) * (weight_offset + weight) + bias)
 * RMS norm takes 0 for the mean. Where the result is the residual stream, as in BERT, `stream_out`
 * gets it in fp32 too. */
typedef struct cz_norm_op {
    size_t width;
    float eps;
    bool is_rms;
    float weight_offset;
    const float *in;    /* [n_tokens, width] */
    const void *weight; /* [width] */
    const void *bias;   /* Optional: [width] */
    cz_dropout dropout;
    const float *residual; /* Optional. Its gradient is the result's. */
    cz_norm_stats *stats;  /* [n_tokens], for the backward. */
    /* [n_tokens, width] each. One may be NULL, and the backward reads neither. */
    void *out;
    float *stream_out; /* May be `in`, if no backward follows. */
} cz_norm_op;

/* The result's gradient is the sum of `out` and `stream_out`, of which one may be NULL. */
typedef struct cz_norm_grads {
    const void *out;
    const float *stream_out;
    float *in;   /* May be `stream_out`, without `add_in`. */
    bool add_in; /* Add to `in`, which holds the gradient that came along the residual stream. */
    void *rounded_in; /* Optional: gets all of `in` again, for the linear layer below. */
    cz_gradient weight;
    cz_gradient bias;
} cz_norm_grads;

/* LoRA. It adds `low b'` to a linear layer's sum, where low = scale dropout(in) a'. */
typedef struct cz_adapter_op {
    size_t rank; /* 0: there is none. */
    float scale;
    cz_dropout dropout;
    const void *a;     /* [rank, in_width] */
    const void *b;     /* [out_width, rank] */
    void *low;         /* [n_tokens, rank], kept for the backward. */
    size_t low_stride; /* The elements from one token's `low` to the next one's. */
    /* A gate does the matmuls with this factor, forward and backward. */
    bool skips_a;
    bool skips_b;
} cz_adapter_op;

/* out = residual + dropout(activation(sum)), where sum = in weight + bias + the adapter's part */
typedef struct cz_linear_op {
    size_t in_width;
    size_t out_width;
    /* [n_tokens, in_width]. Only the gradients of the weight and of an adapter's `a` need it. */
    const void *in;
    const void *weight; /* [in_width, out_width] */
    const void *bias;   /* Optional: [out_width] */
    cz_adapter_op adapter;
    bool is_transposed; /* The weight is [out_width, in_width] instead, as torch.nn.Linear's. */
    bool has_fp32_out;  /* `out` and its gradient are fp32, as they always are with a residual. */
    cz_activation activation;
    cz_dropout dropout;
    const float *residual; /* Optional. It is not `out`. */
    void *sum;             /* Optional: kept for the backward of an activation. */
    void *out;             /* [n_tokens, out_width]. The backward does not read it. */
    /* 0, or the elements from one token's `out` to the next one's, where several layers write side
     * by side. Such a layer has no activation, dropout or fp32 output, and its gradient of `out`,
     * which is also that of `sum`, has the same stride. */
    size_t out_stride;
} cz_linear_op;

static inline bool cz_gives_fp32(const cz_linear_op *op)
{
    return op->residual || op->has_fp32_out;
}

static inline size_t cz_out_stride(const cz_linear_op *op)
{
    return op->out_stride > 0 ? op->out_stride : op->out_width;
}

/* The most layers of one call. They read the same input and write side by side, in order, as those
 * of queries, keys and values do, and their backward goes from the last to the first. A device may
 * take tensors that lie end to end as one, so the layers' weights must all train or all be frozen,
 * and likewise their biases and adapters. */
#define CZ_MAX_SIBLINGS 3

/* The residual's gradient is that of `out`. */
typedef struct cz_linear_grads {
    const void *out;
    void *sum;    /* Room for an intermediate. Unless the output is fp32, it may be `out`. */
    bool has_sum; /* `sum` holds `out` already. Only without activation and dropout. */
    void *in;
    bool add_in; /* Add to `in`, which holds the gradient from a layer with the same input. */
    /* Without `add_in`, this backward may also do that of the activation which made the input from
     * `in_sum`. The layer below then runs its backward as if it had no activation. */
    cz_activation in_activation;
    const void *in_sum;
    cz_gradient weight;
    cz_gradient bias;
    void *low; /* Room for the gradient of an adapter's `low`, with the same stride. */
    cz_gradient a;
    cz_gradient b;
} cz_linear_grads;

/* A gated MLP's hidden layer: out = activation(in[:, 0]) in[:, 1]
 *
 * Where cz_ops' `gate_adapts` says so, it may take the adapters of the two layers before it and of
 * the one after. It then adds `low b'` to each half of its input, which it leaves as it is, and
 * computes the third's `low`. The first two have their `low` side by side, and nothing else there.
 */
typedef struct cz_gate_op {
    size_t width;
    cz_activation activation;
    const void *in;            /* [n_tokens, 2, width] */
    void *out;                 /* [n_tokens, width]. The backward does not read it. */
    cz_adapter_op adapters[3]; /* Of one rank, which may be 0. */
} cz_gate_op;

typedef struct cz_gate_grads {
    const void *out;
    void *in;
    /* With adapters. The gradient of the third's `low` is replaced by those of the first two. */
    void *low;
    cz_gradient factors[3]; /* Of b, b and a, which all train. */
} cz_gate_grads;

#define CZ_MAX_NORMED_HEAD_WIDTH ((size_t)256)

/* An RMS norm of each head, in place. In the backward, `values` is the gradient. */
typedef struct cz_head_norm_op {
    size_t n_heads; /* The first ones of each token. */
    size_t head_width;
    size_t stride; /* The elements from one token to the next. */
    float eps;
    float weight_offset;
    const void *weight; /* [head_width] */
    void *saved;        /* [n_tokens, n_heads, head_width]: the input, if a backward follows. */
    void *values;
} cz_head_norm_op;

/* Rotary positions, in place: elements i and i + n_pairs of each head rotate by the angle
 * position * frequencies[i], which is computed in fp32, and grow by `scale`. The backward is the
 * same op with `is_inverse`. */
typedef struct cz_rotary_op {
    size_t n_heads; /* The heads that rotate: the first ones of each token. */
    size_t head_width;
    size_t stride; /* The elements from one token to the next. */
    size_t n_pairs;
    const float *frequencies; /* [n_pairs], and then as many for long rows. */
    size_t longest_short_row; /* 0: no row is long. */
    float scale;
    bool is_inverse;
    void *values;
} cz_rotary_op;

/* The frequencies of token `t`. Each row's positions count up from 0. */
CZ_HOST_DEVICE static inline const float *
cz_frequencies_of(const cz_rotary_op *op, const int32_t *positions, size_t n_tokens, size_t t)
{
    const size_t limit = op->longest_short_row;
    const size_t beyond = t - (size_t)positions[t] + limit;
    const bool is_long = limit > 0 && beyond < n_tokens && (size_t)positions[beyond] == limit;
    return op->frequencies + (is_long ? op->n_pairs : 0);
}

/* Attention within each row: out = dropout(softmax(scale q k')) v. Query head h goes with key and
 * value head h / (n_heads / n_kv_heads). */
typedef struct cz_attention_op {
    size_t n_heads;
    size_t n_kv_heads;
    size_t head_width;
    float scale;
    bool is_bidirectional; /* False: causal. */
    size_t window;         /* 0, or if causal, the keys that a query sees at most, with its own. */
    cz_dropout dropout;
    const void *qkv; /* [n_tokens, n_heads + 2 n_kv_heads, head_width]: queries, keys, values. */
    float *lse;      /* [n_heads, n_tokens]: the scores' log-sum-exp, for the backward. */
    void *out;       /* [n_tokens, n_heads, head_width] */
} cz_attention_op;

typedef struct cz_attention_grads {
    const void *out;
    void *qkv;
} cz_attention_grads;

typedef enum cz_pooling {
    CZ_POOL_MEAN,
    CZ_POOL_FIRST,
    CZ_POOL_LAST,
} cz_pooling;

/* One vector for each row: out = dropout(pool(in)), with the mask of the row's first token. */
typedef struct cz_pool_op {
    size_t width;
    cz_pooling pooling;
    cz_dropout dropout;
    const float *in;   /* [n_tokens, width]. The backward reads neither this nor `out`. */
    bool has_fp32_out; /* Then so is its gradient. */
    void *out;         /* [n_rows, width] */
} cz_pool_op;

typedef struct cz_pool_grads {
    const void *out;
    float *in; /* All of it is written. */
} cz_pool_grads;

/* The cross-entropy of the logits `in weight' + bias`, summed over the targets. The logits are too
 * many to keep, so this op is its own backward, and takes the targets in chunks. The gradients of
 * the weight and the bias are summed over all chunks in fp32, and rounded once. */
typedef struct cz_head_op {
    size_t width;
    size_t vocab_size;
    const void *in;     /* [n_tokens, width] */
    const void *weight; /* [vocab_size, width] */
    const void *bias;   /* Optional: [vocab_size] */
    size_t max_chunk;   /* As in the sizes that were reserved. */
    double *loss;
    float loss_factor; /* The gradients are those of the loss times this. */
    void *grad_in;
    cz_gradient grad_weight;
    cz_gradient grad_bias;
} cz_head_op;

/* The loss of examples, summed. Like the head, it is its own backward. */
typedef struct cz_example_loss_op {
    size_t width;
    /* The squared error of the cosine of each two rows, or else the cross-entropy of each row. */
    bool compares;
    const float *in;       /* [n_rows, width] */
    const double *answers; /* Each example's score or label, or NaN if it has no loss. */
    float *cosines;        /* Of each example, if it compares. */
    double *loss;
    double loss_factor;
    float *grad_in; /* Optional: of the loss times that factor. */
} cz_example_loss_op;

/* A vector counts as at least this long, as in torch.cosine_similarity(). */
#define CZ_MIN_VECTOR_LENGTH 1e-8

/* Upper bounds on the ops that will be called. */
typedef struct cz_op_sizes {
    size_t n_tokens;
    size_t row_length;
    size_t width; /* Of the residual stream. Layers that do not add to it may be wider. */
    size_t n_heads;
    size_t head_width;
    size_t vocab_size;
    size_t n_positions;
    size_t n_kv_heads;
    size_t adapter_rank;     /* 0 without adapters. */
    size_t adapter_in_width; /* Of the widest input of a layer that has one. */
    size_t n_targets;        /* Of the head: 0 if it is not called. */
    size_t max_chunk;        /* The most targets at a time. 0 leaves it to the device. */
    bool rounds_head;        /* The head's weight trains, and has 16 bits. */
} cz_op_sizes;

typedef struct cz_ops {
    const char *name; /* For people: "avx2, fp32 matmuls". */
    void *context;
    const cz_device *device;
    cz_dtype weight_dtype;
    cz_dtype activation_dtype;

    /* Ops work in memory that `reserve` sets aside. It grows, and never shrinks. */
    size_t (*workspace_nbytes)(void *context, const cz_op_sizes *sizes);
    cz_status (*reserve)(void *context, const cz_op_sizes *sizes, cz_error *err);
    void (*destroy)(void *context);

    /* Optional: whether a gate of this width takes adapters of this rank. */
    bool (*gate_adapts)(cz_dtype weight_dtype, size_t width, size_t rank);

    cz_status (*embedding)(void *context, const cz_tokens *tokens, const cz_embedding_op *op,
                           cz_error *err);
    cz_status (*embedding_backward)(void *context, const cz_tokens *tokens,
                                    const cz_embedding_op *op, const cz_embedding_grads *grads,
                                    cz_error *err);
    cz_status (*norm)(void *context, const cz_tokens *tokens, const cz_norm_op *op, cz_error *err);
    cz_status (*norm_backward)(void *context, const cz_tokens *tokens, const cz_norm_op *op,
                               const cz_norm_grads *grads, cz_error *err);
    cz_status (*linear)(void *context, const cz_tokens *tokens, const cz_linear_op *ops,
                        size_t n_layers, cz_error *err);
    cz_status (*linear_backward)(void *context, const cz_tokens *tokens, const cz_linear_op *ops,
                                 const cz_linear_grads *grads, size_t n_layers, cz_error *err);
    cz_status (*gate)(void *context, const cz_tokens *tokens, const cz_gate_op *op, cz_error *err);
    cz_status (*gate_backward)(void *context, const cz_tokens *tokens, const cz_gate_op *op,
                               const cz_gate_grads *grads, cz_error *err);
    cz_status (*head_norm)(void *context, const cz_tokens *tokens, const cz_head_norm_op *op,
                           cz_error *err);
    cz_status (*head_norm_backward)(void *context, const cz_tokens *tokens,
                                    const cz_head_norm_op *op, cz_gradient weight, cz_error *err);
    cz_status (*rotary)(void *context, const cz_tokens *tokens, const cz_rotary_op *op,
                        cz_error *err);
    cz_status (*attention)(void *context, const cz_tokens *tokens, const cz_attention_op *op,
                           cz_error *err);
    cz_status (*attention_backward)(void *context, const cz_tokens *tokens,
                                    const cz_attention_op *op, const cz_attention_grads *grads,
                                    cz_error *err);
    cz_status (*pool)(void *context, const cz_tokens *tokens, const cz_pool_op *op, cz_error *err);
    cz_status (*pool_backward)(void *context, const cz_tokens *tokens, const cz_pool_op *op,
                               const cz_pool_grads *grads, cz_error *err);
    cz_status (*head)(void *context, const cz_tokens *tokens, const cz_head_op *op, cz_error *err);
    cz_status (*example_loss)(void *context, const cz_tokens *tokens, const cz_example_loss_op *op,
                              cz_error *err);
} cz_ops;

/* Leaves `ops` zeroed, and accepts one that is zeroed. */
static inline void cz_ops_destroy(cz_ops *ops)
{
    if (ops->destroy)
        ops->destroy(ops->context);
    memset(ops, 0, sizeof *ops);
}

#endif
