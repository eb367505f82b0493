/* One rank's file of a checkpoint. It is HDF5, with one contiguous dataset a role, a dataset of
 * ids, and one with a CRC-32 for each MiB of the others. Only its structure is written by the HDF5
 * library. The data moves by offset, and reading needs just the layout that the manifest keeps. */
#ifndef CZ_CKPT_FORMATS_NATIVE_SHARD_H
#define CZ_CKPT_FORMATS_NATIVE_SHARD_H

#include "ckpt/formats/native/shard_layout.h"
#include "core/crc.h"
#include "core/files.h"

const char *cz_shard_kind_name(cz_shard_kind kind);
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
