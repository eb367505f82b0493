#include "core/comm/nccl/sum.h"

#include "core/device/cuda/exact.cuh"

constexpr unsigned N_THREADS = 256;
constexpr size_t TILE_NUMEL = 4 * N_THREADS * CZ_PACK;

static __device__ void load_terms(cz_floats &values, const cz_cuda_terms &job, size_t rank,
                                  size_t i)
{
    if (rank == job.rank)
        cz_load_exact(values, job.own, job.own_dtype, i, job.numel - i);
    else
        cz_load_exact(values, job.received, job.received_dtype, rank * job.numel + i,
                      job.numel - i);
}

static __global__ void __launch_bounds__(N_THREADS) sum_kernel(const cz_cuda_terms job)
{
    const size_t begin = blockIdx.x * TILE_NUMEL;
    for (size_t i = begin + threadIdx.x * CZ_PACK; i < begin + TILE_NUMEL && i < job.numel;
         i += N_THREADS * CZ_PACK) {
        cz_floats totals;
        cz_floats values;
        load_terms(totals, job, 0, i);
        for (size_t rank = 1; rank < job.n_ranks; rank++) {
            load_terms(values, job, rank, i);
            for (size_t k = 0; k < CZ_PACK; k++)
                totals[k] += values[k];
        }
        if (job.add)
            cz_load_exact(values, job.sum, job.sum_dtype, i, job.numel - i);
        for (size_t k = 0; k < CZ_PACK; k++)
            totals[k] = cz_unify_nan(job.add ? values[k] + totals[k] : totals[k]);
        cz_store_exact(job.sum, job.sum_dtype, i, totals, job.numel - i);
    }
}

cz_status cz_cuda_sum_terms(const cz_device *device, const cz_cuda_terms *terms, cz_stream *stream,
                            cz_error *err)
{
    const size_t n_tiles = (terms->numel + TILE_NUMEL - 1) / TILE_NUMEL;
    if (n_tiles == 0)
        return CZ_OK;
    const dim3 grid(static_cast<unsigned>(n_tiles));
    const cz_launch launch{device, stream, grid, N_THREADS, "the sum over the ranks"};
    return launch(err, sum_kernel, *terms);
}
