#include "tests/train/ops/twins.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#define DIFFERENCE_STEP 1e-6
#define N_DIRECTIONS 2

static double dropped(double value, cz_dropout dropout, uint64_t seed, size_t head, size_t index)
{
    const bool kept = cz_mask_keeps(cz_dropout_mask(dropout, seed, head), (uint32_t)index);
    return kept ? value / (1 - dropout.rate) : 0;
}

static double dot(const double *a, const double *b, size_t b_stride, size_t n)
{
    double sum = 0;
    for (size_t i = 0; i < n; i++)
        sum += a[i] * b[i * b_stride];
    return sum;
}

double twin_activation(cz_activation activation, double x)
{
    switch (activation) {
    case CZ_ACTIVATION_GELU:
        return 0.5 * x * (1 + erf(x / sqrt(2)));
    case CZ_ACTIVATION_GELU_TANH:
        return 0.5 * x * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    case CZ_ACTIVATION_GELU_QUICK:
        return x / (1 + exp(-1.702 * x));
    case CZ_ACTIVATION_SILU:
        return x / (1 + exp(-x));
    case CZ_ACTIVATION_RELU:
        return fmax(x, 0);
    case CZ_ACTIVATION_TANH:
        return tanh(x);
    default:
        return x;
    }
}

void twin_embedding(const cz_tokens *tokens, const cz_embedding_op *op,
                    const double *token_embeddings, const double *position_embeddings,
                    const double *type_embeddings, double *out)
{
    for (size_t t = 0; t < tokens->n_tokens; t++) {
        for (size_t i = 0; i < op->width; i++) {
            double sum = op->token_scale * token_embeddings[(size_t)tokens->ids[t] * op->width + i];
            if (position_embeddings)
                sum += position_embeddings[(size_t)tokens->positions[t] * op->width + i];
            if (type_embeddings)
                sum += type_embeddings[(size_t)tokens->types[t] * op->width + i];
            out[t * op->width + i] = dropped(sum, op->dropout, tokens->seeds[t], 0, i);
        }
    }
}

void twin_norm(const cz_tokens *tokens, const cz_norm_op *op, const double *in,
               const double *weight, const double *bias, double *out)
{
    for (size_t t = 0; t < tokens->n_tokens; t++, in += op->width, out += op->width) {
        double mean = 0;
        double variance = 0;
        for (size_t i = 0; i < op->width && !op->is_rms; i++)
            mean += in[i] / (double)op->width;
        for (size_t i = 0; i < op->width; i++)
            variance += (in[i] - mean) * (in[i] - mean) / (double)op->width;
        for (size_t i = 0; i < op->width; i++) {
            const double value =
                (in[i] - mean) / sqrt(variance + op->eps) * (op->weight_offset + weight[i]);
            out[i] = dropped(value + (bias ? bias[i] : 0), op->dropout, tokens->seeds[t], 0, i);
        }
    }
}

static void compute_low(const cz_linear_op *op, uint64_t seed, const double *in, const double *a,
                        double *low)
{
    const cz_adapter_op *adapter = &op->adapter;
    for (size_t r = 0; r < adapter->rank; r++)
        low[r] = 0;
    for (size_t i = 0; i < op->in_width && adapter->rank > 0; i++) {
        const double kept = dropped(in[i], adapter->dropout, seed, 0, i);
        for (size_t r = 0; r < adapter->rank; r++)
            low[r] += adapter->scale * kept * a[r * op->in_width + i];
    }
}

void twin_linear(const cz_tokens *tokens, const cz_linear_op *op, const double *in,
                 const twin_layer *layer, const double *residual, double *out)
{
    const size_t rank = op->adapter.rank;
    const size_t stride = op->out_stride > 0 ? op->out_stride : op->out_width;
    double *low = rank > 0 ? scratch_alloc(rank, sizeof *low) : NULL;
    for (size_t t = 0; t < tokens->n_tokens; t++, in += op->in_width) {
        compute_low(op, tokens->seeds[t], in, layer->a, low);
        for (size_t i = 0; i < op->out_width; i++) {
            double sum = op->is_transposed
                             ? dot(in, layer->weight + i * op->in_width, 1, op->in_width)
                             : dot(in, layer->weight + i, op->out_width, op->in_width);
            if (layer->bias)
                sum += layer->bias[i];
            if (rank > 0)
                sum += dot(low, layer->b + i * rank, 1, rank);
            const double value = twin_activation(op->activation, sum);
            const size_t at = t * stride + i;
            out[at] =
                dropped(value, op->dropout, tokens->seeds[t], 0, i) + (residual ? residual[at] : 0);
        }
    }
}

void twin_gate(const cz_tokens *tokens, const cz_gate_op *op, const double *in, double *out)
{
    for (size_t t = 0; t < tokens->n_tokens; t++, in += 2 * op->width, out += op->width) {
        for (size_t i = 0; i < op->width; i++)
            out[i] = twin_activation(op->activation, in[i]) * in[op->width + i];
    }
}

void twin_head_norm(const cz_tokens *tokens, const cz_head_norm_op *op, const double *weight,
                    double *values)
{
    const cz_tokens heads = {.n_tokens = op->n_heads,
                             .seeds = scratch_alloc(op->n_heads, sizeof(uint64_t))};
    const cz_norm_op norm = {op->head_width, op->eps, true, .weight_offset = op->weight_offset};
    for (size_t t = 0; t < tokens->n_tokens; t++, values += op->stride)
        twin_norm(&heads, &norm, values, weight, NULL, values);
}

static void rotate_token(const cz_rotary_op *op, int32_t position, const float *frequencies,
                         double *values)
{
    for (size_t head = 0; head < op->n_heads; head++) {
        double *xs = values + head * op->head_width;
        double *ys = xs + op->n_pairs;
        for (size_t i = 0; i < op->n_pairs; i++) {
            const float rounded_angle = (float)position * frequencies[i];
            const double angle = op->is_inverse ? -rounded_angle : rounded_angle;
            const double x = xs[i];
            xs[i] = op->scale * (x * cos(angle) - ys[i] * sin(angle));
            ys[i] = op->scale * (ys[i] * cos(angle) + x * sin(angle));
        }
    }
}

void twin_rotary(const cz_tokens *tokens, const cz_rotary_op *op, const float *frequencies,
                 double *values)
{
    for (size_t row = 0; row < tokens->n_rows; row++) {
        const size_t first = (size_t)tokens->row_starts[row];
        const size_t end = (size_t)tokens->row_starts[row + 1];
        const bool is_long = op->longest_short_row > 0 && end - first > op->longest_short_row;
        for (size_t t = first; t < end; t++)
            rotate_token(op, tokens->positions[t], frequencies + is_long * op->n_pairs,
                         values + t * op->stride);
    }
}

static bool sees(const cz_attention_op *op, size_t query, size_t key)
{
    return op->is_bidirectional || (key <= query && (op->window == 0 || query - key < op->window));
}

/* The arrays start at the row. */
static void attend_in_row(const cz_attention_op *op, size_t length, const uint64_t *seeds,
                          const double *qkv, double *out)
{
    const size_t n = op->head_width;
    const size_t stride = (op->n_heads + 2 * op->n_kv_heads) * n;
    memset(out, 0, length * op->n_heads * n * sizeof *out);
    for (size_t t = 0; t < length; t++) {
        for (size_t head = 0; head < op->n_heads; head++, out += n) {
            const size_t kv_head = head * op->n_kv_heads / op->n_heads;
            const double *query = qkv + t * stride + head * n;
            double sum = 0;
            for (size_t other = 0; other < length; other++) {
                if (!sees(op, t, other))
                    continue;
                const double *key = qkv + other * stride + (op->n_heads + kv_head) * n;
                const double *value = key + op->n_kv_heads * n;
                const double weight = exp(op->scale * dot(query, key, 1, n));
                const double kept = dropped(weight, op->dropout, seeds[t], head, other);
                sum += weight;
                for (size_t i = 0; i < n; i++)
                    out[i] += kept * value[i];
            }
            for (size_t i = 0; i < n; i++)
                out[i] /= sum;
        }
    }
}

void twin_attention(const cz_tokens *tokens, const cz_attention_op *op, const double *qkv,
                    double *out)
{
    const size_t out_stride = op->n_heads * op->head_width;
    const size_t in_stride = out_stride + 2 * op->n_kv_heads * op->head_width;
    for (size_t row = 0; row < tokens->n_rows; row++) {
        const size_t first = (size_t)tokens->row_starts[row];
        const size_t length = (size_t)tokens->row_starts[row + 1] - first;
        attend_in_row(op, length, tokens->seeds + first, qkv + first * in_stride,
                      out + first * out_stride);
    }
}

void twin_pool(const cz_tokens *tokens, const cz_pool_op *op, const double *in, double *out)
{
    for (size_t row = 0; row < tokens->n_rows; row++, out += op->width) {
        const size_t first = (size_t)tokens->row_starts[row];
        const size_t end = (size_t)tokens->row_starts[row + 1];
        for (size_t i = 0; i < op->width; i++) {
            double value = 0;
            if (op->pooling == CZ_POOL_MEAN) {
                for (size_t t = first; t < end; t++)
                    value += in[t * op->width + i] / (double)(end - first);
            } else {
                value = in[(op->pooling == CZ_POOL_FIRST ? first : end - 1) * op->width + i];
            }
            out[i] = dropped(value, op->dropout, tokens->seeds[first], 0, i);
        }
    }
}

double twin_head(const cz_tokens *tokens, const cz_head_op *op, const double *in,
                 const double *weight, const double *bias)
{
    double loss = 0;
    for (size_t i = 0; i < tokens->n_targets; i++) {
        const double *state = in + (size_t)tokens->predictors[i] * op->width;
        double sum = 0;
        for (size_t id = 0; id < op->vocab_size; id++) {
            const double logit =
                dot(state, weight + id * op->width, 1, op->width) + (bias ? bias[id] : 0);
            sum += exp(logit);
            loss -= id == (size_t)tokens->targets[i] ? logit : 0;
        }
        loss += log(sum);
    }
    return loss;
}

double twin_example_loss(size_t n_examples, const cz_example_loss_op *op, const double *in,
                         const double *answers, double *cosines)
{
    const size_t n = op->width;
    double loss = 0;
    for (size_t i = 0; i < n_examples && op->compares; i++) {
        const double *a = in + 2 * i * n;
        const double *b = a + n;
        cosines[i] = dot(a, b, 1, n) / sqrt(dot(a, a, 1, n) * dot(b, b, 1, n));
        loss += isnan(answers[i]) ? 0 : pow(cosines[i] - answers[i], 2);
    }
    for (size_t i = 0; i < n_examples && !op->compares; i++) {
        double sum = 0;
        for (size_t label = 0; label < n; label++)
            sum += exp(in[i * n + label]);
        loss += isnan(answers[i]) ? 0 : log(sum) - in[i * n + (size_t)answers[i]];
    }
    return loss;
}

static void move(double *values, const double *direction, double distance, size_t numel)
{
    for (size_t i = 0; i < numel; i++)
        values[i] += distance * direction[i];
}

void check_gradient(objective function, const char *what, double *values, const double *gradient,
                    size_t numel, double tolerance)
{
    test_rng rng = {function.seed, 0};
    double *direction = scratch_alloc(numel, sizeof *direction);
    const double allowed = tolerance * fmax(1, sqrt(dot(gradient, gradient, 1, numel)));
    for (size_t trial = 0; trial < N_DIRECTIONS; trial++) {
        for (size_t i = 0; i < numel; i++)
            direction[i] = rng_between(&rng, -1, 1);
        move(values, direction, DIFFERENCE_STEP, numel);
        const double above = function.evaluate(function.context);
        move(values, direction, -2 * DIFFERENCE_STEP, numel);
        const double below = function.evaluate(function.context);
        move(values, direction, DIFFERENCE_STEP, numel);

        const double expected = (above - below) / (2 * DIFFERENCE_STEP);
        const double actual = dot(gradient, direction, 1, numel);
        if (!(fabs(actual - expected) <= allowed) || isinf(allowed))
            test_fail("seed %" PRIu64 ": the gradient of %s gives a slope of %.9g, not %.9g +- %g",
                      function.seed, what, actual, expected, allowed);
    }
}

void *round_values(double *values, size_t numel, cz_dtype dtype)
{
    void *rounded = scratch_alloc(numel, cz_dtype_nbytes(dtype));
    cz_convert(rounded, dtype, values, CZ_FP64, numel);
    cz_convert(values, CZ_FP64, rounded, dtype, numel);
    return rounded;
}
