/* The ops against their twins, on shapes at which they cut their work into pieces. */
#include "tests/gpu/cuda_ops/rig.h"
#include "train/ops/cuda/workspace.h"

#define PLAIN_SEED 2
#define RESIDUAL_SEED (PLAIN_SEED + CZ_ACTIVATION_COUNT + 1)

static void try_all_but_attention(const cz_gpu *gpu, const trial_shape *shape)
{
    static op_check *const checks[] = {try_embedding, try_norm, try_linear, try_strided_linear,
                                       try_gate,      try_pool, try_head,   try_example_loss};
    for (size_t i = 0; i < CZ_LENGTH(checks); i++)
        run_in_all_types(gpu, checks[i], shape, PLAIN_SEED);
    run_in_all_types(gpu, try_linear, shape, RESIDUAL_SEED);
}

static void lines_may_be_wider_than_a_block(void **state)
{
    const trial_shape shape = {{3, 2}, .width = 4203, 1, 1, .vocab_size = 9};
    try_all_but_attention(*state, &shape);
}

static void a_vocabulary_may_be_wider_than_a_block_and_its_memory(void **state)
{
    const trial_shape shape = {{9}, .width = 16, 1, 1, .vocab_size = 8203};
    cz_gpu small = *(const cz_gpu *)*state;
    run_in_all_types(&small, try_head, &shape, 0);
    small.info.shared_nbytes = 20 * CZ_KIB;
    run_in_all_types(&small, try_head, &shape, 1);
}

/* These pass the chunks of the head, the blocks of a norm, and two rounds of the tokens' sort. */
static void tokens_may_fill_several_chunks(void **state)
{
    const trial_shape shape = {{4096, 4096, 37}, .width = 5, 1, 1, .vocab_size = 11};
    assert_true(cz_head_chunk_limit(CZ_FP16, shape.width, shape.vocab_size, 0) <= 4096);
    assert_true(cz_norm_blocks(8192, shape.width) < 8192);
    try_all_but_attention(*state, &shape);
}

static void a_block_may_sum_several_wide_lines(void **state)
{
    const trial_shape shape = {{300}, .width = 4104, 1, 1, 1};
    assert_true(cz_norm_blocks(300, shape.width) < 300);
    cz_ops ops = create_ops(*state, CZ_FP16);
    for (uint64_t seed = 0; seed < 2; seed++)
        run_trial(&ops, try_norm, &shape, seed);
    cz_ops_destroy(&ops);
}

static void the_head_rounds_its_gradients_once(void **state)
{
    const trial_shape shape = {{3000}, 1, 1, 1, .vocab_size = 64, .max_chunk = 100};
    run_in_all_types(*state, try_head_rounding, &shape, 0);
}

static void a_head_may_have_more_pairs_than_a_block(void **state)
{
    const trial_shape shape = {{5}, 1, .n_heads = 3, .head_width = 278, 1};
    run_in_all_types(*state, try_rotary, &shape, 0);
}

static void normed_heads_may_fill_a_warp_and_take_turns_in_a_block(void **state)
{
    const trial_shape widest = {{3, 2}, 1, .n_heads = 9, .head_width = CZ_MAX_NORMED_HEAD_WIDTH, 1};
    const trial_shape many = {{600}, 1, .n_heads = 2, .head_width = 20, 1};
    run_in_all_types(*state, try_head_norm, &widest, 0);
    run_in_all_types(*state, try_head_norm, &many, 1);
}

static void rows_may_fill_several_tiles_of_queries(void **state)
{
    const trial_shape shape = {
        {2 * CZ_TILE_QUERIES + 19, CZ_TILE_QUERIES + 1}, 1, .n_heads = 1, .head_width = 12, 1};
    for (uint64_t seed = 0; seed < 9; seed += 3)
        run_in_all_types(*state, try_attention, &shape, seed);
}

/* All the heads share their keys, and a tile ends among those of one token. */
static void sharing_heads_may_fill_several_tiles(void **state)
{
    const trial_shape shape = {{CZ_TILE_QUERIES - 30, 9}, 1, .n_heads = 5, .head_width = 2, 1};
    cz_ops ops = create_ops(*state, CZ_FP32);
    for (uint64_t seed = 2; seed < 27; seed += 3)
        run_trial(&ops, try_attention, &shape, seed);
    cz_ops_destroy(&ops);
}

/* Padded to the longest, these rows do not fit one group, and a group ends within a row. */
static void heads_may_fill_several_groups(void **state)
{
    const trial_shape shape = {
        {3, 70, 1, 1, 9, 2, 64, 1, 5, 1, 1, 33}, 1, .n_heads = 6, .head_width = 18, 1};
    for (uint64_t seed = 0; seed < 9; seed++)
        run_in_all_types(*state, try_attention, &shape, seed);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(lines_may_be_wider_than_a_block),
        cmocka_unit_test(a_vocabulary_may_be_wider_than_a_block_and_its_memory),
        cmocka_unit_test(tokens_may_fill_several_chunks),
        cmocka_unit_test(a_block_may_sum_several_wide_lines),
        cmocka_unit_test(the_head_rounds_its_gradients_once),
        cmocka_unit_test(a_head_may_have_more_pairs_than_a_block),
        cmocka_unit_test(normed_heads_may_fill_a_warp_and_take_turns_in_a_block),
        cmocka_unit_test(rows_may_fill_several_tiles_of_queries),
        cmocka_unit_test(sharing_heads_may_fill_several_tiles),
        cmocka_unit_test(heads_may_fill_several_groups),
    };
    return cmocka_run_group_tests(tests, open_gpu, close_gpu);
}
