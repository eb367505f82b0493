/* Adapters share their calls. Adapters whose `a` lie end to end read the input as one adapter of a
 * higher rank, unless each has a mask of its own. Adapters of one shape whose `b` lie end to end
 * are a batched matmul. */
#include "train/ops/cuda/linear/adapter.h"

#include <assert.h>

#include "train/ops/dropout.h"

/* One adapter, or several that are taken together on one side. */
typedef struct adapter {
    cz_adapter_op op;
    cz_gradient a_grad;
    cz_gradient b_grad;
    void *low_grad;
    size_t first_out; /* Its column among the layers' outputs. */
    size_t out_width;
    size_t count; /* In its batch. */
} adapter;

typedef struct adapter_list {
    const cz_ops_context *gpu;
    const cz_tokens *tokens;
    const void *in;
    size_t in_width;
    bool is_backward;
    size_t n_inputs;
    adapter inputs[CZ_MAX_SIBLINGS]; /* For the matmuls with `a`. */
    size_t n_outputs;
    adapter outputs[CZ_MAX_SIBLINGS]; /* For those with `b`. */
} adapter_list;

static bool drops(const adapter *one)
{
    return cz_dropout_masks(one->op.dropout).threshold > 0;
}

/* Of a matmul with masked inputs, or whose result is masked. */
static float factor_of(const adapter *one)
{
    return one->op.scale * cz_dropout_masks(one->op.dropout).factor;
}

static bool low_follows(const cz_ops_context *gpu, const adapter *next, const adapter *first)
{
    return next->op.low_stride == first->op.low_stride &&
           cz_follows(gpu, next->op.low, first->op.low, first->count * first->op.rank);
}

static bool shares_input(const adapter_list *list, const adapter *next, const adapter *first)
{
    const size_t numel = first->op.rank * list->in_width;
    return !drops(first) && !drops(next) && next->op.scale == first->op.scale &&
           low_follows(list->gpu, next, first) &&
           cz_follows(list->gpu, next->op.a, first->op.a, numel) &&
           cz_gradient_follows(list->gpu, next->a_grad, first->a_grad, numel);
}

static bool shares_batch(const adapter_list *list, const adapter *next, const adapter *first)
{
    const size_t width = first->count * first->out_width;
    const bool sums_odd_depth =
        list->is_backward && (list->tokens->n_tokens % CZ_DEPTH_MULTIPLE != 0 ||
                              first->out_width % CZ_DEPTH_MULTIPLE != 0);
    return !sums_odd_depth && next->op.rank == first->op.rank &&
           next->out_width == first->out_width && next->first_out == first->first_out + width &&
           low_follows(list->gpu, next, first) &&
           cz_follows(list->gpu, next->op.b, first->op.b, width * first->op.rank) &&
           cz_gradient_follows(list->gpu, next->b_grad, first->b_grad, width * first->op.rank);
}

static void add_input(adapter_list *list, const adapter *next)
{
    if (list->n_inputs > 0 && shares_input(list, next, &list->inputs[list->n_inputs - 1]))
        list->inputs[list->n_inputs - 1].op.rank += next->op.rank;
    else
        list->inputs[list->n_inputs++] = *next;
    /* With dropout, the scratch holds the inputs or their gradients. */
    assert(list->tokens->n_tokens * list->in_width * sizeof(float) <= list->gpu->scratch_nbytes);
}

static void add_output(adapter_list *list, const adapter *next)
{
    if (list->n_outputs > 0 && shares_batch(list, next, &list->outputs[list->n_outputs - 1]))
        list->outputs[list->n_outputs - 1].count++;
    else
        list->outputs[list->n_outputs++] = *next;
}

static adapter_list list_adapters(const cz_layers *layers)
{
    adapter_list list = {layers->gpu, layers->tokens, layers->ops->in, layers->ops->in_width,
                         .is_backward = layers->grads != NULL};
    for (size_t i = 0, first_out = 0; i < layers->count; first_out += layers->ops[i++].out_width) {
        const cz_linear_grads grads = layers->grads ? layers->grads[i] : (cz_linear_grads){0};
        const cz_linear_op *op = &layers->ops[i];
        const adapter next = {op->adapter, grads.a,       grads.b, grads.low,
                              first_out,   op->out_width, 1};
        if (cz_adapts_input(op))
            add_input(&list, &next);
        if (cz_adapts_output(op))
            add_output(&list, &next);
    }
    return list;
}

static cz_status mask_inputs(const adapter_list *list, const adapter *one, cz_gemm_input *out,
                             cz_error *err)
{
    const cz_ops_context *gpu = list->gpu;
    const cz_gemm_output masked = {list->gpu->scratch, gpu->dtype, .stride = list->in_width};
    *out = (cz_gemm_input){.data = drops(one) ? list->gpu->scratch : list->in,
                           .stride = list->in_width};
    if (!drops(one))
        return CZ_OK;
    return cz_mask_lines(gpu, list->tokens, one->op.dropout, list->in, gpu->dtype, masked, err);
}

cz_status cz_adapters_reduce(const cz_layers *layers, cz_error *err)
{
    const adapter_list list = list_adapters(layers);
    for (const adapter *one = list.inputs; one < list.inputs + list.n_inputs; one++) {
        cz_gemm gemm = {
            .m = list.tokens->n_tokens,
            .n = one->op.rank,
            .k = list.in_width,
            .b = {one->op.a, list.in_width, .transposed = true},
            .out = {one->op.low, list.gpu->dtype, .stride = one->op.low_stride},
        };
        CZ_TRY(mask_inputs(&list, one, &gemm.a, err));
        CZ_TRY(cz_multiply(list.gpu, &gemm, factor_of(one), err));
    }
    return CZ_OK;
}

static cz_gemm_input lows_of(const adapter *batch)
{
    return (cz_gemm_input){batch->op.low, batch->op.low_stride, false, batch->op.rank};
}

static cz_gemm_input bs_of(const adapter *batch, bool transposed)
{
    const size_t rank = batch->op.rank;
    return (cz_gemm_input){batch->op.b, rank, transposed, batch->out_width * rank};
}

cz_status cz_adapters_expand(const cz_layers *layers, cz_gemm_output sums, cz_error *err)
{
    const adapter_list list = list_adapters(layers);
    for (const adapter *batch = list.outputs; batch < list.outputs + list.n_outputs; batch++) {
        const cz_gemm gemm = {
            .m = list.tokens->n_tokens,
            .n = batch->out_width,
            .k = batch->op.rank,
            .a = lows_of(batch),
            .b = bs_of(batch, true),
            .out = {cz_element(sums.data, sums.dtype, batch->first_out), sums.dtype, sums.stride,
                    sums.add, batch->out_width},
        };
        CZ_TRY(cz_multiply_batch(list.gpu, &gemm, 1, batch->count, err));
    }
    return CZ_OK;
}

static cz_status take_back_through_b(const adapter_list *list, const adapter *batch,
                                     cz_gemm_input grad_sum, bool goes_on, cz_error *err)
{
    const cz_ops_context *gpu = list->gpu;
    const size_t rank = batch->op.rank;
    const size_t width = batch->out_width;
    const void *grads = cz_element(grad_sum.data, gpu->dtype, batch->first_out);
    if (batch->b_grad.data) {
        const cz_gemm gemm = {
            .m = width,
            .n = rank,
            .k = list->tokens->n_tokens,
            .a = {grads, grad_sum.stride, true, width},
            .b = lows_of(batch),
            .out = {batch->b_grad.data, gpu->dtype, rank, batch->b_grad.add, width * rank},
        };
        CZ_TRY(cz_multiply_batch(gpu, &gemm, 1, batch->count, err));
    }
    const cz_gemm gemm = {
        .m = list->tokens->n_tokens,
        .n = rank,
        .k = width,
        .a = {grads, grad_sum.stride, false, width},
        .b = bs_of(batch, false),
        .out = {batch->low_grad, gpu->dtype, batch->op.low_stride, false, rank},
    };
    return goes_on ? cz_multiply_batch(gpu, &gemm, 1, batch->count, err) : CZ_OK;
}

static cz_status give_a_grad(const adapter_list *list, const adapter *one, cz_error *err)
{
    cz_gemm gemm = {
        .m = one->op.rank,
        .n = list->in_width,
        .k = list->tokens->n_tokens,
        .a = {one->low_grad, one->op.low_stride, .transposed = true},
        .out = {one->a_grad.data, list->gpu->dtype, list->in_width, .add = one->a_grad.add},
    };
    CZ_TRY(mask_inputs(list, one, &gemm.b, err));
    return cz_multiply(list->gpu, &gemm, factor_of(one), err);
}

static cz_status give_input_grad(const adapter_list *list, const adapter *one, cz_gemm_output out,
                                 cz_error *err)
{
    const cz_gemm_output unmasked = {list->gpu->scratch, CZ_FP32, .stride = list->in_width};
    const cz_gemm gemm = {
        .m = list->tokens->n_tokens,
        .n = list->in_width,
        .k = one->op.rank,
        .a = {one->low_grad, .stride = one->op.low_stride},
        .b = {one->op.a, .stride = list->in_width},
        .out = drops(one) ? unmasked : out,
    };
    CZ_TRY(cz_multiply(list->gpu, &gemm, factor_of(one), err));
    if (!drops(one))
        return CZ_OK;
    return cz_mask_lines(list->gpu, list->tokens, one->op.dropout, list->gpu->scratch, CZ_FP32, out,
                         err);
}

cz_status cz_adapters_backward(const cz_layers *layers, cz_gemm_input grad_sum, cz_error *err)
{
    const adapter_list list = list_adapters(layers);
    const cz_linear_grads *last = &layers->grads[layers->count - 1];
    cz_gemm_output grad_in = {last->in, list.gpu->dtype, list.in_width, .add = last->add_in};
    const bool goes_on = last->in || list.inputs[0].a_grad.data;
    for (const adapter *batch = list.outputs; batch < list.outputs + list.n_outputs; batch++)
        CZ_TRY(take_back_through_b(&list, batch, grad_sum, goes_on, err));
    for (const adapter *one = list.inputs; one < list.inputs + list.n_inputs; one++) {
        if (one->a_grad.data)
            CZ_TRY(give_a_grad(&list, one, err));
        if (grad_in.data)
            CZ_TRY(give_input_grad(&list, one, grad_in, err));
        grad_in.add = true;
    }
    return CZ_OK;
}
