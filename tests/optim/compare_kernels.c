/* Compares kernels with their scalar twins on one thread, bit for bit, in seeded random cases.
 * It does without cmocka, so that it can be cross-compiled.
 *
 * Usage: compare_kernels [ISA]
 * Without an argument it tests all that this CPU runs. A named one may be emulated. It prints a
 * digest of the results, which must be the same on every machine. */
#include <inttypes.h>
#include <math.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/dtype.h"
#include "core/half.h"
#include "core/numbers.h"
#include "optim/kernels.h"

#define N_SEEDS 180
#define MAX_SEGMENTS 3000
#define MAX_NUMEL 400000
#define MAX_SHIFT 16 /* Arrays start up to this many elements off their alignment. */
#define EXIT_SKIPPED 77

static const cz_dtype dtypes[] = {CZ_FP32, CZ_BF16, CZ_FP16};

enum {
    GRAD,
    MASTER,
    EXP_AVG,
    EXP_AVG_SQ,
    WEIGHT,
    N_ARRAYS
};
static const char *const array_names[N_ARRAYS] = {"grad", "master", "exp_avg", "exp_avg_sq",
                                                  "weight"};

/* The same data twice, each array at an alignment of its own. */
typedef struct twin_array {
    cz_dtype dtype;
    void *expected;
    void *actual;
    void *blocks[2];
} twin_array;

typedef struct trial {
    cz_optim_kernels scalar;
    cz_optim_kernels tested;
    uint64_t seed;
    uint64_t n_drawn;
    uint64_t digest; /* Of all results. */
    size_t numel;
    size_t n_segments;
    size_t bounds[MAX_SEGMENTS + 1];
    twin_array arrays[N_ARRAYS];
} trial;

static uint64_t draw(trial *t, uint64_t limit)
{
    return cz_mix(cz_mix(t->seed, 0), t->n_drawn++) % limit;
}

static void require(const trial *t, bool condition, const char *what)
{
    if (condition)
        return;
    fprintf(stderr, "%s, seed %" PRIu64 ": %s\n", t->tested.name, t->seed, what);
    exit(EXIT_FAILURE);
}

static void require_same(trial *t, const char *what, const void *actual, const void *expected,
                         cz_dtype dtype, size_t numel)
{
    const size_t nbytes = cz_dtype_nbytes(dtype);
    t->digest = cz_hash_bytes(t->digest, actual, numel * nbytes);
    if (memcmp(actual, expected, numel * nbytes) == 0)
        return;
    size_t i = 0;
    while (memcmp(cz_element(actual, dtype, i), cz_element(expected, dtype, i), nbytes) == 0)
        i++;
    char message[100];
    snprintf(message, sizeof message, "%s (%s) differs at element %zu of %zu", what,
             cz_dtype_name(dtype), i, numel);
    require(t, false, message);
}

static float ordinary_float(trial *t)
{
    const float fraction = (float)draw(t, 1 << 24) * 0x1p-23F - 1;
    return ldexpf(fraction, -(int)draw(t, 24));
}

static float special_float(trial *t)
{
    static const uint32_t magnitudes[] = {
        0,          1,          0x7fffff,   0x800000,   /* Zero, subnormals, the least normal. */
        0x7f7fffff, 0x7f800000, 0x7f800001, 0x7fffffff, /* The largest, infinity, NaNs. */
        0x3f808000, 0x3f818000, 0x8000,     0x7f7f8000, /* Ties in bf16. */
        0x3f801000, 0x3f803000, 0x33000000, 0x477ff000, /* Ties in fp16. */
    };
    const uint32_t bits = (uint32_t)draw(t, (uint64_t)1 << 32);
    if (draw(t, 2))
        return cz_bits_float(bits);
    return cz_bits_float((bits & 0x80000000) | magnitudes[draw(t, CZ_LENGTH(magnitudes))]);
}

/* The block ends where the array does, so that the sanitizer sees any overrun. */
static void *shifted_array(trial *t, cz_dtype dtype, void **block)
{
    const size_t shift = 1 + draw(t, MAX_SHIFT);
    *block = malloc((shift + t->numel) * cz_dtype_nbytes(dtype));
    require(t, *block != NULL, "out of memory");
    return cz_element(*block, dtype, shift);
}

static void make_array(trial *t, size_t index, cz_dtype dtype)
{
    twin_array *array = &t->arrays[index];
    array->dtype = dtype;
    array->expected = shifted_array(t, dtype, &array->blocks[0]);
    array->actual = shifted_array(t, dtype, &array->blocks[1]);
    const bool has_specials = draw(t, 2);
    for (size_t i = 0; i < t->numel; i++) {
        float value = index == EXP_AVG_SQ ? fabsf(ordinary_float(t)) : ordinary_float(t);
        if (has_specials && draw(t, 4) == 0)
            value = special_float(t);
        cz_convert(cz_element(array->expected, dtype, i), dtype, &value, CZ_FP32, 1);
    }
    cz_convert(array->actual, dtype, array->expected, dtype, t->numel);
}

/* Mostly a few short segments; now and then thousands of them, or some that threads share. */
static void draw_bounds(trial *t)
{
    const bool many = t->seed % 40 == 0;
    const bool large = t->seed % 40 == 20;
    t->n_segments = many ? MAX_SEGMENTS : large ? 4 : draw(t, 8);
    for (size_t i = 0; i < t->n_segments; i++) {
        const size_t limit = large ? MAX_NUMEL / 2 : many ? 100 : 300;
        const size_t numel = draw(t, 5) == 0 ? 0 : draw(t, limit);
        t->bounds[i + 1] = cz_min(t->bounds[i] + numel, MAX_NUMEL);
    }
    t->numel = t->bounds[t->n_segments];
}

static void *element(const trial *t, size_t index, bool actual, size_t i)
{
    const twin_array *array = &t->arrays[index];
    return cz_element(actual ? array->actual : array->expected, array->dtype, i);
}

static cz_segment place(const trial *t, cz_segment segment, bool actual, size_t begin, size_t end)
{
    segment.numel = end - begin;
    segment.grad = element(t, GRAD, actual, begin);
    segment.master = element(t, MASTER, actual, begin);
    segment.exp_avg = element(t, EXP_AVG, actual, begin);
    segment.exp_avg_sq = element(t, EXP_AVG_SQ, actual, begin);
    if (t->arrays[WEIGHT].dtype != CZ_FP32)
        segment.weight = element(t, WEIGHT, actual, begin);
    return segment;
}

static void use_some_threads(trial *t)
{
    omp_set_num_threads(1 + (int)draw(t, 5));
}

static void compare_sum_squares(trial *t)
{
    static cz_segment segments[MAX_SEGMENTS];
    static double expected[MAX_SEGMENTS];
    static double actual[MAX_SEGMENTS];
    const cz_dtype dtype = t->arrays[GRAD].dtype;
    cz_status status;

    omp_set_num_threads(1);
    for (size_t i = 0; i < t->n_segments; i++) {
        const cz_segment alone = place(t, (cz_segment){0}, false, t->bounds[i], t->bounds[i + 1]);
        status = t->scalar.sum_squares(t->scalar.context, dtype, &alone, 1, &expected[i], NULL);
        require(t, status == CZ_OK, "sum_squares failed");
        segments[i] = place(t, (cz_segment){0}, true, t->bounds[i], t->bounds[i + 1]);
    }
    use_some_threads(t);
    status = t->tested.sum_squares(t->tested.context, dtype, segments, t->n_segments, actual, NULL);
    require(t, status == CZ_OK, "sum_squares failed");
    require_same(t, "the sums of squares", actual, expected, CZ_FP64, t->n_segments);
}

static cz_adamw draw_adamw(trial *t)
{
    cz_adamw adamw = {.grad_dtype = t->arrays[GRAD].dtype, .weight_dtype = t->arrays[WEIGHT].dtype};
    adamw.grad_factor = draw(t, 2) ? 1 : 1.0 / (double)(1 + draw(t, 70000));
    adamw.beta1 = draw(t, 8) ? 0.9 : 0;
    adamw.beta2 = draw(t, 2) ? 0.999 : 0.95;
    adamw.eps = draw(t, 8) ? 1e-8 : 0;
    adamw.bias_correction = draw(t, 4) > 0;
    adamw.l2_decay = draw(t, 3) == 0;
    return adamw;
}

/* Turns a segment that starts at element `first` of its tensor into one with 8-bit state. */
static void use_blocks(cz_segment *segment, cz_state_block *tensors_blocks, size_t first)
{
    segment->blocks = tensors_blocks + first / CZ_BLOCK_NUMEL;
    segment->first += first;
    segment->exp_avg = segment->exp_avg_sq = NULL;
    if (segment->weight)
        segment->master = NULL;
}

static void pack(const trial *t, const cz_segment *segment, cz_state_block *blocks)
{
    const cz_packed_state state = {blocks, segment->weight, t->arrays[WEIGHT].dtype,
                                   segment->numel};
    memset(blocks, 0, cz_divide_up(segment->numel, CZ_BLOCK_NUMEL) * sizeof *blocks);
    if (segment->weight)
        cz_pack_state(&state, CZ_ROLE_WEIGHT, segment->master);
    cz_pack_state(&state, CZ_ROLE_EXP_AVG, segment->exp_avg);
    cz_pack_state(&state, CZ_ROLE_EXP_AVG_SQ, segment->exp_avg_sq);
}

/* The tested kernel gets each segment in two parts: an element's place must not matter. */
static void compare_adamw(trial *t, bool is_8bit)
{
    static cz_segment parts[2 * MAX_SEGMENTS];
    static cz_state_block blocks[2][MAX_NUMEL / CZ_BLOCK_NUMEL + MAX_SEGMENTS];
    size_t n_blocks = 0;
    const cz_adamw adamw = draw_adamw(t);
    cz_status status;

    omp_set_num_threads(1);
    for (size_t i = 0; i < t->n_segments; i++) {
        cz_segment settings = {.step = 1 + draw(t, 100)};
        settings.learning_rate = 1e-3 * (double)draw(t, 5);
        settings.weight_decay = 0.1 * (double)draw(t, 3);
        settings.seed = draw(t, UINT64_MAX);
        settings.first = CZ_BLOCK_NUMEL * draw(t, (uint64_t)1 << 26);
        const size_t begin = t->bounds[i];
        const size_t end = t->bounds[i + 1];
        size_t cut = draw(t, end - begin + 1);
        cut -= is_8bit ? cut % CZ_BLOCK_NUMEL : 0;
        cz_segment whole = place(t, settings, false, begin, end);
        parts[2 * i] = place(t, settings, true, begin, begin + cut);
        parts[2 * i + 1] = place(t, settings, true, begin + cut, end);
        if (is_8bit) {
            const cz_segment whole_twin = place(t, settings, true, begin, end);
            pack(t, &whole, blocks[0] + n_blocks);
            pack(t, &whole_twin, blocks[1] + n_blocks);
            use_blocks(&whole, blocks[0] + n_blocks, 0);
            use_blocks(&parts[2 * i], blocks[1] + n_blocks, 0);
            use_blocks(&parts[2 * i + 1], blocks[1] + n_blocks, cut);
            n_blocks += cz_divide_up(end - begin, CZ_BLOCK_NUMEL);
        }
        status = t->scalar.adamw(t->scalar.context, &adamw, &whole, 1, NULL);
        require(t, status == CZ_OK, "adamw failed");
    }
    use_some_threads(t);
    status = t->tested.adamw(t->tested.context, &adamw, parts, 2 * t->n_segments, NULL);
    require(t, status == CZ_OK, "adamw failed");
    for (size_t i = 0; i < N_ARRAYS; i++) {
        const twin_array *array = &t->arrays[i];
        require_same(t, array_names[i], array->actual, array->expected, array->dtype, t->numel);
    }
    require_same(t, "blocks", blocks[1], blocks[0], CZ_UINT8, n_blocks * sizeof(cz_state_block));
}

static void unify_nans(void *array, cz_dtype dtype, size_t numel)
{
    for (size_t i = 0; i < numel; i++) {
        float value;
        cz_convert(&value, CZ_FP32, cz_element(array, dtype, i), dtype, 1);
        if (isnan(value))
            cz_convert(cz_element(array, dtype, i), dtype, &(float){NAN}, CZ_FP32, 1);
    }
}

/* Here the twins are core's own functions. */
static void compare_accumulate(trial *t, bool add)
{
    const twin_array *dst = &t->arrays[WEIGHT];
    const twin_array *src = &t->arrays[GRAD];
    if (add) {
        cz_add(dst->expected, dst->dtype, src->expected, src->dtype, t->numel);
        unify_nans(dst->expected, dst->dtype, t->numel);
    } else {
        cz_convert(dst->expected, dst->dtype, src->expected, src->dtype, t->numel);
    }
    use_some_threads(t);
    const cz_status status = t->tested.accumulate(t->tested.context, dst->actual, dst->dtype,
                                                  src->actual, src->dtype, t->numel, add, NULL);
    require(t, status == CZ_OK, "accumulate failed");
    require_same(t, add ? "the sum" : "the copy", dst->actual, dst->expected, dst->dtype, t->numel);
}

static void free_arrays(trial *t)
{
    for (size_t i = 0; i < N_ARRAYS; i++) {
        free(t->arrays[i].blocks[0]);
        free(t->arrays[i].blocks[1]);
        t->arrays[i] = (twin_array){0};
    }
}

static void compare_random_case(trial *t)
{
    draw_bounds(t);
    make_array(t, GRAD, dtypes[t->seed % 3]);
    make_array(t, WEIGHT, dtypes[t->seed / 3 % 3]);
    for (size_t i = MASTER; i <= EXP_AVG_SQ; i++)
        make_array(t, i, CZ_FP32);
    compare_sum_squares(t);
    compare_adamw(t, true);
    compare_adamw(t, false);
    compare_accumulate(t, true);
    compare_accumulate(t, false);
    free_arrays(t);
}

/* Converts every 16-bit value, or the floats on and beside every 2^12th, where all ties lie. */
static void compare_conversion(trial *t, cz_dtype to, cz_dtype from)
{
    t->numel = from == CZ_FP32 ? 3 << 20 : 1 << 16;
    twin_array *src = &t->arrays[GRAD];
    twin_array *dst = &t->arrays[WEIGHT];
    src->dtype = from;
    dst->dtype = to;
    src->expected = src->actual = shifted_array(t, from, &src->blocks[0]);
    dst->expected = shifted_array(t, to, &dst->blocks[0]);
    dst->actual = shifted_array(t, to, &dst->blocks[1]);
    for (uint32_t i = 0; i < t->numel; i++) {
        if (from == CZ_FP32)
            ((float *)src->actual)[i] = cz_bits_float((i / 3 << 12) + i % 3 - 1);
        else
            ((uint16_t *)src->actual)[i] = (uint16_t)i;
    }
    compare_accumulate(t, false);
    free_arrays(t);
}

static void compare(cz_isa isa)
{
    trial t = {.scalar = cz_optim_cpu_kernels(CZ_ISA_SCALAR), .tested = cz_optim_cpu_kernels(isa)};
    for (; t.seed < N_SEEDS; t.seed++) {
        t.n_drawn = 0;
        compare_random_case(&t);
    }
    for (size_t half = 1; half < CZ_LENGTH(dtypes); half++) {
        for (size_t other = 0; other < CZ_LENGTH(dtypes); other++)
            compare_conversion(&t, dtypes[other], dtypes[half]);
        compare_conversion(&t, dtypes[half], CZ_FP32);
    }
    fprintf(stderr, "%s matches\n", t.tested.name);
    printf("%016" PRIx64 "\n", t.digest);
}

int main(int argc, char **argv)
{
    size_t n_compared = 0;
    for (cz_isa isa = 0; isa < CZ_ISA_COUNT; isa++) {
        if (argc > 1 ? strcmp(argv[1], cz_isa_name(isa)) != 0 : !cz_isa_is_supported(isa))
            continue;
        if (isa == CZ_ISA_AVX512 && !cz_isa_is_supported(CZ_ISA_AVX2))
            return EXIT_SKIPPED; /* Its emulation needs that much. */
        compare(isa);
        n_compared++;
    }
    return n_compared > 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
