/* What a model file adds to the groups: frozen tensors, buffers, ties, and the order of names. */
#ifndef CZ_CKPT_FORMATS_DEEPSPEED_MODULE_H
#define CZ_CKPT_FORMATS_DEEPSPEED_MODULE_H

#include "ckpt/formats/deepspeed/layout.h"

/* Sets `rounded` for each tensor of a layout that so far holds only the tensors in groups. */
void cz_ds_find_rounded(cz_ds_layout *layout, const cz_torch_file *model);

/* Completes a layout that has its groups. */
cz_status cz_ds_add_module(cz_ds_layout *layout, const cz_torch_file *model, cz_error *err);

#endif
