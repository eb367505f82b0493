/* The model's ops in CUDA: cuBLAS's matmuls, and kernels for all that lies between them. */
#ifndef CZ_TRAIN_OPS_CUDA_OPS_H
#define CZ_TRAIN_OPS_CUDA_OPS_H

#include "train/ops/gpu.h"

extern const cz_gpu_ops cz_cuda_ops;

#endif
