#include "optim/blocks.h"

#include <assert.h>

#include "core/dtype.h"
#include "optim/float_environment.h"
#include "optim/lane.h"

#include "optim/codes.h"

static_assert(sizeof(cz_state_block) == 104, "a block has no padding");

#define NEAREST_MOMENT (1U << (MOMENT_SHIFT - 1)) /* In place of noise. */

/* The loops below take whole blocks, so that the compiler vectorizes them. */

LANEWISE void unpack_masters(const cz_state_block *block, const uint16_t *weights, cz_dtype dtype,
                             float *restrict dst)
{
    for (size_t i = 0; i < CZ_BLOCK_NUMEL; i++) {
        /* A tie moves by the least amount towards its weight, which need not be the even one. */
        const words is_tie = block->residual[i] == INT8_MIN;
        dst[i] = as_vec(decode_master(weights[i], (words)block->residual[i], dtype) + is_tie);
    }
}

/* `weights` are the rounded values. */
LANEWISE void pack_residuals(cz_state_block *restrict block, const uint16_t *weights,
                             cz_dtype dtype, const float *src)
{
    const uint32_t shift = master_shift(dtype);
    for (size_t i = 0; i < CZ_BLOCK_NUMEL; i++) {
        const words magnitude = magnitude_of(as_words(src[i]));
        const words code = (master_level(as_words(src[i]), dtype) + (1U << (shift - 1))) >> shift;
        const words residual = words_min(code - ((words)weights[i] << 8), INT8_MAX);
        block->residual[i] = (int8_t)words_if_above(magnitude, INFINITY_BITS, 0, residual);
    }
}

/* A NaN becomes 0, and an infinity the largest moment. */
static inline words finite_moment(float value)
{
    const words magnitude = magnitude_of(as_words(value));
    const words cut = words_min(magnitude, MAX_MOMENT_BITS) | (as_words(value) & SIGN_BIT);
    return words_if_above(magnitude, INFINITY_BITS, 0, cut);
}

static words find_scale(const words *moments, uint32_t n_binades)
{
    int32_t top = 0;
    for (size_t i = 0; i < CZ_BLOCK_NUMEL; i++) {
        const int32_t magnitude = (int32_t)magnitude_of(moments[i]);
        top = magnitude > top ? magnitude : top;
    }
    return scale_for((words)top + NEAREST_MOMENT, n_binades);
}

static void pack_avg(cz_state_block *restrict block, const float *src)
{
    words moments[CZ_BLOCK_NUMEL];
    for (size_t i = 0; i < CZ_BLOCK_NUMEL; i++)
        moments[i] = finite_moment(src[i]);
    const words scale = find_scale(moments, AVG_BINADES);
    block->exp_avg_scale = as_vec(scale);
    for (size_t i = 0; i < CZ_BLOCK_NUMEL; i++)
        block->exp_avg[i] = (int8_t)encode_avg(moments[i], scale, NEAREST_MOMENT);
}

static void pack_avg_sq(cz_state_block *restrict block, const float *src)
{
    words moments[CZ_BLOCK_NUMEL];
    for (size_t i = 0; i < CZ_BLOCK_NUMEL; i++)
        moments[i] = words_max(finite_moment(src[i]), 0);
    const words scale = find_scale(moments, AVG_SQ_BINADES);
    block->exp_avg_sq_scale = as_vec(scale);
    for (size_t i = 0; i < CZ_BLOCK_NUMEL; i++)
        block->exp_avg_sq[i] = (uint8_t)encode_avg_sq(moments[i], scale, NEAREST_MOMENT);
}

static void pack_block(cz_state_block *block, const uint16_t *weights, cz_dtype dtype, cz_role role,
                       const float *src)
{
    if (role == CZ_ROLE_EXP_AVG)
        pack_avg(block, src);
    else if (role == CZ_ROLE_EXP_AVG_SQ)
        pack_avg_sq(block, src);
    else if (dtype == CZ_BF16)
        pack_residuals(block, weights, CZ_BF16, src);
    else
        pack_residuals(block, weights, CZ_FP16, src);
}

static void unpack_block(const cz_state_block *block, const uint16_t *weights, cz_dtype dtype,
                         cz_role role, float *restrict dst)
{
    if (role == CZ_ROLE_EXP_AVG) {
        for (size_t i = 0; i < CZ_BLOCK_NUMEL; i++)
            dst[i] = as_vec(decode_avg((words)block->exp_avg[i], as_words(block->exp_avg_scale)));
    } else if (role == CZ_ROLE_EXP_AVG_SQ) {
        for (size_t i = 0; i < CZ_BLOCK_NUMEL; i++)
            dst[i] = as_vec(decode_avg_sq(block->exp_avg_sq[i], as_words(block->exp_avg_sq_scale)));
    } else if (dtype == CZ_BF16) {
        unpack_masters(block, weights, CZ_BF16, dst);
    } else {
        unpack_masters(block, weights, CZ_FP16, dst);
    }
}

/* The weights from `begin` on, or NULL for a role that has none. */
static const uint16_t *weights_at(const cz_packed_state *state, cz_role role, size_t begin)
{
    return role == CZ_ROLE_WEIGHT ? (const uint16_t *)state->weights + begin : NULL;
}

/* A block that its tensor does not fill, padded with zeros. */
typedef struct last_block {
    size_t begin;
    size_t numel;
    uint16_t weights[CZ_BLOCK_NUMEL];
    float values[CZ_BLOCK_NUMEL];
} last_block;

static last_block find_last_block(const cz_packed_state *state, cz_role role)
{
    last_block last = {.numel = state->numel % CZ_BLOCK_NUMEL};
    last.begin = state->numel - last.numel;
    if (role == CZ_ROLE_WEIGHT && last.numel > 0)
        memcpy(last.weights, weights_at(state, role, last.begin), last.numel * sizeof(uint16_t));
    return last;
}

void cz_unpack_state(const cz_packed_state *state, cz_role role, float *dst)
{
    const cz_dtype dtype = state->weight_dtype;
    if (role == CZ_ROLE_WEIGHT && dtype == CZ_FP32) {
        cz_convert(dst, CZ_FP32, state->weights, CZ_FP32, state->numel);
        return;
    }
    const fenv_t callers_environment = cz_use_default_floats();
    last_block last = find_last_block(state, role);
    const cz_state_block *block = state->blocks;
    for (size_t i = 0; i < last.begin; i += CZ_BLOCK_NUMEL)
        unpack_block(block++, weights_at(state, role, i), dtype, role, dst + i);
    if (last.numel > 0) {
        unpack_block(block, last.weights, dtype, role, last.values);
        memcpy(dst + last.begin, last.values, last.numel * sizeof *dst);
    }
    fesetenv(&callers_environment);
}

void cz_pack_state(const cz_packed_state *state, cz_role role, const float *src)
{
    const cz_dtype dtype = state->weight_dtype;
    if (role == CZ_ROLE_WEIGHT) {
        cz_convert(state->weights, dtype, src, CZ_FP32, state->numel);
        if (dtype == CZ_FP32)
            return;
    }
    const fenv_t callers_environment = cz_use_default_floats();
    last_block last = find_last_block(state, role);
    cz_state_block *block = state->blocks;
    for (size_t i = 0; i < last.begin; i += CZ_BLOCK_NUMEL)
        pack_block(block++, weights_at(state, role, i), dtype, role, src + i);
    if (last.numel > 0) {
        memcpy(last.values, src + last.begin, last.numel * sizeof *src);
        pack_block(block, last.weights, dtype, role, last.values);
    }
    fesetenv(&callers_environment);
}
