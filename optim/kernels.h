/* The optimizer's kernels, as a table that each device fills. All pointers into tensors are that
 * device's, aligned only to their element. Every CPU table gives the same bits, whatever its
 * instruction set and the number of threads; to that end, a NaN that comes out of arithmetic is
 * always C's NAN. */
#ifndef CZ_OPTIM_KERNELS_H
#define CZ_OPTIM_KERNELS_H

#include "core/system.h"
#include "optim/blocks.h"

/* A run of elements of one tensor. It may be empty. */
typedef struct cz_segment {
    size_t numel;
    const void *grad;
    float *master;
    float *exp_avg;
    float *exp_avg_sq;
    void *weight; /* Gets the rounded master. NULL with fp32 weights, which are their own master. */
    double learning_rate;
    double weight_decay;
    uint64_t step; /* Of this tensor, counting this update: 1 for its first. */

    /* 8-bit state, or NULL. It takes the place of both moments, and with 16-bit weights of the
     * master, so that `weight` is read too. */
    cz_state_block *blocks;
    /* These and `step` are the counter of its stochastic rounding. */
    uint64_t seed; /* The tensor's. */
    size_t first;  /* The segment's place in its tensor, which is the start of a block. */
} cz_segment;

/* What all segments of one update share. */
typedef struct cz_adamw {
    cz_dtype grad_dtype;   /* fp32, bf16 or fp16, whatever the weights' type. */
    cz_dtype weight_dtype; /* fp32, bf16 or fp16. */
    double grad_factor;    /* Unscales and clips. */
    double beta1;
    double beta2;
    double eps;
    bool bias_correction;
    bool l2_decay; /* Add the decay to the gradient, as Adam does, instead of shrinking weights. */
} cz_adamw;

typedef struct cz_optim_kernels {
    const char *name;
    void *context;

    /* One fused pass over each segment. At a rate of 0 the moments move, and masters keep their
     * bits. */
    cz_status (*adamw)(void *context, const cz_adamw *adamw, const cz_segment *segments,
                       size_t n_segments, cz_error *err);

    /* Leaves each segment's sum of squared gradients in the host array `sums`. It is finite
     * exactly when every element is. Only `grad` and `numel` are read. */
    cz_status (*sum_squares)(void *context, cz_dtype grad_dtype, const cz_segment *segments,
                             size_t n_segments, double *sums, cz_error *err);

    /* dst = src, or with `add`, dst += src, as cz_convert() and cz_add() compute them. */
    cz_status (*accumulate)(void *context, void *dst, cz_dtype dst_dtype, const void *src,
                            cz_dtype src_dtype, size_t numel, bool add, cz_error *err);
} cz_optim_kernels;

/* The threaded CPU kernels for an instruction set that this CPU supports. */
cz_optim_kernels cz_optim_cpu_kernels(cz_isa isa);

#endif
