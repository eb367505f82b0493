/* Tiled matmuls of every shape, layout and pair of types, against plain sums. */
#include <inttypes.h>
#include <math.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "core/half.h"
#include "tests/train/ops/twins.h"
#include "train/ops/cpu.h"
#include "train/ops/cpu/gemm.h"

#define N_SAMPLES 300

static const cz_dtype only_bf16[] = {CZ_BF16, CZ_BF16};

typedef struct side {
    cz_operand operand;
    double *values;
} side;

static side make_side(test_rng *rng, size_t n_rows, size_t n_columns, cz_dtype dtype,
                      bool transposed)
{
    const size_t n_lines = transposed ? n_columns : n_rows;
    const size_t length = transposed ? n_rows : n_columns;
    const size_t stride = length + (rng_chance(rng, 0.5) ? 0 : 3);
    const size_t numel = (n_lines - 1) * stride + length;
    double *values = scratch_alloc(numel, sizeof *values);
    for (size_t i = 0; i < numel; i++)
        values[i] = i % stride < length ? rng_between(rng, -1, 1) : NAN;
    return (side){{round_values(values, numel, dtype), dtype, stride, transposed}, values};
}

static side random_side(test_rng *rng, size_t n_rows, size_t n_columns, cz_dtype dtype)
{
    return make_side(rng, n_rows, n_columns, dtype, rng_chance(rng, 0.5));
}

static const cz_dtype *random_types(test_rng *rng)
{
    static const cz_dtype types[][2] = {
        {CZ_FP32, CZ_FP32}, {CZ_BF16, CZ_BF16}, {CZ_FP32, CZ_BF16}, {CZ_FP32, CZ_FP16}};
    return types[rng_below(rng, CZ_LENGTH(types))];
}

static double element(const side *matrix, size_t row, size_t column)
{
    const size_t stride = matrix->operand.stride;
    return matrix
        ->values[matrix->operand.transposed ? column * stride + row : row * stride + column];
}

static void check_gemm(cz_cpu *cpu, test_rng *rng, const cz_dtype pair[2], size_t m, size_t n,
                       size_t k)
{
    const side a = random_side(rng, m, k, pair[0]);
    const side b = random_side(rng, k, n, pair[1]);
    const cz_cpu_gemm_args gemm = {m, n, k, a.operand, b.operand};
    float *once = scratch_alloc(m * n, sizeof *once);
    float *again = scratch_alloc(m * n, sizeof *again);
    memset(once, 0xff, m * n * sizeof *once);
    assert_ok(cz_cpu_gemm_into(cpu, &gemm, once, CZ_FP32, n, false, &err));
    assert_ok(cz_cpu_gemm_into(cpu, &gemm, again, CZ_FP32, n, true, &err));

    for (size_t i = 0; i < m * n; i++) {
        if (once[i] != again[i])
            test_fail("seed %" PRIu64 ": sum %zu is %a, then %a", rng->seed, i, once[i], again[i]);
    }
    for (size_t sample = 0; sample < N_SAMPLES; sample++) {
        const size_t at = sample == 0 ? m * n - 1 : rng_below(rng, m * n);
        double expected = 0;
        for (size_t i = 0; i < k; i++)
            expected += element(&a, at / n, i) * element(&b, i, at % n);
        if (!(fabs(once[at] - expected) <= 3e-6 * sqrt((double)k)))
            test_fail("seed %" PRIu64 ": sum %zu of %zu x %zu x %zu is %.9g, not %.9g", rng->seed,
                      at, m, n, k, once[at], expected);
    }
}

/* What a term's dropout multiplies an element of one of its matrices by. */
static double mask_factor(const cz_term *term, cz_dropped matrix, size_t row, size_t column)
{
    if (term->dropped != matrix)
        return 1;
    const cz_mask mask = cz_dropout_mask(term->dropout, term->seeds[row], 0);
    return cz_mask_keeps(mask, (uint32_t)column) ? mask.factor : 0;
}

/* A term with dropout, and as a second term the same one without. */
static void check_sum(cz_cpu *cpu, test_rng *rng, const size_t shape[3], cz_dropped dropped,
                      size_t n_terms)
{
    const size_t m = shape[0];
    const size_t n = shape[1];
    const size_t k = shape[2];
    const cz_dtype *pair = rng_chance(rng, 0.5) ? only_bf16 : random_types(rng);
    const side a = make_side(rng, m, k, pair[0], dropped != CZ_DROPPED_A && rng_chance(rng, 0.5));
    const side b = make_side(rng, k, n, pair[1], dropped != CZ_DROPPED_B && rng_chance(rng, 0.5));
    const size_t n_tokens = dropped == CZ_DROPPED_B ? k : m;
    uint64_t *seeds = scratch_alloc(n_tokens, sizeof *seeds);
    for (size_t t = 0; t < n_tokens; t++)
        seeds[t] = rng_bits(rng);
    const cz_cpu_gemm_args gemm = {m, n, k, a.operand, b.operand};
    const cz_term terms[] = {{gemm, {0.25, 3}, dropped, seeds}, {.gemm = gemm}};
    float *sums = scratch_alloc(m * n, sizeof *sums);
    assert_ok(cz_cpu_sum_into(cpu, terms, n_terms, sums, CZ_FP32, n, false, &err));

    for (size_t sample = 0; sample < N_SAMPLES; sample++) {
        const size_t row = rng_below(rng, m);
        const size_t column = rng_below(rng, n);
        double expected = 0;
        for (size_t i = 0; i < k; i++) {
            const double factor = mask_factor(terms, CZ_DROPPED_A, row, i) *
                                  mask_factor(terms, CZ_DROPPED_B, i, column) *
                                  mask_factor(terms, CZ_DROPPED_RESULT, row, column);
            expected +=
                (factor + (n_terms == 2 ? 1 : 0)) * element(&a, row, i) * element(&b, i, column);
        }
        assert_near(sums[row * n + column], expected, 6e-6 * sqrt((double)k));
    }
}

static cz_ops make_ops(size_t n_threads)
{
    cz_cpu_setup setup = {.n_threads = n_threads};
    cz_ops ops;
    assert_ok(cz_isa_select(&setup.isa, &err));
    assert_ok(cz_cpu_ops_create_with(&setup, &ops, &err));
    assert_ok(ops.reserve(ops.context, &(cz_op_sizes){0}, &err));
    return ops;
}

/* There are more shapes here than the cache of primitives holds. */
static void small_gemms_are_right(void **state)
{
    (void)state;
    static const size_t sizes[] = {1, 2, 3, 16, 17, 70};
    const size_t count = CZ_LENGTH(sizes);
    cz_ops ops = make_ops(1);
    for (size_t seed = 0; seed < 3 * count * count * count; seed++) {
        test_rng rng = {seed, 0};
        check_gemm(ops.context, &rng, random_types(&rng), sizes[seed % count],
                   sizes[seed / count % count], sizes[seed / count / count % count]);
    }
    cz_ops_destroy(&ops);
}

/* These reach every shape of patch in matmul_avx512.c, and every edge of a band. */
static void bf16_gemms_of_ragged_sizes_are_right(void **state)
{
    (void)state;
    cz_ops ops = make_ops(1);
    for (size_t seed = 0; seed < 300; seed++) {
        test_rng rng = {seed, 0};
        const size_t m = 1 + rng_below(&rng, seed % 2 == 0 ? 20 : 140);
        const size_t n = 1 + rng_below(&rng, 210);
        const size_t k = 1 + rng_below(&rng, 200);
        check_gemm(ops.context, &rng, only_bf16, m, n, k);
    }
    cz_ops_destroy(&ops);
}

/* A 16-bit result is the fp32 one, rounded once, and what lies between its rows is untouched. */
static void check_rounding(cz_cpu *cpu, test_rng *rng, const size_t shape[3], cz_dtype dtype)
{
    const size_t m = shape[0];
    const size_t n = shape[1];
    const size_t k = shape[2];
    const cz_term term = {.gemm = {m, n, k, random_side(rng, m, k, CZ_BF16).operand,
                                   random_side(rng, k, n, CZ_BF16).operand}};
    const cz_term terms[] = {term, term};
    const size_t n_terms = 1 + rng_below(rng, 2);
    const bool add = rng_chance(rng, 0.5);
    const size_t stride = n + 5;
    double *before = scratch_alloc(m * stride, sizeof *before);
    for (size_t i = 0; i < m * stride; i++)
        before[i] = rng_between(rng, -1, 1);
    uint16_t *out = round_values(before, m * stride, dtype);
    float *sums = scratch_alloc(m * n, sizeof *sums);
    assert_ok(cz_cpu_sum_into(cpu, terms, n_terms, sums, CZ_FP32, n, false, &err));
    assert_ok(cz_cpu_sum_into(cpu, terms, n_terms, out, dtype, stride, add, &err));

    for (size_t i = 0; i < m * stride; i++) {
        float value = (float)before[i];
        if (i % stride < n)
            value = sums[i / stride * n + i % stride] + (add ? value : 0);
        uint16_t expected;
        cz_convert(&expected, dtype, &value, CZ_FP32, 1);
        assert_int_equal(out[i], expected);
    }
}

static void results_are_rounded_once(void **state)
{
    (void)state;
    static const size_t shapes[][3] = {{25, 16, 40}, {13, 30, 3073}, {67, 150, 6200}, {1, 64, 8}};
    for (size_t seed = 0; seed < 12 * CZ_LENGTH(shapes); seed++) {
        test_rng rng = {seed, 0};
        cz_ops ops = make_ops(1 + rng_below(&rng, 3));
        check_rounding(ops.context, &rng, shapes[seed % CZ_LENGTH(shapes)],
                       seed % 3 == 0 ? CZ_FP16 : CZ_BF16);
        cz_ops_destroy(&ops);
    }
}

/* The sanitizers do not see masked loads and stores, so each matrix ends where a page does that
 * cannot be touched. The infinity in its last place shows that no padding is multiplied. */
static void a_bf16_gemm_stays_within_its_matrices(void **state)
{
    (void)state;
    const size_t nbytes = 16 * (size_t)sysconf(_SC_PAGESIZE);
    const size_t numel = nbytes / sizeof(uint16_t);
    uint16_t *pages = mmap(NULL, 6 * nbytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert_true(pages != MAP_FAILED);
    uint16_t *ends[3];
    for (size_t i = 0; i < CZ_LENGTH(ends); i++) {
        uint16_t *start = pages + 2 * i * numel;
        assert_int_equal(mprotect(start, nbytes, PROT_READ | PROT_WRITE), 0);
        for (ends[i] = start; ends[i] < start + numel; ends[i]++)
            *ends[i] = cz_float_to_bf16(1);
    }
    ends[1][-1] = cz_float_to_bf16(INFINITY);

    cz_ops ops = make_ops(1);
    for (size_t seed = 0; seed < 200; seed++) {
        test_rng rng = {seed, 0};
        const size_t m = 1 + rng_below(&rng, 70);
        const size_t n = 1 + rng_below(&rng, 150);
        const size_t k = 1 + rng_below(&rng, 40);
        const cz_operand a = {ends[0] - m * k, CZ_BF16, seed % 2 ? m : k, seed % 2};
        const cz_operand b = {ends[1] - k * n, CZ_BF16, seed / 2 % 2 ? k : n, seed / 2 % 2};
        uint16_t *out = ends[2] - m * n;
        memset(out, 0, m * n * sizeof *out);
        assert_ok(cz_cpu_gemm_into(ops.context, &(cz_cpu_gemm_args){m, n, k, a, b}, out, CZ_BF16, n,
                                   true, &err));
        for (size_t i = 0; i < m * n; i++)
            assert_int_equal(out[i], cz_float_to_bf16(i % n == n - 1 ? INFINITY : (float)k));
    }
    cz_ops_destroy(&ops);
    munmap(pages, 6 * nbytes);
}

static void gemms_of_several_tiles_and_panels_are_right(void **state)
{
    (void)state;
    static const size_t shapes[][3] = {{1100, 40, 33},  {30, 2100, 33},  {50, 70, 3500},
                                       {513, 1, 1025},  {1, 513, 1025},  {530, 600, 1030},
                                       {256, 512, 400}, {512, 130, 3072}};
    for (size_t seed = 0; seed < 4 * CZ_LENGTH(shapes); seed++) {
        test_rng rng = {seed, 0};
        const size_t *shape = shapes[seed % CZ_LENGTH(shapes)];
        cz_ops ops = make_ops(1 + rng_below(&rng, 7));
        const cz_dtype *types = seed < CZ_LENGTH(shapes) ? only_bf16 : random_types(&rng);
        check_gemm(ops.context, &rng, types, shape[0], shape[1], shape[2]);
        cz_ops_destroy(&ops);
    }
}

static void dropout_follows_tiles_and_panels(void **state)
{
    (void)state;
    static const size_t shapes[][3] = {{1100, 8, 400}, {8, 1100, 400}, {256, 256, 512}, {1, 3, 2}};
    for (size_t seed = 0; seed < 12 * CZ_LENGTH(shapes); seed++) {
        test_rng rng = {seed, 0};
        cz_ops ops = make_ops(1 + rng_below(&rng, 4));
        check_sum(ops.context, &rng, shapes[seed % CZ_LENGTH(shapes)], (cz_dropped)(seed % 3),
                  1 + seed / 12 % 2);
        cz_ops_destroy(&ops);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(small_gemms_are_right),
        cmocka_unit_test(bf16_gemms_of_ragged_sizes_are_right),
        cmocka_unit_test(results_are_rounded_once),
        cmocka_unit_test(a_bf16_gemm_stays_within_its_matrices),
        cmocka_unit_test(gemms_of_several_tiles_and_panels_are_right),
        cmocka_unit_test(dropout_follows_tiles_and_panels),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
