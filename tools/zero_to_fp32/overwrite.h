/* Keeps zero_to_fp32 from writing over what it reads. */
#ifndef CZ_TOOLS_ZERO_TO_FP32_OVERWRITE_H
#define CZ_TOOLS_ZERO_TO_FP32_OVERWRITE_H

#include "ckpt/hf/assemble.h"

/* Fails if writing `output` could replace or remove a file of the base, which may be NULL, or of
 * any checkpoint. */
cz_status cz_check_overwrite(const char *output, const cz_ckpt *ckpt, const char *base,
                             const cz_assembly *assembly, cz_error *err);

#endif
