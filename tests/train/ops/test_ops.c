/* Every op of the CPU against its twin, in random set-ups. */
#include "tests/train/ops/checks.h"
#include "train/ops/cpu.h"
#include "train/ops/cpu/context.h"

#define N_TRIALS 60

static cz_cpu_setup random_setup(uint64_t seed)
{
    static const cz_dtype types[][2] = {
        {CZ_FP32, CZ_FP32}, {CZ_BF16, CZ_BF16}, {CZ_FP32, CZ_FP32},
        {CZ_BF16, CZ_FP32}, {CZ_FP16, CZ_FP32},
    };
    test_rng rng = {cz_mix(seed, 1), 0};
    cz_cpu_setup setup = {
        .n_threads = 1 + rng_below(&rng, 3),
        .weight_dtype = types[seed % CZ_LENGTH(types)][0],
        .activation_dtype = types[seed % CZ_LENGTH(types)][1],
    };
    setup.isa = (cz_isa)rng_below(&rng, CZ_ISA_COUNT);
    while (!cz_isa_is_supported(setup.isa))
        setup.isa--;
    return setup;
}

static void run_trials(op_check *try_op)
{
    for (uint64_t seed = 0; seed < N_TRIALS; seed++) {
        const cz_cpu_setup setup = random_setup(seed);
        const trial_shape shape = random_shape(seed);
        cz_ops ops;
        assert_ok(cz_cpu_ops_create_with(&setup, &ops, &err));
        trial test = start_trial(&ops, &shape, seed);
        try_op(&test);
        end_trial(&test);
        cz_ops_destroy(&ops);
    }
}

static void embedding_matches_its_twin(void **state)
{
    (void)state;
    run_trials(try_embedding);
}

static void norm_matches_its_twin(void **state)
{
    (void)state;
    run_trials(try_norm);
}

static void linear_matches_its_twin(void **state)
{
    (void)state;
    run_trials(try_linear);
}

static void strided_linear_matches_its_twin(void **state)
{
    (void)state;
    run_trials(try_strided_linear);
}

static void an_activated_input_matches_its_twin(void **state)
{
    (void)state;
    run_trials(try_activated_input);
}

static void siblings_match_their_twins(void **state)
{
    (void)state;
    run_trials(try_siblings);
}

static void example_loss_matches_its_twin(void **state)
{
    (void)state;
    run_trials(try_example_loss);
}

static void gate_matches_its_twin(void **state)
{
    (void)state;
    run_trials(try_gate);
}

static void head_norm_matches_its_twin(void **state)
{
    (void)state;
    run_trials(try_head_norm);
}

static void rotary_matches_its_twin(void **state)
{
    (void)state;
    run_trials(try_rotary);
}

static void attention_matches_its_twin(void **state)
{
    (void)state;
    run_trials(try_attention);
}

static void pool_matches_its_twin(void **state)
{
    (void)state;
    run_trials(try_pool);
}

static void head_matches_its_twin(void **state)
{
    (void)state;
    run_trials(try_head);
}

/* Rows of odd lengths and several tiles, and heads wider than a band of matmul_avx512.c. */
static void attention_in_bf16_is_right_across_tiles(void **state)
{
    (void)state;
    static const trial_shape shapes[] = {{{131, 64, 1}, 1, .n_heads = 2, .head_width = 70, 1},
                                         {{40, 1}, 1, .n_heads = 2, .head_width = 257, 1}};
    cz_cpu_setup setup = {.n_threads = 2, .weight_dtype = CZ_BF16, .activation_dtype = CZ_BF16};
    cz_ops ops;
    assert_ok(cz_isa_select(&setup.isa, &err));
    assert_ok(cz_cpu_ops_create_with(&setup, &ops, &err));
    for (uint64_t seed = 0; seed < 13; seed += 2) {
        trial test = start_trial(&ops, &shapes[seed < 9 ? 0 : 1], seed);
        try_attention(&test);
        end_trial(&test);
    }
    cz_ops_destroy(&ops);
}

/* Wider than a piece of a gate and a tile of a matmul, and longer than a panel is deep. */
static void large_shapes_are_right_and_their_bits_repeat(void **state)
{
    (void)state;
    static op_check *const checks[] = {
        try_embedding, try_norm,      try_linear, try_strided_linear, try_gate,
        try_rotary,    try_attention, try_pool,   try_head,           try_head_norm};
    static const trial_shape shapes[] = {{{5, 1, 12}, 1100, 9, 64, .vocab_size = 700},
                                         {{140, 150, 130}, 3, 4, 2, .vocab_size = 3}};
    for (uint64_t seed = 0; seed < 10; seed++) {
        const cz_cpu_setup setup = random_setup(seed);
        cz_ops ops;
        assert_ok(cz_cpu_ops_create_with(&setup, &ops, &err));
        for (size_t i = 0; i < CZ_LENGTH(checks); i++) {
            uint64_t digests[2];
            for (size_t run = 0; run < CZ_LENGTH(digests); run++) {
                trial test = start_trial(&ops, &shapes[seed % CZ_LENGTH(shapes)], seed);
                checks[i](&test);
                digests[run] = test.digest;
                end_trial(&test);
            }
            assert_int_equal(digests[0], digests[1]);
        }
        cz_ops_destroy(&ops);
    }
}

static void the_head_rounds_its_gradients_once(void **state)
{
    (void)state;
    for (uint64_t seed = 0; seed < 10; seed++) {
        const cz_cpu_setup setup = random_setup(seed);
        const trial_shape shape = {{seed < 5 ? 600 : 9000}, 1, 1, 1, .vocab_size = 64};
        cz_ops ops;
        assert_ok(cz_cpu_ops_create_with(&setup, &ops, &err));
        trial test = start_trial(&ops, &shape, seed);
        try_head_rounding(&test);
        end_trial(&test);
        cz_ops_destroy(&ops);
    }
}

/* In each of these, another op needs the most. */
static void the_outline_says_what_is_reserved(void **state)
{
    (void)state;
    static const cz_op_sizes jobs[] = {
        {.n_targets = 300, .width = 8, .vocab_size = 500},
        {.n_targets = 900, .width = 8, .vocab_size = 500, .rounds_head = true},
        {.n_tokens = 300, .n_heads = 9, .n_kv_heads = 3, .head_width = 64},
        {.n_tokens = 9000, .row_length = 9000, .head_width = 64},
    };
    const cz_cpu_setup setup = random_setup(0);
    cz_ops outline;
    assert_ok(cz_cpu_ops_outline(setup.weight_dtype, &setup.n_threads, &outline, &err));
    for (size_t i = 0; i < CZ_LENGTH(jobs); i++) {
        cz_ops ops;
        assert_ok(cz_cpu_ops_create_with(&setup, &ops, &err));
        assert_ok(ops.reserve(ops.context, &jobs[i], &err));
        assert_ok(ops.reserve(ops.context, &(cz_op_sizes){.n_tokens = 1}, &err));
        const cz_cpu *cpu = ops.context;
        assert_int_equal(cpu->workspace.nbytes,
                         outline.workspace_nbytes(outline.context, &jobs[i]));
        cz_ops_destroy(&ops);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(embedding_matches_its_twin),
        cmocka_unit_test(norm_matches_its_twin),
        cmocka_unit_test(linear_matches_its_twin),
        cmocka_unit_test(strided_linear_matches_its_twin),
        cmocka_unit_test(an_activated_input_matches_its_twin),
        cmocka_unit_test(siblings_match_their_twins),
        cmocka_unit_test(example_loss_matches_its_twin),
        cmocka_unit_test(gate_matches_its_twin),
        cmocka_unit_test(head_norm_matches_its_twin),
        cmocka_unit_test(rotary_matches_its_twin),
        cmocka_unit_test(attention_matches_its_twin),
        cmocka_unit_test(attention_in_bf16_is_right_across_tiles),
        cmocka_unit_test(pool_matches_its_twin),
        cmocka_unit_test(head_matches_its_twin),
        cmocka_unit_test(large_shapes_are_right_and_their_bits_repeat),
        cmocka_unit_test(the_head_rounds_its_gradients_once),
        cmocka_unit_test(the_outline_says_what_is_reserved),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
