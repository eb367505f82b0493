#include <string.h>

#include "core/dtype.h"
#include "tests/train/ops/op_case.h"

static double linear_objective(const void *context)
{
    const op_case *s = context;
    const twin_layer layer = {s->weight.values, s->bias.values, s->a.values, s->b.values};
    twin_linear(&s->test->host_tokens, s->op, s->in.values, &layer, s->residual.values,
                s->out.values + s->out_offset);
    return inner_product(&s->out, &s->grad_out);
}

static void draw_adapter(op_case *s, cz_linear_op *op)
{
    trial *test = s->test;
    const size_t rank = test->sizes.adapter_rank;
    const size_t low_stride = rank + rng_below(&test->rng, 2);
    const size_t low_numel = test->tokens.n_tokens * low_stride;
    s->a = random_weight(test, rank * op->in_width, 0.3);
    s->b = random_weight(test, op->out_width * rank, 0.5 / sqrt((double)rank));
    op->adapter = (cz_adapter_op){.rank = rank, .scale = 1.5F, .a = s->a.data, .b = s->b.data};
    op->adapter.dropout = random_dropout(test);
    op->adapter.low = blank_tensor(test, low_numel, test->ops->activation_dtype).data;
    op->adapter.low_stride = low_stride;
    test->rounds_midway = true;
}

/* The input and the parameters. */
static cz_linear_op draw_layer(op_case *s, cz_activation activation)
{
    trial *test = s->test;
    cz_linear_op op = {.out_width = test->sizes.width, .activation = activation};
    op.in_width = random_size(&test->rng, test->sizes.adapter_in_width);
    if (op.out_width % 8 == 0) /* As in real models, for which a device has its fastest ways. */
        op.in_width = cz_round_up(op.in_width, 8);
    op.is_transposed = rng_chance(&test->rng, 0.5);
    s->in =
        random_tensor(test, test->tokens.n_tokens * op.in_width, test->ops->activation_dtype, 1);
    s->weight = random_weight(test, op.in_width * op.out_width, 0.3);
    if (activation == CZ_ACTIVATION_RELU)
        s->bias = away_from_zero(test, random_weight(test, op.out_width, 0.1), 4);
    else
        s->bias = optional_weight(test, op.out_width, 2);
    if (test->rng.seed % 3 != 0)
        draw_adapter(s, &op);
    op.in = s->in.data;
    op.weight = s->weight.data;
    op.bias = s->bias.data;
    return op;
}

static void *low_room(trial *test, const cz_linear_op *op)
{
    const size_t numel = test->tokens.n_tokens * op->adapter.low_stride;
    return blank_tensor(test, numel, test->ops->activation_dtype).data;
}

static void check_layer(op_case *s, cz_linear_op *op)
{
    trial *test = s->test;
    const cz_ops *ops = test->ops;
    const cz_dtype dtype = ops->activation_dtype;
    s->op = op;
    op->out = cz_element(s->out.data, s->out.dtype, s->out_offset);
    assert_ok(ops->linear(ops->context, &test->tokens, op, 1, &err));
    const objective function = check_forward(s, linear_objective);

    void *grad_out = cz_element(s->grad_out.data, s->grad_out.dtype, s->out_offset);
    cz_linear_grads grads = {.out = grad_out, .sum = grad_out, .low = low_room(test, op)};
    if (op->residual || op->has_fp32_out || (op->out_stride == 0 && rng_chance(&test->rng, 0.3)))
        grads.sum = blank_tensor(test, s->out.numel, dtype).data;
    grads.has_sum = cz_gives_fp32(op) && op->activation == CZ_ACTIVATION_NONE &&
                    op->dropout.rate == 0 && rng_chance(&test->rng, 0.5);
    if (grads.has_sum) {
        double *values = scratch_alloc(s->out.numel, sizeof *values);
        memcpy(values, s->grad_out.values, s->out.numel * sizeof *values);
        grads.sum = make_tensor(test, values, s->out.numel, dtype).data;
    }
    grads.add_in = rng_chance(&test->rng, 0.4);
    const tensor in_grad =
        grads.add_in ? random_tensor(test, s->in.numel, dtype, 0.1) : input_gradient(s);
    const tensor weight_grad = gradient_of(test, &s->weight, &grads.weight);
    const tensor bias_grad = gradient_of(test, &s->bias, &grads.bias);
    const tensor a_grad = gradient_of(test, &s->a, &grads.a);
    const tensor b_grad = gradient_of(test, &s->b, &grads.b);
    grads.in = in_grad.data;
    op->in = grads.weight.data || grads.a.data ? op->in : NULL;
    assert_ok(ops->linear_backward(ops->context, &test->tokens, op, &grads, 1, &err));
    check_backward(test, function, "the input", &s->in, &in_grad);
    check_backward(test, function, "the weight", &s->weight, &weight_grad);
    check_backward(test, function, "the bias", &s->bias, &bias_grad);
    check_backward(test, function, "the adapter's a", &s->a, &a_grad);
    check_backward(test, function, "the adapter's b", &s->b, &b_grad);
}

void try_linear(trial *test)
{
    const cz_dtype dtype = test->ops->activation_dtype;
    op_case s = {.test = test};
    cz_linear_op op = draw_layer(&s, (cz_activation)(test->rng.seed % CZ_ACTIVATION_COUNT));
    op.dropout = random_dropout(test);
    op.has_fp32_out = rng_chance(&test->rng, 0.4);
    if (test->rng.seed / CZ_ACTIVATION_COUNT % 2 == 1)
        s.residual = random_tensor(test, test->tokens.n_tokens * op.out_width, CZ_FP32, 1);
    op.residual = s.residual.data;
    make_output(&s, op.out_width, op.residual || op.has_fp32_out ? CZ_FP32 : dtype);
    if (op.activation != CZ_ACTIVATION_NONE)
        op.sum = blank_tensor(test, s.out.numel, dtype).data;
    check_layer(&s, &op);
}

/* The other layers' columns hold numbers, which must stay. */
void try_strided_linear(trial *test)
{
    const cz_dtype dtype = test->ops->activation_dtype;
    op_case s = {.test = test};
    cz_linear_op op = draw_layer(&s, CZ_ACTIVATION_NONE);
    s.out_offset = rng_below(&test->rng, 10);
    op.out_stride = s.out_offset + op.out_width + rng_below(&test->rng, 10);
    s.out = random_tensor(test, test->tokens.n_tokens * op.out_stride, dtype, 1);
    s.grad_out = random_tensor(test, s.out.numel, dtype, 1);
    check_layer(&s, &op);
    check_output(test, &s.grad_out);
}

/* A layer whose input is the activation of `sums`. */
typedef struct activated_case {
    op_case base;
    tensor sums;
    cz_activation activation;
} activated_case;

static double activated_objective(const void *context)
{
    const activated_case *a = context;
    for (size_t i = 0; i < a->sums.numel; i++)
        a->base.in.values[i] = twin_activation(a->activation, a->sums.values[i]);
    return linear_objective(&a->base);
}

void try_activated_input(trial *test)
{
    const cz_ops *ops = test->ops;
    activated_case a = {{.test = test}, .activation = test->rng.seed % CZ_ACTIVATION_COUNT};
    op_case *s = &a.base;
    const cz_linear_op op = draw_layer(s, CZ_ACTIVATION_NONE);
    s->op = &op;
    make_output(s, op.out_width, ops->activation_dtype);
    a.sums = away_from_zero(test, random_tensor(test, s->in.numel, s->in.dtype, 3), 0.01);
    const tensor in_grad = blank_tensor(test, s->in.numel, s->in.dtype);
    const cz_linear_grads grads = {.out = s->grad_out.data,
                                   .sum = s->grad_out.data,
                                   .in = in_grad.data,
                                   .in_activation = a.activation,
                                   .in_sum = a.sums.data,
                                   .low = low_room(test, &op)};
    assert_ok(ops->linear_backward(ops->context, &test->tokens, &op, &grads, 1, &err));
    check_backward(test, (objective){activated_objective, &a, test->rng.seed}, "the sums", &a.sums,
                   &in_grad);
}

/* Each of the case's parameters holds those of all the layers, end to end. */
typedef struct siblings {
    op_case base;
    size_t count;
    cz_linear_op ops[CZ_MAX_SIBLINGS];
    struct {
        size_t out;
        size_t low;
        size_t b;
    } starts[CZ_MAX_SIBLINGS + 1];
} siblings;

static void *elements_from(const tensor *whole, size_t start)
{
    return whole->data ? cz_element(whole->data, whole->dtype, start) : NULL;
}

static cz_gradient gradient_from(const trial *test, cz_gradient whole, size_t start)
{
    whole.data = whole.data ? cz_element(whole.data, test->ops->weight_dtype, start) : NULL;
    return whole;
}

static double siblings_objective(const void *context)
{
    const siblings *all = context;
    const op_case *s = &all->base;
    for (size_t i = 0; i < all->count; i++) {
        const size_t in_width = all->ops[i].in_width;
        const size_t out = all->starts[i].out;
        const twin_layer layer = {
            s->weight.values + out * in_width, s->bias.data ? s->bias.values + out : NULL,
            s->a.values + all->starts[i].low * in_width, s->b.values + all->starts[i].b};
        twin_linear(&s->test->host_tokens, &all->ops[i], s->in.values, &layer, NULL,
                    s->out.values + out);
    }
    return inner_product(&s->out, &s->grad_out);
}

/* Seeds take turns at adapters on no layer, on all, on all with dropout, and on all but the second.
 */
static void draw_siblings(siblings *all, size_t in_width)
{
    trial *test = all->base.test;
    const uint64_t kind = test->rng.seed % 4;
    all->count = 2 + rng_below(&test->rng, CZ_MAX_SIBLINGS - 1);
    for (size_t i = 0; i < all->count; i++) {
        const size_t width = test->sizes.width * (i == 0 ? 1 + rng_below(&test->rng, 2) : 1);
        const size_t rank = kind == 0 || (kind == 3 && i == 1) ? 0 : test->sizes.adapter_rank;
        const cz_adapter_op adapter = {rank, 1.5F, .dropout = {kind == 2 ? 0.25 : 0, i}};
        all->ops[i] = (cz_linear_op){in_width, width, .is_transposed = true, .adapter = adapter};
        all->starts[i + 1].out = all->starts[i].out + width;
        all->starts[i + 1].low = all->starts[i].low + rank;
        all->starts[i + 1].b = all->starts[i].b + width * rank;
    }
    test->rounds_midway = kind > 0;
}

void try_siblings(trial *test)
{
    const cz_ops *ops = test->ops;
    const cz_dtype dtype = ops->activation_dtype;
    const size_t n_tokens = test->tokens.n_tokens;
    const size_t in_width = cz_round_up(random_size(&test->rng, test->sizes.adapter_in_width), 4);
    siblings all = {.base = {.test = test}};
    op_case *s = &all.base;
    draw_siblings(&all, in_width);
    const size_t width = all.starts[all.count].out;
    const size_t rank = all.starts[all.count].low;
    s->in = random_tensor(test, n_tokens * in_width, dtype, 1);
    s->weight = random_weight(test, width * in_width, 0.3);
    s->bias = optional_weight(test, width, 2);
    s->a = random_weight(test, rank * in_width, 0.3);
    s->b = random_weight(test, all.starts[all.count].b, 0.5 / sqrt((double)rank + 1));
    make_output(s, width, dtype);
    const tensor low = blank_tensor(test, n_tokens * rank, dtype);
    for (size_t i = 0; i < all.count; i++) {
        cz_linear_op *op = &all.ops[i];
        op->in = s->in.data;
        op->weight = elements_from(&s->weight, all.starts[i].out * in_width);
        op->bias = elements_from(&s->bias, all.starts[i].out);
        op->adapter.a = elements_from(&s->a, all.starts[i].low * in_width);
        op->adapter.b = elements_from(&s->b, all.starts[i].b);
        op->adapter.low = elements_from(&low, all.starts[i].low);
        op->adapter.low_stride = rank;
        op->out = elements_from(&s->out, all.starts[i].out);
        op->out_stride = width;
    }
    assert_ok(ops->linear(ops->context, &test->tokens, all.ops, all.count, &err));
    const objective function = check_forward(s, siblings_objective);

    cz_linear_grads whole = {.add_in = rng_chance(&test->rng, 0.4)};
    const tensor in_grad =
        whole.add_in ? random_tensor(test, s->in.numel, dtype, 0.1) : input_gradient(s);
    const tensor weight_grad = gradient_of(test, &s->weight, &whole.weight);
    const tensor bias_grad = gradient_of(test, &s->bias, &whole.bias);
    const tensor a_grad = rank > 0 ? gradient_of(test, &s->a, &whole.a) : (tensor){0};
    const tensor b_grad = rank > 0 ? gradient_of(test, &s->b, &whole.b) : (tensor){0};
    const tensor low_grad = blank_tensor(test, low.numel, dtype);
    cz_linear_grads grads[CZ_MAX_SIBLINGS];
    for (size_t i = 0; i < all.count; i++) {
        void *grad_out = elements_from(&s->grad_out, all.starts[i].out);
        grads[i] = (cz_linear_grads){grad_out, grad_out, .in = in_grad.data};
        grads[i].add_in = whole.add_in || i + 1 < all.count;
        grads[i].weight = gradient_from(test, whole.weight, all.starts[i].out * in_width);
        grads[i].bias = gradient_from(test, whole.bias, all.starts[i].out);
        if (all.ops[i].adapter.rank == 0)
            continue;
        grads[i].low = elements_from(&low_grad, all.starts[i].low);
        grads[i].a = gradient_from(test, whole.a, all.starts[i].low * in_width);
        grads[i].b = gradient_from(test, whole.b, all.starts[i].b);
    }
    assert_ok(ops->linear_backward(ops->context, &test->tokens, all.ops, grads, all.count, &err));
    check_backward(test, function, "the input", &s->in, &in_grad);
    check_backward(test, function, "the weights", &s->weight, &weight_grad);
    check_backward(test, function, "the biases", &s->bias, &bias_grad);
    check_backward(test, function, "the adapters' a", &s->a, &a_grad);
    check_backward(test, function, "the adapters' b", &s->b, &b_grad);
}
