/* Tells a file of safetensors, PyTorch or HDF5 by its content. */
#ifndef CZ_CKPT_FORMATS_DETECT_H
#define CZ_CKPT_FORMATS_DETECT_H

#include "ckpt/table/table.h"
#include "core/fs.h"

/* Opens one file of tensors, in the format that its first bytes show. */
cz_status cz_weights_open_file(const cz_fs *fs, const char *path, cz_table **out, cz_error *err);

#endif
