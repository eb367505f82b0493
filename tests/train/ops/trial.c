#include "tests/train/ops/trial.h"

#include <inttypes.h>
#include <math.h>

/* On the CPU, these pass a tile of queries, a work item's columns and entries, and with four rows a
 * chunk of targets. */
#define MAX_ROWS 6
#define MAX_ROW_LENGTH 200
#define MAX_WIDTH 220
#define MAX_VOCAB_SIZE 300
#define MAX_ADAPTER_RANK 20

size_t random_size(test_rng *rng, size_t limit)
{
    const size_t bound = rng_chance(rng, 0.3) ? cz_min(limit, 3) : limit;
    return 1 + rng_below(rng, bound);
}

cz_dropout random_dropout(trial *test)
{
    const double rate = rng_chance(&test->rng, 0.5) ? 0.25 : 0;
    return (cz_dropout){rate, rng_below(&test->rng, 100)};
}

trial_shape random_shape(uint64_t seed)
{
    test_rng rng = {cz_mix(seed, 0), 0};
    trial_shape shape = {0};
    for (size_t row = random_size(&rng, MAX_ROWS); row-- > 0;)
        shape.row_lengths[row] = random_size(&rng, MAX_ROW_LENGTH);
    shape.width = random_size(&rng, MAX_WIDTH);
    shape.n_heads = random_size(&rng, 3);
    if (seed % 3 == 1)
        shape.n_heads = shape.n_heads == 3 ? 6 : 4; /* For several groups of several heads. */
    shape.head_width = random_size(&rng, 20);
    shape.vocab_size = random_size(&rng, MAX_VOCAB_SIZE);
    return shape;
}

static size_t count_kv_heads(size_t n_heads, uint64_t seed)
{
    if (seed % 3 == 0)
        return n_heads;
    size_t count = seed % 3 == 1 ? cz_max(n_heads / 2, 1) : 1;
    while (n_heads % count != 0)
        count--;
    return count;
}

/* The copy starts `shift_nbytes` into its memory, and ends where that does. */
static void *upload(trial *test, const void *data, size_t nbytes, size_t shift_nbytes)
{
    const cz_device *device = test->ops->device;
    assert_true(test->n_buffers < MAX_TRIAL_BUFFERS);
    cz_buffer *buffer = &test->buffers[test->n_buffers++];
    assert_ok(cz_buffer_alloc(device, shift_nbytes + nbytes, buffer, &err));
    void *copy = (char *)buffer->data + shift_nbytes;
    assert_ok(cz_copy_now(device, copy, data, nbytes, CZ_HOST_TO_DEVICE, &err));
    return copy;
}

static const int32_t *upload_indices(trial *test, const int32_t *indices, size_t count)
{
    return upload(test, indices, count * sizeof *indices, 0);
}

static cz_tokens upload_tokens(trial *test, cz_tokens tokens)
{
    tokens.row_starts = upload_indices(test, tokens.row_starts, tokens.n_rows + 1);
    tokens.ids = upload_indices(test, tokens.ids, tokens.n_tokens);
    tokens.positions = upload_indices(test, tokens.positions, tokens.n_tokens);
    tokens.types = upload_indices(test, tokens.types, tokens.n_tokens);
    tokens.seeds = upload(test, tokens.seeds, tokens.n_tokens * sizeof *tokens.seeds, 0);
    tokens.predictors = upload_indices(test, tokens.predictors, tokens.n_targets);
    tokens.targets = upload_indices(test, tokens.targets, tokens.n_targets);
    return tokens;
}

static cz_tokens draw_tokens(trial *test, const size_t *row_lengths, size_t n_rows)
{
    const size_t n_tokens = test->sizes.n_tokens;
    int32_t *row_starts = scratch_alloc(n_rows + 1, sizeof *row_starts);
    int32_t *ids = scratch_alloc(n_tokens, sizeof *ids);
    int32_t *positions = scratch_alloc(n_tokens, sizeof *positions);
    int32_t *types = scratch_alloc(n_tokens, sizeof *types);
    uint64_t *seeds = scratch_alloc(n_tokens, sizeof *seeds);
    int32_t *predictors = scratch_alloc(n_tokens, sizeof *predictors);
    int32_t *targets = scratch_alloc(n_tokens, sizeof *targets);
    size_t t = 0;
    size_t n_targets = 0;

    for (size_t row = 0; row < n_rows; row++) {
        /* As in RoBERTa, the positions of odd seeds need not count from 0. */
        const size_t offset = rng_below(&test->rng, test->sizes.n_positions - row_lengths[row] + 1);
        for (size_t position = 0; position < row_lengths[row]; position++, t++) {
            ids[t] = (int32_t)rng_below(&test->rng, test->sizes.vocab_size);
            positions[t] = (int32_t)(test->rng.seed % 2 * offset + position);
            types[t] = (int32_t)rng_below(&test->rng, N_TRIAL_TYPES);
            seeds[t] = rng_bits(&test->rng);
            if (t == 0 || rng_chance(&test->rng, 0.8)) {
                predictors[n_targets] = (int32_t)t;
                targets[n_targets++] = (int32_t)rng_below(&test->rng, test->sizes.vocab_size);
            }
        }
        row_starts[row + 1] = (int32_t)t;
    }
    return (cz_tokens){n_rows, n_tokens, n_targets,  row_starts, ids,       positions,
                       types,  seeds,    predictors, targets,    row_starts};
}

trial start_trial(const cz_ops *ops, const trial_shape *shape, uint64_t seed)
{
    trial test = {.rng = {seed, 0}, .ops = ops};
    test.sizes = (cz_op_sizes){
        .width = shape->width,
        .n_heads = shape->n_heads,
        .n_kv_heads = count_kv_heads(shape->n_heads, seed),
        .head_width = shape->head_width,
        .vocab_size = shape->vocab_size,
        .max_chunk = shape->max_chunk,
        .adapter_in_width = MAX_TRIAL_IN_WIDTH,
        .rounds_head = ops->weight_dtype != CZ_FP32,
    };
    size_t n_rows = 0;
    for (; n_rows < MAX_TRIAL_ROWS && shape->row_lengths[n_rows] > 0; n_rows++) {
        test.sizes.n_tokens += shape->row_lengths[n_rows];
        test.sizes.row_length = cz_max(test.sizes.row_length, shape->row_lengths[n_rows]);
    }
    test.sizes.n_targets = test.sizes.n_tokens;
    test.sizes.n_positions = test.sizes.row_length + rng_below(&test.rng, 3);
    test.sizes.adapter_rank = random_size(&test.rng, MAX_ADAPTER_RANK);
    test.host_tokens = draw_tokens(&test, shape->row_lengths, n_rows);
    test.tokens = upload_tokens(&test, test.host_tokens);
    assert_ok(ops->reserve(ops->context, &test.sizes, &err));
    return test;
}

void end_trial(trial *test)
{
    while (test->n_buffers > 0)
        cz_buffer_free(&test->buffers[--test->n_buffers]);
}

static tensor shifted_tensor(trial *test, double *values, size_t numel, cz_dtype dtype,
                             size_t shift)
{
    const size_t nbytes = cz_dtype_nbytes(dtype);
    void *data = upload(test, round_values(values, numel, dtype), numel * nbytes, shift * nbytes);
    return (tensor){numel, dtype, data, values};
}

static double *constant_values(size_t numel, double value)
{
    double *values = scratch_alloc(numel, sizeof *values);
    for (size_t i = 0; i < numel; i++)
        values[i] = value;
    return values;
}

static double *random_values(trial *test, size_t numel, double magnitude)
{
    double *values = scratch_alloc(numel, sizeof *values);
    for (size_t i = 0; i < numel; i++)
        values[i] = rng_between(&test->rng, -magnitude, magnitude);
    return values;
}

static tensor make_weight(trial *test, double *values, size_t numel)
{
    return shifted_tensor(test, values, numel, test->ops->weight_dtype, rng_below(&test->rng, 2));
}

tensor make_tensor(trial *test, double *values, size_t numel, cz_dtype dtype)
{
    return shifted_tensor(test, values, numel, dtype, 0);
}

tensor constant_tensor(trial *test, size_t numel, cz_dtype dtype, double value)
{
    return make_tensor(test, constant_values(numel, value), numel, dtype);
}

tensor random_tensor(trial *test, size_t numel, cz_dtype dtype, double magnitude)
{
    return make_tensor(test, random_values(test, numel, magnitude), numel, dtype);
}

tensor random_weight(trial *test, size_t numel, double magnitude)
{
    return make_weight(test, random_values(test, numel, magnitude), numel);
}

tensor blank_tensor(trial *test, size_t numel, cz_dtype dtype)
{
    return constant_tensor(test, numel, dtype, NAN);
}

tensor random_gradient(trial *test, size_t numel, cz_gradient *out)
{
    tensor room = {0};
    out->add = rng_chance(&test->rng, 0.5);
    if (rng_chance(&test->rng, 0.8))
        room = out->add ? random_weight(test, numel, 0.1)
                        : make_weight(test, constant_values(numel, NAN), numel);
    out->data = room.data;
    return room;
}

/* A few roundings to the coarsest type on the way. */
static double tolerance_for(const trial *test, cz_dtype dtype)
{
    if (test->rounds_midway && dtype == CZ_FP32)
        dtype = test->ops->activation_dtype;
    if (dtype == CZ_BF16 || test->ops->activation_dtype == CZ_BF16)
        return 0x1p-6;
    return dtype == CZ_FP16 ? 0x1p-9 : 1e-5;
}

double *read_tensor(trial *test, const tensor *source)
{
    const size_t nbytes = source->numel * cz_dtype_nbytes(source->dtype);
    void *copy = scratch_alloc(nbytes, 1);
    assert_ok(cz_copy_now(test->ops->device, copy, source->data, nbytes, CZ_DEVICE_TO_HOST, &err));
    test->digest = cz_hash_bytes(test->digest, copy, nbytes);
    double *values = scratch_alloc(source->numel, sizeof *values);
    cz_convert(values, CZ_FP64, copy, source->dtype, source->numel);
    return values;
}

void check_output(trial *test, const tensor *out)
{
    const double *actual = read_tensor(test, out);
    for (size_t i = 0; i < out->numel; i++) {
        const double allowed = tolerance_for(test, out->dtype) * fmax(1, fabs(out->values[i]));
        if (!(fabs(actual[i] - out->values[i]) <= allowed))
            test_fail("seed %" PRIu64 ": output %zu is %.9g, not %.9g", test->rng.seed, i,
                      actual[i], out->values[i]);
    }
}

void check_backward(trial *test, objective function, const char *what, const tensor *input,
                    const tensor *gradient)
{
    if (!gradient->data)
        return;
    double *given = read_tensor(test, gradient);
    for (size_t i = 0; i < gradient->numel; i++)
        given[i] -= isnan(gradient->values[i]) ? 0 : gradient->values[i];
    check_gradient(function, what, input->values, given, input->numel,
                   tolerance_for(test, gradient->dtype));
}

double inner_product(const tensor *a, const tensor *b)
{
    double sum = 0;
    for (size_t i = 0; i < a->numel; i++)
        sum += a->values[i] * b->values[i];
    return sum;
}
