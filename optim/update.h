/* The factors of an AdamW update, which the kernels of all devices share. */
#ifndef CZ_OPTIM_UPDATE_H
#define CZ_OPTIM_UPDATE_H

#include "optim/kernels.h"

/* One segment's update, with every factor worked out in double precision and rounded once. */
typedef struct cz_update {
    size_t numel;
    const void *grad;
    float *master;
    float *exp_avg;
    float *exp_avg_sq;
    void *weight;
    cz_state_block *blocks;
    uint64_t noise_seed; /* Of this tensor and step. */
    size_t first_block;  /* The place of `blocks` in the tensor. */
    cz_dtype grad_dtype;
    cz_dtype weight_dtype;
    bool has_l2_decay;
    bool moves_weights; /* False at a rate of 0. */
    float grad_factor;
    float l2_decay; /* The fraction of a weight that joins its gradient. */
    float beta1;
    float beta2;
    float one_minus_beta1;
    float one_minus_beta2;
    float shrink; /* 1 - rate * decay */
    /* These two take in the bias corrections, c1 = 1 - beta1^step and c2 = 1 - beta2^step. */
    float eps;       /* eps * sqrt(c2) */
    float step_size; /* rate * sqrt(c2) / c1 */
} cz_update;

#endif
