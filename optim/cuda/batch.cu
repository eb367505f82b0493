/* Built without fused multiply-adds, for the bits of optim/cpu/arithmetic.h. */
#include "optim/cuda/batch.h"

#include "core/device/cuda/exact.cuh"
#include "optim/cuda/blocks.cuh"

static_assert(sizeof(cz_adamw_batch) <= 4096, "a batch must fit in a kernel's arguments");

constexpr size_t SWEEP_NUMEL = CZ_BATCH_THREADS * CZ_PACK; /* A pack for each thread. */

/* The segment of this block. */
static __device__ unsigned find_segment(const cz_batch_blocks &blocks)
{
    unsigned low = 0;
    for (unsigned high = blocks.n_segments; high - low > 1;) {
        const unsigned middle = (low + high) / 2;
        if (blocks.first[middle] <= blockIdx.x)
            low = middle;
        else
            high = middle;
    }
    return low;
}

static __device__ void update_element(const cz_update &u, float grad, float &master, float &avg,
                                      float &avg_sq)
{
    grad *= u.grad_factor;
    if (u.has_l2_decay)
        grad += master * u.l2_decay;
    avg = cz_unify_nan(avg * u.beta1 + grad * u.one_minus_beta1);
    avg_sq = cz_unify_nan(avg_sq * u.beta2 + grad * u.one_minus_beta2 * grad);
    if (u.moves_weights)
        master = cz_unify_nan(master * u.shrink - avg / (sqrtf(avg_sq) + u.eps) * u.step_size);
}

static __device__ void update_pack(const cz_update &update, size_t index)
{
    const size_t n_left = update.numel - index;
    cz_floats grad, master, avg, avg_sq;
    cz_load(master, update.master + index, n_left);
    cz_load(avg, update.exp_avg + index, n_left);
    cz_load(avg_sq, update.exp_avg_sq + index, n_left);
    cz_load_exact(grad, update.grad, update.grad_dtype, index, n_left);
    for (size_t k = 0; k < CZ_PACK; k++)
        update_element(update, grad[k], master[k], avg[k], avg_sq[k]);
    cz_store(update.master + index, master, n_left);
    cz_store(update.exp_avg + index, avg, n_left);
    cz_store(update.exp_avg_sq + index, avg_sq, n_left);
    if (update.weight_dtype != CZ_FP32)
        cz_store_exact(update.weight, update.weight_dtype, index, master, n_left);
}

static __global__ void __launch_bounds__(CZ_BATCH_THREADS) adamw_kernel(const cz_adamw_batch batch)
{
    const unsigned segment = find_segment(batch.blocks);
    const cz_update update = batch.updates[segment];
    const size_t begin = (blockIdx.x - batch.blocks.first[segment]) * CZ_BATCH_TILE_NUMEL;
    for (size_t i = begin + threadIdx.x * CZ_PACK;
         i < begin + CZ_BATCH_TILE_NUMEL && i < update.numel; i += SWEEP_NUMEL)
        update_pack(update, i);
}

template <cz_dtype WEIGHT_DTYPE>
static __global__ void __launch_bounds__(CZ_BATCH_THREADS)
    adamw_8bit_kernel(const cz_adamw_batch batch)
{
    const unsigned segment = find_segment(batch.blocks);
    const cz_update update = batch.updates[segment];
    const size_t begin = (blockIdx.x - batch.blocks.first[segment]) * CZ_BATCH_TILE_NUMEL;
    const size_t end = min(begin + CZ_BATCH_TILE_NUMEL, update.numel);
    const uintptr_t addresses =
        uintptr_t(update.grad) | uintptr_t(update.weight) | uintptr_t(update.master);
    if (end - begin == CZ_BATCH_TILE_NUMEL && addresses % alignof(uint4) == 0) {
#pragma unroll 1
        for (unsigned i = threadIdx.x * CZ_PACK; i < CZ_BATCH_TILE_NUMEL; i += SWEEP_NUMEL)
            cz_update_8bit_pack<WEIGHT_DTYPE, true>(update, begin + i);
        return;
    }
    /* A warp stays together to the segment's end, since its threads share the blocks' scales. */
    const size_t in_warp = threadIdx.x % CZ_WARP * CZ_PACK;
    for (size_t i = begin + threadIdx.x * CZ_PACK; i - in_warp < end; i += SWEEP_NUMEL)
        cz_update_8bit_pack<WEIGHT_DTYPE, false>(update, i);
}

static auto choose_adamw_kernel(const cz_update &update)
{
    if (!update.blocks)
        return adamw_kernel;
    if (update.weight_dtype == CZ_FP32)
        return adamw_8bit_kernel<CZ_FP32>;
    return update.weight_dtype == CZ_BF16 ? adamw_8bit_kernel<CZ_BF16> : adamw_8bit_kernel<CZ_FP16>;
}

cz_status cz_launch_adamw(const cz_device *device, const cz_adamw_batch *batch, cz_error *err)
{
    const unsigned n_blocks = batch->blocks.first[batch->blocks.n_segments];
    const cz_launch launch{device, device->stream, n_blocks, CZ_BATCH_THREADS, "the AdamW kernel"};
    return n_blocks > 0 ? launch(err, choose_adamw_kernel(batch->updates[0]), *batch) : CZ_OK;
}

/* In double precision no float's square overflows or vanishes, and neither does their sum. */
template <typename T>
static __global__ void __launch_bounds__(CZ_BATCH_THREADS)
    squares_kernel(const cz_squares_batch batch)
{
    const unsigned segment = find_segment(batch.blocks);
    const unsigned first = batch.blocks.first[segment];
    const size_t stride = (batch.blocks.first[segment + 1] - first) * SWEEP_NUMEL;
    const size_t numel = batch.numels[segment];
    const T *grads = static_cast<const T *>(batch.grads[segment]);
    double sum = 0;
    const auto fetch = [&](size_t i) { return cz_fetch(grads + i, numel - i); };
    const auto add_squares = [&](const cz_floats &values, size_t) {
        for (const double value : values)
            sum = fma(value, value, sum);
    };
    cz_sweep((blockIdx.x - first) * SWEEP_NUMEL + threadIdx.x * CZ_PACK, stride, numel, fetch,
             add_squares);
    sum = cz_block_reduce(sum, cz_plus{});
    if (threadIdx.x == 0)
        batch.block_sums[blockIdx.x] = sum;
}

/* One warp a segment. */
static __global__ void __launch_bounds__(CZ_WARP)
    total_kernel(const cz_batch_blocks blocks, const double *block_sums, double *sums)
{
    double sum = 0;
    for (unsigned block = blocks.first[blockIdx.x] + threadIdx.x;
         block < blocks.first[blockIdx.x + 1]; block += CZ_WARP)
        sum += block_sums[block];
    sum = cz_warp_reduce(sum, cz_plus{});
    if (threadIdx.x == 0)
        sums[blockIdx.x] = sum;
}

cz_status cz_launch_squares(const cz_device *device, const cz_squares_batch *batch, cz_error *err)
{
    const char *what = "the gradient norm's kernel";
    const cz_batch_blocks &blocks = batch->blocks;
    const unsigned n_blocks = blocks.first[blocks.n_segments];
    const cz_launch squares{device, device->stream, n_blocks, CZ_BATCH_THREADS, what};
    const cz_launch totals{device, device->stream, blocks.n_segments, CZ_WARP, what};
    if (n_blocks > 0)
        CZ_TRY(cz_with_type(batch->dtype, [&](auto zero) {
            return squares(err, squares_kernel<decltype(zero)>, *batch);
        }));
    return totals(err, total_kernel, blocks, batch->block_sums, batch->sums);
}
