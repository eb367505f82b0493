/* Which datasets a shard file has, and where they lie in it. */
#ifndef CZ_CKPT_FORMATS_NATIVE_SHARD_LAYOUT_H
#define CZ_CKPT_FORMATS_NATIVE_SHARD_LAYOUT_H

#include "ckpt/table/table.h"
#include "core/numbers.h"

#define CZ_SHARD_BLOCK_NBYTES CZ_MIB

typedef enum cz_shard_kind {
    CZ_SHARD_STATE,  /* Masters and both moments of what trains: three datasets, by cz_role. */
    CZ_SHARD_FROZEN, /* The exact values of what does not: one dataset. */
    CZ_N_SHARD_KINDS,
} cz_shard_kind;

/* Shards are padded to one size, so a pipeline stage's files of a kind have the same layout. */
typedef struct cz_shard_layout {
    cz_shard_kind kind;
    cz_dtype dtype;
    bool lacks_moments; /* Of state: there is only the masters' dataset. */
    size_t numel;       /* Of each dataset. With 0, there are no such files. */
    size_t data_offsets[CZ_N_ROLES];
    size_t ids_offset;
    size_t crcs_offset;
    size_t file_nbytes;
} cz_shard_layout;

typedef struct cz_shard_ids {
    uint64_t run_id;
    uint64_t save_id; /* Of the save that wrote the file; later tags may link to it. */
    uint64_t rank;
    uint64_t n_ranks;
} cz_shard_ids;

static inline size_t cz_shard_n_datasets(const cz_shard_layout *file)
{
    return file->kind == CZ_SHARD_STATE && !file->lacks_moments ? CZ_N_ROLES : 1;
}

static inline const char *cz_shard_dataset_name(cz_shard_kind kind, cz_role role)
{
    static const char *const state_names[CZ_N_ROLES] = {"master", "exp_avg", "exp_avg_sq"};
    return kind == CZ_SHARD_STATE ? state_names[role] : "weight";
}

static inline size_t cz_shard_dataset_nbytes(const cz_shard_layout *file)
{
    return file->numel * cz_dtype_nbytes(file->dtype);
}

/* Of each dataset. */
static inline size_t cz_shard_n_blocks(const cz_shard_layout *file)
{
    return cz_divide_up(cz_shard_dataset_nbytes(file), CZ_SHARD_BLOCK_NBYTES);
}

#endif
