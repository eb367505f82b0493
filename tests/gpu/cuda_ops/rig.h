/* Trials of the ops on the GPU that is a test's state. */
#ifndef CZ_TESTS_GPU_CUDA_OPS_RIG_H
#define CZ_TESTS_GPU_CUDA_OPS_RIG_H

#include "tests/gpu/cuda/fixture.h"
#include "tests/train/ops/checks.h"
#include "train/ops/gpu.h"

cz_ops create_ops(const cz_gpu *gpu, cz_dtype dtype);

/* Runs a check, and returns the digest of its results. */
uint64_t run_trial(const cz_ops *ops, op_check *try_op, const trial_shape *shape, uint64_t seed);

/* The same in each type that the GPU has, with just the workspace that the shape needs. */
void run_in_all_types(const cz_gpu *gpu, op_check *try_op, const trial_shape *shape, uint64_t seed);

#endif
