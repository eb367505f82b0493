/* Writes the structure of a shard file, through the HDF5 library. */
#ifndef CZ_CKPT_FORMATS_NATIVE_SHARD_HDF5_H
#define CZ_CKPT_FORMATS_NATIVE_SHARD_HDF5_H

#include "ckpt/formats/native/shard_layout.h"
#include "core/files.h"

/* Writes an HDF5 file whose datasets have their places but no data yet, and notes those places in
 * `layout`. The same layout always gives the same bytes. */
cz_status cz_shard_write_structure(cz_file *file, cz_shard_layout *layout, cz_error *err);

#endif
