/* The head takes a chunk of targets at a time, from their inputs to those inputs' gradients. */
#include "train/ops/cuda/head.h"

#include <assert.h>

#include "core/device/cuda/convert.h"
#include "core/dtype.h"
#include "train/ops/cuda/linear/blas.h"
#include "train/ops/cuda/sums.h"

typedef struct id_range {
    size_t first;
    size_t count;
} id_range;

/* A vocabulary such as 50,257 would keep all of a matmul off the fast kernels, so its odd end gets
 * a matmul of its own. The range after the last is empty. */
static id_range range_from(const cz_head_op *op, size_t first)
{
    const size_t n_left = op->vocab_size - first;
    const size_t n_odd = n_left % CZ_GEMM_MULTIPLE;
    return (id_range){first, n_left > n_odd ? n_left - n_odd : n_odd};
}

static cz_status compute_logits(const cz_ops_context *gpu, const cz_target_chunk *chunk,
                                id_range ids, cz_error *err)
{
    const cz_head_op *op = &chunk->op;
    const void *weight = cz_element(op->weight, gpu->dtype, ids.first * op->width);
    const cz_gemm gemm = {
        .m = chunk->n_targets,
        .n = ids.count,
        .k = op->width,
        .a = {.data = chunk->inputs, .stride = chunk->input_stride},
        .b = {.data = weight, .stride = op->width, .transposed = true},
        .out = {chunk->logits + ids.first, CZ_FP32, .stride = chunk->logit_stride},
    };
    return cz_multiply(gpu, &gemm, 1, err);
}

static cz_status propagate(const cz_ops_context *gpu, const cz_target_chunk *chunk, id_range ids,
                           cz_error *err)
{
    const cz_head_op *op = &chunk->op;
    const float factor = op->loss_factor / CZ_LOGIT_GRAD_SCALE;
    const void *logit_grads = cz_element(chunk->logit_grads, gpu->dtype, ids.first);
    const size_t weight_start = ids.first * op->width;
    if (op->grad_in) {
        const cz_gemm gemm = {
            .m = chunk->n_targets,
            .n = op->width,
            .k = ids.count,
            .a = {.data = logit_grads, .stride = chunk->logit_stride},
            .b = {.data = cz_element(op->weight, gpu->dtype, weight_start), .stride = op->width},
            .out = {chunk->input_grads, CZ_FP32, chunk->input_stride, .add = ids.first > 0},
        };
        CZ_TRY(cz_multiply(gpu, &gemm, factor, err));
    }
    if (op->grad_weight.data) {
        const cz_dtype dtype = chunk->grad_dtype;
        void *gradient = cz_element(chunk->weight_grad.data, dtype, weight_start);
        const cz_gemm gemm = {
            .m = ids.count,
            .n = op->width,
            .k = chunk->n_targets,
            .a = {.data = logit_grads, .stride = chunk->logit_stride, .transposed = true},
            .b = {.data = chunk->inputs, .stride = chunk->input_stride},
            .out = {gradient, dtype, op->width, .add = chunk->weight_grad.add},
        };
        CZ_TRY(cz_multiply(gpu, &gemm, factor, err));
    }
    return CZ_OK;
}

typedef cz_status range_step(const cz_ops_context *gpu, const cz_target_chunk *chunk, id_range ids,
                             cz_error *err);

static cz_status cover_vocabulary(const cz_ops_context *gpu, const cz_target_chunk *chunk,
                                  range_step *step, cz_error *err)
{
    const cz_head_op *op = &chunk->op;
    for (id_range ids = range_from(op, 0); ids.count > 0;
         ids = range_from(op, ids.first + ids.count))
        CZ_TRY(step(gpu, chunk, ids, err));
    return CZ_OK;
}

static cz_status give_bias_grad(const cz_ops_context *gpu, const cz_target_chunk *chunk,
                                cz_error *err)
{
    const cz_line_sums sums = {
        .lines = chunk->logit_grads,
        .dtype = gpu->dtype,
        .n_lines = chunk->n_targets,
        .width = chunk->op.vocab_size,
        .stride = chunk->logit_stride,
        .factor = chunk->op.loss_factor / CZ_LOGIT_GRAD_SCALE,
        .n_outs = 1,
        .outs = {chunk->bias_grad},
        .out_dtype = chunk->grad_dtype,
    };
    return cz_sum_lines(gpu, &sums, err);
}

static cz_status run_chunk(const cz_ops_context *gpu, const cz_target_chunk *chunk, cz_error *err)
{
    CZ_TRY(cz_gather_inputs(gpu, chunk, err));
    CZ_TRY(cover_vocabulary(gpu, chunk, compute_logits, err));
    CZ_TRY(cz_score_targets(gpu, chunk, err));
    if (chunk->logit_grads)
        CZ_TRY(cover_vocabulary(gpu, chunk, propagate, err));
    if (chunk->op.grad_bias.data)
        CZ_TRY(give_bias_grad(gpu, chunk, err));
    return chunk->op.grad_in ? cz_scatter_input_grads(gpu, chunk, err) : CZ_OK;
}

/* Lays the scratch out for `size` targets. The losses of all targets come last. */
static cz_target_chunk lay_out(const cz_ops_context *gpu, const cz_tokens *tokens,
                               const cz_head_op *op, size_t size)
{
    const bool needs_sums = size < tokens->n_targets && gpu->dtype != CZ_FP32;
    cz_target_chunk chunk = {
        .op = *op,
        .input_stride = cz_line_stride(op->width),
        .logit_stride = cz_line_stride(op->vocab_size),
        .weight_grad = op->grad_weight,
        .bias_grad = op->grad_bias,
        .grad_dtype = needs_sums ? CZ_FP32 : gpu->dtype,
    };
    char *next = gpu->scratch;
    chunk.inputs = cz_take(&next, size * chunk.input_stride, gpu->dtype);
    chunk.input_grads = cz_take(&next, size * chunk.input_stride, CZ_FP32);
    chunk.logits = cz_take(&next, size * chunk.logit_stride, CZ_FP32);
    if (op->grad_in || op->grad_weight.data || op->grad_bias.data)
        chunk.logit_grads = cz_take(&next, size * chunk.logit_stride, gpu->dtype);
    if (needs_sums && op->grad_weight.data)
        chunk.weight_grad =
            (cz_gradient){.data = cz_take(&next, chunk.logit_stride * op->width, CZ_FP32)};
    if (needs_sums && op->grad_bias.data)
        chunk.bias_grad = (cz_gradient){.data = cz_take(&next, chunk.logit_stride, CZ_FP32)};
    chunk.losses = cz_take(&next, tokens->n_targets, CZ_FP64);
    assert(next <= (char *)gpu->scratch + gpu->scratch_nbytes);
    return chunk;
}

/* Unless the chunks went to the gradient itself. */
static cz_status round_sums(const cz_ops_context *gpu, cz_gradient gradient, const void *sums,
                            size_t numel, cz_error *err)
{
    if (gradient.data == sums)
        return CZ_OK;
    const cz_cuda_conversion rounding = {
        gradient.data,      gpu->dtype,          sums, CZ_FP32, .n_rows = 1,
        .row_numel = numel, .add = gradient.add,
    };
    return cz_cuda_convert(gpu->device, &rounding, gpu->device->stream, err);
}

cz_status cz_cuda_head(void *context, const cz_tokens *tokens, const cz_head_op *op, cz_error *err)
{
    const cz_ops_context *gpu = context;
    const cz_device *device = gpu->device;
    const size_t n_targets = tokens->n_targets;
    const size_t limit = cz_head_chunk_limit(gpu->dtype, op->width, op->vocab_size, op->max_chunk);
    const size_t chunk_size = cz_divide_up(n_targets, cz_divide_up(n_targets, limit));
    cz_target_chunk chunk = lay_out(gpu, tokens, op, chunk_size);
    double *losses = chunk.losses;

    if (op->grad_in) {
        const size_t nbytes = tokens->n_tokens * op->width * cz_dtype_nbytes(gpu->dtype);
        CZ_TRY(device->zero(device->context, op->grad_in, nbytes, device->stream, err));
    }
    for (size_t first = 0; first < n_targets; first += chunk_size) {
        chunk.n_targets = cz_min(chunk_size, n_targets - first);
        chunk.predictors = tokens->predictors + first;
        chunk.targets = tokens->targets + first;
        chunk.losses = losses + first;
        CZ_TRY(run_chunk(gpu, &chunk, err));
        chunk.weight_grad.add = true;
        chunk.bias_grad.add = true;
    }
    CZ_TRY(
        round_sums(gpu, op->grad_weight, chunk.weight_grad.data, op->vocab_size * op->width, err));
    CZ_TRY(round_sums(gpu, op->grad_bias, chunk.bias_grad.data, op->vocab_size, err));
    return cz_sum_losses(gpu, op->loss, losses, n_targets, err);
}
