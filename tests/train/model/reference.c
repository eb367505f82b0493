#include "tests/train/model/reference.h"

#include <math.h>

#include "train/model/graph.h"

typedef struct run {
    const cz_model_config *config;
    double *const *weights;
    cz_tokens tokens;
    bool drops;
    double *stream;
    double *narrow;
    double *wide;
} run;

static cz_tokens tokens_of(const cz_batch *batch)
{
    int32_t *positions = scratch_alloc(batch->n_tokens, sizeof *positions);
    uint64_t *seeds = scratch_alloc(batch->n_tokens, sizeof *seeds);
    int32_t *predictors = scratch_alloc(batch->n_tokens, sizeof *predictors);
    int32_t *targets = scratch_alloc(batch->n_tokens, sizeof *targets);
    int32_t *row_starts = scratch_alloc(batch->n_rows + 1, sizeof *row_starts);
    for (size_t row = 0; row <= batch->n_rows; row++)
        row_starts[row] = (int32_t)batch->row_starts[row];
    size_t n_targets = 0;
    for (size_t t = 0, row = 0; t < batch->n_tokens; t++) {
        row += t == batch->row_starts[row + 1];
        positions[t] = (int32_t)(t - batch->row_starts[row]);
        seeds[t] = cz_mix(batch->row_seeds[row], t - batch->row_starts[row]);
        predictors[n_targets] = (int32_t)t;
        targets[n_targets] = batch->targets[t];
        n_targets += batch->targets[t] != CZ_NO_TARGET;
    }
    return (cz_tokens){batch->n_rows, batch->n_tokens, n_targets, row_starts,
                       batch->tokens, positions,       NULL,      seeds,
                       predictors,    targets,         NULL};
}

static void normalize(const run *r, size_t weight)
{
    const cz_norm_op op = {.width = r->config->width, .eps = (float)r->config->norm_eps};
    twin_norm(&r->tokens, &op, r->stream, r->weights[weight], r->weights[weight + 1], r->narrow);
}

static void expand(const run *r, size_t weight, size_t out_width, cz_activation activation)
{
    const cz_linear_op op = {r->config->width, out_width, .activation = activation};
    const twin_layer layer = {.weight = r->weights[weight], .bias = r->weights[weight + 1]};
    twin_linear(&r->tokens, &op, r->narrow, &layer, NULL, r->wide);
}

static void add_to_stream(const run *r, size_t weight, const double *in, size_t in_width,
                          uint64_t site)
{
    const cz_dropout dropout = {r->drops * r->config->residual_dropout, site};
    const cz_linear_op op = {in_width, r->config->width, .dropout = dropout};
    const twin_layer layer = {.weight = r->weights[weight], .bias = r->weights[weight + 1]};
    twin_linear(&r->tokens, &op, in, &layer, r->stream, r->stream);
}

static void run_block(const run *r, size_t block)
{
    const cz_model_config *config = r->config;
    const size_t first = 2 + 12 * block;
    cz_attention_op attention = {.n_heads = config->n_heads,
                                 .n_kv_heads = config->n_heads,
                                 .head_width = config->width / config->n_heads,
                                 .scale = (float)config->attention_scale};
    attention.dropout = (cz_dropout){r->drops * config->attention_dropout,
                                     cz_dropout_site(block + 1, CZ_MODULE_ATTENTION, false)};
    if (config->scale_by_depth)
        attention.scale /= (float)block + 1;

    normalize(r, first);
    expand(r, first + 2, 3 * config->width, CZ_ACTIVATION_NONE);
    twin_attention(&r->tokens, &attention, r->wide, r->narrow);
    add_to_stream(r, first + 4, r->narrow, config->width,
                  cz_dropout_site(block + 1, CZ_MODULE_ATTENTION_OUT, false));
    normalize(r, first + 6);
    expand(r, first + 8, config->mlp_width, config->activation);
    add_to_stream(r, first + 10, r->wide, config->mlp_width,
                  cz_dropout_site(block + 1, CZ_MODULE_MLP_OUT, false));
}

double reference_loss(const cz_model_config *config, double *const *weights, const cz_batch *batch,
                      cz_model_mode mode)
{
    const size_t width = config->width;
    const size_t last_norm = 2 + 12 * config->n_blocks;
    const run r = {
        .config = config,
        .weights = weights,
        .tokens = tokens_of(batch),
        .drops = mode == CZ_MODEL_TRAIN,
        .stream = scratch_alloc(batch->n_tokens * width, sizeof(double)),
        .narrow = scratch_alloc(batch->n_tokens * width, sizeof(double)),
        .wide = scratch_alloc(batch->n_tokens * (3 * width + config->mlp_width), sizeof(double)),
    };
    const cz_embedding_op embedding = {width, .token_scale = 1,
                                       .dropout = {r.drops * config->embedding_dropout,
                                                   cz_dropout_site(0, CZ_MODULE_TOKENS, false)}};
    const cz_head_op head = {.width = width, .vocab_size = config->vocab_size};

    twin_embedding(&r.tokens, &embedding, weights[0], weights[1], NULL, r.stream);
    for (size_t block = 0; block < config->n_blocks; block++)
        run_block(&r, block);
    normalize(&r, last_norm);
    return twin_head(&r.tokens, &head, r.narrow, weights[config->tied_head ? 0 : last_norm + 2],
                     NULL);
}
