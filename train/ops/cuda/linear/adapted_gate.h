/* A gate that also does the wide sides of the adapters around it. See cz_gate_op. */
#ifndef CZ_TRAIN_OPS_CUDA_LINEAR_ADAPTED_GATE_H
#define CZ_TRAIN_OPS_CUDA_LINEAR_ADAPTED_GATE_H

#include "train/ops/cuda/entries.h"

/* The backward if there are `grads`, and else the forward. */
cz_status cz_adapted_gate(const cz_ops_context *gpu, const cz_tokens *tokens, const cz_gate_op *op,
                          const cz_gate_grads *grads, cz_error *err);

#endif
