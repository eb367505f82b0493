/* An engine with four units of two tensors each, large enough for several windows of the disk.
 * Tensor 2 u + 1 is in unit u, like tensor 2 u, and the last one is frozen. */
#ifndef CZ_TESTS_GPU_CUDA_ENGINE_RIG_H
#define CZ_TESTS_GPU_CUDA_ENGINE_RIG_H

#include "tests/zero/engine/watch.h"

#define RIG_N_UNITS ((size_t)4)
#define RIG_N_TENSORS (2 * RIG_N_UNITS)
#define RIG_NUMEL ((size_t)36001) /* Of each tensor. */

typedef struct rig {
    cz_gpu *gpu;
    cz_engine *engine;
    watch watch;
    cz_buffer gradients; /* On the GPU, for one tensor. */
    cz_buffer seen;      /* There too: [RIG_N_TENSORS][RIG_NUMEL] weights, as last acquired. */
} rig;

/* As many ranks as can have a GPU each. */
size_t count_usable_gpus(void);

/* bf16 in stage 3, with clipping. NVMe is a lazy disk. */
cz_settings rig_settings(cz_offload_device optimizer, cz_offload_device param);

/* `comm` may be NULL. Close the rig also after a failure. */
cz_status rig_open(rig *r, cz_comm *comm, const cz_settings *settings, cz_error *err);
void rig_close(rig *r);

/* Draws the gradients from `n_levels` evenly spaced values between -1/4 and 1/4. At first there are
 * five, so that sums and norms are exact in any order. */
cz_status rig_set_gradients(rig *r, uint64_t seed, size_t n_levels, cz_error *err);

/* Acquires and releases a unit, and queues a copy of its weights to `seen`. */
cz_status rig_forward(rig *r, size_t unit, cz_error *err);

/* Gives the unit's tensors those gradients, and reduces it. */
cz_status rig_backward(rig *r, size_t unit, cz_error *err);

/* Forward through all units, and backward. */
cz_status rig_pass(rig *r, cz_error *err);

/* Hashes of a unit's part of `seen`, and of all masters and moments. They wait for the GPU. */
cz_status rig_hash_seen(rig *r, size_t unit, uint64_t *out, cz_error *err);
cz_status rig_hash_state(rig *r, uint64_t *out, cz_error *err);

#endif
