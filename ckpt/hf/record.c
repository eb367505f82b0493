#include "ckpt/hf/record.h"

#include <stdlib.h>
#include <string.h>

#include "ckpt/formats/native/attachments.h"
#include "core/files.h"
#include "core/numbers.h"

#define MAX_RECORD_NBYTES (256 * CZ_MIB)

cz_status cz_record_load(const cz_ckpt *ckpt, const char *file, cJSON **out, cz_error *err)
{
    size_t i = 0;
    while (i < ckpt->n_files && strcmp(ckpt->files[i].name, file) != 0)
        i++;
    if (i == ckpt->n_files)
        return CZ_OK;
    char *path = NULL;
    CZ_TRY(cz_attachment_verify(ckpt->fs, ckpt->files_dir, &ckpt->files[i], err));
    CZ_TRY(cz_join(ckpt->files_dir, file, &path, err));
    const cz_status status = cz_json_load(ckpt->fs, path, MAX_RECORD_NBYTES, out, err);
    free(path);
    return status;
}
