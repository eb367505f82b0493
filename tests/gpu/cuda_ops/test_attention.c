/* Fused attention against its twin on the CPU, and element by element against the tiled code. */
#include <math.h>

#include "tests/gpu/cuda_ops/rig.h"
#include "train/ops/cuda/workspace.h"

#define TURING_CAPABILITY 75
#define N_SEEDS 9 /* Each grouping of the heads: causal, not causal, and with a window. */

static const size_t widths[] = {8, 40, 64, 96, 128, 136, 256};

static const cz_gpu *fusing_gpu(void **state)
{
    const cz_gpu *gpu = *state;
    if (gpu->info.capability < CZ_BF16_CAPABILITY)
        skip();
    return gpu;
}

static void every_width_matches_its_twin(void **state)
{
    const cz_gpu *gpu = fusing_gpu(state);
    for (size_t i = 0; i < CZ_LENGTH(widths); i++) {
        const trial_shape shape = {{1, 67, 7, 33}, 1, .n_heads = 4, .head_width = widths[i], 1};
        for (uint64_t seed = i * N_SEEDS; seed < (i + 1) * N_SEEDS; seed++) {
            cz_ops ops = create_ops(gpu, (seed + i) % 2 == 0 ? CZ_BF16 : CZ_FP16);
            run_trial(&ops, try_attention, &shape, seed);
            cz_ops_destroy(&ops);
        }
    }
}

typedef struct results {
    size_t numels[3];
    double *values[3]; /* The output, the lse, and the gradient. */
    uint64_t digest;
} results;

static results attend(const cz_gpu *gpu, const trial_shape *shape, uint64_t seed,
                      cz_attention_op op)
{
    cz_ops ops = create_ops(gpu, CZ_FP16);
    trial test = start_trial(&ops, shape, seed);
    op.n_heads = shape->n_heads;
    op.n_kv_heads = test.sizes.n_kv_heads;
    op.head_width = shape->head_width;
    op.scale = 1 / sqrtf((float)op.head_width);
    const size_t head_numel = test.tokens.n_tokens * op.head_width;
    const tensor tensors[] = {
        blank_tensor(&test, op.n_heads * head_numel, CZ_FP16),
        blank_tensor(&test, op.n_heads * test.tokens.n_tokens, CZ_FP32),
        blank_tensor(&test, (op.n_heads + 2 * op.n_kv_heads) * head_numel, CZ_FP16),
    };
    op.qkv = random_tensor(&test, tensors[2].numel, CZ_FP16, 2).data;
    op.out = tensors[0].data;
    op.lse = tensors[1].data;
    const cz_attention_grads grads = {random_tensor(&test, tensors[0].numel, CZ_FP16, 1).data,
                                      tensors[2].data};
    assert_ok(ops.attention(ops.context, &test.tokens, &op, &err));
    assert_ok(ops.attention_backward(ops.context, &test.tokens, &op, &grads, &err));

    results out;
    for (size_t i = 0; i < CZ_LENGTH(tensors); i++) {
        out.numels[i] = tensors[i].numel;
        out.values[i] = read_tensor(&test, &tensors[i]);
    }
    out.digest = test.digest;
    end_trial(&test);
    cz_ops_destroy(&ops);
    return out;
}

/* Returns the digest of the fused kernels' results. */
static uint64_t compare(const cz_gpu *gpu, const trial_shape *shape, uint64_t seed,
                        cz_attention_op op)
{
    cz_gpu older = *gpu;
    older.info.capability = TURING_CAPABILITY;
    const results fused = attend(gpu, shape, seed, op);
    const results tiled = attend(&older, shape, seed, op);
    assert_true(fused.digest != tiled.digest);
    for (size_t i = 0; i < CZ_LENGTH(fused.values); i++) {
        for (size_t j = 0; j < fused.numels[i]; j++) {
            const double expected = tiled.values[i][j];
            assert_near(fused.values[i][j], expected, 0x1p-8 * fmax(1, fabs(expected)));
        }
    }
    return fused.digest;
}

static void fused_matches_tiled_and_repeats(void **state)
{
    static const cz_attention_op options[] = {
        {.window = 0},
        {.window = 37, .dropout = {0.2, 5}},
        {.is_bidirectional = true, .dropout = {0.1, 6}},
    };
    const cz_gpu *gpu = fusing_gpu(state);
    for (size_t i = 0; i < CZ_LENGTH(widths); i += 2) {
        const trial_shape shape = {{1, 129, 64, 200}, 1, .n_heads = 4, .head_width = widths[i], 1};
        for (size_t j = 0; j < CZ_LENGTH(options); j++) {
            const uint64_t digest = compare(gpu, &shape, i + j, options[j]);
            assert_int_equal(attend(gpu, &shape, i + j, options[j]).digest, digest);
        }
    }
}

/* So many lines get the large tiles. The window keeps the work small. */
static void large_tiles_match_too(void **state)
{
    const cz_gpu *gpu = fusing_gpu(state);
    trial_shape shape = {{1, 299, 85}, 1, .n_heads = 128, .head_width = 8, 1};
    assert_true(385 * shape.n_heads >= CZ_MIN_LARGE_TILE_LINES);
    compare(gpu, &shape, 0, (cz_attention_op){.window = 37});
    shape.head_width = 72;
    compare(gpu, &shape, 1, (cz_attention_op){.window = 20});
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_width_matches_its_twin),
        cmocka_unit_test(fused_matches_tiled_and_repeats),
        cmocka_unit_test(large_tiles_match_too),
    };
    return cmocka_run_group_tests(tests, open_gpu, close_gpu);
}
