#include "train/ops/cuda/softmax.cuh"

extern "C" {
#include "train/ops/cuda/head.h"
}

namespace
{

constexpr size_t STATIC_SHARED_NBYTES = CZ_KIB; /* More than the sums over a block take. */

__device__ size_t predictor_start(const cz_target_chunk &chunk)
{
    return static_cast<size_t>(chunk.predictors[blockIdx.x]) * chunk.op.width;
}

template <typename T> __global__ void gather_inputs(cz_target_chunk chunk)
{
    cz_copy_line(static_cast<T *>(chunk.inputs) + blockIdx.x * chunk.input_stride,
                 static_cast<const T *>(chunk.op.in) + predictor_start(chunk), chunk.op.width);
}

template <typename T> __global__ void scatter_input_grads(cz_target_chunk chunk)
{
    cz_copy_line(static_cast<T *>(chunk.op.grad_in) + predictor_start(chunk),
                 chunk.input_grads + blockIdx.x * chunk.input_stride, chunk.op.width);
}

/* A block takes a target. Between its two passes it keeps the first `n_kept` logits in shared
 * memory. The second pass goes backwards, so that it finds as many of the other logits as possible
 * in the cache. */
template <typename T>
__global__ void __launch_bounds__(CZ_MAX_LINE_THREADS)
    score_targets(cz_target_chunk chunk, size_t n_kept)
{
    const size_t n = chunk.op.vocab_size;
    const size_t target = static_cast<size_t>(chunk.targets[blockIdx.x]);
    const float *logits = chunk.logits + blockIdx.x * chunk.logit_stride;
    const T *bias = static_cast<const T *>(chunk.op.bias);
    auto *kept = static_cast<cz_pack<float> *>(cz_shared_memory());
    const auto complete = [&](cz_floats &values, size_t id) {
        if (bias)
            cz_load_add(values, bias + id, n - id);
        cz_hide_scores(values, id, {0, n});
    };

    cz_exp_sum partial;
    const auto fetch = [&](size_t id) { return cz_fetch(logits + id, CZ_PACK); };
    cz_sweep(cz_first_column(), cz_column_step(), n, fetch, [&](cz_floats &values, size_t id) {
        if (id < n_kept)
            kept[id / CZ_PACK] = cz_pack_of<float>(values);
        complete(values, id);
        partial.add(values);
    });
    const float largest = cz_block_reduce(partial.largest, cz_larger{});
    const float sum = cz_block_reduce(partial.sum_under(largest), cz_plus{});
    if (threadIdx.x == 0) {
        const float logit = logits[target] + (bias ? cz_widen(bias[target]) : 0.0F);
        chunk.losses[blockIdx.x] =
            log(static_cast<double>(sum)) + (static_cast<double>(largest) - logit);
    }
    if (!chunk.logit_grads)
        return;

    T *grads = static_cast<T *>(chunk.logit_grads) + blockIdx.x * chunk.logit_stride;
    const size_t last = (n - 1) / CZ_PACK * CZ_PACK;
    const float factor = CZ_LOGIT_GRAD_SCALE / sum;
    const auto fetch_again = [&](size_t back) {
        return last - back < n_kept ? kept[(last - back) / CZ_PACK] : fetch(last - back);
    };
    const auto give = [&](cz_floats &values, size_t back) {
        const size_t id = last - back;
        const auto hit = static_cast<unsigned>(target - id);
        complete(values, id);
        for (unsigned i = 0; i < CZ_PACK; i++)
            values[i] = __expf(values[i] - largest) * factor - (i == hit ? CZ_LOGIT_GRAD_SCALE : 0);
        cz_store(grads + id, values, CZ_PACK);
    };
    cz_sweep(cz_first_column(), cz_column_step(), n, fetch_again, give);
}

} // namespace

cz_status cz_gather_inputs(const cz_ops_context *gpu, const cz_target_chunk *chunk, cz_error *err)
{
    const cz_launch launch =
        cz_launch_lines(gpu, chunk->n_targets, chunk->op.width, "gathering the head's inputs");
    return cz_with_type(
        gpu->dtype, [&](auto zero) { return launch(err, gather_inputs<decltype(zero)>, *chunk); });
}

cz_status cz_score_targets(const cz_ops_context *gpu, const cz_target_chunk *chunk, cz_error *err)
{
    const size_t n = chunk->op.vocab_size;
    const size_t n_fitting = (gpu->info.shared_nbytes - STATIC_SHARED_NBYTES) / sizeof(float);
    const size_t n_kept =
        chunk->logit_grads ? cz_min(cz_round_up(n, CZ_PACK), n_fitting / CZ_PACK * CZ_PACK) : 0;
    cz_launch launch = cz_launch_lines(gpu, chunk->n_targets, n, "the cross-entropy");
    launch.shared_nbytes = n_kept * sizeof(float);
    return cz_with_type(gpu->dtype, [&](auto zero) {
        return launch(err, score_targets<decltype(zero)>, *chunk, n_kept);
    });
}

cz_status cz_scatter_input_grads(const cz_ops_context *gpu, const cz_target_chunk *chunk,
                                 cz_error *err)
{
    const cz_launch launch =
        cz_launch_lines(gpu, chunk->n_targets, chunk->op.width, "the head's backward");
    return cz_with_type(gpu->dtype, [&](auto zero) {
        return launch(err, scatter_input_grads<decltype(zero)>, *chunk);
    });
}
