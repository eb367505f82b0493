#include <fenv.h>
#include <math.h>
#include <sys/mman.h>

#include "core/half.h"
#include "optim/cpu/loops.h"
#include "tests/optim/best_kernels.h"

#define NUMEL 53
#define N_STEPS 40

static const cz_adamw usual = {
    .grad_factor = 1, .beta1 = 0.9, .beta2 = 0.999, .eps = 1e-8, .bias_correction = true};

static cz_segment new_segment(size_t numel, const void *grad)
{
    return (cz_segment){
        .numel = numel,
        .grad = grad,
        .master = scratch_alloc(numel, sizeof(float)),
        .exp_avg = scratch_alloc(numel, sizeof(float)),
        .exp_avg_sq = scratch_alloc(numel, sizeof(float)),
        .learning_rate = 1e-3,
        .step = 1,
    };
}

static void update(cz_optim_kernels kernels, const cz_adamw *adamw, const cz_segment *segment)
{
    assert_ok(kernels.adamw(kernels.context, adamw, segment, 1, &err));
}

typedef struct exact_element {
    double weight;
    double avg;
    double avg_sq;
} exact_element;

/* The textbook's update, in double precision. */
static void update_exactly(exact_element *x, double grad, const cz_adamw *a, const cz_segment *s)
{
    grad *= a->grad_factor;
    if (a->l2_decay)
        grad += s->weight_decay * x->weight;
    else
        x->weight -= s->learning_rate * s->weight_decay * x->weight;
    x->avg = a->beta1 * x->avg + (1 - a->beta1) * grad;
    x->avg_sq = a->beta2 * x->avg_sq + (1 - a->beta2) * grad * grad;
    double avg = x->avg;
    double avg_sq = x->avg_sq;
    if (a->bias_correction) {
        avg /= 1 - pow(a->beta1, (double)s->step);
        avg_sq /= 1 - pow(a->beta2, (double)s->step);
    }
    x->weight -= s->learning_rate * avg / (sqrt(avg_sq) + a->eps);
}

/* A step rounds each value a few times, by 2^-24 of it or of `scale`, the size of its terms. */
static void check_close(float actual, double exact, double scale, const char *what, uint64_t seed)
{
    if (!(fabs(actual - exact) <= N_STEPS * 0x1p-23 * fmax(fabs(exact), scale)))
        test_fail("seed %zu: %s is %.9g, not %.9g", (size_t)seed, what, actual, exact);
}

static void follow_exact_adamw(uint64_t seed)
{
    test_rng rng = {seed, 0};
    const cz_adamw adamw = {
        .grad_dtype = (cz_dtype)(seed % 3),
        .weight_dtype = (cz_dtype)(seed / 3 % 3),
        .bias_correction = seed / 9 % 2,
        .l2_decay = seed / 18 % 2,
        .grad_factor = 0.37,
        .beta1 = seed < 36 ? 0.9 : 0.5,
        .beta2 = seed < 36 ? 0.999 : 0.95,
        .eps = seed < 36 ? 1e-8 : 1e-2,
    };
    float grad[NUMEL];
    cz_segment segment = new_segment(NUMEL, scratch_alloc(NUMEL, sizeof(float)));
    segment.weight = adamw.weight_dtype == CZ_FP32 ? NULL : scratch_alloc(NUMEL, sizeof(uint16_t));
    segment.weight_decay = 0.1;
    exact_element exact[NUMEL] = {0};
    for (size_t i = 0; i < NUMEL; i++)
        exact[i].weight = segment.master[i] = (float)rng_between(&rng, -0.1, 0.1);

    for (; segment.step <= N_STEPS; segment.step++) {
        segment.learning_rate = rng_between(&rng, 0, 1e-2);
        for (size_t i = 0; i < NUMEL; i++)
            grad[i] = (float)rng_between(&rng, -1, 1);
        cz_convert((void *)segment.grad, adamw.grad_dtype, grad, CZ_FP32, NUMEL);
        cz_convert(grad, CZ_FP32, segment.grad, adamw.grad_dtype, NUMEL);
        update(cz_optim_cpu_kernels(CZ_ISA_SCALAR), &adamw, &segment);
        for (size_t i = 0; i < NUMEL; i++)
            update_exactly(&exact[i], grad[i], &adamw, &segment);
    }
    for (size_t i = 0; i < NUMEL; i++) {
        check_close(segment.master[i], exact[i].weight, 0.1, "a master", seed);
        check_close(segment.exp_avg[i], exact[i].avg, 0.1, "a first moment", seed);
        check_close(segment.exp_avg_sq[i], exact[i].avg_sq, 0, "a second moment", seed);
    }
    if (segment.weight) {
        uint16_t rounded[NUMEL];
        cz_convert(rounded, adamw.weight_dtype, segment.master, CZ_FP32, NUMEL);
        assert_memory_equal(segment.weight, rounded, sizeof rounded);
    }
}

static void follows_double_precision_for_all_types_and_modes(void **state)
{
    (void)state;
    for (uint64_t seed = 0; seed < 72; seed++)
        follow_exact_adamw(seed);
}

static void a_rate_of_zero_moves_only_the_moments(void **state)
{
    (void)state;
    const float masters[] = {-0.0F, 0, 1.5F, 0x1p-149F, INFINITY, cz_bits_float(0xff800001)};
    const float grads[] = {-1, 1, NAN, INFINITY, 0};
    float grad[NUMEL] = {0};
    float before[NUMEL];
    cz_segment segment = new_segment(NUMEL, grad);
    segment.learning_rate = 0;
    segment.weight_decay = 0.1;
    for (size_t i = 0; i < NUMEL; i++) {
        grad[i] = grads[i % CZ_LENGTH(grads)];
        before[i] = segment.master[i] = masters[i % CZ_LENGTH(masters)];
    }
    update(best_kernels(), &usual, &segment);
    assert_memory_equal(segment.master, before, sizeof before);
    assert_near(segment.exp_avg[0], -0.1, 1e-8);
    assert_near(segment.exp_avg_sq[0], 0.001, 1e-10);
}

static void empty_segments_need_no_arrays(void **state)
{
    (void)state;
    const cz_optim_kernels kernels = best_kernels();
    const cz_segment segments[] = {{0}, new_segment(1, &(float){2}), {0}};
    assert_ok(kernels.adamw(kernels.context, &usual, NULL, 0, &err));
    assert_ok(kernels.adamw(kernels.context, &usual, segments, CZ_LENGTH(segments), &err));
    assert_near(segments[1].master[0], -1e-3, 1e-9);
}

static void keeps_subnormals_and_ignores_the_callers_rounding(void **state)
{
    (void)state;
    cz_segment segment = new_segment(NUMEL, scratch_alloc(NUMEL, sizeof(float)));
    for (size_t i = 0; i < NUMEL; i++)
        segment.exp_avg[i] = cz_bits_float(101);
    fesetround(FE_TOWARDZERO);
    update(best_kernels(), &usual, &segment);
    const int rounding = fegetround();
    fesetround(FE_TONEAREST);
    assert_int_equal(rounding, FE_TOWARDZERO);
    for (size_t i = 0; i < NUMEL; i++)
        assert_int_equal(cz_float_bits(segment.exp_avg[i]), 91);
}

/* Whole arrays would not fit in memory, so this calls the loops on their ends alone. The test of
 * sum_squares covers how so long a segment is cut into chunks. */
static void loops_reach_past_four_billion_elements(void **state)
{
    (void)state;
    const size_t begin = (size_t)1 << 32;
    const size_t nbytes = (begin + 4 * CZ_LANES) * sizeof(float);
    float *floats = mmap(NULL, nbytes, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    assert_ptr_not_equal(floats, MAP_FAILED);
    const cz_update sign_descent = {
        .grad = floats,
        .master = floats + CZ_LANES,
        .exp_avg = floats + 2 * CZ_LANES,
        .exp_avg_sq = floats + 3 * CZ_LANES,
        .moves_weights = true,
        .grad_factor = 1,
        .one_minus_beta1 = 1,
        .one_minus_beta2 = 1,
        .step_size = 1,
    };
    const size_t last = begin + CZ_LANES - 1;
    floats[last] = 3;
    const cz_loops *loops = best_kernels().context;
    loops->adamw(&sign_descent, begin, last + 1);
    assert_near(sign_descent.master[last], -1, 0);
    assert_near(sign_descent.exp_avg_sq[last], 9, 0);
    munmap(floats, nbytes);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(follows_double_precision_for_all_types_and_modes),
        cmocka_unit_test(a_rate_of_zero_moves_only_the_moments),
        cmocka_unit_test(empty_segments_need_no_arrays),
        cmocka_unit_test(keeps_subnormals_and_ignores_the_callers_rounding),
        cmocka_unit_test(loops_reach_past_four_billion_elements),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
