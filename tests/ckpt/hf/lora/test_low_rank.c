#include "ckpt/hf/lora/low_rank.h"
#include "tests/support/support.h"
#include "tests/support/tables.h"

enum {
    WEIGHT_KEY,
    A_KEY,
    B_KEY
};

typedef struct layer {
    size_t n_inputs;
    size_t n_outputs;
    size_t rank;
    bool is_transposed;
} layer;

static double expected_at(const layer *l, size_t index)
{
    const size_t input = l->is_transposed ? index / l->n_outputs : index % l->n_inputs;
    const size_t output = l->is_transposed ? index % l->n_outputs : index / l->n_inputs;
    double sum = 0;
    for (size_t k = 0; k < l->rank; k++)
        sum += (double)pattern_value(B_KEY, output * l->rank + k, CZ_BF16) *
               pattern_value(A_KEY, k * l->n_inputs + input, CZ_FP32);
    return pattern_value(WEIGHT_KEY, index, CZ_FP16) + 0.5 * sum;
}

static void check_layer(const layer *l, test_rng *rng)
{
    cz_table *weights = NULL;
    cz_table *factors = NULL;
    cz_table *merged = NULL;
    const cz_shape shape = l->is_transposed ? (cz_shape){2, {l->n_inputs, l->n_outputs}}
                                            : (cz_shape){2, {l->n_outputs, l->n_inputs}};
    assert_ok(pattern_table(&weights, &err));
    assert_ok(pattern_table(&factors, &err));
    assert_ok(pattern_add(weights, "w", CZ_FP16, shape, WEIGHT_KEY, &err));
    assert_ok(
        pattern_add(factors, "a", CZ_FP32, (cz_shape){2, {l->rank, l->n_inputs}}, A_KEY, &err));
    assert_ok(
        pattern_add(factors, "b", CZ_BF16, (cz_shape){2, {l->n_outputs, l->rank}}, B_KEY, &err));
    const cz_low_rank_update update = {.a = cz_table_entry(factors, 0),
                                       .b = cz_table_entry(factors, 1),
                                       .is_transposed = l->is_transposed,
                                       .scale = 0.5F};
    assert_ok(cz_low_rank_open(weights, factors, &update, 1, &merged, &err));

    size_t numel = 0;
    const float *whole = read_weight(merged, "w", &numel);
    for (size_t i = 0; i < 300; i++) {
        const size_t index = i == 0 ? numel - 1 : rng_below(rng, numel);
        assert_near(whole[index], expected_at(l, index), 2e-7 * (double)(l->rank + 1));
    }
    /* A read that starts elsewhere has other tiles, and the same bits. */
    const size_t begin = rng_below(rng, numel);
    float *rest = scratch_alloc(numel - begin, sizeof *rest);
    assert_ok(cz_table_read(merged, cz_table_entry(merged, 0), begin, numel - begin, CZ_FP32, rest,
                            &err));
    assert_memory_equal(rest, whole + begin, (numel - begin) * sizeof *rest);
    cz_table_close(merged);
    cz_table_close(factors);
}

static void small_layers_match_the_definition(void **state)
{
    (void)state;
    test_rng rng = {1, 0};
    for (size_t i = 0; i < 40; i++) {
        layer l = {.is_transposed = i % 2};
        l.n_inputs = 1 + rng_below(&rng, 50);
        l.n_outputs = 1 + rng_below(&rng, 50);
        l.rank = 1 + rng_below(&rng, 9);
        check_layer(&l, &rng);
    }
}

static void layers_and_factors_larger_than_the_buffers_do_too(void **state)
{
    (void)state;
    test_rng rng = {2, 0};
    for (int is_transposed = 0; is_transposed < 2; is_transposed++) {
        check_layer(&(layer){1501, 1503, 2, is_transposed}, &rng);
        check_layer(&(layer){2100, 5, 512, is_transposed}, &rng);
        check_layer(&(layer){5, 2100, 512, is_transposed}, &rng);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(small_layers_match_the_definition),
        cmocka_unit_test(layers_and_factors_larger_than_the_buffers_do_too),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
