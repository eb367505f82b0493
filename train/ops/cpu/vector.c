/* Plain loops without calls or branches, which the compiler turns into vector code. */
#include "train/ops/cpu/vector.h"

#include <math.h>

#include "core/half.h"
#include "train/ops/activation.h"

/* exp(-60) is 1e-26: nothing beside 1, yet so far from the subnormals, which slow some CPUs down a
 * hundredfold, that multiples of it stay clear of them too. */
#define EXP_LIMIT 60.0F

/* exp(x) within 3e-7 of its value, after x is clamped to EXP_LIMIT on both sides. */
static inline float clamped_exp(float x)
{
    x = x < -EXP_LIMIT ? -EXP_LIMIT : x;
    x = x > EXP_LIMIT ? EXP_LIMIT : x;
    /* x = k ln(2) + r. The addition rounds k to a whole number, and leaves it in the low bits. */
    const float shifted = x * 1.44269504F + 0x1.8p23F;
    const float k = shifted - 0x1.8p23F;
    const float r = (x - k * 0.693359375F) + k * 2.12194440e-4F;
    const float tail = 1.0F / 24 + r * (1.0F / 120 + r * (1.0F / 720));
    const float series = 1 + r * (1 + r * (0.5F + r * (1.0F / 6 + r * tail)));
    return series * cz_bits_float((cz_float_bits(shifted) + 127) << 23);
}

static inline cz_gate sigmoid_gate(float x, cz_sigmoid_terms terms)
{
    const float value = 1 / (1 + clamped_exp(-x * (terms.linear + terms.cubic * x * x)));
    return (cz_gate){value, value * (1 - value) * (terms.linear + 3 * terms.cubic * x * x)};
}

/* The normal distribution function, within 1e-7: Abramowitz and Stegun's formula 26.2.17. */
static inline cz_gate normal_gate(float x)
{
    const float density = 0.39894228F * clamped_exp(-0.5F * x * x);
    const float t = 1 / (1 + 0.2316419F * fabsf(x));
    const float high_terms = 1.781477937F + t * (-1.821255978F + t * 1.330274429F);
    const float tail = density * t * (0.319381530F + t * (-0.356563782F + t * high_terms));
    return (cz_gate){x > 0 ? 1 - tail : tail, density};
}

/* Near 0, where the formula with exp() cancels, it takes the Taylor series. */
static inline float hyperbolic_tangent(float x)
{
    const float s = x * x;
    const float high_terms = -1382.0F / 155925 + s * (3.5921280e-3F - s * 1.4558344e-3F);
    const float tail = 2.0F / 15 + s * (-17.0F / 315 + s * (62.0F / 2835 + s * high_terms));
    const float near = x + x * s * (-1.0F / 3 + s * tail);
    const float far = copysignf(1 - 2 / (1 + clamped_exp(2 * fabsf(x))), x);
    return s < 0.3F ? near : far;
}

static void load(float *restrict dst, const void *restrict src, cz_dtype dtype, size_t n)
{
    const uint16_t *halves = src;
    if (dtype == CZ_BF16) {
        for (size_t i = 0; i < n; i++)
            dst[i] = cz_bf16_to_float(halves[i]);
    } else if (dtype == CZ_FP16) {
        for (size_t i = 0; i < n; i++)
            dst[i] = cz_fp16_to_float(halves[i]);
    } else {
        memcpy(dst, src, n * sizeof(float));
    }
}

static void store(void *restrict dst, cz_dtype dtype, const float *restrict src, size_t n)
{
    uint16_t *halves = dst;
    if (dtype == CZ_BF16) {
        for (size_t i = 0; i < n; i++)
            halves[i] = cz_float_to_bf16(src[i]);
    } else if (dtype == CZ_FP16) {
        for (size_t i = 0; i < n; i++)
            halves[i] = cz_float_to_fp16(src[i]);
    } else {
        memcpy(dst, src, n * sizeof(float));
    }
}

static void add(float *restrict sums, const void *restrict terms, cz_dtype dtype, size_t n)
{
    const uint16_t *halves = terms;
    const float *floats = terms;
    if (dtype == CZ_BF16) {
        for (size_t i = 0; i < n; i++)
            sums[i] += cz_bf16_to_float(halves[i]);
    } else if (dtype == CZ_FP16) {
        for (size_t i = 0; i < n; i++)
            sums[i] += cz_fp16_to_float(halves[i]);
    } else {
        for (size_t i = 0; i < n; i++)
            sums[i] += floats[i];
    }
}

static void scale(float *values, float factor, size_t n)
{
    for (size_t i = 0; i < n; i++)
        values[i] *= factor;
}

static void multiply(float *restrict values, const float *restrict factors, size_t n)
{
    for (size_t i = 0; i < n; i++)
        values[i] *= factors[i];
}

static void rotate(float *restrict xs, float *restrict ys, const float *cosines, const float *sines,
                   size_t n)
{
    for (size_t i = 0; i < n; i++) {
        const float x = xs[i];
        xs[i] = x * cosines[i] - ys[i] * sines[i];
        ys[i] = ys[i] * cosines[i] + x * sines[i];
    }
}

static void drop(float *values, cz_mask mask, size_t first, size_t n)
{
    uint32_t index = (uint32_t)first;
    for (size_t i = 0; i < n; i++, index++)
        values[i] *= cz_mask_keeps(mask, index) ? mask.factor : 0;
}

static void activate(float *values, cz_activation activation, size_t n)
{
    const cz_sigmoid_terms terms = cz_sigmoid_terms_of(activation);
    if (activation == CZ_ACTIVATION_RELU) {
        for (size_t i = 0; i < n; i++)
            values[i] = values[i] < 0 ? 0 : values[i];
    } else if (activation == CZ_ACTIVATION_TANH) {
        for (size_t i = 0; i < n; i++)
            values[i] = hyperbolic_tangent(values[i]);
    } else if (activation == CZ_ACTIVATION_GELU) {
        for (size_t i = 0; i < n; i++)
            values[i] *= normal_gate(values[i]).value;
    } else if (activation != CZ_ACTIVATION_NONE) {
        for (size_t i = 0; i < n; i++)
            values[i] *= sigmoid_gate(values[i], terms).value;
    }
}

static void activate_backward(float *restrict grads, const float *restrict inputs,
                              cz_activation activation, size_t n)
{
    const cz_sigmoid_terms terms = cz_sigmoid_terms_of(activation);
    if (activation == CZ_ACTIVATION_RELU) {
        for (size_t i = 0; i < n; i++)
            grads[i] *= inputs[i] > 0 ? 1.0F : 0.0F;
    } else if (activation == CZ_ACTIVATION_TANH) {
        for (size_t i = 0; i < n; i++)
            grads[i] *= cz_tanh_slope(hyperbolic_tangent(inputs[i]));
    } else if (activation == CZ_ACTIVATION_GELU) {
        for (size_t i = 0; i < n; i++) {
            const cz_gate at = normal_gate(inputs[i]);
            grads[i] *= at.value + inputs[i] * at.slope;
        }
    } else if (activation != CZ_ACTIVATION_NONE) {
        for (size_t i = 0; i < n; i++) {
            const cz_gate at = sigmoid_gate(inputs[i], terms);
            grads[i] *= at.value + inputs[i] * at.slope;
        }
    }
}

static inline float normalized(float value, cz_norm_stats stats)
{
    return (value - stats.mean) * stats.inverse_deviation;
}

static cz_norm_stats norm(float *restrict out, const float *in, const float *weight,
                          const float *bias, float eps, bool is_rms, size_t n)
{
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (size_t i = 0; i < n; i++)
        sum += in[i];
    const float mean = is_rms ? 0 : sum / (float)n;

    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (size_t i = 0; i < n; i++)
        squares += (in[i] - mean) * (in[i] - mean);
    const cz_norm_stats stats = {mean, 1 / sqrtf(squares / (float)n + eps)};

    for (size_t i = 0; i < n; i++)
        out[i] = normalized(in[i], stats) * weight[i] + bias[i];
    return stats;
}

static void norm_backward(float *restrict grads, const float *in, const float *weight,
                          cz_norm_stats stats, bool is_rms, size_t n)
{
    float sum = 0;
    float dot = 0;
#pragma omp simd reduction(+ : sum, dot)
    for (size_t i = 0; i < n; i++) {
        grads[i] *= weight[i];
        sum += grads[i];
        dot += grads[i] * normalized(in[i], stats);
    }
    const float mean = is_rms ? 0 : sum / (float)n;
    const float projection = dot / (float)n;
    for (size_t i = 0; i < n; i++) {
        const float along_input = normalized(in[i], stats) * projection;
        grads[i] = (grads[i] - mean - along_input) * stats.inverse_deviation;
    }
}

static void add_norm_weight_grad(float *restrict sums, const float *grads, const float *in,
                                 cz_norm_stats stats, size_t n)
{
    for (size_t i = 0; i < n; i++)
        sums[i] += grads[i] * normalized(in[i], stats);
}

static float max(const float *values, size_t n)
{
    float largest = -INFINITY;
#pragma omp simd reduction(max : largest)
    for (size_t i = 0; i < n; i++)
        largest = values[i] > largest ? values[i] : largest;
    return largest;
}

static float exp_sum(float *values, float shift, size_t n)
{
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (size_t i = 0; i < n; i++) {
        values[i] = clamped_exp(values[i] - shift);
        sum += values[i];
    }
    return sum;
}

static void softmax_backward(float *restrict grads, const float *probabilities, size_t n)
{
    float dot = 0;
#pragma omp simd reduction(+ : dot)
    for (size_t i = 0; i < n; i++)
        dot += grads[i] * probabilities[i];
    for (size_t i = 0; i < n; i++)
        grads[i] = (grads[i] - dot) * probabilities[i];
}

const cz_vector_kernels CZ_VECTOR_KERNELS = {
    .load = load,
    .store = store,
    .add = add,
    .scale = scale,
    .multiply = multiply,
    .rotate = rotate,
    .drop = drop,
    .activate = activate,
    .activate_backward = activate_backward,
    .norm = norm,
    .norm_backward = norm_backward,
    .add_norm_weight_grad = add_norm_weight_grad,
    .max = max,
    .exp_sum = exp_sum,
    .softmax_backward = softmax_backward,
};
