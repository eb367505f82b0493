/* What a rank holds of the model: weights, gradients and optimizer state. */
#ifndef CZ_ZERO_ENGINE_MODEL_STATE_H
#define CZ_ZERO_ENGINE_MODEL_STATE_H

#include "ckpt/table/table.h"
#include "zero/engine/shard_buffer.h"

typedef struct cz_flat_state {
    cz_shard_buffer weights;

    /* The rest is for trainable flat parameters. */
    /* A buffer from the pool, with the caller's gradients since the last reduce. There is none if
     * the plan accumulates in place. */
    cz_shard_buffer gradients;
    cz_shard_buffer accumulated; /* The gradients since the last step. */
    /* A sharded `accumulated` holds something. Otherwise see each tensor's `is_accumulated`. */
    bool has_accumulated;
    cz_shard_buffer state[CZ_N_ROLES]; /* The moments, and the master if the plan has masters. */
} cz_flat_state;

typedef struct cz_unit_state {
    size_t n_acquires;
    /* Where weights are sharded: both whole flat parameters, while it is acquired or prefetched. */
    void *gathered;
    cz_event *arrived; /* The last all-gather into its weights. */
} cz_unit_state;

typedef struct cz_tensor_state {
    bool written;        /* Its part of `gradients` holds something. */
    bool is_accumulated; /* Its part of an `accumulated` that is not sharded holds something. */
    bool named;          /* A step's notice has named it as unused. */
    uint64_t n_updates;
} cz_tensor_state;

/* Where a trainable flat parameter keeps a role in fp32. */
static inline const cz_shard_buffer *cz_state_buffer(const cz_flat_state *flat, cz_role role)
{
    return cz_shard_buffer_exists(&flat->state[role]) ? &flat->state[role] : &flat->weights;
}

#endif
