/* An HDF5 file of weights, such as cz_export() writes, as a table. */
#ifndef CZ_CKPT_FORMATS_HDF5_READ_H
#define CZ_CKPT_FORMATS_HDF5_READ_H

#include "ckpt/table/table.h"
#include "core/fs.h"

/* Each dataset is a weight, named by its path, and hard links become ties. Only little-endian data
 * that lies in one piece in this very file is read; anything else is refused by name. */
cz_status cz_hdf5_open_table(const cz_fs *fs, const char *path, cz_table **out, cz_error *err);

#endif
