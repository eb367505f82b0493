/* Checkpoints that DeepSpeed wrote. */
#ifndef CZ_CKPT_FORMATS_DEEPSPEED_READER_H
#define CZ_CKPT_FORMATS_DEEPSPEED_READER_H

#include "ckpt/ckpt.h"

/* Whether the folder holds any file that is named as those of a tag are. */
bool cz_deepspeed_is_tag(const cz_fs *fs, const char *dir);

/* Fills in a checkpoint whose folders are set. The caller closes it also after a failure. */
cz_status cz_deepspeed_read(cz_ckpt *ckpt, cz_error *err);

#endif
