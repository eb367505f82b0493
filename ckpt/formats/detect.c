#include "ckpt/formats/detect.h"

#include <string.h>

#include "ckpt/formats/hdf5/read.h"
#include "ckpt/formats/safetensors/safetensors.h"
#include "ckpt/formats/torch/file.h"
#include "ckpt/formats/torch/table.h"
#include "core/files.h"
#include "core/numbers.h"

cz_status cz_weights_open_file(const cz_fs *fs, const char *path, cz_table **out, cz_error *err)
{
    *out = NULL;
    cz_file *file = NULL;
    char start[9] = {0};
    CZ_TRY(cz_file_open(fs, path, &file, err));
    const cz_status status =
        cz_file_read(file, 0, start, cz_min(sizeof start, cz_file_nbytes(file)), err);
    cz_file_close(file);
    CZ_TRY(status);

    /* Safetensors starts with a length, whose low bytes may look like any other format's. */
    const bool has_header = memcmp(start + 4, "\0\0\0\0{", 5) == 0;
    if (!has_header && memcmp(start, "\x89HDF", 4) == 0)
        return cz_hdf5_open_table(fs, path, out, err);
    if (!has_header && (cz_torch_has_magic(start) || start[0] == '\x80'))
        return cz_torch_open_table(fs, path, out, err);
    return cz_safetensors_open(fs, path, out, err);
}
