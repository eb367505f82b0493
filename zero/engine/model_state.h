/* What a rank holds of the model: weights, gradients and optimizer state. */
#ifndef CZ_ZERO_ENGINE_MODEL_STATE_H
#define CZ_ZERO_ENGINE_MODEL_STATE_H

#include "ckpt/table/table.h"
#include "zero/engine/shard_buffer.h"

/* The arrays of optimizer state: one for each cz_role, and then the blocks of 8-bit state. */
#define CZ_STATE_BLOCKS CZ_N_ROLES
#define CZ_N_STATE_ARRAYS (CZ_N_ROLES + 1)

typedef struct cz_flat_state {
    cz_shard_buffer weights;

    /* The rest is for trainable flat parameters. */
    /* A buffer from the pool, with the caller's gradients since the last reduce. There is none if
     * the plan accumulates in place. */
    cz_shard_buffer gradients;
    cz_shard_buffer accumulated; /* The gradients since the last step. */
    /* A sharded `accumulated` holds something. Otherwise see each tensor's `is_accumulated`. */
    bool has_accumulated;
    bool is_reduced; /* A whole `accumulated` has been summed over the ranks, in place. */
    /* Either the moments or the blocks exist, and the masters if the plan has them. */
    cz_shard_buffer state[CZ_N_STATE_ARRAYS];
} cz_flat_state;

typedef struct cz_unit_state {
    size_t n_acquires;
    /* Where weights are sharded: both whole flat parameters, while it is acquired, prefetched or
     * retained. */
    void *gathered;
    cz_event *arrived; /* The last all-gather or upload into its weights. */
} cz_unit_state;

typedef struct cz_tensor_state {
    bool written;        /* Its part of `gradients` holds something. */
    bool is_accumulated; /* Its part of an `accumulated` that is not sharded holds something. */
    bool named;          /* A step's notice has named it as unused. */
    uint64_t n_updates;
    void *lent_gradient; /* Where the engine borrows gradients, and while `is_accumulated`. */
} cz_tensor_state;

static inline bool cz_has_blocks(const cz_flat_state *flat)
{
    return cz_shard_buffer_exists(&flat->state[CZ_STATE_BLOCKS]);
}

/* The weights stand in for masters that do not exist. */
static inline const cz_shard_buffer *cz_state_array(const cz_flat_state *flat, size_t index)
{
    const bool stands_in = index == CZ_ROLE_WEIGHT && !cz_shard_buffer_exists(&flat->state[index]);
    return stands_in ? &flat->weights : &flat->state[index];
}

static inline const cz_shard_buffer *cz_masters_of(const cz_flat_state *flat)
{
    return cz_state_array(flat, CZ_ROLE_WEIGHT);
}

/* Where AdamW leaves the new weights. */
static inline const cz_shard_buffer *cz_updated_weights(const cz_flat_state *flat)
{
    return cz_masters_of(flat)->dtype == flat->weights.dtype ? cz_masters_of(flat) : &flat->weights;
}

#endif
