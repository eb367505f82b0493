/* Linear layers of sizes that cuBLASLt takes, also where it has no kernel for them. */
#include <stdlib.h>

#include "tests/gpu/cuda_ops/rig.h"

#define N_ROUNDS 40

/* The checks draw what else a layer has, so it takes some rounds to meet each epilogue. */
static void try_layers(const cz_gpu *gpu, cz_dtype dtype)
{
    static const cz_activation activations[] = {CZ_ACTIVATION_NONE, CZ_ACTIVATION_GELU_TANH};
    const trial_shape shape = {{21, 14}, .width = 16, 1, 1, 1};
    cz_ops ops = create_ops(gpu, dtype);
    for (uint64_t round = 0; round < N_ROUNDS; round++) {
        for (size_t i = 0; i < CZ_LENGTH(activations); i++) {
            const uint64_t seed = round * CZ_ACTIVATION_COUNT + activations[i];
            run_trial(&ops, try_linear, &shape, seed);
            run_trial(&ops, try_activated_input, &shape, seed);
        }
        run_trial(&ops, try_siblings, &shape, round);
    }
    cz_ops_destroy(&ops);
}

static void epilogues_match_their_twins(void **state)
{
    const cz_gpu *gpu = *state;
    try_layers(gpu, CZ_FP32);
    try_layers(gpu, CZ_FP16);
    if (gpu->info.capability >= CZ_BF16_CAPABILITY)
        try_layers(gpu, CZ_BF16);
}

/* Only at such sizes is the backward of like adapters a batch. */
static void batches_of_adapters_match_their_twins(void **state)
{
    const trial_shape shape = {{64}, .width = 64, 1, 1, 1};
    cz_ops ops = create_ops(*state, CZ_FP16);
    for (uint64_t seed = 0; seed < 12; seed++)
        run_trial(&ops, try_siblings, &shape, seed);
    cz_ops_destroy(&ops);
}

/* Only the last token has a gradient, so a sum that stops short of it is 0. */
static void sum_to_the_last_token(trial *test)
{
    const size_t width = test->sizes.width;
    const size_t numel = test->tokens.n_tokens * width;
    double *values = scratch_alloc(numel, sizeof *values);
    for (size_t i = numel - width; i < numel; i++)
        values[i] = 1;
    void *last = make_tensor(test, values, numel, CZ_FP16).data;
    const tensor gradient = blank_tensor(test, width * width, CZ_FP16);
    const cz_linear_op op = {width, width, last, .is_transposed = true};
    const cz_linear_grads grads = {last, last, .weight = {.data = gradient.data}};
    assert_ok(test->ops->linear_backward(test->ops->context, &test->tokens, &op, &grads, 1, &err));
    const double *sums = read_tensor(test, &gradient);
    for (size_t i = 0; i < gradient.numel; i++)
        assert_near(sums[i], 1, 0);
}

/* cuBLAS uses split-K for such long and thin sums: see CZ_DEPTH_MULTIPLE. */
static void no_token_is_left_out_of_a_gradient(void **state)
{
    static const size_t counts[] = {256 + 1, 4096 + 3, 7680 + 2, 11520 + 8, 15360 + 1};
    cz_ops ops = create_ops(*state, CZ_FP16);
    for (size_t i = 0; i < CZ_LENGTH(counts); i++)
        run_trial(&ops, sum_to_the_last_token, &(trial_shape){{counts[i]}, .width = 16, 1, 1, 1},
                  0);
    cz_ops_destroy(&ops);
}

/* Only the simulator heeds the variable. */
static void layers_do_without_what_cublaslt_refuses(void **state)
{
    static const char *const refusals[] = {"1", "2", "3"};
    for (size_t i = 0; i < CZ_LENGTH(refusals); i++) {
        setenv("CZ_SIM_REFUSE_LT", refusals[i], true);
        try_layers(*state, CZ_FP16);
    }
    unsetenv("CZ_SIM_REFUSE_LT");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(epilogues_match_their_twins),
        cmocka_unit_test(batches_of_adapters_match_their_twins),
        cmocka_unit_test(no_token_is_left_out_of_a_gradient),
        cmocka_unit_test(layers_do_without_what_cublaslt_refuses),
    };
    return cmocka_run_group_tests(tests, open_gpu, close_gpu);
}
