/* What the CPU's ops share: their types, their threads and their workspace. */
#ifndef CZ_TRAIN_OPS_CPU_CONTEXT_H
#define CZ_TRAIN_OPS_CPU_CONTEXT_H

#include "core/dtype.h"
#include "train/ops/cpu/matmul_avx512.h"
#include "train/ops/cpu/vector.h"

/* What one thread works with. */
typedef struct cz_cpu_thread {
    cz_matmul *matmul;
    float *scratch; /* The thread's own during a work item, and aligned to 64 bytes. */
    cz_error error;
} cz_cpu_thread;

/* The memory that an op needs, besides that of its matmuls. */
typedef struct cz_cpu_room {
    size_t scratch_numel; /* Floats for each worker. */
    size_t shared_nbytes;
} cz_cpu_room;

typedef struct cz_cpu {
    char name[48];
    cz_dtype weight_dtype;
    cz_dtype activation_dtype;
    const cz_vector_kernels *vector;
    __typeof__(cz_matmul_avx512) *own_matmul; /* NULL where the CPU lacks it, or has better. */
    size_t n_workers;
    cz_cpu_thread *workers;
    cz_cpu_room reserved;
    cz_buffer workspace; /* Every worker's scratch, and then `shared`. */
    void *shared;        /* An op's own during its call, and aligned to 64 bytes. */
} cz_cpu;

/* An op is cut into work items, and each is a call of a function like this. */
typedef cz_status cz_work_item(const void *job, size_t index, cz_cpu_thread *worker, cz_error *err);

/* Runs items 0 to n_items - 1, each on whichever thread is free. So that results repeat, what an
 * item computes must not depend on its worker or on the other items. */
cz_status cz_cpu_run(cz_cpu *cpu, cz_work_item *item, const void *job, size_t n_items,
                     cz_error *err);

/* Slice `index` of `total` elements that are cut into slices of `slice_size`. */
typedef struct cz_slice {
    size_t begin;
    size_t end;
} cz_slice;

static inline cz_slice cz_slice_of(size_t total, size_t slice_size, size_t index)
{
    return (cz_slice){index * slice_size, cz_min(total, (index + 1) * slice_size)};
}

/* The size of an elementwise work item. Sums over tokens are cut by columns, which fixes their
 * order. */
#define CZ_ITEM_TOKENS ((size_t)16)
#define CZ_ITEM_COLUMNS ((size_t)192)

/* Writes `values` to elements [first, first + n) of a weight's gradient, or adds them, with one
 * rounding. Overwrites `values`. Does nothing if the gradient is NULL. */
void cz_cpu_give_gradient(const cz_cpu *cpu, cz_gradient gradient, size_t first, float *values,
                          size_t n);

/* Widens a norm's weight, and adds `offset`. */
void cz_cpu_load_norm_weight(const cz_cpu *cpu, float *dst, const void *weight, float offset,
                             size_t n);

/* Applies dropout to elements [first, first + n) of a token's mask. */
void cz_cpu_drop(const cz_cpu *cpu, cz_dropout dropout, uint64_t token_seed, size_t head,
                 float *values, size_t first, size_t n);

#endif
