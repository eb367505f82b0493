/* The vectors of optim/lane.h, as wide as a thread's pack. A test for rare values then takes one
 * branch for the pack, where single lanes would each pay for the code behind it. */
#ifndef CZ_OPTIM_CUDA_LANES_CUH
#define CZ_OPTIM_CUDA_LANES_CUH

#include "core/device/cuda/kernel.cuh"

template <typename T> struct cz_lanes {
    T at[CZ_PACK];

    /* Lane k gets `lane(k)`. */
    template <typename Lane> static __device__ __forceinline__ cz_lanes of(Lane lane)
    {
        cz_lanes result;
#pragma unroll
        for (unsigned k = 0; k < CZ_PACK; k++)
            result.at[k] = static_cast<T>(lane(k));
        return result;
    }
};

using vec = cz_lanes<float>;
using words = cz_lanes<uint32_t>;

#define CZ_LANE_OPERATOR(Lanes, Scalar, op)                                                        \
    __device__ __forceinline__ Lanes operator op(const Lanes &a, const Lanes &b)                   \
    {                                                                                              \
        return Lanes::of([&](unsigned k) { return a.at[k] op b.at[k]; });                          \
    }                                                                                              \
    __device__ __forceinline__ Lanes operator op(const Lanes &a, Scalar b)                         \
    {                                                                                              \
        return Lanes::of([&](unsigned k) { return a.at[k] op b; });                                \
    }

CZ_LANE_OPERATOR(vec, float, +)
CZ_LANE_OPERATOR(vec, float, -)
CZ_LANE_OPERATOR(vec, float, *)
CZ_LANE_OPERATOR(vec, float, /)
CZ_LANE_OPERATOR(words, uint32_t, +)
CZ_LANE_OPERATOR(words, uint32_t, -)
CZ_LANE_OPERATOR(words, uint32_t, *)
CZ_LANE_OPERATOR(words, uint32_t, &)
CZ_LANE_OPERATOR(words, uint32_t, |)
CZ_LANE_OPERATOR(words, uint32_t, <<)
CZ_LANE_OPERATOR(words, uint32_t, >>)

__device__ __forceinline__ vec vec_sqrt(const vec &x)
{
    return vec::of([&](unsigned k) { return sqrtf(x.at[k]); });
}

__device__ __forceinline__ words as_words(const vec &x)
{
    return words::of([&](unsigned k) { return __float_as_uint(x.at[k]); });
}

__device__ __forceinline__ vec as_vec(const words &bits)
{
    return vec::of([&](unsigned k) { return __uint_as_float(bits.at[k]); });
}

__device__ __forceinline__ words words_of(uint32_t value)
{
    return words::of([&](unsigned) { return value; });
}

__device__ __forceinline__ words words_min(const words &a, const words &b)
{
    return words::of([&](unsigned k) { return min(int32_t(a.at[k]), int32_t(b.at[k])); });
}

__device__ __forceinline__ words words_max(const words &a, const words &b)
{
    return words::of([&](unsigned k) { return max(int32_t(a.at[k]), int32_t(b.at[k])); });
}

__device__ __forceinline__ int32_t words_largest(const words &x)
{
    auto largest = int32_t(x.at[0]);
#pragma unroll
    for (unsigned k = 1; k < CZ_PACK; k++)
        largest = max(largest, int32_t(x.at[k]));
    return largest;
}

__device__ __forceinline__ bool words_any_above(const words &x, uint32_t limit)
{
    return words_largest(x) > int32_t(limit);
}

__device__ __forceinline__ words words_if_above(const words &x, uint32_t limit, const words &above,
                                                const words &other)
{
    return words::of(
        [&](unsigned k) { return int32_t(x.at[k]) > int32_t(limit) ? above.at[k] : other.at[k]; });
}

#endif
