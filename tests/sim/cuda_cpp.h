/* What nvcc adds to C++. Every .cu file gets this before its first line. */
#ifndef CZ_TESTS_SIM_CUDA_CPP_H
#define CZ_TESTS_SIM_CUDA_CPP_H

/* The names are NVIDIA's. NOLINTBEGIN(bugprone-reserved-identifier) */

/* A GPU's thread runs one block at a time. This must precede NVIDIA's headers, which would define
 * it as nothing. */
#define __shared__ static thread_local

#include <cuda_runtime.h>

#include <math.h>
#include <string.h>

#include <type_traits>

#include "tests/sim/kernels.h"
#include "tests/sim/ptx.h"

#undef __launch_bounds__
#define __launch_bounds__(...)

namespace sim {

template <typename T> const void *pointer_in(const T &argument)
{
    if constexpr (std::is_pointer_v<T>)
        return argument;
    else
        return nullptr;
}

template <typename... Parameters, typename... Arguments>
cudaError_t launch_kernel(const cudaLaunchConfig_t *config, void (*kernel)(Parameters...),
                          Arguments &&...arguments)
{
    static_assert((sizeof(Parameters) + ... + 0) <= 4096, "a kernel takes at most 4 KiB");
    const void *address = reinterpret_cast<const void *>(kernel);
    return [&](Parameters... values) {
        return launch(*config, address, [=] { kernel(values...); }, {pointer_in(values)...});
    }(arguments...);
}

template <typename To, typename From> To same_bits(From value)
{
    To result = {};
    memcpy(static_cast<void *>(&result), &value,
           sizeof(To) < sizeof value ? sizeof(To) : sizeof value);
    return result;
}

/* `source` counts within the caller's group of `width` lanes. Outside it, a lane keeps its value.
 */
template <typename T> T shuffle(unsigned mask, T value, unsigned source, unsigned width)
{
    static_assert(sizeof value <= sizeof(uint64_t), "a shuffle moves at most 8 bytes");
    const unsigned lane = own_lane();
    const unsigned from = source < width ? lane / width * width + source : lane;
    return same_bits<T>(exchange_in_warp(mask, same_bits<uint64_t>(value), from));
}

} // namespace sim

#define cudaLaunchKernelEx sim::launch_kernel

/* NVIDIA's header keeps these forms for nvcc. */
template <typename... Parameters>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Parameters...), cudaFuncAttribute name, int value)
{
    return cudaFuncSetAttribute(reinterpret_cast<const void *>(kernel), name, value);
}

template <typename... Parameters>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, void (*kernel)(Parameters...))
{
    return cudaFuncGetAttributes(attributes, reinterpret_cast<const void *>(kernel));
}

inline void __syncthreads(const char *file = __builtin_FILE(), int line = __builtin_LINE())
{
    sim::meet_block(false, file, line);
}

inline int __syncthreads_or(int vote, const char *file = __builtin_FILE(),
                            int line = __builtin_LINE())
{
    return sim::meet_block(vote != 0, file, line) > 0;
}

inline int __syncthreads_count(int vote, const char *file = __builtin_FILE(),
                               int line = __builtin_LINE())
{
    return static_cast<int>(sim::meet_block(vote != 0, file, line));
}

inline void __syncwarp(unsigned mask = ~0U)
{
    sim::vote_in_warp(mask, false);
}

inline unsigned __ballot_sync(unsigned mask, int vote)
{
    return sim::vote_in_warp(mask, vote != 0);
}

inline int __any_sync(unsigned mask, int vote)
{
    return sim::vote_in_warp(mask, vote != 0) != 0;
}

inline int __all_sync(unsigned mask, int vote)
{
    return sim::vote_in_warp(mask, vote == 0) == 0;
}

template <typename T> T __shfl_sync(unsigned mask, T value, int source, unsigned width = warpSize)
{
    return sim::shuffle(mask, value, static_cast<unsigned>(source) % width, width);
}

template <typename T> T __shfl_xor_sync(unsigned mask, T value, unsigned distance)
{
    return sim::shuffle(mask, value, sim::own_lane() ^ distance, warpSize);
}

template <typename T>
T __shfl_down_sync(unsigned mask, T value, unsigned distance, unsigned width = warpSize)
{
    return sim::shuffle(mask, value, sim::own_lane() % width + distance, width);
}

template <typename T>
T __shfl_up_sync(unsigned mask, T value, unsigned distance, unsigned width = warpSize)
{
    return sim::shuffle(mask, value, sim::own_lane() % width - distance, width);
}

template <typename T> T __ldg(const T *address)
{
    return *address;
}

template <typename T> T __ldcg(const T *address)
{
    return *address;
}

/* One thread of a GPU runs at a time, so these need nothing of the CPU. */
inline void __threadfence()
{
}

inline unsigned atomicInc(unsigned *address, unsigned limit)
{
    const unsigned old = *address;
    *address = old >= limit ? 0 : old + 1;
    return old;
}

inline void __stwb(uint4 *address, uint4 value)
{
    *address = value;
}

template <typename T> T min(T a, T b)
{
    return b < a ? b : a;
}

template <typename T> T max(T a, T b)
{
    return a < b ? b : a;
}

inline int __popc(unsigned bits)
{
    return __builtin_popcount(bits);
}

inline int __ffs(int bits)
{
    return __builtin_ffs(bits);
}

inline unsigned __umulhi(unsigned a, unsigned b)
{
    return static_cast<unsigned>(uint64_t{a} * b >> 32);
}

/* Byte n of the result is the one of y:x that the low 3 bits of the selector's nibble n name. */
inline unsigned __byte_perm(unsigned x, unsigned y, unsigned selector)
{
    const uint64_t bytes = uint64_t{y} << 32 | x;
    unsigned result = 0;
    for (unsigned n = 0; n < 4; n++)
        result |= static_cast<unsigned>(bytes >> (selector >> 4 * n & 7) * 8 & 0xff) << 8 * n;
    return result;
}

inline unsigned __float_as_uint(float value)
{
    return sim::same_bits<unsigned>(value);
}

inline float __uint_as_float(unsigned bits)
{
    return sim::same_bits<float>(bits);
}

inline float __fadd_rn(float a, float b)
{
    return a + b;
}

inline float __fsub_rn(float a, float b)
{
    return a - b;
}

inline float __fmul_rn(float a, float b)
{
    return a * b;
}

inline float __fdiv_rn(float a, float b)
{
    return a / b;
}

inline float __frcp_rn(float value)
{
    return 1.0F / value;
}

/* As on a GPU, the reciprocal of a divisor above 2^126 is 0. */
inline float __fdividef(float a, float b)
{
    return fabsf(b) > 0x1p126F ? a * (0.0F / b) : a / b;
}

/* glibc declares some of these names and exports none, so they cannot be functions. */
#define __fmaf_rn fmaf
#define __fsqrt_rn sqrtf
#define __expf expf
#define __logf logf
#define rsqrtf(value) (1.0F / sqrtf(value))

/* NOLINTEND(bugprone-reserved-identifier) */

#endif
