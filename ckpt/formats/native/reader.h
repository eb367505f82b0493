/* czero's own checkpoints. */
#ifndef CZ_CKPT_FORMATS_NATIVE_READER_H
#define CZ_CKPT_FORMATS_NATIVE_READER_H

#include "ckpt/ckpt.h"

bool cz_native_is_tag(const cz_fs *fs, const char *dir);

/* Fills in a checkpoint whose folders are set. The caller closes it also after a failure. */
cz_status cz_native_read(cz_ckpt *ckpt, cz_error *err);

#endif
