/* The ops on the CPU: oneDNN's matmuls and vector kernels, on OpenMP's threads. */
#ifndef CZ_TRAIN_OPS_CPU_H
#define CZ_TRAIN_OPS_CPU_H

#include "train/ops/ops.h"

#include "core/system.h"

/* The ops for weights in fp32, bf16 or fp16, on the instruction set that cz_isa_select() gives and
 * as many threads as cz_thread_count() now does. Release them with cz_ops_destroy(). */
cz_status cz_cpu_ops_create(cz_dtype weight_dtype, cz_ops *out, cz_error *err);

/* Ops with only the types that cz_cpu_ops_create() would choose and `workspace_nbytes`, for
 * planning. It borrows `n_threads`. */
cz_status cz_cpu_ops_outline(cz_dtype weight_dtype, const size_t *n_threads, cz_ops *out,
                             cz_error *err);

/* What cz_cpu_ops_create() chooses by itself. */
typedef struct cz_cpu_setup {
    cz_isa isa; /* One that this CPU supports. */
    size_t n_threads;
    cz_dtype weight_dtype;
    /* fp32, or bf16 with bf16 weights. Matmuls that oneDNN lacks in bf16 are widened. */
    cz_dtype activation_dtype;
} cz_cpu_setup;

cz_status cz_cpu_ops_create_with(const cz_cpu_setup *setup, cz_ops *out, cz_error *err);

#endif
