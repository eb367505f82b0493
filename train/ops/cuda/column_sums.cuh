/* Sums over the tokens, for the gradients of biases and norms, in an order that only the sizes
 * decide. A block takes a band of columns and a slice of the lines. Of a band's blocks, the one
 * that ends last adds up the slices. The grid is [bands, slices, sums]. */
#ifndef CZ_TRAIN_OPS_CUDA_COLUMN_SUMS_CUH
#define CZ_TRAIN_OPS_CUDA_COLUMN_SUMS_CUH

#include "train/ops/cuda/lines.cuh"

constexpr size_t CZ_BAND_PACKS = CZ_BAND_COLUMNS / CZ_PACK;
constexpr size_t CZ_BAND_LINES = CZ_OP_THREADS / CZ_BAND_PACKS; /* A block takes so many at once. */

inline cz_launch cz_launch_bands(const cz_ops_context *gpu, size_t n_lines, size_t width,
                                 size_t n_sums, const char *what)
{
    const size_t n_bands = cz_divide_up(width, CZ_BAND_COLUMNS);
    const size_t max_slices = cz_max(CZ_MAX_SLICED_BLOCKS / (n_bands * n_sums), 1);
    const size_t n_rounds = cz_divide_up(n_lines, max_slices * CZ_BAND_LINES);
    const dim3 grid(static_cast<unsigned>(n_bands),
                    static_cast<unsigned>(cz_divide_up(n_lines, n_rounds * CZ_BAND_LINES)),
                    static_cast<unsigned>(n_sums));
    return cz_launch_blocks(gpu, grid, CZ_OP_THREADS, what);
}

/* Where the thread's pack starts, which may be past the last column. */
__device__ inline size_t cz_band_column()
{
    return blockIdx.x * CZ_BAND_COLUMNS + threadIdx.x % CZ_BAND_PACKS * CZ_PACK;
}

__device__ inline size_t cz_first_line()
{
    return blockIdx.y * CZ_BAND_LINES + threadIdx.x / CZ_BAND_PACKS;
}

__device__ inline size_t cz_line_step()
{
    return gridDim.y * CZ_BAND_LINES;
}

/* All threads call it. The first ones get the sums of the band's columns. */
__device__ inline float cz_band_reduce(const cz_floats &sums)
{
    __shared__ float of_threads[CZ_PACK][CZ_OP_THREADS + 1]; /* The odd length spreads the banks. */
    for (size_t i = 0; i < CZ_PACK; i++)
        of_threads[i][threadIdx.x] = sums[i];
    __syncthreads();
    float sum = 0;
    for (size_t line = 0; line < CZ_BAND_LINES && threadIdx.x < CZ_BAND_COLUMNS; line++)
        sum += of_threads[threadIdx.x % CZ_PACK][line * CZ_BAND_PACKS + threadIdx.x / CZ_PACK];
    return sum;
}

struct cz_column_sums {
    size_t width;
    unsigned *counts;
    float *partials; /* [sums, bands, slices, CZ_BAND_COLUMNS] */

    cz_column_sums(const cz_ops_context *gpu, size_t n_columns)
        : width(n_columns), counts(gpu->counts), partials(gpu->partial_sums)
    {
    }

    /* Leaves the block's sum for the others. If they have all left theirs, returns true, and the
     * total in `sum`. */
    __device__ bool join_slices(float &sum) const
    {
        const size_t band = blockIdx.z * gridDim.x + blockIdx.x;
        float *slices = partials + band * gridDim.y * CZ_BAND_COLUMNS;
        const unsigned last = gridDim.y - 1;
        if (threadIdx.x < CZ_BAND_COLUMNS) {
            slices[blockIdx.y * CZ_BAND_COLUMNS + threadIdx.x] = sum;
            __threadfence();
        }
        __syncthreads();
        if (!__syncthreads_or(threadIdx.x == 0 && atomicInc(&counts[band], last) == last))
            return false;
        __threadfence();

        cz_floats sums = {};
        for (size_t slice = threadIdx.x / CZ_BAND_PACKS; slice <= last; slice += CZ_BAND_LINES) {
            const float *pack =
                slices + slice * CZ_BAND_COLUMNS + cz_band_column() % CZ_BAND_COLUMNS;
            for (size_t i = 0; i < CZ_PACK; i++)
                sums[i] += __ldcg(pack + i); /* Past the cache that is this multiprocessor's own. */
        }
        sum = cz_band_reduce(sums);
        return true;
    }

    /* All threads call it once, each with the sums of its own lines. `out` is of T. */
    template <typename T> __device__ void collect(const cz_floats &sums, cz_gradient out) const
    {
        if (!out.data)
            return;
        float sum = cz_band_reduce(sums);
        if (gridDim.y > 1 && !join_slices(sum))
            return;
        const size_t column = blockIdx.x * CZ_BAND_COLUMNS + threadIdx.x;
        if (threadIdx.x >= CZ_BAND_COLUMNS || column >= width)
            return;
        T &element = static_cast<T *>(out.data)[column];
        cz_narrow(element, out.add ? cz_widen(element) + sum : sum);
    }
};

#endif
