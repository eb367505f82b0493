/* A thread's part of the update of 8-bit state: one pack, so that four lanes share a block. */
#ifndef CZ_OPTIM_CUDA_BLOCKS_CUH
#define CZ_OPTIM_CUDA_BLOCKS_CUH

#include "core/device/cuda/exact.cuh"
#include "optim/lane.h"

#include "optim/block_arithmetic.h"

/* A pack's codes of one role, which move as one word. */
template <typename T> struct alignas(CZ_PACK) cz_codes {
    T at[CZ_PACK];
};

template <typename T> __device__ cz_codes<T> cz_fetch_codes(const T *src, bool exists)
{
    const uint2 word = exists ? *reinterpret_cast<const uint2 *>(src) : uint2{};
    cz_codes<T> codes;
    memcpy(&codes, &word, sizeof codes);
    return codes;
}

template <typename T> __device__ void cz_store_codes(T *dst, const cz_codes<T> &codes)
{
    uint2 word;
    memcpy(&word, &codes, sizeof word);
    *reinterpret_cast<uint2 *>(dst) = word;
}

/* A 16-bit weight that cz_load() and cz_store() carry as it is, in the low bits of a float. */
struct cz_raw_weight {
    uint16_t bits;
};

__device__ inline float cz_widen(cz_raw_weight weight)
{
    return as_vec(weight.bits);
}

__device__ inline void cz_narrow(cz_raw_weight &dst, float value)
{
    dst.bits = static_cast<uint16_t>(as_words(value));
}

/* All lanes must call it. */
__device__ inline words cz_largest_in_block(words x)
{
    for (unsigned distance = 1; distance < CZ_BLOCK_NUMEL / CZ_PACK; distance *= 2)
        x = words_max(x, __shfl_xor_sync(CZ_ALL_LANES, x, distance));
    return x;
}

/* All lanes must call it. Past the segment's end, elements count as zeros. */
template <cz_dtype WEIGHT_DTYPE>
__device__ void cz_update_8bit_pack(const cz_update &u, size_t index)
{
    const size_t n_left = index < u.numel ? u.numel - index : 0;
    const auto in_block = static_cast<unsigned>(index % CZ_BLOCK_NUMEL);
    const bool has_block = index - in_block < u.numel;
    cz_state_block &block = u.blocks[has_block ? index / CZ_BLOCK_NUMEL : 0];
    const size_t first = n_left > 0 ? index : 0;
    auto *const raw_weights = static_cast<cz_raw_weight *>(u.weight);

    const uint2 old_scales = has_block ? *reinterpret_cast<const uint2 *>(&block) : uint2{};
    auto avg = cz_fetch_codes(block.exp_avg + in_block, has_block);
    auto avg_sq = cz_fetch_codes(block.exp_avg_sq + in_block, has_block);
    auto residual = cz_fetch_codes(block.residual + in_block, has_block && WEIGHT_DTYPE != CZ_FP32);
    cz_floats weights, grad;
    if (WEIGHT_DTYPE == CZ_FP32)
        cz_load(weights, u.master + first, n_left);
    else
        cz_load(weights, raw_weights + first, n_left);
    cz_load_exact(grad, u.grad, u.grad_dtype, first, n_left);

    const uint64_t hash = block_hash(&u, index / CZ_BLOCK_NUMEL);
    adam_state next[CZ_PACK];
    words avg_top = 0, avg_sq_top = 0;
#pragma unroll
    for (unsigned k = 0; k < CZ_PACK; k++) {
        adam_state old = {weights[k], as_vec(decode_avg(words(avg.at[k]), old_scales.x)),
                          as_vec(decode_avg_sq(avg_sq.at[k], old_scales.y))};
        if (WEIGHT_DTYPE != CZ_FP32)
            old.master =
                as_vec(decode_master(as_words(weights[k]), words(residual.at[k]), WEIGHT_DTYPE));
        next[k] = advance_moments(&u, old, grad[k]);
        const words noise = noise_at(hash, in_block + k);
        avg_top = words_max(avg_top, magnitude_of(as_words(next[k].avg)) + noise);
        avg_sq_top = words_max(avg_sq_top, as_words(next[k].avg_sq) + noise);
    }
    const uint2 scales = {scale_for(cz_largest_in_block(avg_top), AVG_BINADES),
                          scale_for(cz_largest_in_block(avg_sq_top), AVG_SQ_BINADES)};
    __syncwarp(); /* The other lanes have read the old scales. */
    if (!has_block)
        return;
#pragma unroll
    for (unsigned k = 0; k < CZ_PACK; k++) {
        const words noise = noise_at(hash, in_block + k);
        const float master = moved_master(&u, next[k]);
        const split_master split = encode_master(as_words(master), WEIGHT_DTYPE, noise);
        weights[k] = WEIGHT_DTYPE == CZ_FP32 ? cz_unify_nan(master) : as_vec(split.weight);
        residual.at[k] = int8_t(split.residual);
        avg.at[k] = int8_t(encode_avg(as_words(next[k].avg), scales.x, noise));
        avg_sq.at[k] = uint8_t(encode_avg_sq(as_words(next[k].avg_sq), scales.y, noise));
    }
    if (in_block == 0)
        *reinterpret_cast<uint2 *>(&block) = scales;
    cz_store_codes(block.exp_avg + in_block, avg);
    cz_store_codes(block.exp_avg_sq + in_block, avg_sq);
    if (u.moves_weights && WEIGHT_DTYPE == CZ_FP32) {
        cz_store(u.master + first, weights, n_left);
    } else if (u.moves_weights) {
        cz_store(raw_weights + first, weights, n_left);
        cz_store_codes(block.residual + in_block, residual);
    }
}

#endif
