/* fp16's narrow range: an overflow must show, and small gradients must survive. */
#include <math.h>

#include "tests/gpu/cuda_ops/rig.h"

#define N_TOKENS ((size_t)64)
#define WIDTH ((size_t)8)
#define NUMEL (N_TOKENS * WIDTH)
#define VOCAB_SIZE ((size_t)1000)

static void run_in_fp16(const cz_gpu *gpu, op_check *check)
{
    const trial_shape shape = {{N_TOKENS}, WIDTH, 1, WIDTH, .vocab_size = VOCAB_SIZE};
    cz_ops ops = create_ops(gpu, CZ_FP16);
    run_trial(&ops, check, &shape, 0);
    cz_ops_destroy(&ops);
}

static tensor halves(trial *test, size_t numel, double value)
{
    return constant_tensor(test, numel, CZ_FP16, value);
}

static size_t count_overflows(trial *test, const tensor *result)
{
    const double *values = read_tensor(test, result);
    size_t count = 0;
    for (size_t i = 0; i < result->numel; i++)
        count += isfinite(values[i]) ? 0 : 1;
    return count;
}

/* A layer that adds to the stream, where every input and weight is 1. */
typedef struct layer_grads {
    tensor in;
    tensor weight;
    tensor bias;
} layer_grads;

static layer_grads run_layer_backward(trial *test, double grad_out)
{
    const layer_grads result = {halves(test, NUMEL, 0), halves(test, WIDTH * WIDTH, 0),
                                halves(test, WIDTH, 0)};
    const cz_linear_op op = {
        .in_width = WIDTH,
        .out_width = WIDTH,
        .in = halves(test, NUMEL, 1).data,
        .weight = halves(test, WIDTH * WIDTH, 1).data,
        .residual = blank_tensor(test, NUMEL, CZ_FP32).data,
    };
    const cz_linear_grads grads = {
        .out = constant_tensor(test, NUMEL, CZ_FP32, grad_out).data,
        .sum = halves(test, NUMEL, 0).data,
        .in = result.in.data,
        .weight = {.data = result.weight.data},
        .bias = {.data = result.bias.data},
    };
    assert_ok(test->ops->linear_backward(test->ops->context, &test->tokens, &op, &grads, 1, &err));
    return result;
}

static void overflow_a_layer(trial *test)
{
    const layer_grads in_sums = run_layer_backward(test, 2000);
    assert_int_equal(count_overflows(test, &in_sums.in), 0);
    assert_int_equal(count_overflows(test, &in_sums.weight), WIDTH * WIDTH);
    assert_int_equal(count_overflows(test, &in_sums.bias), WIDTH);
    const layer_grads at_once = run_layer_backward(test, 70000);
    assert_int_equal(count_overflows(test, &at_once.in), NUMEL);
}

static void a_layer_shows_an_overflow(void **state)
{
    run_in_fp16(*state, overflow_a_layer);
}

static void sum_tiny_terms(trial *test)
{
    const layer_grads grads = run_layer_backward(test, 0x1p-28);
    assert_near(read_tensor(test, &grads.bias)[0], N_TOKENS * 0x1p-28, 0);
}

static void a_bias_sums_terms_that_fp16_lacks(void **state)
{
    run_in_fp16(*state, sum_tiny_terms);
}

/* Times dropout's factor, these inputs are beyond fp16. The results are not. */
static void adapt_large_inputs(trial *test)
{
    const tensor out = halves(test, NUMEL, 0);
    const void *small = halves(test, WIDTH * WIDTH, 0x1p-8).data;
    const cz_adapter_op adapter = {
        .rank = WIDTH,
        .scale = 1,
        .dropout = {0.5, 0},
        .a = small,
        .b = small,
        .low = halves(test, NUMEL, 0).data,
        .low_stride = WIDTH,
    };
    const cz_linear_op op = {
        .in_width = WIDTH,
        .out_width = WIDTH,
        .in = halves(test, NUMEL, 60000).data,
        .weight = small,
        .adapter = adapter,
        .out = out.data,
    };
    assert_ok(test->ops->linear(test->ops->context, &test->tokens, &op, 1, &err));
    assert_int_equal(count_overflows(test, &out), 0);
}

static void an_adapters_dropout_causes_no_overflow(void **state)
{
    run_in_fp16(*state, adapt_large_inputs);
}

/* A maximum passes over a NaN, so softmax could hide one. */
static void poison_a_key(trial *test)
{
    double *values = halves(test, 3 * NUMEL, 1).values;
    values[WIDTH] = NAN;
    const tensor out = halves(test, NUMEL, 0);
    const cz_attention_op op = {
        .n_heads = 1,
        .n_kv_heads = 1,
        .head_width = WIDTH,
        .scale = 1,
        .dropout = {0.5, 0},
        .qkv = make_tensor(test, values, 3 * NUMEL, CZ_FP16).data,
        .lse = blank_tensor(test, N_TOKENS, CZ_FP32).data,
        .out = out.data,
    };
    assert_ok(test->ops->attention(test->ops->context, &test->tokens, &op, &err));
    assert_int_equal(count_overflows(test, &out), NUMEL);
}

static void attention_hands_a_nan_on(void **state)
{
    run_in_fp16(*state, poison_a_key);
}

/* With equal inputs and no weights, every id has the same probability. */
static tensor run_even_head(trial *test, double input, float loss_factor, double *loss)
{
    const tensor gradient = halves(test, VOCAB_SIZE * WIDTH, 0);
    const cz_head_op op = {
        .width = WIDTH,
        .vocab_size = VOCAB_SIZE,
        .in = halves(test, NUMEL, input).data,
        .weight = halves(test, VOCAB_SIZE * WIDTH, 0).data,
        .loss_factor = loss_factor,
        .grad_weight = {.data = gradient.data},
    };
    *loss = run_head(test, op);
    return gradient;
}

static void overflow_the_head(trial *test)
{
    double loss;
    const tensor gradient = run_even_head(test, 1, 0x1p20F, &loss);
    assert_true(isfinite(loss));
    assert_true(count_overflows(test, &gradient) > 0);
    run_even_head(test, INFINITY, 1, &loss);
    assert_true(isnan(loss));
}

static void the_head_shows_an_overflow(void **state)
{
    run_in_fp16(*state, overflow_the_head);
}

/* Times the loss's factor, a probability is far below the least fp16. */
static void shrink_the_loss(trial *test)
{
    double loss;
    const tensor gradient = run_even_head(test, 0x1p12, 0x1p-20F, &loss);
    const double *values = read_tensor(test, &gradient);
    double largest = 0; /* That of an id which is no token's target. */
    for (size_t i = 0; i < gradient.numel; i++)
        largest = fmax(largest, values[i]);
    const double expected = 0x1p-8 * (double)test->tokens.n_targets / VOCAB_SIZE;
    assert_near(largest, expected, 0x1p-9 * expected);
}

static void the_head_keeps_unlikely_ids(void **state)
{
    run_in_fp16(*state, shrink_the_loss);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_layer_shows_an_overflow),
        cmocka_unit_test(a_bias_sums_terms_that_fp16_lacks),
        cmocka_unit_test(an_adapters_dropout_causes_no_overflow),
        cmocka_unit_test(attention_hands_a_nan_on),
        cmocka_unit_test(the_head_shows_an_overflow),
        cmocka_unit_test(the_head_keeps_unlikely_ids),
    };
    return cmocka_run_group_tests(tests, open_gpu, close_gpu);
}
