#include <string.h>

#include "tests/train/ops/op_case.h"

/* An embedding's padding row, which the objective holds at its first values, so that it has no
 * slope. */
typedef struct fixed_row {
    double *place;
    const double *values;
    size_t nbytes;
} fixed_row;

typedef struct embedding_case {
    op_case base; /* Its weight is the token embedding. */
    tensor positions;
    tensor types;
    fixed_row paddings[2];
} embedding_case;

/* At times makes one of the rows that the tokens use a padding row. */
static fixed_row draw_padding(trial *test, const tensor *embedding, const int32_t *entries,
                              cz_padding *out)
{
    const size_t nbytes = test->sizes.width * sizeof(double);
    out->index = entries[rng_below(&test->rng, test->tokens.n_tokens)];
    out->exists = embedding->data && rng_chance(&test->rng, 0.5);
    if (!out->exists)
        return (fixed_row){0};
    double *place = embedding->values + (size_t)out->index * test->sizes.width;
    return (fixed_row){place, memcpy(scratch_alloc(nbytes, 1), place, nbytes), nbytes};
}

static double embedding_objective(const void *context)
{
    const embedding_case *e = context;
    const op_case *s = &e->base;
    for (size_t i = 0; i < CZ_LENGTH(e->paddings); i++) {
        if (e->paddings[i].place)
            memcpy(e->paddings[i].place, e->paddings[i].values, e->paddings[i].nbytes);
    }
    twin_embedding(&s->test->host_tokens, s->op, s->weight.values, e->positions.values,
                   e->types.values, s->out.values);
    return inner_product(&s->out, &s->grad_out);
}

void try_embedding(trial *test)
{
    const cz_ops *ops = test->ops;
    const cz_op_sizes sizes = test->sizes;
    embedding_case e = {.base = {.test = test}};
    op_case *s = &e.base;
    s->weight = random_weight(test, sizes.vocab_size * sizes.width, 1);
    e.positions = optional_weight(test, sizes.n_positions * sizes.width, 1);
    e.types = optional_weight(test, N_TRIAL_TYPES * sizes.width, 1);
    make_output(s, sizes.width, CZ_FP32);
    cz_embedding_op op = {.width = sizes.width,
                          .vocab_size = sizes.vocab_size,
                          .n_positions = e.positions.numel / sizes.width,
                          .n_types = e.types.numel / sizes.width,
                          .token_embeddings = s->weight.data,
                          .position_embeddings = e.positions.data,
                          .type_embeddings = e.types.data,
                          .token_scale = rng_chance(&test->rng, 0.5) ? 1 : 1.5F,
                          .dropout = random_dropout(test),
                          .out = s->out.data};
    e.paddings[0] = draw_padding(test, &s->weight, test->host_tokens.ids, &op.token_padding);
    e.paddings[1] =
        draw_padding(test, &e.positions, test->host_tokens.positions, &op.position_padding);
    s->op = &op;
    assert_ok(ops->embedding(ops->context, &test->tokens, &op, &err));
    const objective function = check_forward(s, embedding_objective);

    cz_embedding_grads grads = {.out = s->grad_out.data};
    const tensor token_grad = gradient_of(test, &s->weight, &grads.token_embeddings);
    const tensor position_grad = gradient_of(test, &e.positions, &grads.position_embeddings);
    const tensor type_grad = gradient_of(test, &e.types, &grads.type_embeddings);
    op.token_embeddings = op.position_embeddings = op.type_embeddings = NULL;
    assert_ok(ops->embedding_backward(ops->context, &test->tokens, &op, &grads, &err));
    check_backward(test, function, "the token table", &s->weight, &token_grad);
    check_backward(test, function, "the position table", &e.positions, &position_grad);
    check_backward(test, function, "the type table", &e.types, &type_grad);
}

static double norm_objective(const void *context)
{
    const op_case *s = context;
    twin_norm(&s->test->host_tokens, s->op, s->in.values, s->weight.values, s->bias.values,
              s->out.values);
    return inner_product(&s->out, &s->grad_out);
}

/* Which of a norm's two results, or of their gradients, are there. */
typedef struct norm_results {
    bool has_out;
    bool has_stream;
} norm_results;

static norm_results draw_norm_results(trial *test)
{
    const size_t choice = rng_below(&test->rng, 3);
    return (norm_results){choice != 0, choice != 1};
}

static void check_norm_forward(op_case *s, cz_norm_op op)
{
    trial *test = s->test;
    const size_t numel = s->in.numel;
    const norm_results results = draw_norm_results(test);
    tensor out = blank_tensor(test, numel, test->ops->activation_dtype);
    tensor stream = blank_tensor(test, numel, CZ_FP32);
    if (results.has_stream && rng_chance(&test->rng, 0.5))
        op.in = stream.data = make_tensor(test, s->in.values, numel, CZ_FP32).data;
    op.out = results.has_out ? out.data : NULL;
    op.stream_out = results.has_stream ? stream.data : NULL;
    const tensor residual = random_tensor(test, numel, CZ_FP32, 1);
    op.residual = rng_chance(&test->rng, 0.5) ? residual.data : NULL;
    assert_ok(test->ops->norm(test->ops->context, &test->tokens, &op, &err));

    norm_objective(s);
    for (size_t i = 0; op.residual && i < numel; i++)
        s->out.values[i] += residual.values[i];
    out.values = stream.values = s->out.values;
    if (results.has_out)
        check_output(test, &out);
    if (results.has_stream)
        check_output(test, &stream);
}

static const void *add_output_gradient(op_case *s, cz_dtype dtype)
{
    const tensor addend = random_tensor(s->test, s->grad_out.numel, dtype, 1);
    for (size_t i = 0; i < addend.numel; i++)
        s->grad_out.values[i] += addend.values[i];
    return addend.data;
}

void try_norm(trial *test)
{
    const cz_ops *ops = test->ops;
    op_case s = {.test = test};
    const size_t width = test->sizes.width;
    s.in = random_tensor(test, test->tokens.n_tokens * width, CZ_FP32, 3);
    s.weight = random_weight(test, width, 2);
    s.bias = optional_weight(test, width, 1);
    s.out = blank_tensor(test, s.in.numel, CZ_FP32);
    s.grad_out = constant_tensor(test, s.in.numel, CZ_FP32, 0);
    cz_norm_stats *stats = blank_tensor(test, 2 * test->tokens.n_tokens, CZ_FP32).data;
    const cz_norm_op op = {.width = width,
                           .eps = 0.01F,
                           .is_rms = test->rng.seed % 2 == 1,
                           .weight_offset = rng_chance(&test->rng, 0.5),
                           .in = s.in.data,
                           .weight = s.weight.data,
                           .bias = s.bias.data,
                           .dropout = random_dropout(test),
                           .stats = stats};
    s.op = &op;
    check_norm_forward(&s, op);

    const norm_results results = draw_norm_results(test);
    cz_norm_grads grads = {.add_in = rng_chance(&test->rng, 0.5)};
    grads.out = results.has_out ? add_output_gradient(&s, ops->activation_dtype) : NULL;
    grads.stream_out = results.has_stream ? add_output_gradient(&s, CZ_FP32) : NULL;
    tensor in_grad =
        grads.add_in ? random_tensor(test, s.in.numel, CZ_FP32, 1) : input_gradient(&s);
    if (in_grad.data && !grads.add_in && results.has_stream && rng_chance(&test->rng, 0.7))
        in_grad.data = (void *)grads.stream_out;
    const tensor weight_grad = gradient_of(test, &s.weight, &grads.weight);
    const tensor bias_grad = gradient_of(test, &s.bias, &grads.bias);
    const objective function = {norm_objective, &s, test->rng.seed};
    tensor rounded = blank_tensor(test, s.in.numel, ops->activation_dtype);
    grads.in = in_grad.data;
    grads.rounded_in = grads.in && rng_chance(&test->rng, 0.5) ? rounded.data : NULL;
    assert_ok(ops->norm_backward(ops->context, &test->tokens, &op, &grads, &err));
    if (grads.rounded_in) {
        rounded.values = read_tensor(test, &in_grad);
        round_values(rounded.values, rounded.numel, rounded.dtype);
        assert_memory_equal(read_tensor(test, &rounded), rounded.values,
                            rounded.numel * sizeof(double));
    }
    check_backward(test, function, "the input", &s.in, &in_grad);
    check_backward(test, function, "the weight", &s.weight, &weight_grad);
    check_backward(test, function, "the bias", &s.bias, &bias_grad);
}

static double gate_objective(const void *context)
{
    const op_case *s = context;
    twin_gate(&s->test->host_tokens, s->op, s->in.values, s->out.values);
    return inner_product(&s->out, &s->grad_out);
}

void try_gate(trial *test)
{
    const cz_ops *ops = test->ops;
    const cz_dtype dtype = ops->activation_dtype;
    op_case s = {.test = test};
    cz_gate_op op = {.width = test->sizes.width};
    op.activation = (cz_activation)(test->rng.seed % CZ_ACTIVATION_COUNT);
    s.in = random_tensor(test, test->tokens.n_tokens * 2 * op.width, dtype, 3);
    if (op.activation == CZ_ACTIVATION_RELU)
        s.in = away_from_zero(test, s.in, 0.01);
    make_output(&s, op.width, dtype);
    op.in = s.in.data;
    op.out = s.out.data;
    s.op = &op;
    assert_ok(ops->gate(ops->context, &test->tokens, &op, &err));
    const objective function = check_forward(&s, gate_objective);

    const tensor in_grad = blank_tensor(test, s.in.numel, dtype);
    const cz_gate_grads grads = {s.grad_out.data, .in = in_grad.data};
    op.out = NULL;
    assert_ok(ops->gate_backward(ops->context, &test->tokens, &op, &grads, &err));
    check_backward(test, function, "the input", &s.in, &in_grad);
}

static double head_norm_objective(const void *context)
{
    const op_case *s = context;
    memcpy(s->out.values, s->in.values, s->in.numel * sizeof *s->in.values);
    twin_head_norm(&s->test->host_tokens, s->op, s->weight.values, s->out.values);
    return inner_product(&s->out, &s->grad_out);
}

void try_head_norm(trial *test)
{
    const cz_ops *ops = test->ops;
    const cz_dtype dtype = ops->activation_dtype;
    const size_t n_tokens = test->tokens.n_tokens;
    op_case s = {.test = test};
    cz_head_norm_op op = {.n_heads = test->sizes.n_heads, .head_width = test->sizes.head_width};
    op.stride = (op.n_heads + rng_below(&test->rng, 3)) * op.head_width;
    op.eps = 0.01F;
    op.weight_offset = rng_chance(&test->rng, 0.5);
    s.weight = random_weight(test, op.head_width, 1);
    s.in = random_tensor(test, n_tokens * op.stride, dtype, 2);
    make_output(&s, op.stride, dtype);
    op.weight = s.weight.data;
    op.saved = blank_tensor(test, n_tokens * op.n_heads * op.head_width, dtype).data;
    op.values = s.out.data = s.in.data;
    s.op = &op;
    assert_ok(ops->head_norm(ops->context, &test->tokens, &op, &err));
    const objective function = check_forward(&s, head_norm_objective);

    tensor in_grad = blank_tensor(test, s.in.numel, dtype);
    cz_gradient gradient = {0};
    const tensor weight_grad = gradient_of(test, &s.weight, &gradient);
    op.values = in_grad.data = s.grad_out.data;
    assert_ok(ops->head_norm_backward(ops->context, &test->tokens, &op, gradient, &err));
    check_backward(test, function, "the input", &s.in, &in_grad);
    check_backward(test, function, "the weight", &s.weight, &weight_grad);
}

/* The case's weight holds the frequencies. */
static double rotary_objective(const void *context)
{
    const op_case *s = context;
    const float *frequencies = round_values(s->weight.values, s->weight.numel, CZ_FP32);
    memcpy(s->out.values, s->in.values, s->in.numel * sizeof *s->in.values);
    twin_rotary(&s->test->host_tokens, s->op, frequencies, s->out.values);
    return inner_product(&s->out, &s->grad_out);
}

/* The frequencies are high, for angles as large as those of long rows. */
void try_rotary(trial *test)
{
    const cz_ops *ops = test->ops;
    op_case s = {.test = test};
    cz_rotary_op op = {.n_heads = test->sizes.n_heads};
    op.head_width = cz_max(test->sizes.head_width / 2, 1) * 2;
    op.stride = op.n_heads * op.head_width + rng_below(&test->rng, 3) * op.head_width;
    op.n_pairs = op.head_width / 2 - rng_below(&test->rng, 1 + op.head_width / 16);
    op.scale = rng_chance(&test->rng, 0.5) ? 1 : 1.25F;
    if (test->rng.seed % 2 == 0)
        op.longest_short_row = random_size(&test->rng, test->sizes.row_length);
    s.weight = random_tensor(test, 2 * op.n_pairs, CZ_FP32, 100);
    s.in = random_tensor(test, test->tokens.n_tokens * op.stride, ops->activation_dtype, 2);
    make_output(&s, op.stride, ops->activation_dtype);
    op.frequencies = s.weight.data;
    op.values = s.out.data = s.in.data;
    s.op = &op;
    assert_ok(ops->rotary(ops->context, &test->tokens, &op, &err));
    const objective function = check_forward(&s, rotary_objective);

    tensor in_grad = blank_tensor(test, s.in.numel, s.in.dtype);
    cz_rotary_op backward = op;
    backward.is_inverse = true;
    backward.values = in_grad.data = s.grad_out.data;
    assert_ok(ops->rotary(ops->context, &test->tokens, &backward, &err));
    check_backward(test, function, "the input", &s.in, &in_grad);
}

static double attention_objective(const void *context)
{
    const op_case *s = context;
    twin_attention(&s->test->host_tokens, s->op, s->in.values, s->out.values);
    return inner_product(&s->out, &s->grad_out);
}

void try_attention(trial *test)
{
    const cz_ops *ops = test->ops;
    op_case s = {.test = test};
    const size_t n_tokens = test->tokens.n_tokens;
    cz_attention_op op = {.n_heads = test->sizes.n_heads, .head_width = test->sizes.head_width};
    op.n_kv_heads = test->sizes.n_kv_heads;
    const size_t width = op.n_heads * op.head_width;
    const size_t in_width = width + 2 * op.n_kv_heads * op.head_width;
    op.is_bidirectional = test->rng.seed / 3 % 3 == 1;
    if (test->rng.seed / 3 % 3 == 2)
        op.window = random_size(&test->rng, test->sizes.row_length + 1);
    s.in = random_tensor(test, n_tokens * in_width, ops->activation_dtype, 2);
    make_output(&s, width, ops->activation_dtype);
    op.scale = 0.4F;
    op.dropout = random_dropout(test);
    op.qkv = s.in.data;
    op.lse = blank_tensor(test, n_tokens * op.n_heads, CZ_FP32).data;
    op.out = s.out.data;
    s.op = &op;
    assert_ok(ops->attention(ops->context, &test->tokens, &op, &err));
    const objective function = check_forward(&s, attention_objective);

    const tensor in_grad = blank_tensor(test, s.in.numel, ops->activation_dtype);
    const cz_attention_grads grads = {s.grad_out.data, in_grad.data};
    assert_ok(ops->attention_backward(ops->context, &test->tokens, &op, &grads, &err));
    check_backward(test, function, "the queries, keys and values", &s.in, &in_grad);
}

static double pool_objective(const void *context)
{
    const op_case *s = context;
    twin_pool(&s->test->host_tokens, s->op, s->in.values, s->out.values);
    return inner_product(&s->out, &s->grad_out);
}

void try_pool(trial *test)
{
    const cz_ops *ops = test->ops;
    op_case s = {.test = test};
    cz_pool_op op = {.width = test->sizes.width, .pooling = (cz_pooling)(test->rng.seed % 3)};
    op.dropout = random_dropout(test);
    op.has_fp32_out = rng_chance(&test->rng, 0.5);
    const cz_dtype dtype = op.has_fp32_out ? CZ_FP32 : ops->activation_dtype;
    s.in = random_tensor(test, test->tokens.n_tokens * op.width, CZ_FP32, 3);
    s.out = blank_tensor(test, test->tokens.n_rows * op.width, dtype);
    s.grad_out = random_tensor(test, s.out.numel, dtype, 1);
    op.in = s.in.data;
    op.out = s.out.data;
    s.op = &op;
    assert_ok(ops->pool(ops->context, &test->tokens, &op, &err));
    const objective function = check_forward(&s, pool_objective);

    const tensor in_grad = blank_tensor(test, s.in.numel, CZ_FP32);
    const cz_pool_grads grads = {s.grad_out.data, in_grad.data};
    op.in = op.out = NULL;
    assert_ok(ops->pool_backward(ops->context, &test->tokens, &op, &grads, &err));
    check_backward(test, function, "the input", &s.in, &in_grad);
}

double run_head(trial *test, cz_head_op op)
{
    const tensor loss = blank_tensor(test, 1, CZ_FP64);
    op.max_chunk = test->sizes.max_chunk;
    op.loss = loss.data;
    assert_ok(test->ops->head(test->ops->context, &test->tokens, &op, &err));
    return read_tensor(test, &loss)[0];
}

static double head_objective(const void *context)
{
    const op_case *s = context;
    const cz_head_op *op = s->op;
    return op->loss_factor *
           twin_head(&s->test->host_tokens, op, s->in.values, s->weight.values, s->bias.values);
}

void try_head(trial *test)
{
    const cz_ops *ops = test->ops;
    op_case s = {.test = test};
    cz_head_op op = {.width = cz_min(test->sizes.width, 24), .loss_factor = 1.5F};
    op.vocab_size = test->sizes.vocab_size;
    s.in = random_tensor(test, test->tokens.n_tokens * op.width, ops->activation_dtype, 2);
    s.weight = random_weight(test, op.vocab_size * op.width, 1);
    s.bias = optional_weight(test, op.vocab_size, 2);
    op.in = s.in.data;
    op.weight = s.weight.data;
    op.bias = s.bias.data;
    s.op = &op;
    const double loss = run_head(test, op);
    assert_near(loss, head_objective(&s) / op.loss_factor, 2e-6 * (double)test->tokens.n_targets);

    const tensor in_grad = input_gradient(&s);
    const tensor weight_grad = random_gradient(test, s.weight.numel, &op.grad_weight);
    const tensor bias_grad = gradient_of(test, &s.bias, &op.grad_bias);
    const objective function = {head_objective, &s, test->rng.seed};
    op.grad_in = in_grad.data;
    assert_near(run_head(test, op), loss, 0);
    check_backward(test, function, "the input", &s.in, &in_grad);
    check_backward(test, function, "the weight", &s.weight, &weight_grad);
    check_backward(test, function, "the bias", &s.bias, &bias_grad);
}

/* With no weights, each id has the same probability, which is a power of two. The first input is
 * then so large that 16 bits lose a chunk's part beside it, though not that of all the others. */
void try_head_rounding(trial *test)
{
    const cz_tokens *tokens = &test->host_tokens;
    const size_t n_ids = test->sizes.vocab_size;
    const cz_dtype dtype = test->ops->weight_dtype;
    double *inputs = constant_tensor(test, tokens->n_tokens, dtype, 0x1p-2).values;
    inputs[0] = 0x1p13;
    tensor weight_grad = blank_tensor(test, n_ids, dtype);
    tensor bias_grad = blank_tensor(test, n_ids, dtype);
    const void *zeros = constant_tensor(test, n_ids, dtype, 0).data;
    const cz_head_op op = {
        .width = 1,
        .vocab_size = n_ids,
        .in = make_tensor(test, inputs, tokens->n_tokens, test->ops->activation_dtype).data,
        .weight = zeros,
        .bias = zeros,
        .loss_factor = 1,
        .grad_weight = {.data = weight_grad.data},
        .grad_bias = {.data = bias_grad.data},
    };
    run_head(test, op);

    for (size_t id = 0; id < n_ids; id++) {
        weight_grad.values[id] = bias_grad.values[id] = 0;
        for (size_t i = 0; i < tokens->n_targets; i++) {
            const double grad = 1 / (double)n_ids - ((size_t)tokens->targets[i] == id);
            weight_grad.values[id] += grad * inputs[tokens->predictors[i]];
            bias_grad.values[id] += grad;
        }
    }
    round_values(weight_grad.values, n_ids, dtype);
    round_values(bias_grad.values, n_ids, dtype);
    assert_memory_equal(read_tensor(test, &weight_grad), weight_grad.values,
                        n_ids * sizeof(double));
    assert_memory_equal(read_tensor(test, &bias_grad), bias_grad.values, n_ids * sizeof(double));
}

/* The case's weight holds the answers, and its output the cosines. */
static double example_objective(const void *context)
{
    const op_case *s = context;
    const cz_example_loss_op *op = s->op;
    return op->loss_factor *
           twin_example_loss(s->weight.numel, op, s->in.values, s->weight.values, s->out.values);
}

void try_example_loss(trial *test)
{
    const cz_ops *ops = test->ops;
    op_case s = {.test = test};
    cz_example_loss_op op = {test->sizes.width, test->rng.seed % 2 == 1, .loss_factor = 1.5};
    const size_t n_examples = cz_min(test->tokens.n_tokens, 9);
    const cz_tokens rows = {.n_rows = n_examples * (op.compares ? 2 : 1)};
    double *answers = scratch_alloc(n_examples, sizeof *answers);
    for (size_t i = 0; i < n_examples; i++) {
        const double label = (double)rng_below(&test->rng, op.width);
        answers[i] = op.compares ? rng_between(&test->rng, -1, 1) : label;
        answers[i] = rng_chance(&test->rng, 0.2) ? NAN : answers[i];
    }
    s.in = random_tensor(test, rows.n_rows * op.width, CZ_FP32, 3);
    s.weight = make_tensor(test, answers, n_examples, CZ_FP64);
    s.out = blank_tensor(test, n_examples, CZ_FP32);
    s.op = &op;
    const tensor loss = blank_tensor(test, 1, CZ_FP64);
    const tensor in_grad = input_gradient(&s);
    op.in = s.in.data;
    op.answers = s.weight.data;
    op.cosines = s.out.data;
    op.loss = loss.data;
    op.grad_in = in_grad.data;
    assert_ok(ops->example_loss(ops->context, &rows, &op, &err));
    assert_near(read_tensor(test, &loss)[0], example_objective(&s) / op.loss_factor, 1e-10);
    if (op.compares)
        check_output(test, &s.out);
    check_backward(test, (objective){example_objective, &s, test->rng.seed}, "the input", &s.in,
                   &in_grad);
}
