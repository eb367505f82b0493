/* Elementwise kernels over `n` fp32 values, on the calling thread. One source is compiled for each
 * instruction set. Arrays never overlap, and a NaN among the inputs reaches the outputs. */
#ifndef CZ_TRAIN_OPS_CPU_VECTOR_H
#define CZ_TRAIN_OPS_CPU_VECTOR_H

#include "core/system.h"
#include "train/ops/dropout.h"

typedef struct cz_vector_kernels {
    /* From and to fp32, bf16 or fp16, as cz_convert() does. */
    void (*load)(float *dst, const void *src, cz_dtype dtype, size_t n);
    void (*store)(void *dst, cz_dtype dtype, const float *src, size_t n);

    /* sums += terms, which are fp32, bf16 or fp16. */
    void (*add)(float *sums, const void *terms, cz_dtype dtype, size_t n);
    void (*scale)(float *values, float factor, size_t n);
    void (*multiply)(float *values, const float *factors, size_t n);
    /* Rotates each point (xs[i], ys[i]) by its angle. */
    void (*rotate)(float *xs, float *ys, const float *cosines, const float *sines, size_t n);
    /* values[i] is element `first` + i of the mask. */
    void (*drop)(float *values, cz_mask mask, size_t first, size_t n);

    void (*activate)(float *values, cz_activation activation, size_t n);
    /* Multiplies `grads` by the activation's derivative at `inputs`. */
    void (*activate_backward)(float *grads, const float *inputs, cz_activation activation,
                              size_t n);

    cz_norm_stats (*norm)(float *out, const float *in, const float *weight, const float *bias,
                          float eps, bool is_rms, size_t n);
    /* Turns the gradient of the output, in `grads`, into that of the input. */
    void (*norm_backward)(float *grads, const float *in, const float *weight, cz_norm_stats stats,
                          bool is_rms, size_t n);
    /* sums += grads * normalized input */
    void (*add_norm_weight_grad)(float *sums, const float *grads, const float *in,
                                 cz_norm_stats stats, size_t n);

    float (*max)(const float *values, size_t n); /* This one passes over a NaN. */
    /* values = exp(values - shift). Returns their sum. */
    float (*exp_sum)(float *values, float shift, size_t n);
    /* Turns the gradient of softmax's output, in `grads`, into that of its input. */
    void (*softmax_backward)(float *grads, const float *probabilities, size_t n);
} cz_vector_kernels;

extern const cz_vector_kernels cz_vector_baseline; /* SSE2 on x86-64, NEON on 64-bit Arm. */
extern const cz_vector_kernels cz_vector_avx2;
extern const cz_vector_kernels cz_vector_avx512;

static inline const cz_vector_kernels *cz_vector_kernels_for(cz_isa isa)
{
#ifdef __x86_64__
    if (isa == CZ_ISA_AVX512)
        return &cz_vector_avx512;
    if (isa == CZ_ISA_AVX2)
        return &cz_vector_avx2;
#endif
    (void)isa;
    return &cz_vector_baseline;
}

#endif
