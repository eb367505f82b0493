/* Whole passes of the model on an engine. */
#include <math.h>
#include <string.h>

#include "tests/train/model/reference.h"
#include "tests/train/model/rig.h"

#define LOSS_FACTOR 0.25

typedef struct problem {
    const rig *r;
    const cz_batch *batch;
} problem;

static double take_loss(rig *r)
{
    double loss = NAN;
    assert_ok(cz_slot_take_loss(r->slot, &loss, &err));
    return loss;
}

static double train(rig *r, const cz_batch *batch, double loss_factor)
{
    assert_ok(rig_pass(r, batch, CZ_MODEL_TRAIN, loss_factor, &err));
    return take_loss(r);
}

static double evaluate(rig *r, const cz_batch *batch)
{
    assert_ok(rig_pass(r, batch, CZ_MODEL_EVALUATE, 0, &err));
    return take_loss(r);
}

static cz_step_outcome step(rig *r)
{
    cz_step_result result = CZ_STEP_RESULT_INIT;
    assert_ok(cz_engine_step(r->model.engine, &result, &err));
    return result.outcome;
}

static double scaled_loss(const void *context)
{
    const problem *p = context;
    return LOSS_FACTOR * reference_loss(&p->r->config, p->r->weights, p->batch, CZ_MODEL_TRAIN);
}

static void loss_and_gradients_match_the_reference(void **state)
{
    (void)state;
    static const struct {
        cz_dtype weights;
        cz_dtype activations;
        double loss_tolerance; /* For each target. */
        double tolerance;
    } modes[] = {{CZ_FP32, CZ_FP32, 2e-6, 1e-5},
                 {CZ_FP16, CZ_FP32, 2e-6, 0x1p-9},
                 {CZ_BF16, CZ_FP32, 2e-6, 0x1p-6},
                 {CZ_BF16, CZ_BF16, 0x1p-6, 0x1p-4}};
    for (uint64_t seed = 0; seed < 24; seed++) {
        test_rng rng = {seed, 0};
        const size_t mode = seed % CZ_LENGTH(modes);
        cz_model_config config = small_config();
        config.n_blocks = 1 + rng_below(&rng, 3);
        config.mlp_width = rng_chance(&rng, 0.5) ? 20 : 48;
        config.activation = rng_chance(&rng, 0.5) ? CZ_ACTIVATION_GELU : CZ_ACTIVATION_SILU;
        config.attention_scale = rng_chance(&rng, 0.7) ? 0.5 : 1;
        config.scale_by_depth = rng_chance(&rng, 0.5);
        config.tied_head = rng_chance(&rng, 0.5);
        rig *r = rig_create(config);
        r->weight_dtype = modes[mode].weights;
        r->activation_dtype = modes[mode].activations;
        r->stage = (int)rng_below(&rng, 4);
        rig_start(r);

        const cz_batch batch = random_batch(&config, seed, 4);
        const problem p = {r, &batch};
        const double allowed = modes[mode].loss_tolerance * (double)batch.n_targets;
        assert_near(evaluate(r, &batch),
                    reference_loss(&config, r->weights, &batch, CZ_MODEL_EVALUATE), allowed);
        assert_near(train(r, &batch, LOSS_FACTOR), scaled_loss(&p) / LOSS_FACTOR, allowed);
        double **gradients = rig_gradients(r);
        for (size_t i = 0; i < r->tensors.count; i++)
            check_gradient((objective){scaled_loss, &p, seed}, r->tensors.items[i].name,
                           r->weights[i], gradients[i], rig_numel(r, i), modes[mode].tolerance);
        rig_destroy(r);
    }
}

/* The loss with one tensor moved. At stage 0 in fp32, the engine's view is the weight itself. */
static double loss_moved(rig *r, const cz_batch *batch, size_t tensor, const double *direction,
                         double distance)
{
    const size_t unit = r->tensors.items[tensor].unit;
    assert_ok(cz_engine_acquire(r->model.engine, unit, &err));
    float *weight = (float *)cz_engine_weight(r->model.engine, tensor);
    for (size_t i = 0; i < rig_numel(r, tensor); i++)
        weight[i] = (float)(r->weights[tensor][i] + distance * direction[i]);
    assert_ok(cz_engine_release(r->model.engine, unit, &err));
    return train(r, batch, 1);
}

/* From four points, which cancels the curvature. It puts the tensor back. */
static double slope_along(rig *r, const cz_batch *batch, size_t tensor, const double *direction,
                          double reach)
{
    double rises[2];
    for (int i = 0; i < 2; i++)
        rises[i] = loss_moved(r, batch, tensor, direction, (i + 1) * reach) -
                   loss_moved(r, batch, tensor, direction, -(i + 1) * reach);
    loss_moved(r, batch, tensor, direction, 0);
    return (8 * rises[0] - rises[1]) / (12 * reach);
}

/* tests/python/programs/test_families.py compares with transformers, which cannot draw the same
 * dropout. */
static void gradients_with_dropout_are_the_slopes_of_the_loss(void **state)
{
    (void)state;
    for (size_t variant = 0; variant < N_VARIANTS; variant++) {
        rig *r = rig_create(small_variant(variant));
        r->stage = 0;
        rig_start(r);
        const cz_batch batch = random_batch(&r->config, variant, 3);
        train(r, &batch, 1);
        double **gradients = rig_gradients(r);
        for (size_t i = 0; i < r->tensors.count; i++) {
            if (!gradients[i])
                continue;
            double square = 0;
            for (size_t j = 0; j < rig_numel(r, i); j++)
                square += gradients[i][j] * gradients[i][j];
            if (square < 1e-8)
                continue;
            const double length = sqrt(square);
            const double slope = slope_along(r, &batch, i, gradients[i], 0.003 / length) / length;
            if (!(fabs(slope - length) <= 0.01 * length + 0.002))
                test_fail("variant %zu, %s: the slope is %g, and the gradient's length %g", variant,
                          r->tensors.items[i].name, slope, length);
        }
        rig_destroy(r);
    }
}

/* Trains `lowest`, nothing below it, and at random what is above it. */
static void check_frozen_set(cz_model_config config, size_t lowest, bool checkpointing,
                             const cz_batch *batch, double loss, double *const *expected)
{
    test_rng rng = {lowest, 0};
    rig *r = rig_create(config);
    for (size_t i = 0; i < r->tensors.count; i++)
        r->tensors.items[i].frozen = i < lowest || (i > lowest && rng_chance(&rng, 0.4));
    r->model.checkpointing = checkpointing;
    rig_start(r);
    assert_near(train(r, batch, LOSS_FACTOR), loss, 0);
    double **gradients = rig_gradients(r);
    for (size_t i = 0; i < r->tensors.count; i++) {
        if (!r->tensors.items[i].frozen &&
            memcmp(gradients[i], expected[i], rig_numel(r, i) * sizeof(double)) != 0)
            test_fail("the gradient of %s changes when training starts at %s, checkpointing %s",
                      r->tensors.items[i].name, r->tensors.items[lowest].name,
                      checkpointing ? "on" : "off");
    }
    rig_destroy(r);
}

static void freezing_and_checkpointing_change_no_bit(void **state)
{
    (void)state;
    for (size_t variant = 0; variant < N_VARIANTS; variant++) {
        const cz_model_config config = small_variant(variant);
        const cz_batch batch = random_batch(&config, 1, 3);
        rig *whole = rig_create(config);
        for (size_t i = 0; i < whole->tensors.count; i++)
            whole->tensors.items[i].frozen = false;
        rig_start(whole);
        const double loss = train(whole, &batch, LOSS_FACTOR);
        double **expected = rig_gradients(whole);
        /* The blocks are the same for a family's three tasks, so each checks a part of them. */
        for (size_t lowest = 0; lowest < whole->tensors.count; lowest++) {
            const cz_model_tensor *tensor = &whole->tensors.items[lowest];
            const bool is_of_head = tensor->unit == cz_head_unit(&config);
            const bool is_unused =
                config.task == CZ_TASK_SIMILARITY && strstr(tensor->name, "pooler");
            if (is_unused || (!is_of_head && lowest % 3 != variant / 2 % 3))
                continue;
            check_frozen_set(config, lowest, false, &batch, loss, expected);
            check_frozen_set(config, lowest, true, &batch, loss, expected);
        }
        rig_destroy(whole);
    }
}

static cz_batch one_row(const cz_batch *batch, size_t row)
{
    const size_t start = batch->row_starts[row];
    cz_batch part = {.n_rows = 1, .n_tokens = batch->row_starts[row + 1] - start};
    part.row_starts = scratch_alloc(2, sizeof(size_t));
    part.row_starts[1] = part.n_tokens;
    part.row_seeds = batch->row_seeds + row;
    part.tokens = batch->tokens + start;
    part.targets = batch->targets + start;
    for (size_t t = 0; t < part.n_tokens; t++)
        part.n_targets += part.targets[t] != CZ_NO_TARGET;
    return part;
}

static void a_row_gives_the_same_in_any_batch(void **state)
{
    (void)state;
    rig *r = rig_create(small_config());
    rig_start(r);
    const cz_batch batch = random_batch(&r->config, 2, 6);
    double loss = 0;
    for (size_t row = batch.n_rows; row-- > 0;) {
        const cz_batch part = one_row(&batch, row);
        loss += train(r, &part, 0.03);
    }
    double **apart = rig_gradients(r);
    assert_near(train(r, &batch, 0.03), loss, 1e-6 * loss);
    double **together = rig_gradients(r);
    for (size_t i = 0; i < r->tensors.count; i++) {
        for (size_t j = 0; j < rig_numel(r, i); j++)
            assert_near(apart[i][j], together[i][j], 1e-6);
    }
    batch.row_seeds[0]++;
    assert_true(fabs(train(r, &batch, 0.03) - loss) > 1e-3);
    rig_destroy(r);
}

static void evaluation_and_empty_batches_give_no_gradient(void **state)
{
    (void)state;
    rig *r = rig_create(small_config());
    rig_start(r);
    cz_batch batch = random_batch(&r->config, 3, 2);
    assert_true(evaluate(r, &batch) > 0);
    assert_near(evaluate(r, &(cz_batch){0}), 0, 0);
    assert_near(train(r, &(cz_batch){0}, 1), 0, 0);
    for (size_t t = 0; t < batch.n_tokens; t++)
        batch.targets[t] = CZ_NO_TARGET;
    batch.n_targets = 0;
    assert_near(train(r, &batch, 1), 0, 0);
    assert_int_equal(step(r), CZ_STEP_EMPTY);
    rig_destroy(r);
}

static void an_fp16_gradient_that_overflows_shows(void **state)
{
    (void)state;
    for (size_t trained = 0; trained < 28; trained++) {
        rig *r = rig_create(small_config());
        for (size_t i = 0; i < r->tensors.count; i++)
            r->tensors.items[i].frozen = i != trained;
        r->weight_dtype = CZ_FP16;
        rig_start(r);
        const cz_batch batch = random_batch(&r->config, 4, 3);
        assert_true(isfinite(train(r, &batch, 1e7)));
        assert_int_equal(step(r), CZ_STEP_OVERFLOW);
        train(r, &batch, 1);
        assert_int_equal(step(r), CZ_STEP_APPLIED);
        rig_destroy(r);
    }
}

static void a_batch_that_does_not_fit_the_model_is_refused(void **state)
{
    (void)state;
    rig *r = rig_create(small_config());
    rig_start(r);
    cz_batch batch = random_batch(&r->config, 5, 4);
    batch.targets[0] = 23;
    assert_fails(rig_pass(r, &batch, CZ_MODEL_TRAIN, 1, &err), CZ_ERR_ARGUMENT, "id 23",
                 "vocabulary of 23");
    batch.tokens[0] = -1;
    assert_fails(rig_pass(r, &batch, CZ_MODEL_EVALUATE, 0, &err), CZ_ERR_ARGUMENT, "id -1");
    batch.n_rows = 1;
    batch.row_starts[1] = batch.n_tokens = 13;
    assert_fails(rig_pass(r, &batch, CZ_MODEL_TRAIN, 1, &err), CZ_ERR_ARGUMENT, "13 tokens",
                 "12 positions");
    cz_slot *slot;
    assert_fails(cz_slot_create(&r->model, SIZE_MAX / 2, 12, &slot, &err), CZ_ERR_CONFIG,
                 "16,777,216");
    rig_destroy(r);
}

/* The CPU's ops, which the next two functions wrap, and the matmuls that were asked of them. */
static cz_ops real_ops;
static size_t n_backward_matmuls;

static cz_status counting_linear_backward(void *context, const cz_tokens *tokens,
                                          const cz_linear_op *op, const cz_linear_grads *grads,
                                          size_t n_layers, cz_error *err)
{
    n_backward_matmuls += (size_t)(grads->in != NULL) + (grads->weight.data != NULL);
    return real_ops.linear_backward(context, tokens, op, grads, n_layers, err);
}

static cz_status counting_head(void *context, const cz_tokens *tokens, const cz_head_op *op,
                               cz_error *err)
{
    n_backward_matmuls += (size_t)(op->grad_in != NULL) + (op->grad_weight.data != NULL);
    return real_ops.head(context, tokens, op, err);
}

static void no_matmul_serves_a_frozen_tensor(void **state)
{
    (void)state;
    static const struct {
        const char *trained;
        size_t n_matmuls; /* There are nine layers with a matmul, the head among them. */
    } cases[] = {{"", 18},    {"wte", 9},    {"h.1.", 9}, {"h.1.mlp.c_fc.bias", 2},
                 {"ln_f", 1}, {"lm_head", 1}};
    for (size_t i = 0; i < CZ_LENGTH(cases); i++) {
        cz_model_config config = small_config();
        config.tied_head = false;
        rig *r = rig_create(config);
        for (size_t j = 0; j < r->tensors.count; j++)
            r->tensors.items[j].frozen = !strstr(r->tensors.items[j].name, cases[i].trained);
        rig_start(r);
        real_ops = r->ops;
        r->ops.linear_backward = counting_linear_backward;
        r->ops.head = counting_head;
        n_backward_matmuls = 0;
        const cz_batch batch = random_batch(&config, 6, 2);
        train(r, &batch, 1);
        assert_int_equal(n_backward_matmuls, cases[i].n_matmuls);
        rig_destroy(r);
    }
}

static size_t activation_nbytes(const rig *r, cz_model_mode mode)
{
    return cz_model_memory_for(&r->model, mode, 64, r->config.n_positions).activation_nbytes;
}

static void only_what_the_backward_reads_is_kept(void **state)
{
    (void)state;
    cz_model_config config = small_config();
    config.n_blocks = 24;
    config.mlp_width = 4 * config.width;
    rig *r = rig_create(config);
    rig_start(r);
    const size_t whole = activation_nbytes(r, CZ_MODEL_TRAIN);
    assert_true(activation_nbytes(r, CZ_MODEL_EVALUATE) < whole / 24);
    r->model.checkpointing = true;
    assert_true(activation_nbytes(r, CZ_MODEL_TRAIN) < whole / 7);
    r->model.checkpointing = false;
    for (size_t i = 0; i < r->tensors.count; i++)
        r->tensors.items[i].frozen = r->tensors.items[i].shape.n_dims == 2;
    assert_true(activation_nbytes(r, CZ_MODEL_TRAIN) < whole * 7 / 10);
    for (size_t i = 0; i < r->tensors.count; i++)
        r->tensors.items[i].frozen = r->tensors.items[i].unit < 23 || i == CZ_TOKEN_EMBEDDING;
    assert_true(activation_nbytes(r, CZ_MODEL_TRAIN) < whole / 7);
    rig_destroy(r);
}

static cz_status counting_alloc(void *context, size_t nbytes, void **out, cz_error *err)
{
    *(size_t *)context += nbytes;
    return cz_cpu_device()->alloc(NULL, nbytes, out, err);
}

static void a_slot_takes_what_was_announced_and_then_nothing(void **state)
{
    (void)state;
    size_t allocated_nbytes = 0;
    cz_device device = *cz_cpu_device();
    device.context = &allocated_nbytes;
    device.alloc = counting_alloc;
    rig *r = rig_create(small_config());
    rig_start(r);
    r->ops.device = &device;
    cz_slot_destroy(r->slot);
    assert_ok(cz_slot_create(&r->model, 64, r->config.n_positions, &r->slot, &err));
    for (size_t n_rows = 1; n_rows <= 64; n_rows *= 2) {
        const cz_batch batch = random_batch(&r->config, n_rows, n_rows);
        train(r, &batch, 1);
        evaluate(r, &batch);
    }
    assert_int_equal(allocated_nbytes, activation_nbytes(r, CZ_MODEL_TRAIN));
    rig_destroy(r);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(loss_and_gradients_match_the_reference),
        cmocka_unit_test(gradients_with_dropout_are_the_slopes_of_the_loss),
        cmocka_unit_test(freezing_and_checkpointing_change_no_bit),
        cmocka_unit_test(a_row_gives_the_same_in_any_batch),
        cmocka_unit_test(evaluation_and_empty_batches_give_no_gradient),
        cmocka_unit_test(an_fp16_gradient_that_overflows_shows),
        cmocka_unit_test(a_batch_that_does_not_fit_the_model_is_refused),
        cmocka_unit_test(no_matmul_serves_a_frozen_tensor),
        cmocka_unit_test(only_what_the_backward_reads_is_kept),
        cmocka_unit_test(a_slot_takes_what_was_announced_and_then_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
