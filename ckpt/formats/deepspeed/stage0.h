/* Without ZeRO the optimizer's state is in the model file, and has no names. */
#ifndef CZ_CKPT_FORMATS_DEEPSPEED_STAGE0_H
#define CZ_CKPT_FORMATS_DEEPSPEED_STAGE0_H

#include "ckpt/formats/deepspeed/layout.h"

/* Gives each tensor of a complete layout its master and moments, where the match is certain. The
 * other tensors keep their weights from `module`. */
cz_status cz_ds_match_optimizer(cz_ds_layout *layout, cz_torch_file *model, cz_error *err);

#endif
