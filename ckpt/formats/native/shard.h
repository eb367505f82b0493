/* One rank's file of a checkpoint. It is HDF5, with one contiguous dataset a role, a dataset of
 * ids, and one with a CRC-32 for each MiB of the others. Only its structure is written by the HDF5
 * library. The data moves by offset, and reading needs just the layout that the manifest keeps. */
#ifndef CZ_CKPT_FORMATS_NATIVE_SHARD_H
#define CZ_CKPT_FORMATS_NATIVE_SHARD_H

#include "ckpt/table/table.h"
#include "core/crc.h"
#include "core/files.h"
#include "core/numbers.h"

#define CZ_SHARD_BLOCK_NBYTES CZ_MIB

typedef enum cz_shard_kind {
    CZ_SHARD_STATE,  /* Masters and both moments of what trains: three datasets, by cz_role. */
    CZ_SHARD_FROZEN, /* The exact values of what does not: one dataset. */
    CZ_N_SHARD_KINDS,
} cz_shard_kind;

/* Shares are padded to one size, so a pipeline stage's files of a kind have the same layout. */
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

const char *cz_shard_kind_name(cz_shard_kind kind);
size_t cz_shard_n_datasets(const cz_shard_layout *layout);
const char *cz_shard_dataset_name(cz_shard_kind kind, cz_role role);
size_t cz_shard_n_blocks(const cz_shard_layout *layout); /* Of each dataset. */

cz_label cz_shard_name(cz_shard_kind kind, size_t rank);
/* Leaves "DIR/state-00003.h5" or the like in `*out`, to be freed by the caller. */
cz_status cz_shard_path(const char *dir, cz_shard_kind kind, size_t rank, char **out,
                        cz_error *err);

/* Supplies elements [begin, begin + numel) of a dataset. */
typedef cz_status cz_shard_fill(void *context, cz_role role, size_t begin, size_t numel, void *dst,
                                cz_error *err);

/* Writes a new file, durably. `layout` comes with its kind, type and size, and gets its offsets.
 * `checksum` gets the CRC-32 of the blocks' CRCs, which ties the manifest to this content. */
cz_status cz_shard_write(const cz_fs *fs, const char *path, const cz_shard_ids *ids,
                         cz_shard_fill *fill, void *context, cz_shard_layout *layout,
                         uint32_t *checksum, cz_error *err);

typedef struct cz_shard cz_shard;

/* Opens a file, and checks that it is the one that the layout, ids and checksum describe. */
cz_status cz_shard_open(const cz_fs *fs, const char *path, const cz_shard_layout *layout,
                        const cz_shard_ids *ids, uint32_t checksum, cz_shard **out, cz_error *err);
void cz_shard_close(cz_shard *shard); /* Accepts NULL. */

/* Reads elements of a dataset, checking every block that they touch. */
cz_status cz_shard_read(cz_shard *shard, cz_role role, size_t begin, size_t numel, void *dst,
                        cz_error *err);

/* Checks every block. */
cz_status cz_shard_verify(cz_shard *shard, cz_error *err);

#endif
