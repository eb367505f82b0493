/* Without ZeRO the optimizer's state is in the model file, and has no names. */
#ifndef CZ_CKPT_FORMATS_DEEPSPEED_STAGE0_H
#define CZ_CKPT_FORMATS_DEEPSPEED_STAGE0_H

#include "ckpt/formats/deepspeed/layout.h"

/* Gives the tensors of a complete layout their masters and moments, where it is certain whose
 * these are. The others keep their weights from `module`. */
cz_status cz_ds_match_optimizer(cz_ds_layout *layout, cz_torch_file *model, cz_error *err);

#endif
