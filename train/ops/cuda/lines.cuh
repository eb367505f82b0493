/* What the ops' kernels share. Most give a block to each line of a matrix, and its threads take
 * turns at the line's packs. */
#ifndef CZ_TRAIN_OPS_CUDA_LINES_CUH
#define CZ_TRAIN_OPS_CUDA_LINES_CUH

#include "core/device/cuda/kernel.cuh"

extern "C" {
#include "train/ops/cuda/entries.h"
#include "train/ops/dropout.h"
}

constexpr unsigned CZ_MAX_LINE_THREADS = 512;
constexpr unsigned CZ_OP_THREADS = 256; /* In the blocks of other kernels. */

/* cz_with_type(), whose `body` also gets a second value: a float, or else of that type again. */
template <typename Body> cz_status cz_with_types(cz_dtype dtype, bool second_is_fp32, Body body)
{
    return cz_with_type(
        dtype, [&](auto zero) { return second_is_fp32 ? body(zero, float{}) : body(zero, zero); });
}

inline cz_launch cz_launch_blocks(const cz_ops_context *gpu, dim3 grid, size_t n_threads,
                                  const char *what)
{
    return {gpu->device, gpu->device->stream, grid, dim3(static_cast<unsigned>(n_threads)), what};
}

inline cz_launch cz_launch_lines(const cz_ops_context *gpu, size_t n_lines, size_t width,
                                 const char *what)
{
    const size_t n_packs = cz_divide_up(width, CZ_PACK);
    const size_t n_rounds = cz_divide_up(n_packs, CZ_MAX_LINE_THREADS);
    const size_t n_threads = cz_round_up(cz_divide_up(n_packs, n_rounds), CZ_WARP);
    return cz_launch_blocks(gpu, dim3(static_cast<unsigned>(n_lines)), n_threads, what);
}

__device__ inline size_t cz_first_column()
{
    return threadIdx.x * CZ_PACK;
}

__device__ inline size_t cz_column_step()
{
    return blockDim.x * CZ_PACK;
}

/* At least `count` threads, which cz_item() numbers. */
inline cz_launch cz_launch_items(const cz_ops_context *gpu, size_t count, const char *what)
{
    const dim3 grid(static_cast<unsigned>(cz_divide_up(count, CZ_OP_THREADS)));
    return cz_launch_blocks(gpu, grid, CZ_OP_THREADS, what);
}

__device__ inline size_t cz_item()
{
    return static_cast<size_t>(blockIdx.x) * blockDim.x + threadIdx.x;
}

/* cz_load() at element `start` of an array that is fp32 or else of T. */
template <typename T>
__device__ void cz_load_either(cz_floats &values, const void *array, bool is_fp32, size_t start,
                               size_t n_left)
{
    if (is_fp32)
        cz_load(values, static_cast<const float *>(array) + start, n_left);
    else
        cz_load(values, static_cast<const T *>(array) + start, n_left);
}

/* The block copies a line. */
template <typename To, typename From>
__device__ void cz_copy_line(To *dst, const From *src, size_t width)
{
    for (size_t column = cz_first_column(); column < width; column += cz_column_step()) {
        cz_floats values;
        cz_load(values, src + column, width - column);
        cz_store(dst + column, values, width - column);
    }
}

/* cz_fetch() at element `start` of an array of T. One that is NULL holds zeros. */
template <typename T>
__device__ cz_pack<T> cz_fetch_optional(const void *array, size_t start, size_t n_left)
{
    return array ? cz_fetch(static_cast<const T *>(array) + start, n_left) : cz_pack<T>{};
}

__device__ inline void cz_add_to(cz_floats &values, const cz_floats &terms)
{
    for (size_t i = 0; i < CZ_PACK; i++)
        values[i] += terms[i];
}

__device__ inline void cz_add_to(cz_floats &values, float term)
{
    for (float &value : values)
        value += term;
}

template <typename T> __device__ void cz_add_to(cz_floats &values, const cz_pack<T> &pack)
{
    cz_floats terms;
    cz_unpack(terms, pack);
    cz_add_to(values, terms);
}

/* values += up to a pack of the `n_left` elements at `src` */
template <typename T> __device__ void cz_load_add(cz_floats &values, const T *src, size_t n_left)
{
    cz_add_to(values, cz_fetch(src, n_left));
}

__device__ inline void cz_multiply_by(cz_floats &values, const cz_floats &factors)
{
    for (size_t i = 0; i < CZ_PACK; i++)
        values[i] *= factors[i];
}

__device__ inline void cz_multiply_by(cz_floats &values, float factor)
{
    for (float &value : values)
        value *= factor;
}

/* The mask of token `t`'s features. Without dropout, nothing is read or hashed. */
__device__ inline cz_mask cz_token_mask(cz_dropout_rule masks, const uint64_t *seeds, size_t t)
{
    return masks.threshold > 0 ? cz_mask_of(masks, seeds[t], 0) : cz_mask{};
}

/* Dropout, for the pack that starts at index `first`. It multiplies, so an overflow still shows. */
__device__ inline void cz_drop(cz_floats &values, cz_mask mask, size_t first)
{
    if (mask.threshold == 0)
        return;
    for (size_t i = 0; i < CZ_PACK; i++)
        values[i] *= cz_mask_keeps(mask, static_cast<uint32_t>(first + i)) ? mask.factor : 0.0F;
}

#endif
