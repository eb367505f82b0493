/* Layers whose tensors lie end to end go through the matmuls as one. */
#include "train/ops/cuda/linear/linear.h"

#include <assert.h>

#include "core/device/cuda/convert.h"
#include "train/ops/cuda/linear/adapter.h"

static size_t weight_stride(const cz_linear_op *op)
{
    return op->is_transposed ? op->in_width : op->out_width;
}

/* A backward may come without the weights, which it then does not need. */
static bool lie_together(const cz_layers *layers)
{
    const cz_ops_context *gpu = layers->gpu;
    for (size_t i = 0; i + 1 < layers->count; i++) {
        const cz_linear_op *op = &layers->ops[i];
        const cz_linear_grads *grads = layers->grads ? &layers->grads[i] : NULL;
        const size_t numel = op->in_width * op->out_width;
        if (!op->is_transposed || !cz_follows(gpu, op[1].weight, op->weight, numel) ||
            !cz_follows(gpu, op[1].bias, op->bias, op->out_width))
            return false;
        if (grads && (!cz_gradient_follows(gpu, grads[1].weight, grads->weight, numel) ||
                      !cz_gradient_follows(gpu, grads[1].bias, grads->bias, op->out_width)))
            return false;
    }
    return true;
}

static cz_linear_op join(const cz_layers *layers)
{
    cz_linear_op whole = layers->ops[0];
    for (size_t i = 1; i < layers->count; i++)
        whole.out_width += layers->ops[i].out_width;
    return whole;
}

static size_t count_layers(const cz_layers *layers, bool (*counts)(const cz_linear_op *))
{
    size_t count = 0;
    for (size_t i = 0; i < layers->count; i++)
        count += counts(&layers->ops[i]);
    return count;
}

static cz_gemm gemm_of(const cz_layers *layers, const cz_linear_op *op, cz_gemm_output out)
{
    return (cz_gemm){
        .m = layers->tokens->n_tokens,
        .n = op->out_width,
        .k = op->in_width,
        .a = {.data = op->in, .stride = op->in_width},
        .b = {op->weight, weight_stride(op), .transposed = op->is_transposed},
        .out = out,
    };
}

/* The matmul adds to an output that already holds the bias, so that a sum is rounded once. */
static cz_status multiply_with_bias(const cz_ops_context *gpu, const cz_linear_op *op, cz_gemm gemm,
                                    cz_error *err)
{
    if (op->bias) {
        bool is_done = false;
        CZ_TRY(cz_multiply_fused(gpu, &gemm, &(cz_epilogue){.bias = op->bias}, &is_done, err));
        if (is_done)
            return CZ_OK;
        CZ_TRY(cz_spread_bias(gpu, gemm.m, op, gemm.out, err));
        gemm.out.add = true;
    }
    return cz_multiply(gpu, &gemm, 1, err);
}

/* Adapters that write all of `sums` come first: their term is the smaller, so it loses less when
 * stored in 16 bits, and the large matmul hides the cost of reading it back. */
static cz_status compute_sums(const cz_layers *layers, const cz_linear_op *op, cz_gemm_output sums,
                              cz_error *err)
{
    const bool adapts_all = count_layers(layers, cz_adapts_output) == layers->count;
    if (adapts_all)
        CZ_TRY(cz_adapters_expand(layers, sums, err));
    sums.add = adapts_all;
    CZ_TRY(multiply_with_bias(layers->gpu, op, gemm_of(layers, op, sums), err));
    sums.add = true;
    return adapts_all ? CZ_OK : cz_adapters_expand(layers, sums, err);
}

/* cuBLAS's GELU is the tanh form, and too coarse for fp32. It is known to pay only on Hopper. */
static bool suits_epilogue(const cz_ops_context *gpu, cz_activation activation)
{
    return activation == CZ_ACTIVATION_GELU_TANH && gpu->dtype != CZ_FP32 &&
           gpu->info.capability == CZ_HOPPER_CAPABILITY;
}

/* Does the whole layer in its matmul, where cuBLAS can. */
static cz_status try_epilogue(const cz_layers *layers, const cz_linear_op *op, bool *is_done,
                              cz_error *err)
{
    const cz_ops_context *gpu = layers->gpu;
    cz_gemm_output out = {op->out, gpu->dtype, .stride = op->out_width};
    cz_epilogue epilogue = {.bias = op->bias};
    *is_done = false;
    if (op->dropout.rate > 0 || op->adapter.rank > 0)
        return CZ_OK;
    if (!cz_gives_fp32(op) && op->bias && suits_epilogue(gpu, op->activation)) {
        epilogue.gelu = CZ_GELU_FORWARD;
        epilogue.sums = op->sum;
    } else if (op->residual && op->activation == CZ_ACTIVATION_NONE && !op->sum) {
        out.dtype = CZ_FP32;
        epilogue.addend = op->residual;
    } else {
        return CZ_OK;
    }
    if (op->bias && out.dtype != gpu->dtype) {
        const cz_cuda_conversion widening = {
            gpu->scratch, CZ_FP32, op->bias, gpu->dtype, .n_rows = 1, .row_numel = op->out_width,
        };
        CZ_TRY(cz_cuda_convert(gpu->device, &widening, gpu->device->stream, err));
        epilogue.bias = gpu->scratch;
    }
    const cz_gemm gemm = gemm_of(layers, op, out);
    return cz_multiply_fused(gpu, &gemm, &epilogue, is_done, err);
}

/* For an fp32 output, the matmul's result stays in fp32. But an adapter, which has rounded already,
 * would double the traffic, so with one the result goes through bf16 if that is the type. */
static cz_status run_in_fp32(const cz_layers *layers, const cz_linear_op *op, cz_error *err)
{
    const cz_ops_context *gpu = layers->gpu;
    cz_gemm_output gemm_out = {op->out, CZ_FP32, .stride = op->out_width};
    if (op->adapter.rank > 0 && gpu->dtype == CZ_BF16) {
        gemm_out = (cz_gemm_output){gpu->scratch, CZ_BF16, .stride = op->out_width};
        assert(layers->tokens->n_tokens * op->out_width * sizeof(uint16_t) <= gpu->scratch_nbytes);
    }
    cz_linear_op unbiased = *op;
    unbiased.bias = NULL;
    CZ_TRY(compute_sums(layers, &unbiased, gemm_out, err));
    return cz_finish_layer(gpu, layers->tokens, op, gemm_out, err);
}

static cz_status run_forward(const cz_layers *layers, cz_error *err)
{
    cz_linear_op op = join(layers);
    bool is_done = false;
    CZ_TRY(try_epilogue(layers, &op, &is_done, err));
    if (is_done)
        return CZ_OK;
    CZ_TRY(cz_adapters_reduce(layers, err));
    if (cz_gives_fp32(&op))
        return run_in_fp32(layers, &op, err);

    void *place = op.sum && op.out_stride == 0 ? op.sum : op.out;
    const cz_gemm_output sums = {place, layers->gpu->dtype, .stride = cz_out_stride(&op)};
    CZ_TRY(compute_sums(layers, &op, sums, err));
    if (place == op.out && op.activation == CZ_ACTIVATION_NONE && op.dropout.rate == 0)
        return CZ_OK;
    op.bias = NULL;
    return cz_finish_layer(layers->gpu, layers->tokens, &op, sums, err);
}

static cz_status give_weight_grad(const cz_layers *layers, const cz_linear_op *op,
                                  cz_gemm_input grad_sum, cz_error *err)
{
    const cz_gradient gradient = layers->grads->weight;
    const cz_gemm_input in = {.data = op->in, .stride = op->in_width};
    cz_gemm gemm = {
        .m = op->is_transposed ? op->out_width : op->in_width,
        .n = weight_stride(op),
        .k = layers->tokens->n_tokens,
        .a = op->is_transposed ? grad_sum : in,
        .b = op->is_transposed ? in : grad_sum,
        .out = {gradient.data, layers->gpu->dtype, weight_stride(op), .add = gradient.add},
    };
    gemm.a.transposed = true;
    return cz_multiply(layers->gpu, &gemm, 1, err);
}

static cz_status give_input_grad(const cz_layers *layers, const cz_linear_op *op,
                                 cz_gemm_input grad_sum, cz_error *err)
{
    const cz_ops_context *gpu = layers->gpu;
    const cz_linear_grads *grads = &layers->grads[layers->count - 1];
    const cz_gemm gemm = {
        .m = layers->tokens->n_tokens,
        .n = op->in_width,
        .k = op->out_width,
        .a = grad_sum,
        .b = {op->weight, weight_stride(op), .transposed = !op->is_transposed},
        .out = {grads->in, gpu->dtype, op->in_width,
                .add = grads->add_in || count_layers(layers, cz_adapts_input) > 0},
    };
    bool is_done = false;
    if (suits_epilogue(gpu, grads->in_activation) && !gemm.out.add) {
        const cz_epilogue epilogue = {.gelu = CZ_GELU_BACKWARD, .sums = (void *)grads->in_sum};
        CZ_TRY(cz_multiply_fused(gpu, &gemm, &epilogue, &is_done, err));
    }
    if (is_done)
        return CZ_OK;
    CZ_TRY(cz_multiply(gpu, &gemm, 1, err));
    const cz_linear_op below = {.out_width = op->in_width,
                                .activation = grads->in_activation,
                                .sum = (void *)grads->in_sum};
    const cz_linear_grads in_place = {.out = grads->in, .sum = grads->in};
    return cz_compute_sum_grads(gpu, layers->tokens, &below, &in_place, err);
}

static cz_status run_backward(const cz_layers *layers, cz_error *err)
{
    const cz_linear_op op = join(layers);
    const cz_linear_grads *grads = layers->grads;
    const cz_gemm_input grad_sum = {.data = op.out_stride > 0 ? grads->out : grads->sum,
                                    .stride = cz_out_stride(&op)};
    CZ_TRY(cz_compute_sum_grads(layers->gpu, layers->tokens, &op, grads, err));
    if (grads->weight.data)
        CZ_TRY(give_weight_grad(layers, &op, grad_sum, err));
    CZ_TRY(cz_adapters_backward(layers, grad_sum, err));
    return grads->in ? give_input_grad(layers, &op, grad_sum, err) : CZ_OK;
}

static cz_status run_layers(const cz_layers *layers, cz_error *err)
{
    cz_status (*run)(const cz_layers *, cz_error *) = layers->grads ? run_backward : run_forward;
    assert(layers->count <= CZ_MAX_SIBLINGS);
    if (lie_together(layers))
        return run(layers, err);
    for (size_t i = layers->count; i-- > 0;) {
        const cz_linear_grads *grads = layers->grads ? &layers->grads[i] : NULL;
        CZ_TRY(run(&(cz_layers){layers->gpu, layers->tokens, &layers->ops[i], grads, 1}, err));
    }
    return CZ_OK;
}

cz_status cz_cuda_linear(void *context, const cz_tokens *tokens, const cz_linear_op *ops,
                         size_t n_layers, cz_error *err)
{
    return run_layers(&(cz_layers){context, tokens, ops, NULL, n_layers}, err);
}

cz_status cz_cuda_linear_backward(void *context, const cz_tokens *tokens, const cz_linear_op *ops,
                                  const cz_linear_grads *grads, size_t n_layers, cz_error *err)
{
    return run_layers(&(cz_layers){context, tokens, ops, grads, n_layers}, err);
}
