/* The safetensors format: an 8-byte length, a JSON header of that length, then the data. */
#ifndef CZ_CKPT_FORMATS_SAFETENSORS_SAFETENSORS_H
#define CZ_CKPT_FORMATS_SAFETENSORS_SAFETENSORS_H

#include <czero/table.h>

#include "core/fs.h"

#define CZ_SAFETENSORS_MAX_HEADER_NBYTES 100000000 /* The format's own limit. */

/* The header's name for a type, such as "F32". */
const char *cz_safetensors_dtype_name(cz_dtype dtype);

/* cz_table_open() on any file system. */
cz_status cz_safetensors_open(const cz_fs *fs, const char *path, cz_table **out, cz_error *err);

#endif
