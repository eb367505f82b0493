/* Every op of the GPU against its twin, on small random shapes. */
#include "tests/gpu/cuda_ops/rig.h"

/* Each activation, with a residual and without. */
#define N_TRIALS (2 * (uint64_t)CZ_ACTIVATION_COUNT)

static void run_trials(const cz_gpu *gpu, op_check *try_op)
{
    for (uint64_t seed = 0; seed < N_TRIALS; seed++) {
        const trial_shape shape = random_shape(seed);
        run_in_all_types(gpu, try_op, &shape, seed);
    }
}

static void embedding_matches_its_twin(void **state)
{
    run_trials(*state, try_embedding);
}

static void norm_matches_its_twin(void **state)
{
    run_trials(*state, try_norm);
}

static void linear_matches_its_twin(void **state)
{
    run_trials(*state, try_linear);
}

static void strided_linear_matches_its_twin(void **state)
{
    run_trials(*state, try_strided_linear);
}

static void an_activated_input_matches_its_twin(void **state)
{
    run_trials(*state, try_activated_input);
}

static void siblings_match_their_twins(void **state)
{
    run_trials(*state, try_siblings);
}

static void example_loss_matches_its_twin(void **state)
{
    run_trials(*state, try_example_loss);
}

static void gate_matches_its_twin(void **state)
{
    run_trials(*state, try_gate);
}

static void head_norm_matches_its_twin(void **state)
{
    run_trials(*state, try_head_norm);
}

static void rotary_matches_its_twin(void **state)
{
    run_trials(*state, try_rotary);
}

static void attention_matches_its_twin(void **state)
{
    run_trials(*state, try_attention);
}

static void pool_matches_its_twin(void **state)
{
    run_trials(*state, try_pool);
}

static void head_matches_its_twin(void **state)
{
    run_trials(*state, try_head);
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
        cmocka_unit_test(pool_matches_its_twin),
        cmocka_unit_test(head_matches_its_twin),
    };
    return cmocka_run_group_tests(tests, open_gpu, close_gpu);
}
