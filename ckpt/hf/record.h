/* What the Python package has noted in a tag about its model. */
#ifndef CZ_CKPT_HF_RECORD_H
#define CZ_CKPT_HF_RECORD_H

#include "ckpt/ckpt.h"
#include "core/json.h"

/* Reads the attachment `file`, once its checksum is found right. `*out` is the caller's, and stays
 * NULL if the checkpoint has none. */
cz_status cz_record_load(const cz_ckpt *ckpt, const char *file, cJSON **out, cz_error *err);

#endif
