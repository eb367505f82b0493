/* 8-bit state: what packing promises, and how its update follows that of fp32 state. */
#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "core/dtype.h"
#include "core/half.h"
#include "tests/optim/best_kernels.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#define N_ROLES 3
#define N_SEEDS 60

static const cz_dtype dtypes[] = {CZ_BF16, CZ_FP16, CZ_FP32};

/* A tensor with both kinds of state, which start as zeros and get the same gradients. */
typedef struct tensor {
    size_t numel;
    cz_packed_state packed;
    float *exact[N_ROLES];    /* The fp32 state. */
    float *unpacked[N_ROLES]; /* As unpack() last found the 8-bit state. */
    float *grad;
    cz_adamw adamw;
    cz_segment settings;
} tensor;

static size_t count_blocks(const tensor *t)
{
    return cz_divide_up(t->numel, CZ_BLOCK_NUMEL);
}

static tensor new_tensor(size_t numel, cz_dtype dtype, double rate)
{
    tensor t = {
        .numel = numel,
        .packed = {.weight_dtype = dtype, .numel = numel},
        .grad = scratch_alloc(numel, sizeof(float)),
        .adamw = {.grad_factor = 1, .beta1 = 0.9, .beta2 = 0.999, .eps = 1e-8},
        .settings = {.numel = numel, .learning_rate = rate},
    };
    t.adamw.bias_correction = true;
    t.packed.blocks = scratch_alloc(count_blocks(&t), sizeof(cz_state_block));
    t.packed.weights = scratch_alloc(numel, cz_dtype_nbytes(dtype));
    for (cz_role role = 0; role < N_ROLES; role++) {
        t.exact[role] = scratch_alloc(numel, sizeof(float));
        t.unpacked[role] = scratch_alloc(numel, sizeof(float));
    }
    return t;
}

static void unpack(const tensor *t)
{
    for (cz_role role = 0; role < N_ROLES; role++)
        cz_unpack_state(&t->packed, role, t->unpacked[role]);
}

static void pack(const tensor *t)
{
    for (cz_role role = 0; role < N_ROLES; role++)
        cz_pack_state(&t->packed, role, t->exact[role]);
}

/* Packs the fp32 state, and then rounds it to what was packed. */
static void pack_and_agree(const tensor *t)
{
    pack(t);
    for (cz_role role = 0; role < N_ROLES; role++)
        cz_unpack_state(&t->packed, role, t->exact[role]);
}

static void step(tensor *t)
{
    const cz_optim_kernels kernels = best_kernels();
    t->settings.step++;
    t->settings.grad = t->grad;
    cz_segment segment = t->settings;
    segment.master = t->exact[CZ_ROLE_WEIGHT];
    segment.exp_avg = t->exact[CZ_ROLE_EXP_AVG];
    segment.exp_avg_sq = t->exact[CZ_ROLE_EXP_AVG_SQ];
    t->adamw.weight_dtype = CZ_FP32;
    assert_ok(kernels.adamw(kernels.context, &t->adamw, &segment, 1, &err));

    segment = t->settings;
    segment.blocks = t->packed.blocks;
    t->adamw.weight_dtype = t->packed.weight_dtype;
    if (t->packed.weight_dtype == CZ_FP32)
        segment.master = t->packed.weights;
    else
        segment.weight = t->packed.weights;
    assert_ok(kernels.adamw(kernels.context, &t->adamw, &segment, 1, &err));
}

static void fill(const tensor *t, float *array, float value)
{
    for (size_t i = 0; i < t->numel; i++)
        array[i] = value;
}

static double mean(const tensor *t, const float *array)
{
    double sum = 0;
    for (size_t i = 0; i < t->numel; i++)
        sum += array[i];
    return sum / (double)t->numel;
}

/* Each block has a magnitude of its own, anywhere in fp32's range, and now and then any bits. */
static void draw_wild(test_rng *rng, float *values, size_t numel)
{
    static const float edges[] = {0, -0.0F, FLT_TRUE_MIN, FLT_MAX, INFINITY, NAN, 65504, -65520};
    for (size_t first = 0; first < numel; first += CZ_BLOCK_NUMEL) {
        const int top = rng_chance(rng, 0.5) ? (int)rng_below(rng, 278) - 150 : 0;
        const double special_share = rng_chance(rng, 0.2) ? 0.1 : 0;
        for (size_t i = first; i < cz_min(first + CZ_BLOCK_NUMEL, numel); i++) {
            values[i] = ldexpf((float)rng_between(rng, -1, 1), top - (int)rng_below(rng, 28));
            if (rng_chance(rng, special_share))
                values[i] = edges[rng_below(rng, CZ_LENGTH(edges))];
            else if (rng_chance(rng, special_share))
                values[i] = cz_bits_float((uint32_t)rng_bits(rng));
        }
    }
}

static tensor wild_tensor(test_rng *rng)
{
    const tensor t = new_tensor(1 + rng_below(rng, 4000), dtypes[rng->seed % 3], 1e-3);
    for (cz_role role = 0; role < N_ROLES; role++)
        draw_wild(rng, t.exact[role], t.numel);
    pack(&t);
    return t;
}

static void check_same_state(const tensor *a, const tensor *b, uint64_t seed)
{
    const size_t weights_nbytes = a->numel * cz_dtype_nbytes(a->packed.weight_dtype);
    if (memcmp(a->packed.weights, b->packed.weights, weights_nbytes) != 0 ||
        memcmp((const void *)a->packed.blocks, (const void *)b->packed.blocks,
               count_blocks(a) * sizeof(cz_state_block)) != 0)
        test_fail("seed %" PRIu64 ": the bytes differ after %" PRIu64 " steps", seed,
                  a->settings.step);
}

static void check_round_trip(const tensor *t, const tensor *copy, uint64_t seed)
{
    const cz_dtype dtype = t->packed.weight_dtype;
    unpack(t);
    cz_convert(copy->packed.weights, dtype, t->unpacked[CZ_ROLE_WEIGHT], CZ_FP32, t->numel);
    assert_memory_equal(copy->packed.weights, t->packed.weights, t->numel * cz_dtype_nbytes(dtype));
    for (size_t i = 0; i < N_ROLES; i++) {
        const cz_role role = (cz_role)((i + seed) % N_ROLES);
        cz_pack_state(&copy->packed, role, t->unpacked[role]);
    }
    check_same_state(t, copy, seed);
}

static void test_packing_what_was_unpacked_gives_the_same_bytes(void **state)
{
    (void)state;
    for (uint64_t seed = 0; seed < N_SEEDS; seed++) {
        test_rng rng = {seed, 0};
        tensor t = wild_tensor(&rng);
        const tensor copy = new_tensor(t.numel, t.packed.weight_dtype, 0);
        t.adamw.l2_decay = rng_chance(&rng, 0.3);
        t.adamw.eps = rng_chance(&rng, 0.2) ? 0 : 1e-8;
        t.settings.weight_decay = 0.1;
        check_round_trip(&t, &copy, seed);
        for (size_t n_steps = 0; n_steps < 12; n_steps++) {
            fill(&t, t.grad, 0);
            if (rng_chance(&rng, 0.4))
                draw_wild(&rng, t.grad, t.numel);
            step(&t);
            check_round_trip(&t, &copy, seed);
        }
    }
}

static void test_zero_bytes_are_zeros(void **state)
{
    (void)state;
    tensor t = new_tensor(40, CZ_FP16, 1e-3);
    const tensor untouched = new_tensor(40, CZ_FP16, 0);
    unpack(&t);
    for (cz_role role = 0; role < N_ROLES; role++)
        assert_memory_equal(t.unpacked[role], t.exact[role], t.numel * sizeof(float));
    pack(&t);
    step(&t);
    check_same_state(&t, &untouched, 0);
}

static void test_every_weight_with_every_residual_rounds_to_itself(void **state)
{
    (void)state;
    for (size_t type = 0; type < 2; type++) {
        const cz_dtype dtype = dtypes[type];
        const tensor t = new_tensor(1 << 16, dtype, 0);
        const tensor copy = new_tensor(t.numel, dtype, 0);
        uint16_t *weights = t.packed.weights;
        float *values = t.exact[CZ_ROLE_WEIGHT];
        for (size_t i = 0; i < t.numel; i++)
            weights[i] = (uint16_t)i;
        cz_convert(values, CZ_FP32, weights, dtype, t.numel);
        pack(&t);
        unpack(&t);
        for (size_t i = 0; i < t.numel; i++) {
            const uint32_t bits = cz_float_bits(t.unpacked[CZ_ROLE_WEIGHT][i]);
            assert_true(isnan(values[i]) || bits == cz_float_bits(values[i]));
        }
        for (int residual = INT8_MIN; residual <= INT8_MAX; residual++) {
            for (size_t i = 0; i < t.numel; i++) {
                const bool exists = isfinite(values[i]) && (values[i] != 0 || residual > 0);
                t.packed.blocks[i / CZ_BLOCK_NUMEL].residual[i % CZ_BLOCK_NUMEL] =
                    (int8_t)(exists ? residual : 0);
            }
            check_round_trip(&t, &copy, 0);
        }
    }
}

/* The distance between the codes at `value`, which lies in a block whose largest is `top`. */
static double spacing(double value, double top, cz_role role, cz_dtype dtype)
{
    if (role != CZ_ROLE_WEIGHT)
        return fmax(fabs(value) / 16, top * (role == CZ_ROLE_EXP_AVG ? 0x1.1p-10 : 0x1.1p-18));
    if (dtype == CZ_FP32)
        return 0;
    return dtype == CZ_BF16 ? fabs(value) * 0x1p-15 : fmax(fabs(value) * 0x1p-18, 0x1p-32);
}

static void check_within_codes(const tensor *t, cz_role role, double n_codes, uint64_t seed)
{
    const float *exact = t->exact[role];
    for (size_t i = 0; i < t->numel; i++) {
        const size_t first = i - i % CZ_BLOCK_NUMEL;
        float top = 0;
        for (size_t k = first; k < cz_min(first + CZ_BLOCK_NUMEL, t->numel); k++)
            top = fmaxf(top, fabsf(exact[k]));
        const double bound = n_codes * spacing(exact[i], top, role, t->packed.weight_dtype);
        if (!(fabs((double)t->unpacked[role][i] - exact[i]) <= bound))
            test_fail("seed %" PRIu64 ": element %zu of role %d is %a, for %a", seed, i, role,
                      t->unpacked[role][i], exact[i]);
    }
}

static void test_packing_and_one_step_are_each_within_a_code(void **state)
{
    (void)state;
    for (uint64_t seed = 0; seed < N_SEEDS; seed++) {
        test_rng rng = {seed, 0};
        tensor t = new_tensor(1 + rng_below(&rng, 500), dtypes[seed % 3], 1e-3);
        t.adamw.l2_decay = rng_chance(&rng, 0.5);
        t.adamw.grad_factor = rng_between(&rng, 0.1, 1);
        t.settings.weight_decay = rng_between(&rng, 0, 0.3);
        for (size_t i = 0; i < t.numel; i++) {
            float *const arrays[] = {t.exact[0], t.exact[1], t.exact[2], t.grad};
            for (size_t k = 0; k < CZ_LENGTH(arrays); k++)
                arrays[k][i] = ldexpf((float)rng_between(&rng, -1, 1), -(int)rng_below(&rng, 20));
            t.exact[CZ_ROLE_EXP_AVG_SQ][i] = fabsf(t.exact[CZ_ROLE_EXP_AVG_SQ][i]);
        }
        pack(&t);
        unpack(&t);
        for (cz_role role = 0; role < N_ROLES; role++)
            check_within_codes(&t, role, role == CZ_ROLE_EXP_AVG ? 0.5 : 1, seed);

        /* The kernel takes a tie as it is, and not as it was unpacked. */
        pack_and_agree(&t);
        for (size_t i = 0; t.packed.weight_dtype != CZ_FP32 && i < t.numel; i++)
            t.exact[0][i] = cz_bits_float(cz_float_bits(t.exact[0][i]) & ~1U);
        step(&t);
        unpack(&t);
        for (cz_role role = 0; role < N_ROLES; role++)
            check_within_codes(&t, role, 1, seed);
    }
}

/* At 2.5, a step of 2e-6 is a thirtieth of a code in bf16, and a quarter in fp16. The others
 * pass through a power of two, zero, and the end of fp16's subnormals. */
static void test_a_small_rate_moves_every_master_without_bias(void **state)
{
    (void)state;
    static const float starts[] = {2.5F, -2.5F, 1.0001F, -0.9999F, 0.02F, 1e-4F, 0};
    for (size_t i = 0; i < 2 * CZ_LENGTH(starts); i++) {
        tensor t = new_tensor(4096, dtypes[i % 2], 2e-6);
        fill(&t, t.exact[CZ_ROLE_WEIGHT], starts[i / 2]);
        fill(&t, t.grad, 0.01F);
        pack_and_agree(&t);
        const double start = t.exact[CZ_ROLE_WEIGHT][0];
        while (t.settings.step < 500)
            step(&t);
        unpack(&t);
        const double move = -500 * 2e-6; /* Even an fp32 master is 5% short of it at 2.5. */
        assert_near(mean(&t, t.unpacked[CZ_ROLE_WEIGHT]) - start, move, 0.015 * fabs(move));
        for (size_t k = 0; k < t.numel; k++)
            assert_true(t.unpacked[CZ_ROLE_WEIGHT][k] < start);
    }
}

/* Each step changes exp_avg_sq by a thirtieth of a code or less. */
static void test_moments_follow_slow_changes_without_bias(void **state)
{
    (void)state;
    static const float grads[] = {0, 0.5F, 1.7F};
    for (size_t i = 0; i < CZ_LENGTH(grads); i++) {
        tensor t = new_tensor(8192, CZ_BF16, 0);
        t.adamw.beta1 = 0.999;
        fill(&t, t.exact[CZ_ROLE_EXP_AVG], 1);
        fill(&t, t.exact[CZ_ROLE_EXP_AVG_SQ], 1);
        fill(&t, t.grad, grads[i]);
        pack(&t);
        while (t.settings.step < 1500)
            step(&t);
        unpack(&t);
        for (cz_role role = CZ_ROLE_EXP_AVG; role < N_ROLES; role++)
            assert_near(mean(&t, t.unpacked[role]), t.exact[role][0], 0.015 * t.exact[role][0]);
    }
}

/* Beside a large gradient, the square of a small one is out of range before it is itself. With
 * fp32 state no step exceeds the rate here. The bound leaves room for rounding in the least codes.
 */
static void test_small_elements_take_no_large_steps(void **state)
{
    (void)state;
    tensor t = new_tensor(64 * CZ_BLOCK_NUMEL, CZ_FP32, 1);
    while (t.settings.step < 60) {
        const bool is_on = t.settings.step % 20 < 10;
        for (size_t i = 0; i < t.numel; i++)
            t.grad[i] = is_on ? exp2f(-(float)(i % CZ_BLOCK_NUMEL) / 2) : 0;
        fill(&t, t.packed.weights, 0);
        step(&t);
        unpack(&t);
        for (size_t i = 0; i < t.numel; i++)
            assert_near(t.unpacked[CZ_ROLE_WEIGHT][i], 0, 2);
    }
}

/* A huge one raises its block's scales, which holds the others back after the first step. */
static void test_a_bad_gradient_makes_no_other_master_nan(void **state)
{
    (void)state;
    static const float bad[] = {NAN, INFINITY, -INFINITY, FLT_MAX};
    for (size_t i = 0; i < 3 * CZ_LENGTH(bad); i++) {
        tensor t = new_tensor(CZ_BLOCK_NUMEL, dtypes[i % 3], 1e-3);
        const bool is_huge = isfinite(bad[i / 3]);
        for (size_t n_steps = 0; n_steps < 3; n_steps++) {
            fill(&t, t.grad, 1);
            t.grad[0] = n_steps == 0 ? bad[i / 3] : 1;
            step(&t);
        }
        unpack(&t);
        assert_true(is_huge ? isfinite(t.unpacked[CZ_ROLE_WEIGHT][0])
                            : isnan(t.unpacked[CZ_ROLE_WEIGHT][0]));
        for (size_t k = 1; k < t.numel; k++)
            assert_near(t.unpacked[CZ_ROLE_WEIGHT][k], is_huge ? -1e-3 : -3e-3, 2e-4);
    }
}

static void test_at_a_rate_of_zero_masters_keep_their_bits(void **state)
{
    (void)state;
    for (uint64_t seed = 0; seed < 9; seed++) {
        test_rng rng = {seed, 0};
        tensor t = wild_tensor(&rng);
        t.settings.learning_rate = 0;
        t.settings.weight_decay = 0.1;
        unpack(&t);
        draw_wild(&rng, t.grad, t.numel);
        step(&t);
        for (cz_role role = 0; role < N_ROLES; role++) {
            cz_unpack_state(&t.packed, role, t.grad);
            const int order = memcmp((void *)t.grad, t.unpacked[role], t.numel * sizeof(float));
            assert_int_equal(order == 0, role == CZ_ROLE_WEIGHT);
        }
    }
}

static void test_a_weight_zeroed_from_outside_stays_tiny(void **state)
{
    (void)state;
    for (size_t type = 0; type < 2; type++) {
        tensor t = new_tensor(1, dtypes[type], 1e-3);
        t.packed.blocks[0].residual[0] = -5;
        step(&t);
        unpack(&t);
        assert_near(t.unpacked[CZ_ROLE_WEIGHT][0], 0, 0x1p-24);
    }
}

static void test_noise_depends_on_the_seed_the_place_and_the_step(void **state)
{
    (void)state;
    static const cz_segment changes[] = {{0}, {.seed = 1}, {.first = CZ_BLOCK_NUMEL}, {.step = 1}};
    tensor all[CZ_LENGTH(changes)];
    for (size_t i = 0; i < CZ_LENGTH(changes); i++) {
        tensor *t = &all[i];
        *t = new_tensor(8 * CZ_BLOCK_NUMEL, CZ_BF16, 1e-3);
        t->adamw.bias_correction = false;
        t->settings.seed = changes[i].seed;
        t->settings.first = changes[i].first;
        t->settings.step = changes[i].step;
        fill(t, t->grad, 1);
        step(t);
        assert_true(i == 0 || memcmp((void *)t->packed.blocks, all[0].packed.blocks,
                                     count_blocks(t) * sizeof(cz_state_block)) != 0);
    }
}

#if defined(__x86_64__)
static void test_packing_keeps_subnormals_in_a_thread_that_flushes_them(void **state)
{
    (void)state;
    const tensor t = new_tensor(1, CZ_BF16, 0);
    t.exact[CZ_ROLE_EXP_AVG][0] = 0x1p-128F;
    const unsigned usual = _mm_getcsr();
    _mm_setcsr(usual | _MM_FLUSH_ZERO_ON);
    pack(&t);
    unpack(&t);
    const unsigned after = _mm_getcsr();
    _mm_setcsr(usual);
    assert_true(after & _MM_FLUSH_ZERO_ON);
    assert_near(t.unpacked[CZ_ROLE_EXP_AVG][0], 0x1p-128, 0);
}
#endif

/* Regression towards random targets. The noise has heavy tails, the columns' gradients span two
 * orders of magnitude, and every other row has a gradient in one step of ten. */
static void draw_gradient(const tensor *t, const float *targets, test_rng *rng)
{
    const size_t row_numel = 2 * CZ_BLOCK_NUMEL;
    for (size_t row = 0; row < t->numel / row_numel; row++) {
        const bool is_used = row % 2 == 0 || rng_chance(rng, 0.1);
        for (size_t i = row * row_numel; i < (row + 1) * row_numel; i++) {
            const double noise = rng_between(rng, -1, 1) / sqrt(rng_between(rng, 1e-3, 1));
            const double size = 1e-3 * pow(100, -(double)(i % 7) / 6);
            t->grad[i] = is_used ? (float)(size * (noise - 0.5 * targets[i])) : 0;
        }
    }
}

static void test_noisy_training_gets_as_far_as_with_fp32_state(void **state)
{
    (void)state;
    for (uint64_t seed = 0; seed < 4; seed++) {
        test_rng rng = {seed, 0};
        tensor t = new_tensor(16384, dtypes[seed % 2], seed / 2 ? 2e-6 : 1e-4);
        float *targets = scratch_alloc(t.numel, sizeof(float));
        float *starts = scratch_alloc(t.numel, sizeof(float));
        for (size_t i = 0; i < t.numel; i++) {
            targets[i] = (float)rng_between(&rng, -1, 1);
            t.exact[CZ_ROLE_WEIGHT][i] = (float)rng_between(&rng, -0.3, 0.3);
        }
        pack_and_agree(&t);
        cz_unpack_state(&t.packed, CZ_ROLE_WEIGHT, starts);
        while (t.settings.step < 100) {
            draw_gradient(&t, targets, &rng);
            step(&t);
        }
        unpack(&t);
        double gain = 0;
        double exact_gain = 0;
        for (size_t i = 0; i < t.numel; i++) {
            gain += (double)targets[i] * (t.unpacked[CZ_ROLE_WEIGHT][i] - starts[i]);
            exact_gain += (double)targets[i] * (t.exact[CZ_ROLE_WEIGHT][i] - starts[i]);
        }
        assert_near(gain / exact_gain, 1, 0.02);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_packing_what_was_unpacked_gives_the_same_bytes),
        cmocka_unit_test(test_zero_bytes_are_zeros),
        cmocka_unit_test(test_every_weight_with_every_residual_rounds_to_itself),
        cmocka_unit_test(test_packing_and_one_step_are_each_within_a_code),
        cmocka_unit_test(test_a_small_rate_moves_every_master_without_bias),
        cmocka_unit_test(test_moments_follow_slow_changes_without_bias),
        cmocka_unit_test(test_small_elements_take_no_large_steps),
        cmocka_unit_test(test_a_bad_gradient_makes_no_other_master_nan),
        cmocka_unit_test(test_at_a_rate_of_zero_masters_keep_their_bits),
        cmocka_unit_test(test_a_weight_zeroed_from_outside_stays_tiny),
        cmocka_unit_test(test_noise_depends_on_the_seed_the_place_and_the_step),
#if defined(__x86_64__)
        cmocka_unit_test(test_packing_keeps_subnormals_in_a_thread_that_flushes_them),
#endif
        cmocka_unit_test(test_noisy_training_gets_as_far_as_with_fp32_state),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
