/* Every vector kernel of every instruction set that this CPU has, against its scalar twin. */
#include <math.h>
#include <string.h>

#include "tests/train/ops/twins.h"
#include "train/ops/cpu/vector.h"

#define MAX_LENGTH 140 /* Two unrolled iterations of the widest loop, and every remainder. */

typedef void kernel_check(const cz_vector_kernels *vector, test_rng *rng, size_t n);

static void for_each_length(kernel_check *check)
{
    for (cz_isa isa = 0; isa < CZ_ISA_COUNT; isa++) {
        for (size_t n = 1; n <= MAX_LENGTH && cz_isa_is_supported(isa); n++)
            check(cz_vector_kernels_for(isa), &(test_rng){n, 0}, n);
    }
}

static float *random_floats(test_rng *rng, size_t n, double magnitude)
{
    float *values = scratch_alloc(n, sizeof *values);
    for (size_t i = 0; i < n; i++)
        values[i] = (float)rng_between(rng, -magnitude, magnitude);
    return values;
}

static float *copy_of(const float *values, size_t n)
{
    return memcpy(scratch_alloc(n, sizeof *values), values, n * sizeof *values);
}

static double *as_doubles(const float *values, size_t n)
{
    double *doubles = scratch_alloc(n, sizeof *doubles);
    cz_convert(doubles, CZ_FP64, values, CZ_FP32, n);
    return doubles;
}

static void check_conversions(const cz_vector_kernels *vector, test_rng *rng, size_t n)
{
    static const float special[] = {NAN, INFINITY, -0.0F, 65519, 65520, 1e-7F, 1e-40F, 3.4e38F};
    for (cz_dtype dtype = CZ_FP32; dtype <= CZ_FP16; dtype++) {
        float *values = random_floats(rng, n, 1e5);
        values[rng_below(rng, n)] = special[n % CZ_LENGTH(special)];
        void *stored = scratch_alloc(n, cz_dtype_nbytes(dtype));
        float *expected = scratch_alloc(n, sizeof *expected);
        vector->store(stored, dtype, values, n);
        cz_convert(expected, dtype, values, CZ_FP32, n);
        assert_memory_equal(stored, expected, n * cz_dtype_nbytes(dtype));

        vector->load(values, stored, dtype, n);
        cz_convert(expected, CZ_FP32, stored, dtype, n);
        assert_memory_equal(values, expected, n * sizeof *values);

        float *sums = random_floats(rng, n, 1e5);
        for (size_t i = 0; i < n; i++)
            expected[i] += sums[i];
        vector->add(sums, stored, dtype, n);
        assert_memory_equal(sums, expected, n * sizeof *sums);
    }
}

static void check_scale_and_drop(const cz_vector_kernels *vector, test_rng *rng, size_t n)
{
    const cz_mask mask = cz_dropout_mask((cz_dropout){0.5, 7}, rng_bits(rng), 0);
    const float *in = random_floats(rng, n, 1);
    float *out = copy_of(in, n);
    vector->scale(out, 3, n);
    vector->drop(out, mask, 5, n);
    for (uint32_t i = 0; i < n; i++)
        assert_near(out[i], cz_mask_keeps(mask, 5 + i) ? in[i] * 6 : 0, 0);
}

static void check_multiply_and_rotate(const cz_vector_kernels *vector, test_rng *rng, size_t n)
{
    const float *in = random_floats(rng, 2 * n, 1);
    const float *cosines = random_floats(rng, n, 1);
    const float *sines = random_floats(rng, n, 1);
    float *products = copy_of(in, n);
    float *rotated = copy_of(in, 2 * n);
    vector->multiply(products, sines, n);
    vector->rotate(rotated, rotated + n, cosines, sines, n);
    for (size_t i = 0; i < n; i++) {
        const double x = in[i];
        const double y = in[n + i];
        assert_near(products[i], in[i] * sines[i], 0);
        assert_near(rotated[i], x * cosines[i] - y * sines[i], 2e-7);
        assert_near(rotated[n + i], y * cosines[i] + x * sines[i], 2e-7);
    }
}

static void check_activations(const cz_vector_kernels *vector, test_rng *rng, size_t n)
{
    const float *in = random_floats(rng, n, n % 8 == 0 ? 1000 : 8);
    const float *grad_out = random_floats(rng, n, 1);
    for (cz_activation kind = 0; kind < CZ_ACTIVATION_COUNT; kind++) {
        float *out = copy_of(in, n);
        float *grads = copy_of(grad_out, n);
        vector->activate(out, kind, n);
        vector->activate_backward(grads, in, kind, n);
        for (size_t i = 0; i < n; i++) {
            const double rise =
                twin_activation(kind, in[i] + 1e-6) - twin_activation(kind, in[i] - 1e-6);
            assert_near(out[i], twin_activation(kind, in[i]), 5e-7 * fabsf(in[i]));
            assert_near(grads[i], grad_out[i] * rise / 2e-6, 4e-6);
        }
        out[n / 2] = grads[n / 2] = NAN;
        vector->activate(out, kind, n);
        vector->activate_backward(grads, in, kind, n);
        assert_true(isnan(out[n / 2]) && isnan(grads[n / 2]));
    }
}

static void check_norm(const cz_vector_kernels *vector, test_rng *rng, size_t n)
{
    const cz_norm_op op = {.width = n, .eps = 0.1F, .is_rms = rng_chance(rng, 0.5)};
    const cz_tokens token = {.n_tokens = 1, .seeds = &(uint64_t){0}};
    const float *in = random_floats(rng, n, 2);
    const float *weight = random_floats(rng, n, 1);
    const float *bias = random_floats(rng, n, 1);
    const float *grad_out = random_floats(rng, n, 1);
    float *out = scratch_alloc(n, sizeof *out);
    float *grads = copy_of(grad_out, n);
    float *sums = copy_of(bias, n);
    const cz_norm_stats stats = vector->norm(out, in, weight, bias, op.eps, op.is_rms, n);
    vector->norm_backward(grads, in, weight, stats, op.is_rms, n);
    vector->add_norm_weight_grad(sums, grad_out, in, stats, n);

    /* The weight's gradient is the norm with the output's gradient for a weight. */
    double *values = as_doubles(in, n);
    double *expected = scratch_alloc(n, sizeof *expected);
    const double *weights = as_doubles(weight, n);
    const double *biases = as_doubles(bias, n);
    twin_norm(&token, &op, values, as_doubles(grad_out, n), biases, expected);
    for (size_t i = 0; i < n; i++)
        assert_near(sums[i], expected[i], 1e-6);
    twin_norm(&token, &op, values, weights, biases, expected);
    double *moved = scratch_alloc(n, sizeof *moved);
    for (size_t i = 0; i < n; i++) {
        double slope = 0;
        values[i] += 1e-7;
        twin_norm(&token, &op, values, weights, biases, moved);
        values[i] = in[i];
        for (size_t j = 0; j < n; j++)
            slope += grad_out[j] * (moved[j] - expected[j]) / 1e-7;
        assert_near(out[i], expected[i], 1e-6);
        assert_near(grads[i], slope, 2e-6);
    }
}

static void check_softmax(const cz_vector_kernels *vector, test_rng *rng, size_t n)
{
    const float *in = random_floats(rng, n, n % 8 == 0 ? 500 : 20);
    const float *grad_out = random_floats(rng, n, 1);
    float *out = copy_of(in, n);
    float *grads = copy_of(grad_out, n);
    float largest = in[0];
    for (size_t i = 0; i < n; i++)
        largest = fmaxf(largest, in[i]);
    assert_near(vector->max(in, n), largest, 0);

    const float sum = vector->exp_sum(out, largest, n);
    double expected_sum = 0;
    double dot = 0;
    for (size_t i = 0; i < n; i++) {
        const double expected = exp((double)(in[i] - largest));
        assert_near(out[i], expected, 4e-7 * expected + 1e-26);
        expected_sum += expected;
        dot += (double)out[i] * grad_out[i];
    }
    assert_near(sum, expected_sum, 1e-6 * expected_sum);
    vector->softmax_backward(grads, out, n);
    for (size_t i = 0; i < n; i++)
        assert_near(grads[i], out[i] * (grad_out[i] - dot), 1e-6 * expected_sum * out[i]);
    out[n / 2] = NAN;
    assert_true(isnan(vector->exp_sum(out, vector->max(out, n), n)));
}

static void conversions_are_those_of_the_core(void **state)
{
    (void)state;
    for_each_length(check_conversions);
}

static void scale_and_drop_match_their_twins(void **state)
{
    (void)state;
    for_each_length(check_scale_and_drop);
}

static void multiply_and_rotate_match_their_twins(void **state)
{
    (void)state;
    for_each_length(check_multiply_and_rotate);
}

static void activations_match_their_twins(void **state)
{
    (void)state;
    for_each_length(check_activations);
}

static void norm_matches_its_twin(void **state)
{
    (void)state;
    for_each_length(check_norm);
}

static void softmax_matches_its_twin(void **state)
{
    (void)state;
    for_each_length(check_softmax);
}

/* An element is dropped at the rate, and along with any neighbour at the rate squared. */
static void masks_are_independent(void **state)
{
    (void)state;
    enum {
        N_SEEDS = 1000,
        WIDTH = 1000
    };
    const cz_dropout dropout = {0.1, 3};
    double n_dropped = 0;
    double n_with[4] = {0};
    for (uint64_t seed = 0; seed < N_SEEDS; seed++) {
        const cz_mask mask = cz_dropout_mask(dropout, seed, 0);
        const cz_mask others[] = {mask, cz_dropout_mask(dropout, seed + 1, 0),
                                  cz_dropout_mask(dropout, seed, 1),
                                  cz_dropout_mask((cz_dropout){0.1, 4}, seed, 0)};
        for (uint32_t i = 0; i < WIDTH; i++) {
            n_dropped += !cz_mask_keeps(mask, i);
            for (size_t j = 0; j < CZ_LENGTH(others); j++)
                n_with[j] += !cz_mask_keeps(mask, i) && !cz_mask_keeps(others[j], i + (j == 0));
        }
    }
    assert_near(n_dropped / (N_SEEDS * WIDTH), 0.1, 4 * 3e-4); /* Four standard errors. */
    for (size_t j = 0; j < CZ_LENGTH(n_with); j++)
        assert_near(n_with[j] / (N_SEEDS * WIDTH), 0.01, 4 * 1e-4);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(conversions_are_those_of_the_core),
        cmocka_unit_test(scale_and_drop_match_their_twins),
        cmocka_unit_test(multiply_and_rotate_match_their_twins),
        cmocka_unit_test(activations_match_their_twins),
        cmocka_unit_test(norm_matches_its_twin),
        cmocka_unit_test(softmax_matches_its_twin),
        cmocka_unit_test(masks_are_independent),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
