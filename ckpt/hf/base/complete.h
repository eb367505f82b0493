/* A checkpoint's weights, with what it lacks from a base. */
#ifndef CZ_CKPT_HF_BASE_COMPLETE_H
#define CZ_CKPT_HF_BASE_COMPLETE_H

#include "ckpt/hf/assemble.h"

/* The part of cz_assemble() for a checkpoint that is no adapter's. */
cz_status cz_complete(cz_ckpt *ckpt, const cz_weights_options *options, bool may_borrow,
                      cz_assembly *out, cz_error *err);

#endif
