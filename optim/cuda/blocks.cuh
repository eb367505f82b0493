/* A thread's part of the update of 8-bit state: one pack, so that four threads share a block. */
#ifndef CZ_OPTIM_CUDA_BLOCKS_CUH
#define CZ_OPTIM_CUDA_BLOCKS_CUH

#include "core/device/cuda/exact.cuh"
#include "optim/cuda/lanes.cuh"

#include "optim/block_arithmetic.h"

/* A pack's codes of one role move as one word, as do a block's two scales. */
__device__ inline uint2 cz_fetch_word(const void *src, bool exists)
{
    return exists ? *static_cast<const uint2 *>(src) : uint2{};
}

/* The bytes as T, widened. */
template <typename T> __device__ words cz_codes_in(uint2 word)
{
    return words::of(
        [&](unsigned k) { return int32_t{T((k < 4 ? word.x : word.y) >> k % 4 * 8)}; });
}

/* The low bytes of four lanes. */
__device__ inline uint32_t cz_low_bytes(const uint32_t *lanes)
{
    return __byte_perm(__byte_perm(lanes[0], lanes[1], 0x40), __byte_perm(lanes[2], lanes[3], 0x40),
                       0x5410);
}

__device__ inline void cz_store_codes(void *dst, const words &codes)
{
    *static_cast<uint2 *>(dst) = {cz_low_bytes(codes.at), cz_low_bytes(codes.at + 4)};
}

/* A 16-bit weight that cz_load() and cz_store() carry as it is, in the low bits of a float. */
struct cz_raw_weight {
    uint16_t bits;
};

__device__ inline float cz_widen(cz_raw_weight weight)
{
    return __uint_as_float(weight.bits);
}

__device__ inline void cz_narrow(cz_raw_weight &dst, float value)
{
    dst.bits = static_cast<uint16_t>(__float_as_uint(value));
}

/* cz_load(). IS_WHOLE promises an aligned pack. That leaves no other way of loading, for whose sake
 * a thread would wait for one array before it asks for the next. */
template <bool IS_WHOLE, typename T> __device__ vec cz_load_lanes(const T *src, size_t n_left)
{
    vec values;
    if constexpr (IS_WHOLE) {
        const cz_pack<T> pack = *reinterpret_cast<const cz_pack<T> *>(src);
        cz_unpack(values.at, pack);
    } else {
        cz_load(values.at, src, n_left);
    }
    return values;
}

/* No NaN's payload reaches 8-bit state, so CUDA's own conversions will do. */
template <bool IS_WHOLE>
__device__ vec cz_load_grad(const cz_update &u, size_t index, size_t n_left)
{
    if (u.grad_dtype == CZ_BF16)
        return cz_load_lanes<IS_WHOLE>(static_cast<const cz_exact_bf16 *>(u.grad) + index, n_left);
    if (u.grad_dtype == CZ_FP16)
        return cz_load_lanes<IS_WHOLE>(static_cast<const __half *>(u.grad) + index, n_left);
    return cz_load_lanes<IS_WHOLE>(static_cast<const float *>(u.grad) + index, n_left);
}

/* All of a warp must call it. */
__device__ inline uint32_t cz_largest_in_block(const words &x)
{
    int32_t largest = words_largest(x);
    for (unsigned distance = 1; distance < CZ_BLOCK_NUMEL / CZ_PACK; distance *= 2)
        largest = max(largest, __shfl_xor_sync(CZ_ALL_LANES, largest, distance));
    return uint32_t(largest);
}

/* All of a warp must call it, with packs that follow each other. Past the segment's end, elements
 * count as zeros. IS_WHOLE promises that the warp has none there, and that its packs are aligned.
 */
template <cz_dtype WEIGHT_DTYPE, bool IS_WHOLE>
__device__ void cz_update_8bit_pack(const cz_update &u, size_t index)
{
    constexpr bool IS_SPLIT = WEIGHT_DTYPE != CZ_FP32;
    const size_t n_left = IS_WHOLE ? CZ_PACK : u.numel - min(index, u.numel);
    const size_t first = n_left > 0 ? index : 0;
    const auto in_block = static_cast<unsigned>(index % CZ_BLOCK_NUMEL);
    const bool has_block = IS_WHOLE || index - in_block < u.numel;
    cz_state_block &block = u.blocks[has_block ? index / CZ_BLOCK_NUMEL : 0];
    auto *const raw_weights = static_cast<cz_raw_weight *>(u.weight);

    const uint2 old_scales = cz_fetch_word(&block, has_block);
    const uint2 avg = cz_fetch_word(block.exp_avg + in_block, has_block);
    const uint2 avg_sq = cz_fetch_word(block.exp_avg_sq + in_block, has_block);
    const uint2 residual = cz_fetch_word(block.residual + in_block, has_block && IS_SPLIT);
    adam_state state;
    if constexpr (IS_SPLIT)
        state.master = cz_load_lanes<IS_WHOLE>(raw_weights + first, n_left);
    else
        state.master = cz_load_lanes<IS_WHOLE>(u.master + first, n_left);
    const vec grad = cz_load_grad<IS_WHOLE>(u, first, n_left);

    if constexpr (IS_SPLIT)
        state.master = as_vec(
            decode_master(as_words(state.master), cz_codes_in<int8_t>(residual), WEIGHT_DTYPE));
    state.avg = as_vec(decode_avg(cz_codes_in<int8_t>(avg), words_of(old_scales.x)));
    state.avg_sq = as_vec(decode_avg_sq(cz_codes_in<uint8_t>(avg_sq), words_of(old_scales.y)));
    state = advance_moments(&u, state, grad);

    const words indices = words::of([&](unsigned k) { return in_block + k; });
    const words noise = noise_at(block_hash(&u, index / CZ_BLOCK_NUMEL), indices);
    const uint2 scales = {
        scale_for(cz_largest_in_block(magnitude_of(as_words(state.avg)) + noise), AVG_BINADES),
        scale_for(cz_largest_in_block(as_words(state.avg_sq) + noise), AVG_SQ_BINADES)};
    __syncwarp(); /* The block's other threads have read its old scales. */
    if (!has_block)
        return;
    if (in_block == 0)
        *reinterpret_cast<uint2 *>(&block) = scales;
    cz_store_codes(block.exp_avg + in_block,
                   encode_avg(as_words(state.avg), words_of(scales.x), noise));
    cz_store_codes(block.exp_avg_sq + in_block,
                   encode_avg_sq(as_words(state.avg_sq), words_of(scales.y), noise));
    if (!u.moves_weights)
        return;

    const vec master = moved_master(&u, state);
    if constexpr (IS_SPLIT) {
        const split_master split = encode_master(as_words(master), WEIGHT_DTYPE, noise);
        cz_store(raw_weights + first, as_vec(split.weight).at, n_left);
        cz_store_codes(block.residual + in_block, split.residual);
    } else {
        const vec unified = vec::of([&](unsigned k) { return cz_unify_nan(master.at[k]); });
        cz_store(u.master + first, unified.at, n_left);
    }
}

#endif
