/* The optimizer's kernels on a GPU against the CPU's scalar ones, in seeded random cases. */
#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "core/dtype.h"
#include "core/half.h"
#include "optim/gpu.h"
#include "tests/gpu/cuda/fixture.h"

#define N_SEEDS 54
#define MAX_SEGMENTS 150

static const cz_dtype dtypes[] = {CZ_FP32, CZ_BF16, CZ_FP16};

typedef struct trial {
    const cz_gpu *gpu;
    cz_optim_kernels cpu;
    cz_optim_kernels tested;
    test_rng rng;
    bool is_tiled; /* Long segments of aligned arrays, which have code of their own. */
    size_t n_segments;
    size_t bounds[MAX_SEGMENTS + 1];
} trial;

static trial start_trial(void **state, uint64_t seed)
{
    trial t = {.gpu = *state, .cpu = cz_optim_cpu_kernels(CZ_ISA_SCALAR), .rng = {seed, 0}};
    assert_ok(t.gpu->module->optim->create(t.gpu->device, &t.tested, &err));
    return t;
}

static void end_trial(trial *t)
{
    t->gpu->module->optim->destroy(&t->tested);
}

/* Mostly a few short segments; now and then several launches of them, or some of many blocks. */
static size_t draw_bounds(trial *t)
{
    const bool many = !t->is_tiled && t->rng.seed % 10 == 3;
    const bool large = t->is_tiled || t->rng.seed % 10 == 7;
    t->n_segments = many ? MAX_SEGMENTS : large ? 4 : rng_below(&t->rng, 7);
    for (size_t i = 0; i < t->n_segments; i++) {
        const size_t numel = rng_below(&t->rng, large ? 40000 : 300);
        const size_t multiple = rng_chance(&t->rng, 0.7) || t->is_tiled ? 8 : 1;
        t->bounds[i + 1] =
            rng_chance(&t->rng, 0.2) ? t->bounds[i] : cz_round_up(t->bounds[i] + numel, multiple);
    }
    return t->bounds[t->n_segments];
}

/* Any bits at all, or an edge of the format. */
static float draw_special(test_rng *rng)
{
    static const float edges[] = {0,       -0.0F,    FLT_TRUE_MIN, FLT_MIN,
                                  FLT_MAX, INFINITY, -INFINITY,    NAN};
    if (rng_chance(rng, 0.5))
        return cz_bits_float((uint32_t)rng_bits(rng));
    return edges[rng_below(rng, CZ_LENGTH(edges))];
}

/* Ordinary values lie between `low` and 1. */
static twin draw_array(trial *t, cz_dtype dtype, size_t numel, double low)
{
    twin array;
    const size_t shift = rng_chance(&t->rng, 0.6) || t->is_tiled ? 8 : rng_below(&t->rng, 8);
    const double special_share = rng_chance(&t->rng, 0.5) ? 0.2 : 0;
    assert_ok(twin_create(t->gpu->device, dtype, numel, shift, &array, &err));
    for (size_t i = 0; i < numel; i++) {
        float value = (float)rng_between(&t->rng, low, 1);
        value = ldexpf(value, -(int)rng_below(&t->rng, 24));
        if (rng_chance(&t->rng, special_share))
            value = draw_special(&t->rng);
        cz_convert(cz_element(array.host, dtype, i), dtype, &value, CZ_FP32, 1);
    }
    assert_ok(twin_upload(&array, &err));
    return array;
}

static void compare_and_free(const trial *t, twin *array, const char *name)
{
    assert_ok(twin_compare(array, scratch_format("seed %" PRIu64 ", %s", t->rng.seed, name), &err));
    twin_free(array);
}

static void *element(const twin *array, bool on_device, size_t index)
{
    return cz_element(on_device ? array->device : array->host, array->dtype, index);
}

static cz_adamw draw_adamw(test_rng *rng)
{
    cz_adamw adamw = {.grad_dtype = dtypes[rng->seed % 3],
                      .weight_dtype = dtypes[rng->seed / 3 % 3]};
    adamw.grad_factor = rng_chance(rng, 0.5) ? 1 : 1 / rng_between(rng, 1, 70000);
    adamw.beta1 = rng_chance(rng, 0.9) ? 0.9 : 0;
    adamw.beta2 = rng_between(rng, 0.95, 0.999);
    adamw.eps = rng_chance(rng, 0.9) ? 1e-8 : 0;
    adamw.bias_correction = rng_chance(rng, 0.75);
    adamw.l2_decay = rng_chance(rng, 0.3);
    return adamw;
}

/* Gives each segment 8-bit state, packed from its fp32 state on the host. */
static twin use_blocks(trial *t, cz_segment segments[2][MAX_SEGMENTS], const twin *weight)
{
    size_t firsts[MAX_SEGMENTS + 1] = {0};
    for (size_t i = 0; i < t->n_segments; i++)
        firsts[i + 1] = firsts[i] + cz_divide_up(segments[0][i].numel, CZ_BLOCK_NUMEL);
    twin blocks;
    assert_ok(twin_create(t->gpu->device, CZ_UINT8, firsts[t->n_segments] * sizeof(cz_state_block),
                          alignof(cz_state_block), &blocks, &err));
    for (size_t i = 0; i < t->n_segments; i++) {
        const cz_segment fp32 = segments[0][i];
        const uint64_t seed = rng_bits(&t->rng);
        const size_t first = CZ_BLOCK_NUMEL * rng_below(&t->rng, (size_t)1 << 30);
        for (size_t side = 0; side < 2; side++) {
            cz_segment *segment = &segments[side][i];
            segment->blocks = element(&blocks, side, firsts[i] * sizeof(cz_state_block));
            segment->seed = seed;
            segment->first = first;
            segment->exp_avg = segment->exp_avg_sq = NULL;
            segment->master = fp32.weight ? NULL : segment->master;
        }
        const cz_packed_state state = {segments[0][i].blocks, fp32.weight, weight->dtype,
                                       fp32.numel};
        if (fp32.weight)
            cz_pack_state(&state, CZ_ROLE_WEIGHT, fp32.master);
        cz_pack_state(&state, CZ_ROLE_EXP_AVG, fp32.exp_avg);
        cz_pack_state(&state, CZ_ROLE_EXP_AVG_SQ, fp32.exp_avg_sq);
    }
    assert_ok(twin_upload(weight, &err));
    assert_ok(twin_upload(&blocks, &err));
    return blocks;
}

static void compare_adamw(trial *t, bool is_8bit)
{
    const size_t numel = draw_bounds(t);
    const cz_adamw adamw = draw_adamw(&t->rng);
    twin grad = draw_array(t, adamw.grad_dtype, numel, -1);
    twin master = draw_array(t, CZ_FP32, numel, -1);
    twin avg = draw_array(t, CZ_FP32, numel, -1);
    twin avg_sq = draw_array(t, CZ_FP32, numel, 0);
    twin weight = draw_array(t, adamw.weight_dtype, numel, -1);

    cz_segment segments[2][MAX_SEGMENTS];
    for (size_t i = 0; i < t->n_segments; i++) {
        const size_t begin = t->bounds[i];
        cz_segment segment = {.numel = t->bounds[i + 1] - begin};
        segment.step = 1 + rng_below(&t->rng, 100);
        segment.learning_rate = 1e-3 * (double)rng_below(&t->rng, 5);
        segment.weight_decay = 0.1 * (double)rng_below(&t->rng, 3);
        for (size_t side = 0; side < 2; side++) {
            segment.grad = element(&grad, side, begin);
            segment.master = element(&master, side, begin);
            segment.exp_avg = element(&avg, side, begin);
            segment.exp_avg_sq = element(&avg_sq, side, begin);
            segment.weight = weight.dtype == CZ_FP32 ? NULL : element(&weight, side, begin);
            segments[side][i] = segment;
        }
    }
    twin blocks = is_8bit ? use_blocks(t, segments, &weight) : (twin){0};
    assert_ok(t->cpu.adamw(t->cpu.context, &adamw, segments[0], t->n_segments, &err));
    assert_ok(t->tested.adamw(t->tested.context, &adamw, segments[1], t->n_segments, &err));
    memset(segments, 0, sizeof segments); /* The queued work must not need them. */

    compare_and_free(t, &grad, "grad");
    compare_and_free(t, &master, "master");
    compare_and_free(t, &avg, "exp_avg");
    compare_and_free(t, &avg_sq, "exp_avg_sq");
    compare_and_free(t, &weight, "weight");
    if (is_8bit)
        compare_and_free(t, &blocks, "blocks");
}

static void test_adamw_gives_the_bits_of_the_cpu(void **state)
{
    for (uint64_t seed = 0; seed < N_SEEDS; seed++) {
        trial t = start_trial(state, seed);
        compare_adamw(&t, false);
        compare_adamw(&t, true);
        end_trial(&t);
    }
}

static void test_8bit_adamw_gives_the_bits_of_the_cpu_in_whole_tiles(void **state)
{
    for (uint64_t seed = 0; seed < 9; seed++) {
        trial t = start_trial(state, seed);
        t.is_tiled = true;
        compare_adamw(&t, true);
        end_trial(&t);
    }
}

/* The two add in different orders, and each addition may be off by half a unit in the last place.
 */
static void compare_sums(const trial *t, const twin *grad, const size_t *bounds, size_t n_segments)
{
    cz_segment *segments = scratch_alloc(n_segments, sizeof *segments);
    double *expected = scratch_alloc(3 * n_segments, sizeof *expected);
    double *actual = expected + n_segments;
    double *again = actual + n_segments;
    for (size_t i = 0; i < n_segments; i++)
        segments[i] =
            (cz_segment){bounds[i + 1] - bounds[i], .grad = element(grad, false, bounds[i])};
    assert_ok(
        t->cpu.sum_squares(t->cpu.context, grad->dtype, segments, n_segments, expected, &err));
    for (size_t i = 0; i < n_segments; i++)
        segments[i].grad = element(grad, true, bounds[i]);
    const cz_optim_kernels *tested = &t->tested;
    assert_ok(
        tested->sum_squares(tested->context, grad->dtype, segments, n_segments, actual, &err));
    assert_ok(tested->sum_squares(tested->context, grad->dtype, segments, n_segments, again, &err));

    assert_memory_equal(actual, again, n_segments * sizeof *actual);
    for (size_t i = 0; i < n_segments; i++) {
        const double tolerance = (double)segments[i].numel * DBL_EPSILON * expected[i];
        const bool is_right = isfinite(expected[i]) ? fabs(actual[i] - expected[i]) <= tolerance
                              : isnan(expected[i])  ? isnan(actual[i])
                                                    : actual[i] == expected[i];
        if (!is_right)
            test_fail("seed %" PRIu64 ": sum %zu is %.17g, and not %.17g", t->rng.seed, i,
                      actual[i], expected[i]);
    }
}

static void test_sums_of_squares_match_and_repeat(void **state)
{
    for (uint64_t seed = 0; seed < N_SEEDS; seed++) {
        trial t = start_trial(state, seed);
        twin grad = draw_array(&t, dtypes[seed % 3], draw_bounds(&t), -1);
        compare_sums(&t, &grad, t.bounds, t.n_segments);
        twin_free(&grad);
        end_trial(&t);
    }
}

/* This is more than a segment's blocks cover with a tile each. Its squares overflow a float. */
static void test_sums_a_long_segment_of_huge_values(void **state)
{
    const size_t numel = 9 * CZ_MIB + 5;
    trial t = start_trial(state, 0);
    twin grad;
    assert_ok(twin_create(t.gpu->device, CZ_BF16, numel, 0, &grad, &err));
    for (size_t i = 0; i < numel; i++)
        ((uint16_t *)grad.host)[i] = (uint16_t)(0x7f00 + i % 127);
    assert_ok(twin_upload(&grad, &err));
    compare_sums(&t, &grad, (size_t[]){0, numel}, 1);
    twin_free(&grad);
    end_trial(&t);
}

static void test_sums_more_segments_than_the_scratch_holds(void **state)
{
    const size_t n_segments = CZ_GPU_KERNELS_NBYTES / sizeof(double) + 1;
    size_t *bounds = scratch_alloc(n_segments + 1, sizeof *bounds);
    for (size_t i = 0; i < n_segments; i++)
        bounds[i + 1] = bounds[i] + (i % 128 == 0);
    trial t = start_trial(state, 0);
    twin grad = draw_array(&t, CZ_FP32, bounds[n_segments], -1);
    compare_sums(&t, &grad, bounds, n_segments);
    twin_free(&grad);
    end_trial(&t);
}

static void compare_accumulate(const trial *t, twin *dst, twin *src, bool add)
{
    assert_ok(t->cpu.accumulate(t->cpu.context, dst->host, dst->dtype, src->host, src->dtype,
                                src->numel, add, &err));
    assert_ok(t->tested.accumulate(t->tested.context, dst->device, dst->dtype, src->device,
                                   src->dtype, src->numel, add, &err));
    compare_and_free(t, dst, add ? "the sum" : "the copy");
    compare_and_free(t, src, "the source");
}

static void test_accumulate_gives_the_bits_of_the_cpu(void **state)
{
    for (uint64_t seed = 0; seed < N_SEEDS; seed++) {
        trial t = start_trial(state, seed);
        const size_t numel = draw_bounds(&t);
        twin dst = draw_array(&t, dtypes[seed % 3], numel, -1);
        twin src = draw_array(&t, dtypes[seed / 3 % 3], numel, -1);
        compare_accumulate(&t, &dst, &src, seed / 9 % 2);
        end_trial(&t);
    }
}

/* Every 16-bit value, or the floats on and beside every 2^12th, where all ties lie. */
static void compare_conversion(const trial *t, cz_dtype to, cz_dtype from)
{
    const uint32_t numel = from == CZ_FP32 ? 3 << 20 : 1 << 16;
    twin dst, src;
    assert_ok(twin_create(t->gpu->device, to, numel, 0, &dst, &err));
    assert_ok(twin_create(t->gpu->device, from, numel, 0, &src, &err));
    for (uint32_t i = 0; i < numel; i++) {
        if (from == CZ_FP32)
            ((uint32_t *)src.host)[i] = (i / 3 << 12) + i % 3 - 1;
        else
            ((uint16_t *)src.host)[i] = (uint16_t)i;
    }
    assert_ok(twin_upload(&dst, &err));
    assert_ok(twin_upload(&src, &err));
    compare_accumulate(t, &dst, &src, false);
}

static void test_conversions_keep_ties_subnormals_and_nans(void **state)
{
    trial t = start_trial(state, 0);
    for (size_t pair = 1; pair < 9; pair++)
        compare_conversion(&t, dtypes[pair / 3], dtypes[pair % 3]);
    end_trial(&t);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_adamw_gives_the_bits_of_the_cpu),
        cmocka_unit_test(test_8bit_adamw_gives_the_bits_of_the_cpu_in_whole_tiles),
        cmocka_unit_test(test_sums_of_squares_match_and_repeat),
        cmocka_unit_test(test_sums_a_long_segment_of_huge_values),
        cmocka_unit_test(test_sums_more_segments_than_the_scratch_holds),
        cmocka_unit_test(test_accumulate_gives_the_bits_of_the_cpu),
        cmocka_unit_test(test_conversions_keep_ties_subnormals_and_nans),
    };
    return cmocka_run_group_tests(tests, open_gpu, close_gpu);
}
