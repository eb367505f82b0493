#include "train/ops/cuda/column_sums.cuh"

extern "C" {
#include "train/ops/cuda/sums.h"
}

namespace
{

template <typename From, typename To>
__global__ void sum_lines(cz_line_sums args, cz_column_sums columns)
{
    const size_t column = cz_band_column();
    const From *first = static_cast<const From *>(args.lines) + blockIdx.z * args.stride + column;
    const cz_gradient out = blockIdx.z == 0 ? args.outs[0] : args.outs[1];
    cz_floats sums = {};
    const auto fetch = [&](size_t line) {
        return cz_fetch(first + line * args.n_outs * args.stride, args.width - column);
    };
    const auto add = [&](const cz_floats &values, size_t) { cz_add_to(sums, values); };
    if (out.data && column < args.width)
        cz_sweep(cz_first_line(), cz_line_step(), args.n_lines, fetch, add);
    for (float &sum : sums)
        sum *= args.factor;
    columns.collect<To>(sums, out);
}

struct all_partial_sums {
    cz_partial_sums sums[CZ_MAX_PARTIAL_SUMS];
};

/* The grid's y chooses the output. */
template <typename T> __global__ void sum_partials(const all_partial_sums all)
{
    const cz_partial_sums args = all.sums[blockIdx.y];
    const size_t first = cz_item() * CZ_PACK;
    if (first >= args.numel)
        return;
    const size_t n_left = args.numel - first;
    T *out = static_cast<T *>(args.out.data) + first;
    cz_floats sums = {};
    cz_sweep(
        0, 1, args.n_partials,
        [&](size_t i) { return cz_fetch(args.partials + i * args.numel + first, n_left); },
        [&](const cz_floats &values, size_t) { cz_add_to(sums, values); });
    for (float &sum : sums)
        sum *= args.factor;
    if (args.out.add)
        cz_load_add(sums, out, n_left);
    cz_store(out, sums, n_left);
}

__global__ void sum_losses(double *sum, const double *losses, size_t count)
{
    double partial = 0;
    for (size_t i = threadIdx.x; i < count; i += blockDim.x)
        partial += losses[i];
    const double total = cz_block_reduce(partial, cz_plus{});
    if (threadIdx.x == 0)
        *sum = total;
}

} // namespace

cz_status cz_sum_lines(const cz_ops_context *gpu, const cz_line_sums *sums, cz_error *err)
{
    const cz_launch launch =
        cz_launch_bands(gpu, sums->n_lines, sums->width, sums->n_outs, "a sum over the tokens");
    return cz_with_type(sums->dtype, [&](auto from) {
        return cz_with_type(sums->out_dtype, [&](auto to) {
            return launch(err, sum_lines<decltype(from), decltype(to)>, *sums,
                          cz_column_sums(gpu, sums->width));
        });
    });
}

cz_status cz_sum_partials(const cz_ops_context *gpu, const cz_partial_sums *sums, size_t count,
                          cz_error *err)
{
    all_partial_sums all = {};
    size_t numel = 0;
    for (size_t i = 0; i < count; i++) {
        all.sums[i] = sums[i];
        numel = cz_max(numel, sums[i].numel);
    }
    /* Small blocks spread a short array's loads over the multiprocessors. */
    const dim3 grid(static_cast<unsigned>(cz_divide_up(numel, 2 * CZ_WARP * CZ_PACK)),
                    static_cast<unsigned>(count));
    const cz_launch launch = cz_launch_blocks(gpu, grid, 2 * CZ_WARP, "a sum over the blocks");
    return cz_with_type(gpu->dtype,
                        [&](auto zero) { return launch(err, sum_partials<decltype(zero)>, all); });
}

cz_status cz_sum_losses(const cz_ops_context *gpu, double *sum, const double *losses, size_t count,
                        cz_error *err)
{
    const cz_launch launch = cz_launch_blocks(gpu, dim3(1), CZ_OP_THREADS, "summing the losses");
    return launch(err, sum_losses, sum, losses, count);
}
